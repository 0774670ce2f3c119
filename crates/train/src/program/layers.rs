//! The actions of the layers that work on images: convolutions, batch normalisation and pooling.

use cloister_graph::{Op, ValueId};
use cloister_kernels::training::BatchNorm;
use cloister_kernels::{ImageLayout, LANES};

use super::schedule::{STRETCH_LEN, Timing};
use super::{Builder, NONE, Shard, Task, Tensor, Tile};

impl Builder<'_> {
    pub(super) fn conv(&mut self, id: ValueId) -> Tensor {
        let (x, bias) = (self.as_image(self.network.operand(id, 0)), self.bias(id));
        let y = self.batched(self.network.image(id));
        self.each_shard(id, |this, _, shard| {
            let weights = Tensor::of(shard.tiles[0]);
            this.schedule.each(Task::Conv(shard.blocks()), &[&y], &[&x, &weights, &bias]);
        });
        y
    }

    pub(super) fn conv_gradient(&mut self, id: ValueId, of: ValueId, operand: usize) -> Tensor {
        let layer = self.network.convolution(of, 1).expect("it is a convolution");
        let dy = self.in_form(self.network.operand(id, 0), layer.output);
        if operand == 0 {
            let dx = self.batched(layer.input);
            self.each_shard(of, |this, _, shard| {
                let mut weights = shard.tiles[0];
                if !layer.is_grouped() {
                    let len = layer.input.blocks() * shard.outputs.len() * layer.window.taps();
                    weights = this.tile(len * LANES);
                    this.schedule.prepare(
                        Task::TransposeWeights(shard.blocks()),
                        weights,
                        shard.tiles[0],
                    );
                }
                let task = Task::ConvGradInput(shard.blocks());
                this.schedule.each(task, &[&dx], &[&dy, &Tensor::of(weights)]);
            });
            return dx;
        }
        let gradient = self.sums_of(id);
        if operand == 1 {
            let x = self.as_image(self.network.operand(of, 0));
            self.each_shard(of, |this, index, shard| {
                let task = Task::ConvGradWeight(shard.blocks());
                this.schedule.add_to(gradient.tiles[index], task, &[&x, &dy]);
                this.update_early(id, index, gradient.tiles[index]);
            });
        } else {
            let sums = self.plane_sums(Task::PlaneStats, &[&dy], Timing::AfterBatch);
            self.schedule.once(Timing::AfterBatch, Task::BiasGrad, &gradient.tiles, &[sums]);
        }
        gradient
    }

    /// If `id` is the gradient of a convolution's input, lowers that of its weights first, in a
    /// stretch of its own. The two cost the same, so neighbouring workers then take them in opposite
    /// orders, and reach the next batch normalisation together.
    pub(super) fn hoist_weight_gradient(&mut self, id: ValueId) {
        let network = self.network;
        let Some(&Op::Gradient { of, operand: 0, .. }) = network.graph[id].op() else { return };
        let weights = Op::Gradient { of, operand: 1, is_summed: true };
        let mut next = (id.0..network.is_used.len()).take(3).map(ValueId);
        if let Some(later) = next.find(|&later| network.graph[later].op() == Some(&weights))
            && network.convolution(of, 1).is_some()
        {
            self.lower(later);
            self.schedule.flush();
        }
    }

    pub(super) fn batch_norm(&mut self, id: ValueId) -> Tensor {
        let (operands, image) = (self.network.graph[id].operands(), self.network.image(id));
        let (x, y) = (self.as_image(operands[0]), self.batched(image));
        let [scale, shift, mean, variance] =
            [1, 2, 3, 4].map(|at| self.tensor(operands[at]).tile(0));
        let coefficients = self.tile(image.blocks() * BatchNorm::BLOCKS * LANES);
        let mut sums = NONE;
        if self.is_training && self.network.is_trainable(id) {
            sums = self.plane_sums(Task::PlaneStats, &[&x], Timing::Before);
        }
        let (writes, reads) = ([coefficients, mean, variance], [scale, shift, sums]);
        self.schedule.once(Timing::Before, Task::BatchNormStats, &writes, &reads);
        self.schedule.each(Task::BatchNorm, &[&y], &[&x, &Tensor::of(coefficients)]);
        self.coefficients.insert(id, coefficients);
        y
    }

    /// The input's gradient needs the sums from which those of the scale and the shift come, so the
    /// first of the three to be lowered adds the actions for those two.
    pub(super) fn batch_norm_gradient(
        &mut self,
        id: ValueId,
        of: ValueId,
        operand: usize,
    ) -> Tensor {
        let network = self.network;
        let (x, coefficients) = (self.as_image(network.operand(of, 0)), self.coefficients[&of]);
        let dy = self.in_form(network.operand(id, 0), x.form);
        let reads = [&x, &dy, &Tensor::of(coefficients)];
        if network.is_trainable(of) {
            let is_own = |&later: &usize| matches!(network.graph[ValueId(later)].op(), Some(&Op::Gradient { of: own, operand: 1.., .. }) if own == of);
            let mut writes = vec![coefficients];
            for later in (id.0..network.is_used.len()).filter(is_own).take(2) {
                let gradient = self.sums_of(ValueId(later));
                writes.push(gradient.tile(0));
                self.tensors[later] = Some(gradient);
            }
            let sums = self.plane_sums(Task::BatchNormGradSums, &reads, Timing::Before);
            self.schedule.once(Timing::Before, Task::BatchNormGradParams, &writes, &[sums]);
        }
        if operand > 0 {
            return self.tensor(id);
        }
        let dx = self.batched(x.form);
        self.schedule.each(Task::BatchNormGradInput, &[&dx], &reads);
        dx
    }

    pub(super) fn pool(&mut self, id: ValueId) -> Tensor {
        let (x, y) =
            (self.as_image(self.network.operand(id, 0)), self.batched(self.network.image(id)));
        self.schedule.each(Task::Pool, &[&y], &[&x]);
        y
    }

    pub(super) fn pool_gradient(&mut self, id: ValueId, of: ValueId) -> Tensor {
        let [input, output] = self.network.images(of, 1);
        let operands = self.network.graph[id].operands().iter().zip([output, input, output]);
        let reads = Vec::from_iter(operands.map(|(&x, form)| self.in_form(x, form)));
        let dx = self.batched(input);
        self.schedule.each(Task::PoolGradInput, &[&dx], &Vec::from_iter(&reads));
        dx
    }

    /// Has `task` fill a tile with two sums for each plane of the current layer's output. The tile
    /// is complete for an action with this `timing`.
    fn plane_sums(&mut self, task: Task, reads: &[&Tensor], timing: Timing) -> Tile {
        let each = self.network.image(self.schedule.value).blocks() * 2 * LANES;
        let sums = self.tile(self.schedule.batch * each);
        self.schedule.each(task, &[&Tensor::of(sums)], reads);
        if timing == Timing::Before {
            self.schedule.flush();
        }
        self.schedule.gather(timing, sums, each);
        sums
    }

    pub(super) fn bias(&mut self, layer: ValueId) -> Tensor {
        let bias = self.network.graph[layer].operands().get(2);
        bias.map_or_else(Tensor::absent, |&bias| self.tensor(bias))
    }

    /// Calls `add` for each shard of the weights of `layer`, with its index. If the weights are
    /// larger than the batch's tensors, all micro-batches use one shard before the next is loaded.
    pub(super) fn each_shard(
        &mut self,
        layer: ValueId,
        mut add: impl FnMut(&mut Self, usize, &Shard),
    ) {
        let (network, x) = (self.network, self.network.graph[layer].operands());
        let shards =
            &self.persistent.shards[network.weights(layer).expect("its weights are stored")];
        let len: usize = shards.iter().map(|shard| shard.len).sum();
        if self.schedule.stretch + len > STRETCH_LEN {
            self.schedule.flush();
        }
        let is_whole = |x: &&ValueId| !network.is_shared[x.0] && !self.is_logits(**x);
        let tensors = [x[0], layer];
        let tensors =
            tensors.iter().filter(is_whole).map(|&x| network.image(x).len(ImageLayout::Blocked));
        let is_large = len > STRETCH_LEN.max(self.schedule.batch * tensors.sum::<usize>());
        for (index, shard) in shards.iter().enumerate() {
            add(self, index, shard);
            if is_large {
                self.schedule.flush();
            }
        }
        self.schedule.stretch += len;
    }
}
