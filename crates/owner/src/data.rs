//! Sealing a data set on its owner's machine.

use std::path::{Path, PathBuf};

use cloister_graph::{DataSet, Target};
use cloister_media::data::{self, Column, Options, TableSummary, TextSummary};
use cloister_vault::file::Output;
use cloister_vault::{KeyFile, Kind};
use serde_json::{Value, json};

use crate::Error;
use crate::local::{ImportOptions, SealOptions, check_distinct, key_path};

/// The most items that a note lists.
const MAX_LISTED: usize = 10;

/// A data set that has been sealed.
pub struct SealedData {
    /// The sealed file.
    pub path: PathBuf,
    /// Its key file.
    pub key_path: PathBuf,
    /// Whether the key file was created by this call.
    pub key_is_new: bool,
    /// The examples' count, type and shape, and their targets.
    pub set: DataSet,
    /// How the source was parsed, if it is a table.
    pub table: Option<TableSummary>,
    /// What was found in the source, if it is text.
    pub text: Option<TextSummary>,
    /// Names that were taken for another spelling of a class, each with that class's label.
    pub respelled: Vec<(String, String)>,
}

/// The files that say how to read a data set, beside its own.
#[derive(Default)]
pub struct DataFiles {
    /// A file with the class names.
    pub labels: Option<PathBuf>,
    /// The model to tokenize text for, in any form that can be trained.
    pub model: Option<PathBuf>,
    /// That model's key, if it is sealed. By default, it is beside the model.
    pub model_key: Option<PathBuf>,
    /// Which of the ONNX files in that model's folder to take.
    pub weights: Option<PathBuf>,
}

/// Seals the data set at `source`. `progress` is called with the number of examples done and the
/// total.
pub fn seal(
    source: &Path,
    mut options: Options,
    DataFiles { labels, model, model_key, weights }: &DataFiles,
    to: &SealOptions,
    mut progress: impl FnMut(u64, u64),
) -> Result<SealedData, Error> {
    if let Some(path) = labels {
        options.labels = cloister_media::labels::read(path)?;
    }
    let found = match model {
        Some(model) => {
            let import = ImportOptions { weights: weights.clone(), ..ImportOptions::default() };
            data::find_texts(
                source,
                &options,
                import.text_model(model, model_key.as_deref())?.into(),
            )?
        }
        None if model_key.is_some() || weights.is_some() => {
            return Err(Error::input("--model-key and --weights need a model; name it with --for"));
        }
        None => data::find(source, &options)?,
    };
    let path = to.output.clone().unwrap_or_else(|| {
        let is_packed = source.extension().is_some_and(|ending| ending == "gz");
        let whole = if source.file_name().is_some() {
            source.into()
        } else {
            source.canonicalize().unwrap_or_default()
        };
        let part = options.split.as_ref().map_or(String::new(), |part| format!("{part}."));
        let ending = part.replace('/', "-") + "sealed";
        (if is_packed { whole.with_extension("") } else { whole }).with_extension(ending)
    });
    let key_path = key_path(&path, to.key.as_deref());
    let named = [&options.targets, labels, model].into_iter().flatten().map(PathBuf::as_path);
    for other in [source, &key_path].into_iter().chain(named) {
        check_distinct(&path, other)?;
    }
    Output::Sealed(Kind::Data).check(&path)?;
    let ((key, key_is_new), set, mut done) =
        (KeyFile::Sealing.load_or_create(&key_path)?, found.set.clone(), 0);
    let (table, text, respelled) =
        (found.table.clone(), found.text.clone(), found.respelled.clone());
    found.seal(&path, (&key, to.cipher), || {
        done += 1;
        progress(done, set.count);
    })?;
    Ok(SealedData { path, key_path, key_is_new, set, table, text, respelled })
}

impl SealedData {
    /// The JSON result of `cloister data seal`.
    pub fn describe(&self) -> Value {
        let DataSet { count, dtype, shape, target, labels, .. } = &self.set;
        let (classes, targets) = match *target {
            Target::Class(classes) => (Some(classes), None),
            Target::Values(values) => (None, Some(values)),
            Target::NextToken => (None, None),
        };
        json!({
            "sealed": self.path.to_string_lossy(), "key": self.key_path.to_string_lossy(), "examples": count,
            "dtype": dtype, "shape": shape, "classes": classes, "targets": targets, "labels": labels,
            "target_columns": self.table.as_ref().map(|table| &table.targets),
            "header_line": self.table.as_ref().and_then(|table| table.header_line),
            "set_aside": self.table.as_ref().map(|it| Vec::from_iter(it.set_aside.iter().map(|it| &it.0))),
            "categorical_columns": self.table.as_ref().map(|table| &table.categorical),
            "ignored_lines": self.ignored_lines(),
            "longest": self.text.as_ref().map(|text| text.longest),
            "truncated": self.text.as_ref().map(|text| text.truncated),
        })
    }

    fn ignored_lines(&self) -> Option<&[u64]> {
        let of_table = self.table.as_ref().map(|table| &table.ignored_lines[..]);
        of_table.or(self.text.as_ref().map(|text| &text.ignored_lines[..]))
    }

    /// Messages for the owner to check: a table's target column, and everything that was skipped or
    /// reinterpreted.
    pub fn notes(&self) -> Vec<String> {
        let mut notes = Vec::new();
        let mut note = |start: &str, items: Vec<String>| {
            let listed = items[..items.len().min(MAX_LISTED)].join(", ");
            match items.len() {
                0 => {}
                1..=MAX_LISTED => notes.push(format!("{start} {listed}")),
                count => notes.push(format!("{start} {listed} and {} more", count - MAX_LISTED)),
            }
        };
        if let Some(table @ TableSummary { targets, ignored_lines, percentages, .. }) = &self.table
        {
            let columns = |all: &[Column]| all.iter().map(Column::to_string).collect();
            note("the target is", columns(targets));
            note(
                "left out as a title or units:",
                ignored_lines.iter().map(|line| format!("line {line}")).collect(),
            );
            note("25% is read as 25 in", columns(percentages));
            let set_aside =
                table.set_aside.iter().map(|(column, why)| format!("{column} as {why}"));
            note("set aside, unless you name it with --keep:", set_aside.collect());
            note("read as categories:", columns(&table.categorical));
            note("missing values get the mean, and a flag, in", columns(&table.incomplete));
        }
        if let Some(TextSummary { ignored_lines, .. }) = &self.text {
            let lines = ignored_lines.iter().map(|line| format!("line {line}"));
            note("left out as a title:", lines.collect());
            let classes =
                self.set.labels.iter().zip(0..).map(|(it, class)| format!("{class} {it:?}"));
            note("the classes are", classes.collect());
        }
        note(
            "read as one class:",
            self.respelled.iter().map(|(name, label)| format!("{name:?} as {label:?}")).collect(),
        );
        if let Some(&TextSummary { truncated, special_token_line, .. }) = self.text.as_ref() {
            if truncated > 0 {
                notes.push(format!(
                    "cut {truncated} of {} examples, which were too long",
                    self.set.count
                ));
            }
            notes.extend(special_token_line.map(|line| {
                format!("special tokens that are spelled out stay text, as on line {line}")
            }));
        }
        notes
    }
}
