//! AVX-512: a block is one of the 32 registers.

#![cfg(target_arch = "x86_64")]

use std::arch::asm;
use std::arch::x86_64::*;

use super::operations::{
    Block, I16Pair, InstructionSet, IntegerSimd, Kernel, QuadRun, Simd, WeightRange, quads_in_i16,
};
use crate::LANES;

/// With `VNNI`, an integer dot product is one instruction instead of two.
#[derive(Clone, Copy, Debug)]
pub(super) struct Avx512<const VNNI: bool>(());

impl<const VNNI: bool> InstructionSet for Avx512<VNNI> {
    const NAME: &'static str = if VNNI { "avx512vnni" } else { "avx512" };

    fn detect() -> Option<Self> {
        let has_base = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
        (has_base && (!VNNI || is_x86_feature_detected!("avx512vnni"))).then_some(Self(()))
    }

    #[inline(always)]
    fn for_floats(self) -> impl Simd {
        Avx512::<false>(())
    }
}

#[target_feature(enable = "avx512f,avx512bw")]
#[inline(never)]
fn enter<const VNNI: bool>(simd: Avx512<VNNI>, kernel: impl Kernel) {
    kernel.run(simd);
}

#[target_feature(enable = "avx512f,avx512bw")]
#[inline]
fn accumulate(a: __m512, b: __m512, mut c: __m512) -> __m512 {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("vfmadd231ps {}, {}, {}", inout(zmm_reg) c, in(zmm_reg) a, in(zmm_reg) b, options(nomem, nostack));
    }
    c
}

#[target_feature(enable = "avx512f,avx512bw")]
#[inline]
fn dot_pairs(a: __m512i, b: __m512i, mut c: __m512i) -> __m512i {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "vpmaddwd {0}, {1}, {2}",
            "vpaddd {3}, {3}, {0}",
            out(zmm_reg) _, in(zmm_reg) a, in(zmm_reg) b, inout(zmm_reg) c,
            options(nomem, nostack),
        );
    }
    c
}

/// # Safety
/// The CPU must have VNNI.
#[target_feature(enable = "avx512f,avx512bw")]
#[inline]
unsafe fn dot_pairs_vnni(a: __m512i, b: __m512i, mut c: __m512i) -> __m512i {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) c, in(zmm_reg) a, in(zmm_reg) b, options(nomem, nostack));
    }
    c
}

/// # Safety
/// The CPU must have VNNI.
#[target_feature(enable = "avx512f,avx512bw")]
#[inline]
unsafe fn dot_quad_vnni(unsigned: __m512i, signed: __m512i, mut sums: __m512i) -> __m512i {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("vpdpbusd {}, {}, {}", inout(zmm_reg) sums, in(zmm_reg) unsigned, in(zmm_reg) signed, options(nomem, nostack));
    }
    sums
}

// Every block below is sound for one reason: `self` proves that the CPU has the features.
#[allow(clippy::undocumented_unsafe_blocks)]
impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type Vector = __m512;

    const TILE_ROWS: usize = 6;
    const TILE_PANELS: usize = 4;
    const HAS_FMA: bool = true;

    #[inline(always)]
    fn run(self, kernel: impl Kernel) {
        unsafe { enter(self, kernel) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn load(self, from: &Block) -> Self::Vector {
        unsafe { _mm512_loadu_ps(from.as_ptr()) }
    }

    #[inline(always)]
    fn store(self, value: Self::Vector, to: &mut Block) {
        unsafe { _mm512_storeu_ps(to.as_mut_ptr(), value) }
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        unsafe { _mm512_add_ps(a, b) }
    }

    #[inline(always)]
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        unsafe { _mm512_sub_ps(a, b) }
    }

    #[inline(always)]
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        unsafe { _mm512_mul_ps(a, b) }
    }

    #[inline(always)]
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        unsafe { _mm512_div_ps(a, b) }
    }

    #[inline(always)]
    fn sum_of_lanes(self, value: Self::Vector) -> f32 {
        unsafe { _mm512_reduce_add_ps(value) }
    }

    #[inline(always)]
    fn max_of_lanes(self, value: Self::Vector) -> f32 {
        unsafe { _mm512_reduce_max_ps(value) }
    }

    #[inline(always)]
    fn as_integers(self, value: Self::Vector) -> Self::Integers {
        unsafe { _mm512_castps_si512(value) }
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn load_f16(self, from: &[u8; 2 * LANES]) -> Self::Vector {
        unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from.as_ptr().cast())) }
    }

    #[inline(always)]
    fn load_i8(self, from: &[u8; LANES]) -> Self::Vector {
        unsafe { _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from.as_ptr().cast()))) }
    }

    #[inline(always)]
    fn to_floats(self, value: Self::Integers) -> Self::Vector {
        unsafe { _mm512_cvtepi32_ps(value) }
    }

    #[inline(always)]
    fn as_floats(self, value: Self::Integers) -> Self::Vector {
        unsafe { _mm512_castsi512_ps(value) }
    }

    #[inline(always)]
    fn if_greater(self, [a, b]: [Self::Vector; 2], [yes, no]: [Self::Vector; 2]) -> Self::Vector {
        unsafe { _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_GT_OQ>(a, b), no, yes) }
    }

    #[inline(always)]
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        unsafe { _mm512_max_ps(a, b) }
    }

    #[inline(always)]
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        unsafe { _mm512_min_ps(a, b) }
    }

    #[inline(always)]
    fn accumulate(self, a: f32, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        unsafe { accumulate(self.splat(a), b, c) }
    }

    #[inline(always)]
    fn store_low_bits(self, value: Self::Vector, to: &mut [u16; LANES]) {
        unsafe {
            _mm256_storeu_si256(
                to.as_mut_ptr().cast(),
                _mm512_cvtepi32_epi16(_mm512_castps_si512(value)),
            )
        }
    }
}

// As above, `self` proves that the CPU has the features.
#[allow(clippy::undocumented_unsafe_blocks)]
impl<const VNNI: bool> IntegerSimd for Avx512<VNNI> {
    type Integers = __m512i;

    const SIGNED_BYTES: bool = !VNNI;
    const BYTE_DOT: Option<WeightRange> = if VNNI { Some(WeightRange::EightBits) } else { None };

    #[inline(always)]
    fn splat_i32(self, value: i32) -> Self::Integers {
        unsafe { _mm512_set1_epi32(value) }
    }

    #[inline(always)]
    fn load_i32(self, from: &[i32; LANES]) -> Self::Integers {
        unsafe { _mm512_loadu_si512(from.as_ptr().cast()) }
    }

    #[inline(always)]
    fn store_i32(self, value: Self::Integers, to: &mut [i32; LANES]) {
        unsafe { _mm512_storeu_si512(to.as_mut_ptr().cast(), value) }
    }

    #[inline(always)]
    fn add_i32(self, a: Self::Integers, b: Self::Integers) -> Self::Integers {
        unsafe { _mm512_add_epi32(a, b) }
    }

    #[inline(always)]
    fn load_bytes(self, from: &[u8; 4 * LANES]) -> Self::Integers {
        unsafe { _mm512_loadu_si512(from.as_ptr().cast()) }
    }

    #[inline(always)]
    fn load_i16(self, from: &[u8; 2 * LANES]) -> Self::Integers {
        unsafe { _mm512_cvtepi16_epi32(_mm256_loadu_si256(from.as_ptr().cast())) }
    }

    #[inline(always)]
    fn and(self, a: Self::Integers, b: Self::Integers) -> Self::Integers {
        unsafe { _mm512_and_si512(a, b) }
    }

    #[inline(always)]
    fn xor(self, a: Self::Integers, b: Self::Integers) -> Self::Integers {
        unsafe { _mm512_xor_si512(a, b) }
    }

    #[inline(always)]
    fn shift(self, value: Self::Integers, by: i32) -> Self::Integers {
        unsafe {
            let count = _mm_cvtsi32_si128(by.abs());
            if by < 0 { _mm512_srl_epi32(value, count) } else { _mm512_sll_epi32(value, count) }
        }
    }

    #[inline(always)]
    fn dot_quads<const BITS: usize>(
        self,
        weights: &[Self::Integers; 4],
        inputs: &[i32; 4],
        mut sums: Self::Integers,
    ) -> Self::Integers {
        unsafe {
            let mut pairs = _mm512_setzero_si512();
            for quad in 0..4 {
                let (mut weights, mut inputs) = (weights[quad], _mm512_set1_epi32(inputs[quad]));
                if VNNI {
                    sums = dot_quad_vnni(weights, inputs, sums);
                    continue;
                }
                if BITS == 8 {
                    let (is_negative, zero) =
                        (_mm512_movepi8_mask(weights), _mm512_setzero_si512());
                    inputs = _mm512_mask_sub_epi8(inputs, is_negative, zero, inputs);
                    weights = _mm512_abs_epi8(weights);
                }
                pairs = _mm512_add_epi16(pairs, _mm512_maddubs_epi16(weights, inputs));
                if (quad + 1).is_multiple_of(quads_in_i16(BITS)) {
                    sums = _mm512_add_epi32(sums, _mm512_madd_epi16(pairs, _mm512_set1_epi16(1)));
                    pairs = _mm512_setzero_si512();
                }
            }
        }
        sums
    }

    #[inline(always)]
    fn accumulate_quads<const ROWS: usize, const PANELS: usize>(
        self,
        inputs: [&[i32; 4]; ROWS],
        weights: [&QuadRun; PANELS],
        sums: &mut [[Self::Integers; PANELS]; ROWS],
    ) {
        assert!(VNNI);
        for quad in 0..4 {
            let mut panels = [self.splat_i32(0); PANELS];
            for (panel, weights) in panels.iter_mut().zip(weights) {
                *panel = self.load_i32(&weights[quad]);
            }
            for (sums, inputs) in sums.iter_mut().zip(inputs) {
                let inputs = self.splat_i32(inputs[quad]);
                for (sums, weights) in sums.iter_mut().zip(panels) {
                    *sums = unsafe { dot_quad_vnni(weights, inputs, *sums) };
                }
            }
        }
    }

    #[inline(always)]
    fn interleave_quads(self, rows: &[[u8; LANES]; 4]) -> Self::Integers {
        // Transposes 4×4 words, and then 4×4 bytes within each 128 bits.
        const ORDER: [u8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];
        unsafe {
            let order = _mm_loadu_si128(ORDER.as_ptr().cast());
            let rows = self.load_bytes(bytemuck::cast_ref(rows));
            let words = _mm512_permutexvar_epi32(_mm512_cvtepu8_epi32(order), rows);
            _mm512_shuffle_epi8(words, _mm512_broadcast_i32x4(order))
        }
    }

    #[inline(always)]
    fn mul_i32(self, a: Self::Integers, b: Self::Integers) -> Self::Integers {
        unsafe { _mm512_mullo_epi32(a, b) }
    }

    #[inline(always)]
    fn store_low_bytes(self, value: Self::Integers, to: &mut [u8; LANES]) {
        unsafe { _mm_storeu_si128(to.as_mut_ptr().cast(), _mm512_cvtepi32_epi8(value)) }
    }

    #[inline(always)]
    fn dot_pairs(self, a: Self::Integers, b: Self::Integers, c: Self::Integers) -> Self::Integers {
        unsafe { if VNNI { dot_pairs_vnni(a, b, c) } else { dot_pairs(a, b, c) } }
    }

    #[inline(always)]
    fn widen_pairs(
        self,
        rows: [&[u8; LANES]; 2],
        flip: u8,
        zero_points: &[I16Pair; LANES],
    ) -> Self::Integers {
        unsafe {
            let (flip, zeros) = (_mm_set1_epi8(flip as i8), self.load_pairs(zero_points));
            let low = _mm_xor_si128(_mm_loadu_si128(rows[0].as_ptr().cast()), flip);
            let high = _mm_xor_si128(_mm_loadu_si128(rows[1].as_ptr().cast()), flip);
            let high = _mm512_slli_epi32::<16>(_mm512_cvtepu8_epi32(high));
            _mm512_sub_epi16(_mm512_or_si512(_mm512_cvtepu8_epi32(low), high), zeros)
        }
    }
}
