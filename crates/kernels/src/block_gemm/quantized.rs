//! The kernel for one panel of quantized weights. Its sums over a block are exact integers.

#![allow(clippy::needless_range_loop)]

use bytemuck::cast_ref;

use super::staging::{OFFSETS, SCALE, SUM};
use super::{Line, PanelOperands, Sums, prefetch_ahead};
use crate::LANES;
use crate::simd::{Block, Kernel, Simd};

/// One in each byte of a lane.
const ONES: i32 = 0x0101_0101;

pub(super) struct QuantizedPanel<'a, const BITS: usize, const MINIMUM: bool, const FACTORS: bool>(
    pub PanelOperands<'a>,
);

/// 32 weights of each of 16 outputs, in registers.
struct Unpacked<S: Simd> {
    /// Two runs of four quads. A quad is four consecutive weights, in the bytes of a lane.
    quads: [[S::Integers; 4]; 2],
    /// The scale, and then the minimum, or else the scale of the second run.
    scales: [S::Vector; 2],
}

impl<const BITS: usize, const MINIMUM: bool, const FACTORS: bool> Kernel
    for QuantizedPanel<'_, BITS, MINIMUM, FACTORS>
{
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let PanelOperands { panel, mut staged, stride, sums } = self.0;
        let (header_lines, groups) = (1 + usize::from(MINIMUM), if FACTORS { 8 } else { 1 });
        let header_lines = header_lines + if FACTORS { 8 } else { 0 };
        for block in panel.chunks_exact(header_lines + groups * 2 * BITS) {
            let (header, quants) = block.split_at(header_lines);
            prefetch_ahead(header);
            for (group, lines) in quants.chunks_exact(2 * BITS).enumerate() {
                prefetch_ahead(lines);
                let inputs = &staged[..sums.len()];
                if S::TILE_PANELS > 1 {
                    let first = Self::unpack(s, header, (group, 0), lines);
                    let second = Self::unpack(s, header, (group, 1), lines);
                    Self::all_rows::<S, 4, 2>(s, (&[first, second], 0), inputs, sums);
                } else {
                    for half in 0..2 {
                        let weights = Self::unpack(s, header, (group, half), lines);
                        Self::all_rows::<S, 2, 1>(s, (&[weights], half), inputs, sums);
                    }
                }
                staged = staged.get(stride..).unwrap_or_default();
            }
        }
    }
}

impl<const BITS: usize, const MINIMUM: bool, const FACTORS: bool>
    QuantizedPanel<'_, BITS, MINIMUM, FACTORS>
{
    /// Whether each run of 16 weights has a scale of its own.
    const TWO_SCALES: bool = FACTORS && !MINIMUM;

    #[inline(always)]
    fn unpack<S: Simd>(
        s: S,
        header: &[Line],
        (group, half): (usize, usize),
        lines: &[Line],
    ) -> Unpacked<S> {
        let lines = &lines[half * BITS..][..BITS];
        let quads = [
            [
                Self::quad(s, lines, 0),
                Self::quad(s, lines, 1),
                Self::quad(s, lines, 2),
                Self::quad(s, lines, 3),
            ],
            [
                Self::quad(s, lines, 4),
                Self::quad(s, lines, 5),
                Self::quad(s, lines, 6),
                Self::quad(s, lines, 7),
            ],
        ];
        let scale = s.load_f16(&header[0].as_chunks().0[half]);
        let second = if MINIMUM { s.load_f16(&header[1].as_chunks().0[half]) } else { scale };
        if !FACTORS {
            return Unpacked { quads, scales: [scale, second] };
        }
        let factors = header[1 + usize::from(MINIMUM) + group].as_chunks().0;
        let second = if MINIMUM { s.sub(s.splat(0.0), second) } else { second };
        let scales =
            [s.mul(scale, s.load_i8(&factors[half])), s.mul(second, s.load_i8(&factors[2 + half]))];
        Unpacked { quads, scales }
    }

    #[inline(always)]
    fn quad<S: Simd>(s: S, lines: &[Line], quad: usize) -> S::Integers {
        if BITS == 8 {
            let bytes = s.load_bytes(&lines[quad]);
            return if S::SIGNED_BYTES { s.xor(bytes, s.splat_i32(ONES << 7)) } else { bytes };
        }
        let low = s.shift(s.load_bytes(&lines[quad % 4]), -4 * (quad / 4) as i32);
        let (low, more) = (s.and(low, s.splat_i32(15 * ONES)), BITS - 4);
        if more == 0 {
            return low;
        }
        let high = s.shift(s.load_bytes(&lines[4 + quad * more / 8]), 4 - (quad * more % 8) as i32);
        s.xor(low, s.and(high, s.splat_i32((((1 << more) - 1) * ONES) << 4)))
    }

    /// Takes `ROWS` rows at a time, so that their chains of additions overlap.
    #[inline(always)]
    fn all_rows<S: Simd, const ROWS: usize, const HALVES: usize>(
        s: S,
        weights: (&[Unpacked<S>; HALVES], usize),
        inputs: &[Block],
        sums: &mut [Sums],
    ) {
        let ((inputs, last_inputs), (sums, last_sums)) = (inputs.as_chunks(), sums.as_chunks_mut());
        for (inputs, sums) in inputs.iter().zip(sums) {
            Self::tile::<S, ROWS, HALVES>(s, weights, inputs, sums);
        }
        for (input, sums) in last_inputs.as_chunks().0.iter().zip(last_sums.as_chunks_mut().0) {
            Self::tile::<S, 1, HALVES>(s, weights, input, sums);
        }
    }

    /// Adds the products of the first or the second run of 16 weights.
    #[inline(always)]
    fn add_run<S: Simd, const ROWS: usize, const HALVES: usize>(
        s: S,
        (weights, run): (&[Unpacked<S>; HALVES], usize),
        inputs: &[Block; ROWS],
        sums: &mut [[S::Integers; HALVES]; ROWS],
    ) {
        let quads = |row: usize| &cast_ref::<_, [[i32; 4]; 4]>(&inputs[row])[run];
        for pair in 0..ROWS.div_ceil(2) {
            let (row, next) = (2 * pair, 2 * pair + 1);
            for half in 0..HALVES {
                let weights = &weights[half].quads[run];
                if next < ROWS {
                    let both = [sums[row][half], sums[next][half]];
                    [sums[row][half], sums[next][half]] =
                        s.dot_quads_of_two::<BITS>(weights, [quads(row), quads(next)], both);
                } else {
                    sums[row][half] = s.dot_quads::<BITS>(weights, quads(row), sums[row][half]);
                }
            }
        }
    }

    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const HALVES: usize>(
        s: S,
        (weights, first_half): (&[Unpacked<S>; HALVES], usize),
        inputs: &[Block; ROWS],
        sums: &mut [Sums; ROWS],
    ) {
        let has_offset = !(MINIMUM || (BITS == 8 && S::SIGNED_BYTES));
        let mut early = [[s.splat_i32(0); HALVES]; ROWS];
        for row in 0..ROWS {
            let words: &[i32; LANES] = cast_ref(&inputs[row]);
            let offset = words[OFFSETS + if Self::TWO_SCALES { 0 } else { 2 }];
            let start = s.splat_i32(if has_offset { offset } else { 0 });
            early[row] = [start; HALVES];
        }
        Self::add_run(s, (weights, 0), inputs, &mut early);
        let mut late = early;
        for row in 0..if Self::TWO_SCALES { ROWS } else { 0 } {
            late[row] = [s.splat_i32(inputs[row][OFFSETS + 1].to_bits() as i32); HALVES];
        }
        Self::add_run(s, (weights, 1), inputs, &mut late);
        for row in 0..ROWS {
            for half in 0..HALVES {
                let (scales, early, late) =
                    (&weights[half].scales, early[row][half], late[row][half]);
                let product = match Self::TWO_SCALES {
                    true => {
                        let early = s.mul(s.to_floats(early), scales[0]);
                        s.mul_add(s.to_floats(late), scales[1], early)
                    }
                    false => s.mul(s.to_floats(late), scales[0]),
                };
                let place = &mut sums[row].0[first_half + half];
                let mut sum = s.mul_add(product, s.splat(inputs[row][SCALE]), s.load(place));
                if MINIMUM {
                    sum = s.mul_add(scales[1], s.splat(inputs[row][SUM]), sum);
                }
                s.store(sum, place);
            }
        }
    }
}
