//! The actions of matrix products, look-ups and attention.

use std::collections::HashSet;

use cloister_graph::{DType, Op, ValueId, strides};
use cloister_kernels::training::MatrixOrder;
use cloister_kernels::{LANES, StridedLoop};

use super::{Builder, Columns, Movement, Shard, StackedMatrices, Task, Tensor};
use crate::network::{Network, ParameterKind, flat};

impl Builder<'_> {
    pub(super) fn dense(&mut self, id: ValueId) -> Tensor {
        let (x, bias) = (self.row_major(self.network.operand(id, 0)), self.bias(id));
        let (is_apart, rows) = (self.is_logits(id), self.network.dense(id).rows);
        let whole = if is_apart { Tensor::absent() } else { self.like(id) };
        self.each_shard(id, |this, _, shard| {
            let y = if is_apart {
                this.batched(flat(rows * shard.outputs.len()))
            } else {
                whole.clone()
            };
            let (weights, outputs) = (this.unpacked(id, shard, false), shard.outputs.clone());
            this.schedule.each(
                Task::Dense(Columns { outputs, is_apart }),
                &[&y],
                &[&x, &weights, &bias],
            );
            if is_apart {
                this.add_logits(shard, y);
            }
        });
        whole
    }

    pub(super) fn dense_gradient(&mut self, id: ValueId, of: ValueId, operand: usize) -> Tensor {
        let (dy, is_apart) = (self.network.operand(id, 0), self.is_logits(of));
        if operand == 2 {
            return self.sum_rows(id, dy);
        }
        let whole = if is_apart { Tensor::absent() } else { self.row_major(dy) };
        let (result, x) = match operand {
            0 => (self.like(id), Tensor::absent()),
            _ => (self.sums_of(id), self.row_major(self.network.operand(of, 0))),
        };
        self.each_shard(of, |this, index, shard| {
            let dy = if is_apart { this.logits_gradient(index, shard) } else { whole.clone() };
            let columns = Columns { outputs: shard.outputs.clone(), is_apart };
            if operand == 0 {
                let weights = this.unpacked(of, shard, true);
                this.schedule.each(Task::DenseGradInput(columns), &[&result], &[&dy, &weights]);
            } else {
                this.schedule.add_to(
                    result.tiles[index],
                    Task::DenseGradWeight(columns),
                    &[&x, &dy],
                );
                this.update_early(id, index, result.tiles[index]);
            }
        });
        result
    }

    /// A shard of the matrix of `layer` as panels of `float32`, or its transpose.
    fn unpacked(&mut self, layer: ValueId, shard: &Shard, transposes: bool) -> Tensor {
        let parameter = self.network.weights(layer).map(|it| &self.network.parameters[it]);
        let Some(parameter) = parameter.filter(|it| transposes || it.packed_as().is_some()) else {
            return Tensor::of(shard.tiles[0]);
        };
        let outputs = shard.len / parameter.depth;
        let depth =
            if transposes { parameter.depth.next_multiple_of(LANES) } else { parameter.depth };
        let tile = self.tile(outputs * depth);
        self.schedule.prepare(Task::Unpack { outputs, transposes }, tile, shard.tiles[0]);
        Tensor::of(tile)
    }

    /// The value `id`, which is the sum over all examples of the rows of `x`.
    pub(super) fn sum_rows(&mut self, id: ValueId, x: ValueId) -> Tensor {
        let (rows, sum) = (self.row_major(x), self.sums_of(id));
        self.schedule.value = x;
        self.schedule.add_to(sum.tile(0), Task::SumRows(self.network.words(id)), &[&rows]);
        sum
    }

    pub(super) fn lookup(&mut self, id: ValueId) -> Tensor {
        let [table, indices] = self.network.table_and_indices(id);
        let (indices, y) = (self.row_major(indices), self.like(id));
        if self.is_sharded(table) {
            self.each_shard(id, |this, _, shard| {
                let rows = this.unpacked(id, shard, false);
                this.schedule.each(Task::Lookup(shard.outputs.clone()), &[&y], &[&rows, &indices]);
            });
        } else {
            let (rows, table) = (0..self.network.graph[table].shape[1], self.row_major(table));
            self.schedule.each(Task::Lookup(rows), &[&y], &[&table, &indices]);
        }
        y
    }

    pub(super) fn lookup_gradient(&mut self, id: ValueId, of: ValueId) -> Tensor {
        let [table, indices] = self.network.table_and_indices(of);
        let [dy, indices] = [self.network.operand(id, 0), indices].map(|x| self.row_major(x));
        let is_shared = self.network.is_shared[id.0];
        let gradient = if is_shared { self.sums_of(id) } else { self.like(id) };
        let all = || Task::LookupGradient(0..self.network.graph[table].shape[1]);
        if self.is_sharded(table) {
            self.each_shard(of, |this, index, shard| {
                let task = Task::LookupGradient(shard.outputs.clone());
                this.schedule.add_to(gradient.tiles[index], task, &[&dy, &indices]);
                this.update_early(id, index, gradient.tiles[index]);
            });
        } else if is_shared {
            self.schedule.add_to(gradient.tile(0), all(), &[&dy, &indices]);
        } else {
            self.schedule.each(all(), &[&gradient], &[&dy, &indices]);
        }
        gradient
    }

    fn is_sharded(&self, table: ValueId) -> bool {
        let kind = self.network.parameter(table).map(|it| self.network.parameters[it].kind);
        matches!(kind, Some(ParameterKind::Table | ParameterKind::Blocks(_)))
    }

    pub(super) fn matmul(&mut self, id: ValueId) -> Tensor {
        let graph = &self.network.graph;
        let stacks = [0, 1].map(|at| {
            let x = self.network.operand(id, at);
            let (order, stride) =
                (MatrixOrder::Rows(graph[x].shape[2]), strides(&graph[x].shape)[0]);
            let own = StackedMatrices { source: x, start: 0, stride: stride as usize, order };
            stacked(self.network, x).filter(|_| self.absorbed.contains(&x)).unwrap_or(own)
        });
        let ([left, right], y) = (stacks.map(|it| self.row_major(it.source)), self.like(id));
        self.schedule.each(Task::MatMul(Box::new(stacks)), &[&y], &[&left, &right]);
        y
    }

    pub(super) fn attention(&mut self, id: ValueId) -> Tensor {
        let value = &self.network.graph[id];
        let Some(Op::CausalAttention(attention)) = value.op() else { unreachable!("it attends") };
        let reads = Vec::from_iter(value.operands().iter().map(|&x| self.row_major(x)));
        let (by_heads, y) = (self.like(id), self.like(id));
        self.schedule.each(Task::Attention, &[&by_heads], &Vec::from_iter(&reads));
        let (&[batch, len, width], heads) = (&value.shape[..], attention.heads) else {
            unreachable!("it has three axes")
        };
        let (shape, own) =
            ([batch, len, heads, width / heads], strides(&[batch, heads, len, width / heads]));
        let strided =
            StridedLoop::new(&shape, (0, &[own[0], own[2], own[1], 1]), (0, &strides(&shape)));
        let movement = Movement { strided, source_stride: self.network.stride(id), clears: false };
        self.schedule.each(Task::Move(Box::new(movement)), &[&y], &[&by_heads]);
        y
    }

    pub(super) fn attention_gradient(&mut self, id: ValueId) -> Tensor {
        let operands = self.network.graph[id].operands();
        let reads = operands[1..].iter().chain(&operands[..1]).map(|&x| self.row_major(x));
        let (reads, gradients) = (Vec::from_iter(reads), self.like(id));
        self.schedule.each(Task::AttentionGradient, &[&gradients], &Vec::from_iter(&reads));
        gradients
    }
}

/// The views that need no copy, since only products use them and those can read them in place.
pub(super) fn absorbed_views(network: &Network) -> HashSet<ValueId> {
    let graph = &network.graph;
    let is_product = |user: &Option<ValueId>| {
        user.is_some_and(|user| {
            let has_depth = || !graph[network.operand(user, 0)].is_empty();
            graph[user].op() == Some(&Op::MatMul)
                && graph[user].dtype == DType::Float32
                && has_depth()
        })
    };
    let users = graph.users().into_iter().zip((0..).map(ValueId));
    let absorbed =
        users.filter(|(users, id)| users.iter().all(is_product) && stacked(network, *id).is_some());
    absorbed.map(|(_, id)| id).collect()
}

fn stacked(network: &Network, view: ValueId) -> Option<StackedMatrices> {
    let value = &network.graph[view];
    let (&Op::View { start, strides }, 3) = (value.op()?, value.shape.len()) else { return None };
    let order = match (strides[0], strides[1], strides[2]) {
        (0.., rows @ 0.., 1) => MatrixOrder::Rows(rows as usize),
        (0.., 1, columns @ 0..) => MatrixOrder::Columns(columns as usize),
        _ => return None,
    };
    Some(StackedMatrices { source: value.operands()[0], start, stride: strides[0] as usize, order })
}
