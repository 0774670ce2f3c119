//! How a batch of images lies in memory.

use crate::LANES;
use crate::simd::transpose;

/// The size of a batch of images. A matrix is `rows` images of one pixel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageShape {
    /// The number of images.
    pub batch: usize,
    /// The channels of each image.
    pub channels: usize,
    /// The rows of pixels.
    pub height: usize,
    /// The columns of pixels.
    pub width: usize,
}

/// The order of an image's elements in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageLayout {
    /// `[batch][channel][pixel]`, or NCHW, as in ONNX.
    Plain,
    /// `[batch][channel / 16][pixel][16]`, or NCHW16c. Consecutive rows are one range in each
    /// plane. The lanes past the last channel and the padding after each plane may hold anything:
    /// no result depends on them.
    Blocked,
}

/// Distances in elements. Channel `c` is at `c / 16 * block + c % 16 * channel`.
#[derive(Clone, Copy)]
pub(crate) struct Strides {
    pub image: usize,
    pub block: usize,
    pub channel: usize,
    pub pixel: usize,
}

impl Strides {
    #[inline(always)]
    pub fn offset(&self, channel: usize) -> usize {
        channel / LANES * self.block + channel % LANES * self.channel
    }
}

impl ImageShape {
    /// The pixels of one image.
    pub fn pixels(&self) -> usize {
        self.height * self.width
    }

    /// The blocks of [`LANES`] channels, of which the last may be partly filled.
    pub fn blocks(&self) -> usize {
        self.channels.div_ceil(LANES)
    }

    /// The distance in pixels from one blocked plane to the next. It is odd, which spreads the
    /// planes over the cache's sets.
    pub fn plane_stride(&self) -> usize {
        self.pixels() | 1
    }

    /// The elements that the batch occupies, with padding. Panics on overflow, so that later index
    /// arithmetic cannot wrap.
    pub fn len(&self, layout: ImageLayout) -> usize {
        let pixels = self.height.checked_mul(self.width);
        let factors = match layout {
            ImageLayout::Plain => [self.batch, self.channels, 1],
            ImageLayout::Blocked => [self.batch, self.blocks(), LANES],
        };
        let pixels = pixels.map(|pixels| pixels | usize::from(layout == ImageLayout::Blocked));
        pixels
            .and_then(|pixels| factors.into_iter().try_fold(pixels, usize::checked_mul))
            .expect("the image's size fits in memory")
    }

    pub(crate) fn strides(&self, layout: ImageLayout) -> Strides {
        match layout {
            ImageLayout::Plain => Strides {
                image: self.channels * self.pixels(),
                block: LANES * self.pixels(),
                channel: self.pixels(),
                pixel: 1,
            },
            ImageLayout::Blocked => Strides {
                image: self.blocks() * self.plane_stride() * LANES,
                block: self.plane_stride() * LANES,
                channel: 1,
                pixel: LANES,
            },
        }
    }

    /// For each plane: its offset in the plain layout, its offset in the blocked one, and its
    /// number of channels.
    fn planes(self) -> impl Iterator<Item = (usize, usize, usize)> {
        (0..self.batch * self.blocks()).map(move |plane| {
            let (image, first) = (plane / self.blocks(), plane % self.blocks() * LANES);
            let plain = (image * self.channels + first) * self.pixels();
            (plain, plane * self.plane_stride() * LANES, LANES.min(self.channels - first))
        })
    }
}

/// Converts from the plain layout to the blocked one. Unused lanes become zero.
pub fn to_blocked(image: ImageShape, plain: &[f32], blocked: &mut [f32]) {
    let pixels = image.pixels();
    for (from, to, channels) in image.planes() {
        let plane = &mut blocked[to..][..pixels * LANES];
        if channels < LANES {
            plane.fill(0.0);
        }
        match pixels {
            1 => plane[..channels].copy_from_slice(&plain[from..][..channels]),
            _ => transpose([channels, pixels], (&plain[from..], pixels), (plane, LANES)),
        }
    }
}

/// Converts from the blocked layout to the plain one.
pub fn to_plain(image: ImageShape, blocked: &[f32], plain: &mut [f32]) {
    let pixels = image.pixels();
    for (to, from, channels) in image.planes() {
        let (plane, plain) = (&blocked[from..], &mut plain[to..]);
        match pixels {
            1 => plain[..channels].copy_from_slice(&plane[..channels]),
            _ => transpose([pixels, channels], (plane, LANES), (plain, pixels)),
        }
    }
}
