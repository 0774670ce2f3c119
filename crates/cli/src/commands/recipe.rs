//! The options of training: those that decide the result, and those that do not.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use cloister_engine::{isa_from_env, keep_heap_small, usable_threads};
use cloister_graph::Bytes;
use cloister_owner::Error;
use cloister_owner::training::TrainRequest;
use cloister_train::{HostOptions, TrainOptions};

use crate::arguments::{ImportArgs, count};

/// Replaces the shared flag's help, whose default does not apply to training.
const WEIGHTS_HELP: &str = "A Darknet model's starting weights [default: random weights], or which \
                            of a folder's ONNX files to take";

#[derive(clap::Args)]
#[command(allow_negative_numbers = true, mut_arg("weights", |arg| arg.help(WEIGHTS_HELP)))]
pub struct TrainArgs {
    /// A Darknet cfg, an ONNX or GGUF file, a Hugging Face folder or a sealed model [default for a
    /// table: a small network]
    #[arg(long, value_name = "PATH")]
    model: Option<PathBuf>,
    /// The key of a sealed model [default: the one beside it]
    #[arg(long, value_name = "FILE")]
    model_key: Option<PathBuf>,
    /// The training set, from `cloister data seal`
    #[arg(long, value_name = "FILE")]
    data: PathBuf,
    /// A sealed validation set, to measure the model on
    #[arg(long, value_name = "FILE")]
    validation: Option<PathBuf>,
    /// The key of the data sets [default: the one beside each]
    #[arg(long, value_name = "FILE")]
    data_key: Option<PathBuf>,
    /// The number of training steps [default: the cfg's, or 1000]
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// Instead of --steps: the number of passes over the training set
    #[arg(long, value_name = "N", conflicts_with = "steps")]
    epochs: Option<f64>,
    /// The number of examples in each batch [default: the cfg's, or 32; 8 for text]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// The optimizer: sgd or adamw [default: sgd; adamw for text, or without --model]
    #[arg(long, value_name = "NAME")]
    optimizer: Option<String>,
    /// The learning rate [default: the cfg's, or 0.01; for adamw 0.001, but 0.00002 on text and
    /// 0.0002 with --lora]
    #[arg(long, value_name = "RATE")]
    lr: Option<f64>,
    /// SGD's momentum, or AdamW's first beta [default: the cfg's, or 0; 0.9 for adamw]
    #[arg(long, value_name = "FACTOR")]
    momentum: Option<f64>,
    /// The weight decay [default: the cfg's, or 0; 0.01 for adamw]
    #[arg(long, value_name = "FACTOR")]
    weight_decay: Option<f64>,
    /// The learning rate's schedule: constant, cosine, poly:POWER, step:EVERY:FACTOR or
    /// steps:STEP=FACTOR,…. To make a run of cosine or poly longer, add its earlier steps, as in
    /// cosine@300 [default: the cfg's, or constant]
    #[arg(long, value_name = "KIND")]
    schedule: Option<String>,
    /// The number of warm-up steps, over which the learning rate rises to its full value
    #[arg(long, value_name = "N")]
    warmup: Option<u64>,
    /// The loss: cross-entropy or squared-error [default: cross-entropy for classes, and otherwise
    /// squared-error]
    #[arg(long, value_name = "NAME")]
    loss: Option<String>,
    /// The random seed for new weights, dropout, shuffling and augmentation
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Take the examples in the order of their file
    #[arg(long)]
    no_shuffle: bool,
    /// Change each training image at random: any of crop[:PIXELS], flip and colour[:STRENGTH]
    #[arg(long, value_name = "CHANGES", value_delimiter = ',')]
    augment: Vec<String>,
    /// Train low-rank updates (LoRA) of this rank, and not the weights themselves
    #[arg(long, value_name = "RANK")]
    lora: Option<usize>,
    /// Scale LoRA's updates by this over the rank [default: twice the rank]
    #[arg(long, value_name = "ALPHA", requires = "lora")]
    lora_alpha: Option<f64>,
    /// Scale a step's gradient down to this norm, if it is larger
    #[arg(long, value_name = "NORM")]
    clip: Option<f64>,
    /// Add up the gradients of so many batches for each step [default: 1]
    #[arg(long, value_name = "N")]
    accumulate: Option<u64>,
    /// Do not train the layers with these names; * matches anything
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    freeze: Vec<String>,
    /// Train only the layers with these names, and freeze all others
    #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
    train_only: Vec<String>,
    /// Replace the last layer by a new one with the data's number of classes
    #[arg(long)]
    new_head: bool,
    /// Run the validation set after every so many steps [default: a tenth of the steps]
    #[arg(long, value_name = "STEPS")]
    validate_every: Option<u64>,
    #[command(flatten)]
    import_args: ImportArgs,
}

#[derive(clap::Args)]
pub struct HostArgs {
    /// The folder for the checkpoint. If it already has one, training resumes from it
    #[arg(long, value_name = "DIR")]
    pub state: PathBuf,
    /// The memory budget for weights, gradients and activations, such as 93MiB. What does not fit
    /// is spilled to the state folder, encrypted
    #[arg(long, value_name = "SIZE", default_value_t = Bytes::DEFAULT_BUDGET)]
    memory: Bytes,
    /// The most threads to compute on. The result is the same for any number [default: all cores]
    #[arg(long, value_name = "N", value_parser = count)]
    threads: Option<NonZeroUsize>,
    /// Save a checkpoint after every so many steps; 0 means never
    #[arg(long, value_name = "STEPS", default_value_t = 1)]
    mirror_every: u64,
}

impl From<TrainArgs> for TrainRequest {
    fn from(given: TrainArgs) -> Self {
        let TrainArgs {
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
            augment,
            ..
        } = given;
        let TrainArgs { no_shuffle, freeze, train_only, new_head, validate_every, .. } = given;
        let TrainArgs { model, model_key, data, validation, data_key, import_args, .. } = given;
        let TrainArgs { lora, lora_alpha, clip, accumulate, .. } = given;
        let shuffle = !no_shuffle;
        let options = TrainOptions {
            lora,
            lora_alpha,
            clip,
            accumulate,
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
            augment,
        };
        Self { model, model_key, import: import_args.into(), data, validation, data_key, options }
    }
}

impl HostArgs {
    pub fn host(self, output: PathBuf) -> Result<HostOptions, Error> {
        keep_heap_small();
        let Self { state, memory, threads, mirror_every } = self;
        let threads = usable_threads(threads.map_or(usize::MAX, usize::from));
        Ok(HostOptions {
            state,
            output,
            memory,
            threads,
            isa: isa_from_env().map_err(Error::input)?,
            mirror_every,
        })
    }
}
