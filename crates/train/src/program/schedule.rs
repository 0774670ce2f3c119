//! The order of a program's actions, and the messages between workers.
//!
//! A micro-batch goes through as many layers as it can while it is in the cache: up to a batch
//! normalisation, or until many weights have been used. That is a *stretch*. Each parameter is
//! updated at the end of the stretch that completes its gradient, so few gradients exist at once,
//! unless all updates must wait for the end of the pass.
//!
//! Workers add to a sum one after another. So that none has to wait, worker `r` makes its additions
//! `r` stretches late, when the previous worker has just finished with them.

use std::ops::Range;

use cloister_graph::ValueId;

use super::{Action, Exchange, Task, Tensor, Tile};
use crate::Worker;

/// How many weights a micro-batch goes through before the next micro-batch gets its turn.
pub(super) const STRETCH_LEN: usize = 512 << 10;

pub(super) struct Schedule {
    /// What new actions compute, and when they run.
    pub value: ValueId,
    pub timing: Timing,
    /// The number of weights that the queued actions use.
    pub stretch: usize,
    pub batch: usize,
    pub micro_batches: Vec<Range<usize>>,
    worker: Worker,
    defers_updates: bool,
    actions: Vec<Action>,
    /// Each micro-batch's actions in the current stretch.
    queued: Vec<Vec<Action>>,
    /// What completes a sum, what uses it, and the optimizer's steps. Each follows those before.
    waiting: [Vec<Action>; 3],
    /// With several workers, the additions of each stretch so far.
    additions: Vec<Additions>,
    /// The stretch whose sums the previous worker has sent, and this one has yet to receive.
    incoming: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Timing {
    /// For each micro-batch.
    EachExample,
    /// Once, before the current stretch.
    Before,
    /// Once for each batch, after all its micro-batches.
    AfterBatch,
    /// Once for each step, when the sums are complete.
    AfterSums,
    /// After that, when the norm of the gradient is known.
    Update,
}

#[derive(Default)]
struct Additions {
    tiles: Vec<Tile>,
    actions: Vec<Action>,
}

impl Schedule {
    pub fn new(
        (batch, micro_batches): (usize, Vec<Range<usize>>),
        worker: Worker,
        defers_updates: bool,
    ) -> Self {
        Self {
            value: ValueId(0),
            timing: Timing::EachExample,
            stretch: 0,
            batch,
            queued: micro_batches.iter().map(|_| Vec::new()).collect(),
            micro_batches,
            worker,
            defers_updates,
            actions: Vec::new(),
            waiting: Default::default(),
            additions: vec![Additions::default()],
            incoming: None,
        }
    }

    /// Adds `task` with the current timing.
    pub fn each(&mut self, task: Task, writes: &[&Tensor], reads: &[&Tensor]) {
        if self.timing != Timing::EachExample {
            let action = self.action(task, (0, 0..1), writes, reads);
            return self.list(self.timing).push(action);
        }
        for (index, examples) in self.micro_batches.iter().enumerate() {
            let action = self.action(task.clone(), (index, examples.clone()), writes, reads);
            self.queued[index].push(action);
        }
    }

    /// Like [`Self::each`], for a task that adds to `sum`.
    pub fn add_to(&mut self, sum: Tile, task: Task, reads: &[&Tensor]) {
        let writes = [&Tensor::of(sum)];
        if self.worker.count == 1 || self.timing != Timing::EachExample {
            return self.each(task, &writes, reads);
        }
        let examples = self.micro_batches.iter().cloned().enumerate();
        let actions =
            Vec::from_iter(examples.map(|it| self.action(task.clone(), it, &writes, reads)));
        let current = self.additions.last_mut().expect("a stretch has begun");
        current.tiles.push(sum);
        current.actions.extend(actions);
    }

    /// Adds an action on the whole batch.
    pub fn once(&mut self, timing: Timing, task: Task, writes: &[Tile], reads: &[Tile]) {
        let whole = (self.value, 0..self.batch);
        let action = Action::new(task, whole, writes.iter().copied(), reads.iter().copied());
        self.list(timing).push(action);
    }

    /// Adds an action that gets weights ready for the actions of [`Self::each`].
    pub fn prepare(&mut self, task: Task, prepared: Tile, weights: Tile) {
        let timing = if self.timing == Timing::EachExample { Timing::Before } else { self.timing };
        self.once(timing, task, &[prepared], &[weights]);
    }

    /// Gives each worker all of `tile`, which has `each` floats for each example.
    pub fn gather(&mut self, timing: Timing, tile: Tile, each: usize) {
        if self.worker.count > 1 {
            if timing == Timing::Before {
                self.receive_sums();
            }
            self.once(timing, Task::Exchange(Exchange::AllGather(each)), &[tile], &[]);
        }
    }

    /// Ends the stretch: emits the queued actions, one micro-batch after another.
    pub fn flush(&mut self) {
        self.queued.iter_mut().for_each(|list| self.actions.append(list));
        self.stretch = 0;
        if self.worker.count > 1 {
            self.pass_sums_on();
        } else if !self.defers_updates {
            self.waiting.iter_mut().for_each(|list| self.actions.append(list));
        }
    }

    fn pass_sums_on(&mut self) {
        let (Worker { rank, count }, done) = (self.worker, self.additions.len());
        self.receive_sums();
        if let Some(own) = done.checked_sub(1 + rank) {
            self.actions.append(&mut self.additions[own].actions);
            if rank + 1 < count {
                self.exchange(Exchange::Send, own);
            }
        }
        self.incoming = done.checked_sub(rank).filter(|_| rank > 0);
        self.additions.push(Additions::default());
    }

    /// This comes as late as it can: before the additions, or before the next message on that link.
    fn receive_sums(&mut self) {
        if let Some(stretch) = self.incoming.take() {
            self.exchange(Exchange::Receive, stretch);
        }
    }

    fn exchange(&mut self, exchange: Exchange, stretch: usize) {
        for tile in self.additions[stretch].tiles.clone() {
            let (task, tile) = (Task::Exchange(exchange), [tile]);
            match exchange {
                Exchange::Send => self.once(Timing::Before, task, &[], &tile),
                _ => self.once(Timing::Before, task, &tile, &[]),
            }
        }
    }

    /// Returns all actions, and the position of the first that runs once for each step.
    pub fn finish(mut self) -> (Vec<Action>, usize) {
        (0..self.worker.count).for_each(|_| self.flush());
        (0..self.additions.len()).for_each(|stretch| self.exchange(Exchange::Broadcast, stretch));
        let [after_batch, after_sums, updates] = self.waiting;
        self.actions.extend(after_batch);
        let first = self.actions.len();
        self.actions.extend(after_sums.into_iter().chain(updates));
        self.actions.shrink_to_fit();
        (self.actions, first)
    }

    fn action(
        &self,
        task: Task,
        (micro_batch, examples): (usize, Range<usize>),
        writes: &[&Tensor],
        reads: &[&Tensor],
    ) -> Action {
        let tile = |tensor: &&Tensor| tensor.tile(micro_batch);
        Action::new(task, (self.value, examples), writes.iter().map(tile), reads.iter().map(tile))
    }

    fn list(&mut self, timing: Timing) -> &mut Vec<Action> {
        match timing {
            Timing::EachExample => unreachable!("each micro-batch has its own list"),
            Timing::Before => &mut self.actions,
            Timing::AfterBatch => &mut self.waiting[0],
            Timing::AfterSums => &mut self.waiting[1],
            Timing::Update => &mut self.waiting[2],
        }
    }
}
