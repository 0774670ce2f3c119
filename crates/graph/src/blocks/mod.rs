//! The element formats of a language model's matrices.

mod gguf;
mod panel;
mod whole;

use half::f16;
use serde::{Deserialize, Serialize};

use crate::DType;

/// How a matrix in [`Layout::Blocks`](crate::Layout::Blocks) stores its weights. The quantized
/// formats hold exactly the values of GGUF's types of the same names. `docs/formats.md` has the
/// bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(non_camel_case_types)]
pub enum BlockFormat {
    /// IEEE 754 single precision.
    F32,
    /// IEEE 754 half precision.
    F16,
    /// The upper 16 bits of an `f32`.
    BF16,
    /// 8 bits, and a scale for each 32 weights.
    Q8_0,
    /// 4 bits, and a scale for each 32 weights.
    Q4_0,
    /// 4 bits, and a scale and a minimum for each 32 weights.
    Q4_1,
    /// 5 bits, and a scale for each 32 weights.
    Q5_0,
    /// 5 bits, and a scale and a minimum for each 32 weights.
    Q5_1,
    /// 4 bits, in blocks of 256 with a quantized scale and minimum for each 32 weights.
    Q4_K,
    /// The same with 5 bits.
    Q5_K,
    /// 6 bits, in blocks of 256 with a quantized scale for each 16 weights.
    Q6_K,
}

impl BlockFormat {
    /// Every format.
    pub const ALL: [Self; 11] = [
        Self::F32,
        Self::F16,
        Self::BF16,
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q4_K,
        Self::Q5_K,
        Self::Q6_K,
    ];
    /// The rows of a matrix that are stored together, as a panel. The last is padded with zeros.
    pub const PANEL_ROWS: usize = 32;

    /// Whether the weights are integers with scales.
    pub fn is_quantized(self) -> bool {
        !matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// The weights of one row in a block. A row of floats is padded to whole blocks, and a
    /// quantized row must fill them.
    pub const fn block_len(self) -> usize {
        match self {
            Self::F32 | Self::F16 | Self::BF16 => 16,
            Self::Q8_0 | Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 => 32,
            Self::Q4_K | Self::Q5_K | Self::Q6_K => 256,
        }
    }

    /// The stored bytes of those weights.
    pub const fn block_bytes(self) -> usize {
        match self {
            Self::F32 => 64,
            Self::F16 | Self::BF16 => 32,
            Self::Q8_0 => 34,
            Self::Q4_0 => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q4_K => 148,
            Self::Q5_K => 180,
            Self::Q6_K => 210,
        }
    }

    /// The bytes of a panel whose rows have `depth` weights.
    pub fn panel_bytes(self, depth: usize) -> usize {
        Self::PANEL_ROWS * depth.div_ceil(self.block_len()) * self.block_bytes()
    }
}

/// One quantized block of one row, with each field on its own.
struct Block {
    /// The bytes of an `f16`, and those of a second one if the format has a minimum.
    scales: [[u8; 2]; 2],
    /// In a block of 256: a scale and a minimum for each 32 weights, or a scale for each 16.
    factors: [u8; 16],
    /// The integers, without a sign.
    quants: [u8; 256],
}

impl Block {
    const ZERO: Self = Self { scales: [[0; 2]; 2], factors: [0; 16], quants: [0; 256] };
}

impl BlockFormat {
    /// The bits of each weight, without its share of the scales.
    pub const fn bits(self) -> usize {
        match self {
            Self::F32 => 32,
            Self::F16 | Self::BF16 => 16,
            Self::Q8_0 => 8,
            Self::Q6_K => 6,
            Self::Q5_0 | Self::Q5_1 | Self::Q5_K => 5,
            Self::Q4_0 | Self::Q4_1 | Self::Q4_K => 4,
        }
    }

    /// Whether a block has a minimum beside its scale. The others are symmetric about zero.
    pub const fn has_minimum(self) -> bool {
        matches!(self, Self::Q4_1 | Self::Q5_1 | Self::Q4_K | Self::Q5_K)
    }

    /// Whether a block has 256 weights, and factors for its parts.
    pub const fn has_factors(self) -> bool {
        self.block_len() == 256
    }

    /// The bytes of a row of `depth` weights in GGUF's encoding, or as plain floats.
    pub fn gguf_row_bytes(self, depth: usize) -> usize {
        match self.is_quantized() {
            true => depth / self.block_len() * gguf::block_bytes(self),
            false => depth * self.bits() / 8,
        }
    }

    /// Stores `source`, which is in GGUF's encoding, as `row` of a `panel` that began as zeros.
    pub fn pack_row(self, source: &[u8], row: usize, panel: &mut [u8]) {
        if !self.is_quantized() {
            let size = self.bits() / 8;
            for (from, to) in source.chunks(size).zip(panel.chunks_mut(Self::PANEL_ROWS * size)) {
                to[row * size..][..size].copy_from_slice(from);
            }
            return;
        }
        let (mut block, stored) = (Block::ZERO, Self::PANEL_ROWS * self.block_bytes());
        for (from, to) in source.chunks(gguf::block_bytes(self)).zip(panel.chunks_mut(stored)) {
            gguf::read(self, from, &mut block);
            panel::write(self, &block, row, to);
        }
    }

    /// Undoes [`pack_row`](Self::pack_row), to the bit.
    pub fn unpack_row(self, panel: &[u8], row: usize, source: &mut [u8]) {
        if !self.is_quantized() {
            let size = self.bits() / 8;
            for (to, from) in source.chunks_mut(size).zip(panel.chunks(Self::PANEL_ROWS * size)) {
                to.copy_from_slice(&from[row * size..][..size]);
            }
            return;
        }
        let (mut block, stored) = (Block::ZERO, Self::PANEL_ROWS * self.block_bytes());
        for (to, from) in source.chunks_mut(gguf::block_bytes(self)).zip(panel.chunks(stored)) {
            panel::read(self, from, row, &mut block);
            gguf::write(self, &block, to);
        }
    }

    /// The values of `row` of `panel`. It allocates nothing.
    pub fn dequantize_row(self, panel: &[u8], row: usize, values: &mut [f32]) {
        let floats = match self {
            Self::F32 => Some(DType::Float32),
            Self::F16 => Some(DType::Float16),
            Self::BF16 => Some(DType::Bfloat16),
            _ => None,
        };
        if let Some(dtype) = floats {
            for (column, value) in values.iter_mut().enumerate() {
                *value = dtype.read(panel, column * Self::PANEL_ROWS + row).real() as f32;
            }
            return;
        }
        let (mut block, stored) = (Block::ZERO, Self::PANEL_ROWS * self.block_bytes());
        for (values, from) in values.chunks_mut(self.block_len()).zip(panel.chunks(stored)) {
            panel::read(self, from, row, &mut block);
            let [scale, minimum] = block.scales.map(|bytes| f16::from_le_bytes(bytes).to_f32());
            let zero = if self.has_minimum() { 0 } else { 1 << (self.bits() - 1) };
            let runs = values.as_chunks_mut::<16>().0.iter_mut().zip(block.quants.as_chunks().0);
            for (run, (values, quants)) in runs.enumerate() {
                let (scale, minimum) = match self {
                    Self::Q6_K => (scale * f32::from(block.factors[run] as i8), 0.0),
                    Self::Q4_K | Self::Q5_K => (
                        scale * f32::from(block.factors[run & !1]),
                        -minimum * f32::from(block.factors[run | 1]),
                    ),
                    _ => (scale, minimum),
                };
                *values =
                    quants.map(|quant: u8| scale * (i32::from(quant) - zero) as f32 + minimum);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::splitmix64;

    #[test]
    fn any_bytes_of_any_row_come_back_from_a_panel() {
        for format in BlockFormat::ALL {
            let depth = if format.is_quantized() { 512 } else { 21 };
            let len = format.gguf_row_bytes(depth);
            let rows = Vec::from_iter((0..32 * len as u64).map(|at| splitmix64(1, at) as u8));
            let (mut panel, mut back) =
                (vec![0; format.panel_bytes(depth)], vec![0xaa; rows.len()]);
            for (row, source) in rows.chunks(len).enumerate() {
                format.pack_row(source, row, &mut panel);
            }
            for (row, source) in back.chunks_mut(len).enumerate() {
                format.unpack_row(&panel, row, source);
            }
            assert!(back == rows, "{format:?}");
        }
    }
}
