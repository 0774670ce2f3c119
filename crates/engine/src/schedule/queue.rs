//! Who goes next. Memory for inputs and turns to run both go in the order of arrival, so a large
//! request is never passed over for small ones. Only a batch takes requests out of turn.

use std::collections::{HashMap, HashSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use cloister_graph::Tensor;
use cloister_vault::Digest;
use tokio::sync::oneshot::Sender;

use super::ledger::{Ledger, Residence};
use super::plans::{Plans, share};
use super::{Failure, Limits, Outcome, Usage};
use crate::run::MAX_BATCH;
use crate::run::pool::Pool;
use crate::{Bytes, Model, Plan};

pub(super) struct Queue {
    pub ledger: Ledger,
    plans: Plans,
    limits: Limits,
    /// Each with the bytes that it has claimed.
    tickets: HashMap<u64, usize>,
    /// Those whose bytes are outputs, or another process's. Neither must keep inputs out.
    answered: HashSet<u64>,
    issued: u64,
    claims: VecDeque<(u64, usize, Sender<usize>)>,
    jobs: VecDeque<Job>,
    busy_cores: usize,
    running: usize,
    is_planning: bool,
    pub is_closed: bool,
}

pub(super) struct Job {
    pub ticket: u64,
    pub model: Arc<Model>,
    pub inputs: Vec<Tensor>,
    pub since: Instant,
    pub reply: Sender<Result<Outcome, Failure>>,
}

pub(super) enum Work {
    Plan { ticket: u64, model: Arc<Model>, shapes: Vec<Vec<usize>>, threads: usize },
    Run(Batch),
}

pub(super) struct Batch {
    pub plan: Arc<Plan>,
    pub threads: usize,
    pub members: Vec<(Job, Pool)>,
    pub residence: Residence,
}

impl Job {
    fn shapes(&self) -> impl Iterator<Item = &[usize]> + Clone {
        self.inputs.iter().map(Tensor::shape)
    }

    fn bytes(&self) -> usize {
        self.inputs.iter().map(|input| input.bytes().len()).sum()
    }

    fn is_like(&self, other: &Self) -> bool {
        self.model.digest() == other.model.digest() && self.shapes().eq(other.shapes())
    }
}

impl Queue {
    pub fn new(limits: &Limits) -> Self {
        Self {
            ledger: Ledger::new(limits),
            plans: Plans::new(limits.budget),
            limits: limits.clone(),
            tickets: HashMap::new(),
            answered: HashSet::new(),
            issued: 0,
            claims: VecDeque::new(),
            jobs: VecDeque::new(),
            busy_cores: 0,
            running: 0,
            is_planning: false,
            is_closed: false,
        }
    }

    pub fn enter(&mut self) -> Option<u64> {
        (self.tickets.len() < self.limits.queue + self.limits.threads).then(|| {
            self.issued += 1;
            self.tickets.insert(self.issued, 0);
            self.issued
        })
    }

    pub fn leave(&mut self, ticket: u64) {
        self.claims.retain(|claim| claim.0 != ticket);
        self.jobs.retain(|job| job.ticket != ticket);
        self.hold(ticket, 0);
        self.tickets.remove(&ticket);
        self.answered.remove(&ticket);
    }

    pub fn claim(&mut self, ticket: u64, bytes: usize, granted: Sender<usize>) {
        self.claims.push_back((ticket, bytes, granted));
    }

    pub fn reserve(&mut self, ticket: u64, bytes: usize, granted: Sender<usize>) {
        self.answered.insert(ticket);
        self.claim(ticket, bytes, granted);
    }

    pub fn push(&mut self, job: Job) {
        self.hold(job.ticket, job.bytes());
        self.jobs.push_back(job);
    }

    pub fn hold_outputs(&mut self, ticket: u64, bytes: usize) {
        self.hold(ticket, bytes);
        self.answered.extend(self.tickets.contains_key(&ticket).then_some(ticket));
    }

    /// Sets what a ticket has claimed, if it is still there.
    fn hold(&mut self, ticket: u64, bytes: usize) {
        if let Some(held) = self.tickets.get_mut(&ticket) {
            self.ledger.claimed = self.ledger.claimed + bytes - std::mem::replace(held, bytes);
        }
    }

    /// Inputs share a sixth of the budget. Larger ones come in alone.
    pub fn grant(&mut self) {
        while let Some(&(ticket, wanted, _)) = self.claims.front() {
            let (claimed, room) = (self.ledger.claimed, self.ledger.room());
            let bytes = wanted.min(room);
            let inputs =
                claimed - self.answered.iter().map(|ticket| self.tickets[ticket]).sum::<usize>();
            if inputs > 0 && inputs + bytes > self.for_inputs() {
                return;
            }
            self.ledger.want(claimed + self.ledger.lent + bytes);
            if !self.ledger.make_room(bytes, self.limit_for(bytes)) {
                return;
            }
            self.hold(ticket, bytes);
            self.claims.pop_front().map(|(.., granted)| granted.send(bytes));
        }
    }

    pub fn has_work(&self) -> bool {
        self.is_closed || (!self.jobs.is_empty() && self.busy_cores < self.limits.threads)
    }

    pub fn next(&mut self) -> Option<Work> {
        let (cores, head) = (self.limits.threads, self.jobs.front()?);
        if self.busy_cores == cores {
            return None;
        }
        // Cores do more on a request each. They share one only if the others would idle.
        let (model, half) = (head.model.clone(), self.usual() / 2);
        let narrow = self.plans.find(model.digest(), 1, head.shapes());
        let is_alone =
            self.jobs.len() == 1 || narrow.as_ref().is_some_and(|plan| plan.working.0 > half);
        let threads = if self.busy_cores == 0 && is_alone { cores } else { 1 };
        let Some(plan) = self.plans.find(model.digest(), threads, head.shapes()) else {
            let (ticket, shapes) = (head.ticket, head.shapes().map(Vec::from).collect());
            return (!std::mem::replace(&mut self.is_planning, true)).then_some(Work::Plan {
                ticket,
                model,
                shapes,
                threads,
            });
        };

        let (len, size) = (plan.working.0, if threads == 1 { self.batch_size(&plan) } else { 1 });
        self.ledger.want(
            self.ledger.claimed
                + (cores / threads * size).min(self.tickets.len()) * (len + plan.inputs.0),
        );
        let Some(pool) = self.ledger.lend(model.digest(), len, self.limit_for(len)) else {
            return self.shed(len).then(|| self.next()).flatten();
        };
        let mut members = vec![(self.jobs.pop_front()?, pool)];
        while members.len() < size
            && let Some(position) = self.jobs.iter().position(|job| job.is_like(&members[0].0))
            && let Some(pool) = self.ledger.lend(model.digest(), len, self.usual())
        {
            members.push((self.jobs.remove(position)?, pool));
        }
        for (job, _) in &members {
            self.hold(job.ticket, 0);
            self.ledger.lent += plan.inputs.0;
        }
        (self.busy_cores, self.running) = (self.busy_cores + threads, self.running + members.len());
        let residence = self.ledger.house(&model, self.usual());
        Some(Work::Run(Batch { plan, threads, members, residence }))
    }

    pub fn note_plan(&mut self, model: Digest, threads: usize, plan: Plan) {
        self.plans.insert(model, threads, plan);
    }

    /// Ends a [`Work::Plan`]. If there is no plan, that is the request's answer.
    pub fn end_planning(&mut self, ticket: u64, failure: Option<Failure>) {
        self.is_planning = false;
        if let Some(failure) = failure {
            self.fail(self.jobs.iter().position(|job| job.ticket == ticket), failure);
        }
    }

    pub fn end_run(&mut self, plan: &Plan, threads: usize, members: usize) {
        (self.busy_cores, self.running) = (self.busy_cores - threads, self.running - members);
        self.ledger.lent -= members * (plan.working.0 + plan.inputs.0);
    }

    pub fn retain(&mut self, models: &[Digest]) {
        let is_kept = |model: &Digest| {
            models.contains(model) || self.jobs.iter().any(|job| job.model.digest() == *model)
        };
        self.ledger.retain(is_kept);
        self.plans.retain(is_kept);
    }

    pub fn usage(&self) -> Usage {
        Usage {
            waiting: self.tickets.len().saturating_sub(self.running),
            running: self.running,
            tensors: Bytes(self.ledger.claimed),
            working: Bytes(self.ledger.lent + self.ledger.idle()),
            resident: Bytes(self.ledger.resident()),
        }
    }

    /// What requests and weights have between them.
    fn usual(&self) -> usize {
        self.ledger.room().saturating_sub(self.limits.reserve.0 + self.plans.charge())
    }

    /// Never so much that a known plan could not run beside them.
    fn for_inputs(&self) -> usize {
        (self.usual() / 6).min(
            self.ledger.room().saturating_sub(self.plans.largest().max(share(self.limits.budget))),
        )
    }

    /// While nothing runs, a request may have what it needs of the reserve too.
    fn limit_for(&self, more: usize) -> usize {
        let alone = if self.ledger.lent == 0 { self.ledger.claimed + more } else { 0 };
        self.usual().max(alone.min(self.ledger.room()))
    }

    /// A batch grows while each further pool saves more decryption than the weights that it displaces.
    fn batch_size(&self, plan: &Plan) -> usize {
        let (cores, head) = (self.limits.threads, &self.jobs[0]);
        let alike = self.jobs.iter().filter(|job| job.is_like(head)).count();
        let most = alike.div_ceil(cores - self.busy_cores).min(MAX_BATCH);
        let (room, each) = (
            self.usual().saturating_sub(self.ledger.claimed),
            cores * (plan.working.0 + plan.inputs.0),
        );
        let decrypted = |size: usize| {
            let resident = room.checked_sub(size * each)?;
            Some(head.model.outline().residency.end().saturating_sub(resident) / size)
        };
        (2..=most)
            .take_while(|&size| {
                decrypted(size).is_some_and(|less| Some(less) < decrypted(size - 1))
            })
            .last()
            .unwrap_or(1)
    }

    /// A plan for new shapes may not fit beside the inputs that wait. The newest then give way.
    fn shed(&mut self, needed: usize) -> bool {
        let is_stuck =
            self.jobs.iter().map(Job::bytes).sum::<usize>() + needed > self.ledger.room();
        if is_stuck && self.jobs.len() == 1 {
            // Models have come since it was planned.
            self.plans.retain(|model| *model != self.jobs[0].model.digest());
        } else if is_stuck {
            self.fail(Some(self.jobs.len() - 1), Failure::Shed);
        }
        is_stuck
    }

    fn fail(&mut self, position: Option<usize>, failure: Failure) {
        if let Some(Job { ticket, reply, .. }) =
            position.and_then(|position| self.jobs.remove(position))
        {
            self.hold(ticket, 0);
            let _ = reply.send(Err(failure));
        }
    }
}
