//! Plain Rust, which the compiler maps to the vectors that every CPU of the target has.

use super::operations::{Block, I16Pair, InstructionSet, IntegerSimd, Kernel, Simd};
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
    fn mul_add(self, a: Block, b: Block, c: Block) -> Block {
        match HAS_FMA {
            true => std::array::from_fn(|lane| a[lane].mul_add(b[lane], c[lane])),
            false => self.add(self.mul(a, b), c),
        }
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
    fn dot_pairs(self, a: Self::Integers, b: Self::Integers, c: Self::Integers) -> Self::Integers {
        let sums = zip(a, b, |a, b| {
            let (a, b) = (I16Pair(a), I16Pair(b));
            let low = i32::from(a.low()) * i32::from(b.low());
            low.wrapping_add(i32::from(a.high()) * i32::from(b.high()))
        });
        self.add_i32(sums, c)
    }
}
