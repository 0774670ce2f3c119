//! Fused attention: `softmax(queries × keys) × values`.
//!
//! It takes a few queries at a time, so a head's whole matrix of scores never exists. Operands are
//! read through strides, so they need not be transposed first.

use crate::LANES;
use crate::exponential::{exponentiate, largest};
use crate::gemm::{BatchedGemm, Prefetch, next_tile_panels};
use crate::simd::{Isa, Kernel, Simd, transpose};

/// The most queries that go through both matrix products together.
const QUERY_BLOCK: usize = 36;

/// Where the elements of a batch of matrices, one for each head, lie in a slice.
#[derive(Clone, Copy, Debug)]
pub struct StridedBatch {
    start: usize,
    /// Matrix `i` is at `i / inner` along the first stride and `i % inner` along the second.
    inner: usize,
    /// Along the outer and the inner batch axis, the rows and the columns.
    strides: [isize; 4],
}

/// The sizes, layouts and options of an attention layer.
///
/// Scores are scaled, then masked, and then the biases are added.
#[derive(Clone, Copy, Debug)]
pub struct Attention {
    /// A `query_len × head_dim` matrix for each head.
    pub queries: StridedBatch,
    /// A `head_dim × key_len` matrix for each head.
    pub keys: StridedBatch,
    /// A `key_len × value_dim` matrix for each head.
    pub values: StridedBatch,
    /// The number of queries.
    pub query_len: usize,
    /// The length of a query and of a key.
    pub head_dim: usize,
    /// The number of keys, and of values.
    pub key_len: usize,
    /// The length of a value and of a result.
    pub value_dim: usize,
    /// The factor of all scores.
    pub scale: f32,
    /// Which scores are replaced, and by what.
    pub mask: Option<AttentionMask>,
    /// Each has a `query_len × key_len` matrix for each head, which is added to its scores.
    /// Attention in shifted windows has two: one for positions, and one that masks.
    pub biases: [Option<StridedBatch>; 2],
    /// Whether softmax results that are NaN, as when all of a query's keys are masked, become zero.
    pub nan_to_zero: bool,
}

/// Replaces some of the scores of an [`Attention`] by one value.
#[derive(Clone, Copy, Debug)]
pub struct AttentionMask {
    /// Where the mask's bytes are, one for each score. Any byte but zero is true.
    pub layout: StridedBatch,
    /// A score is replaced where the mask equals this.
    pub when: bool,
    /// What replaces it, usually minus infinity.
    pub value: f32,
}

/// The tensors that an [`Attention`] reads, each with all heads.
#[derive(Clone, Copy)]
pub struct AttentionInputs<'a> {
    /// Laid out as [`Attention::queries`] says.
    pub queries: &'a [f32],
    /// Laid out as [`Attention::keys`] says.
    pub keys: &'a [f32],
    /// Laid out as [`Attention::values`] says.
    pub values: &'a [f32],
    /// Not read unless [`Attention::mask`] is set.
    pub mask: &'a [u8],
    /// Each is not read unless its entry in [`Attention::biases`] is set.
    pub biases: [&'a [f32]; 2],
}

impl StridedBatch {
    /// Describes a strided tensor whose last two axes are rows and columns. Returns `None` if more
    /// than two of its other axes are longer than one.
    pub fn new(shape: &[usize], start: usize, strides: &[isize]) -> Option<Self> {
        let rank = shape.len().checked_sub(2)?;
        let mut batch_axes = (0..rank).rev().filter(|&axis| shape[axis] > 1);
        let [inner, outer] =
            [(); 2].map(|()| batch_axes.next().map_or((1, 0), |axis| (shape[axis], strides[axis])));
        let strides = [outer.1, inner.1, strides[rank], strides[rank + 1]];
        batch_axes.next().is_none().then_some(Self { start, inner: inner.0, strides })
    }

    #[inline(always)]
    fn matrix<'a, T>(&self, elements: &'a [T], index: usize) -> MatrixView<'a, T> {
        let [outer, inner, row, column] = self.strides;
        let offset = (index / self.inner) as isize * outer + (index % self.inner) as isize * inner;
        MatrixView {
            elements,
            start: self.start.wrapping_add_signed(offset),
            strides: [row, column],
        }
    }
}

/// One matrix of a [`StridedBatch`].
#[derive(Clone, Copy)]
struct MatrixView<'a, T> {
    elements: &'a [T],
    start: usize,
    strides: [isize; 2],
}

impl<T: Copy> MatrixView<'_, T> {
    #[inline(always)]
    fn place(&self, row: usize, column: usize) -> usize {
        let offset = row as isize * self.strides[0] + column as isize * self.strides[1];
        self.start.wrapping_add_signed(offset)
    }

    /// Updates each element of `line` by `f`, with the matrix's elements from `(row, column)`
    /// rightwards.
    #[inline(always)]
    fn zip(&self, (row, column): (usize, usize), line: &mut [f32], f: impl Fn(f32, T) -> f32) {
        if self.strides[1] == 1 {
            zip_lines(line, &self.elements[self.place(row, column)..], f);
        } else {
            for (to, column) in line.iter_mut().zip(column..) {
                *to = f(*to, self.elements[self.place(row, column)]);
            }
        }
    }
}

/// Lines are short, so it goes by single blocks: the compiler's own loop would leave up to two
/// blocks to narrow vectors.
#[inline(always)]
fn zip_lines<T: Copy>(line: &mut [f32], source: &[T], f: impl Fn(f32, T) -> f32) {
    let (from_blocks, from_rest) = source[..line.len()].as_chunks::<LANES>();
    let (blocks, rest) = line.as_chunks_mut::<LANES>();
    for (block, from) in blocks.iter_mut().zip(from_blocks) {
        // Without `black_box`, the compiler would vectorize across blocks, with slow gathers.
        let (from, mut values) = (*std::hint::black_box(from), *block);
        for lane in 0..LANES {
            values[lane] = f(values[lane], from[lane]);
        }
        *block = values;
    }
    for (to, &from) in rest.iter_mut().zip(from_rest) {
        *to = f(*to, from);
    }
}

impl MatrixView<'_, f32> {
    /// Packs it as the weight panels of a GEMM.
    #[inline(always)]
    fn pack(&self, [rows, columns]: [usize; 2], panels: &mut [f32]) {
        for (block, panel) in panels.as_chunks_mut::<LANES>().0.chunks_mut(rows).enumerate() {
            let (first, count) = (block * LANES, LANES.min(columns - block * LANES));
            if count < LANES {
                panel.fill([0.0; LANES]);
            }
            if let [1, column @ (0..)] = self.strides {
                let source = (&self.elements[self.place(0, first)..], column as usize);
                transpose([count, rows], source, (panel.as_flattened_mut(), LANES));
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
    /// The length of the scratch slice that [`run`](Self::run) needs.
    pub fn scratch_len(&self) -> usize {
        self.scratch_lens().iter().sum()
    }

    /// Computes as many heads as `output` holds, starting with head number `first`.
    pub fn run(
        &self,
        isa: Isa,
        inputs: AttentionInputs,
        first: usize,
        scratch: &mut [f32],
        output: &mut [f32],
    ) {
        isa.run(AttentionKernel { attention: self, inputs, first, scratch, output });
    }

    /// The queries in a block. Blocks are nearly equal, and made of whole GEMM tiles.
    fn block_rows(&self) -> usize {
        let blocks = self.query_len.div_ceil(QUERY_BLOCK).max(1);
        self.query_len.div_ceil(blocks).next_multiple_of(6).min(self.query_len)
    }

    /// The parts of the scratch: the packed keys, the packed values, and then the queries, scores
    /// and results of one block of queries.
    fn scratch_lens(&self) -> [usize; 5] {
        let [depth, length, width] =
            [self.head_dim, self.key_len, self.value_dim].map(|len| len.next_multiple_of(LANES));
        let rows = self.block_rows();
        [length * self.head_dim, width * self.key_len, rows * depth, rows * length, rows * width]
    }
}

struct AttentionKernel<'a> {
    attention: &'a Attention,
    inputs: AttentionInputs<'a>,
    first: usize,
    scratch: &'a mut [f32],
    output: &'a mut [f32],
}

impl Kernel for AttentionKernel<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { attention: a, inputs, first, mut scratch, output } = self;
        let [keys, values, queries, scores, results] = a
            .scratch_lens()
            .map(|len| scratch.split_off_mut(..len).expect("the scratch is long enough"));
        let [depth, length, width] =
            [a.head_dim, a.key_len, a.value_dim].map(|len| len.next_multiple_of(LANES));
        let step = a.block_rows();
        for (output, head) in output.chunks_exact_mut(a.query_len * a.value_dim).zip(first..) {
            a.keys.matrix(inputs.keys, head).pack([a.head_dim, a.key_len], keys);
            a.values.matrix(inputs.values, head).pack([a.key_len, a.value_dim], values);
            let head_queries = a.queries.matrix(inputs.queries, head);
            let mask = a.mask.map(|AttentionMask { layout, when, value }| {
                (layout.matrix(inputs.mask, head), when, value)
            });
            let biases = [0, 1].map(|at| Some(a.biases[at]?.matrix(inputs.biases[at], head)));
            for (output, top) in output.chunks_mut(step * a.value_dim).zip((0..).step_by(step)) {
                let rows = top..top + output.len() / a.value_dim;
                for (query, row) in queries.chunks_mut(depth).zip(rows.clone()) {
                    let query = &mut query[..a.head_dim];
                    head_queries.zip((row, 0), query, |_, x| x * a.scale);
                }
                multiply(simd, rows.len(), (queries, depth), (keys, a.head_dim), (scores, length));
                // Each stage takes all rows, so that one row's work hides another's latency.
                let [mut maxima, mut sums] = [[0.0; QUERY_BLOCK]; 2];
                for (line, row) in scores.chunks_mut(length).zip(rows.clone()) {
                    let (real, padding) = line.split_at_mut(a.key_len);
                    if let Some((mask, when, value)) = mask {
                        let replace =
                            |kept, mask: u8| if (mask != 0) == when { value } else { kept };
                        mask.zip((row, 0), real, replace);
                    }
                    for bias in biases.iter().flatten() {
                        bias.zip((row, 0), real, |x, bias| x + bias);
                    }
                    padding.fill(f32::NEG_INFINITY);
                }
                for (line, maximum) in scores.chunks(length).zip(&mut maxima[..rows.len()]) {
                    *maximum = largest(simd, line.as_chunks().0);
                }
                for ((line, &maximum), sum) in
                    scores.chunks_mut(length).zip(&maxima[..rows.len()]).zip(&mut sums)
                {
                    *sum = exponentiate(simd, line.as_chunks_mut().0, maximum);
                }
                for (line, sum) in scores.chunks_mut(length).zip(&mut sums[..rows.len()]) {
                    if a.nan_to_zero && sum.is_nan() {
                        line.fill(0.0);
                        *sum = 1.0;
                    }
                }
                multiply(simd, rows.len(), (scores, length), (values, a.key_len), (results, width));
                for ((to, from), sum) in
                    output.chunks_mut(a.value_dim).zip(results.chunks(width)).zip(&sums)
                {
                    let factor = sum.recip();
                    zip_lines(to, from, |_, x| x * factor);
                }
            }
        }
    }
}

/// `output = input × panels`. The input and the output are each given with their row stride, and
/// the panels with their number of rows.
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
        let left = output_row / LANES - block;
        let width = next_tile_panels(left, S::TILE_PANELS);
        let gemm = BatchedGemm {
            batch: left / width,
            rows,
            depth,
            panels: width,
            input_strides: [0, input_row],
            weight_strides: [width * depth * LANES, depth * LANES],
            output_strides: [width * LANES, output_row, LANES],
            accumulates: false,
            prefetch: Prefetch::none(input),
        };
        gemm.run(simd, input, &panels[block * depth * LANES..], &mut output[block * LANES..]);
        block += gemm.batch * width;
    }
}
