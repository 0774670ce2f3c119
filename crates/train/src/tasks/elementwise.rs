//! Functions of single elements. All but dropout run over whole tiles, padding included, and so on
//! any layout.

use cloister_graph::{Binary, Unary, splitmix64};
use cloister_kernels::training::{PiecewiseLinear, Smooth};

use super::{Pass, blocks, blocks_mut};
use crate::program::Action;

/// The floats that a thread takes at a time.
const PART_LEN: usize = 4096;

impl Pass<'_> {
    pub(super) fn map(&mut self, function: Unary, y: &mut [f32], x: &[f32]) {
        let isa = self.isa;
        self.in_parts(y, (PART_LEN, PART_LEN), |part, y| {
            let x = &x[part * PART_LEN..][..y.len()];
            match (function, piecewise_linear(function), smooth(function)) {
                (_, Some(function), _) => function.forward(isa, blocks(x), blocks_mut(y)),
                (_, _, Some(function)) => function.forward(isa, x, y),
                (Unary::Sigmoid, ..) => each(y, [x, x], |x, _| 1.0 / (1.0 + libm::expf(-x))),
                (Unary::Tanh, ..) => each(y, [x, x], |x, _| libm::tanhf(x)),
                (Unary::Neg, ..) => each(y, [x, x], |x, _| -x),
                _ => each(y, [x, x], |x, _| function.of(x.into()) as f32),
            }
        });
    }

    /// `at` has what [`Unary::slope`] takes.
    pub(super) fn map_gradient(&mut self, function: Unary, dx: &mut [f32], [dy, at]: [&[f32]; 2]) {
        let isa = self.isa;
        self.in_parts(dx, (PART_LEN, PART_LEN), |part, dx| {
            let both = [at, dy].map(|it| &it[part * PART_LEN..][..dx.len()]);
            match (function, piecewise_linear(function), smooth(function)) {
                (_, Some(function), _) => function.backward(isa, both.map(blocks), blocks_mut(dx)),
                (_, _, Some(function)) => function.backward(isa, both, dx),
                (Unary::Sigmoid, ..) => each(dx, both, |y, dy| dy * y * (1.0 - y)),
                (Unary::Tanh, ..) => each(dx, both, |y, dy| dy * (1.0 - y * y)),
                (Unary::Neg, ..) => each(dx, both, |_, dy| -dy),
                _ => each(dx, both, |at, dy| {
                    dy * function.slope(at.into()).expect("it has a rule") as f32
                }),
            }
        });
    }

    pub(super) fn zip(
        &mut self,
        function: Binary,
        is_number: [bool; 2],
        y: &mut [f32],
        [a, b]: [&[f32]; 2],
    ) {
        fn apply(
            y: &mut [f32],
            [a, b]: [&[f32]; 2],
            is_number: [bool; 2],
            f: impl Fn(f32, f32) -> f32,
        ) {
            let (first_a, first_b) = (a[0], b[0]);
            match is_number {
                [true, _] => each(y, [b, b], |b, _| f(first_a, b)),
                [_, true] => each(y, [a, a], |a, _| f(a, first_b)),
                _ => each(y, [a, b], f),
            }
        }
        self.in_parts(y, (PART_LEN, PART_LEN), |part, y| {
            let own = [(a, is_number[0]), (b, is_number[1])]
                .map(|(all, is_number)| if is_number { all } else { &all[part * PART_LEN..] });
            match function {
                Binary::Add => apply(y, own, is_number, |a, b| a + b),
                Binary::Sub => apply(y, own, is_number, |a, b| a - b),
                Binary::Mul => apply(y, own, is_number, |a, b| a * b),
                Binary::Div => apply(y, own, is_number, |a, b| a / b),
                _ => unreachable!("it is computed in row-major order"),
            }
        });
    }

    /// Dropout without a stored mask. Both passes derive it from the seed and each element's index
    /// among all of the step's examples.
    pub(super) fn dropout(
        &mut self,
        action: &Action,
        (ratio, nth): (f32, u64),
        y: &mut [f32],
        x: &[f32],
    ) {
        let seed = splitmix64(splitmix64(splitmix64(self.settings.seed, 1), self.done), nth);
        let (least, factor) = ((ratio * (1 << 24) as f32) as u64, 1.0 / (1.0 - ratio));
        // A shared value has one mask in all of a step's batches, since its gradient comes once.
        let before = if self.network.is_shared[action.value.0] { 0 } else { self.batch };
        let first = before * self.settings.batch as u64 + action.examples.start as u64;
        let len = self.network.words(action.value);
        self.each_example(action, y, |example, y| {
            let (x, start) =
                (&x[example * y.len()..][..len], (first + example as u64) * len as u64);
            for ((to, from), place) in y.iter_mut().zip(x).zip(start..) {
                let is_kept = splitmix64(seed, place) >> 40 >= least;
                *to = f32::from_bits((from * factor).to_bits() & u32::from(is_kept).wrapping_neg());
            }
        });
    }
}

pub(super) fn piecewise_linear(function: Unary) -> Option<PiecewiseLinear> {
    match function {
        Unary::LeakyRelu { alpha } => Some(PiecewiseLinear::leaky_relu(alpha)),
        Unary::Clamp { min, max } if function.is_piecewise_linear() => {
            Some(PiecewiseLinear::clamp(min, max))
        }
        _ => None,
    }
}

fn smooth(function: Unary) -> Option<Smooth> {
    match function {
        Unary::Silu => Some(Smooth::Silu),
        Unary::Gelu { approximate: false } => Some(Smooth::Gelu),
        Unary::Gelu { approximate: true } => Some(Smooth::GeluTanh),
        _ => None,
    }
}

#[inline(always)]
fn each(out: &mut [f32], [a, b]: [&[f32]; 2], function: impl Fn(f32, f32) -> f32) {
    for ((to, &a), &b) in out.iter_mut().zip(a).zip(b) {
        *to = function(a, b);
    }
}
