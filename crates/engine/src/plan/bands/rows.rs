//! Tasks whose output rows each need only a few input rows, and the same tasks on a band.

use std::ops::Range;
use std::sync::Arc;

use cloister_kernels::{
    Affine, ChannelPairing, ImageLayout, ImageShape, LANES, Rescale, StridedLoop, WindowAxis,
};

use crate::step::{Product, Task, Weights};

const POINT: WindowAxis =
    WindowAxis { size: 1, stride: 1, dilation: 1, pad_before: 0, pad_after: 0 };

#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub output: ImageShape,
    pub layout: ImageLayout,
    /// The first two reads, if they are images. All others are needed whole.
    pub operands: [Option<Operand>; 2],
}

#[derive(Clone, Copy)]
pub(super) struct Operand {
    pub image: ImageShape,
    pub layout: ImageLayout,
    pub axis: WindowAxis,
}

impl Rows {
    pub fn of(task: &Task) -> Option<Self> {
        let blocked = |image, axis| Some(Operand { image, layout: ImageLayout::Blocked, axis });
        let (output, operands) = match *task {
            Task::Product(ref product) if matches!(product.weights, Weights::Stored { .. }) => {
                let layer = &product.layer;
                let input =
                    Operand { image: layer.input, layout: layer.layout, axis: layer.window.rows };
                (layer.output, [blocked(layer.output, POINT), Some(input)])
            }
            Task::Pool(ref layer) => {
                (layer.output, [blocked(layer.input, layer.window.rows), None])
            }
            Task::Activate { image: Some(image), .. }
            | Task::Rescale(_, Some(image))
            | Task::Affine(Affine { image, .. }) => (image, [blocked(image, POINT), None]),
            Task::Pair(pairing @ ChannelPairing { layout: ImageLayout::Blocked, .. }) => {
                (pairing.output(), [blocked(pairing.input, POINT), None])
            }
            Task::ToPlain(image) => (image, [blocked(image, POINT), None]),
            Task::ToBlocked(image) => {
                (image, [Some(Operand { image, layout: ImageLayout::Plain, axis: POINT }), None])
            }
            Task::Combine { image: Some(image), .. } => (image, [blocked(image, POINT); 2]),
            _ => return None,
        };
        let layout =
            if let Task::ToPlain(_) = task { ImageLayout::Plain } else { ImageLayout::Blocked };
        // A band that saw only padding would have no input.
        let sees_input = |operand: &Operand| {
            [0, output.height - 1].iter().all(|&y| !operand.under(&(y..y + 1)).is_empty())
        };
        (output.height > 1 && operands.iter().flatten().all(sees_input)).then_some(Self {
            output,
            layout,
            operands,
        })
    }
}

impl Operand {
    /// The rows that `outputs` are computed from.
    pub fn under(&self, outputs: &Range<usize>) -> Range<usize> {
        let WindowAxis { stride, pad_before, .. } = self.axis;
        let end =
            ((outputs.end - 1) * stride + self.axis.dilated_size()).saturating_sub(pad_before);
        (outputs.start * stride).saturating_sub(pad_before)..end.min(self.image.height)
    }

    /// The most rows that so many outputs are computed from.
    pub fn count_under(&self, outputs: usize) -> usize {
        self.image.height.min((outputs - 1) * self.axis.stride + self.axis.dilated_size())
    }
}

pub(super) fn bytes(image: ImageShape, layout: ImageLayout, height: usize) -> usize {
    ImageShape { height, ..image }.len(layout) * size_of::<f32>()
}

/// `task` for only `rows` of its output, with operands that have only the rows under those.
pub(super) fn banded(task: &Task, rows: &Range<usize>) -> Task {
    let cut = |image: &mut ImageShape| {
        image.height = rows.len();
        image.len(ImageLayout::Blocked)
    };
    let slide = |input: &mut ImageShape, axis: &mut WindowAxis| {
        let under =
            Operand { image: *input, layout: ImageLayout::Blocked, axis: *axis }.under(rows);
        axis.pad_before = axis.pad_before.saturating_sub(rows.start * axis.stride);
        axis.pad_after = if under.end == input.height { axis.pad_after } else { 0 };
        input.height = under.len();
    };
    let mut task = task.clone();
    match &mut task {
        Task::Product(product) => {
            let Product { layer, .. } = Arc::make_mut(product);
            slide(&mut layer.input, &mut layer.window.rows);
            cut(&mut layer.output);
        }
        Task::Pool(layer) => {
            let layer = Arc::make_mut(layer);
            slide(&mut layer.input, &mut layer.window.rows);
            cut(&mut layer.output);
        }
        Task::Activate { len, image: Some(image), .. } => *len = cut(image),
        Task::ToPlain(image)
        | Task::ToBlocked(image)
        | Task::Affine(Affine { image, .. })
        | Task::Pair(ChannelPairing { input: image, .. }) => _ = cut(image),
        Task::Rescale(Rescale { plane_blocks, blocks, .. }, Some(image)) => {
            let len = cut(image);
            *plane_blocks = if blocks.is_some() { image.plane_stride() } else { len / LANES };
        }
        Task::Combine { walk, len, image: Some(image), .. } => {
            *len = cut(image);
            *walk = Arc::new(StridedLoop::new(&[*len], (0, &[1]), (0, &[1])));
        }
        _ => unreachable!("it has rows"),
    }
    task
}

/// Copies `rows` of an image from a slot that has the rows `from` to one that has the rows `to`.
pub(super) fn copy(
    image: ImageShape,
    layout: ImageLayout,
    rows: &Range<usize>,
    [from, to]: [&Range<usize>; 2],
) -> Task {
    let (planes, pixel) = match layout {
        ImageLayout::Plain => (image.channels, 1),
        ImageLayout::Blocked => (image.blocks(), LANES),
    };
    let [from, to] = [from, to].map(|held| {
        let plane = ImageShape { height: held.len(), ..image }.len(layout) / (image.batch * planes);
        ((rows.start - held.start) * image.width * pixel, [plane as isize, 1])
    });
    let shape = [image.batch * planes, rows.len() * image.width * pixel];
    let walk = StridedLoop::new(&shape, (from.0, &from.1), (to.0, &to.1));
    Task::Copy { walk: Arc::new(walk), element: size_of::<f32>() }
}
