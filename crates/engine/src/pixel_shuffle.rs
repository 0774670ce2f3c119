//! Pixel shuffle, or depth to space: each pixel's channels are spread over a patch of pixels.

use cloister_kernels::{ImageLayout, ImageShape, LANES};

/// Shuffles a blocked image.
#[derive(Clone, Copy)]
pub(crate) struct PixelShuffle {
    pub input: ImageShape,
    pub output: ImageShape,
    /// The output's layout.
    pub layout: ImageLayout,
    /// The height and the width of a patch.
    pub factors: [usize; 2],
    /// How far the input's channel moves with the output's channel, and with the row and the column
    /// in a patch.
    pub channel_steps: [usize; 3],
    /// The rows of the first patches that are left out, as in a band that starts among them.
    pub skipped: usize,
}

impl PixelShuffle {
    pub fn run(&self, input: &[f32], output: &mut [f32]) {
        match self.layout {
            ImageLayout::Plain => self.fill::<1>(input, output),
            ImageLayout::Blocked => self.fill::<LANES>(input, output),
        }
    }

    /// For an output that has `N` channels in each plane.
    fn fill<const N: usize>(&self, input: &[f32], output: &mut [f32]) {
        let Self { input: from, output: to, factors: [down, across], channel_steps, .. } = *self;
        let (planes, block) = (to.channels.div_ceil(N), from.plane_stride() * LANES);
        let plane_len = ImageShape { batch: 1, channels: 1, ..to }.len(self.layout);
        for (nth, plane) in output.chunks_mut(plane_len).take(to.batch * planes).enumerate() {
            let image = &input[nth / planes * from.blocks() * block..];
            let rows = plane.as_chunks_mut::<N>().0[..to.pixels()].chunks_mut(to.width);
            for (row, y) in rows.zip(self.skipped..) {
                for column in 0..across {
                    let starts: [usize; N] = std::array::from_fn(|lane| {
                        let own = (nth % planes * N + lane).min(to.channels - 1);
                        let channel = own * channel_steps[0]
                            + y % down * channel_steps[1]
                            + column * channel_steps[2];
                        channel / LANES * block + channel % LANES + y / down * from.width * LANES
                    });
                    for (x, pixel) in row[column..].iter_mut().step_by(across).enumerate() {
                        for (value, start) in pixel.iter_mut().zip(&starts) {
                            *value = image[start + x * LANES];
                        }
                    }
                }
            }
        }
    }
}
