//! The plan for generation: one pass over the weights, for any tokens of any conversations.
//!
//! The graph is resolved for a single token. Each tensor that depends on the token then gets a *row*
//! for every token of a pass. Products and attention take all rows at once, and any other step runs
//! on each row in turn. So whatever the graph is, no row can see another conversation's, and one
//! plan serves every number of rows and every position.

use cloister_kernels::CachedAttention;

use super::allocation::Allocation;
use super::costs::CostModel;
use super::lifetimes::Lifetimes;
use super::{Plan, Planner, bookkeeping, order};
use crate::lower::Fusion;
use crate::step::{Program, Slot, SlotId, Step, Task};
use crate::{ALIGN, Bytes, Error};

/// Activations may take this part of a budget. The rest is worth more as cache or resident weights.
const BUDGET_DIVISOR: usize = 12;

/// How to run passes of a language model. It is made once, and never depends on a request.
pub struct TokenPlan {
    /// The steps and their memory. Its one output is the logits.
    pub plan: Plan,
    /// For each step, the distances between the rows of its operands.
    pub(crate) strides: Vec<RowStrides>,
    /// The most tokens in a pass.
    pub rows: usize,
    /// The most sequences in a pass, and the most tokens whose logits it gives.
    pub sequences: usize,
    /// The memory of [`Self::PAGE_TOKENS`] tokens in a [`KvCache`](crate::KvCache).
    pub page: Bytes,
}

/// In bytes. A constant has no rows, and its stride is zero.
pub(crate) struct RowStrides {
    pub reads: Vec<usize>,
    pub write: usize,
}

impl TokenPlan {
    /// The limit of [`Self::rows`]. A longer pass would keep other conversations waiting.
    pub const MAX_ROWS: usize = 128;
    /// The limit of [`Self::sequences`].
    pub const MAX_SEQUENCES: usize = 16;
    /// A cache grows by this many tokens at a time.
    pub const PAGE_TOKENS: usize = CachedAttention::PAGE_TOKENS;
}

impl Planner {
    /// Plans a language model's passes, with as many rows as suit `budget`. The caller checks that
    /// the plan fits. Neither `budget` nor `threads` changes a bit of any result.
    pub fn plan_tokens(&self, budget: Bytes, threads: usize) -> Result<TokenPlan, Error> {
        let graph = self.description.resolve_for_token()?;
        let mut single = with_inputs_in_pool(self.lower_graph(&graph, Fusion::All)?);
        let bookkeeping = bookkeeping::charge(&self.description, graph, &single);
        let page = place_caches(&mut single);
        let single = order::lower_peak(single);
        let strides = self.row_strides(&single)?;

        let (share, logits) = (budget.0 / BUDGET_DIVISOR, single.outputs[0].0);
        let sequences = (share / 2 / strides[logits.0]).clamp(1, TokenPlan::MAX_SEQUENCES);
        let widen = |rows: usize| widened(&single, &strides, [rows, sequences.min(rows)]);
        let halves = (0..=TokenPlan::MAX_ROWS.ilog2()).map(|times| TokenPlan::MAX_ROWS >> times);
        let fits = |&rows: &usize| Lifetimes::new(&widen(rows)).peak() <= share;
        let rows = halves.take_while(|&rows| rows > 4).find(fits).unwrap_or(4);

        let allocation = Allocation::new(widen(rows), &self.residency, usize::MAX);
        let allocation = allocation.expect("there is no limit");
        let choice =
            allocation.choose(&self.residency, usize::MAX / 2, (CostModel::NEUTRAL, threads), None);
        let of_step = |step: &Step| RowStrides {
            reads: step.reads.iter().map(|read| read.map_or(0, |slot| strides[slot.0])).collect(),
            write: strides[step.write.0],
        };
        Ok(TokenPlan {
            strides: single.steps.iter().map(of_step).collect(),
            plan: self.finish(allocation, &choice, 0, [0, bookkeeping]),
            rows,
            sequences: sequences.min(rows),
            page: Bytes(page.max(1).next_multiple_of(rustix::param::page_size())),
        })
    }

    /// The stride of each slot. Fails if a step cannot run row by row, or if the logits do not come
    /// straight from a product, which alone can leave out the rows whose logits nobody wants.
    fn row_strides(&self, program: &Program) -> Result<Vec<usize>, Error> {
        let mut strides = vec![0; program.slots.len()];
        for (index, step) in program.steps.iter().enumerate() {
            let has_rows = |read: &Option<SlotId>| read.is_some_and(|slot| strides[slot.0] > 0);
            let (varies, is_last) =
                (step.reads.iter().any(has_rows), index + 1 == program.steps.len());
            let is_supported = match &step.task {
                Task::Linear { rows: 1, .. } => {
                    varies && is_last == (step.write == program.outputs[0].0)
                }
                _ if is_last => false,
                Task::Embedding { rows: 1, .. } => varies,
                Task::SelfAttention(attention) => varies && attention.batch * attention.len == 1,
                Task::Elementwise(_) | Task::LayerNorm { .. } => true,
                Task::Copy { .. } | Task::Evaluate(_) | Task::TokenInput(_) => true,
                _ => !varies,
            };
            if !is_supported {
                let (node, operator) = self.names(step.node);
                let problem = "it cannot run token by token".into();
                return Err(cloister_graph::Error::Node { node, operator, problem }.into());
            }
            if varies || matches!(step.task, Task::TokenInput(_)) {
                strides[step.write.0] = program.len(step.write).next_multiple_of(ALIGN);
            }
        }
        Ok(strides)
    }
}

/// Gives the token and its position slots in the pool, so that they have rows as other tensors do.
fn with_inputs_in_pool(mut program: Program) -> Program {
    for (write, slot) in program.slots.iter_mut().enumerate() {
        if let Slot::Input(index) = *slot {
            *slot = Slot::Pool(size_of::<i64>());
            let (task, write) = (Task::TokenInput(index), SlotId(write));
            program.steps.insert(0, Step { task, node: None, bands: 1, reads: Vec::new(), write });
        }
    }
    program
}

/// Gives each attention its part of a page, and returns the bytes of all.
fn place_caches(program: &mut Program) -> usize {
    let mut bytes = 0;
    for step in &mut program.steps {
        if let Task::SelfAttention(attention) = &mut step.task {
            attention.page_offset = Some(bytes);
            bytes += attention.kernel.page_bytes();
        }
    }
    bytes
}

/// `single` with room for `rows` tokens, and for the logits of `sequences` of them.
fn widened(single: &Program, strides: &[usize], [rows, sequences]: [usize; 2]) -> Program {
    let mut program = single.clone();
    for step in program.steps.iter_mut().filter(|step| strides[step.write.0] > 0) {
        let count = if step.write == single.outputs[0].0 { sequences } else { rows };
        program.slots[step.write.0] = Slot::Pool(count * strides[step.write.0]);
        if let Task::Linear { rows, .. } | Task::Embedding { rows, .. } = &mut step.task {
            *rows = count;
        }
    }
    program
}
