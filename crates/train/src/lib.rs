//! Training within a budget, mirrored after every step.
//!
//! - `network` turns a graph into layers that have gradients.
//! - `program` cuts one step into actions on tiles. It looks at shapes alone, so it fixes every bit
//!   of the result.
//! - `plan` decides for a budget where each tile lies, and when it is spilled.
//! - `machine` walks a plan, and `tasks` does each action's arithmetic.
//! - `state` keeps all that a step changes in a mirror.

mod error;
mod feed;
mod history;
mod machine;
mod network;
mod options;
mod order;
mod plan;
mod program;
mod settings;
mod state;
mod tasks;
mod trainer;

pub use error::Error;
pub use history::{Point, Report, Score};
pub use options::TrainOptions;
pub use order::{AttestedRun, Order, Pinned};
pub use settings::{Loss, Optimizer, Settings};
pub use trainer::{Host, Job, Learner, Outcome, Progress, Source, Spent, Trainer};

/// The version of the algorithms and of the order of every sum. A state names it, and a run goes on
/// only in the arithmetic that it began with.
const ARITHMETIC: u32 = 1;
