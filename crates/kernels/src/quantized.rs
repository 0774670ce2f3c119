//! The steps around an integer GEMM: widening its operands to [`I16Pair`], and rescaling its sums.
//!
//! An 8-bit value minus its zero point fits in 16 bits, so this GEMM never saturates, as
//! AVX2's product of bytes would. Where that is exact, quads are used instead: see `gemm::bytes`.
//! Between layers, quantized activations are held as whole numbers in `f32`.

use crate::simd::{Block, I16Pair, Isa, Kernel, Simd};
use crate::{Activation, ImageLayout, ImageShape, LANES};

/// Makes the input of an integer GEMM: packs each two neighbouring channels of a quantized image
/// into one [`I16Pair`]. If a group has an odd number of channels, its last gets a pair to itself.
#[derive(Clone, Copy, Debug)]
pub struct ChannelPairing {
    /// The size of the quantized image.
    pub input: ImageShape,
    /// The layout of the input and of the output.
    pub layout: ImageLayout,
    /// The groups of the convolution. No pair spans two of them.
    pub groups: usize,
    /// Whether the values are those of `i8`, and not `u8`. It matters only to quads.
    pub signed: bool,
}

/// A part of a layer's 8-bit weights: `[block][channel][tap][16]`.
pub struct QuantizedWeights<'a> {
    /// One byte for each weight.
    pub bytes: &'a [u8],
    /// Whether the bytes are `i8`, and not `u8`.
    pub signed: bool,
    /// The zero point of each output channel, from the first block of `bytes` on.
    pub zero_points: &'a [f32],
    /// The input channels in this part.
    pub channels: usize,
    /// The taps of the filter.
    pub taps: usize,
}

/// Requantizes the `i32` sums of a layer by a fixed-point multiplier, exactly as TFLite does.
#[derive(Clone, Copy, Debug)]
pub struct Rescale {
    /// The length in blocks of one plane of the tensor.
    pub plane_blocks: usize,
    /// With a multiplier and a shift for each channel, the blocks of channels in an image. `None`
    /// if one multiplier and one shift serve all channels.
    pub blocks: Option<usize>,
    /// Applied afterwards, in this order. The first gets `i32` elements.
    pub activations: [Activation; 2],
}

/// Adding this, 1.5 * 2^23, to a small whole number leaves that number in the float's low bits.
pub(crate) const TO_LOW_BITS: f32 = 12_582_912.0;

#[inline(always)]
pub(crate) fn narrow(integer: f32) -> i16 {
    (integer + TO_LOW_BITS).to_bits() as i16
}

#[inline(always)]
fn pair(low: f32, high: f32) -> I16Pair {
    I16Pair::new(narrow(low), narrow(high))
}

impl ChannelPairing {
    /// The size of the output, whose channels are pairs.
    pub fn output(&self) -> ImageShape {
        ImageShape {
            channels: self.groups * (self.input.channels / self.groups).div_ceil(2),
            ..self.input
        }
    }

    /// Subtracts `zero_point` from each value of `input`, and packs the results.
    pub fn run(&self, isa: Isa, input: &[f32], zero_point: f32, output: &mut [I16Pair]) {
        isa.run(PairingKernel { pairing: self, input, zero_point, output });
    }
}

struct PairingKernel<'a> {
    pairing: &'a ChannelPairing,
    input: &'a [f32],
    zero_point: f32,
    output: &'a mut [I16Pair],
}

impl Kernel for PairingKernel<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Self {
            pairing: &ChannelPairing { input: image, layout, groups, .. },
            input,
            zero_point,
            output,
        } = self;
        let (paired, depth) = (self.pairing.output(), image.channels / groups);
        let (from, to) = (image.strides(layout), paired.strides(layout));
        if layout == ImageLayout::Blocked && depth == 1 {
            for (to, &value) in output.iter_mut().zip(&input[..image.len(layout)]) {
                *to = pair(value - zero_point, 0.0);
            }
            return;
        }
        for item in 0..image.batch {
            let (input, output) = (&input[item * from.image..], &mut output[item * to.image..]);
            if layout == ImageLayout::Blocked && depth.is_multiple_of(2) {
                let (values, shift) = (input.as_chunks().0, s.splat(TO_LOW_BITS - zero_point));
                let halves: &mut [[u16; LANES]] = bytemuck::cast_slice_mut(&mut output[..to.image]);
                if image.pixels() == 1 {
                    for (half, values) in halves.iter_mut().zip(&values[..image.blocks()]) {
                        s.store_low_bits(s.add(s.load(values), shift), half);
                    }
                    continue;
                }
                for block in 0..image.blocks() {
                    let halves =
                        halves[block / 2 * 2 * image.plane_stride()..].as_chunks_mut::<2>().0;
                    let values = &values[block * image.plane_stride()..][..image.pixels()];
                    for (halves, values) in halves.iter_mut().zip(values) {
                        s.store_low_bits(s.add(s.load(values), shift), &mut halves[block % 2]);
                    }
                }
                continue;
            }
            for channel in 0..paired.channels {
                let (group, first) = (channel / depth.div_ceil(2), channel % depth.div_ceil(2) * 2);
                let source = |own: usize| from.offset(group * depth + own.min(depth - 1));
                // A channel without a partner is repeated. The copy is multiplied by a weight of
                // zero.
                let (low, high, target) = (source(first), source(first + 1), to.offset(channel));
                for pixel in 0..image.pixels() {
                    let (low, high) =
                        (input[low + pixel * from.pixel], input[high + pixel * from.pixel]);
                    output[target + pixel * to.pixel] = pair(low - zero_point, high - zero_point);
                }
            }
        }
    }
}

impl QuantizedWeights<'_> {
    /// Writes each weight minus its zero point, as panels for a float layer.
    pub fn to_floats(&self, isa: Isa, output: &mut [f32]) {
        isa.run(WeightsToFloats { weights: self, output: output.as_chunks_mut().0 });
    }

    /// The same as panels for an integer layer, with two input channels in each element.
    pub fn to_pairs(&self, isa: Isa, output: &mut [I16Pair]) {
        isa.run(WeightsToPairs { weights: self, output: output.as_chunks_mut().0 });
    }

    /// Flipping a signed byte's top bit adds 128 to it, so that it can be read as unsigned.
    #[inline(always)]
    fn flip(&self) -> u8 {
        if self.signed { 0x80 } else { 0 }
    }
}

struct WeightsToFloats<'a> {
    weights: &'a QuantizedWeights<'a>,
    output: &'a mut [Block],
}

impl Kernel for WeightsToFloats<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (&QuantizedWeights { bytes, zero_points, channels, taps, .. }, flip) =
            (self.weights, self.weights.flip());
        let panels = bytes.as_chunks::<LANES>().0.chunks(channels * taps);
        let outputs = self.output.chunks_mut(channels * taps);
        for ((panel, output), zero_points) in
            panels.zip(outputs).zip(zero_points.as_chunks::<LANES>().0)
        {
            let mut shifted = [0.0; LANES];
            fill(&mut shifted, |lane| zero_points[lane] + f32::from(flip));
            for (row, output) in panel.iter().zip(output) {
                s.store(s.sub(s.load(&floats(row, flip)), s.load(&shifted)), output);
            }
        }
    }
}

struct WeightsToPairs<'a> {
    weights: &'a QuantizedWeights<'a>,
    output: &'a mut [[I16Pair; LANES]],
}

impl Kernel for WeightsToPairs<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let (&QuantizedWeights { bytes, zero_points, channels, taps, .. }, flip) =
            (self.weights, self.weights.flip());
        let panels = bytes.as_chunks::<LANES>().0.chunks(channels * taps);
        let outputs = self.output.chunks_mut(channels.div_ceil(2) * taps);
        for ((panel, output), zero_points) in
            panels.zip(outputs).zip(zero_points.as_chunks::<LANES>().0)
        {
            let mut shifted = [0.0; LANES];
            fill(&mut shifted, |lane| zero_points[lane] + f32::from(flip));
            let [mut both, mut first] = [[I16Pair::default(); LANES]; 2];
            fill(&mut both, |lane| pair(shifted[lane], shifted[lane]));
            fill(&mut first, |lane| pair(shifted[lane], 0.0));
            let (paired, unpaired) = panel.split_at(channels / 2 * 2 * taps);
            let (output, last) = output.split_at_mut(paired.len() / 2);
            if taps == 1 {
                for ([low, high], output) in paired.as_chunks().0.iter().zip(output) {
                    s.store_pairs(s.widen_pairs([low, high], flip, &both), output);
                }
            } else {
                for (rows, output) in paired.chunks(2 * taps).zip(output.chunks_mut(taps)) {
                    for ((low, high), output) in rows.iter().zip(&rows[taps..]).zip(output) {
                        s.store_pairs(s.widen_pairs([low, high], flip, &both), output);
                    }
                }
            }
            // An odd last channel is paired with weights of zero.
            for (low, output) in unpaired.iter().zip(last) {
                s.store_pairs(s.widen_pairs([low, &[flip; LANES]], flip, &first), output);
            }
        }
    }
}

#[inline(always)]
fn floats(row: &[u8; LANES], flip: u8) -> Block {
    // Without `black_box`, the compiler would vectorize across rows, with slow gathers.
    let (row, mut block) = (std::hint::black_box(row), [0.0; LANES]);
    fill(&mut block, |lane| f32::from(row[lane] ^ flip));
    block
}

#[inline(always)]
fn fill<T>(block: &mut [T; LANES], f: impl Fn(usize) -> T) {
    for (lane, value) in block.iter_mut().enumerate() {
        *value = f(lane);
    }
}

impl Rescale {
    /// Works in place on `values`, which must be whole blocks. They hold `f32` afterwards if an
    /// activation is [`Activation::I32ToF32`].
    pub fn run(&self, isa: Isa, multipliers: &[i32], shifts: &[i32], values: &mut [i32]) {
        isa.run(RescaleKernel { rescale: self, multipliers, shifts, values });
    }
}

struct RescaleKernel<'a> {
    rescale: &'a Rescale,
    multipliers: &'a [i32],
    shifts: &'a [i32],
    values: &'a mut [i32],
}

impl Kernel for RescaleKernel<'_> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let Rescale { plane_blocks, blocks, activations } = *self.rescale;
        for (index, plane) in self.values.chunks_mut(plane_blocks * LANES).enumerate() {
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
                        let x = sums[lane] << left[lane];
                        let product = ((i64::from(x) * i64::from(multipliers[lane]) + (1 << 30))
                            as u64
                            >> 31) as i32;
                        let magnitude = (product.unsigned_abs() + half[lane]) >> right[lane];
                        (if product < 0 { magnitude.wrapping_neg() } else { magnitude }) as i32
                    });
                }
                for activation in activations {
                    activation.apply(s, bytemuck::cast_slice_mut(part));
                }
            }
        }
    }
}
