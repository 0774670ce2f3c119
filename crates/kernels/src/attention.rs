//! `softmax(queries × keys) × values` a few queries at a time, so that no head's scores are ever
//! whole. Operands are read through strides, which saves their transpositions.

use crate::LANES;
use crate::dense::Dense;
use crate::reduce::powers;
use crate::simd::{Isa, Kernel, Simd, strip_panels};

/// Queries that go through both products together.
const ROWS: usize = 24;

/// Where the elements of a stack of matrices are.
#[derive(Clone, Copy, Debug)]
pub struct StridedBatch {
    start: usize,
    /// Matrix `i` is at `i / inner` along the first stride and `i % inner` along the second.
    inner: usize,
    strides: [isize; 4],
}

#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// `rows × depth`, `depth × length` and `length × width`.
    pub queries: StridedBatch,
    pub keys: StridedBatch,
    pub values: StridedBatch,
    pub rows: usize,
    pub depth: usize,
    pub length: usize,
    pub width: usize,
    /// Scores are scaled, then replaced by a value where a mask has the given truth, then shifted.
    pub scale: f32,
    pub mask: Option<(StridedBatch, bool, f32)>,
    pub shifts: Option<StridedBatch>,
    /// Whether shares that are NaN, as when a query sees no key, count as zeros.
    pub nan_to_zero: bool,
}

#[derive(Clone, Copy)]
pub struct AttentionInputs<'a> {
    pub queries: &'a [f32],
    pub keys: &'a [f32],
    pub values: &'a [f32],
    pub mask: &'a [u8],
    pub shifts: &'a [f32],
}

impl StridedBatch {
    /// The last two axes are the matrices'. At most two others may be longer than one.
    pub fn new(shape: &[usize], start: usize, strides: &[isize]) -> Option<Self> {
        let rank = shape.len().checked_sub(2)?;
        let mut long = (0..rank).rev().filter(|&axis| shape[axis] > 1);
        let [inner, outer] =
            [(); 2].map(|()| long.next().map_or((1, 0), |axis| (shape[axis], strides[axis])));
        let strides = [outer.1, inner.1, strides[rank], strides[rank + 1]];
        long.next().is_none().then_some(Self { start, inner: inner.0, strides })
    }

    #[inline(always)]
    fn matrix<'a, T>(&self, elements: &'a [T], index: usize) -> Strided<'a, T> {
        let [outer, inner, row, column] = self.strides;
        let offset = (index / self.inner) as isize * outer + (index % self.inner) as isize * inner;
        Strided { elements, start: self.start.wrapping_add_signed(offset), strides: [row, column] }
    }
}

/// One matrix.
#[derive(Clone, Copy)]
struct Strided<'a, T> {
    elements: &'a [T],
    start: usize,
    strides: [isize; 2],
}

impl<T: Copy> Strided<'_, T> {
    #[inline(always)]
    fn place(&self, row: usize, column: usize) -> usize {
        let offset = row as isize * self.strides[0] + column as isize * self.strides[1];
        self.start.wrapping_add_signed(offset)
    }

    /// Calls `f` on each of `line` with the elements from `(row, column)` rightwards.
    #[inline(always)]
    fn zip(&self, (row, column): (usize, usize), line: &mut [f32], f: impl Fn(f32, T) -> f32) {
        if self.strides[1] == 1 {
            let source = &self.elements[self.place(row, column)..][..line.len()];
            for (to, &from) in line.iter_mut().zip(source) {
                *to = f(*to, from);
            }
        } else {
            for (to, column) in line.iter_mut().zip(column..) {
                *to = f(*to, self.elements[self.place(row, column)]);
            }
        }
    }
}

impl Strided<'_, f32> {
    #[inline(always)]
    fn pack(&self, [rows, columns]: [usize; 2], panels: &mut [f32]) {
        for (block, panel) in panels.as_chunks_mut::<LANES>().0.chunks_mut(rows).enumerate() {
            let (first, count) = (block * LANES, LANES.min(columns - block * LANES));
            if count < LANES {
                panel.fill([0.0; LANES]);
            }
            if self.strides[0] == 1 {
                for lane in 0..count {
                    let column = &self.elements[self.place(0, first + lane)..][..rows];
                    for (line, &value) in panel.iter_mut().zip(column) {
                        line[lane] = value;
                    }
                }
                continue;
            }
            for (row, line) in panel.iter_mut().enumerate() {
                if count == LANES && self.strides[1] == 1 {
                    line.copy_from_slice(&self.elements[self.place(row, first)..][..LANES]);
                } else {
                    self.zip((row, first), &mut line[..count], |_, x| x);
                }
            }
        }
    }
}

impl Attention {
    pub fn scratch_len(&self) -> usize {
        self.scratch_lens().iter().sum()
    }

    /// Fills `output` with the results of the heads from `first` on.
    pub fn run(
        &self,
        isa: Isa,
        heads: AttentionInputs,
        first: usize,
        scratch: &mut [f32],
        output: &mut [f32],
    ) {
        isa.run(Attend { attention: self, heads, first, scratch, output });
    }

    /// The keys and values in panels, and then the queries, scores and results of some rows.
    fn scratch_lens(&self) -> [usize; 5] {
        let [depth, length, width] =
            [self.depth, self.length, self.width].map(|len| len.next_multiple_of(LANES));
        let rows = self.rows.min(ROWS);
        [length * self.depth, width * self.length, rows * depth, rows * length, rows * width]
    }
}

struct Attend<'a> {
    attention: &'a Attention,
    heads: AttentionInputs<'a>,
    first: usize,
    scratch: &'a mut [f32],
    output: &'a mut [f32],
}

impl Kernel for Attend<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { attention: a, heads, first, mut scratch, output } = self;
        let [keys, values, queries, scores, results] = a
            .scratch_lens()
            .map(|len| scratch.split_off_mut(..len).expect("the scratch is long enough"));
        let [depth, length, width] =
            [a.depth, a.length, a.width].map(|len| len.next_multiple_of(LANES));
        for (output, head) in output.chunks_exact_mut(a.rows * a.width).zip(first..) {
            a.keys.matrix(heads.keys, head).pack([a.depth, a.length], keys);
            a.values.matrix(heads.values, head).pack([a.length, a.width], values);
            let own = a.queries.matrix(heads.queries, head);
            let mask =
                a.mask.map(|(mask, when, value)| (mask.matrix(heads.mask, head), when, value));
            let shifts = a.shifts.map(|shifts| shifts.matrix(heads.shifts, head));
            for (output, top) in output.chunks_mut(ROWS * a.width).zip((0..).step_by(ROWS)) {
                let rows = top..top + output.len() / a.width;
                for (query, row) in queries.chunks_mut(depth).zip(rows.clone()) {
                    let query = &mut query[..a.depth];
                    own.zip((row, 0), query, |_, x| x * a.scale);
                }
                multiply(simd, rows.len(), (queries, depth), (keys, a.depth), (scores, length));
                let mut factors = [0.0; ROWS];
                for ((line, row), factor) in
                    scores.chunks_mut(length).zip(rows.clone()).zip(&mut factors)
                {
                    let (real, filling) = line.split_at_mut(a.length);
                    if let Some((mask, when, value)) = mask {
                        let replace =
                            |kept, mask: u8| if (mask != 0) == when { value } else { kept };
                        mask.zip((row, 0), real, replace);
                    }
                    if let Some(shifts) = shifts {
                        shifts.zip((row, 0), real, |x, shift| x + shift);
                    }
                    filling.fill(f32::NEG_INFINITY);
                    *factor = powers::<S>(line);
                    if a.nan_to_zero && factor.is_nan() {
                        line.fill(0.0);
                        *factor = 0.0;
                    }
                }
                multiply(simd, rows.len(), (scores, length), (values, a.length), (results, width));
                for ((to, from), factor) in
                    output.chunks_mut(a.width).zip(results.chunks(width)).zip(factors)
                {
                    for (to, from) in to.iter_mut().zip(from) {
                        *to = from * factor;
                    }
                }
            }
        }
    }
}

/// The input and the output come with the length of their rows, and the panels with their depth.
#[inline(always)]
fn multiply<S: Simd>(
    simd: S,
    rows: usize,
    (input, input_row): (&[f32], usize),
    (panels, depth): (&[f32], usize),
    (output, output_row): (&mut [f32], usize),
) {
    let mut block = 0;
    while block < output_row / LANES {
        let dense = Dense {
            stack: 1,
            rows,
            depth,
            panels: strip_panels(output_row / LANES - block, S::TILE_PANELS),
            input: [0, input_row],
            weights: [0, depth * LANES],
            output: [0, output_row, LANES],
            accumulates: false,
        };
        dense.run(simd, input, &panels[block * depth * LANES..], &mut output[block * LANES..]);
        block += dense.panels;
    }
}
