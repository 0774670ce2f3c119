//! Instruction sets, chosen at run time.
//!
//! A token type exists only after its CPU features were detected, so its methods are safe.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod pairs;
mod portable;

use pairs::OnPairs;

use crate::LANES;

/// An instruction set that this CPU can run.
#[derive(Clone, Copy, Debug)]
pub struct Isa(Token);

#[derive(Clone, Copy, Debug)]
enum Token {
    #[cfg(target_arch = "x86_64")]
    Vnni(avx512::Avx512<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    Portable(portable::Portable<false>),
}

impl Isa {
    /// Every instruction set that this CPU runs, fastest first.
    pub fn available() -> impl Iterator<Item = Self> + Clone {
        [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Token::Vnni),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Token::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Token::Avx2),
            Some(Token::Portable(portable::Portable)),
        ]
        .into_iter()
        .flatten()
        .map(Self)
    }

    pub fn best() -> Self {
        Self::available().next().unwrap_or(Self(Token::Portable(portable::Portable)))
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Vnni(_) => "avx512vnni",
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => "avx2",
            Token::Portable(_) => "portable",
        }
    }

    /// Runs a float product's code on pairs of `i16`.
    pub(crate) fn run_on_pairs(self, kernel: impl Kernel) {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Vnni(simd) => simd.run(OnPairs(kernel)),
            _ => self.run(OnPairs(kernel)),
        }
    }

    /// Like [`run`](Self::run), with the same bits on every instruction set.
    pub(crate) fn run_reproducible(self, kernel: impl Kernel) {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Vnni(simd) => simd.without_vnni().run(kernel),
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(simd) => simd.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(simd) => simd.run(kernel),
            Token::Portable(_) => portable::Portable::<true>.run(kernel),
        }
    }

    /// Lets the compiler use the vectors for `work`, which must be `#[inline(always)]`. Rust fuses
    /// and reorders nothing, so the bits are the same on every instruction set.
    pub(crate) fn with(self, work: impl FnOnce()) {
        struct Plain<F>(F);
        impl<F: FnOnce()> Kernel for Plain<F> {
            #[inline(always)]
            fn run<S: Simd>(self, _: S) {
                self.0();
            }
        }
        self.run(Plain(work));
    }

    pub(crate) fn run(self, kernel: impl Kernel) {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Vnni(simd) => simd.without_vnni().run(kernel),
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(simd) => simd.run(kernel),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(simd) => simd.run(kernel),
            Token::Portable(simd) => simd.run(kernel),
        }
    }
}

/// An operation written once for all instruction sets.
///
/// `run` and all that it calls in its loops must be `#[inline(always)]`: only code inlined into
/// [`Simd::run`] is compiled with the token's CPU features.
pub(crate) trait Kernel {
    fn run<S: Simd>(self, simd: S);
}

pub(crate) type Block = [f32; LANES];

/// Arithmetic on one block of channels, in as many registers as that takes.
pub(crate) trait Simd: Copy {
    type Vector: Copy;

    /// The pixels and panels of a product whose sums fit in the registers together.
    const TILE_PIXELS: usize;
    const TILE_PANELS: usize;
    /// Whether the CPU multiplies and adds in one instruction.
    const FUSES: bool;

    /// Runs `kernel` as a function of its own, with this token's CPU features.
    fn run(self, kernel: impl Kernel);

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, from: &Block) -> Self::Vector;
    fn store(self, value: Self::Vector, to: &mut Block);
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `b` if either is NaN, as on x86. The same holds for `min`.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// For each lane, the first choice if the first side is greater, and else the second.
    fn if_greater(self, sides: [Self::Vector; 2], choices: [Self::Vector; 2]) -> Self::Vector;
    /// Adds the lanes' bits as `i32`.
    fn add_whole(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Takes each lane of `a` and `b` as two `i16`, and adds their two products to the `i32` in `c`.
    fn add_pairs(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;

    /// [`mul_add`](Self::mul_add) for a register tile. Like `add_pairs`, it is in assembly where
    /// there are vectors, since the compiler would reorder a tile until its sums spill.
    #[inline(always)]
    fn accumulate(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        self.mul_add(a, b, c)
    }

    /// Stores the low 16 bits of each lane.
    #[inline(always)]
    fn store_halves(self, value: Self::Vector, to: &mut [u16; LANES]) {
        let mut block = [0.0; LANES];
        self.store(value, &mut block);
        *to = block.map(|lane| lane.to_bits() as u16);
    }

    /// Each lane as two `i16`: its bytes in `rows`, with the bits of `flip` inverted, less the two
    /// `i16` of `zeros`.
    #[inline(always)]
    fn pair_levels(self, rows: [&[u8; LANES]; 2], flip: u8, zeros: &Block) -> Self::Vector {
        self.load(&std::array::from_fn(|lane| {
            let [low, high] = rows.map(|row| u16::from(row[lane] ^ flip));
            let zeros = zeros[lane].to_bits();
            let [low, high] =
                [low.wrapping_sub(zeros as u16), high.wrapping_sub((zeros >> 16) as u16)];
            f32::from_bits(u32::from(low) | u32::from(high) << 16)
        }))
    }
}

/// The panels that the next register tile takes, of `left`.
#[inline(always)]
pub(crate) fn strip_panels(left: usize, most: usize) -> usize {
    if left >= most { most } else { left.min(2) }
}

/// Asks for a cache line. Any address will do: nothing is read.
#[inline(always)]
pub(crate) fn prefetch(address: *const f32) {
    request::<false>(address);
}

/// The same for a line that is needed within some hundred cycles, and so goes to the L1 cache.
#[inline(always)]
pub(crate) fn prefetch_near(address: *const f32) {
    request::<true>(address);
}

#[inline(always)]
fn request<const IS_NEAR: bool>(address: *const f32) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: SSE is part of x86-64, and a prefetch never faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        match IS_NEAR {
            true => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            false => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}
