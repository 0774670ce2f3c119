//! What REST and gRPC share of an inference: its place, its memory, its deadline and its outputs.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cloister_engine::Error;
use cloister_graph::{Bytes, Dim, Model, Port, Tensor};
use cloister_protocol::inference::Refusal;

use crate::buffers::Place;
use crate::catalog::Served;
use crate::monitoring::Visit;
use crate::reply::Reply;
use crate::scheduler::Failure;

pub(crate) struct Request {
    pub id: Option<String>,
    /// In the model's order.
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<Wanted>,
    /// Triton's parameter, in microseconds from the request's arrival.
    pub timeout: Option<u64>,
}

#[derive(Clone, Copy)]
pub(crate) struct Wanted {
    pub position: usize,
    pub is_binary: bool,
    /// If not zero, this many of the best classes along the last axis, in place of the tensor.
    pub classes: usize,
}

/// A request's place, and the memory that it has claimed for its inputs.
pub(crate) struct Account {
    place: Place,
    served: Arc<Served>,
    /// The most that it can need, once it is open.
    most: Option<usize>,
    claimed: usize,
    used: usize,
    spare: Vec<u64>,
}

/// The most elements that an input can have.
pub(crate) fn most_elements(model: &Model, port: &Port) -> usize {
    let len = |dim: &Dim| match dim {
        Dim::Fixed(len) => *len,
        Dim::Named(name) => model.bounds.get(name).copied().unwrap_or(usize::MAX),
    };
    port.shape.iter().map(len).fold(1, usize::saturating_mul)
}

/// The most bytes that the inputs can have, if each element takes `more` beside its own.
pub(crate) fn most_bytes(model: &Model, more: usize) -> usize {
    let bytes = |port| most_elements(model, port).saturating_mul(port.dtype.size() + more);
    model.inputs.iter().map(bytes).fold(0, usize::saturating_add)
}

/// All of the model's, if none is named.
pub(crate) fn wanted(
    model: &Model,
    named: Vec<Wanted>,
    is_binary: bool,
) -> Result<Vec<Wanted>, Refusal> {
    if named.len() > 2 * model.outputs.len() {
        return Err(Refusal::invalid(format!(
            "the model has only {} outputs",
            model.outputs.len()
        )));
    }
    let all = (0..model.outputs.len()).map(|position| Wanted { position, is_binary, classes: 0 });
    Ok(if named.is_empty() { all.collect() } else { named })
}

impl Account {
    pub fn new(place: Place, served: Arc<Served>) -> Self {
        Self { place, served, most: None, claimed: 0, used: 0, spare: Vec::new() }
    }

    /// Waits for memory, unless it is open already. The request needs from `least` to `most` bytes.
    /// It gets little over half of the budget before it has shown that it needs more.
    pub async fn open(&mut self, [least, most]: [usize; 2]) -> Result<(), Refusal> {
        let budget = self.place.budget();
        if least > budget.0 {
            return Err(over(budget));
        }
        if self.most.is_none() {
            self.most = Some(most);
            self.claim(most.min(budget.0 / 2 + 1).max(least)).await?;
            let spare = self.place.ticket.take_spare();
            self.spare = if 8 * spare.len() <= self.claimed { spare } else { Vec::new() };
        }
        Ok(())
    }

    /// Counts `bytes` more of inputs.
    pub async fn charge(&mut self, bytes: usize) -> Result<(), Refusal> {
        let (most, budget) = (self.most.unwrap_or(0), self.place.budget());
        self.used = self.used.saturating_add(bytes);
        if self.used > most {
            return Err(Refusal::invalid("the request has more data than the model's inputs take"));
        }
        if (self.claimed + 1..=budget.0).contains(&self.used) {
            self.claim(most.min(self.used + budget.0 / 16)).await?;
        }
        if self.used > self.claimed { Err(over(budget)) } else { Ok(()) }
    }

    /// Counts `bytes` in all that are not tensor data.
    pub fn hold_plain(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.place.hold_plain(bytes)
    }

    /// Zeros for `bytes` that have been charged.
    pub fn words(&mut self, bytes: usize) -> Vec<u64> {
        let (spare, len) = (std::mem::take(&mut self.spare), bytes.div_ceil(8));
        Some(spare).filter(|spare| spare.len() == len).unwrap_or_else(|| vec![0; len])
    }

    pub async fn run(self, request: Request, visit: &mut Visit) -> Result<Reply, Refusal> {
        let Self { place, served, spare, .. } = self;
        drop(spare);
        let (Request { id, inputs, outputs, timeout }, (ticket, lasting)) = (request, place.read());
        visit.limit(timeout);
        let outcome = visit.in_time(ticket.run(served.model.clone(), inputs)).await?;
        match &outcome {
            Ok(_) => served.ready.store(true, Ordering::Relaxed),
            Err(Failure::Refused(error)) if matches!(**error, Error::Vault(_)) => {
                served.ready.store(false, Ordering::Relaxed)
            }
            Err(_) => {}
        }
        Reply::new(served, id, outputs, (outcome?, lasting))
    }

    async fn claim(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.claimed = self.place.ticket.claim(&self.served.model, Bytes(bytes)).await?.0;
        Ok(())
    }
}

fn over(budget: Bytes) -> Refusal {
    Failure::from(Error::InputsOverBudget(budget)).into()
}
