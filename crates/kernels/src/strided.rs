//! Two tensors walked in step: copies and broadcast arithmetic.

use std::ops::Range;

use crate::Activation;
use crate::integer::add_whole;
use crate::reduce::{greater, lesser};
use crate::simd::{Isa, Kernel, Simd};

pub const MAX_AXES: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BinaryOp {
    Add,
    Multiply,
    /// The output minus the source.
    Subtract,
    /// The source minus the output.
    SubtractFrom,
    /// The output over the source.
    Divide,
    /// The source over the output.
    DivideInto,
    /// NaN wins, and so it does in `Min`.
    Max,
    Min,
    /// The source is the slope below zero.
    Prelu,
    /// Adds the bits as `i32`.
    AddI32,
}

/// Pairs elements of a source with elements of an output. A source stride of zero broadcasts.
#[derive(Clone, Copy, Debug)]
pub struct StridedLoop {
    /// Innermost first, and filled up with axes of one step.
    axes: [Leg; MAX_AXES],
    source: usize,
    output: usize,
}

#[derive(Clone, Copy, Debug)]
struct Leg {
    steps: usize,
    source: isize,
    output: isize,
}

impl StridedLoop {
    /// `source` and `output` are each a first element and a stride for each axis of `shape`.
    pub fn new(shape: &[usize], source: (usize, &[isize]), output: (usize, &[isize])) -> Self {
        let mut axes = [Leg { steps: 1, source: 1, output: 1 }; MAX_AXES];
        let mut used: usize = 0;
        for (axis, &steps) in shape.iter().enumerate().rev().filter(|&(_, &steps)| steps != 1) {
            let leg = Leg { steps, source: source.1[axis], output: output.1[axis] };
            // An axis that continues the one inside it only makes that one longer.
            match axes[..used].last_mut() {
                Some(inner)
                    if leg.source == inner.source * inner.steps as isize
                        && leg.output == inner.output * inner.steps as isize =>
                {
                    inner.steps *= steps;
                }
                _ => {
                    axes[used] = leg;
                    used += 1;
                }
            }
        }
        Self { axes, source: source.0, output: output.0 }
    }

    /// If it takes neighbouring elements to neighbouring elements: the source's, and the
    /// output's first.
    pub fn as_contiguous(&self) -> Option<(Range<usize>, usize)> {
        let [inner, rows, ..] = self.axes;
        let is_run = (inner.source, inner.output, rows.steps) == (1, 1, 1);
        is_run.then_some((self.source..self.source + inner.steps, self.output))
    }

    pub fn copy<T: Copy>(&self, source: &[T], output: &mut [T]) {
        self.each(source, output, |_, source| source);
    }

    /// Combines `source` into `output`, then applies `activation` to all of `output`.
    pub fn combine(
        &self,
        isa: Isa,
        (arithmetic, activation): (BinaryOp, Activation),
        source: &[f32],
        output: &mut [f32],
    ) {
        isa.run(Combine { walk: self, arithmetic, activation, source, output });
    }

    /// Puts `value` into `output` wherever the truth of `mask` is `when`.
    pub fn masked_fill(
        &self,
        isa: Isa,
        (mask, when): (&[u8], bool),
        value: f32,
        output: &mut [f32],
    ) {
        isa.run(Replace { walk: self, mask, when, value, output });
    }

    #[inline(always)]
    fn each<S: Copy, T: Copy>(&self, source: &[S], output: &mut [T], f: impl Fn(T, S) -> T) {
        let [inner, rows, outer @ ..] = &self.axes;
        for slab in 0..outer.iter().map(|leg| leg.steps).product::<usize>() {
            let (mut rest, mut from, mut to) = (slab, self.source as isize, self.output as isize);
            for leg in outer.iter().take_while(|leg| leg.steps != 1) {
                from += (rest % leg.steps) as isize * leg.source;
                to += (rest % leg.steps) as isize * leg.output;
                rest /= leg.steps;
            }
            for row in 0..rows.steps as isize {
                let (from, to) = (from + row * rows.source, to + row * rows.output);
                if inner.output == 1 && inner.source == 1 {
                    let line = &mut output[to as usize..][..inner.steps];
                    for (to, &from) in line.iter_mut().zip(&source[from as usize..][..inner.steps])
                    {
                        *to = f(*to, from);
                    }
                } else if inner.output == 1 && inner.source == 0 {
                    let from = source[from as usize];
                    for to in &mut output[to as usize..][..inner.steps] {
                        *to = f(*to, from);
                    }
                } else {
                    for step in 0..inner.steps as isize {
                        let to = &mut output[(to + step * inner.output) as usize];
                        *to = f(*to, source[(from + step * inner.source) as usize]);
                    }
                }
            }
        }
    }
}

struct Replace<'a> {
    walk: &'a StridedLoop,
    mask: &'a [u8],
    when: bool,
    value: f32,
    output: &'a mut [f32],
}

impl Kernel for Replace<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Self { walk, mask, when, value, output } = self;
        walk.each(mask, output, |kept, mask| if (mask != 0) == when { value } else { kept });
    }
}

struct Combine<'a> {
    walk: &'a StridedLoop,
    arithmetic: BinaryOp,
    activation: Activation,
    source: &'a [f32],
    output: &'a mut [f32],
}

impl Kernel for Combine<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Self { walk, source, output, .. } = self;
        match self.arithmetic {
            BinaryOp::Add => walk.each(source, output, |a, b| a + b),
            BinaryOp::Multiply => walk.each(source, output, |a, b| a * b),
            BinaryOp::Subtract => walk.each(source, output, |a, b| a - b),
            BinaryOp::SubtractFrom => walk.each(source, output, |a, b| b - a),
            BinaryOp::Divide => walk.each(source, output, |a, b| a / b),
            BinaryOp::DivideInto => walk.each(source, output, |a, b| b / a),
            BinaryOp::Max => walk.each(source, output, greater),
            BinaryOp::Min => walk.each(source, output, lesser),
            BinaryOp::Prelu => walk.each(source, output, |a, b| if a < 0.0 { a * b } else { a }),
            BinaryOp::AddI32 => walk.each(source, output, add_whole),
        }
        self.activation.apply::<S>(output);
    }
}
