//! Where the time of a run goes. An ordinary run never reads a clock.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cloister_graph::Tensor;

use super::Runner;
use crate::{Bytes, Error, Layer, Model};

/// Runs are repeated up to this often, within this time.
const MOST_RUNS: usize = 9;
const MOST_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Default)]
pub struct Timing {
    pub elapsed: Duration,
    /// Reading and decrypting weights, summed over the threads.
    pub decrypting: Duration,
    pub decrypted: Bytes,
}

/// When the present step began, and the steps so far.
pub(super) struct Meter(Mutex<(Instant, Vec<Timing>)>);

impl Runner {
    /// Times each layer: the median of a few runs, after one that fills the pool.
    pub fn profile(
        &mut self,
        model: &Model,
        inputs: &[Tensor],
    ) -> Result<Vec<(Layer, Timing)>, Error> {
        self.run(model, inputs)?;
        let (start, mut runs) = (Instant::now(), Vec::new());
        while runs.is_empty() || (runs.len() < MOST_RUNS && start.elapsed() < MOST_TIME) {
            let meter = Meter(Mutex::new((start, Vec::new())));
            self.metered(model, inputs, Some(&meter))?;
            runs.push(std::mem::take(&mut meter.state().1));
        }
        let timed = |layer: Layer| {
            let total = |run: &Vec<Timing>| {
                layer.steps.iter().map(|&step| run[step]).fold(Timing::default(), |a, b| Timing {
                    elapsed: a.elapsed + b.elapsed,
                    decrypting: a.decrypting + b.decrypting,
                    decrypted: Bytes(a.decrypted.0 + b.decrypted.0),
                })
            };
            let mut totals: Vec<Timing> = runs.iter().map(total).collect();
            totals.sort_by_key(|timing| timing.elapsed);
            (layer, totals[totals.len() / 2])
        };
        Ok(model.outline().layers(&self.plans[0].1).into_iter().map(timed).collect())
    }
}

impl Meter {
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
