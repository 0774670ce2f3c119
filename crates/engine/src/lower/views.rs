//! Views: transpositions, slices and broadcasts. Where it can, a view reads and writes the blocked
//! layout, so that it needs no conversion before or after it.

use std::sync::Arc;

use cloister_graph::{MAX_RANK, Op, ValueId, strides};
use cloister_kernels::{ChannelCopy, ImageLayout, ImageShape, LANES, StridedLoop, Upsampling};

use super::layouts::{blocked_bytes, image, layouts_coincide, rows};
use super::{Lowered, Lowering, storage_type};
use crate::pixel_shuffle::PixelShuffle;
use crate::step::Task;

/// The operand and the settings of an [`Op::View`].
#[derive(Clone, Copy)]
pub(super) struct StridedView {
    pub source: ValueId,
    pub start: usize,
    pub strides: [isize; MAX_RANK],
}

/// A step from one blocked image to another.
struct BlockedView {
    from: ImageShape,
    to: ImageShape,
    task: Task,
}

fn copy(strided: StridedLoop, element: usize) -> Task {
    Task::Copy { strided: Arc::new(strided), element }
}

/// The distances in a blocked image from one image, one block and one pixel to the next.
fn blocked_strides(image: ImageShape) -> [isize; 3] {
    let plane = image.plane_stride() * LANES;
    [image.blocks() * plane, plane, LANES].map(|stride| stride as isize)
}

/// Restates a view of `shape` on a tensor of `dims`, whose elements are `moved` apart along its
/// axes. That fails if a step of the view would carry over from one axis to the next.
fn restride(
    shape: &[usize],
    (start, steps): (usize, &[isize]),
    dims: &[usize],
    moved: &[isize],
) -> Option<(isize, [isize; MAX_RANK])> {
    let (units, mut reached) = (strides(dims), [0; MAX_RANK]);
    let mut place = |mut flat: usize, times: usize| {
        let mut offset = 0;
        for axis in 0..dims.len() {
            let index = flat.checked_div(units[axis] as usize)?;
            flat %= units[axis] as usize;
            reached[axis] = Some(reached[axis] + index * times).filter(|&at| at < dims[axis])?;
            offset += index as isize * moved[axis];
        }
        Some(offset)
    };
    let (start, mut result) = (place(start, 1)?, [0; MAX_RANK]);
    for axis in (0..shape.len()).filter(|&axis| shape[axis] > 1) {
        result[axis] = place(steps[axis].try_into().ok()?, shape[axis] - 1)?;
    }
    Some((start, result))
}

impl Lowering<'_> {
    pub(super) fn view(&mut self, id: ValueId, view: StridedView) -> Lowered<bool> {
        let matchers = [Self::slice_of_channels, Self::repeated_pixels, Self::moved_pixels];
        let blocked = matchers
            .iter()
            .filter(|_| !self.graph[id].is_empty())
            .find_map(|matcher| matcher(self, id, view));
        if let Some(BlockedView { from, to, task }) = blocked {
            let reads = vec![Some(self.blocked(view.source, from)?)];
            let slot = self.step(task, reads, blocked_bytes(to)?);
            self.set_blocked(id, slot, to);
            return Ok(true);
        }
        if let Some(layer) = self.shuffled_pixels(id, view) {
            let blocked = (layer.layout == ImageLayout::Blocked).then_some(layer.output);
            let bytes = blocked.map_or(Ok(self.plain_bytes(id)), blocked_bytes)?;
            let reads = vec![Some(self.blocked(view.source, layer.input)?)];
            let slot = self.step(Task::PixelShuffle(Arc::new(layer)), reads, bytes);
            self.set(id, slot, blocked);
            return Ok(true);
        }
        if let Some(found) = self.nearest(id) {
            return self.resample(id, found);
        }
        let (shape, element) = (&self.graph[id].shape, storage_type(self.graph[id].dtype).size());
        let strided = StridedLoop::new(shape, (view.start, &view.strides), (0, &strides(shape)));
        let reads = vec![Some(self.plain(view.source))];
        let slot = self.step(copy(strided, element), reads, self.plain_bytes(id));
        self.set_plain(id, slot);
        Ok(true)
    }

    /// If `id` is a view, the same elements as a view of the earliest value that can give them.
    pub(super) fn innermost_view(&self, id: ValueId) -> Option<StridedView> {
        let as_view = |id: ValueId| match self.graph[id].op()? {
            &Op::View { start, strides } => {
                Some(StridedView { source: self.graph[id].operands()[0], start, strides })
            }
            _ => None,
        };
        let through = |outer: &StridedView| {
            let middle = self.root(outer.source);
            let (inner, dims) = (as_view(middle)?, &self.graph[middle].shape);
            let steps = (outer.start, &outer.strides[..]);
            let (start, strides) = restride(&self.graph[id].shape, steps, dims, &inner.strides)?;
            Some(StridedView { start: inner.start.checked_add_signed(start)?, strides, ..inner })
        };
        std::iter::successors(as_view(id), through).take(MAX_RANK).last()
    }

    /// Matches a range of a blocked image's channels.
    fn slice_of_channels(&self, id: ValueId, view: StridedView) -> Option<BlockedView> {
        let (source, shape) = (&self.graph[view.source].shape, &self.graph[id].shape);
        let (from, to, own) = (image(source)?, image(shape)?, strides(source));
        let first = view.start / from.pixels();
        let is_slice = self.is_blocked_as(view.source, from)
            && (source[0], &source[2..]) == (shape[0], &shape[2..])
            && (0..shape.len()).all(|axis| shape[axis] == 1 || view.strides[axis] == own[axis])
            && view.start.is_multiple_of(from.pixels())
            && first + to.channels <= from.channels;
        let task = match first % LANES {
            _ if !is_slice => return None,
            0 => {
                let [whole, part] = [from, to].map(|it| it.len(ImageLayout::Blocked) / it.batch);
                let source = (first * from.plane_stride(), &[whole as isize, 1][..]);
                copy(StridedLoop::new(&[to.batch, part], source, (0, &[part as isize, 1])), 4)
            }
            // Blocks would multiply the size of a few channels.
            _ if from.pixels() == 1 || to.channels < LANES / 2 => return None,
            _ => {
                let (source, target) = ((from, first), (to, 0));
                Task::CopyChannels(Arc::new(ChannelCopy { source, target, count: to.channels }))
            }
        };
        Some(BlockedView { from, to, task })
    }

    /// Matches nearest-neighbour upsampling of a blocked image's rows or of its columns.
    fn repeated_pixels(&self, id: ValueId, view: StridedView) -> Option<BlockedView> {
        let from = self.blocked_as(view.source).filter(|from| from.pixels() > 1)?;
        let &[outer, times, inner] = &self.graph[id].shape[..] else { return None };
        let repeats = outer * inner == self.graph[view.source].len()
            && (view.start, &view.strides[..2]) == (0, &[inner as isize, 0])
            && (inner == 1 || view.strides[2] == 1);
        let factors = match inner {
            _ if !repeats || from.channels < LANES => return None,
            _ if inner == from.width => [times, 1],
            1 => [1, times],
            _ => return None,
        };
        let to =
            ImageShape { height: from.height * factors[0], width: from.width * factors[1], ..from };
        let upsampling = Upsampling { input: from, output: to, factors, skipped: 0 };
        Some(BlockedView { from, to, task: Task::Upsample(Arc::new(upsampling)) })
    }

    /// Matches a pixel shuffle of a blocked image, with its channels in any order.
    fn shuffled_pixels(&self, id: ValueId, view: StridedView) -> Option<PixelShuffle> {
        let shape = &self.graph[id].shape;
        let &[batch, channels, height, down, width, across] = &shape[..] else { return None };
        let input = ImageShape { batch, channels: channels * down * across, height, width };
        let pixels = input.pixels();
        let step =
            |axis: usize| usize::try_from(view.strides[axis] * isize::from(shape[axis] > 1)).ok();
        let channel_steps = [step(1)? / pixels, step(3)? / pixels, step(5)? / pixels];
        let [channel, row, column] = channel_steps.map(|step| step * pixels);
        let expected = [input.channels * pixels, channel, width, row, 1, column];
        let reach = (channels - 1) * channel + (down - 1) * row + (across - 1) * column;
        let is_shuffle = self.is_blocked_as(view.source, input)
            && (view.start == 0 && pixels > 1 && reach < input.channels * pixels)
            && (0..shape.len()).all(|axis| shape[axis] == 1 || step(axis) == Some(expected[axis]));
        // Blocks would multiply the size of a few channels.
        let layout = if channels < LANES / 2 { ImageLayout::Plain } else { ImageLayout::Blocked };
        let output = ImageShape { batch, channels, height: height * down, width: width * across };
        let factors = [down, across];
        is_shuffle.then_some(PixelShuffle {
            input,
            output,
            layout,
            factors,
            channel_steps,
            skipped: 0,
        })
    }

    /// Matches a view that keeps each pixel's channels together, such as the transpositions
    /// between an image and a matrix with a row for each pixel.
    fn moved_pixels(&self, id: ValueId, view: StridedView) -> Option<BlockedView> {
        let (shape, len) = (&self.graph[id].shape, self.graph[view.source].len());
        let last = shape.len().checked_sub(1).filter(|&last| last > 0)?;
        let from = self.blocked_as(view.source).or_else(|| {
            let matrix = rows(len / shape[1], shape[1]);
            let fits = layouts_coincide(matrix) && len.is_multiple_of(shape[1]);
            (fits && self.is_float(id)).then_some(matrix)
        })?;
        let has_channels = |axis: usize| {
            shape[axis] == from.channels && view.strides[axis] == from.pixels() as isize
        };
        let (axis, to) = if from.pixels() > 1 && has_channels(last) {
            (last, rows(self.graph[id].len() / from.channels, from.channels))
        } else if has_channels(1) && self.is_used_as_image(id) {
            (1, image(shape)?)
        } else {
            return None;
        };
        if from.channels < LANES || shape.len() == MAX_RANK {
            return None;
        }

        // The other axes go over images and pixels, and then two more over blocks and lanes.
        let mut others = shape.clone();
        others[axis] = 1;
        let in_blocks = |image: ImageShape, steps: (usize, &[isize])| {
            let [batch, block, pixel] = blocked_strides(image);
            // A step along the channels cannot be restated, so they get no room.
            let dims = [image.batch, image.channels, image.pixels()];
            let channel = |at: usize| at / dims[2] % dims[1];
            let moves = (0..=last).filter(|&at| others[at] > 1).map(|at| steps.1[at] as usize);
            if moves.chain([steps.0]).any(|at| channel(at) > 0) {
                return None;
            }
            let (start, moved) = restride(&others, steps, &dims, &[batch, 0, pixel])?;
            Some((start as usize, [&moved[..=last], &[block, 1]].concat()))
        };
        let source = in_blocks(from, (view.start, &view.strides))?;
        let output = in_blocks(to, (0, &strides(shape)))?;
        let steps = [&others[..], &[from.blocks(), LANES]].concat();
        let strided = StridedLoop::new(&steps, (source.0, &source.1), (output.0, &output.1));
        Some(BlockedView { from, to, task: copy(strided, 4) })
    }

    /// Whether `id` has several pixels, and a user that is likely to want them in blocks.
    fn is_used_as_image(&self, id: ValueId) -> bool {
        let Some(own) = image(&self.graph[id].shape).filter(|own| own.pixels() > 1) else {
            return false;
        };
        let users = |id: ValueId| self.users[id.0].iter().flatten().copied();
        let reshapes = users(id).filter(|&user| self.graph[user].op() == Some(&Op::Reshape));
        [id].into_iter().chain(reshapes).any(|id| {
            let Some(seen) = image(&self.graph[id].shape) else { return false };
            let wants_blocks = |user: ValueId| match self.graph[user].op() {
                Some(Op::Conv { .. } | Op::Pool { .. }) => self.graph[user].operands()[0] == id,
                Some(Op::Binary(_) | Op::Concat { axis: 1 }) => seen.height.min(seen.width) > 1,
                _ => false,
            };
            (seen.batch, seen.channels) == (own.batch, own.channels) && users(id).any(wants_blocks)
        })
    }
}
