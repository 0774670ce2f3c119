//! Training on the owner's own machine, and preparing and checking attested runs.

mod baseline;
mod plot;
mod results;
mod run_files;
mod start;

use std::path::{Path, PathBuf};

use cloister_formats::PreparedModel;
use cloister_graph::{Attachment, Constant, DType, DataSet, Recipe, Target};
use cloister_media::photo::ImageInput;
use cloister_media::preprocess;
use cloister_train::{
    HostOptions, Progress, Report, Score, SealedInput, Settings, TrainJob, TrainOptions,
    TrainOutcome, Trainer,
};
use cloister_vault::file::Output;
use cloister_vault::{
    Access, AtomicFile, Cipher, Error as VaultError, Key, KeyFile, Kind as Content, Reader,
};
use serde_json::{Value, json};

use crate::Error;
use crate::local::{ImportOptions, check_distinct, key_path, load_key};

pub use baseline::Baseline;
pub use results::{Collected, RunVerifier};
pub use run_files::RunFiles;

/// A model, its data and the options to train it with.
pub struct TrainRequest {
    /// A Darknet cfg, an ONNX or GGUF file, a Hugging Face folder or a sealed model. A table needs
    /// none.
    pub model: Option<PathBuf>,
    /// A sealed model's key. By default, it is beside the model.
    pub model_key: Option<PathBuf>,
    /// How to import the model.
    pub import: ImportOptions,
    /// The sealed training set.
    pub data: PathBuf,
    /// A sealed validation set.
    pub validation: Option<PathBuf>,
    /// The key of both data sets. By default, each one's key is beside it.
    pub data_key: Option<PathBuf>,
    /// The hyperparameters.
    pub options: TrainOptions,
}

/// A local run that is ready to start, or to resume from its checkpoint.
pub struct Training {
    trainer: Trainer,
    key: Key,
    plot: Option<PathBuf>,
    /// What the result is compared with.
    pub baseline: Baseline,
    /// What the owner should know about the model before it trains.
    pub note: Option<String>,
    /// The key file that the trained model will be sealed under.
    pub key_path: PathBuf,
    /// Whether that key file was just created.
    pub key_is_new: bool,
}

struct TrainInputs {
    start: PreparedModel,
    model_key: Option<Key>,
    data: Vec<(PathBuf, Key)>,
    settings: Settings,
    baseline: Baseline,
    /// Whether the weights are given and the data are photos, but nothing says how to scale them.
    lacks_preprocessing: bool,
}

impl TrainRequest {
    /// Checks all inputs and outputs, and restores the checkpoint if there is one. `key` is the
    /// trained model's key file, and `plot` is where to draw the loss.
    pub fn open(
        &self,
        host: HostOptions,
        key: Option<&Path>,
        plot: Option<PathBuf>,
    ) -> Result<Training, Error> {
        let (parts, key_path) = (self.gather()?, key_path(&host.output, key));
        let state = ["state", "lock"].map(|name| host.state.join(name));
        for output in plot.iter().chain([&host.output]) {
            let others = [&key_path, &host.state].into_iter().chain(&state);
            self.sources(&parts)
                .chain(others.map(PathBuf::as_path))
                .try_for_each(|source| check_distinct(output, source))?;
        }
        Output::Sealed(Content::Model).check(&host.output)?;
        plot.as_deref().map_or(Ok(()), check_plot)?;
        if let Some(plot) = plot.as_ref().filter(|plot| plot.parent() != Some(&host.state)) {
            check_distinct(plot, &host.output)?;
            drop(AtomicFile::create(plot, Access::Owner)?);
        }
        // A run that has begun goes on with the steps that it had.
        if !state[0].exists() {
            parts.check_preprocessing()?;
        }
        let state_key = parts.sources()?[0].state_key(parts.model_key.as_ref());
        let job = parts.job(self.model_path())?;
        if self.options.new_head && !state[0].exists() {
            job.check_new_head()?;
        }
        let (baseline, note) = (parts.baseline, parts.note_on_fixed_constants());
        drop(parts);
        let trainer = Trainer::open(job, state_key, host)?;
        let (key, key_is_new) = KeyFile::Sealing.load_or_create(&key_path)?;
        Ok(Training { trainer, key, plot, baseline, note, key_path, key_is_new })
    }

    /// What errors call the model.
    fn model_path(&self) -> &Path {
        self.model.as_deref().unwrap_or("the default network".as_ref())
    }

    fn sources<'a>(&'a self, parts: &'a TrainInputs) -> impl Iterator<Item = &'a Path> {
        let named = [&self.data]
            .into_iter()
            .chain(&self.model)
            .chain(&self.validation)
            .map(PathBuf::as_path);
        named.chain(self.import.files()).chain(parts.start.files())
    }

    fn gather(&self) -> Result<TrainInputs, Error> {
        let mut data = Vec::new();
        for path in [&self.data].into_iter().chain(&self.validation) {
            if !cloister_vault::is_sealed(path)? {
                return Err(Error::input(format!(
                    "{} is not sealed; run `cloister data seal` on it",
                    path.display()
                )));
            }
            data.push((
                path.clone(),
                load_key(path, self.data_key.as_deref(), ("data set", "--data-key"))?,
            ));
        }
        let describe_set = |(path, key): &(PathBuf, Key)| {
            DataSet::decode(&Reader::open(path, key, Content::Data)?.1)
                .map_err(|problem| Error::input(problem).context(path.display()))
        };
        let set = describe_set(&data[0])?;

        let key_of = |path| start::key_if_sealed(path, self.model_key.as_deref());
        let model_key = self.model.as_deref().map(key_of).transpose()?.flatten();
        let (mut imported, recipe) = match &self.model {
            None if self.import.weights.is_some() || self.options.new_head => {
                return Err(Error::input("--weights and --new-head need a --model"));
            }
            None => {
                let (mut network, recipe) =
                    cloister_formats::network_for_table(&set, self.options.seed)?;
                self.import.annotate(&mut network)?;
                (network, Some(recipe))
            }
            Some(path) => {
                self.import.import_to_train((path, model_key.as_ref()), self.options.seed)?
            }
        };
        if recipe.is_some() && self.options.new_head {
            return Err(Error::input(
                "--new-head is not for a cfg; change the size of its last layer there",
            ));
        }
        imported.check_data(&set, self.options.new_head)?;
        if set.text.is_some() && matches!(set.target, Target::Values(_)) {
            start::serve_as_regression(&mut imported)?;
        }
        let recipe = recipe.or_else(|| set.text.as_ref().map(|_| Recipe::for_text()));
        let labels =
            self.import.labels.as_ref().map(|_| std::mem::take(&mut imported.model.labels));
        let labels = labels.filter(|labels| !labels.is_empty());
        let outputs = set.target.outputs().unwrap_or(0);
        let mut start = imported
            .prepare_to_train(self.options.new_head.then_some((outputs, self.options.seed)))?;
        if let Some(labels) = labels {
            start.model.labels = labels;
            start.check_labels()?;
        }
        if set.text.is_some() && start.model.attachment(Attachment::TOKENIZER).is_none() {
            return Err(start::no_tokenizer(self.model_path()));
        }
        let takes_photos = |port| {
            ImageInput::of(port, None)
                .is_ok_and(|frame| frame.size.is_none_or(|[height, _]| height > 1))
        };
        let lacks_preprocessing = recipe.is_none()
            && set.has_pixels()
            && set.scale.is_none()
            && start.model.preprocess.is_none()
            && start.model.inputs.iter().any(takes_photos);
        Ok(TrainInputs {
            lacks_preprocessing,
            baseline: Baseline::of(
                &describe_set(data.last().expect("there is a training set"))?,
                &start.model,
            ),
            start,
            model_key,
            data,
            settings: self.options.resolve(recipe.as_ref(), set.count)?,
        })
    }
}

impl TrainInputs {
    fn check_preprocessing(&self) -> Result<(), Error> {
        if !self.lacks_preprocessing {
            return Ok(());
        }
        Err(Error::input(format!(
            "the data are pixels, and the model does not say how to prepare them. Name the steps \
             that it was trained with by --preprocess: its preprocessor_config.json, or one of {}. \
             For an untrained model, take unit",
            preprocess::presets()
        )))
    }

    /// PyTorch's exporter folds a parameter that is reshaped, and the result looks like any constant.
    fn note_on_fixed_constants(&self) -> Option<String> {
        let is_folded = |constant: &&Constant| {
            ["onnx::Add_", "onnx::Mul_"].iter().any(|prefix| constant.name.starts_with(prefix))
                && constant.dtype == DType::Float32
                && constant.shape.iter().product::<usize>() > 1
        };
        let count = self.start.model.constants.iter().filter(is_folded).count();
        (count > 0 && self.settings.lora.is_none()).then(|| {
            format!(
                "{count} constants have lost their names in the export, and stay fixed; if they are \
                 parameters, export with do_constant_folding=False"
            )
        })
    }

    fn sources(&self) -> Result<Vec<SealedInput>, Error> {
        Ok(self
            .data
            .iter()
            .map(|(path, key)| SealedInput::open(path, key.clone()))
            .collect::<Result<_, _>>()?)
    }

    /// Seals the model into an anonymous temporary file, under a key that is never stored.
    fn job(&self, model: &Path) -> Result<TrainJob, Error> {
        let (folder, key) = (std::env::temp_dir(), Key::generate());
        let file = tempfile::tempfile().map_err(VaultError::io("write to", &folder))?;
        let blob =
            Box::new(self.start.seal_into(file, &folder, (&key, Cipher::default()), drop)?);
        Ok(TrainJob::new(
            SealedInput { blob, path: model.into(), key },
            self.sources()?,
            self.settings.clone(),
        )?)
    }
}

impl Training {
    /// The number of steps that are done, and the total.
    pub fn steps(&self) -> [u64; 2] {
        self.trainer.report().steps
    }

    /// Trains to the end. `observe` is called after each step, and an error from it stops the run.
    pub fn run(
        self,
        mut observe: impl FnMut(&Progress) -> Result<(), Error>,
    ) -> Result<TrainOutcome, Error> {
        let outcome = self.trainer.run(&self.key, |progress, _| {
            check_finite(progress.step, [Some(progress.score), progress.validation])?;
            observe(progress)
        })?;
        self.plot.map_or(Ok(()), |path| draw(&outcome.report, &path))?;
        Ok(outcome)
    }
}

/// Fails if a loss is infinite or NaN, which means that training has diverged.
pub fn check_finite(step: u64, scores: [Option<Score>; 2]) -> Result<(), Error> {
    if scores.iter().flatten().all(|score| score.loss.is_finite()) {
        return Ok(());
    }
    Err(Error::input(format!(
        "the loss is not finite at step {step}; start again in a new state with a lower --lr, or \
         scale the data"
    )))
}

fn check_plot(path: &Path) -> Result<(), Error> {
    let ending = path.extension().unwrap_or_default();
    if ["png", "jpg", "jpeg", "pdf"].iter().any(|other| ending.eq_ignore_ascii_case(other)) {
        return Err(Error::input(format!("a plot is SVG; let {} end in .svg", path.display())));
    }
    Ok(Output::Svg.check(path)?)
}

/// Saves a chart of the run's loss, as SVG.
pub fn draw(report: &Report, path: &Path) -> Result<(), Error> {
    check_plot(path)?;
    Ok(Output::Svg.save(path, Access::Owner, plot::draw(report).as_bytes())?)
}

/// Summarises a report as JSON.
pub fn describe(report: &Report) -> Value {
    let (score, restarts) =
        (json!(report.score()), report.points().map(|point| point.restarts).sum::<u32>());
    json!({
        "steps": report.steps[0], "of": report.steps[1], "loss": score["loss"],
        "accuracy": score["accuracy"], "validation": report.validation(),
        "restarts": restarts, "weights_sha256": report.weights_sha256.map(hex::encode),
    })
}
