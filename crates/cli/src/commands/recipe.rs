//! The options of training: those that decide the result, and those that do not.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use cloister_engine::{isa_from_env, keep_heap_small, usable_threads};
use cloister_graph::Bytes;
use cloister_owner::Error;
use cloister_owner::training::{Request, TrainOptions};
use cloister_train::Host;

use crate::arguments::{Importing, count};

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Recipe {
    /// A Darknet cfg, an ONNX file or a sealed model. A cfg without --weights starts from random ones
    #[arg(long, value_name = "FILE")]
    model: PathBuf,
    /// The key of a sealed model [default: the one beside it]
    #[arg(long, value_name = "FILE")]
    model_key: Option<PathBuf>,
    /// What `cloister data seal` wrote
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// A second data set, to measure the model on
    #[arg(long, value_name = "FILE")]
    validation: Option<PathBuf>,
    /// The key of the data sets [default: the one beside each]
    #[arg(long, value_name = "FILE")]
    data_key: Option<PathBuf>,
    /// [default: the cfg's, or 1000]
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// As many steps as pass over the data this often
    #[arg(long, value_name = "N", conflicts_with = "steps")]
    epochs: Option<f64>,
    /// The examples in a step [default: the cfg's, or 32]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// sgd or adamw
    #[arg(long, value_name = "NAME", default_value = "sgd")]
    optimizer: String,
    /// The learning rate [default: the cfg's, or 0.01; 0.001 for adamw]
    #[arg(long, value_name = "RATE")]
    lr: Option<f64>,
    /// [default: the cfg's, or 0; for adamw, whose first beta it is, 0.9]
    #[arg(long, value_name = "SHARE")]
    momentum: Option<f64>,
    /// [default: the cfg's, or 0; 0.01 for adamw]
    #[arg(long, value_name = "SHARE")]
    weight_decay: Option<f64>,
    /// constant, cosine, poly:POWER, step:EVERY:FACTOR or steps:STEP=FACTOR,… [default: the cfg's, or constant]
    #[arg(long, value_name = "KIND")]
    schedule: Option<String>,
    /// The steps over which the rate rises at first
    #[arg(long, value_name = "N")]
    warmup: Option<u64>,
    /// cross-entropy or squared-error [default: the first for classes]
    #[arg(long, value_name = "NAME")]
    loss: Option<String>,
    /// For new weights, dropout and the order of the examples
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Take the examples in the order of their file
    #[arg(long)]
    no_shuffle: bool,
    /// Layers that do not learn, by name; * stands for anything
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    freeze: Vec<String>,
    /// Freeze all other layers
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    train_only: Vec<String>,
    /// Replace the last layer by a new one with the data's number of classes
    #[arg(long)]
    new_head: bool,
    /// [default: a tenth of the steps]
    #[arg(long, value_name = "STEPS")]
    validate_every: Option<u64>,
    #[command(flatten)]
    importing: Importing,
}

#[derive(clap::Args)]
pub struct Means {
    /// The folder for the run's state. If it has one, the run goes on from there
    #[arg(long, value_name = "DIR")]
    pub state: PathBuf,
    /// The memory for weights, gradients and activations, such as 93MiB. The rest is spilled beside the state
    #[arg(long, value_name = "SIZE", default_value_t = Bytes::DEFAULT_BUDGET)]
    memory: Bytes,
    /// The result is the same for any number [default: all cores]
    #[arg(long, value_name = "N", value_parser = count)]
    threads: Option<NonZeroUsize>,
    /// Save the state after every so many steps; 0 is never
    #[arg(long, value_name = "STEPS", default_value_t = 1)]
    mirror_every: u64,
}

impl From<Recipe> for Request {
    fn from(given: Recipe) -> Self {
        let Recipe {
            steps,
            epochs,
            batch,
            optimizer,
            lr,
            momentum,
            weight_decay,
            schedule,
            warmup,
            loss,
            seed,
            ..
        } = given;
        let Recipe { no_shuffle, freeze, train_only, new_head, validate_every, .. } = given;
        let Recipe { model, model_key, data, validation, data_key, importing, .. } = given;
        let shuffle = !no_shuffle;
        let wishes = TrainOptions {
            steps,
            epochs,
            batch,
            seed,
            shuffle,
            optimizer,
            lr,
            momentum,
            weight_decay,
            schedule,
            warmup,
            loss,
            freeze,
            train_only,
            new_head,
            validate_every,
        };
        Self { model, model_key, import: importing.into(), data, validation, data_key, wishes }
    }
}

impl Means {
    pub fn host(self, output: PathBuf) -> Result<Host, Error> {
        keep_heap_small();
        let Self { state, memory, threads, mirror_every } = self;
        let threads = usable_threads(threads.map_or(usize::MAX, usize::from));
        Ok(Host {
            state,
            output,
            memory,
            threads,
            isa: isa_from_env().map_err(Error::input)?,
            mirror_every,
        })
    }
}
