//! Sealing and opening models on the owner's own machine.

use std::path::{Path, PathBuf};

use cloister_engine::{Model, Planner};
use cloister_formats::{ImportedModel, PreparedModel, Weights};
use cloister_graph::Bytes;
use cloister_media::labels::{self, LabelsFile};
use cloister_media::preprocess;
use cloister_vault::file::Output;
use cloister_vault::{Cipher, Key, KeyFile, Kind};

use crate::Error;

/// Options for importing a model.
#[derive(Clone, Default)]
pub struct ImportOptions {
    /// A Darknet model's weights file.
    pub weights: Option<PathBuf>,
    /// A file with the class names.
    pub labels: Option<PathBuf>,
    /// How to prepare photos: a file, or the name of a preset.
    pub preprocess: Option<PathBuf>,
    /// The maximum length of each named dynamic dimension.
    pub bounds: Vec<(String, usize)>,
}

/// Where and how to write a sealed file.
#[derive(Clone, Default)]
pub struct SealOptions {
    /// By default, the source's path with the extension `.sealed`.
    pub output: Option<PathBuf>,
    /// By default, the output's path with the extension `.key`. The key is created if it is
    /// missing.
    pub key: Option<PathBuf>,
    /// The cipher for the file's chunks.
    pub cipher: Cipher,
}

/// A file that has been sealed.
pub struct SealedFile {
    /// The sealed file.
    pub path: PathBuf,
    /// Its key file.
    pub key_path: PathBuf,
    /// Whether the key file was created by this call.
    pub key_is_new: bool,
    /// The size of a model's weights, or of any other file's content.
    pub weights: Bytes,
}

/// A model's name is its file's stem.
pub fn model_name(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

pub(crate) fn key_path(sealed: &Path, named: Option<&Path>) -> PathBuf {
    named.map_or_else(|| sealed.with_extension("key"), Path::to_owned)
}

/// Loads a model's key from `named`, or else from beside `sealed`.
pub fn key_for(sealed: &Path, named: Option<&Path>) -> Result<Key, Error> {
    load_key(sealed, named, ("model", "--key"))
}

/// Like [`key_for`], for any kind of file. `what` and `flag` go into the error message.
pub(crate) fn load_key(
    sealed: &Path,
    named: Option<&Path>,
    (what, flag): (&str, &str),
) -> Result<Key, Error> {
    // A problem with the file itself is more useful to report than a missing key.
    cloister_vault::digest(sealed)?;
    let path = key_path(sealed, named);
    KeyFile::Sealing.load(&path).map_err(|error| match error {
        missing if missing.is_not_found() => Error::input(format!(
            "there is no key {}; put the {what}'s key there, or name it with {flag}",
            path.display()
        )),
        other => other.into(),
    })
}

/// Opens a sealed model with the key at `key`, or else the one beside it.
pub fn open(sealed: &Path, key: Option<&Path>) -> Result<Model, Error> {
    Ok(Model::open(sealed, &key_for(sealed, key)?)?)
}

/// Refuses to write a result over a file that it is made from.
pub fn check_distinct(output: &Path, source: &Path) -> Result<(), Error> {
    let real = |path: &Path| path.canonicalize().or_else(|_| std::path::absolute(path)).ok();
    if real(output) == real(source) {
        return Err(Error::input(format!(
            "{} would be overwritten; name another output",
            source.display()
        )));
    }
    Ok(())
}

impl ImportOptions {
    /// Whether no option is set.
    pub fn is_empty(&self) -> bool {
        self.files().next().is_none() && self.bounds.is_empty()
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &Path> {
        [&self.weights, &self.labels, &self.preprocess].into_iter().flatten().map(PathBuf::as_path)
    }

    /// Reads and checks a model that is only to be planned.
    pub fn outline(&self, model: &Path) -> Result<Planner, Error> {
        Ok(Planner::new(self.prepare(model, Weights::Unneeded)?.model)?)
    }

    /// Imports the model without reading its large weights. `weights` says where they are, unless
    /// the options name a file.
    fn prepare(&self, model: &Path, weights: Weights) -> Result<PreparedModel, Error> {
        let mut imported = cloister_formats::read_model(
            model,
            self.weights.as_deref().map_or(weights, Weights::At),
        )?;
        self.annotate(&mut imported)?;
        Ok(imported.prepare()?)
    }

    pub(crate) fn annotate(&self, imported: &mut ImportedModel) -> Result<(), Error> {
        if let Some(path) = &self.labels {
            let LabelsFile { labels, problem_type } = labels::read_classes(path)?;
            if !labels.is_empty() {
                imported.model.labels = labels;
            }
            imported.model.problem_type = problem_type.or(imported.model.problem_type);
        }
        if let Some(path) = &self.preprocess {
            imported.model.preprocess = Some(preprocess::named(path, &imported.model.inputs)?);
        }
        imported.model.bounds.extend(self.bounds.iter().cloned());
        Ok(())
    }

    /// Imports and seals a model. `progress` is called with the number of bytes done and the total.
    pub fn seal(
        &self,
        model: &Path,
        to: &SealOptions,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<SealedFile, Error> {
        let path = to.output.clone().unwrap_or_else(|| model.with_extension("sealed"));
        let key_path = key_path(&path, to.key.as_deref());
        let prepared = self.prepare(model, Weights::Beside)?;
        for source in [model, &key_path].into_iter().chain(self.files()).chain(prepared.files()) {
            check_distinct(&path, source)?;
        }
        Output::Sealed(Kind::Model).check(&path)?;
        // Refuse now whatever a server would refuse later, while the owner can still fix it.
        let outline = Planner::new(prepared.model.clone())?;
        outline.plan(&prepared.model.sample().shapes, Bytes(usize::MAX), 1)?;
        drop(outline);

        let (key, key_is_new) = KeyFile::Sealing.load_or_create(&key_path)?;
        let (total, mut done) = (prepared.weight_bytes()?, 0);
        prepared.seal(&path, (&key, to.cipher), |bytes| {
            done += bytes as u64;
            progress(done, total);
        })?;
        Ok(SealedFile { path, key_path, key_is_new, weights: Bytes(total as usize) })
    }
}
