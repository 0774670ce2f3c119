//! Reverse-mode differentiation: appends the gradient of each trained weight to a graph.

use super::{extend_shared, origin, rules};
use crate::builder::Builder;
use crate::error::Problem;
use crate::{Binary, DType, Error, Graph, Op, Source, Value, ValueId};

/// What [`Graph::differentiate`] has added.
pub struct Gradients {
    /// A new input: the gradient of the loss with respect to the model's output.
    pub seed: ValueId,
    /// A section, and one term of its gradient over the batch, in the section's own layout. There is
    /// a term for each use of the weights.
    pub terms: Vec<(usize, ValueId)>,
}

impl Graph {
    /// The values between a trained section and the first output that have no gradient.
    pub fn lacking_gradients(&self, is_trained: &dyn Fn(usize) -> bool) -> Vec<ValueId> {
        let needed = self.needed_gradients(is_trained);
        let lacks = |id: &ValueId| needed[id.0] && !rules::has_rule(self, *id, &needed);
        (0..self.values.len()).map(ValueId).filter(lacks).collect()
    }

    /// Appends the backward pass from the first output, and makes each term an output too. No value
    /// may be [lacking](Self::lacking_gradients) its gradient.
    pub fn differentiate(
        &mut self,
        is_trained: &dyn Fn(usize) -> bool,
    ) -> Result<Gradients, Error> {
        let (needed, output) = (self.needed_gradients(is_trained), self.outputs[0]);
        let mut pass = Backward {
            shared: self.shared(),
            gradients: vec![None; self.values.len()],
            builder: Builder::for_training(std::mem::take(&mut self.values)),
            terms: Vec::new(),
        };
        let seed = pass.run(output, &needed);
        self.values = pass.builder.values;
        self.outputs.extend(pass.terms.iter().map(|&(_, term)| term));
        Ok(Gradients { seed: seed.map_err(Error::Malformed)?, terms: pass.terms })
    }

    /// Whether each value follows from a trained section, and leads to the first output.
    fn needed_gradients(&self, is_trained: &dyn Fn(usize) -> bool) -> Vec<bool> {
        let mut follows: Vec<bool> = Vec::new();
        for value in &self.values {
            follows.push(match &value.source {
                Source::Stored { section, .. } => is_trained(*section),
                Source::Computed { op, operands, .. } => {
                    let is_flat = matches!(op, Op::Unary(function) if function.is_step());
                    value.dtype.is_float() && !is_flat && operands.iter().any(|x| follows[x.0])
                }
                _ => false,
            });
        }
        let mut needed = vec![false; self.values.len()];
        needed[self.outputs[0].0] = follows[self.outputs[0].0];
        for (id, value) in self.values.iter().enumerate().rev() {
            for operand in value.operands() {
                needed[operand.0] |= needed[id] && follows[operand.0];
            }
        }
        needed
    }
}

struct Backward {
    builder: Builder,
    shared: Vec<bool>,
    /// The sum so far for each value of the forward pass. A reshape adds to that of its origin.
    gradients: Vec<Option<ValueId>>,
    terms: Vec<(usize, ValueId)>,
}

impl Backward {
    fn run(&mut self, output: ValueId, needed: &[bool]) -> Result<ValueId, Problem> {
        let is_input = |value: &&Value| matches!(value.source, Source::Input(_));
        let input = Source::Input(self.builder.values.iter().filter(is_input).count());
        let seed = self.builder.add(DType::Float32, self.builder.shape(output), input)?;
        if needed[output.0] {
            self.accumulate(output, seed)?;
        }
        for y in (0..needed.len()).rev().map(ValueId) {
            let (Some(dy), Source::Computed { node, operands, .. }) =
                (self.gradients[y.0], &self.builder.values[y.0].source)
            else {
                continue;
            };
            let operands = operands.clone();
            self.builder.node = *node;
            let wanted = Vec::from_iter(operands.iter().map(|x| needed[x.0]));
            let shared = Vec::from_iter(operands.iter().map(|x| self.shared[x.0]));
            let mut rule = rules::Rule { builder: &mut self.builder, y, dy, wanted, shared };
            for (position, term) in rule.apply()? {
                self.accumulate(operands[position], term)?;
            }
        }
        Ok(seed)
    }

    fn accumulate(&mut self, x: ValueId, mut term: ValueId) -> Result<(), Problem> {
        let (x, builder) = (origin(&self.builder.values, x), &mut self.builder);
        extend_shared(&builder.values, &mut self.shared);
        if self.shared[x.0] && !self.shared[term.0] {
            term = builder.training_op(Op::BatchSum, &[term])?;
        }
        if let Source::Stored { section, .. } = builder.values[x.0].source {
            self.terms.push((section, term));
            return Ok(());
        }
        let term = builder.reshape(term, &builder.shape(x))?;
        self.gradients[x.0] = Some(match self.gradients[x.0] {
            Some(earlier) => builder.binary(Binary::Add, term, earlier)?,
            None => term,
        });
        Ok(())
    }
}
