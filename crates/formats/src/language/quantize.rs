//! `--quantize`: which format each matrix gets, and rounding a row into GGUF's blocks.

use std::array::from_fn;
use std::str::FromStr;

use cloister_graph::BlockFormat;
use half::f16;

/// How to quantize a language model's matrices. Each choice mixes formats as llama.cpp's
/// quantization of the same name does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types)]
pub enum Quantize {
    /// 8.5 bits for each weight.
    Q8_0,
    /// 4.5 bits for each weight, and more in the output matrix.
    Q4_0,
    /// llama.cpp's Q4_K_M: 4.5 bits with finer scales, and more in the most sensitive matrices.
    Q4_K,
}

/// How much the rounding of a matrix costs the model.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sensitivity {
    Usual,
    High,
    /// The matrix that gives the logits.
    Output,
}

impl FromStr for Quantize {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match &name.to_ascii_lowercase()[..] {
            "q8_0" => Ok(Self::Q8_0),
            "q4_0" => Ok(Self::Q4_0),
            "q4_k" | "q4_k_m" => Ok(Self::Q4_K),
            _ => Err(format!("{name:?} is not a quantization; choose q8_0, q4_0 or q4_k")),
        }
    }
}

impl Quantize {
    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Q8_0 => "q8_0",
            Self::Q4_0 => "q4_0",
            Self::Q4_K => "q4_k",
        }
    }

    /// The format for rows of `depth` weights, unless they fill no format's blocks.
    pub(super) fn format(self, sensitivity: Sensitivity, depth: usize) -> Option<BlockFormat> {
        use BlockFormat::*;
        let choices = match (self, sensitivity) {
            (Self::Q8_0, _) => [Q8_0, Q8_0],
            (_, Sensitivity::Output) | (Self::Q4_K, Sensitivity::High) => [Q6_K, Q8_0],
            (Self::Q4_0, _) => [Q4_0, Q4_0],
            (Self::Q4_K, _) => [Q4_K, Q5_0],
        };
        choices.into_iter().find(|format| depth.is_multiple_of(format.block_len()))
    }
}

/// Encodes a row in one of the formats that [`Quantize::format`] chooses.
pub(super) fn encode(
    format: BlockFormat,
    values: &[f32],
    row: &mut [u8],
) -> Result<(), &'static str> {
    if !values.iter().all(|value| value.abs() <= f16::MAX.to_f32()) {
        return Err("it has a weight that is NaN or over 65504, which cannot be quantized");
    }
    let len = format.block_len();
    for (values, block) in values.chunks(len).zip(row.chunks_mut(format.gguf_row_bytes(len))) {
        match format {
            BlockFormat::Q8_0 => bytes(values, block),
            BlockFormat::Q4_0 | BlockFormat::Q5_0 => nibbles(format.bits(), values, block),
            BlockFormat::Q4_K => q4_k(values.as_chunks().0, block),
            BlockFormat::Q6_K => q6_k(values.as_chunks().0, block),
            _ => unreachable!("no quantization chooses {format:?}"),
        }
    }
    Ok(())
}

fn bytes(values: &[f32], block: &mut [u8]) {
    let scale = extreme(values).abs() / 127.0;
    let factor = inverse(scale);
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (byte, value) in block[2..].iter_mut().zip(values) {
        *byte = (value * factor).round() as i8 as u8;
    }
}

/// The largest weight gets the lowest level, which has no positive twin.
fn nibbles(bits: usize, values: &[f32], block: &mut [u8]) {
    let zero = 1_u8 << (bits - 1);
    let scale = extreme(values) / -f32::from(zero);
    let (factor, shift) = (inverse(scale), f32::from(zero) + 0.5);
    let levels: [u8; 32] = from_fn(|at| ((values[at] * factor + shift) as u8).min(2 * zero - 1));
    let (head, low) = block.split_at_mut(block.len() - 16);
    head[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    if bits == 5 {
        let high = levels.iter().rev().fold(0, |word, level| word << 1 | u32::from(level >> 4));
        head[2..].copy_from_slice(&high.to_le_bytes());
    }
    for (at, byte) in low.iter_mut().enumerate() {
        *byte = levels[at] & 15 | levels[at + 16] << 4;
    }
}

/// Each group of 32 is `scale * level - minimum`, and both of those are six-bit multiples of the
/// block's units.
fn q4_k(groups: &[[f32; 32]], block: &mut [u8]) {
    // Large weights matter more than small ones.
    let importance: [[f32; 32]; 8] = from_fn(|group| {
        let typical = (dot(&groups[group], &groups[group]) / 32.0).sqrt();
        groups[group].map(|value| typical + value.abs())
    });
    let fits: [[f32; 2]; 8] = from_fn(|group| fit_line(&groups[group], &importance[group]));
    let units = [0, 1].map(|kind| f16::from_f32(extreme(&fits.map(|fit| fit[kind])) / 63.0));
    block.fill(0);
    block[..4].copy_from_slice(units.map(f16::to_le_bytes).as_flattened());
    let units = units.map(f16::to_f32);
    for (group, values) in groups.iter().enumerate() {
        let below = [0, 1].map(|kind| ((fits[group][kind] * inverse(units[kind])) as u8).min(62));
        let attempt = |up: [u8; 2]| {
            let factors = [below[0] + up[0], below[1] + up[1]];
            let [scale, minimum] = [0, 1].map(|kind| units[kind] * f32::from(factors[kind]));
            let levels = levels(values, minimum, inverse(scale), [0.0, 15.0]);
            let misses: [f32; 32] = from_fn(|at| scale * levels[at] - minimum - values[at]);
            (dot(&product(&misses, &misses), &importance[group]), factors, levels)
        };
        let attempts = [[0, 0], [0, 1], [1, 0], [1, 1]].into_iter().map(attempt);
        let (_, factors, levels) = attempts.min_by(|a, b| a.0.total_cmp(&b.0)).expect("four");
        for (kind, factor) in factors.into_iter().enumerate() {
            if group < 4 {
                block[4 + 4 * kind + group] = factor;
            } else {
                block[4 * kind + group] |= factor >> 4 << 6;
                block[8 + group] |= (factor & 15) << (4 * kind);
            }
        }
        for (byte, level) in block[16 + group / 2 * 32..].iter_mut().zip(levels) {
            *byte |= (level as u8) << (group % 2 * 4);
        }
    }
}

/// Each group of 16 is `scale * level`, and its scale is an eight-bit multiple of the block's unit.
fn q6_k(groups: &[[f32; 16]], block: &mut [u8]) {
    let scales: [f32; 16] = from_fn(|group| fit_scale(&groups[group]));
    let unit = f16::from_f32(extreme(&scales) / -128.0);
    block.fill(0);
    block[208..].copy_from_slice(&unit.to_le_bytes());
    for (group, values) in groups.iter().enumerate() {
        let factor = (scales[group] * inverse(unit.to_f32())).round() as i8;
        block[192 + group] = factor as u8;
        let levels = levels(values, 0.0, inverse(unit.to_f32() * f32::from(factor)), [-32.0, 31.0]);
        for (level, at) in levels.into_iter().zip(16 * group..) {
            let (level, half, quarter) = ((level + 32.0) as u8, at / 128, at / 32 % 4);
            block[64 * half + at % 64] |= (level & 15) << (quarter / 2 * 4);
            block[128 + 32 * half + at % 32] |= level >> 4 << (2 * quarter);
        }
    }
}

/// The scale and the minimum for 16 levels. It rounds with steps a little finer and coarser than
/// the range asks for, fits a line to each result by least squares, and keeps the best.
fn fit_line(values: &[f32; 32], importance: &[f32; 32]) -> [f32; 2] {
    let minimum = -values.iter().copied().fold(0.0, f32::min);
    let range = values.iter().copied().fold(f32::MIN, f32::max) + minimum;
    let (total, sum) = (dot(importance, &[1.0; 32]), dot(importance, values));
    let (mut best, mut best_gain) = ([range / 15.0, minimum], 0.0);
    for steps in (140..=160).map(|tenths| tenths as f32 / 10.0) {
        let levels = levels(values, minimum, steps * inverse(range), [0.0, 15.0]);
        let weighted = product(&levels, importance);
        let [first, second, mixed] = [&[1.0; 32], &levels, values].map(|it| dot(&weighted, it));
        let scale = (total * mixed - first * sum) / (total * second - first * first);
        let (scale, offset) = match (sum - scale * first) / total {
            offset @ ..=0.0 => (scale, offset),
            _ => (mixed / second, 0.0),
        };
        // How much the squared error falls, from that of rounding everything to zero.
        let gain = scale * (2.0 * mixed - scale * second)
            + offset * (2.0 * (sum - scale * first) - offset * total);
        if gain > best_gain && scale > 0.0 {
            (best, best_gain) = ([scale, -offset], gain);
        }
    }
    best
}

/// The scale for the levels from -32 to 31, found as [`fit_line`] finds its own.
fn fit_scale(values: &[f32; 16]) -> f32 {
    let (largest, importance) = (extreme(values), product(values, values));
    let (mut best, mut best_gain) = (largest / -32.0, 0.0);
    for steps in (310..=330).map(|tenths| tenths as f32 / 10.0) {
        let levels = levels(values, 0.0, -steps * inverse(largest), [-32.0, 31.0]);
        let weighted = product(&levels, &importance);
        let mixed = dot(&weighted, values);
        let scale = mixed / dot(&weighted, &levels);
        if scale * mixed > best_gain {
            (best, best_gain) = (scale, scale * mixed);
        }
    }
    best
}

/// The nearest whole numbers to `(value + shift) * factor` within a range.
fn levels<const N: usize>(
    values: &[f32; N],
    shift: f32,
    factor: f32,
    [low, high]: [f32; 2],
) -> [f32; N] {
    // Adding this drops a fraction, and needs no instruction that a CPU may lack.
    const ROUNDER: f32 = 12_582_912.0;
    let mut levels = *values;
    for level in &mut levels {
        *level = ((*level + shift) * factor).clamp(low, high) + ROUNDER - ROUNDER;
    }
    levels
}

fn product<const N: usize>(a: &[f32; N], b: &[f32; N]) -> [f32; N] {
    let mut product = *a;
    product.iter_mut().zip(b).for_each(|(a, b)| *a *= b);
    product
}

/// It sums in four lanes, which the compiler can keep in a vector.
fn dot<const N: usize>(a: &[f32; N], b: &[f32; N]) -> f32 {
    let mut sums = [0.0; 4];
    for lanes in product(a, b).as_chunks::<4>().0 {
        sums = [sums[0] + lanes[0], sums[1] + lanes[1], sums[2] + lanes[2], sums[3] + lanes[3]];
    }
    sums.iter().sum()
}

/// The first value of the greatest magnitude.
fn extreme(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |most: f32, &value| if value.abs() > most.abs() { value } else { most })
}

/// Zero for a number that is too small to divide by.
fn inverse(number: f32) -> f32 {
    if number.abs() < 1e-30 { 0.0 } else { number.recip() }
}
