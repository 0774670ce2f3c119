//! Profiles a model layer by layer.

use std::time::{Duration, Instant};

use cloister_graph::Tensor;

use super::Runner;
use super::timing::{StepTimer, Timing};
use crate::{Bytes, Error, Layer, Model};

/// Profiling stops after this many runs, or after this much time.
const MAX_RUNS: usize = 9;
const MAX_TIME: Duration = Duration::from_secs(2);

impl Runner {
    /// Times each layer: the median of a few runs, after one to warm up.
    pub fn profile(
        &mut self,
        model: &Model,
        inputs: &[Tensor],
    ) -> Result<Vec<(Layer, Timing)>, Error> {
        self.run(model, inputs)?;
        let (start, mut runs) = (Instant::now(), Vec::new());
        while runs.is_empty() || (runs.len() < MAX_RUNS && start.elapsed() < MAX_TIME) {
            let timer = StepTimer::new();
            self.run_timed(model, inputs, Some(&timer))?;
            runs.push(timer.finish());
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
