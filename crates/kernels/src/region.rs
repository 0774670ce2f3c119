//! Parts of one output that different threads may write at the same time.

use std::marker::PhantomData;
use std::ops::Range;
use std::slice;

use crate::simd::Block;
use crate::{ImageLayout, ImageShape, LANES};

/// The sole right to some blocks of some cells of a blocked image.
///
/// A cell is a square of pixels. Cells are counted row by row, through all images of the batch.
pub struct OutputRegion<'a> {
    start: *mut f32,
    image: ImageShape,
    side: usize,
    blocks: Range<usize>,
    cells: Range<usize>,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: it stands for a `&mut [f32]` to elements that no other region has.
unsafe impl Send for OutputRegion<'_> {}

impl<'a> OutputRegion<'a> {
    pub(crate) fn new(values: &'a mut [f32], image: ImageShape, side: usize) -> Self {
        assert!(values.len() >= image.len(ImageLayout::Blocked));
        let cells = image.batch * image.height.div_ceil(side) * image.width.div_ceil(side);
        let (start, blocks) = (values.as_mut_ptr(), 0..image.blocks());
        Self { start, image, side, blocks, cells: 0..cells, borrow: PhantomData }
    }

    pub fn blocks(&self) -> Range<usize> {
        self.blocks.clone()
    }

    pub fn cells(&self) -> Range<usize> {
        self.cells.clone()
    }

    pub fn with_blocks(self, blocks: Range<usize>) -> Self {
        self.check(self.image, self.side, &blocks);
        Self { blocks, ..self }
    }

    /// Into regions of at most so many blocks and cells.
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

    pub(crate) fn check(&self, image: ImageShape, side: usize, blocks: &Range<usize>) {
        assert!(self.image == image && self.side == side);
        assert!(self.blocks.start <= blocks.start && blocks.end <= self.blocks.end);
    }

    /// Of the whole image. Only the region's own elements may be used through it.
    pub(crate) fn start(&mut self) -> *mut f32 {
        self.start
    }

    /// Panics unless the region has all cells.
    pub(crate) fn plane(&mut self, image: usize, block: usize) -> &mut [Block] {
        assert!(self.side == 1 && self.cells.len() == self.image.batch * self.image.pixels());
        assert!(image < self.image.batch && self.blocks.contains(&block));
        let start = (image * self.image.blocks() + block) * self.image.plane_stride() * LANES;
        // SAFETY: the region has all pixels of this block.
        unsafe { slice::from_raw_parts_mut(self.start.add(start).cast(), self.image.pixels()) }
    }

    /// Visits `blocks` of `pixels`, as runs of neighbouring elements.
    #[inline(always)]
    pub(crate) fn for_each_run(
        &mut self,
        blocks: Range<usize>,
        pixels: Range<usize>,
        mut visit: impl FnMut(&mut [f32]),
    ) {
        self.check(self.image, 1, &blocks);
        assert!(self.cells.start <= pixels.start && pixels.end <= self.cells.end);
        let (strides, each) = (self.image.strides(ImageLayout::Blocked), self.image.pixels());
        // In a matrix, the blocks of a row are neighbours.
        let together = if each == 1 { blocks.len().max(1) } else { 1 };
        for image in pixels.start / each..pixels.end.div_ceil(each) {
            let first = pixels.start.saturating_sub(image * each);
            let len = (each.min(pixels.end - image * each) - first) * together * LANES;
            for block in blocks.clone().step_by(together) {
                let start = image * strides.image + block * strides.block + first * LANES;
                // SAFETY: the region has these blocks and pixels.
                visit(unsafe { slice::from_raw_parts_mut(self.start.add(start), len) });
            }
        }
    }
}
