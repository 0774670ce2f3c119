//! Whether targets are classes or quantities.

use cloister_graph::Target;

use super::Options;
use super::classes::Classes;

/// For all examples together.
pub(super) const MAX_VALUES: usize = 1 << 28;
/// Classes are numbered from zero, so whole numbers that all reach this may be quantities.
const FAR_FROM_ZERO: f32 = 10.0;

pub(super) enum Targets {
    /// This many numbers for each example. Single integers may be classes.
    Numbers(usize, Vec<f32>),
    /// This many regression targets for each example, which are not classes even if they are
    /// integers.
    Quantities(usize, Vec<f32>),
    /// The distinct names of classes, and each example's index among them.
    Names(Vec<String>, Vec<u32>),
}

pub(super) struct ResolvedTargets {
    pub target: Target,
    pub labels: Vec<String>,
    /// The targets of all examples, as they are stored.
    pub values: Vec<f32>,
    /// See [`Classes::respelled`].
    pub respelled: Vec<(String, String)>,
}

pub(super) fn is_class(value: &f32) -> bool {
    value.fract() == 0.0 && (0.0..Target::MAX_CLASSES as f32).contains(value)
}

impl Targets {
    pub fn resolve(self, options: &Options) -> Result<ResolvedTargets, String> {
        let labels = options.labels.clone();
        let may_be_classes = matches!(self, Self::Numbers(1, _)) && !options.regression;
        match self {
            Self::Names(names, _) if options.regression => {
                let text = names.iter().find(|name| name.parse::<f32>().is_err()).or(names.first());
                Err(format!(
                    "--regression needs numbers as targets, and one is {:?}",
                    text.map_or("", String::as_str)
                ))
            }
            Self::Names(names, positions) => {
                let classes = match labels.is_empty() {
                    true => Classes::of(&names, &positions)?,
                    false => Classes::among(labels, &names)?,
                };
                Ok(ResolvedTargets {
                    target: Target::Class(classes.labels.len()),
                    values: positions
                        .iter()
                        .map(|&at| classes.numbers[at as usize] as f32)
                        .collect(),
                    respelled: classes.respelled(&names),
                    labels: classes.labels,
                })
            }
            Self::Numbers(width, values) | Self::Quantities(width, values) => {
                let has_classes = may_be_classes && values.iter().all(is_class);
                let least = values.iter().copied().reduce(f32::min).unwrap_or(0.0);
                if has_classes && labels.is_empty() && least >= FAR_FROM_ZERO {
                    return Err(format!(
                        "its targets are whole numbers from {least} up; if they are quantities, add --regression, and if they are classes, name them with --labels"
                    ));
                }
                let outputs = if has_classes {
                    values.iter().copied().fold(0.0, f32::max) as usize + 1
                } else {
                    width
                };
                if !labels.is_empty()
                    && (labels.len() < outputs || (!has_classes && labels.len() > outputs))
                {
                    return Err(format!(
                        "there are {} labels, but its targets need {outputs}",
                        labels.len()
                    ));
                }
                let target = match has_classes {
                    true => Target::Class(outputs.max(labels.len())),
                    false => Target::Values(width),
                };
                Ok(ResolvedTargets { target, labels, values, respelled: Vec::new() })
            }
        }
    }
}
