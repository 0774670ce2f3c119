//! Instruction sets, chosen at run time.
//!
//! Each set has a *token*: an empty type whose values exist only after the CPU's features were
//! detected, so that its methods are safe. A [`Kernel`] is written once, generic over the token.
//!
//! To add a set, write a module with a token that implements [`Simd`], `IntegerSimd` and
//! [`InstructionSet`], and add a line to `instruction_sets!` below. Nothing else names a set.

mod avx2;
mod avx512;
mod neon;
mod operations;
mod portable;
mod prefetch;
mod transpose;
mod wide;

pub use operations::{Block, I16Pair, WeightRange};
use operations::{InstructionSet, IntegerSimd};
pub(crate) use operations::{Kernel, QuadRun, Simd};
pub(crate) use prefetch::{prefetch_l1, prefetch_l2};
pub(crate) use transpose::transpose;
pub(crate) use wide::Wide;

/// An instruction set that this CPU can run.
#[derive(Clone, Copy, Debug)]
pub struct Isa(IsaToken);

/// Defines `IsaToken`, with a variant for each set, and the methods of [`Isa`] that match on it.
macro_rules! instruction_sets {
    ($($(#[$cfg:meta])? $variant:ident($token:ty),)+) => {
        #[derive(Clone, Copy, Debug)]
        enum IsaToken {
            $($(#[$cfg])? $variant($token),)+
        }

        impl Isa {
            /// Every instruction set that this CPU runs, fastest first.
            pub fn available() -> impl Iterator<Item = Self> + Clone {
                [$($(#[$cfg])? <$token>::detect().map(IsaToken::$variant),)+]
                    .into_iter()
                    .flatten()
                    .map(Self)
            }

            /// The name by which `CLOISTER_ISA` selects it, such as `avx2`.
            pub fn name(self) -> &'static str {
                match self.0 {
                    $($(#[$cfg])? IsaToken::$variant(_) => <$token>::NAME,)+
                }
            }

            /// The panels of weights in its widest GEMM tile.
            pub fn tile_panels(self) -> usize {
                match self.0 {
                    $($(#[$cfg])? IsaToken::$variant(_) => <$token>::TILE_PANELS,)+
                }
            }

            /// The weights for which it runs
            /// [`Convolution::run_bytes`](crate::Convolution::run_bytes), if any.
            fn byte_dot(self) -> Option<WeightRange> {
                match self.0 {
                    $($(#[$cfg])? IsaToken::$variant(_) => <$token>::BYTE_DOT,)+
                }
            }

            /// Runs `kernel` with this set's CPU features.
            pub(crate) fn run(self, kernel: impl Kernel) {
                match self.0 {
                    $($(#[$cfg])? IsaToken::$variant(token) => token.for_floats().run(kernel),)+
                }
            }

            /// Like [`run`](Self::run), with the same result, to the bit, on every set.
            pub(crate) fn run_reproducible(self, kernel: impl Kernel) {
                match self.0 {
                    $($(#[$cfg])? IsaToken::$variant(token) => token.with_fma().run(kernel),)+
                }
            }

            /// Like [`run`](Self::run), with the set's fastest integer dot product.
            pub(crate) fn run_integer(self, kernel: impl Kernel) {
                match self.0 {
                    $($(#[$cfg])? IsaToken::$variant(token) => token.run(kernel),)+
                }
            }
        }
    };
}

// Fastest first.
instruction_sets! {
    #[cfg(target_arch = "x86_64")] Avx512Vnni(avx512::Avx512<true>),
    #[cfg(target_arch = "x86_64")] Avx512(avx512::Avx512<false>),
    #[cfg(target_arch = "x86_64")] Avx2(avx2::Avx2),
    #[cfg(target_arch = "aarch64")] NeonI8mm(neon::Neon<{ neon::I8MM }>),
    #[cfg(target_arch = "aarch64")] NeonDot(neon::Neon<{ neon::DOTPROD }>),
    #[cfg(target_arch = "aarch64")] Neon(neon::Neon<{ neon::BASE }>),
    Portable(portable::Portable<false>),
}

impl Isa {
    /// The fastest instruction set that this CPU runs.
    pub fn best() -> Self {
        Self::available().next().expect("every CPU runs the portable kernels")
    }

    /// Whether it runs [`Convolution::run_bytes`](crate::Convolution::run_bytes) for such weights.
    pub fn has_byte_dot(self, weights: WeightRange) -> bool {
        self.byte_dot().is_some_and(|widest| weights <= widest)
    }

    /// Lets the compiler vectorize `work`, which must be `#[inline(always)]`, for this set. Rust
    /// neither fuses nor reorders float operations, so the result is the same on every set.
    pub(crate) fn vectorize(self, work: impl FnOnce()) {
        struct Closure<F>(F);
        impl<F: FnOnce()> Kernel for Closure<F> {
            #[inline(always)]
            fn run<S: Simd>(self, _: S) {
                self.0();
            }
        }
        self.run(Closure(work));
    }
}
