//! The arithmetic of each action. Threads share out results, never the terms of one sum.

mod loss;
mod maps;
mod normalization;
mod products;

use std::time::{Duration, Instant};

use cloister_kernels::training::Block;
use cloister_kernels::{ImageLayout, ImageShape, Isa, LANES, ThreadPool};
pub(crate) use loss::Tally;

use crate::feed::Feed;
use crate::machine::Operands;
use crate::network::{Network, Role};
use crate::program::{Action, Task};
use crate::{Error, Loss, Settings};

/// Less work than this, in floats, is not worth a second thread.
const LEAST_SHARED: usize = 16 << 10;

/// One batch.
pub(crate) struct Pass<'a> {
    pub network: &'a Network,
    pub settings: &'a Settings,
    pub loss: Loss,
    pub feed: &'a Feed,
    /// Batches before this one: steps, or those of a validation.
    pub done: u64,
    pub learns: bool,
    pub isa: Isa,
    pub thread_pool: &'a mut ThreadPool,
    /// An equal part for each thread.
    pub scratch: &'a mut [f32],
    pub tally: Tally,
    pub loading: Duration,
}

impl Pass<'_> {
    pub fn work(&mut self, action: &Action, [a, b, c, d, e, f]: Operands) -> Result<(), Error> {
        match &action.task {
            Task::Load => return self.load(action, [a, b, c]),
            Task::Judge => self.judge(action, a, [b, c]),
            Task::Multiply(blocks) => self.multiply(action, blocks, a, [b, c, d]),
            Task::Transpose(blocks) => self.transpose(action, blocks, a, b),
            Task::MultiplyBack(blocks) => self.multiply_back(action, blocks, a, [b, c]),
            Task::Gradient(blocks) => self.gradient(action, blocks, a, [b, c]),
            Task::Measure => self.measure(action, a, b),
            Task::Total => self.total(action, a, b),
            Task::Settle => self.settle(action, [a, b, c], [d, e, f]),
            Task::Normalize => self.normalize(action, a, [b, c]),
            Task::Tally => self.tally(action, a, [b, c, d]),
            Task::Share => self.share(action, [a, b, c], d),
            Task::NormalizeBack => self.normalize_back(action, a, [b, c, d]),
            Task::Map => self.map(action, a, b),
            Task::MapBack => self.map_back(action, a, [b, c, d]),
            Task::Copy(span) => {
                let ([from, to], isa) = (
                    [span.from.0, span.to.0].map(|image| image.len(ImageLayout::Blocked)),
                    self.isa,
                );
                self.in_parts(a, (to, span.len), |example, out| {
                    span.run(isa, &b[example * from..], out)
                });
            }
            Task::Update(parameter, blocks) => self.update(*parameter, blocks.end, [a, b, c], d),
        }
        Ok(())
    }

    fn load(
        &mut self,
        action: &Action,
        [input, targets, records]: [&mut [f32]; 3],
    ) -> Result<(), Error> {
        let (start, feed, Settings { batch, seed, no_shuffle, .. }) =
            (Instant::now(), self.feed, self.settings);
        let (first, seed) =
            (self.done * *batch as u64, Some(*seed).filter(|_| self.learns && !no_shuffle));
        let inputs = input.chunks_mut(self.network.shapes[0].len(ImageLayout::Blocked));
        let parts = inputs
            .zip(targets.chunks_mut(feed.target_len()))
            .zip(records.chunks_mut(feed.record_len()));
        self.thread_pool.try_for_each(
            action.examples.clone().zip(parts),
            |(place, ((input, target), record))| {
                feed.load(feed.example(first + place as u64, seed), [input, target, record])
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
        if let Role::Weights(depth) = parameter.role {
            (rows, decay) = (depth, self.settings.weight_decay as f32);
        }
        // The lanes past the last output must stay zero.
        if let Some(used) =
            parameter.outputs.checked_sub((end - 1) * LANES).filter(|&used| used < LANES)
        {
            blocks_mut(gradient).iter_mut().rev().take(rows).for_each(|row| row[used..].fill(0.0));
        }
        let (update, isa, len) = (self.settings.update(self.done), self.isa, LEAST_SHARED);
        let (mut first, mut second) = (first.chunks_mut(len), second.chunks_mut(len));
        let parts = values.chunks_mut(len).map(|part| {
            [part, first.next().unwrap_or_default(), second.next().unwrap_or_default()]
        });
        self.thread_pool.for_each(parts.zip(gradient.chunks(len)), |(parts, gradient)| {
            update.apply(isa, decay, gradient, parts)
        });
    }

    /// Does `work` on each `len` floats of `out`. Each thread takes neighbours, which an earlier
    /// action has likely left in its cache. `cost` is the floats that one part reads.
    fn in_parts(
        &mut self,
        out: &mut [f32],
        (len, cost): (usize, usize),
        work: impl Fn(usize, &mut [f32]) + Sync,
    ) {
        let each = (out.len() / len)
            .div_ceil(self.thread_pool.threads())
            .max(LEAST_SHARED / cost.max(1))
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

/// Empty for an operand that is not given.
fn plane(floats: &[f32], image: ImageShape, index: usize) -> &[Block] {
    if floats.is_empty() {
        &[]
    } else {
        &blocks(floats)[index * image.plane_stride()..][..image.pixels()]
    }
}
