//! The arithmetic of each action. Threads divide the outputs among themselves, never the terms of
//! one sum, so their number changes no bit.

mod batch_norm;
mod conv;
mod loss;
mod planewise;

use std::time::{Duration, Instant};

use cloister_kernels::training::Block;
use cloister_kernels::{ImageLayout, ImageShape, Isa, LANES, ThreadPool};
pub(crate) use loss::ScoreSums;

use crate::executor::Operands;
use crate::loader::DataLoader;
use crate::network::{Network, ParameterKind};
use crate::program::{Action, Task};
use crate::{Error, Loss, Settings};

/// Less work than this, in floats, is not worth a second thread.
const MIN_PARALLEL_LEN: usize = 16 << 10;

/// One batch's pass through the network.
pub(crate) struct Pass<'a> {
    pub network: &'a Network,
    pub settings: &'a Settings,
    pub loss: Loss,
    pub loader: &'a DataLoader,
    /// The number of batches before this one: training steps, or batches of the current validation.
    pub done: u64,
    /// `false` during validation.
    pub is_training: bool,
    pub isa: Isa,
    pub thread_pool: &'a mut ThreadPool,
    /// Scratch memory, which the threads divide equally.
    pub scratch: &'a mut [f32],
    pub score_sums: ScoreSums,
    pub loading: Duration,
}

impl Pass<'_> {
    pub fn work(&mut self, action: &Action, [a, b, c, d, e, f]: Operands) -> Result<(), Error> {
        match &action.task {
            Task::LoadBatch => return self.load(action, [a, b, c]),
            Task::Loss => self.loss(action, a, [b, c]),
            Task::Conv(blocks) => self.conv(action, blocks, a, [b, c, d]),
            Task::TransposeWeights(blocks) => self.transpose_weights(action, blocks, a, b),
            Task::ConvGradInput(blocks) => self.conv_grad_input(action, blocks, a, [b, c]),
            Task::ConvGradWeight(blocks) => self.conv_grad_weight(action, blocks, a, [b, c]),
            Task::PlaneStats => self.plane_stats(action, a, b),
            Task::BiasGrad => self.bias_grad(action, a, b),
            Task::BatchNormStats => self.batch_norm_stats(action, [a, b, c], [d, e, f]),
            Task::BatchNorm => self.batch_norm(action, a, [b, c]),
            Task::BatchNormGradSums => self.batch_norm_grad_sums(action, a, [b, c, d]),
            Task::BatchNormGradParams => self.batch_norm_grad_params(action, [a, b, c], d),
            Task::BatchNormGradInput => self.batch_norm_grad_input(action, a, [b, c, d]),
            Task::Planewise => self.planewise(action, a, b),
            Task::PlanewiseGradInput => self.planewise_grad_input(action, a, [b, c, d]),
            Task::Copy(span) => {
                let ([from, to], isa) = (
                    [span.from.0, span.to.0].map(|image| image.len(ImageLayout::Blocked)),
                    self.isa,
                );
                self.in_parts(a, (to, span.len), |example, out| {
                    span.run(isa, &b[example * from..], out)
                });
            }
            Task::OptimizerStep(parameter, blocks) => {
                self.update(*parameter, blocks.end, [a, b, c], d)
            }
        }
        Ok(())
    }

    fn load(
        &mut self,
        action: &Action,
        [input, targets, records]: [&mut [f32]; 3],
    ) -> Result<(), Error> {
        let (start, loader, Settings { batch, seed, no_shuffle, .. }) =
            (Instant::now(), self.loader, self.settings);
        let (first, order) =
            (self.done * *batch as u64, Some(*seed).filter(|_| self.is_training && !no_shuffle));
        let inputs = input.chunks_mut(self.network.shapes[0].len(ImageLayout::Blocked));
        let parts = inputs
            .zip(targets.chunks_mut(loader.target_len()))
            .zip(records.chunks_mut(loader.record_len()));
        self.thread_pool.try_for_each(
            action.examples.clone().zip(parts),
            |(place, ((input, target), record))| {
                let position = first + place as u64;
                let example = (loader.example(position, order), loader.variation(position, *seed));
                loader.load(example, [input, target, record])
            },
        )?;
        self.loading += start.elapsed();
        Ok(())
    }

    fn update(
        &mut self,
        parameter: usize,
        end: usize,
        [values, first, second]: [&mut [f32]; 3],
        gradient: &mut [f32],
    ) {
        let (parameter, mut decay) = (&self.network.parameters[parameter], 0.0);
        let mut rows = 1;
        if let ParameterKind::Weights(depth) = parameter.kind {
            (rows, decay) = (depth, self.settings.weight_decay as f32);
        }
        // The lanes past the last output must stay zero.
        if let Some(used) =
            parameter.outputs.checked_sub((end - 1) * LANES).filter(|&used| used < LANES)
        {
            blocks_mut(gradient).iter_mut().rev().take(rows).for_each(|row| row[used..].fill(0.0));
        }
        let (update, isa, len) = (self.settings.update(self.done), self.isa, MIN_PARALLEL_LEN);
        let (mut first, mut second) = (first.chunks_mut(len), second.chunks_mut(len));
        let parts = values.chunks_mut(len).map(|part| {
            [part, first.next().unwrap_or_default(), second.next().unwrap_or_default()]
        });
        self.thread_pool.for_each(parts.zip(gradient.chunks(len)), |(parts, gradient)| {
            update.apply(isa, decay, gradient, parts)
        });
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
        let each = (out.len() / len)
            .div_ceil(self.thread_pool.threads())
            .max(MIN_PARALLEL_LEN / cost.max(1))
            .max(1);
        self.thread_pool.for_each(out.chunks_mut(each * len).enumerate(), |(share, parts)| {
            parts
                .chunks_mut(len)
                .enumerate()
                .for_each(|(index, part)| work(share * each + index, part));
        });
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
        self.network.images(action.layer, action.examples.len())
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
