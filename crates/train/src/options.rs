//! A run's settings, from what its owner has said, what a cfg suggests, and what is usual.

use cloister_graph::Recipe;
use serde::Deserialize;

use crate::{Error, Optimizer, Settings};

const STEPS: u64 = 1000;
const BATCH: usize = 32;
const VALIDATIONS: u64 = 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TrainOptions {
    pub steps: Option<u64>,
    pub epochs: Option<f64>,
    pub batch: Option<usize>,
    #[serde(default)]
    pub seed: u64,
    #[serde(default = "shuffles")]
    pub shuffle: bool,
    #[serde(default = "sgd")]
    pub optimizer: String,
    pub lr: Option<f64>,
    pub momentum: Option<f64>,
    pub weight_decay: Option<f64>,
    pub schedule: Option<String>,
    pub warmup: Option<u64>,
    pub loss: Option<String>,
    #[serde(default)]
    pub freeze: Vec<String>,
    #[serde(default)]
    pub train_only: Vec<String>,
    #[serde(default)]
    pub new_head: bool,
    pub validate_every: Option<u64>,
}

fn shuffles() -> bool {
    true
}

fn sgd() -> String {
    "sgd".into()
}

impl TrainOptions {
    pub fn settle(&self, recipe: Option<&Recipe>, examples: u64) -> Result<Settings, Error> {
        let optimizer: Optimizer = self.optimizer.parse().map_err(Error::Unfit)?;
        let batch = self.batch.or(recipe.and_then(|recipe| recipe.batch)).unwrap_or(BATCH);
        let steps = match (self.steps, self.epochs) {
            (steps, None) => steps.or(recipe.and_then(|recipe| recipe.steps)).unwrap_or(STEPS),
            (None, Some(epochs)) if epochs > 0.0 => {
                (epochs * examples as f64 / batch.max(1) as f64).ceil() as u64
            }
            _ => return Err(Error::Unfit("give --steps or --epochs, as a number above 0".into())),
        };
        let suggested = || recipe.map_or(Ok("constant".into()), |recipe| recipe.schedule.clone());
        let schedule = self.schedule.clone().map_or_else(suggested, Ok).map_err(|policy| {
            Error::Unfit(format!(
                "the cfg's policy {policy:?} is not supported; choose a --schedule"
            ))
        })?;
        // A cfg's numbers are meant for SGD.
        let (for_sgd, [lr, momentum, decay]) = match optimizer {
            Optimizer::Sgd => (recipe, [0.01, 0.0, 0.0]),
            Optimizer::AdamW => (None, [0.001, 0.9, 0.01]),
        };
        Ok(Settings {
            steps,
            batch,
            seed: self.seed,
            no_shuffle: !self.shuffle,
            optimizer,
            lr: self.lr.or(for_sgd.and_then(|recipe| recipe.rate)).unwrap_or(lr),
            momentum: self
                .momentum
                .or(for_sgd.and_then(|recipe| recipe.momentum))
                .unwrap_or(momentum),
            weight_decay: self
                .weight_decay
                .or(for_sgd.and_then(|recipe| recipe.decay))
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
