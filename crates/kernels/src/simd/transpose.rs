//! Transposition of 32-bit elements, in the vectors that every CPU of the target has. Memory limits
//! its speed, so wider ones would gain little.

use bytemuck::Pod;

use crate::LANES;

/// Writes element `[row][column]` of `source` to `[column][row]` of `output`. Each slice comes with
/// the distance between its rows.
pub(crate) fn transpose<T: Pod>(
    [rows, columns]: [usize; 2],
    (source, from): (&[T], usize),
    (output, to): (&mut [T], usize),
) {
    let (source, output): (&[f32], &mut [f32]) =
        (bytemuck::cast_slice(source), bytemuck::cast_slice_mut(output));
    if rows == 0 || columns == 0 {
        return;
    }
    let end = |lines: usize, stride: usize, len| (lines - 1).checked_mul(stride)?.checked_add(len);
    assert!(end(rows, from, columns).is_some_and(|end| end <= source.len()));
    assert!(end(columns, to, rows).is_some_and(|end| end <= output.len()));
    let [whole_rows, whole_columns] = [rows, columns].map(|len| len / 4 * 4);
    // A strip of rows fills whole cache lines of the output.
    for top in (0..whole_rows).step_by(LANES) {
        for column in (0..whole_columns).step_by(4) {
            for row in (top..whole_rows.min(top + LANES)).step_by(4) {
                // SAFETY: these four rows and four columns lie within both slices.
                unsafe {
                    let source = source.as_ptr().add(row * from + column);
                    square(source, from, output.as_mut_ptr().add(column * to + row), to);
                }
            }
        }
    }
    for column in whole_columns..columns {
        for row in 0..whole_rows {
            output[column * to + row] = source[row * from + column];
        }
    }
    for row in whole_rows..rows {
        for column in 0..columns {
            output[column * to + row] = source[row * from + column];
        }
    }
}

/// # Safety
/// Each pointer must be valid for four rows of four elements, at the distance that follows it.
#[inline(always)]
unsafe fn square(source: *const f32, from: usize, output: *mut f32, to: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: by this function's contract, and SSE is part of x86-64.
    unsafe {
        use std::arch::x86_64::{_MM_TRANSPOSE4_PS, _mm_loadu_ps, _mm_storeu_ps};
        let [mut a, mut b, mut c, mut d] =
            [0, 1, 2, 3].map(|row| _mm_loadu_ps(source.add(row * from)));
        _MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d);
        for (row, vector) in [a, b, c, d].into_iter().enumerate() {
            _mm_storeu_ps(output.add(row * to), vector);
        }
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: by this function's contract, and NEON is part of AArch64.
    unsafe {
        use std::arch::aarch64::{vld1q_f32, vst1q_f32, vzip1q_f32, vzip2q_f32};
        let interleave = |[a, b, c, d]: [_; 4]| {
            [vzip1q_f32(a, c), vzip2q_f32(a, c), vzip1q_f32(b, d), vzip2q_f32(b, d)]
        };
        let rows = [0, 1, 2, 3].map(|row| vld1q_f32(source.add(row * from)));
        for (row, vector) in interleave(interleave(rows)).into_iter().enumerate() {
            vst1q_f32(output.add(row * to), vector);
        }
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    for at in 0..16 {
        // SAFETY: by this function's contract.
        unsafe { *output.add(at / 4 * to + at % 4) = *source.add(at % 4 * from + at / 4) };
    }
}
