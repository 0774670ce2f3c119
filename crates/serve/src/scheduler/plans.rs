//! The cache of plans. A plan depends on the model, the shapes and the budget, and never on the
//! load, so a request gets the same bits whatever else the server is doing.

use std::collections::VecDeque;
use std::sync::Arc;

use cloister_engine::{Error, Isa, Model, PLAN_CACHE_BYTES, Plan, trim_heap};
use cloister_graph::Bytes;
use cloister_vault::Digest;

/// A plan with less memory than this gets much slower.
const AMPLE: usize = 16 << 20;
/// Plans and planning get this much of the allowance.
const ALLOWANCE_BYTES: usize = 512 << 10;
/// About how much more it takes to make a plan than to keep it.
const PLANNING_FACTOR: usize = 3;

/// Plans with their model and their number of threads, the most recently used first.
pub(super) struct Plans {
    kept: VecDeque<(Digest, usize, Arc<Plan>)>,
    capacity: usize,
}

/// The memory that a plan aims for. It leaves room for a second run and for queued inputs.
pub(super) fn share(budget: Bytes) -> usize {
    (budget.0 / 8 * 3).max(AMPLE.min(budget.0 / 8 * 7))
}

/// Plans within [`share`] if that is possible, and otherwise within `room`, which is the most that
/// a request can have.
pub(super) fn make(
    model: &Model,
    shapes: &[Vec<usize>],
    cpu: (Isa, usize),
    (budget, room): (Bytes, usize),
) -> Result<Plan, Error> {
    let plan = |limit: usize| model.outline().plan(shapes, Bytes(limit.min(room)), cpu);
    trim_heap();
    let made = match plan(share(budget)) {
        Err(Error::Budget { needed, .. }) if needed.0 <= room => plan(needed.0 / 4 * 5),
        Err(Error::Budget { needed, layer, .. }) => {
            Err(Error::Budget { budget, needed: Bytes(needed.0 + (budget.0 - room)), layer })
        }
        made => made,
    };
    trim_heap();
    made
}

impl Plans {
    pub fn new(budget: Bytes) -> Self {
        let capacity = PLAN_CACHE_BYTES.min(ALLOWANCE_BYTES + budget.0 / 16) + budget.0 / 32;
        Self { kept: VecDeque::new(), capacity }
    }

    pub fn find<'a>(
        &mut self,
        model: Digest,
        threads: usize,
        shapes: impl Iterator<Item = &'a [usize]> + Clone,
    ) -> Option<Arc<Plan>> {
        let position = self.kept.iter().position(|(owner, own, plan)| {
            (*owner, *own) == (model, threads)
                && plan.shapes.iter().map(Vec::as_slice).eq(shapes.clone())
        })?;
        let entry = self.kept.remove(position)?;
        self.kept.push_front(entry);
        Some(self.kept[0].2.clone())
    }

    /// Keeps at least two, since a request may need its plans for one thread and for all.
    pub fn insert(&mut self, model: Digest, threads: usize, plan: Plan) {
        self.kept.push_front((model, threads, Arc::new(plan)));
        self.shrink_to(self.capacity);
    }

    pub fn retain(&mut self, is_kept: impl Fn(&Digest) -> bool) {
        self.kept.retain(|(model, ..)| is_kept(model));
    }

    /// Evicts plans until they take at most `spare` of the budget, and returns the bytes freed.
    pub fn shrink(&mut self, spare: usize) -> usize {
        self.shrink_to(ALLOWANCE_BYTES + spare)
    }

    /// Estimates the pool for inputs of `bytes`. If no cached plan is for that size, the estimate
    /// is `guess`, or the pool of a plan for larger inputs if that is smaller.
    pub fn pool_for(&self, model: Digest, bytes: usize, guess: usize) -> usize {
        let own = self.kept.iter().filter(|(owner, ..)| *owner == model).map(|(.., plan)| plan);
        match own.filter(|plan| plan.inputs.0 >= bytes).min_by_key(|plan| plan.inputs.0) {
            Some(plan) if plan.inputs.0 == bytes => plan.working.0,
            larger => larger.map_or(guess, |plan| plan.working.0.min(guess)),
        }
    }

    /// What the cached plans, and making another, take of the budget once their allowance is used
    /// up.
    pub fn charge(&self) -> usize {
        let planning = |plan: &Plan| plan.bookkeeping.0.max(PLANNING_FACTOR * plan.heap_bytes);
        let planning = self.kept.iter().map(|(.., plan)| planning(plan)).max();
        (self.bytes() + planning.unwrap_or(0)).saturating_sub(ALLOWANCE_BYTES)
    }

    /// The most memory that any cached plan needs, without its inputs.
    pub fn largest(&self) -> usize {
        self.kept.iter().map(|(.., plan)| plan.working.0 + plan.bookkeeping.0).max().unwrap_or(0)
    }

    fn shrink_to(&mut self, max: usize) -> usize {
        let (before, mut freed) = (self.bytes(), 0);
        while self.kept.len() > 2 && before - freed > max {
            freed += self.kept.pop_back().map_or(0, |(.., plan)| plan.heap_bytes);
        }
        freed
    }

    fn bytes(&self) -> usize {
        self.kept.iter().map(|(.., plan)| plan.heap_bytes).sum()
    }
}
