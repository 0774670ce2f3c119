//! Plain Rust, which the compiler maps to the vectors that every CPU of the target has.

use super::{Block, Kernel, Simd};

/// With `FUSES`, it rounds as the vector units do, at the price of a library call.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable<const FUSES: bool>;

#[inline(always)]
fn zip(mut a: Block, b: Block, f: impl Fn(f32, f32) -> f32) -> Block {
    for (a, b) in a.iter_mut().zip(b) {
        *a = f(*a, b);
    }
    a
}

impl<const FUSES: bool> Simd for Portable<FUSES> {
    type Vector = Block;

    const TILE_PIXELS: usize = 2;
    const TILE_PANELS: usize = 1;
    const FUSES: bool = FUSES;

    #[inline(never)]
    fn run(self, kernel: impl Kernel) {
        kernel.run(self);
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Block {
        [value; crate::LANES]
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
        match FUSES {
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

    #[inline(always)]
    fn add_whole(self, a: Block, b: Block) -> Block {
        zip(a, b, crate::integer::add_whole)
    }

    #[inline(always)]
    fn add_pairs(self, a: Block, b: Block, c: Block) -> Block {
        let sums = zip(a, b, |a, b| {
            let (a, b) = (a.to_bits() as i32, b.to_bits() as i32);
            let low = i32::from(a as i16) * i32::from(b as i16);
            f32::from_bits(low.wrapping_add((a >> 16) * (b >> 16)) as u32)
        });
        self.add_whole(sums, c)
    }
}
