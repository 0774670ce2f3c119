//! Copies, and the primitives that work on each example in row-major order. What has no kernel here
//! runs on the graph's reference implementation.

use std::sync::atomic::{AtomicBool, Ordering};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use cloister_graph::{Binary, DType, Op, Reduce, Source, Unary, View, broadcast_strides, strides};
use cloister_kernels::training::{RangeCopy, softmax, sum};
use cloister_kernels::{BinaryOp, ImageLayout, ImageShape, Isa, StridedLoop, to_blocked, to_plain};

use super::Pass;
use crate::program::{Action, Movement};

impl Pass<'_> {
    pub(super) fn relayout(&mut self, [from, to]: [ImageShape; 2], out: &mut [f32], x: &[f32]) {
        let [stride, len] = [from, to].map(|image| image.len(ImageLayout::Blocked));
        let copy = RangeCopy { from: (from, 0), to: (to, 0), len: to.len(ImageLayout::Plain) };
        self.in_parts(out, (len, len), |example, out| {
            match (&x[example * stride..], from.pixels(), to.pixels()) {
                (x, 1, _) => to_blocked(to, x, out),
                (x, _, 1) => to_plain(from, x, out),
                (x, ..) => copy.run(x, out),
            }
        });
    }

    pub(super) fn movement(
        &mut self,
        action: &Action,
        movement: &Movement,
        out: &mut [f32],
        x: &[f32],
    ) {
        fn copy<T: Pod>(strided: StridedLoop, from: &[f32], to: &mut [f32]) {
            strided.copy::<T>(cast_slice(from), cast_slice_mut(to));
        }
        let Movement { strided, source_stride, clears } = *movement;
        let size = self.network.graph[action.value].dtype.size();
        self.each_example(action, out, |example, out| {
            if clears {
                out.fill(0.0);
            }
            match (size, &x[example * source_stride..]) {
                (1, x) => copy::<u8>(strided, x, out),
                (2, x) => copy::<u16>(strided, x, out),
                (4, x) => copy::<f32>(strided, x, out),
                (_, x) => copy::<u64>(strided, x, out),
            }
        });
    }

    pub(super) fn compute(&mut self, action: &Action, out: &mut [f32], tiles: [&[f32]; 3]) {
        let (network, isa, is_faulty) = (self.network, self.isa, AtomicBool::new(false));
        let value = &network.graph[action.value];
        let bytes = value.len() * value.dtype.size();
        let (op, operands) = match &value.source {
            Source::Computed { op, operands, .. } => (op, operands),
            Source::Literal(tensor) => {
                return cast_slice_mut(out)[..bytes].copy_from_slice(tensor.bytes());
            }
            _ => unreachable!("it has its own task"),
        };
        self.each_example(action, out, |example, out| {
            let operand =
                |at: usize| Some(Self::view(network, *operands.get(at)?, tiles[at], example));
            let (result, out) =
                ((value.dtype, &value.shape[..]), &mut cast_slice_mut(out)[..bytes]);
            if run_kernel(isa, op, &operand, result, out).is_none()
                && op.evaluate(&operand, result, out).is_err()
            {
                is_faulty.store(true, Ordering::Relaxed);
            }
        });
        self.totals.is_faulty |= is_faulty.into_inner();
    }
}

/// Like [`Op::evaluate`], if there is a kernel for these operands.
fn run_kernel<'a>(
    isa: Isa,
    op: &Op,
    operand: &dyn Fn(usize) -> Option<View<'a>>,
    (dtype, shape): (DType, &[usize]),
    out: &mut [u8],
) -> Option<()> {
    let floats = |at: usize| {
        let view = operand(at).filter(|view| view.dtype == DType::Float32 && !view.is_empty())?;
        Some((cast_slice::<u8, f32>(view.bytes), view.shape))
    };
    let spread = |own: &[usize]| {
        StridedLoop::new(shape, (0, &broadcast_strides(own, shape.len())), (0, &strides(shape)))
    };
    if let (Op::Unary(Unary::IsNan), Some((x, _))) = (op, floats(0)) {
        out.iter_mut().zip(x).for_each(|(to, x)| *to = x.is_nan().into());
        return Some(());
    }
    let out: &mut [f32] = (dtype == DType::Float32).then(|| cast_slice_mut(out))?;
    match *op {
        Op::Binary(function) => {
            let function = match function {
                Binary::Add => BinaryOp::Add,
                Binary::Sub => BinaryOp::Subtract,
                Binary::Mul => BinaryOp::Multiply,
                Binary::Div => BinaryOp::Divide,
                _ => return None,
            };
            let (a, b) = (floats(0)?, floats(1)?);
            spread(a.1).copy(a.0, out);
            spread(b.1).combine(isa, function, b.0, (0, out));
        }
        Op::Select => {
            let (mask, when) = (operand(0)?, floats(1)?.0.len() == 1);
            let (&[number], (kept, own)) =
                (floats(2 - usize::from(when))?.0, floats(1 + usize::from(when))?)
            else {
                return None;
            };
            spread(own).copy(kept, out);
            spread(mask.shape).masked_fill(isa, (mask.bytes, when), number, out);
        }
        Op::Reduce(reduce @ (Reduce::Sum | Reduce::Mean)) => {
            let (x, &[_, extent, inner]) = floats(0)? else { return None };
            for (totals, lines) in out.chunks_mut(inner).zip(x.chunks(extent * inner)) {
                if inner == 1 {
                    totals[0] = sum(isa, lines);
                } else {
                    totals.fill(0.0);
                    add_rows(totals, lines);
                }
            }
            if reduce == Reduce::Mean {
                out.iter_mut().for_each(|total| *total /= extent as f32);
            }
        }
        Op::Softmax { logarithm: false } => {
            let (x, &[_, extent, 1]) = floats(0)? else { return None };
            for (line, x) in out.chunks_mut(extent).zip(x.chunks(extent)) {
                line.copy_from_slice(x);
                softmax(isa, line);
            }
        }
        _ => return None,
    }
    Some(())
}

/// Adds each of `rows` to `totals`, in order.
pub(super) fn add_rows(totals: &mut [f32], rows: &[f32]) {
    for row in rows.chunks(totals.len()) {
        totals.iter_mut().zip(row).for_each(|(total, term)| *total += term);
    }
}
