//! Nearest-neighbour upsampling by whole factors.

use crate::{ImageShape, LANES};

/// Repeats each pixel of a blocked image.
#[derive(Clone, Copy, Debug)]
pub struct Upsampling {
    /// The input's size.
    pub input: ImageShape,
    /// The output's size, with the same batch and channels.
    pub output: ImageShape,
    /// How often each row and each column is repeated.
    pub factors: [usize; 2],
    /// The copies of the first row that are left out, as in a band that starts among them.
    pub skipped: usize,
}

impl Upsampling {
    /// Copies bits, so the elements may also hold integers.
    pub fn run(&self, input: &[f32], output: &mut [f32]) {
        let Self { input: from, output: to, factors: [down, across], skipped } = *self;
        let inputs = input.as_chunks::<LANES>().0.chunks(from.plane_stride());
        let outputs = output.as_chunks_mut().0.chunks_mut(to.plane_stride());
        for (input, output) in inputs.zip(outputs).take(to.batch * to.blocks()) {
            for (row, y) in output[..to.pixels()].chunks_mut(to.width).zip(skipped..) {
                let source = &input[y / down * from.width..][..from.width];
                for (copies, &pixel) in row.chunks_mut(across).zip(source) {
                    copies.fill(pixel);
                }
            }
        }
    }
}
