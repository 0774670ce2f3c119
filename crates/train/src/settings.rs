//! Everything that determines a run's result, besides its model and its data.

use std::str::FromStr;

use cloister_kernels::training::OptimizerStep;
use serde::{Deserialize, Serialize};

use crate::augmentation::Augmentation;
use crate::{Error, schedule};

const MAX_STEPS: u64 = 1 << 40;
const MAX_BATCH: usize = 1 << 16;
const MAX_RANK: usize = 512;

/// A run's hyperparameters. Each field is named after its command-line flag.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Settings {
    /// The number of optimizer steps.
    pub steps: u64,
    /// The batch size.
    pub batch: usize,
    /// The seed from which shuffling, dropout and augmentation are derived, together with the step
    /// number.
    pub seed: u64,
    /// Whether to take the examples in their stored order.
    pub no_shuffle: bool,
    /// The optimizer.
    pub optimizer: Optimizer,
    /// The peak learning rate, which the warm-up and the schedule scale.
    pub lr: f64,
    /// SGD's momentum, or AdamW's first beta.
    pub momentum: f64,
    /// The weight decay. It does not apply to vectors, such as biases and the scales of normalisations.
    pub weight_decay: f64,
    /// The learning-rate schedule: `constant`, `cosine`, `poly:POWER`, `step:EVERY:FACTOR` or
    /// `steps:STEP=FACTOR,STEP=FACTOR`. After `cosine` or `poly`, `@` lists the earlier lengths
    /// of a run that was made longer.
    pub schedule: String,
    /// The number of steps over which the learning rate rises linearly.
    pub warmup: u64,
    /// The loss. By default it is cross-entropy if the targets are classes or the model ends in a
    /// softmax, and otherwise squared error.
    pub loss: Option<Loss>,
    /// Patterns for the layers that are not trained. They match the names of nodes or of
    /// parameters.
    pub freeze: Vec<String>,
    /// Patterns for the only layers that are trained. If empty, all layers that are not frozen are.
    pub train_only: Vec<String>,
    /// The number of steps between validations. The last step is always validated.
    pub validate_every: u64,
    /// The random changes to training images, such as `crop,flip`. Left out of the encoding if there
    /// are none, so that releases without it can run such an order.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub augment: String,
    /// The rank of LoRA's updates. Without it, the weights themselves are trained.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lora: Option<usize>,
    /// An update is scaled by this over the rank. By default, it is twice the rank.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub lora_alpha: Option<f64>,
    /// The largest norm of a step's gradient. A larger one is scaled down to it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clip: Option<f64>,
    /// The number of batches whose gradients make one step, if that is more than one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub accumulate: Option<u64>,
}

/// The rule that updates the weights.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Optimizer {
    /// Stochastic gradient descent, with optional momentum.
    Sgd,
    /// Adam with decoupled weight decay.
    AdamW,
}

/// The function that training minimises.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Loss {
    /// Softmax cross-entropy of the model's logits.
    CrossEntropy,
    /// The mean squared error.
    SquaredError,
}

impl Settings {
    /// Checks that every setting is in its range.
    pub fn validate(&self) -> Result<(), Error> {
        self.augmentation()?;
        let is_rate = |rate: f64| rate >= 0.0 && (rate as f32).is_finite();
        let checks = [
            ((1..=MAX_STEPS).contains(&self.steps), "--steps must be from 1 to 2^40"),
            ((1..=MAX_BATCH).contains(&self.batch), "--batch must be from 1 to 65536"),
            (is_rate(self.lr) && self.lr > 0.0, "--lr must be a number above 0"),
            ((0.0..1.0).contains(&self.momentum), "--momentum must be at least 0 and below 1"),
            (is_rate(self.weight_decay), "--weight-decay must be a number of at least 0"),
            (
                self.lora.is_none_or(|rank| (1..=MAX_RANK).contains(&rank)),
                "--lora must be from 1 to 512",
            ),
            (self.lora_alpha.is_none() || self.lora.is_some(), "--lora-alpha needs --lora"),
            (
                self.lora_alpha.is_none_or(|it| is_rate(it) && it > 0.0),
                "--lora-alpha must be a number above 0",
            ),
            (self.clip.is_none_or(|it| is_rate(it) && it > 0.0), "--clip must be a number above 0"),
            (
                (1..=MAX_BATCH as u64).contains(&self.batches().saturating_mul(self.batch as u64)),
                "--accumulate must be at least 1, and times --batch at most 65536",
            ),
            (self.validate_every > 0, "--validate-every must be at least 1"),
            (
                self.schedule_factor(0).is_some(),
                "--schedule must be constant, cosine, poly:POWER, step:EVERY:FACTOR or \
                 steps:STEP=FACTOR,STEP=FACTOR. After cosine or poly, @STEPS may list rising numbers \
                 below --steps",
            ),
        ];
        checks
            .iter()
            .find(|(holds, _)| !holds)
            .map_or(Ok(()), |(_, rule)| Err(Error::Unfit((*rule).into())))
    }

    /// The number of batches in a step.
    pub(crate) fn batches(&self) -> u64 {
        self.accumulate.unwrap_or(1)
    }

    /// LoRA's rank and alpha.
    pub(crate) fn low_rank(&self) -> Option<(usize, f64)> {
        self.lora.map(|rank| (rank, self.lora_alpha.unwrap_or(2.0 * rank as f64)))
    }

    /// The learning rate after `done` steps.
    pub(crate) fn rate(&self, done: u64) -> f64 {
        let warmup_factor = ((done + 1) as f64 / self.warmup.max(1) as f64).min(1.0);
        self.lr * warmup_factor * self.schedule_factor(done).expect("the schedule was validated")
    }

    pub(crate) fn update(&self, done: u64) -> OptimizerStep {
        let (rate, betas) = (self.rate(done) as f32, [self.momentum, 0.999]);
        match self.optimizer {
            Optimizer::Sgd => {
                OptimizerStep::Sgd { learning_rate: rate, momentum: self.momentum as f32 }
            }
            Optimizer::AdamW => OptimizerStep::AdamW {
                learning_rate: rate,
                betas: betas.map(|beta| beta as f32),
                bias_corrections: betas
                    .map(|beta| (1.0 - libm::pow(beta, (done + 1) as f64)) as f32),
                epsilon: 1e-8,
            },
        }
    }

    /// The number of state values that the optimizer keeps for each weight.
    pub(crate) fn moments(&self) -> usize {
        match self.optimizer {
            Optimizer::Sgd => usize::from(self.momentum > 0.0),
            Optimizer::AdamW => 2,
        }
    }

    /// These settings as they must be for `longer` to go on from their checkpoint, if it has more
    /// steps. Validation changes no weight, so its interval may differ.
    pub(crate) fn lengthened(&self, longer: &Self) -> Option<Self> {
        (longer.steps > self.steps).then(|| Self {
            steps: longer.steps,
            schedule: schedule::of_longer_run(&self.schedule, self.steps, &longer.schedule),
            validate_every: longer.validate_every,
            ..self.clone()
        })
    }

    pub(crate) fn augmentation(&self) -> Result<Augmentation, Error> {
        self.augment.parse().map_err(Error::Unfit)
    }

    fn schedule_factor(&self, done: u64) -> Option<f64> {
        schedule::factor(&self.schedule, done, self.steps)
    }
}

impl FromStr for Optimizer {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match &name.to_ascii_lowercase()[..] {
            "sgd" => Ok(Self::Sgd),
            "adamw" => Ok(Self::AdamW),
            _ => Err(format!("unknown optimizer {name:?}; use sgd or adamw")),
        }
    }
}

impl FromStr for Loss {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match &name.to_ascii_lowercase().replace('_', "-")[..] {
            "cross-entropy" => Ok(Self::CrossEntropy),
            "squared-error" | "mse" => Ok(Self::SquaredError),
            _ => Err(format!("unknown loss {name:?}; use cross-entropy or squared-error")),
        }
    }
}
