//! Sealing and opening models on the owner's own machine.

use std::path::{Path, PathBuf};

use cloister_engine::{Model, Outline};
use cloister_formats::{ImportedModel, Prepared, Weights};
use cloister_graph::Bytes;
use cloister_media::labels::{self, Classes};
use cloister_media::preprocess;
use cloister_vault::file::Output;
use cloister_vault::{Cipher, Key, KeyFile, Kind};

use crate::Error;

/// What may be said about a model besides its file.
#[derive(Clone, Default)]
pub struct Import {
    /// A Darknet model's.
    pub weights: Option<PathBuf>,
    pub labels: Option<PathBuf>,
    /// A file, or the name of a preset.
    pub preprocess: Option<PathBuf>,
    /// The greatest length of named dimensions.
    pub bounds: Vec<(String, usize)>,
}

#[derive(Clone, Default)]
pub struct Destination {
    pub output: Option<PathBuf>,
    pub key: Option<PathBuf>,
    pub cipher: Cipher,
}

pub struct Sealed {
    pub path: PathBuf,
    pub key_path: PathBuf,
    pub key_is_new: bool,
    pub weights: Bytes,
}

/// A model's name is its file's stem.
pub fn model_name(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

pub(crate) fn key_path(sealed: &Path, named: Option<&Path>) -> PathBuf {
    named.map_or_else(|| sealed.with_extension("key"), Path::to_owned)
}

/// The key at `named`, or else the one beside `sealed`.
pub fn key_for(sealed: &Path, named: Option<&Path>) -> Result<Key, Error> {
    key_under(sealed, named, ("model", "--key"))
}

/// The same for any kind of file, whose key has its own flag.
pub(crate) fn key_under(
    sealed: &Path,
    named: Option<&Path>,
    (what, flag): (&str, &str),
) -> Result<Key, Error> {
    // What is wrong with the file itself says more than that it has no key.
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

impl Import {
    pub fn is_empty(&self) -> bool {
        self.files().next().is_none() && self.bounds.is_empty()
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &Path> {
        [&self.weights, &self.labels, &self.preprocess].into_iter().flatten().map(PathBuf::as_path)
    }

    /// Reads and checks a model that is only to be planned.
    pub fn outline(&self, model: &Path) -> Result<Outline, Error> {
        Ok(Outline::new(self.prepare(model, Weights::Unneeded)?.model)?)
    }

    /// Reads no large weight. `weights` holds unless they are named.
    fn prepare(&self, model: &Path, weights: Weights) -> Result<Prepared, Error> {
        let mut draft = cloister_formats::read_model(
            model,
            self.weights.as_deref().map_or(weights, Weights::At),
        )?;
        self.annotate(&mut draft)?;
        Ok(draft.prepare()?)
    }

    pub(crate) fn annotate(&self, draft: &mut ImportedModel) -> Result<(), Error> {
        if let Some(path) = &self.labels {
            let Classes { labels, problem_type } = labels::read_classes(path)?;
            if !labels.is_empty() {
                draft.model.labels = labels;
            }
            draft.model.problem_type = problem_type.or(draft.model.problem_type);
        }
        if let Some(path) = &self.preprocess {
            draft.model.preprocess = Some(preprocess::named(path, &draft.model.inputs)?);
        }
        draft.model.bounds.extend(self.bounds.iter().cloned());
        Ok(())
    }

    /// `progress` gets the bytes that are done, and how many there are.
    pub fn seal(
        &self,
        model: &Path,
        to: &Destination,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Sealed, Error> {
        let path = to.output.clone().unwrap_or_else(|| model.with_extension("sealed"));
        let key_path = key_path(&path, to.key.as_deref());
        let prepared = self.prepare(model, Weights::Beside)?;
        for source in [model, &key_path].into_iter().chain(self.files()).chain(prepared.files()) {
            check_distinct(&path, source)?;
        }
        Output::Sealed(Kind::Model).check(&path)?;
        // Whatever the engine would refuse is refused now, by the one who can still mend it.
        let outline = Outline::new(prepared.model.clone())?;
        outline.plan(&prepared.model.sample().shapes, Bytes(usize::MAX), 1)?;
        drop(outline);

        let (key, key_is_new) = KeyFile::Sealing.load_or_create(&key_path)?;
        let (total, mut done) = (prepared.weight_bytes()?, 0);
        prepared.seal(&path, (&key, to.cipher), |bytes| {
            done += bytes as u64;
            progress(done, total);
        })?;
        Ok(Sealed { path, key_path, key_is_new, weights: Bytes(total as usize) })
    }
}
