//! Whether targets are classes or amounts.

use cloister_graph::Target;

use super::Options;

/// For all examples together.
pub(super) const MAX_VALUES: usize = 1 << 28;

pub(super) enum Targets {
    /// So many for each example.
    Numbers(usize, Vec<f32>),
    /// Each example's position among the names.
    Names(Vec<String>, Vec<u32>),
}

impl Targets {
    /// Their kind, the classes' names, and the values to store.
    pub fn settle(self, options: &Options) -> Result<(Target, Vec<String>, Vec<f32>), String> {
        let mut labels = options.labels.clone();
        match self {
            Self::Names(names, _) if options.regression => {
                let text = names.iter().find(|name| name.parse::<f32>().is_err()).or(names.first());
                Err(format!(
                    "--regression needs numbers as targets, and one is {:?}",
                    text.map_or("", String::as_str)
                ))
            }
            Self::Names(names, positions) => {
                if labels.is_empty() {
                    labels.clone_from(&names);
                    labels.sort_by_cached_key(|name| (name.parse::<u64>().ok(), name.clone()));
                }
                let numbers: std::collections::HashMap<&String, usize> =
                    labels.iter().zip(0..).collect();
                let number = |name| {
                    numbers
                        .get(name)
                        .map(|&number| number as f32)
                        .ok_or_else(|| format!("its class {name:?} is not among the --labels"))
                };
                let numbers = names.iter().map(number).collect::<Result<Vec<_>, _>>()?;
                Ok((
                    Target::Class(labels.len()),
                    labels,
                    positions.iter().map(|&at| numbers[at as usize]).collect(),
                ))
            }
            Self::Numbers(width, values) => {
                let is_class = |value: &f32| {
                    value.fract() == 0.0 && (0.0..Target::MAX_CLASSES as f32).contains(value)
                };
                let has_classes = width == 1 && !options.regression && values.iter().all(is_class);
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
                Ok((
                    if has_classes {
                        Target::Class(outputs.max(labels.len()))
                    } else {
                        Target::Values(width)
                    },
                    labels,
                    values,
                ))
            }
        }
    }
}
