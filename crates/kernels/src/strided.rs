//! Loops over two strided tensors at once: copies, and arithmetic with broadcasting.

use std::ops::Range;

use bytemuck::Pod;

use crate::LANES;
use crate::reduce::{max_or_nan, min_or_nan};
use crate::simd::{Isa, Kernel, Simd, transpose};

/// The most axes that a [`StridedLoop`] can have.
pub const MAX_AXES: usize = 8;

/// How an element of the source is combined into an element of the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BinaryOp {
    /// The output plus the source.
    Add,
    /// The output times the source.
    Multiply,
    /// The output minus the source.
    Subtract,
    /// The source minus the output.
    SubtractFrom,
    /// The output over the source.
    Divide,
    /// The source over the output.
    DivideInto,
    /// The larger of the two, or NaN if either is NaN.
    Max,
    /// The smaller of the two, or NaN if either is NaN.
    Min,
    /// Leaky ReLU of the output, with the source as its slope.
    Prelu,
    /// A wrapping sum, for tensors whose elements hold `i32`.
    AddI32,
}

/// Pairs elements of a source with elements of an output. A source stride of zero broadcasts.
#[derive(Clone, Copy, Debug)]
pub struct StridedLoop {
    /// Innermost first, and filled up with axes of one step.
    axes: [LoopAxis; MAX_AXES],
    source: usize,
    output: usize,
}

#[derive(Clone, Copy, Debug)]
struct LoopAxis {
    steps: usize,
    source: isize,
    output: isize,
}

impl StridedLoop {
    /// `source` and `output` are each a first element and a stride for each axis of `shape`.
    pub fn new(shape: &[usize], source: (usize, &[isize]), output: (usize, &[isize])) -> Self {
        let mut axes = [LoopAxis { steps: 1, source: 1, output: 1 }; MAX_AXES];
        let mut used: usize = 0;
        for (axis, &steps) in shape.iter().enumerate().rev().filter(|&(_, &steps)| steps != 1) {
            let level = LoopAxis { steps, source: source.1[axis], output: output.1[axis] };
            // An axis that continues the one inside it only makes that one longer.
            match axes[..used].last_mut() {
                Some(inner)
                    if level.source == inner.source * inner.steps as isize
                        && level.output == inner.output * inner.steps as isize =>
                {
                    inner.steps *= steps;
                }
                _ => {
                    axes[used] = level;
                    used += 1;
                }
            }
        }
        Self { axes, source: source.0, output: output.0 }
    }

    /// If both sides are contiguous: the range in the source, and the start in the output.
    pub fn as_contiguous(&self) -> Option<(Range<usize>, usize)> {
        let [inner, rows, ..] = self.axes;
        let is_contiguous = (inner.source, inner.output, rows.steps) == (1, 1, 1);
        is_contiguous.then_some((self.source..self.source + inner.steps, self.output))
    }

    /// Copies each element of `source` to its place in `output`.
    pub fn copy<T: Pod>(&self, source: &[T], output: &mut [T]) {
        let (mut axes, inner) = (self.axes, self.axes[0]);
        let is_gathered = size_of::<T>() == 4 && inner.output == 1 && inner.source > 1;
        let across = axes.iter().position(|it| it.source == 1 && it.output > 1 && it.steps > 1);
        let Some(across) = across.filter(|_| is_gathered) else {
            return self.for_each(source, output, |_, source| source);
        };
        // The source is contiguous along one axis and the output along another.
        axes.swap(1, across);
        for (from, to) in (Self { axes, ..*self }).slabs() {
            transpose(
                [inner.steps, axes[1].steps],
                (&source[from as usize..], inner.source as usize),
                (&mut output[to as usize..], axes[1].output as usize),
            );
        }
    }

    /// Combines `source` into `output`, which is a part of the loop's output from element `start`
    /// on. The loop must go through its output in order, and skip only the padding after planes.
    pub fn combine(
        &self,
        isa: Isa,
        op: BinaryOp,
        source: &[f32],
        (start, output): (usize, &mut [f32]),
    ) {
        isa.run(Combine { strided: self, op, source, start, output });
    }

    /// Writes `value` to `output` wherever `mask` equals `when`. Any byte but zero is true.
    pub fn masked_fill(
        &self,
        isa: Isa,
        (mask, when): (&[u8], bool),
        value: f32,
        output: &mut [f32],
    ) {
        isa.run(MaskedFill { strided: self, mask, when, value, output });
    }

    /// The offsets in the source and in the output at which the two inner axes start.
    #[inline(always)]
    fn slabs(&self) -> impl Iterator<Item = (isize, isize)> {
        let outer = &self.axes[2..];
        let (mut next, mut counts) = ((self.source as isize, self.output as isize), [0; MAX_AXES]);
        (0..outer.iter().map(|level| level.steps).product::<usize>()).map(move |_| {
            let current = next;
            for (level, count) in outer.iter().zip(&mut counts) {
                *count = if *count + 1 < level.steps { *count + 1 } else { 0 };
                let moved = if *count > 0 { 1 } else { 1 - level.steps as isize };
                next = (next.0 + moved * level.source, next.1 + moved * level.output);
                if *count > 0 {
                    break;
                }
            }
            current
        })
    }

    #[inline(always)]
    fn for_each<S: Copy, T: Copy>(&self, source: &[S], output: &mut [T], f: impl Fn(T, S) -> T) {
        let [inner, rows, ..] = self.axes;
        for (from, to) in self.slabs() {
            for row in 0..rows.steps as isize {
                let (from, to) = (from + row * rows.source, to + row * rows.output);
                if inner.output == 1 {
                    let line = &mut output[to as usize..][..inner.steps];
                    for_each_in_line((source, from, inner.source), line, &f);
                } else {
                    for step in 0..inner.steps as isize {
                        let to = &mut output[(to + step * inner.output) as usize];
                        *to = f(*to, source[(from + step * inner.source) as usize]);
                    }
                }
            }
        }
    }

    /// [`for_each`](Self::for_each) for the part of the output that begins at `start`.
    #[inline(always)]
    fn for_each_from(
        &self,
        source: &[f32],
        (start, output): (usize, &mut [f32]),
        f: impl Fn(f32, f32) -> f32,
    ) {
        let [inner, rows, ref outer @ ..] = self.axes;
        assert!(self.output == 0 && inner.output == 1);
        let end = start + output.len();
        let row_len = if rows.steps > 1 { rows.output as usize } else { inner.steps };
        let slab_len = if outer[0].steps > 1 { outer[0].output as usize } else { end.max(1) };
        for slab in start / slab_len..end.div_ceil(slab_len) {
            let (mut from, mut rest, top) = (self.source as isize, slab, slab * slab_len);
            for level in outer.iter().take_while(|level| level.steps > 1) {
                from += (rest % level.steps) as isize * level.source;
                rest /= level.steps;
            }
            let own = start.max(top)..end.min(top + rows.steps * row_len);
            let is_repeated =
                (inner.steps, inner.source, row_len, rows.source) == (LANES, 1, LANES, 0);
            if is_repeated && (own.start - top) % LANES == 0 && own.len() % LANES == 0 {
                // A value for each channel stays in registers.
                let block: [f32; LANES] = *source[from as usize..].first_chunk().expect("a block");
                let pixels = output[own.start - start..][..own.len()].as_chunks_mut::<LANES>().0;
                for pixel in pixels {
                    for_each_in_line((&block, 0, 1), pixel, &f);
                }
                continue;
            }
            for row in (own.start - top) / row_len..own.end.saturating_sub(top).div_ceil(row_len) {
                let left = top + row * row_len;
                let line = own.start.max(left)..own.end.min(left + inner.steps);
                if !line.is_empty() {
                    let skipped = (line.start - left) as isize;
                    let from = from + row as isize * rows.source + skipped * inner.source;
                    let line = &mut output[line.start - start..line.end - start];
                    for_each_in_line((source, from, inner.source), line, &f);
                }
            }
        }
    }
}

/// Pairs `line` with the elements of `source` that start at `from` and are `stride` apart.
#[inline(always)]
fn for_each_in_line<S: Copy, T: Copy>(
    (source, from, stride): (&[S], isize, isize),
    line: &mut [T],
    f: &impl Fn(T, S) -> T,
) {
    match stride {
        // With a constant length, a block needs no loop.
        1 if line.len() == LANES => {
            let block: [S; LANES] = *source[from as usize..].first_chunk().expect("a block");
            for (to, from) in line[..LANES].iter_mut().zip(block) {
                *to = f(*to, from);
            }
        }
        1 => {
            let source = &source[from as usize..][..line.len()];
            for (to, &from) in line.iter_mut().zip(source) {
                *to = f(*to, from);
            }
        }
        0 => {
            let from = source[from as usize];
            for to in line {
                *to = f(*to, from);
            }
        }
        _ => {
            for (to, step) in line.iter_mut().zip(0..) {
                *to = f(*to, source[(from + step * stride) as usize]);
            }
        }
    }
}

#[inline(always)]
fn add_i32(a: f32, b: f32) -> f32 {
    f32::from_bits(a.to_bits().wrapping_add(b.to_bits()))
}

struct MaskedFill<'a> {
    strided: &'a StridedLoop,
    mask: &'a [u8],
    when: bool,
    value: f32,
    output: &'a mut [f32],
}

impl Kernel for MaskedFill<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Self { strided, mask, when, value, output } = self;
        strided.for_each(mask, output, |kept, mask| if (mask != 0) == when { value } else { kept });
    }
}

struct Combine<'a> {
    strided: &'a StridedLoop,
    op: BinaryOp,
    source: &'a [f32],
    start: usize,
    output: &'a mut [f32],
}

impl Kernel for Combine<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let (strided, source, output) = (self.strided, self.source, (self.start, self.output));
        match self.op {
            BinaryOp::Add => strided.for_each_from(source, output, |a, b| a + b),
            BinaryOp::Multiply => strided.for_each_from(source, output, |a, b| a * b),
            BinaryOp::Subtract => strided.for_each_from(source, output, |a, b| a - b),
            BinaryOp::SubtractFrom => strided.for_each_from(source, output, |a, b| b - a),
            BinaryOp::Divide => strided.for_each_from(source, output, |a, b| a / b),
            BinaryOp::DivideInto => strided.for_each_from(source, output, |a, b| b / a),
            BinaryOp::Max => strided.for_each_from(source, output, max_or_nan),
            BinaryOp::Min => strided.for_each_from(source, output, min_or_nan),
            BinaryOp::Prelu => {
                strided.for_each_from(source, output, |a, b| if a < 0.0 { a * b } else { a })
            }
            BinaryOp::AddI32 => strided.for_each_from(source, output, add_i32),
        }
    }
}
