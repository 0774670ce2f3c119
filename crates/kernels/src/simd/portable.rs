//! Plain Rust, which the compiler maps to the vectors that every CPU of the target has.

use super::operations::{Block, I16Pair, InstructionSet, IntegerSimd, Kernel, Simd, WeightRange};
use crate::LANES;

/// With `HAS_FMA`, `mul_add` rounds once, as the other sets do, at the price of a library call.
#[derive(Clone, Copy, Debug)]
pub(super) struct Portable<const HAS_FMA: bool>;

impl InstructionSet for Portable<false> {
    const NAME: &'static str = "portable";

    fn detect() -> Option<Self> {
        Some(Self)
    }

    #[inline(always)]
    fn with_fma(self) -> impl Simd {
        Portable::<true>
    }
}

#[inline(always)]
fn zip<T: Copy>(mut a: [T; LANES], b: [T; LANES], f: impl Fn(T, T) -> T) -> [T; LANES] {
    for (a, b) in a.iter_mut().zip(b) {
        *a = f(*a, b);
    }
    a
}

impl<const HAS_FMA: bool> Simd for Portable<HAS_FMA> {
    type Vector = Block;

    const TILE_ROWS: usize = 2;
    const TILE_PANELS: usize = 1;
    const HAS_FMA: bool = HAS_FMA;

    #[inline(never)]
    fn run(self, kernel: impl Kernel) {
        kernel.run(self);
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Block {
        [value; LANES]
    }

    #[inline(always)]
    fn load(self, from: &Block) -> Block {
        *from
    }

    #[inline(always)]
    fn store(self, value: Block, to: &mut Block) {
        *to = value;
    }

    #[inline(always)]
    fn add(self, a: Block, b: Block) -> Block {
        zip(a, b, |a, b| a + b)
    }

    #[inline(always)]
    fn sub(self, a: Block, b: Block) -> Block {
        zip(a, b, |a, b| a - b)
    }

    #[inline(always)]
    fn mul(self, a: Block, b: Block) -> Block {
        zip(a, b, |a, b| a * b)
    }

    #[inline(always)]
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        zip(a, b, |a, b| a / b)
    }

    #[inline(always)]
    fn sum_of_lanes(self, value: Self::Vector) -> f32 {
        value.iter().sum()
    }

    #[inline(always)]
    fn max_of_lanes(self, value: Self::Vector) -> f32 {
        value.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    #[inline(always)]
    fn as_integers(self, value: Self::Vector) -> Self::Integers {
        bytemuck::cast(value)
    }

    #[inline(always)]
    fn mul_add(self, a: Block, b: Block, c: Block) -> Block {
        match HAS_FMA {
            true => std::array::from_fn(|lane| a[lane].mul_add(b[lane], c[lane])),
            false => self.add(self.mul(a, b), c),
        }
    }

    #[inline(always)]
    fn load_f16(self, from: &[u8; 2 * LANES]) -> Self::Vector {
        self.load_i16(from).map(|bits| {
            // As an `f32`, the same exponent and fraction are 2^112 times too small.
            let shifted = (bits as u32 & 0x7fff) << 13;
            let magnitude = match shifted >= 0x1f << 23 {
                true => f32::from_bits(shifted | 0xff << 23),
                false => f32::from_bits(shifted) * f32::from_bits((127 + 112) << 23),
            };
            if bits < 0 { -magnitude } else { magnitude }
        })
    }

    #[inline(always)]
    fn load_i8(self, from: &[u8; LANES]) -> Self::Vector {
        from.map(|byte| f32::from(byte as i8))
    }

    #[inline(always)]
    fn to_floats(self, value: Self::Integers) -> Self::Vector {
        value.map(|lane| lane as f32)
    }

    #[inline(always)]
    fn as_floats(self, value: Self::Integers) -> Self::Vector {
        bytemuck::cast(value)
    }

    #[inline(always)]
    fn if_greater(self, [a, b]: [Self::Vector; 2], [yes, no]: [Self::Vector; 2]) -> Self::Vector {
        std::array::from_fn(|lane| if a[lane] > b[lane] { yes[lane] } else { no[lane] })
    }

    #[inline(always)]
    fn max(self, a: Block, b: Block) -> Block {
        zip(a, b, |a, b| if a > b { a } else { b })
    }

    #[inline(always)]
    fn min(self, a: Block, b: Block) -> Block {
        zip(a, b, |a, b| if a < b { a } else { b })
    }
}

impl<const HAS_FMA: bool> IntegerSimd for Portable<HAS_FMA> {
    type Integers = [i32; LANES];

    const SIGNED_BYTES: bool = false;
    // It takes as many multiplications as pairs do, and lets any CPU test the kernels for quads.
    const BYTE_DOT: Option<WeightRange> = Some(WeightRange::EightBits);

    #[inline(always)]
    fn splat_i32(self, value: i32) -> Self::Integers {
        [value; LANES]
    }

    #[inline(always)]
    fn load_i32(self, from: &[i32; LANES]) -> Self::Integers {
        *from
    }

    #[inline(always)]
    fn store_i32(self, value: Self::Integers, to: &mut [i32; LANES]) {
        *to = value;
    }

    #[inline(always)]
    fn add_i32(self, a: Self::Integers, b: Self::Integers) -> Self::Integers {
        zip(a, b, i32::wrapping_add)
    }

    #[inline(always)]
    fn load_bytes(self, from: &[u8; 4 * LANES]) -> Self::Integers {
        std::array::from_fn(|lane| i32::from_le_bytes(from.as_chunks().0[lane]))
    }

    #[inline(always)]
    fn load_i16(self, from: &[u8; 2 * LANES]) -> Self::Integers {
        std::array::from_fn(|lane| i16::from_le_bytes(from.as_chunks().0[lane]).into())
    }

    #[inline(always)]
    fn and(self, a: Self::Integers, b: Self::Integers) -> Self::Integers {
        zip(a, b, |a, b| a & b)
    }

    #[inline(always)]
    fn xor(self, a: Self::Integers, b: Self::Integers) -> Self::Integers {
        zip(a, b, |a, b| a ^ b)
    }

    #[inline(always)]
    fn shift(self, value: Self::Integers, by: i32) -> Self::Integers {
        value.map(|lane| if by < 0 { (lane as u32 >> -by) as i32 } else { lane << by })
    }

    #[inline(always)]
    fn dot_quads<const BITS: usize>(
        self,
        weights: &[Self::Integers; 4],
        inputs: &[i32; 4],
        mut sums: Self::Integers,
    ) -> Self::Integers {
        for (weights, inputs) in weights.iter().zip(inputs) {
            let [a, b, c, d] = inputs.to_le_bytes().map(|byte| i16::from(byte as i8));
            for (shift, pair) in [(0, I16Pair::new(a, c)), (-8, I16Pair::new(b, d))] {
                let weights = self.and(self.shift(*weights, shift), [0x00ff_00ff; LANES]);
                sums = self.dot_pairs(weights, [pair.0; LANES], sums);
            }
        }
        sums
    }

    #[inline(always)]
    fn dot_pairs(self, a: Self::Integers, b: Self::Integers, c: Self::Integers) -> Self::Integers {
        let sums = zip(a, b, |a, b| {
            let (a, b) = (I16Pair(a), I16Pair(b));
            let low = i32::from(a.low()) * i32::from(b.low());
            low.wrapping_add(i32::from(a.high()) * i32::from(b.high()))
        });
        self.add_i32(sums, c)
    }
}
