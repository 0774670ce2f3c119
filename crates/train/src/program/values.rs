//! Chooses the actions for each value, and has those for element-wise functions and for movement.

use cloister_graph::{Binary, DType, Op, Source, ValueId, strides};
use cloister_kernels::training::RangeCopy;
use cloister_kernels::{ImageLayout, StridedLoop};

use super::schedule::Timing;
use super::{Builder, Movement, Task, Tensor};
use crate::network::image;

impl Builder<'_> {
    pub(super) fn lower(&mut self, id: ValueId) {
        let network = self.network;
        let (value, x) = (&network.graph[id], network.graph[id].operands());
        let is_sum = network.is_batch_sum(id);
        self.follows_sum[id.0] = is_sum || x.iter().any(|x| self.follows_sum[x.0]);
        self.schedule.value = id;
        self.schedule.timing = match (network.is_shared[id.0] && !is_sum, self.follows_sum[id.0]) {
            (false, _) => Timing::EachExample,
            (true, false) => Timing::Before,
            (true, true) => Timing::AfterSums,
        };
        let is_float = value.dtype == DType::Float32;
        self.tensors[id.0] = Some(match (&value.source, value.op()) {
            (_, Some(Op::Reshape)) => return,
            // It is an input, or has been computed together with an earlier value.
            _ if self.tensors[id.0].is_some() => return,
            (Source::Stored { .. }, _) => {
                let shards = network.parameter(id).map(|it| &self.persistent.shards[it][..]);
                Tensor::shared(shards.unwrap_or_default().iter().map(|it| it.tiles[0]).collect())
            }
            (_, Some(&Op::Gradient { of, operand, .. })) => {
                self.schedule.value = of;
                self.gradient(id, of, operand)
            }
            (_, Some(Op::Conv { .. })) if network.convolution(id, 1).is_some() => self.conv(id),
            (_, Some(Op::Conv { .. } | Op::Linear)) => self.dense(id),
            (_, Some(Op::BatchNorm { .. })) => self.batch_norm(id),
            (_, Some(Op::Pool { .. })) => self.pool(id),
            (_, Some(Op::Gather | Op::Embedding)) if is_float => self.lookup(id),
            (_, Some(Op::MatMul)) if is_float && !network.graph[x[0]].is_empty() => self.matmul(id),
            (_, Some(Op::CausalAttention(_))) => self.attention(id),
            (_, Some(Op::BatchSum)) => self.sum_rows(id, x[0]),
            (_, Some(&Op::Dropout { ratio })) => {
                self.dropouts.insert(id, self.dropouts.len() as u64);
                if self.is_training { self.dropout(id, ratio, x[0]) } else { self.tensor(x[0]) }
            }
            (_, Some(&Op::Unary(function))) if is_float => {
                self.element_wise(id, Task::Map(function), x)
            }
            (_, Some(&Op::Binary(function))) if is_float => self.binary(id, function, [x[0], x[1]]),
            (_, Some(&Op::View { start, ref strides })) => self.view(id, (start, strides)),
            (_, Some(&Op::Concat { axis })) => self.concat(id, axis),
            _ => self.compute(id),
        });
    }

    /// The actions of an [`Op::Gradient`].
    fn gradient(&mut self, id: ValueId, of: ValueId, operand: usize) -> Tensor {
        let network = self.network;
        let x = network.graph[id].operands();
        match *network.graph[of].op().expect("it is computed") {
            Op::Conv { .. } if network.convolution(of, 1).is_some() => {
                self.conv_gradient(id, of, operand)
            }
            Op::Conv { .. } | Op::Linear => self.dense_gradient(id, of, operand),
            Op::BatchNorm { .. } => self.batch_norm_gradient(id, of, operand),
            Op::Pool { .. } => self.pool_gradient(id, of),
            Op::Gather | Op::Embedding => self.lookup_gradient(id, of),
            Op::CausalAttention(_) => self.attention_gradient(id),
            Op::Dropout { ratio } => self.dropout(of, ratio, x[0]),
            Op::Unary(function) => self.element_wise(id, Task::MapGradient(function), x),
            Op::View { start, strides: own } => {
                // In the order of the destination, a transposition finds its fast loop.
                let (shape, from) =
                    (&network.graph[x[0]].shape, strides(&network.graph[x[0]].shape));
                let mut axes = Vec::from_iter(0..shape.len());
                axes.sort_by_key(|&axis| std::cmp::Reverse(own[axis].unsigned_abs()));
                let [from, to] =
                    [from, own].map(|it| Vec::from_iter(axes.iter().map(|&axis| it[axis])));
                let shape = Vec::from_iter(axes.iter().map(|&axis| shape[axis]));
                let clears = network.graph[x[0]].len() < network.graph[id].len();
                let dx = self.like(id);
                self.movement(
                    &dx,
                    x[0],
                    StridedLoop::new(&shape, (0, &from), (start, &to)),
                    clears,
                );
                dx
            }
            _ => unreachable!("its rule is written in other primitives"),
        }
    }

    fn compute(&mut self, id: ValueId) -> Tensor {
        let operands = self.network.graph[id].operands().iter().map(|&x| self.row_major(x));
        let (operands, y) = (Vec::from_iter(operands), self.like(id));
        self.schedule.each(Task::Compute, &[&y], &Vec::from_iter(&operands));
        y
    }

    /// Runs `task` in the layout of an operand that is an image, if there is one.
    fn element_wise(&mut self, id: ValueId, task: Task, operands: &[ValueId]) -> Tensor {
        let blocked = operands.iter().rev().map(|&x| self.tensor(x)).find(|it| !it.is_row_major());
        let y = match blocked {
            Some(Tensor { form, .. }) => self.batched(form),
            None => self.like(id),
        };
        let operands = Vec::from_iter(operands.iter().map(|&x| self.in_form(x, y.form)));
        self.schedule.each(task, &[&y], &Vec::from_iter(&operands));
        y
    }

    fn binary(&mut self, id: ValueId, function: Binary, x: [ValueId; 2]) -> Tensor {
        let (graph, is_shared) = (&self.network.graph, &self.network.is_shared);
        let is_number = x.map(|x| graph[x].len() == 1 && is_shared[x.0]);
        let is_alike =
            x.map(|x| graph[x].len() == graph[id].len() && is_shared[x.0] == is_shared[id.0]);
        let is_simple = matches!(function, Binary::Add | Binary::Sub | Binary::Mul | Binary::Div);
        if is_simple && (0..2).all(|at| is_alike[at] || is_number[at]) {
            self.element_wise(id, Task::Zip(function, is_alike.map(|it| !it)), &x)
        } else {
            self.compute(id)
        }
    }

    fn dropout(&mut self, layer: ValueId, ratio: f32, x: ValueId) -> Tensor {
        let (x, y) = (self.row_major(x), self.like(x));
        self.schedule.each(Task::Dropout(ratio, self.dropouts[&layer]), &[&y], &[&x]);
        y
    }

    fn view(&mut self, id: ValueId, source: (usize, &[isize])) -> Tensor {
        let (value, x) = (&self.network.graph[id], self.network.operand(id, 0));
        if self.absorbed.contains(&id) {
            return Tensor::absent();
        }
        let strided = StridedLoop::new(&value.shape, source, (0, &strides(&value.shape)));
        let from = self.tensor(x);
        if let (Some((range, _)), Some(form)) = (strided.as_contiguous(), image(&value.shape))
            && !from.is_row_major()
            && form.pixels() == from.form.pixels()
        {
            let y = self.batched(form);
            let (from_place, len) = ((from.form, range.start), range.len());
            let copy = RangeCopy { from: from_place, to: (form, 0), len };
            self.schedule.each(Task::Copy(Box::new(copy)), &[&y], &[&from]);
            return y;
        }
        let y = self.like(id);
        self.movement(&y, x, strided, false);
        y
    }

    fn concat(&mut self, id: ValueId, axis: usize) -> Tensor {
        let graph = &self.network.graph;
        let (parts, mut start) = (graph[id].operands(), 0);
        let is_of_channels = axis == 1
            && parts.iter().all(|part| !self.network.is_shared[part.0])
            && parts.iter().any(|&part| !self.tensor(part).is_row_major());
        if let Some(form) = image(&graph[id].shape).filter(|_| is_of_channels) {
            let y = self.batched(form);
            for &part in parts {
                let from = self.as_image(part);
                let len = from.form.len(ImageLayout::Plain);
                let copy = RangeCopy { from: (from.form, 0), to: (form, start), len };
                self.schedule.each(Task::Copy(Box::new(copy)), &[&y], &[&from]);
                start += len;
            }
            return y;
        }
        let (y, to) = (self.like(id), strides(&graph[id].shape));
        for &part in parts {
            let shape = &graph[part].shape;
            self.movement(
                &y,
                part,
                StridedLoop::new(shape, (0, &strides(shape)), (start, &to)),
                false,
            );
            start += shape[axis] * to[axis] as usize;
        }
        y
    }

    fn movement(&mut self, to: &Tensor, x: ValueId, strided: StridedLoop, clears: bool) {
        let movement = Movement { strided, source_stride: self.network.stride(x), clears };
        let from = self.row_major(x);
        self.schedule.each(Task::Move(Box::new(movement)), &[to], &[&from]);
    }
}
