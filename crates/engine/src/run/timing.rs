//! Times the steps of a profiled run. An ordinary run never reads a clock.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::Bytes;

/// Where the time of a step or a layer went.
#[derive(Clone, Copy, Default)]
pub struct Timing {
    /// The wall-clock time.
    pub elapsed: Duration,
    /// The time spent reading and decrypting weights, summed over the threads.
    pub decrypting: Duration,
    /// The bytes of weights that were decrypted.
    pub decrypted: Bytes,
}

/// Holds the start of the current step, and the timings of the steps so far.
pub(super) struct StepTimer(Mutex<(Instant, Vec<Timing>)>);

impl StepTimer {
    pub fn new() -> Self {
        Self(Mutex::new((Instant::now(), Vec::new())))
    }

    /// The timing of each step, in order.
    pub fn finish(self) -> Vec<Timing> {
        std::mem::take(&mut self.state().1)
    }

    pub fn begin_step(&self) {
        let mut state = self.state();
        state.1.push(Timing::default());
        state.0 = Instant::now();
    }

    pub fn end_step(&self) {
        let elapsed = self.state().0.elapsed();
        self.note(|step| step.elapsed = elapsed);
    }

    pub fn decrypt<T>(&self, bytes: usize, read: impl FnOnce() -> T) -> T {
        let (start, result) = (Instant::now(), read());
        let elapsed = start.elapsed();
        self.note(|step| {
            step.decrypting += elapsed;
            step.decrypted.0 += bytes;
        });
        result
    }

    fn note(&self, change: impl FnOnce(&mut Timing)) {
        change(self.state().1.last_mut().expect("a step has begun"));
    }

    fn state(&self) -> MutexGuard<'_, (Instant, Vec<Timing>)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
