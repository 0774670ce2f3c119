//! Who runs next. Turns go in the order of arrival. A request runs out of turn only in a batch, or
//! while an earlier one cannot run for the memory that waiting requests and connections hold.

mod claims;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use claims::{Blocked, Claim};
use cloister_engine::{MAX_BATCH, Model, Plan, Pool};
use cloister_graph::{Bytes, Tensor};
use cloister_vault::Digest;
use tokio::sync::oneshot::Sender;

use super::holdings::{Holdings, Stage};
use super::ledger::{Ledger, Residence};
use super::plans::Plans;
use super::{Failure, Limits, Outcome, Usage};

pub(super) struct Queue {
    pub ledger: Ledger,
    plans: Plans,
    limits: Limits,
    holdings: Holdings,
    issued: u64,
    claims: VecDeque<Claim>,
    blocked: Option<Blocked>,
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
    /// The bytes of its pool, once it has been refused one.
    pub pool: usize,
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
            holdings: Holdings::default(),
            issued: 0,
            claims: VecDeque::new(),
            blocked: None,
            jobs: VecDeque::new(),
            busy_cores: 0,
            running: 0,
            is_planning: false,
            is_closed: false,
        }
    }

    /// Gives a ticket, unless that leaves fewer than `kept` places.
    pub fn enter(&mut self, kept: usize) -> Option<u64> {
        (self.holdings.len() + kept < self.limits.queue + self.limits.threads).then(|| {
            self.issued += 1;
            self.holdings.insert(self.issued);
            self.issued
        })
    }

    pub fn leave(&mut self, ticket: u64) {
        self.claims.retain(|claim| claim.ticket != ticket);
        self.jobs.retain(|job| job.ticket != ticket);
        let held = self.holdings.remove(ticket);
        self.ledger.claimed -= held;
        self.ledger.freed += held;
    }

    pub fn push(&mut self, job: Job) {
        self.ledger.freed += self.holdings.bytes(job.ticket).saturating_sub(job.bytes());
        self.hold(job.ticket, job.bytes(), Stage::Queued);
        self.jobs.push_back(job);
    }

    /// Adds memory that an answer has taken already.
    pub fn hold_outputs(&mut self, ticket: u64, bytes: usize) {
        self.hold(ticket, self.holdings.bytes(ticket) + bytes, Stage::Download);
    }

    /// Sets what a ticket has claimed, if it is still there.
    fn hold(&mut self, ticket: u64, bytes: usize, stage: Stage) {
        if let Some(before) = self.holdings.set(ticket, bytes, stage) {
            self.ledger.claimed = self.ledger.claimed + bytes - before;
        }
    }

    pub fn has_work(&self) -> bool {
        let has_requests = !self.jobs.is_empty() || self.is_blocked();
        self.is_closed || (has_requests && self.busy_cores < self.limits.threads)
    }

    /// Whether a request waits for memory, so that the passing of time may change who goes next.
    pub fn is_blocked(&self) -> bool {
        self.blocked.is_some()
    }

    pub fn next(&mut self) -> Option<Work> {
        if self.busy_cores == self.limits.threads {
            return None;
        }
        for position in 0..self.jobs.len() {
            if !self.is_obstructed(&self.jobs[position]) {
                let work = self.start(position);
                if work.is_some() || !self.is_obstructed(&self.jobs[position]) {
                    return work;
                }
            }
        }
        self.grant();
        self.shed_claim();
        self.shed_job().then(|| self.next()).flatten()
    }

    /// Whether it would find no room even if all runs had ended.
    fn is_obstructed(&self, job: &Job) -> bool {
        job.pool > 0 && self.ledger.claimed + job.pool > self.ledger.available()
    }

    fn start(&mut self, position: usize) -> Option<Work> {
        // Cores do more on a request each. They share one only if the others would idle.
        let (cores, first) = (self.limits.threads, &self.jobs[position]);
        let (model, half) = (first.model.clone(), self.usual() / 2);
        let narrow = self.plans.find(model.digest(), 1, first.shapes());
        let is_alone =
            self.jobs.len() == 1 || narrow.as_ref().is_some_and(|plan| plan.working.0 > half);
        let threads = if self.busy_cores == 0 && is_alone { cores } else { 1 };
        let Some(plan) = self.plans.find(model.digest(), threads, first.shapes()) else {
            // A run that has the reserve leaves no room for planning.
            let is_full = self.running > 0 && self.ledger.claimed + self.ledger.lent > self.usual();
            let (ticket, shapes) = (first.ticket, first.shapes().map(Vec::from).collect());
            let may_plan = !is_full && !std::mem::replace(&mut self.is_planning, true);
            return may_plan.then_some(Work::Plan { ticket, model, shapes, threads });
        };

        let (len, size) =
            (plan.working.0, if threads == 1 { self.batch_size(first, &plan) } else { 1 });
        self.ledger.want(
            self.ledger.claimed
                + (cores / threads * size).min(self.holdings.len()) * (len + plan.inputs.0),
        );
        let limit = self.limit_for(len);
        let Some(pool) = self.ledger.lend(model.digest(), len, limit) else {
            self.jobs[position].pool = len;
            return None;
        };
        let mut members = vec![(self.jobs.remove(position)?, pool)];
        while members.len() < size
            && let Some(position) = self.jobs.iter().position(|job| job.is_like(&members[0].0))
            && let Some(pool) = self.ledger.lend(model.digest(), len, self.usual())
        {
            members.push((self.jobs.remove(position)?, pool));
        }
        for (job, _) in &members {
            self.hold(job.ticket, 0, Stage::Queued);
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
        self.ledger.freed += members * plan.inputs.0;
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
            waiting: self.holdings.len().saturating_sub(self.running),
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

    /// While nothing runs, a request may also have what buffers leave of the reserve, and what
    /// plans have taken of the budget.
    fn limit_for(&mut self, more: usize) -> usize {
        let (wanted, usual) = (self.ledger.claimed + more, self.usual());
        if wanted <= usual || self.ledger.lent > 0 || wanted > self.ledger.available() {
            return usual;
        }
        self.ledger.freed += self.plans.shrink(self.ledger.available() - wanted);
        wanted
    }

    /// A batch grows while each further pool saves more decryption than the weights that it displaces.
    fn batch_size(&self, head: &Job, plan: &Plan) -> usize {
        let cores = self.limits.threads;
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

    /// Plans for new shapes may not fit beside the inputs that wait. If none does, the newest request
    /// gives way.
    fn shed_job(&mut self) -> bool {
        let Some(least) = self.jobs.iter().map(|job| job.pool).min() else { return false };
        let buffers =
            self.ledger.buffers.min(self.buffer_limit()).saturating_sub(self.ledger.free_buffers());
        let (room, queued) = (self.ledger.room(), self.jobs.iter().map(Job::bytes).sum::<usize>());
        if queued + self.held_by_claims() + buffers + least <= room {
            return false;
        }
        let first = &mut self.jobs[0];
        if first.bytes() + first.pool > room {
            // Models have come since it was planned.
            first.pool = 0;
            self.plans.retain(|model| *model != first.model.digest());
        } else {
            self.fail(Some(self.jobs.len() - 1), Failure::Shed);
        }
        true
    }

    fn fail(&mut self, position: Option<usize>, failure: Failure) {
        if let Some(job) = position.and_then(|position| self.jobs.remove(position)) {
            self.ledger.freed += job.bytes();
            self.hold(job.ticket, 0, Stage::Queued);
            let _ = job.reply.send(Err(failure));
        }
    }
}
