//! Activations, broadcast arithmetic, softmax and casts.

use cloister_graph::{Binary, Op, Unary, ValueId, broadcast_strides, strides};
use cloister_kernels::{Activation, Arithmetic, Image, LANES, Layout, Softmax, Walk};

use super::layouts::image;
use super::{Lowered, Lowering, held};
use crate::step::{SlotId, Task};

fn activation(function: Unary) -> Option<Activation> {
    Some(match function {
        Unary::Clamp { min, max } => Activation::Clamp { min, max },
        Unary::LeakyRelu { alpha } => Activation::LeakyRelu { slope: alpha },
        Unary::HardSigmoid { alpha, beta } => {
            Activation::HardSigmoid { slope: alpha, offset: beta }
        }
        Unary::HardSwish => Activation::HardSwish,
        Unary::Sigmoid => Activation::Sigmoid,
        Unary::Silu => Activation::Silu,
        Unary::Tanh => Activation::Tanh,
        Unary::Sqrt => Activation::Sqrt,
        _ => return None,
    })
}

/// The kernel's arithmetic if the output starts as the first operand, and if as the second.
fn arithmetic(function: Binary) -> Option<[Arithmetic; 2]> {
    Some(match function {
        Binary::Add => [Arithmetic::Add; 2],
        Binary::Mul => [Arithmetic::Multiply; 2],
        Binary::Sub => [Arithmetic::Subtract, Arithmetic::SubtractFrom],
        Binary::Div => [Arithmetic::Divide, Arithmetic::DivideInto],
        _ => return None,
    })
}

/// Strides of a blocked image along batch, block, pixel and lane, zero where it broadcasts.
fn blocked_strides(image: Image) -> [isize; 4] {
    broadcast_strides(&[image.batch, image.blocks(), image.plane(), LANES], 4)[..4]
        .try_into()
        .expect("four axes")
}

impl Lowering<'_> {
    /// Takes the activation that is the only use of `last` into the step of `head`.
    pub(super) fn fuse_activation(&mut self, last: ValueId, head: ValueId) -> Activation {
        let fused = self.sole_user(last).and_then(|(user, _)| match self.graph[user].op() {
            Some(&Op::Unary(function)) => Some((user, activation(function)?)),
            _ => None,
        });
        let Some((user, activation)) = fused else { return Activation::Identity };
        self.roots[user.0] = head;
        activation
    }

    pub(super) fn activate(&mut self, id: ValueId, function: Unary) -> Lowered<bool> {
        let Some(activation) = activation(function) else { return Ok(false) };
        let (x, image, len) = self.any_layout(self.graph[id].operands()[0]);
        let slot = self.step(Task::Activate { activation, len }, vec![Some(x)], len * 4);
        self.set(id, slot, image);
        Ok(true)
    }

    pub(super) fn combine(&mut self, id: ValueId, function: Binary) -> Lowered<bool> {
        let (operands, shape) = (self.graph[id].operands(), &self.graph[id].shape);
        // The output starts as a full-size operand: of two, the later, which is likelier to die.
        let full = (0..2).filter(|&side| self.graph[operands[side]].len() == self.graph[id].len());
        let side = full.max_by_key(|&side| operands[side]);
        let (Some(side), Some(arithmetic)) = (side, arithmetic(function)) else { return Ok(false) };
        let (main, other) = (operands[side], operands[1 - side]);

        let (reads, walk, image) = match self.combine_blocked(id, main, other)? {
            Some((reads, walk, image)) => (reads, walk, Some(image)),
            None => {
                let spread = broadcast_strides(&self.graph[other].shape, shape.len());
                let walk = Walk::new(shape, (0, &spread), (0, &strides(shape)));
                ([self.plain(main), self.plain(other)], walk, None)
            }
        };
        let len = image.map_or(self.graph[id].len(), |image| image.len(Layout::Blocked));
        let function = (arithmetic[side], self.fuse_activation(id, id));
        let task = Task::Combine { walk: Box::new(walk), function, len };
        let slot = self.step(task, reads.map(Some).to_vec(), len * 4);
        self.set(id, slot, image);
        Ok(true)
    }

    /// Stays in blocks if `main` is in them, and `other` has all of its pixels or just one.
    fn combine_blocked(
        &mut self,
        id: ValueId,
        main: ValueId,
        other: ValueId,
    ) -> Lowered<Option<([SlotId; 2], Walk, Image)>> {
        let (shape, own) = (&self.graph[id].shape, &self.graph[other].shape);
        let aligned = [&vec![1; shape.len() - own.len()][..], own].concat();
        let (Some(whole), Some(part)) = (image(shape), image(&aligned)) else { return Ok(None) };
        if !self.is_blocked_as(main, whole) || ![1, whole.pixels()].contains(&part.pixels()) {
            return Ok(None);
        }
        let (other, spread) = if part.channels == whole.channels {
            (self.blocked(other, part)?, blocked_strides(part))
        } else {
            let spread = broadcast_strides(&[part.batch, 1, part.pixels(), 1], 4);
            (self.plain(other), [spread[0], 0, spread[2], 0])
        };
        let steps = [whole.batch, whole.blocks(), whole.pixels(), LANES];
        let walk = Walk::new(&steps, (0, &spread), (0, &blocked_strides(whole)));
        Ok(Some(([self.blocked(main, whole)?, other], walk, whole)))
    }

    pub(super) fn softmax(&mut self, id: ValueId, logarithm: bool) -> bool {
        let value = &self.graph[id];
        let softmax = Softmax { extent: value.shape[1], inner: value.shape[2], logarithm };
        let reads = vec![Some(self.plain(value.operands()[0]))];
        let slot = self.step(Task::Softmax { softmax, len: value.len() }, reads, value.len() * 4);
        self.set_plain(id, slot);
        true
    }

    /// A cast to a 16-bit float rounds to it, though the result is held wider.
    pub(super) fn cast(&mut self, id: ValueId) -> bool {
        let (x, dtype, len) =
            (self.graph[id].operands()[0], self.graph[id].dtype, self.graph[id].len());
        let slot = self.plain(x);
        let slot = self.converted(slot, len, held(self.graph[x].dtype), dtype);
        let slot = self.converted(slot, len, dtype, held(dtype));
        self.set_plain(id, slot);
        true
    }
}
