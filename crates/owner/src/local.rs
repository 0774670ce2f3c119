//! Sealing and opening models on the owner's own machine.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use cloister_client::rows::{Outputs, Rows};
use cloister_client::tail::{Tail, views};
use cloister_engine::{Model, Planner, Runner};
use cloister_formats::{
    ImportedModel, LanguageOptions, ModelSource, PreparedModel, Quantize, Weights,
};
use cloister_graph::{
    Attachment, Bytes, ColumnEncoding, Detector, Dim, Origin, Port, TableColumn, Tensor,
};
use cloister_media::labels::{self, LabelsFile};
use cloister_media::table::{Frame, Layout, RowEncoder};
pub use cloister_media::text::{Pooling, PoolingOptions};
use cloister_media::{preprocess, text};
use cloister_vault::file::Output;
use cloister_vault::{Cipher, Key, KeyFile, Kind};

use crate::{Error, SourceFiles};

/// Options for importing a model.
#[derive(Clone, Default)]
pub struct ImportOptions {
    /// A Darknet model's weights file, or one of several ONNX files in a folder.
    pub weights: Option<PathBuf>,
    /// A file with the class names.
    pub labels: Option<PathBuf>,
    /// How to prepare photos: a file, or the name of a preset.
    pub preprocess: Option<PathBuf>,
    /// A table whose header names the features of a model that takes a matrix.
    pub columns: Option<PathBuf>,
    /// How a detector's outputs describe its boxes, if its file does not show that.
    pub boxes: Option<Detector>,
    /// The maximum length of each named dynamic dimension.
    pub bounds: Vec<(String, usize)>,
    /// How to quantize a language model's matrices.
    pub quantize: Option<Quantize>,
    /// The most tokens in a language model's prompt and answer together.
    pub context: Option<usize>,
    /// The number of tokens to whose multiples a language model's prompts and answers are padded.
    pub pad_tokens: Option<usize>,
    /// How an embedding model pools its tokens, if its folder does not say.
    pub pooling: PoolingOptions,
}

/// Where and how to write a sealed file.
#[derive(Clone)]
pub struct SealOptions {
    /// By default, the source's path with the extension `.sealed`, which a folder's name gains.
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
    /// Whether it is a model whose last nodes its callers fetch and run.
    pub has_tail: bool,
    /// What a model was sealed from. Any other file has none.
    pub sources: SourceFiles,
}

impl Default for SealOptions {
    fn default() -> Self {
        Self { output: None, key: None, cipher: Cipher::FOR_MODELS }
    }
}

/// A model's name is its file's stem, or its folder's whole name.
pub fn model_name(path: &Path) -> String {
    sealed_path(path).file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

/// The default output. A folder keeps the dots in its name, and its sealed file goes beside it.
fn sealed_path(model: &Path) -> PathBuf {
    if !model.is_dir() {
        return model.with_extension("sealed");
    }
    // "." and ".." have no name of their own.
    let resolved = model.file_name().is_none().then(|| model.canonicalize().ok()).flatten();
    resolved.as_deref().unwrap_or(model).components().as_path().with_added_extension("sealed")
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
    if sealed.is_dir() {
        return Err(cloister_vault::Error::NotSealed { path: sealed.to_owned() }.into());
    }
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

/// The nodes that follow the engine's outputs, if the model has such.
pub fn tail(model: &Model) -> Result<Option<Tail>, Error> {
    Ok(model.attachment(Attachment::TAIL)?.map(|bytes| Tail::load(&bytes)).transpose()?)
}

/// Runs a model and its tail on all rows of a table.
pub fn run_rows(runner: &mut Runner, model: &Model, rows: &Rows) -> Result<Outputs, Error> {
    let tail = tail(model)?;
    let run = |inputs: Vec<Tensor>| {
        let names = model.description().outputs.iter().map(|port| port.name.clone());
        let outputs = runner.run(model, &inputs)?;
        let outputs = Vec::from_iter(names.zip(outputs.iter().map(|view| view.to_tensor())));
        Ok(match &tail {
            Some(tail) => tail.run(&views(&outputs))?,
            None => outputs,
        })
    };
    Ok(rows.join(&rows.batches().map(run).collect::<Result<Vec<_>, Error>>()?)?)
}

/// Takes the names of a model's features from a table's header.
fn read_columns(path: &Path, model: &cloister_graph::Model) -> Result<Arc<[TableColumn]>, Error> {
    let frame = Frame::read(path, &Layout { header: Some(true), ..Layout::default() }, &[])?;
    let names =
        Vec::from_iter(frame.data_columns().into_iter().filter_map(|at| frame.names.get(at)));
    let width =
        RowEncoder::new(&model.inputs, &model.table, &model.quantization).map(|it| it.width());
    let problem = match width.filter(|_| !model.table.changes_rows()) {
        None => "the model does not take plain rows; leave out --columns".into(),
        Some(width) if width != names.len() => format!(
            "it names {} columns, but the model takes {width}; list only its features, in order",
            names.len()
        ),
        _ if std::collections::HashSet::<_>::from_iter(&names).len() < names.len() => {
            "two of its columns have one name; rename one".into()
        }
        _ => {
            let column =
                |name: &String| TableColumn { name: name.clone(), encoding: ColumnEncoding::Raw };
            return Ok(names.into_iter().map(column).collect());
        }
    };
    Err(Error::input(problem).context(path.display()))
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
        self.files().next().is_none()
            && self.bounds.is_empty()
            && self.boxes.is_none()
            && self.pooling == PoolingOptions::default()
            && !self.has_language_options()
    }

    pub(crate) fn has_language_options(&self) -> bool {
        self.language() != LanguageOptions::default()
    }

    fn language(&self) -> LanguageOptions {
        LanguageOptions { quantize: self.quantize, context: self.context, padding: self.pad_tokens }
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &Path> {
        [&self.weights, &self.labels, &self.preprocess, &self.columns]
            .into_iter()
            .flatten()
            .map(PathBuf::as_path)
    }

    /// Reads and checks a model that is only to be planned.
    pub fn outline(&self, model: &Path) -> Result<Planner, Error> {
        Ok(Planner::new(self.prepare(model, Weights::Unneeded)?.0.model)?)
    }

    /// Imports the model without reading its large weights. `weights` says where they are, unless
    /// the options name a file.
    fn prepare(
        &self,
        model: &Path,
        weights: Weights,
    ) -> Result<(PreparedModel, SourceFiles), Error> {
        let (imported, sources) = self.import(model, self.read(model, weights)?, weights)?;
        Ok((imported.prepare()?, sources))
    }

    pub(crate) fn read(&self, model: &Path, weights: Weights) -> Result<ModelSource, Error> {
        let weights = self.weights.as_deref().map_or(weights, Weights::At);
        Ok(ModelSource::read(model, weights, self.language(), &text::FILES)?)
    }

    /// Applies the options to what was [read](Self::read) from `model`, and adds its attachments
    /// and its identity.
    pub(crate) fn import(
        &self,
        model: &Path,
        mut source: ModelSource,
        weights: Weights,
    ) -> Result<(ImportedModel, SourceFiles), Error> {
        let is_outline = matches!(weights, Weights::Unneeded);
        self.annotate(&mut source.imported)?;
        let description = &mut source.imported.model;
        let takes_images = description.inputs.iter().any(|port| port.shape.len() == 4);
        let takes_tokens = description.inputs.iter().any(|port| port.name == "input_ids");
        let is_folder = model.is_dir();
        let mut attachments = Vec::new();
        if description.language.is_some() || (is_folder && takes_tokens && !takes_images) {
            attachments = text::attachments(&source.files, description, self.pooling)
                .map_err(|error| Error::from(error).context(model.display()))?;
        }
        if is_folder && attachments.is_empty() {
            self.read_settings(model, description, takes_images && !takes_tokens)?;
        }
        if attachments.is_empty() || description.language.is_some() {
            self.pooling.refuse()?;
        }
        let mut sources = SourceFiles::default();
        if !is_outline {
            sources = SourceFiles::hash(model, &source.paths, &source.imported)?;
        }
        let mut imported = source.attach(attachments)?;
        let quantized = self.quantize.map(|format| format.name().into());
        let origin = || Origin { quantized, ..Origin::new(sources.identity()) };
        imported.model.origin = (!is_outline).then(origin);
        Ok((imported, sources))
    }

    /// Takes a classifier's labels and an image model's preprocessing from its folder, unless the
    /// options name others.
    fn read_settings(
        &self,
        folder: &Path,
        model: &mut cloister_graph::Model,
        takes_images: bool,
    ) -> Result<(), Error> {
        let (config, steps) = (folder.join("config.json"), folder.join("preprocessor_config.json"));
        // Every config has labels, also if the model was exported without its head.
        if let Ok(LabelsFile { labels, problem_type }) = labels::read_classes(&config) {
            let has_scores =
                |port: &Port| matches!(port.shape[..], [_, Dim::Fixed(len)] if len == labels.len());
            if self.labels.is_none() && model.outputs.iter().any(has_scores) {
                (model.labels, model.problem_type) = (labels, problem_type);
            }
        }
        if !takes_images || self.preprocess.is_some() {
            return Ok(());
        }
        if steps.exists() {
            let advice = "give the steps with --preprocess, or seal the ONNX file alone";
            let found = preprocess::read(&steps)
                .map_err(|error| Error::input(format!("{error}\nElse {advice}")));
            model.preprocess = Some(found?);
        } else if let Ok(of_timm) = preprocess::read(&config) {
            model.preprocess = Some(of_timm);
        }
        Ok(())
    }

    pub(crate) fn annotate(&self, imported: &mut ImportedModel) -> Result<(), Error> {
        if imported.model.language.is_none() && self.has_language_options() {
            return Err(Error::input(
                "--quantize, --context and --pad-tokens are only for a language model in \
                 safetensors or GGUF; leave them out",
            ));
        } else if imported.model.language.is_some() {
            if self.labels.is_some() || self.preprocess.is_some() {
                return Err(Error::input(
                    "a language model takes neither --labels nor --preprocess",
                ));
            } else if self.bounds.iter().any(|(name, _)| name == "length") {
                return Err(Error::input(
                    "limit a language model's length with --context, not --dim",
                ));
            }
        }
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
        if let Some(path) = &self.columns {
            imported.model.table.columns = read_columns(path, &imported.model)?;
        }
        imported.model.detector = self.boxes.clone().or(imported.model.detector.take());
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
        let path = to.output.clone().unwrap_or_else(|| sealed_path(model));
        let key_path = key_path(&path, to.key.as_deref());
        let (prepared, sources) = self.prepare(model, Weights::Beside)?;
        for source in [model, &key_path].into_iter().chain(self.files()).chain(prepared.files()) {
            check_distinct(&path, source)?;
        }
        Output::Sealed(Kind::Model).check(&path)?;
        // Refuse now whatever a server would refuse later, while the owner can still fix it.
        let outline = Planner::new(prepared.model.clone())?;
        outline.plan(
            &prepared.model.sample().shapes,
            Bytes(usize::MAX),
            (cloister_engine::Isa::best(), 1),
        )?;
        drop(outline);

        let (key, key_is_new) = KeyFile::Sealing.load_or_create(&key_path)?;
        let (total, mut done) = (prepared.weight_bytes()?, 0);
        prepared.seal(&path, (&key, to.cipher), |bytes| {
            done += bytes as u64;
            progress(done, total);
        })?;
        let weights = Bytes(prepared.model.weight_lens()?.iter().sum::<u64>() as usize);
        let has_tail = prepared.model.has_tail();
        Ok(SealedFile { path, key_path, key_is_new, weights, has_tail, sources })
    }
}
