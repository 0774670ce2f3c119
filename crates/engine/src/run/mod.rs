//! Running plans in one pool.

mod attention;
mod batch;
mod buffers;
mod cache;
mod convolution;
mod linear;
mod lookup;
pub(crate) mod pool;
mod profile;
mod recurrent;
mod steps;
mod timing;
mod tokens;
mod trees;
pub(crate) mod weights;

use std::collections::VecDeque;

pub use attention::Sequence;
pub use batch::{BatchRequest, run_batch};
use buffers::StepBuffers;
pub use cache::KvCache;
use cloister_graph::{Tensor, View};
use cloister_kernels::{Isa, ThreadPool};
use cloister_vault::{Digest, cancel};
use pool::Pool;
pub use pool::{Mapping, Memory, keep_heap_small};
use steps::{Executor, FirstFault};
use timing::StepTimer;
pub use timing::Timing;
pub use tokens::{TokenBatch, run_tokens};
use weights::WeightStore;

use crate::{Bytes, Error, Model, Plan};

/// The heap that cached plans may take, outside the budget. Beyond it, the oldest are dropped.
pub const PLAN_CACHE_BYTES: usize = 2 << 20;

/// The most requests that [`run_batch`] takes at once.
pub const MAX_BATCH: usize = 8;

/// The threads' stacks are outside the budget too, so their number is limited.
const MAX_THREADS: usize = 64;

/// Runs any models, one request at a time, within one budget.
pub struct Runner {
    budget: Bytes,
    isa: Isa,
    thread_pool: ThreadPool,
    pool: Pool,
    /// Cached plans, the most recently used first.
    plans: VecDeque<(Digest, Plan)>,
    /// The model whose weights are at the start of the pool, and how many bytes of them are loaded.
    resident: Option<(Digest, usize)>,
}

/// The results of a run, still in the pool.
pub struct Outputs<'a> {
    plan: &'a Plan,
    working: &'a [u8],
}

/// The instruction set that `CLOISTER_ISA` names, or else the fastest.
pub fn isa_from_env() -> Result<Isa, String> {
    let Some(name) = std::env::var_os("CLOISTER_ISA").filter(|name| !name.is_empty()) else {
        return Ok(Isa::best());
    };
    Isa::available().find(|isa| name.eq_ignore_ascii_case(isa.name())).ok_or_else(|| {
        let names: Vec<&str> = Isa::available().map(Isa::name).collect();
        format!("CLOISTER_ISA is {name:?}, but this CPU runs only {}", names.join(", "))
    })
}

/// Limits `wanted` to the threads that are worth starting: no more than the process has cores.
pub fn usable_threads(wanted: usize) -> usize {
    let cores = || std::thread::available_parallelism().map_or(MAX_THREADS, usize::from);
    if wanted > 1 { wanted.min(cores()).min(MAX_THREADS) } else { 1 }
}

impl Runner {
    /// A runner with one thread. It takes no memory until it is given a model.
    pub fn new(budget: Bytes, isa: Isa) -> Self {
        Self::with_threads(budget, isa, 1)
    }

    /// A runner with `threads` threads, whose number changes no bit of any result.
    pub fn with_threads(budget: Bytes, isa: Isa, threads: usize) -> Self {
        let (thread_pool, pool) = (ThreadPool::new(threads), Pool::default());
        Self { budget, isa, thread_pool, pool, plans: VecDeque::new(), resident: None }
    }

    /// The memory budget that it was given.
    pub fn budget(&self) -> Bytes {
        self.budget
    }

    /// The number of threads that it runs on, including the caller's.
    pub fn threads(&self) -> usize {
        self.thread_pool.threads()
    }

    /// Its instruction set and its number of threads, as [`Planner::plan`](crate::Planner::plan)
    /// takes them.
    pub fn cpu(&self) -> (Isa, usize) {
        (self.isa, self.threads())
    }

    /// Plans for `shapes` and loads the resident weights, so that a run need not.
    pub fn prepare(&mut self, model: &Model, shapes: &[Vec<usize>]) -> Result<&Plan, Error> {
        self.select(model, shapes.iter().map(Vec::as_slice))?;
        Ok(&self.plans[0].1)
    }

    /// Gives back its memory. The next run loads its weights again.
    pub fn release(&mut self) {
        self.pool.shrink(0);
        self.plans.clear();
        self.resident = None;
    }

    /// Shrinks the pool until `inputs` fit in the budget beside it.
    fn make_room(&mut self, inputs: Bytes) -> Result<(), Error> {
        let room =
            self.budget.0.checked_sub(inputs.0).ok_or(Error::InputsOverBudget(self.budget))?;
        let bookkeeping = self.plans.front().map_or(0, |(_, plan)| plan.bookkeeping.0);
        let kept = self.pool.shrink(room.saturating_sub(bookkeeping));
        self.forget_beyond(kept);
        Ok(())
    }

    /// Runs `model` on `inputs`, which are in the model's order. Once a plan for their shapes
    /// exists, nothing is allocated. A bad value, such as an index out of range, is reported only
    /// after the last step.
    pub fn run(&mut self, model: &Model, inputs: &[Tensor]) -> Result<Outputs<'_>, Error> {
        self.run_timed(model, inputs, None)
    }

    fn run_timed(
        &mut self,
        model: &Model,
        inputs: &[Tensor],
        timer: Option<&StepTimer>,
    ) -> Result<Outputs<'_>, Error> {
        let description = model.description();
        assert_eq!(inputs.len(), description.inputs.len());
        for (index, input) in inputs.iter().enumerate() {
            description.check_input(index, input.dtype(), input.shape())?;
        }
        model.check_unchanged()?;
        self.select(model, inputs.iter().map(Tensor::shape))?;

        let plan = &self.plans[0].1;
        let (resident, working) = self.pool.bytes().split_at_mut(plan.resident_end);
        let store = WeightStore { model, resident, timer };
        let mut executor = Executor { isa: self.isa, thread_pool: &mut self.thread_pool, store };
        let mut fault = FirstFault::default();
        for (step, placement) in &plan.steps {
            cancel::check().map_err(cloister_vault::Error::io("run", model.reader.path()))?;
            timer.inspect(|timer| timer.begin_step());
            executor.run(
                step,
                placement,
                StepBuffers::new(placement, inputs, working),
                &mut fault,
            )?;
            timer.inspect(|timer| timer.end_step());
        }
        fault.into_error(model).map_or(Ok(Outputs { plan, working }), |error| Err(error.into()))
    }

    /// Moves the plan for `shapes` to the front of the cache, and prepares the pool for it.
    fn select<'a>(
        &mut self,
        model: &Model,
        shapes: impl Iterator<Item = &'a [usize]> + Clone,
    ) -> Result<(), Error> {
        let digest = model.digest();
        let cached = self.plans.iter().position(|(owner, plan)| {
            *owner == digest && plan.shapes.iter().map(Vec::as_slice).eq(shapes.clone())
        });
        let entry = match cached.and_then(|position| self.plans.remove(position)) {
            Some(entry) => entry,
            None => {
                self.forget_plans(0);
                pool::trim_heap();
                let shapes: Vec<_> = shapes.map(<[usize]>::to_vec).collect();
                let plan = model.outline().plan(&shapes, self.budget, self.cpu());
                pool::trim_heap();
                (digest, plan?)
            }
        };
        let (inputs, len, end) = (entry.1.inputs, entry.1.pool_len(), entry.1.resident_end);
        self.plans.push_front(entry);
        self.forget_plans(1);

        // Clear the pool, so that one model never sees what another left in it.
        if self.resident.is_none_or(|(owner, _)| owner != digest) {
            self.pool.shrink(0);
            self.resident = Some((digest, 0));
        }
        self.make_room(inputs)?;
        let spare = if model.description().is_dynamic() { len } else { 0 };
        let kept = self.pool.extend(len, spare)?;
        let loaded = self.forget_beyond(kept.min(end));
        if loaded < end {
            weights::load(model, &mut self.pool.bytes()[..end], loaded)?;
            self.resident = Some((digest, end));
        }
        Ok(())
    }

    /// Drops the plans that do not fit the cache, but keeps at least the `least` most recent.
    fn forget_plans(&mut self, least: usize) {
        let mut bytes = 0;
        let kept = self.plans.iter().take_while(|(_, plan)| {
            bytes += plan.heap_bytes;
            bytes <= PLAN_CACHE_BYTES
        });
        self.plans.truncate(kept.count().max(least));
    }

    /// Marks the resident weights beyond `end` as lost, and returns the bytes that remain.
    fn forget_beyond(&mut self, end: usize) -> usize {
        let Some((_, loaded)) = &mut self.resident else { return 0 };
        *loaded = end.min(*loaded);
        *loaded
    }
}

impl<'a> Outputs<'a> {
    /// The outputs, in the model's order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = View<'a>> + use<'a> {
        let working = self.working;
        self.plan.outputs.iter().map(move |(range, (dtype, shape))| View {
            dtype: *dtype,
            shape,
            bytes: &working[range.clone()],
        })
    }
}
