//! NEON's dot products of bytes, and the GEMM tiles that are made of them.
//!
//! They are in assembly because their intrinsics are not stable. An instruction that is not marked
//! `pure` also keeps its place, so the compiler cannot reorder a tile until its sums spill.

#![allow(clippy::needless_range_loop)]

use std::arch::aarch64::*;
use std::arch::asm;

use crate::simd::QuadRun;

type Sums<const ROWS: usize, const PANELS: usize> = [[[int32x4_t; 4]; PANELS]; ROWS];

/// `accumulate_quads` with `sdot`. Six rows take 24 registers for sums and six for inputs, so the
/// weights are loaded one register at a time.
///
/// # Safety
/// The CPU must have `dotprod`.
#[inline(always)]
pub(super) unsafe fn sdot_tile<const ROWS: usize, const PANELS: usize>(
    inputs: [&[i32; 4]; ROWS],
    weights: [&QuadRun; PANELS],
    sums: &mut Sums<ROWS, PANELS>,
) {
    let inputs = inputs.map(load);
    macro_rules! quads {
        ($($quad:literal)*) => {$(
            for panel in 0..PANELS {
                for at in 0..4 {
                    let weights = load(&weights[panel][$quad].as_chunks().0[at]);
                    for row in 0..ROWS {
                        let sums = &mut sums[row][panel][at];
                        // SAFETY: the caller has checked the CPU.
                        *sums = unsafe { sdot_quad::<$quad>(*sums, weights, inputs[row]) };
                    }
                }
            }
        )*};
    }
    quads!(0 1 2 3);
}

/// `accumulate_quads` with `smmla`. A register of weights has eight for each of two outputs.
///
/// Of two rows' registers for four outputs, the first has both rows' sums for two outputs, and the
/// second for the other two. A last single row is multiplied beside zeros, and so keeps its order.
///
/// # Safety
/// The CPU must have `i8mm`.
#[inline(always)]
pub(super) unsafe fn smmla_tile<const ROWS: usize, const PANELS: usize>(
    inputs: [&[i32; 4]; ROWS],
    weights: [&QuadRun; PANELS],
    sums: &mut Sums<ROWS, PANELS>,
) {
    macro_rules! halves {
        ($($half:literal)*) => {$(
            let half = |row: usize| vld1_s32(inputs[row][2 * $half..].as_ptr());
            let (mut pairs, mut single) = ([vdupq_n_s32(0); ROWS], [vdupq_n_s32(0); 2]);
            for pair in 0..ROWS / 2 {
                pairs[pair] = join(half(2 * pair), half(2 * pair + 1));
            }
            if ROWS % 2 == 1 {
                let (last, zeros) = (half(ROWS - 1), vdup_n_s32(0));
                single = [vcombine_s32(last, zeros), join(zeros, last)];
            }
            for panel in 0..PANELS {
                for side in 0..2 {
                    for at in 0..4 {
                        let weights = load(&weights[panel][2 * $half + side].as_chunks().0[at]);
                        for pair in 0..ROWS.div_ceil(2) {
                            let is_single = 2 * pair + 1 == ROWS;
                            let inputs = if is_single { single[side] } else { pairs[pair] };
                            let sums = &mut sums[(2 * pair + side).min(ROWS - 1)][panel][at];
                            *sums = smmla(*sums, inputs, weights);
                        }
                    }
                }
            }
        )*};
    }
    // SAFETY: the caller has checked the CPU.
    unsafe {
        halves!(0 1);
    }
}

#[inline(always)]
fn load(quads: &[i32; 4]) -> int32x4_t {
    // SAFETY: every 64-bit Arm CPU has NEON, and it reads these 16 bytes.
    unsafe { vld1q_s32(quads.as_ptr()) }
}

/// Adds to each lane the products of its four quads of `weights` with the four of `inputs`.
#[target_feature(enable = "dotprod")]
#[inline]
pub(super) fn sdot(mut sums: int32x4_t, weights: [int32x4_t; 4], inputs: int32x4_t) -> int32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {5:v}.4b[0]",
            "sdot {0:v}.4s, {2:v}.16b, {5:v}.4b[1]",
            "sdot {0:v}.4s, {3:v}.16b, {5:v}.4b[2]",
            "sdot {0:v}.4s, {4:v}.16b, {5:v}.4b[3]",
            inout(vreg) sums,
            in(vreg) weights[0], in(vreg) weights[1], in(vreg) weights[2], in(vreg) weights[3],
            in(vreg) inputs,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// Adds to each lane the products of its quad of `weights` with quad `QUAD` of `inputs`.
#[target_feature(enable = "dotprod")]
#[inline]
fn sdot_quad<const QUAD: usize>(
    mut sums: int32x4_t,
    weights: int32x4_t,
    inputs: int32x4_t,
) -> int32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]",
            inout(vreg) sums, in(vreg) weights, in(vreg) inputs, const QUAD,
            options(nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// Adds a 2×2 matrix: the products of two rows of eight `inputs` with two of eight `weights`.
#[target_feature(enable = "i8mm")]
#[inline]
pub(super) fn smmla(mut sums: int32x4_t, inputs: int32x4_t, weights: int32x4_t) -> int32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "smmla {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) inputs, in(vreg) weights,
            options(nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// `vcombine_s32` in one instruction. The compiler would often take two.
#[inline(always)]
pub(super) fn join(low: int32x2_t, high: int32x2_t) -> int32x4_t {
    let both;
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "zip1 {:v}.2d, {:v}.2d, {:v}.2d",
            lateout(vreg) both, in(vreg) low, in(vreg) high,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    both
}

/// The low halves of `a` and `b` side by side, and then their high halves.
#[target_feature(enable = "neon")]
#[inline]
pub(super) fn swap_halves(a: int32x4_t, b: int32x4_t) -> [int32x4_t; 2] {
    [
        vcombine_s32(vget_low_s32(a), vget_low_s32(b)),
        vcombine_s32(vget_high_s32(a), vget_high_s32(b)),
    ]
}
