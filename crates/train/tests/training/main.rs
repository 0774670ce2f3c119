//! Training through the crate's public API: what is learned, and what survives an interruption.

mod checkpoints;
mod fixture;
mod learning;
#[cfg(feature = "attested")]
mod workers;
