//! Whether targets are classes or quantities.

use cloister_graph::Target;

use super::Options;
use super::classes::Classes;

/// For all examples together.
pub(super) const MAX_VALUES: usize = 1 << 28;

pub(super) enum Targets {
    /// So many for each example.
    Numbers(usize, Vec<f32>),
    /// The same, but no classes even if they are whole.
    Quantities(usize, Vec<f32>),
    /// Each example's position among the names.
    Names(Vec<String>, Vec<u32>),
}

pub(super) struct Settled {
    pub target: Target,
    pub labels: Vec<String>,
    /// What is stored.
    pub values: Vec<f32>,
    /// See [`Classes::respelled`].
    pub respelled: Vec<(String, String)>,
}

pub(super) fn is_class(value: &f32) -> bool {
    value.fract() == 0.0 && (0.0..Target::MAX_CLASSES as f32).contains(value)
}

impl Targets {
    pub fn settle(self, options: &Options) -> Result<Settled, String> {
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
                Ok(Settled {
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
                Ok(Settled { target, labels, values, respelled: Vec::new() })
            }
        }
    }
}
