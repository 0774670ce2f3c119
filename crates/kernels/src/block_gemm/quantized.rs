//! The kernel for one panel of quantized weights. Its sums over a block are exact integers.

#![allow(clippy::needless_range_loop)]

use bytemuck::cast_ref;

use super::staging::{OFFSETS, SCALE, SUM};
use super::{Line, PanelOperands, Sums, prefetch_ahead};
use crate::LANES;
use crate::simd::{Block, Kernel, QuadRun, Simd, WeightRange};

/// One in each byte of a lane.
const ONES: i32 = 0x0101_0101;

pub(super) struct QuantizedPanel<'a, const BITS: usize, const MINIMUM: bool, const FACTORS: bool>(
    pub PanelOperands<'a>,
);

/// The rows of a tile whose weights are read from memory.
const STAGED_ROWS: usize = 4;

/// 32 weights of each of 16 outputs, in registers.
struct Unpacked<S: Simd> {
    /// Two runs of four quads. A quad is four consecutive weights, in the bytes of a lane.
    quads: [[S::Integers; 4]; 2],
    /// The scale, and then the minimum, or else the scale of the second run.
    scales: [S::Vector; 2],
}

/// The weights of a tile.
#[derive(Clone, Copy)]
struct TileWeights<'a, S: Simd, const HALVES: usize> {
    halves: &'a [Unpacked<S>; HALVES],
    first_half: usize,
    /// If they are given, these copies of the quads are read instead.
    staged: Option<&'a [[QuadRun; 2]; HALVES]>,
}

impl<S: Simd> Unpacked<S> {
    /// The quads would take all of NEON's registers. From memory, one load serves several rows.
    #[inline(always)]
    fn stage(&self, s: S) -> [QuadRun; 2] {
        let mut runs = [QuadRun::default(); 2];
        for (run, quads) in runs.iter_mut().zip(self.quads) {
            for (to, quads) in run.iter_mut().zip(s.arrange_quads(quads)) {
                s.store_i32(quads, to);
            }
        }
        runs
    }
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
                    let weights =
                        TileWeights { halves: &[first, second], first_half: 0, staged: None };
                    Self::all_rows::<S, 4, 2>(s, weights, inputs, sums);
                } else if const { matches!(S::BYTE_DOT, Some(WeightRange::EightBits)) }
                    && sums.len() >= STAGED_ROWS
                {
                    for half in 0..2 {
                        let halves = &[Self::unpack(s, header, (group, half), lines)];
                        let staged = Some(&[halves[0].stage(s)]);
                        let weights = TileWeights { halves, first_half: half, staged };
                        Self::all_rows::<S, STAGED_ROWS, 1>(s, weights, inputs, sums);
                    }
                } else {
                    for half in 0..2 {
                        let halves = &[Self::unpack(s, header, (group, half), lines)];
                        let weights = TileWeights { halves, first_half: half, staged: None };
                        Self::all_rows::<S, 2, 1>(s, weights, inputs, sums);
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
        weights: TileWeights<S, HALVES>,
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
        (weights, run): (TileWeights<S, HALVES>, usize),
        inputs: &[Block; ROWS],
        sums: &mut [[S::Integers; HALVES]; ROWS],
    ) {
        let quads = |row: usize| &cast_ref::<_, [[i32; 4]; 4]>(&inputs[row])[run];
        if let Some(staged) = weights.staged {
            // Without `black_box`, the compiler would take the loads out of the loop, and spill.
            let staged = std::hint::black_box(staged).each_ref().map(|runs| &runs[run]);
            if run == 0 || Self::TWO_SCALES {
                s.arrange_sums(sums);
            }
            s.accumulate_quads(std::array::from_fn(quads), staged, sums);
            if run == 1 || Self::TWO_SCALES {
                s.arrange_sums(sums);
            }
            return;
        }
        for pair in 0..ROWS.div_ceil(2) {
            let (row, next) = (2 * pair, 2 * pair + 1);
            for half in 0..HALVES {
                let weights = &weights.halves[half].quads[run];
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
        weights: TileWeights<S, HALVES>,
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
                    (&weights.halves[half].scales, early[row][half], late[row][half]);
                let product = match Self::TWO_SCALES {
                    true => {
                        let early = s.mul(s.to_floats(early), scales[0]);
                        s.mul_add(s.to_floats(late), scales[1], early)
                    }
                    false => s.mul(s.to_floats(late), scales[0]),
                };
                let place = &mut sums[row].0[weights.first_half + half];
                let mut sum = s.mul_add(product, s.splat(inputs[row][SCALE]), s.load(place));
                if MINIMUM {
                    sum = s.mul_add(scales[1], s.splat(inputs[row][SUM]), sum);
                }
                s.store(sum, place);
            }
        }
    }
}
