//! Sealing a data set on its owner's machine.

use std::path::{Path, PathBuf};

use cloister_formats::data::{self, Options};
use cloister_graph::{DataSet, Target};
use cloister_vault::{KeyFile, Kind};
use serde_json::{Value, json};

use crate::Error;
use crate::local::{Destination, check_distinct, key_path};

pub struct Sealed {
    pub path: PathBuf,
    pub key_path: PathBuf,
    pub key_is_new: bool,
    pub set: DataSet,
}

/// `progress` gets the examples that are done, and how many there are.
pub fn seal(
    source: &Path,
    (mut options, labels): (Options, Option<&Path>),
    to: &Destination,
    mut progress: impl FnMut(u64, u64),
) -> Result<Sealed, Error> {
    if let Some(path) = labels {
        options.labels = cloister_formats::labels::read(path)?;
    }
    let found = data::find(source, &options)?;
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
    for other in [source, &key_path].into_iter().chain(options.targets.as_deref()).chain(labels) {
        check_distinct(&path, other)?;
    }
    cloister_vault::check_replaceable(&path, Kind::Data)?;
    let ((key, key_is_new), set, mut done) =
        (KeyFile::Sealing.load_or_create(&key_path)?, found.set.clone(), 0);
    found.seal(&path, (&key, to.cipher), || {
        done += 1;
        progress(done, set.count);
    })?;
    Ok(Sealed { path, key_path, key_is_new, set })
}

impl Sealed {
    pub fn describe(&self) -> Value {
        let DataSet { count, dtype, shape, target, labels, .. } = &self.set;
        let (classes, targets) = match *target {
            Target::Class(classes) => (Some(classes), None),
            Target::Values(values) => (None, Some(values)),
        };
        json!({
            "sealed": self.path.to_string_lossy(), "key": self.key_path.to_string_lossy(), "examples": count,
            "dtype": dtype, "shape": shape, "classes": classes, "targets": targets, "labels": labels,
        })
    }
}
