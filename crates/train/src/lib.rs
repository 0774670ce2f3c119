//! Training within a memory budget, with an encrypted checkpoint after every step.
//!
//! A [`TrainJob`] is a checked model, data and [`Settings`]. A [`Learner`] takes its steps, and a
//! [`Trainer`] adds checkpoints to that. An [`AttestedRun`] is a trainer that gets its keys from the
//! key service. The result has the same bits for every budget, thread count and instruction set,
//! however often the run is interrupted.
//!
//! Inside, each stage feeds the next:
//!
//! - `network` has the graph of one step, with the gradients that `cloister_graph` derives.
//! - `program` splits one step into actions on tiles. It depends only on shapes, and fixes the order
//!   of every sum.
//! - `plan` decides for a budget where each tile lies in memory, and when it is spilled to disk.
//! - `executor` runs a plan. `tasks` does each action's arithmetic, on batches from `loader`.
//! - `checkpoint` stores everything that a step changes.
//! - `workers` connects the enclaves that share a run, and keeps them at the same step.

#![warn(missing_docs)]
#![cfg_attr(not(feature = "attested"), allow(dead_code, reason = "for attested runs"))]

#[cfg(feature = "attested")]
mod attested;
mod augmentation;
mod binding;
mod checkpoint;
mod columns;
mod error;
mod executor;
mod loader;
mod network;
mod options;
mod order;
mod plan;
mod program;
mod report;
#[cfg(feature = "attested")]
mod results;
mod ring;
mod schedule;
mod settings;
mod source;
mod state;
mod tasks;
mod trainer;
#[cfg(feature = "attested")]
mod workers;

#[cfg(feature = "attested")]
pub use attested::{AttestedRun, RunSummary};
pub use binding::without_length;
pub use error::Error;
pub use options::TrainOptions;
pub use order::{PinnedFile, TrainOrder};
pub use report::{Point, Report, Score};
pub use ring::{Ring, Worker};
pub use settings::{Loss, Optimizer, Settings};
pub use source::SealedInput;
pub use trainer::{HostOptions, Learner, Progress, Timings, TrainJob, TrainOutcome, Trainer};
#[cfg(feature = "attested")]
pub use workers::Peers;

/// The version of the algorithms and of the order of every sum. A checkpoint records it, and resumes
/// only with the same version.
const ARITHMETIC: u32 = 1;
