//! What surrounds an integer product: its operands as pairs of `i16`, and its sums rescaled.
//!
//! Differences of 8-bit values fit in 16 bits, so unlike a product of bytes this never saturates.
//! All of it travels in slices of `f32`, whose bits are only moved.

use crate::simd::{Block, Isa, Kernel, Simd};
use crate::{Activation, ImageLayout, ImageShape, LANES};

/// Joins neighbouring channels of an image of 8-bit levels. A group's odd last channel stays alone.
#[derive(Clone, Copy, Debug)]
pub struct ChannelPairing {
    pub input: ImageShape,
    /// That of the input and of the output.
    pub layout: ImageLayout,
    pub groups: usize,
}

/// A part of a layer's 8-bit weights: `[block][channel][tap][16]`.
pub struct QuantizedWeights<'a> {
    pub bytes: &'a [u8],
    pub signed: bool,
    /// A level for each output of each block.
    pub zeros: &'a [f32],
    pub channels: usize,
    pub taps: usize,
}

/// TFLite's fixed-point product on planes of `plane` blocks, and then two activations.
#[derive(Clone, Copy, Debug)]
pub struct Rescale {
    pub plane: usize,
    /// The planes of an image, each with a block of multipliers and of shifts. Without it, there
    /// is one multiplier and one shift for all.
    pub blocks: Option<usize>,
    pub then: [Activation; 2],
}

#[inline(always)]
pub(crate) fn add_whole(a: f32, b: f32) -> f32 {
    f32::from_bits(a.to_bits().wrapping_add(b.to_bits()))
}

/// Adding this, 1.5 * 2^23, leaves a small whole number in the low bits.
const TO_LOW_BITS: f32 = 12_582_912.0;

#[inline(always)]
fn narrow(whole: f32) -> u16 {
    (whole + TO_LOW_BITS).to_bits() as u16
}

#[inline(always)]
fn pair(low: f32, high: f32) -> f32 {
    f32::from_bits(u32::from(narrow(low)) | u32::from(narrow(high)) << 16)
}

impl ChannelPairing {
    pub fn output(&self) -> ImageShape {
        ImageShape {
            channels: self.groups * (self.input.channels / self.groups).div_ceil(2),
            ..self.input
        }
    }

    /// Takes `zero` from each level.
    pub fn run(&self, isa: Isa, input: &[f32], zero: f32, output: &mut [f32]) {
        isa.run(PairImage { pairing: self, input, zero, output });
    }
}

struct PairImage<'a> {
    pairing: &'a ChannelPairing,
    input: &'a [f32],
    zero: f32,
    output: &'a mut [f32],
}

impl Kernel for PairImage<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self { pairing: &ChannelPairing { input: image, layout, groups }, input, zero, output } =
            self;
        let (paired, depth) = (self.pairing.output(), image.channels / groups);
        let (from, to) = (image.strides(layout), paired.strides(layout));
        if layout == ImageLayout::Blocked && depth == 1 {
            for (to, &level) in output.iter_mut().zip(&input[..image.len(layout)]) {
                *to = pair(level - zero, 0.0);
            }
            return;
        }
        for item in 0..image.batch {
            let (input, output) = (&input[item * from.image..], &mut output[item * to.image..]);
            if layout == ImageLayout::Blocked && depth.is_multiple_of(2) {
                let (levels, shift) = (input.as_chunks().0, s.splat(TO_LOW_BITS - zero));
                let halves: &mut [[u16; LANES]] = bytemuck::cast_slice_mut(&mut output[..to.image]);
                if image.pixels() == 1 {
                    for (half, levels) in halves.iter_mut().zip(&levels[..image.blocks()]) {
                        s.store_halves(s.add(s.load(levels), shift), half);
                    }
                    continue;
                }
                for block in 0..image.blocks() {
                    let halves =
                        halves[block / 2 * 2 * image.plane_stride()..].as_chunks_mut::<2>().0;
                    let levels = &levels[block * image.plane_stride()..][..image.pixels()];
                    for (halves, levels) in halves.iter_mut().zip(levels) {
                        s.store_halves(s.add(s.load(levels), shift), &mut halves[block % 2]);
                    }
                }
                continue;
            }
            for channel in 0..paired.channels {
                let (group, first) = (channel / depth.div_ceil(2), channel % depth.div_ceil(2) * 2);
                let source = |own: usize| from.offset(group * depth + own.min(depth - 1));
                // The second of a lone channel repeats it, and meets a weight of zero.
                let (low, high, target) = (source(first), source(first + 1), to.offset(channel));
                for pixel in 0..image.pixels() {
                    let (low, high) =
                        (input[low + pixel * from.pixel], input[high + pixel * from.pixel]);
                    output[target + pixel * to.pixel] = pair(low - zero, high - zero);
                }
            }
        }
    }
}

impl QuantizedWeights<'_> {
    /// Writes the weights less their zeros as panels of `f32`, or of pairs.
    pub fn widen(&self, isa: Isa, pairs: bool, output: &mut [f32]) {
        isa.run(Widen { levels: self, pairs, output: output.as_chunks_mut().0 });
    }
}

struct Widen<'a> {
    levels: &'a QuantizedWeights<'a>,
    pairs: bool,
    output: &'a mut [Block],
}

impl Kernel for Widen<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let &QuantizedWeights { bytes, signed, zeros, channels, taps } = self.levels;
        let (flip, width) = (if signed { 0x80 } else { 0 }, 1 + usize::from(self.pairs));
        let panels = bytes.as_chunks::<LANES>().0.chunks(channels * taps);
        let outputs = self.output.chunks_mut(channels.div_ceil(width) * taps);
        for ((panel, output), zeros) in panels.zip(outputs).zip(zeros.as_chunks::<LANES>().0) {
            let mut shifted = [0.0; LANES];
            fill(&mut shifted, |lane| zeros[lane] + f32::from(flip));
            if !self.pairs {
                for (row, output) in panel.iter().zip(output) {
                    s.store(s.sub(s.load(&floats(row, flip)), s.load(&shifted)), output);
                }
                continue;
            }
            let (mut both, mut first) = (shifted, shifted);
            fill(&mut both, |lane| pair(shifted[lane], shifted[lane]));
            fill(&mut first, |lane| pair(shifted[lane], 0.0));
            let (paired, lone) = panel.split_at(channels / 2 * 2 * taps);
            let (output, last) = output.split_at_mut(paired.len() / 2);
            if taps == 1 {
                for ([low, high], output) in paired.as_chunks().0.iter().zip(output) {
                    s.store(s.pair_levels([low, high], flip, &both), output);
                }
            } else {
                for (rows, output) in paired.chunks(2 * taps).zip(output.chunks_mut(taps)) {
                    for ((low, high), output) in rows.iter().zip(&rows[taps..]).zip(output) {
                        s.store(s.pair_levels([low, high], flip, &both), output);
                    }
                }
            }
            for (low, output) in lone.iter().zip(last) {
                s.store(s.pair_levels([low, &[flip; LANES]], flip, &first), output);
            }
        }
    }
}

#[inline(always)]
fn floats(row: &[u8; LANES], flip: u8) -> Block {
    // Unseen, the compiler would gather the lanes of several rows instead.
    let (row, mut block) = (std::hint::black_box(row), [0.0; LANES]);
    fill(&mut block, |lane| f32::from(row[lane] ^ flip));
    block
}

#[inline(always)]
fn fill(block: &mut Block, f: impl Fn(usize) -> f32) {
    for (lane, value) in block.iter_mut().enumerate() {
        *value = f(lane);
    }
}

impl Rescale {
    /// Works on `values` in place, which are whole blocks.
    pub fn run(&self, isa: Isa, multipliers: &[i32], shifts: &[i32], values: &mut [f32]) {
        isa.run(Rescaling { rescale: self, multipliers, shifts, values });
    }
}

struct Rescaling<'a> {
    rescale: &'a Rescale,
    multipliers: &'a [i32],
    shifts: &'a [i32],
    values: &'a mut [f32],
}

impl Kernel for Rescaling<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Rescale { plane, blocks, then } = *self.rescale;
        for (index, plane) in self.values.chunks_mut(plane * LANES).enumerate() {
            let lanes = |all: &[i32]| match blocks {
                None => [all[0]; LANES],
                Some(blocks) => all.as_chunks().0[index % blocks],
            };
            let (multipliers, shifts) = (lanes(self.multipliers), lanes(self.shifts));
            let left = shifts.map(|shift| shift.clamp(0, 30) as u32);
            let right = shifts.map(|shift| -shift.clamp(-31, 0) as u32);
            let half = right.map(|right| (1_u32 << right) >> 1);
            for part in plane.chunks_mut(64 * LANES) {
                for block in part.as_chunks_mut::<LANES>().0 {
                    let sums = *block;
                    fill(block, |lane| {
                        let x = (sums[lane].to_bits() << left[lane]) as i32;
                        let product = ((i64::from(x) * i64::from(multipliers[lane]) + (1 << 30))
                            as u64
                            >> 31) as i32;
                        let size = (product.unsigned_abs() + half[lane]) >> right[lane];
                        f32::from_bits(if product < 0 { size.wrapping_neg() } else { size })
                    });
                }
                for activation in then {
                    activation.apply::<S>(part);
                }
            }
        }
    }
}
