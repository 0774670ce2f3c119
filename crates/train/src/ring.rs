//! How the workers of one run share a step.
//!
//! Each worker takes consecutive examples of the batch. A sum over the batch passes from worker to
//! worker, and each adds its own examples to it. The last has the total, and sends that round. So
//! the terms are added in the order in which a single worker adds them.

use crate::Error;

/// A worker's place among the workers of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Worker {
    /// Its index, from 0.
    pub rank: usize,
    /// The number of workers.
    pub count: usize,
}

/// A worker's two links: to the next rank, and from the previous one. The last worker's next is the
/// first. Both ends of a link know the length of each message, which is at least one byte.
pub trait Ring: Send {
    /// Sends to the next worker. It may wait until that one receives.
    fn send(&mut self, bytes: &[u8]) -> Result<(), Error>;

    /// Fills `bytes` with the previous worker's next message.
    fn receive(&mut self, bytes: &mut [u8]) -> Result<(), Error>;
}

impl Worker {
    /// The only worker of a run.
    pub const ALONE: Self = Self { rank: 0, count: 1 };

    /// The rank that this worker sends to.
    pub fn next(self) -> usize {
        (self.rank + 1) % self.count
    }

    /// The rank that this worker receives from.
    pub fn previous(self) -> usize {
        (self.rank + self.count - 1) % self.count
    }
}
