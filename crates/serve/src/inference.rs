//! What REST and gRPC share of an inference: its place, its memory, its deadline and its outputs.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use cloister_engine::{Answer, Bytes, Error, Failure, Ticket};
use cloister_graph::{Dim, Model, Port, Scalar, Tensor, View};

use crate::Shared;
use crate::catalog::Served;
use crate::monitoring::Visit;
use crate::protocol::Datatype;
use crate::refusal::Refusal;

/// The most of a request that may pass without an element of a tensor.
pub(crate) const MAX_PLAIN_BYTES: usize = 64 << 10;
/// In one output.
const MAX_CLASSES: usize = 4096;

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

/// The memory that a request has claimed.
pub(crate) struct Account {
    pub budget: Bytes,
    left: usize,
    /// Whether the claim is all that there is.
    is_capped: bool,
    spare: Vec<u64>,
}

pub(crate) struct Reply {
    pub served: Arc<Served>,
    pub id: Option<String>,
    outputs: Vec<(Wanted, Option<Classes>)>,
    pub answer: Answer,
}

pub(crate) struct Output<'a> {
    pub name: &'a str,
    pub datatype: &'static str,
    pub shape: &'a [usize],
    pub is_binary: bool,
    /// As the binary forms carry it.
    pub bytes: &'a [u8],
    pub content: Content<'a>,
}

pub(crate) enum Content<'a> {
    Numbers(View<'a>),
    Texts(&'a [String]),
}

/// Triton's classification extension: each is `score:index`, and `:label` if there is one.
struct Classes {
    shape: Vec<usize>,
    texts: Vec<String>,
    bytes: Vec<u8>,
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
    pub fn of(budget: Bytes) -> Self {
        Self { budget, left: budget.0, is_capped: true, spare: Vec::new() }
    }

    /// Waits for `most` bytes. The request is known to need `least`.
    pub async fn open(
        shared: &Shared,
        ticket: &mut Ticket,
        [least, most]: [usize; 2],
    ) -> Result<Self, Refusal> {
        let budget = shared.scheduler.limits().budget;
        Self::of(budget).charge(least)?;
        let left = ticket.claim(Bytes(most)).await.0;
        let spare = Some(ticket.take_spare()).filter(|spare| 8 * spare.len() <= left);
        Ok(Self { budget, left, is_capped: left < most, spare: spare.unwrap_or_default() })
    }

    /// Zeros for `bytes` that have been charged.
    pub fn words(&mut self, bytes: usize) -> Vec<u64> {
        let (spare, len) = (std::mem::take(&mut self.spare), bytes.div_ceil(8));
        Some(spare).filter(|spare| spare.len() == len).unwrap_or_else(|| vec![0; len])
    }

    pub fn charge(&mut self, bytes: usize) -> Result<(), Refusal> {
        self.left = self.left.checked_sub(bytes).ok_or_else(|| match self.is_capped {
            true => Failure::from(Error::InputsOverBudget(self.budget)).into(),
            false => Refusal::invalid("the request has more data than the model's inputs take"),
        })?;
        Ok(())
    }
}

pub(crate) async fn run(
    ticket: Ticket,
    served: Arc<Served>,
    request: Request,
    visit: &mut Visit,
) -> Result<Reply, Refusal> {
    let Request { id, inputs, outputs, timeout } = request;
    visit.limit(timeout);
    let outcome = visit.in_time(ticket.run(served.model.clone(), inputs)).await?;
    match &outcome {
        Ok(_) => served.ready.store(true, Ordering::Relaxed),
        Err(Failure::Refused(error)) if matches!(**error, Error::Vault(_)) => {
            served.ready.store(false, Ordering::Relaxed)
        }
        Err(_) => {}
    }
    let (answer, model) = (outcome?, served.model.description());
    let classify = |wanted: Wanted| {
        let classes = (wanted.classes > 0)
            .then(|| Classes::of(answer.output(wanted.position), wanted.classes, model));
        Ok((wanted, classes.transpose()?))
    };
    let outputs = outputs.into_iter().map(classify).collect::<Result<_, Refusal>>()?;
    Ok(Reply { served, id, outputs, answer })
}

impl Reply {
    pub fn outputs(&self) -> Vec<Output<'_>> {
        let ports = &self.served.model.description().outputs;
        let outputs = self.outputs.iter().map(|(Wanted { position, is_binary, .. }, classes)| {
            let (name, is_binary, view) =
                (&ports[*position].name[..], *is_binary, self.answer.output(*position));
            match classes {
                Some(Classes { shape, texts, bytes }) => Output {
                    name,
                    datatype: "BYTES",
                    shape,
                    is_binary,
                    bytes,
                    content: Content::Texts(texts),
                },
                None => {
                    let View { dtype, shape, bytes } = view;
                    Output {
                        name,
                        datatype: Datatype(dtype).into(),
                        shape,
                        is_binary,
                        bytes,
                        content: Content::Numbers(view),
                    }
                }
            }
        });
        outputs.collect()
    }
}

impl Classes {
    fn of(scores: View, count: usize, model: &Model) -> Result<Self, Refusal> {
        let labels = &model.labels;
        let (&len, outer) = scores.shape.split_last().unwrap_or((&1, &[]));
        let (rows, count) = (outer.iter().product::<usize>(), count.min(len));
        if rows.saturating_mul(count) > MAX_CLASSES {
            return Err(Refusal::invalid(format!(
                "that is over {MAX_CLASSES} classes; ask for the tensor"
            )));
        }
        let mut texts = Vec::new();
        for row in 0..rows * count.min(1) {
            let (mut best, score) = (Vec::<usize>::new(), |class| scores.get(row * len + class));
            for class in 0..len {
                best.insert(
                    best.partition_point(|&other| score(other).real() >= score(class).real()),
                    class,
                );
                best.truncate(count);
            }
            texts.extend(best.into_iter().map(|class| {
                let label = labels
                    .get(class)
                    .filter(|_| labels.len() == len)
                    .map_or(String::new(), |label| format!(":{label}"));
                match score(class) {
                    Scalar::Real(score) => format!("{score:.6}:{class}{label}"),
                    Scalar::Whole(score) => format!("{score}:{class}{label}"),
                }
            }));
        }
        let bytes = texts
            .iter()
            .flat_map(|text| (text.len() as u32).to_le_bytes().into_iter().chain(text.bytes()))
            .collect();
        Ok(Self { shape: [outer, &[count]].concat(), texts, bytes })
    }
}
