//! Matrix products and their gradients. A weight's gradient is one chain of additions over the rows
//! of all examples, so its bits do not depend on how a batch is divided.

use cloister_kernels::LANES;
use cloister_kernels::training::MatMul;
use cloister_kernels::training::MatrixOrder::{Columns as Transposed, Panels, Rows};

use super::Pass;
use super::primitives::add_rows;
use crate::network::Dense;
use crate::program::{Action, Columns, StackedMatrices};

/// A dense layer's rows in one micro-batch, as runs of evenly spaced ones.
struct Runs {
    count: usize,
    rows: usize,
    depth: usize,
    /// The distance between rows of `y`, and the shard's first column and its columns in them.
    stride: usize,
    first: usize,
    width: usize,
}

impl Runs {
    fn of<'t>(&self, tile: &'t [f32]) -> impl Iterator<Item = &'t [f32]> + use<'t> {
        tile.chunks(tile.len() / self.count)
    }
}

impl Pass<'_> {
    pub(super) fn dense(
        &mut self,
        action: &Action,
        columns: &Columns,
        y: &mut [f32],
        [x, weights, bias]: [&[f32]; 3],
    ) {
        let (runs @ Runs { depth, stride, first, width, .. }, isa) =
            (self.runs(action, columns), self.isa);
        for (y, x) in y.chunks_mut(y.len() / runs.count).zip(runs.of(x)) {
            self.each_rows(&mut y[..runs.rows * stride], stride, |top, y, scratch| {
                let (rows, accumulates) = (y.len() / stride, !bias.is_empty());
                for row in y.chunks_mut(stride).filter(|_| accumulates) {
                    row[first..][..width].copy_from_slice(&bias[columns.outputs.clone()]);
                }
                let operands = [(&x[top * depth..], Rows(depth)), (weights, Panels(depth * LANES))];
                let size = MatMul { rows, depth, columns: width, accumulates };
                size.run(isa, operands, (&mut y[first..], Rows(stride)), scratch);
            });
        }
    }

    pub(super) fn dense_grad_input(
        &mut self,
        action: &Action,
        columns: &Columns,
        dx: &mut [f32],
        [dy, weights]: [&[f32]; 2],
    ) {
        let (runs @ Runs { depth, stride, first, width, .. }, isa) =
            (self.runs(action, columns), self.isa);
        let (panel, accumulates) =
            (weights.len() / depth.div_ceil(LANES), columns.outputs.start > 0);
        for (dx, dy) in dx.chunks_mut(dx.len() / runs.count).zip(runs.of(dy)) {
            self.each_rows(&mut dx[..runs.rows * depth], depth, |top, dx, scratch| {
                let operands =
                    [(&dy[top * stride + first..], Rows(stride)), (weights, Panels(panel))];
                let size =
                    MatMul { rows: dx.len() / depth, depth: width, columns: depth, accumulates };
                size.run(isa, operands, (dx, Rows(depth)), scratch);
            });
        }
    }

    pub(super) fn dense_grad_weight(
        &mut self,
        action: &Action,
        columns: &Columns,
        sums: &mut [f32],
        [x, dy]: [&[f32]; 2],
    ) {
        let (runs @ Runs { depth, stride, first, width, .. }, isa) =
            (self.runs(action, columns), self.isa);
        let (panel, starts) = (depth * LANES, self.starts_sum(action));
        let (sums, padding) = sums.split_at_mut(width.div_ceil(LANES) * panel);
        padding.fill(0.0);
        // The threads divide the panels, or the rows of a single one.
        let unit = if width > LANES { panel } else { LANES };
        for (run, (x, dy)) in runs.of(x).zip(runs.of(dy)).enumerate() {
            self.each_rows(sums, unit, |index, sums, scratch| {
                let (column, top) = if width > LANES { (index * LANES, 0) } else { (0, index) };
                let size = MatMul {
                    rows: depth.min(sums.len() / LANES),
                    depth: runs.rows,
                    columns: (width - column).min(sums.len().div_ceil(panel) * LANES),
                    accumulates: !starts || run > 0,
                };
                let operands =
                    [(&x[top..], Transposed(depth)), (&dy[first + column..], Rows(stride))];
                size.run(isa, operands, (sums, Panels(panel)), scratch);
            });
        }
    }

    pub(super) fn sum_rows(
        &mut self,
        action: &Action,
        width: usize,
        sums: &mut [f32],
        rows: &[f32],
    ) {
        if self.starts_sum(action) {
            sums.fill(0.0);
        }
        for example in rows.chunks(rows.len() / action.examples.len()) {
            add_rows(&mut sums[..width], &example[..self.network.words(action.value)]);
        }
    }

    pub(super) fn matmul(
        &mut self,
        action: &Action,
        stacks: &[StackedMatrices; 2],
        y: &mut [f32],
        tiles: [&[f32]; 2],
    ) {
        let (network, isa) = (self.network, self.isa);
        let (&[count, rows, columns], &[.., depth]) = (
            &network.graph[action.value].shape[..],
            &network.graph[network.operand(action.value, 0)].shape[..],
        ) else {
            unreachable!("they are stacks of matrices")
        };
        let size = MatMul { rows, depth, columns, accumulates: false };
        for (example, y) in y.chunks_mut(y.len() / action.examples.len()).enumerate() {
            let len = rows * columns;
            self.with_scratch(
                &mut y[..count * len],
                (len, len * depth / LANES),
                |index, y, scratch| {
                    let operands = [0, 1].map(|at| {
                        let StackedMatrices { source, start, stride, order } = stacks[at];
                        (
                            &tiles[at][example * network.stride(source) + start + index * stride..],
                            order,
                        )
                    });
                    size.run(isa, operands, (y, Rows(columns)), scratch);
                },
            );
        }
    }

    fn runs(&self, action: &Action, Columns { outputs, is_apart }: &Columns) -> Runs {
        let (Dense { rows, depth, outputs: all }, width) =
            (self.network.dense(action.value), outputs.len());
        let (stride, first) = if *is_apart { (width, 0) } else { (all, outputs.start) };
        // Examples are padded to whole blocks.
        let is_gapless = [depth, stride].iter().all(|len| (rows * len).is_multiple_of(LANES));
        let count = if is_gapless { 1 } else { action.examples.len() };
        Runs { count, rows: rows * action.examples.len() / count, depth, stride, first, width }
    }

    /// Gives each thread adjacent rows of `out`, with the index of the first.
    fn each_rows(
        &mut self,
        out: &mut [f32],
        stride: usize,
        work: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
    ) {
        let rows = (out.len() / stride).div_ceil(self.thread_pool.threads());
        self.with_scratch(out, (rows * stride, usize::MAX), |part, out, scratch| {
            work(part * rows, out, scratch)
        });
    }
}
