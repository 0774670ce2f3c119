//! One quantized block of a panel's 32 rows, interleaved for the kernels.
//!
//! ```text
//! scales     minima     factors     for each 32 weights: rows 0 to 15, then rows 16 to 31
//! f16 × 32   f16 × 32   16 × 32     one line of 64 bytes for each bit of a weight
//! ```
//!
//! A line has four bytes for each of 16 rows. With 8 bits, line `j` has the weights `4j` to
//! `4j + 3`, which we call quad `j`. With fewer, the lines 0 to 3 have the low four bits of quad
//! `j` and, above them, of quad `j + 4`. The lines after those have the remaining bits of quads 0
//! to 7, from each byte's lowest bit up.

use super::{Block, BlockFormat};

const ROWS: usize = BlockFormat::PANEL_ROWS;
const LINE: usize = 64;
/// One in each byte of a word.
const ONES: u32 = 0x0101_0101;

/// The number of `f16` scales and of factors in each row.
pub(super) fn header(format: BlockFormat) -> (usize, usize) {
    (1 + usize::from(format.has_minimum()), if format.has_factors() { 16 } else { 0 })
}

/// The offset of `row`'s bytes in the first line of the weights from `32 * group` on.
pub(super) fn first_word(format: BlockFormat, group: usize, row: usize) -> usize {
    let (scales, factors) = header(format);
    (2 * scales + factors) * ROWS + (2 * group + row / 16) * format.bits() * LINE + row % 16 * 4
}

/// For some bits of a quad: their line, their shift in it, their mask and their place in a weight.
#[inline(always)]
pub(super) fn fields(bits: usize, quad: usize) -> [(usize, usize, u32, usize); 2] {
    let high = bits - 4;
    match bits {
        8 => [(quad, 0, u32::MAX, 0), (0, 0, 0, 0)],
        _ => [
            (quad % 4, quad / 4 * 4, 15 * ONES, 0),
            (4 + quad * high / 8, quad * high % 8, ((1 << high) - 1) * ONES, 4),
        ],
    }
}

pub(super) fn write(format: BlockFormat, block: &Block, row: usize, bytes: &mut [u8]) {
    let (scales, factors) = header(format);
    for (index, scale) in block.scales[..scales].iter().enumerate() {
        bytes[2 * (index * ROWS + row)..][..2].copy_from_slice(scale);
    }
    for (index, factor) in block.factors[..factors].iter().enumerate() {
        bytes[(2 * scales + index) * ROWS + row] = *factor;
    }
    for (group, quants) in block.quants[..format.block_len()].chunks(32).enumerate() {
        let (mut words, start) = ([0; 8], first_word(format, group, row));
        for (quad, weights) in quants.as_chunks().0.iter().enumerate() {
            for (line, shift, mask, place) in fields(format.bits(), quad) {
                words[line] |= (u32::from_le_bytes(*weights) >> place & mask) << shift;
            }
        }
        for (line, word) in words[..format.bits()].iter().enumerate() {
            bytes[start + line * LINE..][..4].copy_from_slice(&word.to_le_bytes());
        }
    }
}

pub(super) fn read(format: BlockFormat, bytes: &[u8], row: usize, block: &mut Block) {
    let (scales, factors) = header(format);
    for (index, scale) in block.scales[..scales].iter_mut().enumerate() {
        scale.copy_from_slice(&bytes[2 * (index * ROWS + row)..][..2]);
    }
    for (index, factor) in block.factors[..factors].iter_mut().enumerate() {
        *factor = bytes[(2 * scales + index) * ROWS + row];
    }
    for (group, quants) in block.quants[..format.block_len()].chunks_mut(32).enumerate() {
        let (mut words, lines) = ([0; 8], &bytes[first_word(format, group, row)..]);
        for (word, line) in words[..format.bits()].iter_mut().zip(lines.chunks(LINE)) {
            *word = u32::from_le_bytes(line.as_chunks().0[0]);
        }
        for (quad, weights) in quants.as_chunks_mut().0.iter_mut().enumerate() {
            let [low, high] = fields(format.bits(), quad)
                .map(|(line, shift, mask, place)| (words[line] >> shift & mask) << place);
            *weights = (low | high).to_le_bytes();
        }
    }
}
