//! Matrix products of any size, on operands as they lie.
//!
//! Each result is one chain of fused multiply-adds along the depth. So its bits do not depend on
//! how a product is split, along the depth either, if the parts accumulate in order.

// The sums must be indexed by constants, or they would not stay in registers.
#![allow(clippy::needless_range_loop)]

use crate::gemm::{Microkernel, TileLimits, dispatch, next_tile_panels, step};
use crate::simd::{Kernel, Simd, prefetch_l1, transpose};
use crate::{Isa, LANES};

/// The most depth of a block, so that a panel of the right matrix stays in the L1 cache.
const BLOCK_DEPTH: usize = 320;
/// The most rows of a block, so that those of the left matrix stay in the L2 cache.
const BLOCK_ROWS: usize = 192;
const MAX_PANELS: usize = 4;
/// An operand that is used this often is first copied into the order in which it is read.
const WORTH_PACKING: usize = 48;

/// How a matrix lies in its slice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MatrixOrder {
    /// Row by row, this far apart.
    Rows(usize),
    /// Column by column, this far apart. A result cannot have this order.
    Columns(usize),
    /// In panels of [`LANES`] columns, this far apart, of which the last is padded. The left
    /// matrix cannot have this order.
    Panels(usize),
}

/// The product of a `rows × depth` matrix and a `depth × columns` one.
#[derive(Clone, Copy, Debug)]
pub struct MatMul {
    /// The rows of the result.
    pub rows: usize,
    /// The terms in each sum, of which there is at least one.
    pub depth: usize,
    /// The columns of the result.
    pub columns: usize,
    /// Whether the sums start from the output, and not from zero.
    pub accumulates: bool,
}

type Operand<'a> = (&'a [f32], MatrixOrder);

impl MatMul {
    /// The floats of scratch memory that [`run`](Self::run) needs.
    pub const SCRATCH_LEN: usize =
        BLOCK_ROWS * BLOCK_DEPTH + MAX_PANELS * LANES * BLOCK_DEPTH + BLOCK_ROWS * LANES;

    /// Multiplies `left` and `right`. It writes only the result's own elements, and the padding of
    /// its panels.
    pub fn run(
        self,
        isa: Isa,
        [left, right]: [Operand; 2],
        output: (&mut [f32], MatrixOrder),
        scratch: &mut [f32],
    ) {
        isa.run_reproducible(Product { size: self, left, right, output, scratch });
    }
}

impl MatrixOrder {
    /// The distances from one row to the next, and from one panel to the next.
    fn panel_strides(self) -> [usize; 2] {
        match self {
            Self::Rows(stride) => [stride, LANES],
            Self::Panels(stride) => [LANES, stride],
            Self::Columns(_) => unreachable!("its columns are not adjacent"),
        }
    }
}

struct Product<'a> {
    size: MatMul,
    left: Operand<'a>,
    right: Operand<'a>,
    output: (&'a mut [f32], MatrixOrder),
    scratch: &'a mut [f32],
}

/// Splits `len` into nearly equal parts of at most `most`. Yields each start and length.
fn parts(len: usize, most: usize, multiple: usize) -> impl Iterator<Item = (usize, usize)> {
    let each = len.div_ceil(len.div_ceil(most).max(1)).next_multiple_of(multiple).max(1);
    (0..len).step_by(each).map(move |first| (first, each.min(len - first)))
}

impl Kernel for Product<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { size, left, right, output: (output, order), scratch } = self;
        let (packed_left, scratch) = scratch.split_at_mut(BLOCK_ROWS * BLOCK_DEPTH);
        let (packed_right, edge) = scratch.split_at_mut(MAX_PANELS * LANES * BLOCK_DEPTH);
        let strides = order.panel_strides();
        for (top, rows) in parts(size.rows, BLOCK_ROWS, S::TILE_ROWS) {
            let rows = (top, rows);
            for depth in parts(size.depth, BLOCK_DEPTH, LANES) {
                let left = left_block(left, [rows, depth], size.columns, packed_left);
                let mut column = 0;
                while column < size.columns {
                    let rest = size.columns - column;
                    let panels = next_tile_panels(rest / LANES, S::TILE_PANELS).max(1);
                    let width = rest.min(panels * LANES);
                    let right = right_block(right, [depth, (column, width)], rows.1, packed_right);
                    let accumulates = size.accumulates || depth.0 > 0;
                    let strip = Strip { left, right, depth: depth.1, accumulates };
                    let output = &mut output[top * strides[0] + column / LANES * strides[1]..];
                    if width >= LANES || matches!(order, MatrixOrder::Panels(_)) {
                        strip.run(s, [rows.1, panels], (output, strides));
                    } else {
                        let edge = &mut edge[..rows.1 * LANES];
                        edge.fill(0.0);
                        if accumulates {
                            copy_rows([rows.1, width], (output, strides[0]), (edge, LANES));
                        }
                        strip.run(s, [rows.1, 1], (edge, [LANES, 0]));
                        copy_rows([rows.1, width], (edge, LANES), (output, strides[0]));
                    }
                    column += width;
                }
            }
        }
    }
}

/// A block of the left matrix, with the distances between its rows and between its columns.
#[inline(always)]
fn left_block<'a>(
    (values, order): Operand<'a>,
    [(top, rows), (first, depth)]: [(usize, usize); 2],
    uses: usize,
    packed: &'a mut [f32],
) -> (&'a [f32], [usize; 2]) {
    match order {
        MatrixOrder::Rows(stride) => (&values[top * stride + first..], [stride, 1]),
        MatrixOrder::Columns(stride) if uses < WORTH_PACKING => {
            (&values[first * stride + top..], [1, stride])
        }
        MatrixOrder::Columns(stride) => {
            transpose([depth, rows], (&values[first * stride + top..], stride), (packed, depth));
            (packed, [depth, 1])
        }
        MatrixOrder::Panels(_) => unreachable!("only the right matrix has panels"),
    }
}

/// Some panels of the right matrix, with the distances between their rows and between them.
#[inline(always)]
fn right_block<'a>(
    (values, order): Operand<'a>,
    [(first, depth), (column, width)]: [(usize, usize); 2],
    uses: usize,
    packed: &'a mut [f32],
) -> (&'a [f32], [usize; 2]) {
    match order {
        MatrixOrder::Panels(stride) => {
            return (&values[column / LANES * stride + first * LANES..], [LANES, stride]);
        }
        MatrixOrder::Rows(stride) if uses < WORTH_PACKING && width >= LANES => {
            return (&values[first * stride + column..], [stride, LANES]);
        }
        _ => {}
    }
    for (panel, at) in packed.chunks_mut(depth * LANES).zip((0..width).step_by(LANES)) {
        let (column, width) = (column + at, LANES.min(width - at));
        if width < LANES {
            panel.fill(0.0);
        }
        match order {
            MatrixOrder::Columns(stride) => {
                let source = (&values[column * stride + first..], stride);
                transpose([width, depth], source, (panel, LANES));
            }
            _ => {
                let [stride, _] = order.panel_strides();
                let source = (&values[first * stride + column..], stride);
                copy_rows([depth, width], source, (panel, LANES));
            }
        }
    }
    (packed, [LANES, depth * LANES])
}

#[inline(always)]
fn copy_rows(
    [rows, width]: [usize; 2],
    (source, from): (&[f32], usize),
    (output, to): (&mut [f32], usize),
) {
    for row in 0..rows {
        let (source, output) = (&source[row * from..], &mut output[row * to..]);
        // A constant length saves a call.
        match width {
            LANES => output[..LANES].copy_from_slice(&source[..LANES]),
            _ => output[..width].copy_from_slice(&source[..width]),
        }
    }
}

/// The operands of a few panels of the result.
#[derive(Clone, Copy)]
struct Strip<'a> {
    left: (&'a [f32], [usize; 2]),
    right: (&'a [f32], [usize; 2]),
    depth: usize,
    accumulates: bool,
}

impl Strip<'_> {
    #[inline(always)]
    fn run<S: Simd>(
        self,
        s: S,
        [rows, panels]: [usize; 2],
        (output, strides): (&mut [f32], [usize; 2]),
    ) {
        // The microkernel's raw pointers rely on these checks.
        let fits = |len: usize, counts: [usize; 2], strides: [usize; 2], width: usize| {
            let end = |axis: usize| (counts[axis] as u128 - 1) * strides[axis] as u128;
            counts[0] > 0 && counts[1] > 0 && end(0) + end(1) + width as u128 <= len as u128
        };
        assert!(fits(self.left.0.len(), [rows, self.depth], self.left.1, 1));
        assert!(fits(self.right.0.len(), [self.depth, panels], self.right.1, LANES));
        assert!(fits(output.len(), [rows, panels], strides, LANES));
        // Tiles of nearly equal size.
        let tiles = rows.div_ceil(S::TILE_ROWS);
        let (size, larger) = (rows / tiles, rows % tiles);
        for (top, size, count) in
            [(0, size + 1, larger), (larger * (size + 1), size, tiles - larger)]
        {
            let output = output.as_mut_ptr().wrapping_add(top * strides[0]);
            let left = self.left.0.as_ptr().wrapping_add(top * self.left.1[0]);
            if count > 0 {
                dispatch(s, &Tiles { strip: self, count, left, output, strides }, size, panels);
            }
        }
    }
}

/// Tiles of one size, one below the other. Made only by [`Strip::run`], after its checks.
struct Tiles<'a> {
    strip: Strip<'a>,
    count: usize,
    left: *const f32,
    output: *mut f32,
    strides: [usize; 2],
}

impl<S: Simd> Microkernel<S> for &Tiles<'_> {
    const LIMITS: TileLimits = TileLimits::of::<S>();

    #[inline(always)]
    fn launch<const ROWS: usize, const PANELS: usize>(self, simd: S) {
        simd.run(SizedTiles::<ROWS, PANELS>(self));
    }
}

struct SizedTiles<'a, const ROWS: usize, const PANELS: usize>(&'a Tiles<'a>);

impl<const ROWS: usize, const PANELS: usize> Kernel for SizedTiles<'_, ROWS, PANELS> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Tiles { strip, count, mut left, mut output, strides } = *self.0;
        let ([left_row, left_step], [right_step, right_panel]) = (strip.left.1, strip.right.1);
        let place = |row: usize, panel: usize| row * strides[0] + panel * strides[1];
        for _ in 0..count {
            let mut sums = [[s.splat(0.0); PANELS]; ROWS];
            for row in 0..ROWS {
                for panel in 0..PANELS {
                    prefetch_l1(output.wrapping_add(place(ROWS + row, panel)));
                    if strip.accumulates {
                        // SAFETY: the output has a block for each row and panel.
                        sums[row][panel] =
                            s.load(unsafe { &*output.add(place(row, panel)).cast() });
                    }
                }
            }
            let (right, mut done) = (strip.right.0.as_ptr(), 0);
            if [left_step, right_step] == [1, LANES] {
                done = strip.depth / 4 * 4;
                for four in 0..strip.depth / 4 {
                    for k in 4 * four..4 * four + 4 {
                        let right = (right.wrapping_add(k * LANES), right_panel);
                        // SAFETY: `k` is below the depth.
                        unsafe { step(s, &mut sums, (left.wrapping_add(k), left_row), right) };
                    }
                }
            }
            for k in done..strip.depth {
                let left = (left.wrapping_add(k * left_step), left_row);
                let right = (right.wrapping_add(k * right_step), right_panel);
                // SAFETY: `k` is below the depth.
                unsafe { step(s, &mut sums, left, right) };
            }
            for row in 0..ROWS {
                for panel in 0..PANELS {
                    // SAFETY: the output has a block for each row and panel.
                    let to = unsafe { &mut *output.add(place(row, panel)).cast() };
                    s.store(sums[row][panel], to);
                }
            }
            left = left.wrapping_add(ROWS * left_row);
            output = output.wrapping_add(ROWS * strides[0]);
        }
    }
}
