//! Activations, broadcast arithmetic and casts.

use std::sync::Arc;

use cloister_graph::{Binary, DType, Op, Unary, ValueId, broadcast_strides, strides};
use cloister_kernels::{
    Activation, Affine, BinaryOp, ImageLayout, ImageShape, LANES, Rescale, StridedLoop,
};

use super::layouts::{image, rows};
use super::{Lowered, Lowering, storage_type};
use crate::elementwise::{Elementwise, Stage};
use crate::step::{SlotId, Task};

pub(super) fn activation(function: Unary) -> Option<Activation> {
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
        Unary::Abs => Activation::Abs,
        Unary::Erf => Activation::Erf,
        Unary::Exp => Activation::Exp,
        Unary::Floor => Activation::Floor,
        Unary::Gelu { approximate: false } => Activation::Gelu,
        Unary::Gelu { approximate: true } => Activation::GeluTanh,
        Unary::Mish => Activation::Mish,
        Unary::Neg => Activation::Neg,
        Unary::Reciprocal => Activation::Reciprocal,
        Unary::Round => Activation::Round,
        Unary::Sign => Activation::Sign,
        Unary::Quantize { zero, min, max } => Activation::Quantize { zero, min, max },
        _ => return None,
    })
}

/// The kernel's operation for `function`, if the output starts as a copy of operand `side`.
fn arithmetic(function: Binary, dtype: DType, side: usize) -> Option<BinaryOp> {
    Some(match function {
        Binary::Add if dtype == DType::Int32 => BinaryOp::AddI32,
        _ if dtype != DType::Float32 => return None,
        Binary::Add => BinaryOp::Add,
        Binary::Mul => BinaryOp::Multiply,
        Binary::Sub => [BinaryOp::Subtract, BinaryOp::SubtractFrom][side],
        Binary::Div => [BinaryOp::Divide, BinaryOp::DivideInto][side],
        Binary::Max => BinaryOp::Max,
        Binary::Min => BinaryOp::Min,
        Binary::Prelu if side == 0 => BinaryOp::Prelu,
        _ => return None,
    })
}

impl Lowering<'_> {
    /// The activation that computes `id` from its operand, if there is a kernel for it.
    fn activation(&self, id: ValueId) -> Option<Activation> {
        let value = &self.graph[id];
        match (value.op()?, storage_type(self.graph[*value.operands().first()?].dtype), value.dtype)
        {
            (&Op::Unary(function), DType::Float32, _) => activation(function),
            (Op::Cast, DType::Int32, DType::Float32) => Some(Activation::I32ToF32),
            (Op::Cast, DType::Float32, DType::Int32) => Some(Activation::F32ToI32),
            _ => None,
        }
    }

    /// If the only use of `last` is an activation, fuses it into the step of `head` and advances
    /// `last` to it.
    pub(super) fn fuse_activation(&mut self, last: &mut ValueId, head: ValueId) -> Activation {
        let fused =
            self.sole_user(*last).and_then(|(user, _)| Some((user, self.activation(user)?)));
        let Some((user, activation)) = fused else { return Activation::Identity };
        (self.roots[user.0], *last) = (head, user);
        activation
    }

    pub(super) fn activate(&mut self, id: ValueId) -> bool {
        let Some(activation) = self.activation(id) else { return false };
        let (x, image, len) = self.any_layout(self.graph[id].operands()[0]);
        self.elementwise(id, Stage::Activate(activation), &[x], (len, image));
        true
    }

    /// Adds a step of one stage. Such steps are fused once all are known.
    fn elementwise(
        &mut self,
        id: ValueId,
        stage: Stage,
        reads: &[SlotId],
        (len, image): (usize, Option<ImageShape>),
    ) {
        let task = Task::Elementwise(Arc::new(Elementwise { len, image, stages: vec![stage] }));
        let slot = self.step(task, reads.iter().copied().map(Some).collect(), len * 4);
        self.set(id, slot, image);
    }

    /// Matches `x * scale + shift`, with a blocked `x` and a scale and a shift for each channel.
    pub(super) fn affine(&mut self, id: ValueId) -> Lowered<bool> {
        let value = &self.graph[id];
        let (Some(Op::Binary(Binary::Mul)), &[x, scale]) = (value.op(), value.operands()) else {
            return Ok(false);
        };
        let found = self.blocked_as(x).zip(self.sole_addition(id, id));
        let Some((image, (sum, shift))) = found.filter(|&(image, (sum, shift))| {
            self.is_float(id)
                && self.graph[x].len() == value.len()
                && self.is_per_channel(scale, id, image)
                && self.is_per_channel(shift, sum, image)
        }) else {
            return Ok(false);
        };
        self.roots[sum.0] = id;
        let (activation, per_channel) =
            (self.fuse_activation(&mut { sum }, id), rows(1, image.channels));
        let reads = [
            self.blocked(x, image)?,
            self.blocked(scale, per_channel)?,
            self.blocked(shift, per_channel)?,
        ];
        let task = Task::Affine(Affine { image, activation });
        let slot = self.step(task, reads.map(Some).to_vec(), image.len(ImageLayout::Blocked) * 4);
        self.set_blocked(id, slot, image);
        Ok(true)
    }

    pub(super) fn combine(&mut self, id: ValueId, function: Binary) -> Lowered<bool> {
        let (operands, shape) = (self.graph[id].operands(), &self.graph[id].shape);
        // The output starts as an operand of full size. Of two, take the later: it is less likely
        // to be needed again, and can then be overwritten.
        let full = (0..2).filter(|&side| self.graph[operands[side]].len() == self.graph[id].len());
        let side = full.max_by_key(|&side| operands[side]);
        let found =
            side.and_then(|side| arithmetic(function, storage_type(self.graph[id].dtype), side));
        let (Some(side), Some(op)) = (side, found) else { return Ok(false) };
        let (main, other) = (operands[side], operands[1 - side]);

        let (reads, stage, image) = match self.blocked_operands(id, main, other) {
            Some((whole, part)) => {
                let (other, layout) = match part.channels == whole.channels {
                    true => (self.blocked(other, part)?, ImageLayout::Blocked),
                    false => (self.plain(other), ImageLayout::Plain),
                };
                let stage = Stage::blocked(op, whole, (part, layout));
                ([self.blocked(main, whole)?, other], stage, Some(whole))
            }
            None => {
                let broadcast = broadcast_strides(&self.graph[other].shape, shape.len());
                let strided = StridedLoop::new(shape, (0, &broadcast), (0, &strides(shape)));
                let stage = Stage::Combine { op, strided: Arc::new(strided), other: None };
                ([self.plain(main), self.plain(other)], stage, None)
            }
        };
        let len = image.map_or(self.graph[id].len(), |image| image.len(ImageLayout::Blocked));
        self.elementwise(id, stage, &reads, (len, image));
        Ok(true)
    }

    /// The shapes of both operands, if the blocked layout can be kept: `main` has it, and `other`
    /// has either all pixels or just one.
    fn blocked_operands(
        &self,
        id: ValueId,
        main: ValueId,
        other: ValueId,
    ) -> Option<(ImageShape, ImageShape)> {
        let (shape, own) = (&self.graph[id].shape, &self.graph[other].shape);
        let aligned = [&vec![1; shape.len() - own.len()][..], own].concat();
        let (whole, part) = (image(shape)?, image(&aligned)?);
        (self.is_blocked_as(main, whole) && [1, whole.pixels()].contains(&part.pixels()))
            .then_some((whole, part))
    }

    /// A `Select` between a tensor and a single value is a masked fill.
    pub(super) fn select(&mut self, id: ValueId) -> bool {
        let (graph, shape) = (self.graph, &self.graph[id].shape);
        let &[mask, a, b] = graph[id].operands() else {
            unreachable!("a select has three operands")
        };
        let (when, len) = (graph[a].len() == 1, graph[id].len());
        let (single, main) = if when { (a, b) } else { (b, a) };
        if !self.is_float(id) || graph[single].len() != 1 || graph[main].len() != len {
            return false;
        }
        let broadcast = broadcast_strides(&graph[mask].shape, shape.len());
        let strided = Arc::new(StridedLoop::new(shape, (0, &broadcast), (0, &strides(shape))));
        let reads = [main, mask, single].map(|x| Some(self.plain(x))).to_vec();
        let slot = self.step(Task::MaskedFill { strided, when, len }, reads, len * 4);
        self.set_plain(id, slot);
        true
    }

    /// Requantization, with one multiplier and shift for all channels or one for each.
    pub(super) fn rescale(&mut self, id: ValueId) -> Lowered<bool> {
        let graph = self.graph;
        let &[x, multiplier, shift] = graph[id].operands() else {
            unreachable!("a rescale has three operands")
        };
        let single = graph[multiplier].len() == 1 && graph[shift].len() == 1;
        let by_channel = image(&graph[id].shape).filter(|&image| {
            [multiplier, shift].iter().all(|&factor| self.is_per_channel(factor, id, image))
        });
        let (reads, image, plane) = match by_channel {
            _ if graph[x].len() != graph[id].len() => return Ok(false),
            _ if single => {
                let (x, image, len) = self.any_layout(x);
                ([x, self.plain(multiplier), self.plain(shift)], image, len.div_ceil(LANES))
            }
            Some(image) => {
                let per_channel = rows(1, image.channels);
                let reads = [
                    self.blocked(x, image)?,
                    self.blocked(multiplier, per_channel)?,
                    self.blocked(shift, per_channel)?,
                ];
                (reads, Some(image), image.plane_stride())
            }
            None => return Ok(false),
        };
        let mut last = id;
        let activations = [(); 2].map(|()| self.fuse_activation(&mut last, id));
        let len = image.map_or(plane * LANES, |image| image.len(ImageLayout::Blocked));
        let task = Task::Rescale(
            Rescale {
                plane_blocks: plane,
                blocks: image.filter(|_| !single).map(|image| image.blocks()),
                activations,
            },
            image,
        );
        let slot = self.step(task, reads.map(Some).to_vec(), len * 4);
        self.set(id, slot, image);
        Ok(true)
    }

    /// A cast to a 16-bit float rounds to that type, although the result is stored as `f32`.
    pub(super) fn cast(&mut self, id: ValueId) -> bool {
        let (x, dtype, len) =
            (self.graph[id].operands()[0], self.graph[id].dtype, self.graph[id].len());
        let slot = self.plain(x);
        let slot = self.converted(slot, len, storage_type(self.graph[x].dtype), dtype);
        let slot = self.converted(slot, len, dtype, storage_type(dtype));
        self.set_plain(id, slot);
        true
    }
}
