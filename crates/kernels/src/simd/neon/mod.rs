//! Arm's NEON: a block is four of the 32 registers. Newer CPUs add dot products of bytes.

#![cfg(target_arch = "aarch64")]

mod bytes;

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use bytes::{join, sdot, sdot_tile, smmla, smmla_tile, swap_halves};

use super::operations::{
    Block, I16Pair, InstructionSet, IntegerSimd, Kernel, QuadRun, Simd, WeightRange,
};
use crate::LANES;

/// Only what every 64-bit Arm CPU has.
pub(super) const BASE: u8 = 0;
/// With `sdot`, as from Neoverse N1 and Apple's M1 on.
pub(super) const DOTPROD: u8 = 1;
/// With `smmla` too, as from Neoverse V1 and Apple's M2 on.
pub(super) const I8MM: u8 = 2;

#[derive(Clone, Copy, Debug)]
pub(super) struct Neon<const LEVEL: u8>(());

impl<const LEVEL: u8> InstructionSet for Neon<LEVEL> {
    const NAME: &'static str = ["neon", "neondot", "neoni8mm"][LEVEL as usize];

    fn detect() -> Option<Self> {
        let has_dot = LEVEL < DOTPROD || is_aarch64_feature_detected!("dotprod");
        (has_dot && (LEVEL < I8MM || is_aarch64_feature_detected!("i8mm"))).then_some(Self(()))
    }

    #[inline(always)]
    fn for_floats(self) -> impl Simd {
        Neon::<BASE>(())
    }
}

#[inline(never)]
fn enter<const LEVEL: u8>(simd: Neon<LEVEL>, kernel: impl Kernel) {
    kernel.run(simd);
}

#[target_feature(enable = "dotprod")]
#[inline(never)]
fn enter_dotprod<const LEVEL: u8>(simd: Neon<LEVEL>, kernel: impl Kernel) {
    kernel.run(simd);
}

#[target_feature(enable = "dotprod,i8mm")]
#[inline(never)]
fn enter_i8mm<const LEVEL: u8>(simd: Neon<LEVEL>, kernel: impl Kernel) {
    kernel.run(simd);
}

/// Applies an intrinsic to each of a block's four registers.
macro_rules! each {
    ($intrinsic:expr $(, $block:expr)+) => {
        unsafe {
            [
                $intrinsic($($block[0]),+),
                $intrinsic($($block[1]),+),
                $intrinsic($($block[2]),+),
                $intrinsic($($block[3]),+),
            ]
        }
    };
}

// Every block below is sound for one reason: `self` proves that the CPU has the features.
#[allow(clippy::undocumented_unsafe_blocks)]
impl<const LEVEL: u8> Simd for Neon<LEVEL> {
    type Vector = [float32x4_t; 4];

    // 24 registers of sums, four of weights, and the rest for inputs.
    const TILE_ROWS: usize = 6;
    const TILE_PANELS: usize = 1;
    const HAS_FMA: bool = true;

    #[inline(always)]
    fn run(self, kernel: impl Kernel) {
        if const { LEVEL == I8MM } {
            unsafe { enter_i8mm(self, kernel) }
        } else if const { LEVEL == DOTPROD } {
            unsafe { enter_dotprod(self, kernel) }
        } else {
            enter(self, kernel)
        }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Self::Vector {
        unsafe { [vdupq_n_f32(value); 4] }
    }

    #[inline(always)]
    fn load(self, from: &Block) -> Self::Vector {
        each!(vld1q_f32, [0, 4, 8, 12].map(|at| from.as_ptr().add(at)))
    }

    #[inline(always)]
    fn store(self, value: Self::Vector, to: &mut Block) {
        for (value, to) in value.into_iter().zip(to.as_chunks_mut::<4>().0) {
            unsafe { vst1q_f32(to.as_mut_ptr(), value) };
        }
    }

    #[inline(always)]
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each!(vaddq_f32, a, b)
    }

    #[inline(always)]
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each!(vsubq_f32, a, b)
    }

    #[inline(always)]
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each!(vmulq_f32, a, b)
    }

    #[inline(always)]
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        each!(vdivq_f32, a, b)
    }

    #[inline(always)]
    fn mul_add(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector {
        each!(vfmaq_f32, c, a, b)
    }

    #[inline(always)]
    fn accumulate(self, a: f32, b: Self::Vector, mut c: Self::Vector) -> Self::Vector {
        unsafe {
            asm!(
                "fmla {0:v}.4s, {4:v}.4s, {8:v}.s[0]",
                "fmla {1:v}.4s, {5:v}.4s, {8:v}.s[0]",
                "fmla {2:v}.4s, {6:v}.4s, {8:v}.s[0]",
                "fmla {3:v}.4s, {7:v}.4s, {8:v}.s[0]",
                inout(vreg) c[0], inout(vreg) c[1], inout(vreg) c[2], inout(vreg) c[3],
                in(vreg) b[0], in(vreg) b[1], in(vreg) b[2], in(vreg) b[3], in(vreg) a,
                options(nomem, nostack, preserves_flags),
            );
        }
        c
    }

    // `fmax` and `fmin` treat NaN and the sign of zero otherwise than x86 does.
    #[inline(always)]
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.if_greater([a, b], [a, b])
    }

    #[inline(always)]
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector {
        self.if_greater([b, a], [a, b])
    }

    #[inline(always)]
    fn if_greater(self, [a, b]: [Self::Vector; 2], [yes, no]: [Self::Vector; 2]) -> Self::Vector {
        let is_greater = each!(vcgtq_f32, a, b);
        each!(vbslq_f32, is_greater, yes, no)
    }

    #[inline(always)]
    fn sum_of_lanes(self, [a, b, c, d]: Self::Vector) -> f32 {
        unsafe { vaddvq_f32(vaddq_f32(vaddq_f32(a, c), vaddq_f32(b, d))) }
    }

    #[inline(always)]
    fn max_of_lanes(self, [a, b, c, d]: Self::Vector) -> f32 {
        unsafe { vmaxvq_f32(vmaxq_f32(vmaxq_f32(a, c), vmaxq_f32(b, d))) }
    }

    #[inline(always)]
    fn load_f16(self, from: &[u8; 2 * LANES]) -> Self::Vector {
        let halves: &[[u8; 8]] = from.as_chunks().0;
        each!(|half: [u8; 8]| vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(half.as_ptr()))), halves)
    }

    #[inline(always)]
    fn load_i8(self, from: &[u8; LANES]) -> Self::Vector {
        let bytes = unsafe { vld1q_s8(from.as_ptr().cast()) };
        self.to_floats(unsafe { widen([vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)]) })
    }

    #[inline(always)]
    fn to_floats(self, value: Self::Integers) -> Self::Vector {
        each!(vcvtq_f32_s32, value)
    }

    #[inline(always)]
    fn as_floats(self, value: Self::Integers) -> Self::Vector {
        each!(vreinterpretq_f32_s32, value)
    }

    #[inline(always)]
    fn as_integers(self, value: Self::Vector) -> Self::Integers {
        each!(vreinterpretq_s32_f32, value)
    }
}

#[target_feature(enable = "neon")]
#[inline]
fn widen([low, high]: [int16x8_t; 2]) -> [int32x4_t; 4] {
    [
        vmovl_s16(vget_low_s16(low)),
        vmovl_high_s16(low),
        vmovl_s16(vget_low_s16(high)),
        vmovl_high_s16(high),
    ]
}

// As above, `self` proves that the CPU has the features.
#[allow(clippy::undocumented_unsafe_blocks)]
impl<const LEVEL: u8> IntegerSimd for Neon<LEVEL> {
    type Integers = [int32x4_t; 4];

    const SIGNED_BYTES: bool = true;
    const BYTE_DOT: Option<WeightRange> =
        if LEVEL >= DOTPROD { Some(WeightRange::EightBits) } else { None };

    #[inline(always)]
    fn splat_i32(self, value: i32) -> Self::Integers {
        unsafe { [vdupq_n_s32(value); 4] }
    }

    #[inline(always)]
    fn load_i32(self, from: &[i32; LANES]) -> Self::Integers {
        self.load_bytes(bytemuck::cast_ref(from))
    }

    #[inline(always)]
    fn store_i32(self, value: Self::Integers, to: &mut [i32; LANES]) {
        self.store(self.as_floats(value), bytemuck::cast_mut(to));
    }

    #[inline(always)]
    fn add_i32(self, a: Self::Integers, b: Self::Integers) -> Self::Integers {
        each!(vaddq_s32, a, b)
    }

    #[inline(always)]
    fn dot_pairs(
        self,
        a: Self::Integers,
        b: Self::Integers,
        mut sums: Self::Integers,
    ) -> Self::Integers {
        let (a, b) = (each!(vreinterpretq_s16_s32, a), each!(vreinterpretq_s16_s32, b));
        for at in [0, 2] {
            let lows = unsafe { (vuzp1q_s16(a[at], a[at + 1]), vuzp1q_s16(b[at], b[at + 1])) };
            let highs = unsafe { (vuzp2q_s16(a[at], a[at + 1]), vuzp2q_s16(b[at], b[at + 1])) };
            for (a, b) in [lows, highs] {
                sums[at] = unsafe { vmlal_s16(sums[at], vget_low_s16(a), vget_low_s16(b)) };
                sums[at + 1] = unsafe { vmlal_high_s16(sums[at + 1], a, b) };
            }
        }
        sums
    }

    #[inline(always)]
    fn accumulate_pairs(
        self,
        a: I16Pair,
        b: Self::Integers,
        mut c: Self::Integers,
    ) -> Self::Integers {
        let b = each!(vreinterpretq_s16_s32, b);
        unsafe {
            asm!(
                "smlal {0:v}.4s, {4:v}.4h, {8:v}.h[0]",
                "smlal2 {1:v}.4s, {4:v}.8h, {8:v}.h[0]",
                "smlal {2:v}.4s, {5:v}.4h, {8:v}.h[0]",
                "smlal2 {3:v}.4s, {5:v}.8h, {8:v}.h[0]",
                "smlal {0:v}.4s, {6:v}.4h, {8:v}.h[1]",
                "smlal2 {1:v}.4s, {6:v}.8h, {8:v}.h[1]",
                "smlal {2:v}.4s, {7:v}.4h, {8:v}.h[1]",
                "smlal2 {3:v}.4s, {7:v}.8h, {8:v}.h[1]",
                inout(vreg) c[0], inout(vreg) c[1], inout(vreg) c[2], inout(vreg) c[3],
                in(vreg) vuzp1q_s16(b[0], b[1]), in(vreg) vuzp1q_s16(b[2], b[3]),
                in(vreg) vuzp2q_s16(b[0], b[1]), in(vreg) vuzp2q_s16(b[2], b[3]),
                in(vreg_low16) f32::from_bits(a.0 as u32),
                options(nomem, nostack, preserves_flags),
            );
        }
        c
    }

    #[inline(always)]
    fn load_bytes(self, from: &[u8; 4 * LANES]) -> Self::Integers {
        let bytes = each!(vld1q_u8, [0, 16, 32, 48].map(|at| from.as_ptr().add(at)));
        each!(vreinterpretq_s32_u8, bytes)
    }

    #[inline(always)]
    fn load_i16(self, from: &[u8; 2 * LANES]) -> Self::Integers {
        unsafe { widen([0, 16].map(|at| vreinterpretq_s16_u8(vld1q_u8(from.as_ptr().add(at))))) }
    }

    #[inline(always)]
    fn and(self, a: Self::Integers, b: Self::Integers) -> Self::Integers {
        each!(vandq_s32, a, b)
    }

    #[inline(always)]
    fn xor(self, a: Self::Integers, b: Self::Integers) -> Self::Integers {
        each!(veorq_s32, a, b)
    }

    #[inline(always)]
    fn shift(self, value: Self::Integers, by: i32) -> Self::Integers {
        let (value, by) = (each!(vreinterpretq_u32_s32, value), self.splat_i32(by));
        let shifted = each!(vshlq_u32, value, by);
        each!(vreinterpretq_s32_u32, shifted)
    }

    #[inline(always)]
    fn dot_quads<const BITS: usize>(
        self,
        weights: &[Self::Integers; 4],
        inputs: &[i32; 4],
        mut sums: Self::Integers,
    ) -> Self::Integers {
        if const { LEVEL >= DOTPROD } {
            let inputs = unsafe { vld1q_s32(inputs.as_ptr()) };
            for (at, sums) in sums.iter_mut().enumerate() {
                *sums = unsafe { sdot(*sums, weights.map(|quads| quads[at]), inputs) };
            }
            return sums;
        }
        for (weights, &quad) in weights.iter().zip(inputs) {
            let inputs = unsafe { vreinterpretq_s8_s32(vdupq_n_s32(quad)) };
            // No input is -128, so the sum of two products fits in an `i16`.
            let add = |sums, weights| unsafe {
                let weights = vreinterpretq_s8_s32(weights);
                let low = vmull_s8(vget_low_s8(weights), vget_low_s8(inputs));
                vpadalq_s16(sums, vpaddq_s16(low, vmull_high_s8(weights, inputs)))
            };
            sums = std::array::from_fn(|at| add(sums[at], weights[at]));
        }
        sums
    }

    #[inline(always)]
    fn dot_quads_of_two<const BITS: usize>(
        self,
        weights: &[Self::Integers; 4],
        inputs: [&[i32; 4]; 2],
        [mut first, mut second]: [Self::Integers; 2],
    ) -> [Self::Integers; 2] {
        if const { LEVEL < I8MM } {
            let first = self.dot_quads::<BITS>(weights, inputs[0], first);
            return [first, self.dot_quads::<BITS>(weights, inputs[1], second)];
        }
        unsafe {
            let inputs = swap_halves(vld1q_s32(inputs[0].as_ptr()), vld1q_s32(inputs[1].as_ptr()));
            for at in 0..4 {
                let [mut left, mut right] = swap_halves(first[at], second[at]);
                for (quads, inputs) in weights.as_chunks::<2>().0.iter().zip(inputs) {
                    left = smmla(left, inputs, vzip1q_s32(quads[0][at], quads[1][at]));
                    right = smmla(right, inputs, vzip2q_s32(quads[0][at], quads[1][at]));
                }
                [first[at], second[at]] = swap_halves(left, right);
            }
        }
        [first, second]
    }

    #[inline(always)]
    fn accumulate_quads<const ROWS: usize, const PANELS: usize>(
        self,
        inputs: [&[i32; 4]; ROWS],
        weights: [&QuadRun; PANELS],
        sums: &mut [[Self::Integers; PANELS]; ROWS],
    ) {
        assert!(Self::BYTE_DOT.is_some());
        if const { LEVEL == I8MM } {
            unsafe { smmla_tile(inputs, weights, sums) }
        } else {
            unsafe { sdot_tile(inputs, weights, sums) }
        }
    }

    #[inline(always)]
    fn arrange_quads(self, [a, b, c, d]: [Self::Integers; 4]) -> [Self::Integers; 4] {
        if const { LEVEL < I8MM } {
            return [a, b, c, d];
        }
        let (first, second) = (each!(vzip1q_s32, a, b), each!(vzip2q_s32, a, b));
        [first, second, each!(vzip1q_s32, c, d), each!(vzip2q_s32, c, d)]
    }

    #[inline(always)]
    fn arrange_sums<const ROWS: usize, const PANELS: usize>(
        self,
        sums: &mut [[Self::Integers; PANELS]; ROWS],
    ) {
        if const { LEVEL == I8MM } {
            for [first, second] in sums.as_chunks_mut().0 {
                for (first, second) in
                    first.as_flattened_mut().iter_mut().zip(second.as_flattened_mut())
                {
                    let lows = unsafe { join(vget_low_s32(*first), vget_low_s32(*second)) };
                    [*first, *second] = [lows, unsafe { swap_halves(*first, *second)[1] }];
                }
            }
        }
    }

    #[inline(always)]
    fn interleave_quads(self, rows: &[[u8; LANES]; 4]) -> Self::Integers {
        let [a, b, c, d] = each!(vreinterpretq_u8_s32, self.load_bytes(bytemuck::cast_ref(rows)));
        let pairs = unsafe { [vzip1q_u8(a, c), vzip1q_u8(b, d), vzip2q_u8(a, c), vzip2q_u8(b, d)] };
        let [a, b, c, d] = pairs;
        let quads = unsafe { [vzip1q_u8(a, b), vzip2q_u8(a, b), vzip1q_u8(c, d), vzip2q_u8(c, d)] };
        each!(vreinterpretq_s32_u8, quads)
    }

    #[inline(always)]
    fn mul_i32(self, a: Self::Integers, b: Self::Integers) -> Self::Integers {
        each!(vmulq_s32, a, b)
    }

    #[inline(always)]
    fn store_low_bytes(self, value: Self::Integers, to: &mut [u8; LANES]) {
        let [a, b, c, d] = each!(vreinterpretq_u8_s32, value);
        unsafe { vst1q_u8(to.as_mut_ptr(), vuzp1q_u8(vuzp1q_u8(a, b), vuzp1q_u8(c, d))) }
    }
}
