//! Packs weights into panels at run time, if they are not stored that way.

use std::ops::Range;

use crate::LANES;

/// The shape of a plain matrix of weights.
#[derive(Clone, Copy, Debug)]
pub struct WeightMatrix {
    /// The number of output channels: GEMM's N.
    pub outputs: usize,
    /// The weights of each output channel: GEMM's K.
    pub depth: usize,
    /// Whether it is `[depth][outputs]` instead of `[outputs][depth]`.
    pub outputs_last: bool,
}

impl WeightMatrix {
    /// Writes the panels of `blocks` to the start of `panels`.
    pub fn pack<T: Copy + Default>(&self, source: &[T], blocks: Range<usize>, panels: &mut [T]) {
        let Self { outputs, depth, outputs_last } = *self;
        for (block, panel) in blocks.zip(panels.as_chunks_mut::<LANES>().0.chunks_mut(depth)) {
            let (first, count) = (block * LANES, LANES.min(outputs - block * LANES));
            for (k, row) in panel.iter_mut().enumerate() {
                *row = [T::default(); LANES];
                if outputs_last {
                    row[..count].copy_from_slice(&source[k * outputs + first..][..count]);
                } else {
                    for (lane, weight) in row[..count].iter_mut().enumerate() {
                        *weight = source[(first + lane) * depth + k];
                    }
                }
            }
        }
    }
}
