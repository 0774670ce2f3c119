//! The labels of texts, which are read as the target column of a table is.

use std::collections::HashMap;

use cloister_graph::Labels;
use serde_json::Value;

use super::records::Records;
use crate::Error;
use crate::data::Options;
use crate::data::classes::Classes;
use crate::data::targets::{MAX_VALUES, ResolvedTargets, Targets};
use crate::table::numbers::{DecimalHints, Number};
use crate::table::{DecimalMark, is_missing, shown};

/// The labels of all examples so far.
#[derive(Default)]
pub(super) struct LabelScan {
    /// The number of values in each example's label.
    width: usize,
    /// Each distinct label, with its index and its first line.
    distinct: HashMap<String, (u32, u64)>,
    positions: Vec<u32>,
}

impl LabelScan {
    /// Adds an example's target fields, of which each is a name, a number or a list of numbers.
    pub fn add(&mut self, line: u64, fields: &[&Value], is_regression: bool) -> Result<(), String> {
        let mut values = Vec::new();
        for &field in fields {
            match field {
                Value::Array(list) if is_regression => values.extend(list),
                Value::Array(_) => {
                    return Err(
                        "its label is a list; give each text one class, or add --regression \
                                for a list of quantities"
                            .into(),
                    );
                }
                single => values.push(single),
            }
        }
        if self.positions.is_empty() {
            self.width = values.len();
        }
        if values.is_empty() {
            return Err("its label is an empty list".into());
        } else if values.len() != self.width {
            return Err(format!(
                "its label has {} values, and the first {}",
                values.len(),
                self.width
            ));
        } else if self.positions.len() + values.len() > MAX_VALUES {
            return Err("there are too many examples; split the file".into());
        }
        for value in values {
            let name = match value {
                Value::String(name) if !is_missing(name.trim()) => name.trim().to_owned(),
                Value::Number(_) | Value::Bool(_) => value.to_string(),
                _ => {
                    return Err(format!(
                        "its label {} is neither a class nor a number; correct it, or leave it \
                         out with --skip-line {line}",
                        shown(&value.to_string())
                    ));
                }
            };
            let next = (self.distinct.len() as u32, line);
            self.positions.push(self.distinct.entry(name).or_insert(next).0);
        }
        Ok(())
    }

    /// Without `--labels`, names are numbered as in `own`, the model's labels, if it has them all.
    pub fn resolve(
        self,
        records: &Records,
        options: &Options,
        own: &Labels,
    ) -> Result<Result<ResolvedTargets, String>, Error> {
        let mut distinct = Vec::from_iter(self.distinct);
        distinct.sort_by_key(|&(_, (index, _))| index);
        let (names, lines): (Vec<_>, Vec<_>) =
            distinct.into_iter().map(|(name, (_, line))| (name, line)).unzip();
        let are_quantities = options.regression || self.width > 1;
        let listed = match options.labels.is_empty() {
            true => Vec::from_iter(own.iter().map(String::from)),
            false => options.labels.clone(),
        };
        if !are_quantities && Classes::among(listed.clone(), &names).is_ok() {
            let options = Options { labels: listed, ..Options::default() };
            return Ok(Targets::Names(names, self.positions).resolve(&options));
        }

        let (mark, has_semicolons) = match records {
            Records::Lines { .. } => (Some(DecimalMark::Point), false),
            Records::Table { source, .. } => (options.layout.decimal, source.delimiter == b';'),
        };
        let numbers = Vec::from_iter(names.iter().map(|name| Number::parse(name, mark)));
        if let Some(at) = numbers.iter().position(Option::is_none) {
            let problem = match numbers.iter().any(Option::is_some) {
                _ if are_quantities => "is not a number; correct it",
                true if options.labels.is_empty() => {
                    "is text, and others are numbers; correct it, or list all classes with --labels"
                }
                _ => {
                    let is_unlisted = |at: &usize| {
                        !options.labels.is_empty()
                            && Classes::among(listed.clone(), &names[*at..=*at]).is_err()
                    };
                    let line = (0..names.len()).find(is_unlisted).map(|at| lines[at]);
                    return match (Targets::Names(names, self.positions).resolve(options), line) {
                        (Err(problem), Some(line)) => Err(records.invalid(line, problem)),
                        (resolved, _) => Ok(resolved),
                    };
                }
            };
            let problem = format!("its label {:?} {problem}", shown(&names[at]));
            return Err(records.invalid(lines[at], problem));
        }
        let (numbers, mut hints) =
            (Vec::from_iter(numbers.into_iter().flatten()), DecimalHints::default());
        for ((name, &line), number) in names.iter().zip(&lines).zip(&numbers) {
            hints.note(line, name, number);
        }
        let mark = mark.map_or_else(|| hints.decide(has_semicolons), Ok);
        let mark = mark.map_err(|(line, problem)| records.invalid(line, problem))?;
        let values = self.positions.iter().map(|&at| numbers[at as usize].value(mark)).collect();
        let targets = match numbers.iter().any(|number| !number.unit.is_empty()) {
            true => Targets::Quantities(self.width, values),
            false => Targets::Numbers(self.width, values),
        };
        Ok(targets.resolve(options))
    }
}
