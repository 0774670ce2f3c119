//! The steps of an inference that REST and gRPC share: claiming memory for the inputs, choosing the
//! outputs, and running.

use std::sync::Arc;

use cloister_engine::Error;
use cloister_graph::{Bytes, Dim, Model, Port, Tensor};
use cloister_protocol::inference::Refusal;

use crate::buffers::Admission;
use crate::catalog::LoadedModel;
use crate::monitoring::RequestTracker;
use crate::reply::Reply;
use crate::scheduler::RunError;

/// An inference request that has been read and checked.
pub(crate) struct Request {
    pub id: Option<String>,
    /// The tensors, in the model's order.
    pub inputs: Vec<Tensor>,
    pub outputs: Vec<RequestedOutput>,
    /// Triton's parameter, in microseconds from the request's arrival.
    pub timeout: Option<u64>,
}

/// An output that a request asks for.
#[derive(Clone, Copy)]
pub(crate) struct RequestedOutput {
    /// Its index among the model's outputs.
    pub position: usize,
    pub is_binary: bool,
    /// If not zero, the reply has this many top classes along the last axis instead of the tensor.
    pub classes: usize,
}

/// The memory that a request has claimed for its inputs while they are being read.
pub(crate) struct InputMemory {
    admission: Admission,
    loaded: Arc<LoadedModel>,
    /// The most that the request can need. `None` until [`Self::reserve`] is called.
    max: Option<usize>,
    claimed: usize,
    used: usize,
    /// A zeroed buffer from an earlier request, which saves an allocation if its size is right.
    spare: Vec<u64>,
}

/// The most elements that an input can have.
pub(crate) fn element_limit(model: &Model, port: &Port) -> usize {
    let len = |dim: &Dim| match dim {
        Dim::Fixed(len) => *len,
        Dim::Named(name) => model.bounds.get(name).copied().unwrap_or(usize::MAX),
    };
    port.shape.iter().map(len).fold(1, usize::saturating_mul)
}

/// The most bytes that the model's inputs can take, with `more` extra bytes for each element.
pub(crate) fn max_bytes(model: &Model, more: usize) -> usize {
    let bytes = |port| element_limit(model, port).saturating_mul(port.dtype.size() + more);
    model.inputs.iter().map(bytes).fold(0, usize::saturating_add)
}

/// Returns the outputs that a request has `named`, or all of the model's if it has named none.
pub(crate) fn requested_outputs(
    model: &Model,
    named: Vec<RequestedOutput>,
    is_binary: bool,
) -> Result<Vec<RequestedOutput>, Refusal> {
    if named.len() > 2 * model.outputs.len() {
        return Err(Refusal::invalid(format!(
            "the model has only {} outputs",
            model.outputs.len()
        )));
    }
    let all = (0..model.outputs.len()).map(|position| RequestedOutput {
        position,
        is_binary,
        classes: 0,
    });
    Ok(if named.is_empty() { all.collect() } else { named })
}

impl InputMemory {
    pub fn new(admission: Admission, loaded: Arc<LoadedModel>) -> Self {
        Self { admission, loaded, max: None, claimed: 0, used: 0, spare: Vec::new() }
    }

    /// Waits for memory for a request that needs from `min` to `max` bytes. Only the first call
    /// claims any. A request gets just over half of the budget at most, until it has shown that it
    /// needs more.
    pub async fn reserve(&mut self, [min, max]: [usize; 2]) -> Result<(), Refusal> {
        let budget = self.admission.budget();
        if min > budget.0 {
            return Err(over_budget(budget));
        }
        if self.max.is_none() {
            self.max = Some(max);
            self.claim(max.min(budget.0 / 2 + 1).max(min)).await?;
            let spare = self.admission.ticket.take_spare();
            self.spare = if 8 * spare.len() <= self.claimed { spare } else { Vec::new() };
        }
        Ok(())
    }

    /// Counts `bytes` more of inputs, and claims more memory if they need it.
    pub async fn charge(&mut self, bytes: usize) -> Result<(), Refusal> {
        let (max, budget) = (self.max.unwrap_or(0), self.admission.budget());
        self.used = self.used.saturating_add(bytes);
        if self.used > max {
            return Err(Refusal::invalid("the request has more data than the model's inputs take"));
        }
        if (self.claimed + 1..=budget.0).contains(&self.used) {
            self.claim(max.min(self.used + budget.0 / 16)).await?;
        }
        if self.used > self.claimed { Err(over_budget(budget)) } else { Ok(()) }
    }

    /// See [`Admission::reserve_non_tensor`].
    pub fn reserve_non_tensor(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.admission.reserve_non_tensor(bytes)
    }

    /// A zeroed buffer for `bytes` that have already been charged.
    pub fn words(&mut self, bytes: usize) -> Vec<u64> {
        let (spare, len) = (std::mem::take(&mut self.spare), bytes.div_ceil(8));
        Some(spare).filter(|spare| spare.len() == len).unwrap_or_else(|| vec![0; len])
    }

    /// Queues the request and waits for its outputs.
    pub async fn run(
        self,
        request: Request,
        tracker: &mut RequestTracker,
    ) -> Result<Reply, Refusal> {
        let Self { admission, loaded, spare, .. } = self;
        drop(spare);
        let (Request { id, inputs, outputs, timeout }, (ticket, mut buffers)) =
            (request, admission.body_finished());
        tracker.set_timeout(timeout);
        let mut receipt = tracker.receipt(&loaded, &mut buffers).await?;
        if let Some(receipt) = &mut receipt {
            for (port, input) in loaded.model.description().inputs.iter().zip(&inputs) {
                let digest = receipt.digest(&port.name, input.view()).await;
                receipt.claims.inputs.push(digest);
            }
        }
        let outcome = tracker.before_deadline(ticket.run(loaded.model.clone(), inputs)).await?;
        loaded.note_outcome(outcome.as_ref().err());
        Reply::new(loaded, (id, outputs, receipt), (outcome?, buffers), tracker).await
    }

    async fn claim(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.claimed = self.admission.ticket.claim(&self.loaded.model, Bytes(bytes)).await?.0;
        Ok(())
    }
}

fn over_budget(budget: Bytes) -> Refusal {
    RunError::from(Error::InputsOverBudget(budget)).into()
}
