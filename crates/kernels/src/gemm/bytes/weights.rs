//! Packs stored 8-bit weights into quads, and computes what corrects their sums.

use super::RUN_QUADS;
use crate::simd::{QuadRun, Simd};
use crate::{LANES, QuantizedWeights, WeightRange};

/// One in each byte of a run of inputs.
const ONES: [i32; RUN_QUADS] = [0x0101_0101; RUN_QUADS];

/// Some panels, in the form that [`Simd::accumulate_quads`] takes.
pub(super) struct PackedWeights<'a> {
    /// Laid out as `[block][tap][run]`. Weights of zero fill up the last run.
    pub runs: &'a mut [QuadRun],
    /// One for each block.
    pub corrections: &'a mut [[[i32; LANES]; 2]],
}

/// Among a block's corrections: what is added to each sum, and the factor of a pixel's own sum.
pub(super) const OFFSET: usize = 0;
pub(super) const FACTOR: usize = 1;

impl<'a> PackedWeights<'a> {
    /// Packs `blocks` panels into `staged`, for inputs with the zero point `input_zero`.
    #[inline(always)]
    pub fn new<S: Simd>(
        s: S,
        weights: &QuantizedWeights,
        blocks: usize,
        input_zero: i8,
        staged: &'a mut [i32],
    ) -> Self {
        let &QuantizedWeights { bytes, signed, zero_points, channels, taps } = weights;
        let (corrections, runs) = staged.as_chunks_mut().0.split_at_mut(2 * blocks);
        let (corrections, len) = (corrections.as_chunks_mut().0, channels.div_ceil(LANES));
        let runs = &mut runs.as_chunks_mut().0[..blocks * taps * len];
        // What takes each weight into the range that the set multiplies.
        let moved: i32 = match (signed, S::SIGNED_BYTES) {
            _ if takes_seven_bits::<S>() => 64,
            (true, false) => 128,
            (false, true) => -128,
            _ => 0,
        };

        for (block, corrections) in corrections.iter_mut().enumerate() {
            let panel = &bytes.as_chunks().0[block * channels * taps..][..channels * taps];
            let mut sums = s.splat_i32(0);
            for tap in 0..taps {
                let runs = &mut runs[(block * taps + tap) * len..][..len];
                for (run, rows) in runs.iter_mut().zip(panel.chunks(LANES * taps)) {
                    let mut gathered;
                    let rows = match rows.first_chunk() {
                        Some(rows) if taps == 1 => rows,
                        _ => {
                            gathered = [[-moved as u8; LANES]; LANES];
                            for (to, taps) in gathered.iter_mut().zip(rows.chunks_exact(taps)) {
                                *to = taps[tap];
                            }
                            &gathered
                        }
                    };
                    sums = s.add_i32(sums, pack(s, rows, moved as u8, run));
                }
            }
            let offsets = s.mul_i32(sums, s.splat_i32(-i32::from(input_zero)));
            s.store_i32(offsets, &mut corrections[OFFSET]);
            let zero_points = &zero_points[block * LANES..][..LANES];
            for (factor, &zero_point) in corrections[FACTOR].iter_mut().zip(zero_points) {
                *factor = -(i32::from(crate::quantized::narrow(zero_point)) + moved);
            }
        }
        Self { runs, corrections }
    }

    /// Adds a value for each output channel to the sums.
    #[inline(always)]
    pub fn add_bias(&mut self, bias: &[i32]) {
        for (corrections, bias) in self.corrections.iter_mut().zip(bias.as_chunks::<LANES>().0) {
            for (offset, &bias) in corrections[OFFSET].iter_mut().zip(bias) {
                *offset = offset.wrapping_add(bias);
            }
        }
    }

    /// A pixel's sum is over all its channels, so only one part of a layer may use it.
    #[inline(always)]
    pub fn drop_pixel_sums(&mut self) {
        for corrections in &mut *self.corrections {
            corrections[FACTOR] = [0; LANES];
        }
    }

    /// `count` of the panels, from `first` on.
    #[inline(always)]
    pub fn part(&mut self, first: usize, count: usize) -> PackedWeights<'_> {
        let len = self.runs.len() / self.corrections.len();
        PackedWeights {
            runs: &mut self.runs[first * len..][..count * len],
            corrections: &mut self.corrections[first..][..count],
        }
    }
}

/// Packs the rows of 16 input channels into `run`, and returns the sum of each output's weights.
#[inline(always)]
fn pack<S: Simd>(s: S, rows: &[[u8; LANES]; LANES], moved: u8, run: &mut QuadRun) -> S::Integers {
    let mut quads = [s.splat_i32(0); 4];
    for (quads, rows) in quads.iter_mut().zip(rows.as_chunks().0) {
        *quads = s.move_bytes(s.interleave_quads(rows), moved);
    }
    for (quads, to) in s.arrange_quads(quads).into_iter().zip(run) {
        s.store_i32(quads, to);
    }
    match takes_seven_bits::<S>() {
        // With inputs of one, nothing saturates.
        true => s.dot_quads::<4>(&quads, &ONES, s.splat_i32(0)),
        false => s.dot_quads::<8>(&quads, &ONES, s.splat_i32(0)),
    }
}

#[inline(always)]
fn takes_seven_bits<S: Simd>() -> bool {
    matches!(S::BYTE_DOT, Some(WeightRange::SevenBits))
}
