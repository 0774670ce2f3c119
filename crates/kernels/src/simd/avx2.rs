//! AVX2 with FMA and F16C: a block is two of the 16 registers.

#![cfg(target_arch = "x86_64")]

use std::arch::asm;
use std::arch::x86_64::*;

use super::operations::{
    Block, I16Pair, InstructionSet, IntegerSimd, Kernel, QuadRun, Simd, WeightRange, quads_in_i16,
};
use crate::LANES;

#[derive(Clone, Copy, Debug)]
pub(super) struct Avx2(());

impl InstructionSet for Avx2 {
    const NAME: &'static str = "avx2";

    fn detect() -> Option<Self> {
        let has_floats = is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        (is_x86_feature_detected!("avx2") && has_floats).then_some(Self(()))
    }
}

#[target_feature(enable = "avx2,f16c,fma")]
#[inline(never)]
fn enter(simd: Avx2, kernel: impl Kernel) {
    kernel.run(simd);
}

#[target_feature(enable = "avx2,fma")]
#[inline]
fn accumulate(a: __m256, b: __m256, mut c: __m256) -> __m256 {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("vfmadd231ps {}, {}, {}", inout(ymm_reg) c, in(ymm_reg) a, in(ymm_reg) b, options(nomem, nostack));
    }
    c
}

#[target_feature(enable = "avx2,fma")]
#[inline]
fn horner_step(mut a: __m256, b: __m256, c: __m256) -> __m256 {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!("vfmadd213ps {}, {}, {}", inout(ymm_reg) a, in(ymm_reg) b, in(ymm_reg) c, options(nomem, nostack));
    }
    a
}

#[target_feature(enable = "avx2,fma")]
#[inline]
fn dot_pairs(a: [__m256i; 2], b: [__m256i; 2], mut c: [__m256i; 2]) -> [__m256i; 2] {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "vpmaddwd {t}, {a0}, {b0}",
            "vpmaddwd {a1}, {a1}, {b1}",
            "vpaddd {c0}, {c0}, {t}",
            "vpaddd {c1}, {c1}, {a1}",
            t = out(ymm_reg) _, a0 = in(ymm_reg) a[0], a1 = inlateout(ymm_reg) a[1] => _,
            b0 = in(ymm_reg) b[0], b1 = in(ymm_reg) b[1],
            c0 = inout(ymm_reg) c[0], c1 = inout(ymm_reg) c[1],
            options(nomem, nostack),
        );
    }
    c
}

/// `weights` must be unsigned and at most 128, or else the sum of two products could saturate.
#[target_feature(enable = "avx2")]
#[inline]
fn dot_quad(weights: [__m256i; 2], inputs: __m256i, mut sums: [__m256i; 2]) -> [__m256i; 2] {
    // A tile leaves no register for these.
    #[repr(align(32))]
    struct Ones([i16; LANES]);
    let ones: &'static Ones = &Ones([1; LANES]);
    // SAFETY: it touches only these registers, and reads `ones`.
    unsafe {
        asm!(
            "vpmaddubsw {t}, {w0}, {x}",
            "vpmaddubsw {x}, {w1}, {x}",
            "vpmaddwd {t}, {t}, [{ones}]",
            "vpmaddwd {x}, {x}, [{ones}]",
            "vpaddd {s0}, {s0}, {t}",
            "vpaddd {s1}, {s1}, {x}",
            t = out(ymm_reg) _, x = inout(ymm_reg) inputs => _, ones = in(reg) ones.0.as_ptr(),
            w0 = in(ymm_reg) weights[0], w1 = in(ymm_reg) weights[1],
            s0 = inout(ymm_reg) sums[0], s1 = inout(ymm_reg) sums[1],
            options(readonly, nostack, preserves_flags),
        );
    }
    sums
}

// Every block below is sound for one reason: `self` proves that the CPU has the features.
#[allow(clippy::undocumented_unsafe_blocks)]
impl Simd for Avx2 {
    type Vector = [__m256; 2];

    const TILE_ROWS: usize = 6;
    const TILE_PANELS: usize = 1;
    const HAS_FMA: bool = true;

    #[inline(always)]
    fn run(self, kernel: impl Kernel) {
        unsafe { enter(self, kernel) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        unsafe { [_mm256_set1_ps(value); 2] }
    }

    #[inline(always)]
    fn load(self, from: &Block) -> Self::Vector {
        unsafe { [_mm256_loadu_ps(from.as_ptr()), _mm256_loadu_ps(from[8..].as_ptr())] }
    }

    #[inline(always)]
    fn store(self, value: Self::Vector, to: &mut Block) {
        unsafe {
            _mm256_storeu_ps(to.as_mut_ptr(), value[0]);
            _mm256_storeu_ps(to[8..].as_mut_ptr(), value[1]);
        }
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        unsafe { [_mm256_add_ps(a[0], b[0]), _mm256_add_ps(a[1], b[1])] }
    }

    #[inline(always)]
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        unsafe { [_mm256_sub_ps(a[0], b[0]), _mm256_sub_ps(a[1], b[1])] }
    }

    #[inline(always)]
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        unsafe { [_mm256_mul_ps(a[0], b[0]), _mm256_mul_ps(a[1], b[1])] }
    }

    #[inline(always)]
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        unsafe { [_mm256_div_ps(a[0], b[0]), _mm256_div_ps(a[1], b[1])] }
    }

    #[inline(always)]
    fn sum_of_lanes(self, value: Self::Vector) -> f32 {
        unsafe {
            let eight = _mm256_add_ps(value[0], value[1]);
            let four = _mm_add_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn max_of_lanes(self, value: Self::Vector) -> f32 {
        unsafe {
            let eight = _mm256_max_ps(value[0], value[1]);
            let four = _mm_max_ps(_mm256_castps256_ps128(eight), _mm256_extractf128_ps::<1>(eight));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }

    #[inline(always)]
    fn as_integers(self, value: Self::Vector) -> Self::Integers {
        unsafe { [_mm256_castps_si256(value[0]), _mm256_castps_si256(value[1])] }
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        unsafe { [_mm256_fmadd_ps(a[0], b[0], c[0]), _mm256_fmadd_ps(a[1], b[1], c[1])] }
    }

    #[inline(always)]
    fn load_f16(self, from: &[u8; 2 * LANES]) -> Self::Vector {
        unsafe {
            [
                _mm256_cvtph_ps(_mm_loadu_si128(from.as_ptr().cast())),
                _mm256_cvtph_ps(_mm_loadu_si128(from[from.len() / 2..].as_ptr().cast())),
            ]
        }
    }

    #[inline(always)]
    fn load_i8(self, from: &[u8; LANES]) -> Self::Vector {
        self.to_floats(unsafe {
            [
                _mm256_cvtepi8_epi32(_mm_loadl_epi64(from.as_ptr().cast())),
                _mm256_cvtepi8_epi32(_mm_loadl_epi64(from[from.len() / 2..].as_ptr().cast())),
            ]
        })
    }

    #[inline(always)]
    fn to_floats(self, value: Self::Integers) -> Self::Vector {
        unsafe { [_mm256_cvtepi32_ps(value[0]), _mm256_cvtepi32_ps(value[1])] }
    }

    #[inline(always)]
    fn as_floats(self, value: Self::Integers) -> Self::Vector {
        unsafe { [_mm256_castsi256_ps(value[0]), _mm256_castsi256_ps(value[1])] }
    }

    #[inline(always)]
    fn if_greater(self, [a, b]: [Self::Vector; 2], [yes, no]: [Self::Vector; 2]) -> Self::Vector {
        unsafe {
            [
                _mm256_blendv_ps(no[0], yes[0], _mm256_cmp_ps::<_CMP_GT_OQ>(a[0], b[0])),
                _mm256_blendv_ps(no[1], yes[1], _mm256_cmp_ps::<_CMP_GT_OQ>(a[1], b[1])),
            ]
        }
    }

    #[inline(always)]
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        unsafe { [_mm256_max_ps(a[0], b[0]), _mm256_max_ps(a[1], b[1])] }
    }

    #[inline(always)]
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        unsafe { [_mm256_min_ps(a[0], b[0]), _mm256_min_ps(a[1], b[1])] }
    }

    #[inline(always)]
    fn accumulate(self, a: f32, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        let a = self.splat(a);
        unsafe { [accumulate(a[0], b[0], c[0]), accumulate(a[1], b[1], c[1])] }
    }

    #[inline(always)]
    fn horner_step(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        unsafe { [horner_step(a[0], b[0], c[0]), horner_step(a[1], b[1], c[1])] }
    }

    #[inline(always)]
    fn store_low_bits(self, value: Self::Vector, to: &mut [u16; LANES]) {
        unsafe {
            let mask = _mm256_set1_epi32(0xffff);
            let low = _mm256_and_si256(_mm256_castps_si256(value[0]), mask);
            let high = _mm256_and_si256(_mm256_castps_si256(value[1]), mask);
            let halves = _mm256_permute4x64_epi64::<0b11_01_10_00>(_mm256_packus_epi32(low, high));
            _mm256_storeu_si256(to.as_mut_ptr().cast(), halves);
        }
    }
}

// As above, `self` proves that the CPU has the features.
#[allow(clippy::undocumented_unsafe_blocks)]
impl IntegerSimd for Avx2 {
    type Integers = [__m256i; 2];

    const SIGNED_BYTES: bool = true;
    const BYTE_DOT: Option<WeightRange> = Some(WeightRange::SevenBits);

    #[inline(always)]
    fn splat_i32(self, value: i32) -> Self::Integers {
        unsafe { [_mm256_set1_epi32(value); 2] }
    }

    #[inline(always)]
    fn load_i32(self, from: &[i32; LANES]) -> Self::Integers {
        unsafe {
            [
                _mm256_loadu_si256(from.as_ptr().cast()),
                _mm256_loadu_si256(from[8..].as_ptr().cast()),
            ]
        }
    }

    #[inline(always)]
    fn store_i32(self, value: Self::Integers, to: &mut [i32; LANES]) {
        unsafe {
            _mm256_storeu_si256(to.as_mut_ptr().cast(), value[0]);
            _mm256_storeu_si256(to[8..].as_mut_ptr().cast(), value[1]);
        }
    }

    #[inline(always)]
    fn add_i32(self, a: Self::Integers, b: Self::Integers) -> Self::Integers {
        unsafe { [_mm256_add_epi32(a[0], b[0]), _mm256_add_epi32(a[1], b[1])] }
    }

    #[inline(always)]
    fn load_bytes(self, from: &[u8; 4 * LANES]) -> Self::Integers {
        unsafe {
            [
                _mm256_loadu_si256(from.as_ptr().cast()),
                _mm256_loadu_si256(from[from.len() / 2..].as_ptr().cast()),
            ]
        }
    }

    #[inline(always)]
    fn load_i16(self, from: &[u8; 2 * LANES]) -> Self::Integers {
        unsafe {
            [
                _mm256_cvtepi16_epi32(_mm_loadu_si128(from.as_ptr().cast())),
                _mm256_cvtepi16_epi32(_mm_loadu_si128(from[from.len() / 2..].as_ptr().cast())),
            ]
        }
    }

    #[inline(always)]
    fn and(self, a: Self::Integers, b: Self::Integers) -> Self::Integers {
        unsafe { [_mm256_and_si256(a[0], b[0]), _mm256_and_si256(a[1], b[1])] }
    }

    #[inline(always)]
    fn xor(self, a: Self::Integers, b: Self::Integers) -> Self::Integers {
        unsafe { [_mm256_xor_si256(a[0], b[0]), _mm256_xor_si256(a[1], b[1])] }
    }

    #[inline(always)]
    fn shift(self, value: Self::Integers, by: i32) -> Self::Integers {
        unsafe {
            let count = _mm_cvtsi32_si128(by.abs());
            match by < 0 {
                true => [_mm256_srl_epi32(value[0], count), _mm256_srl_epi32(value[1], count)],
                false => [_mm256_sll_epi32(value[0], count), _mm256_sll_epi32(value[1], count)],
            }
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
            let mut pairs = [_mm256_setzero_si256(); 2];
            for quad in 0..4 {
                for side in 0..2 {
                    let (mut weights, mut inputs) =
                        (weights[quad][side], _mm256_set1_epi32(inputs[quad]));
                    if BITS == 8 {
                        (weights, inputs) =
                            (_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights));
                    }
                    pairs[side] =
                        _mm256_add_epi16(pairs[side], _mm256_maddubs_epi16(weights, inputs));
                    if (quad + 1).is_multiple_of(quads_in_i16(BITS)) {
                        let wide = _mm256_madd_epi16(pairs[side], _mm256_set1_epi16(1));
                        (sums[side], pairs[side]) =
                            (_mm256_add_epi32(sums[side], wide), _mm256_setzero_si256());
                    }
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
        for quad in 0..4 {
            for (panel, weights) in weights.into_iter().enumerate() {
                let weights = self.load_i32(&weights[quad]);
                for (sums, inputs) in sums.iter_mut().zip(inputs) {
                    sums[panel] =
                        unsafe { dot_quad(weights, _mm256_set1_epi32(inputs[quad]), sums[panel]) };
                }
            }
        }
    }

    #[inline(always)]
    fn move_bytes(self, [a, b]: Self::Integers, by: u8) -> Self::Integers {
        unsafe {
            let by = _mm256_set1_epi8(by as i8);
            [_mm256_add_epi8(a, by), _mm256_add_epi8(b, by)]
        }
    }

    #[inline(always)]
    fn interleave_quads(self, rows: &[[u8; LANES]; 4]) -> Self::Integers {
        unsafe {
            // Brings four bytes of each row into each 128 bits, and transposes those.
            let [ab, cd] = self.load_bytes(bytemuck::cast_ref(rows));
            let order = _mm256_setr_epi32(0, 4, 2, 6, 1, 5, 3, 7);
            let (ab, cd) =
                (_mm256_permutevar8x32_epi32(ab, order), _mm256_permutevar8x32_epi32(cd, order));
            let transposed = _mm256_broadcastsi128_si256(_mm_setr_epi8(
                0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15,
            ));
            [
                _mm256_shuffle_epi8(_mm256_unpacklo_epi64(ab, cd), transposed),
                _mm256_shuffle_epi8(_mm256_unpackhi_epi64(ab, cd), transposed),
            ]
        }
    }

    #[inline(always)]
    fn mul_i32(self, a: Self::Integers, b: Self::Integers) -> Self::Integers {
        unsafe { [_mm256_mullo_epi32(a[0], b[0]), _mm256_mullo_epi32(a[1], b[1])] }
    }

    #[inline(always)]
    fn store_low_bytes(self, [a, b]: Self::Integers, to: &mut [u8; LANES]) {
        unsafe {
            let mask = _mm256_set1_epi32(0xff);
            let halves = _mm256_packus_epi32(_mm256_and_si256(a, mask), _mm256_and_si256(b, mask));
            let order = _mm256_setr_epi32(0, 4, 1, 5, 0, 0, 0, 0);
            let bytes = _mm256_permutevar8x32_epi32(_mm256_packus_epi16(halves, halves), order);
            _mm_storeu_si128(to.as_mut_ptr().cast(), _mm256_castsi256_si128(bytes));
        }
    }

    #[inline(always)]
    fn dot_pairs(self, a: Self::Integers, b: Self::Integers, c: Self::Integers) -> Self::Integers {
        unsafe { dot_pairs(a, b, c) }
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
            let first = _mm256_cvtepu8_epi16(_mm_unpacklo_epi8(low, high));
            let second = _mm256_cvtepu8_epi16(_mm_unpackhi_epi8(low, high));
            [_mm256_sub_epi16(first, zeros[0]), _mm256_sub_epi16(second, zeros[1])]
        }
    }
}
