//! Brings a batch's examples into their tiles.

use std::time::Instant;

use cloister_graph::TextSet;
use cloister_kernels::LANES;

use super::Pass;
use crate::Error;
use crate::network::TextInput;
use crate::program::Action;

impl Pass<'_> {
    /// The number of examples before this batch, in the run or in the validation.
    pub(super) fn first_position(&self) -> u64 {
        let steps = if self.is_training { self.done } else { 0 };
        (steps * self.settings.batches() + self.batch) * self.settings.batch as u64
    }

    pub(super) fn load(&mut self, action: &Action, tiles: [&mut [f32]; 3]) -> Result<(), Error> {
        let (start, loader, seed) = (Instant::now(), self.loader, self.settings.seed);
        let order = Some(seed).filter(|_| self.is_training && !self.settings.no_shuffle);
        let [inputs, targets, records] =
            tiles.map(|tile| tile.chunks_mut(tile.len() / action.examples.len()));
        let positions = action.examples.clone().map(|at| at as u64);
        let (first, parts) = (self.first_position(), inputs.zip(targets).zip(records));
        self.thread_pool.try_for_each(
            positions.zip(parts),
            |(at, ((input, target), record))| {
                let example =
                    (loader.example(first + at, order), loader.variation(first + at, seed));
                loader.load(example, [input, &mut target[..loader.target_len()], record])
            },
        )?;
        self.totals.loading += start.elapsed();
        Ok(())
    }

    pub(super) fn text_input(
        &mut self,
        action: &Action,
        input: TextInput,
        out: &mut [f32],
        text: &[f32],
    ) {
        let value = &self.network.graph[action.value];
        self.each_example(action, out, |example, out| {
            let [ids, flags] = tokens(text, example, value.len());
            for at in 0..value.len() {
                let number: i64 = match input {
                    TextInput::InputIds => ids[at].into(),
                    TextInput::AttentionMask => (flags[at] != 0).into(),
                    TextInput::TokenTypeIds => (flags[at] == TextSet::SECOND_TEXT).into(),
                    TextInput::PositionIds => at as i64,
                };
                value.dtype.write(bytemuck::cast_slice_mut(out), at, number.into());
            }
        });
    }
}

/// The IDs and the flags of an example of `len` tokens.
pub(super) fn tokens(text: &[f32], example: usize, len: usize) -> [&[i32]; 2] {
    let own = bytemuck::cast_slice(&text[example * (2 * len).next_multiple_of(LANES)..]);
    [&own[..len], &own[len..2 * len]]
}
