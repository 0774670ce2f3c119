//! Causal self-attention with rotary embeddings, and its gradient.
//!
//! It takes a few queries at a time, and only the keys that those can see. The backward pass
//! computes their probabilities again, so no tile grows with the square of the length. Unlike a
//! server's cache, keys and values keep all their bits.

use std::ops::Range;

use cloister_graph::{CausalAttention, Op, ValueId};
use cloister_kernels::Isa;
use cloister_kernels::training::MatrixOrder::{Columns, Rows};
use cloister_kernels::training::{MatMul, dot, softmax};

use super::Pass;
use crate::executor::Reads;
use crate::network::Network;
use crate::program::Action;

const QUERIES: usize = 48;

/// The sizes of one attention layer.
#[derive(Clone, Copy)]
pub(super) struct Heads {
    settings: CausalAttention,
    sequences: usize,
    len: usize,
    size: usize,
    /// The query heads for each key head.
    group: usize,
}

/// One key head of one sequence. Each operand begins at the head's first value.
struct Group<'a> {
    heads: Heads,
    isa: Isa,
    queries: &'a [f32],
    keys: &'a [f32],
    values: &'a [f32],
    angles: [&'a [f32]; 2],
    /// The gradient of the result, in the backward pass.
    dy: Option<&'a [f32]>,
}

impl Pass<'_> {
    pub(super) fn attention(&mut self, action: &Action, out: &mut [f32], tiles: Reads) {
        let (network, isa) = (self.network, self.isa);
        let heads @ Heads { settings, sequences, len, size, group } =
            Heads::of(network, action.value);
        let is_backward = !tiles[5].is_empty();
        let each = (group + if is_backward { 2 } else { 0 }) * len * size;
        let (operands, own) =
            (network.graph[action.value].operands(), sequences * settings.kv_heads);
        let stride = out.len() / action.examples.len();
        // Examples that have no padding between them are divided among the threads together.
        let run = if stride == own * each { out.len() } else { stride };
        for (first, out) in out.chunks_mut(run).enumerate() {
            let used = run / stride * own * each;
            self.with_scratch(&mut out[..used], (each, usize::MAX), |index, out, scratch| {
                let (example, sequence, head) = (
                    first + index / own,
                    index % own / settings.kv_heads,
                    index % settings.kv_heads,
                );
                let operand = |at: usize, column: usize| {
                    let x = *operands.get(at).unwrap_or(&action.value);
                    &tiles[at][example * network.stride(x)
                        + sequence * len * network.graph[x].shape[2]
                        + column..]
                };
                let group = Group {
                    heads,
                    isa,
                    queries: operand(0, head * group * size),
                    keys: operand(1, head * size),
                    values: operand(2, head * size),
                    angles: [operand(3, 0), operand(4, 0)],
                    dy: is_backward.then(|| operand(5, head * group * size)),
                };
                group.run(out, scratch);
            });
        }
    }
}

impl Heads {
    pub fn of(network: &Network, layer: ValueId) -> Self {
        let (Some(&Op::CausalAttention(settings)), &[sequences, len, width]) =
            (network.graph[layer].op(), &network.graph[layer].shape[..])
        else {
            unreachable!("the layer attends")
        };
        let (size, group) = (width / settings.heads, settings.heads / settings.kv_heads);
        Self { settings, sequences, len, size, group }
    }

    pub fn scratch_len(self) -> usize {
        MatMul::SCRATCH_LEN + (self.len + QUERIES) * self.size + 2 * QUERIES * self.len
    }

    fn visible(self, query: usize) -> Range<usize> {
        self.settings.window.map_or(0, |window| (query + 1).saturating_sub(window))..query + 1
    }
}

impl Group<'_> {
    /// `out` takes `[length, size]` for each query head: its result, or its queries' gradient. Those
    /// of the keys and the values follow them.
    fn run(&self, out: &mut [f32], scratch: &mut [f32]) {
        let (Heads { settings, len, size, group, .. }, isa) = (self.heads, self.isa);
        let [wide, narrow] = [settings.heads, settings.kv_heads].map(|count| count * size);
        let (packing, scratch) = scratch.split_at_mut(MatMul::SCRATCH_LEN);
        let (keys, scratch) = scratch.split_at_mut(len * size);
        let (queries, scratch) = scratch.split_at_mut(QUERIES * size);
        let (weights, errors) = scratch.split_at_mut(QUERIES * len);
        let (out, rest) = out.split_at_mut(group * len * size);
        rest.fill(0.0);
        let (key_gradient, value_gradient) = rest.split_at_mut(rest.len() / 2);
        self.take((self.keys, narrow), 0, 1.0, keys);
        for (head, out) in out.chunks_mut(len * size).enumerate() {
            for (out, top) in out.chunks_mut(QUERIES * size).zip((0..).step_by(QUERIES)) {
                let (rows, first) = (out.len() / size, self.heads.visible(top).start);
                let (seen, queries) = (top + rows - first, &mut queries[..rows * size]);
                let (keys, values) = (&keys[first * size..], &self.values[first * narrow..]);
                let product = |[rows, depth, columns]: [usize; 3], accumulates| MatMul {
                    rows,
                    depth,
                    columns,
                    accumulates,
                };
                let scores = product([rows, size, seen], false);
                let mixture = product([rows, seen, size], false);
                self.take(
                    (&self.queries[top * wide + head * size..], wide),
                    top,
                    settings.scale,
                    queries,
                );
                scores.run(
                    isa,
                    [(queries, Rows(size)), (keys, Columns(size))],
                    (weights, Rows(seen)),
                    packing,
                );
                for (query, line) in (top..top + rows).zip(weights.chunks_mut(seen)) {
                    let Range { start, end } = self.heads.visible(query);
                    softmax(isa, &mut line[start - first..end - first]);
                    line[..start - first].fill(0.0);
                    line[end - first..].fill(0.0);
                }
                let Some(dy) = self.dy.map(|dy| (&dy[top * wide + head * size..], Rows(wide)))
                else {
                    mixture.run(
                        isa,
                        [(weights, Rows(seen)), (values, Rows(narrow))],
                        (out, Rows(size)),
                        packing,
                    );
                    continue;
                };
                scores.run(isa, [dy, (values, Columns(narrow))], (errors, Rows(seen)), packing);
                for (errors, weights) in
                    errors.chunks_mut(seen).zip(weights.chunks(seen)).take(rows)
                {
                    let mean = dot(isa, [errors, weights]);
                    errors
                        .iter_mut()
                        .zip(weights)
                        .for_each(|(error, weight)| *error = (*error - mean) * weight);
                }
                mixture.run(
                    isa,
                    [(errors, Rows(seen)), (keys, Rows(size))],
                    (out, Rows(size)),
                    packing,
                );
                self.rotate(top, [settings.scale, -settings.scale], out);
                let sums = product([seen, rows, size], true);
                let [to_keys, to_values] = [&mut *key_gradient, value_gradient]
                    .map(|it| (&mut it[first * size..], Rows(size)));
                sums.run(isa, [(errors, Columns(seen)), (queries, Rows(size))], to_keys, packing);
                sums.run(isa, [(weights, Columns(seen)), dy], to_values, packing);
            }
        }
        self.rotate(0, [1.0, -1.0], key_gradient);
    }

    /// Copies one head's rows from position `top` on, and rotates and scales them.
    fn take(&self, (from, stride): (&[f32], usize), top: usize, scale: f32, to: &mut [f32]) {
        for (row, to) in to.chunks_mut(self.heads.size).enumerate() {
            to.copy_from_slice(&from[row * stride..][..to.len()]);
        }
        self.rotate(top, [scale; 2], to);
    }

    /// Rotates the rows from position `top` on. `factors` multiply the cosines and the sines.
    fn rotate(&self, top: usize, factors: [f32; 2], rows: &mut [f32]) {
        let half = self.heads.size / 2;
        for (position, row) in (top..).zip(rows.chunks_mut(2 * half)) {
            let [cos, sin] = self.angles.map(|it| &it[position * half..][..half]);
            let turn = |((a, b), (cos, sin)): ((&mut f32, &mut f32), (&f32, &f32))| {
                let (cos, sin) = (cos * factors[0], sin * factors[1]);
                (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
            };
            if self.heads.settings.interleaved {
                let pairs = row.as_chunks_mut().0.iter_mut().map(|[a, b]| (a, b));
                pairs.zip(cos.iter().zip(sin)).for_each(turn);
            } else {
                let (first, second) = row.split_at_mut(half);
                first.iter_mut().zip(second).zip(cos.iter().zip(sin)).for_each(turn);
            }
        }
    }
}
