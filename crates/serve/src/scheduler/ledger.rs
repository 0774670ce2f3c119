//! Where the budget is. What requests do not need keeps the weights of the busiest models, and is
//! taken back when they do.

use std::sync::Arc;
use std::time::Instant;

use cloister_engine::{Memory, Model, Outline, Pool, trim_heap};
use cloister_vault::Digest;

use super::Limits;

/// In seconds, of how busy a model counts as, and of what requests have needed.
const HALF_LIFE: f64 = 5.0;
/// The allowance beside the budget has room for the largest description, and this much of others.
const FREE_DESCRIPTIONS: usize = 1 << 20;
/// A server's program takes over 11 MiB of that allowance. Descriptions and the buffers of
/// connections share this much of the rest.
const FREE_BYTES: usize = 4 << 20;
/// The least and the most of it that buffers get.
const FREE_BUFFERS: [usize; 2] = [1 << 20, 3 << 20];
/// It also has room for this much of the heap that is free but still resident.
const FREE_HEAP: usize = 256 << 10;

pub(super) struct Ledger {
    budget: usize,
    memory: Option<Arc<dyn Memory>>,
    /// The tensors of requests that do not run.
    pub claimed: usize,
    /// The pools and inputs of those that do.
    pub lent: usize,
    /// What connections have taken, of the allowance and then of the reserve.
    pub buffers: usize,
    /// What has gone back to the allocator since the heap was last trimmed. Pools cannot reuse it,
    /// so it counts as taken until then.
    pub freed: usize,
    /// Each goes only to the model that had it. Another's is unmapped, and so wiped.
    idle: Vec<(Digest, Pool)>,
    /// The wiped memory of a recent input. New pages cost more than TLS does.
    pub spare: Vec<u64>,
    tenants: Vec<Tenant>,
    /// The most that requests have wanted lately.
    demand: f64,
    faded: Instant,
}

struct Tenant {
    model: Digest,
    description: usize,
    /// Recent runs, each of which a resident byte spares one decryption.
    heat: f64,
    /// The bytes that its weights count for. While they grow, a worker has them.
    held: usize,
    weights: Option<Arc<Weights>>,
}

/// The front of a model's line of weights.
#[derive(Default)]
pub(super) struct Weights {
    pub pool: Pool,
    pub loaded: usize,
}

pub(super) enum Residence {
    Shared(Arc<Weights>),
    /// To be loaded up to this end, and then handed to [`Ledger::settle`].
    Growing(Weights, usize),
}

impl Tenant {
    /// What it can give back now: nothing while a run reads it.
    fn loose(&self) -> usize {
        let is_loose = self.weights.as_ref().is_some_and(|weights| Arc::strong_count(weights) == 1);
        if is_loose { self.held } else { 0 }
    }

    fn give_back(&mut self, bytes: usize) {
        if let Some(weights) = self.weights.as_mut().and_then(Arc::get_mut) {
            let len = self.held.saturating_sub(bytes);
            self.held = weights.pool.shrink(if len < weights.pool.span() / 8 { 0 } else { len });
            weights.loaded = weights.loaded.min(self.held);
        }
    }
}

impl Ledger {
    pub fn new(limits: &Limits) -> Self {
        Self {
            budget: limits.budget.0,
            memory: limits.memory.clone(),
            claimed: 0,
            lent: 0,
            buffers: 0,
            freed: 0,
            idle: Vec::new(),
            spare: Vec::new(),
            tenants: Vec::new(),
            demand: 0.0,
            faded: Instant::now(),
        }
    }

    pub fn register(&mut self, model: &Model) {
        self.position(model);
    }

    pub fn retain(&mut self, is_kept: impl Fn(&Digest) -> bool) {
        self.idle.retain(|(model, _)| is_kept(model));
        self.tenants.retain(|tenant| is_kept(&tenant.model) || tenant.loose() < tenant.held);
    }

    /// The budget, less the models' descriptions.
    pub fn room(&self) -> usize {
        let all = self.tenants.iter().map(|tenant| tenant.description);
        let others = all.clone().sum::<usize>() - all.max().unwrap_or(0);
        self.budget.saturating_sub(others.saturating_sub(FREE_DESCRIPTIONS))
    }

    /// The same, less what buffers have taken of it.
    pub fn available(&self) -> usize {
        self.room().saturating_sub(self.buffers.saturating_sub(self.free_buffers()))
    }

    /// What buffers may take beside the budget.
    pub fn free_buffers(&self) -> usize {
        let descriptions = self.tenants.iter().map(|tenant| tenant.description).sum::<usize>();
        let in_allowance = descriptions - (self.budget - self.room());
        FREE_BYTES.saturating_sub(in_allowance).clamp(FREE_BUFFERS[0], FREE_BUFFERS[1])
    }

    pub fn idle(&self) -> usize {
        self.idle.iter().map(|(_, pool)| pool.len()).sum::<usize>() + size_of_val(&self.spare[..])
    }

    pub fn resident(&self) -> usize {
        self.tenants.iter().map(|tenant| tenant.held).sum()
    }

    /// Frees what it takes for `more` to fit in `limit`, if that is possible now.
    pub fn make_room(&mut self, more: usize, limit: usize) -> bool {
        let loose: usize = self.tenants.iter().map(Tenant::loose).sum();
        if self.claimed + self.lent + self.resident() - loose + more > limit {
            return false;
        }
        let excess = |this: &Self| {
            (this.claimed + this.lent + this.idle() + this.resident() + more).saturating_sub(limit)
        };
        if excess(self) > 0 {
            self.freed += size_of_val(&std::mem::take(&mut self.spare)[..]);
        }
        while excess(self) > 0 && !self.idle.is_empty() {
            self.idle.remove(0);
        }
        self.evict(self.resident() - excess(self));
        let taken = self.claimed + self.lent + self.idle() + self.resident() + more;
        if taken + self.freed > limit + FREE_HEAP {
            self.freed = 0;
            trim_heap();
        }
        true
    }

    /// Lends a pool that may grow to `len`, if that fits in `limit`.
    pub fn lend(&mut self, model: Digest, len: usize, limit: usize) -> Option<Pool> {
        let own = self.idle.iter().rposition(|(owner, _)| *owner == model);
        let mut pool =
            own.map_or_else(|| Pool::new(self.memory.clone()), |own| self.idle.remove(own).1);
        pool.shrink(len);
        self.make_room(len, limit).then(|| {
            self.lent += len;
            pool
        })
    }

    pub fn take_back(&mut self, model: Digest, pool: Pool) {
        self.idle.push((model, pool));
    }

    /// Notes that requests would use `bytes` if they could, so that weights leave them that much.
    pub fn want(&mut self, bytes: usize) {
        let fading = 0.5_f64.powf(
            std::mem::replace(&mut self.faded, Instant::now()).elapsed().as_secs_f64() / HALF_LIFE,
        );
        self.tenants.iter_mut().for_each(|tenant| tenant.heat *= fading);
        self.demand = (self.demand * fading).max(bytes as f64);
    }

    /// The weights for a run that starts now.
    pub fn house(&mut self, model: &Model, limit: usize) -> Residence {
        let allowance = limit.saturating_sub((self.demand as usize).max(self.claimed + self.lent));
        // Small swings in demand move no weights, unless the memory is really needed.
        let slack = limit / 32;
        self.evict(allowance + slack);
        let (own, resident) = (self.position(model), self.resident());
        self.tenants[own].heat += 1.0;
        let tenant = &self.tenants[own];
        let is_colder = |other: &&Tenant| 2.0 * other.heat + 1.0 < tenant.heat;
        let displaceable: usize = self.tenants.iter().filter(is_colder).map(Tenant::loose).sum();
        let residency = &model.outline().residency;
        let end =
            residency.end_within(allowance.saturating_sub(resident - tenant.held - displaceable));

        let is_worth_it =
            end > tenant.held + slack || (end > tenant.held && end == residency.end());
        if is_worth_it
            && let Some(weights) =
                self.tenants[own].weights.take_if(|weights| Arc::strong_count(weights) == 1)
        {
            let more = end - self.tenants[own].held;
            self.evict(allowance - more);
            self.make_room(more, limit);
            let own = self.position(model);
            self.tenants[own].held = end;
            return Residence::Growing(Arc::into_inner(weights).expect("nothing else has it"), end);
        }
        // Runs that overlap would hold the weights for ever, so one does without to let them shrink.
        let weights = self.tenants[own].weights.clone().filter(|_| resident <= allowance + slack);
        Residence::Shared(weights.unwrap_or_default())
    }

    pub fn settle(&mut self, model: &Model, weights: Arc<Weights>) {
        let own = self.position(model);
        (self.tenants[own].held, self.tenants[own].weights) = (weights.pool.len(), Some(weights));
    }

    /// Brings the resident weights down to `most`, as far as it can, the coldest first.
    fn evict(&mut self, most: usize) {
        self.tenants.sort_by(|a, b| a.heat.total_cmp(&b.heat));
        let mut resident = self.resident();
        for tenant in &mut self.tenants {
            if let Some(excess @ 1..) = resident.checked_sub(most) {
                resident -= tenant.held;
                tenant.give_back(excess);
                resident += tenant.held;
            }
        }
    }

    fn position(&mut self, model: &Model) -> usize {
        self.tenants.iter().position(|tenant| tenant.model == model.digest()).unwrap_or_else(|| {
            self.tenants.push(Tenant {
                model: model.digest(),
                description: Outline::description_bytes(model.description()).0,
                heat: 0.0,
                held: 0,
                weights: Some(Arc::new(Weights {
                    pool: Pool::new(self.memory.clone()),
                    loaded: 0,
                })),
            });
            self.tenants.len() - 1
        })
    }
}
