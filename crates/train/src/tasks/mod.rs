//! The arithmetic of each action. Threads divide the outputs among themselves, never the terms of
//! one sum, so their number changes no bit.

mod attention;
mod batch_norm;
mod conv;
mod elementwise;
mod exchange;
mod loading;
mod lookup;
mod loss;
mod optimizer;
mod primitives;
mod products;
mod tokens;
mod unpacking;

use std::time::Duration;

use cloister_graph::{ValueId, View};
use cloister_kernels::training::{Block, MatMul};
use cloister_kernels::{ImageLayout, ImageShape, Isa, LANES, ThreadPool};
pub(crate) use exchange::exchange;
pub(crate) use loss::ScoreSums;

use crate::executor::{Reads, Writes};
use crate::loader::DataLoader;
use crate::network::Network;
use crate::program::{Action, PersistentTiles, Task};
use crate::{Error, Loss, Settings};

/// Less work than this, in floats, is not worth a second thread.
const MIN_PARALLEL_LEN: usize = 16 << 10;

/// The passes through the network of one step, or of one validation.
pub(crate) struct Pass<'a> {
    pub network: &'a Network,
    pub persistent: &'a PersistentTiles,
    pub settings: &'a Settings,
    pub loss: Loss,
    pub loader: &'a DataLoader,
    /// The number of training steps before this one.
    pub done: u64,
    /// The number of batches before this one, in its step or its validation.
    pub batch: u64,
    /// `false` during validation.
    pub is_training: bool,
    pub isa: Isa,
    pub thread_pool: &'a mut ThreadPool,
    /// Scratch memory, which the threads divide equally.
    pub scratch: &'a mut [f32],
    pub totals: Totals,
}

/// What the actions of a step add up.
#[derive(Default)]
pub(crate) struct Totals {
    pub scores: ScoreSums,
    pub loading: Duration,
    /// The sum of the squares of the gradient.
    squares: f64,
    /// Whether an index was out of range. The step goes on, since stopping would tell the host, but
    /// its loss is NaN.
    is_faulty: bool,
}

/// The floats of scratch memory that each thread needs for `action`.
pub(crate) fn scratch_len(network: &Network, action: &Action) -> usize {
    match action.task {
        Task::Conv(_) | Task::ConvGradInput(_) => {
            let layer = network.convolution(action.value, action.examples.len());
            layer.map_or(0, |layer| layer.scratch_len().max(layer.transposed().scratch_len()))
        }
        Task::Dense(_) | Task::MatMul(_) => MatMul::SCRATCH_LEN,
        Task::Attention => attention::Heads::of(network, action.value).scratch_len(),
        Task::TokenStats(ref columns) => columns.len(),
        _ => 0,
    }
}

impl Pass<'_> {
    pub fn work(&mut self, action: &Action, writes: Writes, reads: Reads) -> Result<(), Error> {
        let ([out, second, third], [a, b, c, ..]) = (writes, reads);
        match &action.task {
            Task::LoadBatch => return self.load(action, [out, second, third]),
            Task::TextInput(input) => self.text_input(action, *input, out, a),
            Task::Loss => self.loss(action, [out, second], [a, b]),
            Task::TokenStats(columns) => self.token_stats(action, columns, out, [a, b]),
            Task::TokenLoss => self.token_loss(action, out, [a, b]),
            Task::TokenGradient(columns) => self.token_gradient(action, columns, out, [a, b]),
            Task::Score => self.score(a),

            Task::Conv(blocks) => self.conv(action, blocks, out, [a, b, c]),
            Task::TransposeWeights(blocks) => self.transpose_weights(action, blocks, out, a),
            Task::ConvGradInput(blocks) => self.conv_grad_input(action, blocks, out, [a, b]),
            Task::ConvGradWeight(blocks) => self.conv_grad_weight(action, blocks, out, [a, b]),
            Task::PlaneStats => self.plane_stats(action, out, a),
            Task::BiasGrad => self.bias_grad(action, out, a),
            Task::BatchNormStats => self.batch_norm_stats(action, [out, second, third], [a, b, c]),
            Task::BatchNorm => self.batch_norm(action, out, [a, b]),
            Task::BatchNormGradSums => self.batch_norm_grad_sums(action, out, [a, b, c]),
            Task::BatchNormGradParams => {
                self.batch_norm_grad_params(action, [out, second, third], a)
            }
            Task::BatchNormGradInput => self.batch_norm_grad_input(action, out, [a, b, c]),
            Task::Pool => self.pool(action, out, a),
            Task::PoolGradInput => self.pool_grad_input(action, out, [a, b, c]),

            &Task::Unpack { outputs, transposes } => {
                self.unpack(action, (outputs, transposes), out, a)
            }
            Task::Dense(columns) => self.dense(action, columns, out, [a, b, c]),
            Task::DenseGradInput(columns) => self.dense_grad_input(action, columns, out, [a, b]),
            Task::DenseGradWeight(columns) => self.dense_grad_weight(action, columns, out, [a, b]),
            Task::SumRows(width) => self.sum_rows(action, *width, out, a),
            Task::Lookup(rows) => self.lookup(action, rows, out, [a, b]),
            Task::LookupGradient(rows) => self.lookup_gradient(action, rows, out, [a, b]),
            Task::MatMul(stacks) => self.matmul(action, stacks, out, [a, b]),
            Task::Attention | Task::AttentionGradient => self.attention(action, out, reads),

            Task::Map(function) => self.map(*function, out, a),
            Task::MapGradient(function) => self.map_gradient(*function, out, [a, b]),
            Task::Zip(function, is_number) => self.zip(*function, *is_number, out, [a, b]),
            Task::Dropout(ratio, nth) => self.dropout(action, (*ratio, *nth), out, a),
            Task::Compute => self.compute(action, out, [a, b, c]),
            Task::Relayout(forms) => self.relayout(**forms, out, a),
            Task::Copy(copy) => {
                let [from, to] = [copy.from.0, copy.to.0].map(|it| it.len(ImageLayout::Blocked));
                self.in_parts(out, (to, copy.len), |example, out| {
                    copy.run(&a[example * from..], out)
                });
            }
            Task::Move(movement) => self.movement(action, movement, out, a),

            Task::Norm(parameter, shard) => self.add_to_norm(*parameter, *shard, a),
            Task::OptimizerStep(parameter, shard) => {
                self.update(*parameter, *shard, [out, second, third], a)
            }
            Task::Exchange(_) => unreachable!("it is not arithmetic"),
        }
        Ok(())
    }

    /// Whether `action` has the first terms of a sum over the step's examples.
    fn starts_sum(&self, action: &Action) -> bool {
        self.network.is_shared[action.value.0] || (self.batch == 0 && action.examples.start == 0)
    }

    /// One example's part of a tile that has `x` in row-major order.
    fn view<'t>(network: &'t Network, x: ValueId, tile: &'t [f32], example: usize) -> View<'t> {
        let value = &network.graph[x];
        let bytes = bytemuck::cast_slice(&tile[example * network.stride(x)..]);
        View {
            dtype: value.dtype,
            shape: &value.shape,
            bytes: &bytes[..value.len() * value.dtype.size()],
        }
    }

    /// Calls `work` in parallel on each `len` floats of `out`. Each thread takes adjacent parts,
    /// which an earlier action has probably left in its cache. `cost` is the number of floats that
    /// one part reads.
    fn in_parts(
        &mut self,
        out: &mut [f32],
        (len, cost): (usize, usize),
        work: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        self.with_scratch(out, (len, cost), |index, part, _| work(index, part));
    }

    /// Like [`Self::in_parts`], and `work` gets its thread's scratch memory too.
    fn with_scratch(
        &mut self,
        out: &mut [f32],
        (len, cost): (usize, usize),
        work: impl Fn(usize, &mut [f32], &mut [f32]) + Sync,
    ) {
        if out.is_empty() {
            return;
        }
        let threads = self.thread_pool.threads();
        let each = out.len().div_ceil(len).div_ceil(threads).max(MIN_PARALLEL_LEN / cost.max(1));
        let scratch = self.scratch.chunks_mut(self.scratch.len() / threads);
        let shares = out.chunks_mut(each * len).zip(scratch).enumerate();
        self.thread_pool.for_each(shares, |(share, (parts, scratch))| {
            for (index, part) in parts.chunks_mut(len).enumerate() {
                work(share * each + index, part, scratch);
            }
        });
    }

    /// Calls `work` in parallel on each example's part of `out`.
    fn each_example(
        &mut self,
        action: &Action,
        out: &mut [f32],
        work: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let len = out.len() / action.examples.len();
        self.in_parts(out, (len, len), work);
    }

    fn each_plane(
        &mut self,
        out: &mut [f32],
        image: ImageShape,
        work: impl Fn(usize, &mut [Block]) + Sync,
    ) {
        let len = image.plane_stride() * LANES;
        self.in_parts(out, (len, len), |index, plane| {
            work(index, &mut blocks_mut(plane)[..image.pixels()])
        });
    }

    fn images(&self, action: &Action) -> [ImageShape; 2] {
        self.network.images(action.value, action.examples.len())
    }
}

fn blocks(floats: &[f32]) -> &[Block] {
    floats.as_chunks().0
}

fn blocks_mut(floats: &mut [f32]) -> &mut [Block] {
    floats.as_chunks_mut().0
}

/// Plane `index` of a tensor. It is empty if the operand is absent.
fn plane(floats: &[f32], image: ImageShape, index: usize) -> &[Block] {
    if floats.is_empty() {
        &[]
    } else {
        &blocks(floats)[index * image.plane_stride()..][..image.pixels()]
    }
}
