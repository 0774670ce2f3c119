//! Parts of one output that different threads may write at the same time.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use bytemuck::Pod;

use crate::{ImageLayout, ImageShape, LANES};

/// The exclusive right to write some blocks of some cells of a blocked image.
///
/// A *cell* is a square of pixels: one pixel for direct convolution, and one tile for Winograd's.
/// Cells are numbered row by row, through all images of the batch. The elements have 32 bits, and
/// the kernel that writes them decides whether they are `f32` or `i32`.
pub struct OutputRegion<'a> {
    start: *mut f32,
    image: ImageShape,
    cell_side: usize,
    blocks: Range<usize>,
    cells: Range<usize>,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: it stands for a `&mut [f32]` to elements that no other region has.
unsafe impl Send for OutputRegion<'_> {}

impl<'a> OutputRegion<'a> {
    pub(crate) fn new(values: &'a mut [f32], image: ImageShape, cell_side: usize) -> Self {
        assert!(values.len() >= image.len(ImageLayout::Blocked));
        let cells =
            image.batch * image.height.div_ceil(cell_side) * image.width.div_ceil(cell_side);
        let (start, blocks) = (values.as_mut_ptr(), 0..image.blocks());
        Self { start, image, cell_side, blocks, cells: 0..cells, borrow: PhantomData }
    }

    /// The blocks of channels that it covers.
    pub fn blocks(&self) -> Range<usize> {
        self.blocks.clone()
    }

    /// The cells that it covers.
    pub fn cells(&self) -> Range<usize> {
        self.cells.clone()
    }

    /// Narrows it to `blocks`, which it must cover.
    pub fn with_blocks(self, blocks: Range<usize>) -> Self {
        self.check(self.image, self.cell_side, &blocks);
        Self { blocks, ..self }
    }

    /// Splits it into disjoint regions of at most `blocks` blocks and `cells` cells.
    pub fn split(self, blocks: usize, cells: usize) -> impl Iterator<Item = Self> + Send {
        assert!(blocks > 0 && cells > 0);
        let across = self.cells.len().div_ceil(cells);
        (0..self.blocks.len().div_ceil(blocks) * across).map(move |index| {
            let whole = &self;
            let part = |all: &Range<usize>, index: usize, step: usize| {
                all.start + index * step..all.start + all.len().min(index * step + step)
            };
            let blocks = part(&whole.blocks, index / across, blocks);
            Self { blocks, cells: part(&whole.cells, index % across, cells), ..*whole }
        })
    }

    pub(crate) fn check(&self, image: ImageShape, cell_side: usize, blocks: &Range<usize>) {
        assert!(self.image == image && self.cell_side == cell_side);
        assert!(self.blocks.start <= blocks.start && blocks.end <= self.blocks.end);
    }

    /// The first element of the whole image. Only the region's own may be accessed through it.
    pub(crate) fn start<T: Pod>(&mut self) -> *mut T {
        const { assert!(size_of::<T>() == 4 && align_of::<T>() == 4) };
        self.start.cast()
    }

    /// One plane of one image. Panics unless the region covers all cells.
    pub(crate) fn plane<T: Pod>(&mut self, image: usize, block: usize) -> &mut [[T; LANES]] {
        assert!(self.cell_side == 1 && self.cells.len() == self.image.batch * self.image.pixels());
        assert!(image < self.image.batch && self.blocks.contains(&block));
        let start = (image * self.image.blocks() + block) * self.image.plane_stride() * LANES;
        // SAFETY: the region has all pixels of this block.
        unsafe {
            slice::from_raw_parts_mut(self.start::<T>().add(start).cast(), self.image.pixels())
        }
    }

    /// Calls `visit` on each contiguous slice of the given `blocks` and `pixels`.
    #[inline(always)]
    pub(crate) fn for_each_slice(
        &mut self,
        blocks: Range<usize>,
        pixels: Range<usize>,
        mut visit: impl FnMut(&mut [f32]),
    ) {
        self.check(self.image, 1, &blocks);
        assert!(self.cells.start <= pixels.start && pixels.end <= self.cells.end);
        let (strides, image_pixels) =
            (self.image.strides(ImageLayout::Blocked), self.image.pixels());
        // In a matrix, the blocks of a row are neighbours.
        let together = if image_pixels == 1 { blocks.len().max(1) } else { 1 };
        for image in pixels.start / image_pixels..pixels.end.div_ceil(image_pixels) {
            let first = pixels.start.saturating_sub(image * image_pixels);
            let len =
                (image_pixels.min(pixels.end - image * image_pixels) - first) * together * LANES;
            for block in blocks.clone().step_by(together) {
                let start = image * strides.image + block * strides.block + first * LANES;
                // SAFETY: the region has these blocks and pixels.
                visit(unsafe { slice::from_raw_parts_mut(self.start.add(start), len) });
            }
        }
    }
}
