//! A panel's 32 rows as `float32` all at once, for training. The loops are written so that the
//! compiler vectorizes them across the rows.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{BlockFormat, panel};
use crate::PANEL;

type Lanes = [f32; PANEL];

impl BlockFormat {
    /// The values of a panel, or of its part from a block on, as two of
    /// [`Layout::Panels`](crate::Layout::Panels). They have the bits that
    /// [`dequantize_row`](Self::dequantize_row) gives.
    pub fn dequantize_panel(self, bytes: &[u8], halves: [&mut [f32]; 2]) {
        for (half, values) in halves.into_iter().enumerate() {
            let columns = values.as_chunks_mut::<PANEL>().0;
            match self {
                Self::F32 => widen(bytes, half, columns, |words| words.map(f32::from_le_bytes)),
                Self::BF16 => widen(bytes, half, columns, |words| {
                    words.map(|word| f32::from_bits(u32::from(u16::from_le_bytes(word)) << 16))
                }),
                Self::F16 => widen(bytes, half, columns, halves_to_floats),
                _ => {
                    let blocks = bytes.chunks(Self::PANEL_ROWS * self.block_bytes());
                    for (block, columns) in blocks.zip(columns.chunks_mut(self.block_len())) {
                        self.dequantize_block(block, half, columns);
                    }
                }
            }
        }
    }

    /// Undoes [`dequantize_panel`](Self::dequantize_panel) for `F32` or `F16`.
    pub fn store_floats(self, halves: [&[f32]; 2], bytes: &mut [u8]) {
        let [first, second] = halves.map(|half| half.as_chunks::<PANEL>().0.iter());
        let columns = first.zip(second).flat_map(|(first, second)| [first, second]);
        for (to, values) in bytes.chunks_mut(PANEL * self.bits() / 8).zip(columns) {
            let mut narrow = [f16::ZERO; PANEL];
            match self {
                Self::F32 => to.copy_from_slice(values.map(f32::to_le_bytes).as_flattened()),
                Self::F16 => {
                    narrow.convert_from_f32_slice(values);
                    to.copy_from_slice(narrow.map(f16::to_le_bytes).as_flattened());
                }
                _ => unreachable!("only these two formats are written"),
            }
        }
    }

    fn dequantize_block(self, bytes: &[u8], half: usize, columns: &mut [Lanes]) {
        let scales = |index: usize| {
            halves_to_floats(bytes.as_chunks::<2>().0.as_chunks().0[2 * index + half])
        };
        let scale = scales(0);
        let minimum = if self.has_minimum() { scales(1) } else { [0.0; PANEL] };
        let zero = if self.has_minimum() { 0 } else { 1 << (self.bits() - 1) };
        let factors = bytes[2 * panel::header(self).0 * Self::PANEL_ROWS..].as_chunks::<PANEL>().0;
        for (run, columns) in columns.chunks_mut(16).enumerate() {
            let times = |values: Lanes, index: usize, read: fn(u8) -> f32| -> Lanes {
                std::array::from_fn(|lane| values[lane] * read(factors[2 * index + half][lane]))
            };
            let (scale, minimum) = match self {
                Self::Q6_K => (times(scale, run, |factor| f32::from(factor as i8)), minimum),
                Self::Q4_K | Self::Q5_K => (
                    times(scale, run & !1, f32::from),
                    times(minimum.map(|value| -value), run | 1, f32::from),
                ),
                _ => (scale, minimum),
            };
            let start = panel::first_word(self, run / 2, half * PANEL);
            let lines: &[[[u8; 4]; PANEL]] = bytes[start..].as_chunks().0.as_chunks().0;
            for (quad, columns) in (run % 2 * 4..).zip(columns.chunks_mut(4)) {
                let mut words = [0; PANEL];
                for (line, shift, mask, place) in panel::fields(self.bits(), quad) {
                    let Some(line) = lines.get(line).filter(|_| mask != 0) else { continue };
                    for (word, &bytes) in words.iter_mut().zip(line) {
                        *word |= (u32::from_le_bytes(bytes) >> shift & mask) << place;
                    }
                }
                for (shift, column) in [0, 8, 16, 24].into_iter().zip(columns) {
                    for lane in 0..PANEL {
                        let quant = (words[lane] >> shift & 255) as i32;
                        column[lane] =
                            scale[lane] * quant.wrapping_sub(zero) as f32 + minimum[lane];
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn widen<const SIZE: usize>(
    bytes: &[u8],
    half: usize,
    columns: &mut [Lanes],
    read: impl Fn([[u8; SIZE]; PANEL]) -> Lanes,
) {
    let lines: &[[[[u8; SIZE]; PANEL]; 2]] = bytes.as_chunks().0.as_chunks().0.as_chunks().0;
    for (column, line) in columns.iter_mut().zip(lines) {
        *column = read(line[half]);
    }
}

#[inline(always)]
fn halves_to_floats(words: [[u8; 2]; PANEL]) -> Lanes {
    let mut floats = [0.0; PANEL];
    words.map(f16::from_le_bytes).convert_to_f32_slice(&mut floats);
    floats
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::splitmix64;

    #[test]
    fn a_whole_panel_has_the_values_of_its_rows() {
        for format in BlockFormat::ALL {
            let depth = if format.is_quantized() { 512 } else { 21 };
            let len = format.panel_bytes(depth) as u64;
            let panel = Vec::from_iter((0..len).map(|at| splitmix64(2, at) as u8));
            let (mut whole, mut row) = (vec![0.0; 32 * depth], vec![0.0; depth]);
            format.dequantize_panel(&panel, whole.split_at_mut(16 * depth).into());
            for index in 0..32 {
                format.dequantize_row(&panel, index, &mut row);
                for (column, expected) in row.iter().enumerate() {
                    let found = whole[(index / 16 * depth + column) * 16 + index % 16];
                    assert!(
                        found == *expected || (found.is_nan() && expected.is_nan()),
                        "{format:?}"
                    );
                }
            }
        }
    }
}
