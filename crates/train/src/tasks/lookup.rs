//! Looking up rows of a table, and its gradient.
//!
//! Every shard of a table is visited for every index, and costs the same whether it has that row or
//! not. So neither the reads nor the time between them show the host which tokens a text has.

use std::hint::black_box;
use std::ops::Range;

use cloister_graph::Op;
use cloister_kernels::LANES;

use super::Pass;
use crate::program::Action;

/// One row of a look-up's result, and where that is in the shard.
struct Visit {
    example: usize,
    /// The offsets of the row in the example's result, and in its part of the table.
    result: usize,
    table: usize,
    /// The floats in a row, and their distance in the table.
    len: usize,
    step: usize,
    /// All ones if the shard has the row, and otherwise zero.
    mask: u32,
}

impl Pass<'_> {
    pub(super) fn lookup(
        &mut self,
        action: &Action,
        rows: &Range<usize>,
        y: &mut [f32],
        [table, indices]: [&[f32]; 2],
    ) {
        let [from, to] = self.strides(action);
        self.each_visit(
            action,
            rows,
            indices,
            |Visit { example, result, table: at, len, step, mask }| {
                let (y, table) =
                    (&mut y[example * to + result..][..len], &table[example * from + at..]);
                let blend = |(to, from): (&mut f32, &f32)| {
                    *to = f32::from_bits(from.to_bits() & mask | to.to_bits() & !mask);
                };
                match step {
                    1 => y.iter_mut().zip(table).for_each(blend),
                    _ => y.iter_mut().zip(table.iter().step_by(LANES)).for_each(blend),
                }
            },
        );
    }

    pub(super) fn lookup_gradient(
        &mut self,
        action: &Action,
        rows: &Range<usize>,
        sums: &mut [f32],
        [dy, indices]: [&[f32]; 2],
    ) {
        let [to, from] = self.strides(action);
        if to > 0 || self.starts_sum(action) {
            sums.fill(0.0);
        }
        self.each_visit(
            action,
            rows,
            indices,
            |Visit { example, result, table, len, step, mask }| {
                let (dy, sums) =
                    (&dy[example * from + result..][..len], &mut sums[example * to + table..]);
                let add =
                    |(to, from): (&mut f32, &f32)| *to += f32::from_bits(from.to_bits() & mask);
                match step {
                    1 => sums.iter_mut().zip(dy).for_each(add),
                    _ => sums.iter_mut().step_by(LANES).zip(dy).for_each(add),
                }
            },
        );
    }

    /// The distances between examples in the table and in the result.
    fn strides(&self, action: &Action) -> [usize; 2] {
        [self.network.table_and_indices(action.value)[0], action.value]
            .map(|x| self.network.stride(x))
    }

    fn each_visit(
        &mut self,
        action: &Action,
        rows: &Range<usize>,
        indices: &[f32],
        mut visit: impl FnMut(Visit),
    ) {
        let network = self.network;
        let [table, list] = network.table_and_indices(action.value);
        let has_panels = network.graph[action.value].op() == Some(&Op::Embedding);
        let (outer, extent, len) = match network.graph[table].shape[..] {
            [extent, len] => (1, extent, len),
            [outer, extent, len] => (outer, extent, len),
            _ => unreachable!("a table has two or three axes"),
        };
        let step = if has_panels { LANES } else { 1 };
        for example in 0..action.examples.len() {
            let indices = Self::view(network, list, indices, example);
            for (position, index) in indices.values().enumerate() {
                let index = index.index(extent);
                self.totals.is_faulty |= index.is_err();
                let row = index.unwrap_or(0).wrapping_sub(rows.start);
                let mask = black_box(u32::from(row < rows.len()).wrapping_neg());
                let row = row.min(rows.len() - 1);
                for slab in 0..outer {
                    let result = (slab * indices.len() + position) * len;
                    let table = (slab * extent + row / step * step) * len + row % step;
                    visit(Visit { example, result, table, len, step, mask });
                }
            }
        }
    }
}
