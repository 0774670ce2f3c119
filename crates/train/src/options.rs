//! Resolves a run's settings from the owner's options, a Darknet cfg's suggestions, and the
//! defaults.

use cloister_graph::Recipe;
use serde::Deserialize;

use crate::augmentation::Augmentation;
use crate::{Error, Optimizer, Settings};

const STEPS: u64 = 1000;
const BATCH: usize = 32;
/// AdamW's learning rate for LoRA.
const LORA_RATE: f64 = 2e-4;
/// How many times a run validates by default.
const VALIDATIONS: u64 = 10;

/// The training options as the owner gives them. Unset ones come from the model's cfg, or else from
/// the defaults.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TrainOptions {
    /// The number of optimizer steps. It cannot be combined with `epochs`.
    pub steps: Option<u64>,
    /// The number of passes over the training set.
    pub epochs: Option<f64>,
    /// The batch size.
    pub batch: Option<usize>,
    /// The seed of shuffling, dropout and newly initialised weights.
    #[serde(default)]
    pub seed: u64,
    /// Whether to shuffle the examples in each epoch.
    #[serde(default = "shuffles")]
    pub shuffle: bool,
    /// `sgd` or `adamw`.
    pub optimizer: Option<String>,
    /// The peak learning rate.
    pub lr: Option<f64>,
    /// SGD's momentum, or AdamW's first beta.
    pub momentum: Option<f64>,
    /// The weight decay.
    pub weight_decay: Option<f64>,
    /// The learning-rate schedule, as in [`Settings::schedule`].
    pub schedule: Option<String>,
    /// The number of warm-up steps.
    pub warmup: Option<u64>,
    /// `cross-entropy` or `squared-error`.
    pub loss: Option<String>,
    /// Patterns for the layers that are not trained.
    #[serde(default)]
    pub freeze: Vec<String>,
    /// Patterns for the only layers that are trained.
    #[serde(default)]
    pub train_only: Vec<String>,
    /// Whether to replace the last layer with one that fits the data. Whoever prepares the model
    /// applies this; it is not part of [`Settings`].
    #[serde(default)]
    pub new_head: bool,
    /// The number of steps between validations.
    pub validate_every: Option<u64>,
    /// The random changes to training images: `crop`, `flip` and `colour`.
    #[serde(default)]
    pub augment: Vec<String>,
    /// The rank of LoRA's updates.
    pub lora: Option<usize>,
    /// An update is scaled by this over the rank.
    pub lora_alpha: Option<f64>,
    /// The largest norm of a step's gradient.
    pub clip: Option<f64>,
    /// The number of batches whose gradients make one step.
    pub accumulate: Option<u64>,
}

fn shuffles() -> bool {
    true
}

impl TrainOptions {
    /// Fills in the unset options. `recipe` has the cfg's suggestions, and `examples` is the size
    /// of the training set.
    pub fn resolve(&self, recipe: Option<&Recipe>, examples: u64) -> Result<Settings, Error> {
        let name = self.optimizer.as_deref().or(recipe.map(|it| it.optimizer)).unwrap_or("sgd");
        let optimizer: Optimizer = name.parse().map_err(Error::Unfit)?;
        let batch = self.batch.or(recipe.and_then(|recipe| recipe.batch)).unwrap_or(BATCH);
        let steps = match (self.steps, self.epochs) {
            (steps, None) => steps.or(recipe.and_then(|recipe| recipe.steps)).unwrap_or(STEPS),
            (None, Some(epochs)) if epochs > 0.0 => (epochs * examples as f64
                / batch.max(1) as f64
                / self.accumulate.unwrap_or(1).max(1) as f64)
                .ceil() as u64,
            _ => return Err(Error::Unfit("give --steps or --epochs, as a number above 0".into())),
        };
        let suggested = || recipe.map_or(Ok("constant".into()), |recipe| recipe.schedule.clone());
        let schedule = self.schedule.clone().map_or_else(suggested, Ok).map_err(|policy| {
            Error::Unfit(format!(
                "the cfg's policy {policy:?} is not supported; choose a --schedule"
            ))
        })?;
        // A suggested learning rate, momentum and decay are tuned for one optimizer.
        let tuned = recipe.filter(|recipe| recipe.optimizer.parse() == Ok(optimizer));
        let [lr, momentum, decay] = match optimizer {
            Optimizer::Sgd => [0.01, 0.0, 0.0],
            Optimizer::AdamW => [0.001, 0.9, 0.01],
        };
        let for_lora = self.lora.filter(|_| optimizer == Optimizer::AdamW).map(|_| LORA_RATE);
        let augmentation: Augmentation = self.augment.join(",").parse().map_err(Error::Unfit)?;
        Ok(Settings {
            augment: augmentation.to_string(),
            lora: self.lora,
            lora_alpha: self.lora_alpha,
            clip: self.clip,
            accumulate: self.accumulate.filter(|&batches| batches != 1),
            steps,
            batch,
            seed: self.seed,
            no_shuffle: !self.shuffle,
            optimizer,
            lr: self.lr.or(for_lora).or(tuned.and_then(|recipe| recipe.rate)).unwrap_or(lr),
            momentum: self
                .momentum
                .or(tuned.and_then(|recipe| recipe.momentum))
                .unwrap_or(momentum),
            weight_decay: self
                .weight_decay
                .or(tuned.and_then(|recipe| recipe.decay))
                .unwrap_or(decay),
            schedule,
            warmup: self.warmup.or(recipe.and_then(|recipe| recipe.warmup)).unwrap_or(0),
            loss: self.loss.as_deref().map(str::parse).transpose().map_err(Error::Unfit)?,
            freeze: self.freeze.clone(),
            train_only: self.train_only.clone(),
            validate_every: self.validate_every.unwrap_or(steps.div_ceil(VALIDATIONS).max(1)),
        })
    }
}
