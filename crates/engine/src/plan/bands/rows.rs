//! Tasks whose output rows each need only a few input rows, and the same tasks on a band.

use std::ops::Range;
use std::sync::Arc;

use cloister_kernels::{
    Affine, ChannelPairing, ImageLayout, ImageShape, LANES, Rescale, StridedLoop, WindowAxis,
};

use crate::elementwise::Elementwise;
use crate::step::{Conv, ConvWeights, Task};

const POINT: WindowAxis = WindowAxis::POINT;
/// The most reads of a task that can be images.
pub(super) const MAX_OPERANDS: usize = Elementwise::MAX_READS;

/// How the rows of a task's output depend on the rows of its operands.
#[derive(Clone, Copy)]
pub(super) struct RowGeometry {
    pub output: ImageShape,
    pub layout: ImageLayout,
    /// The reads that are images. All others are needed whole.
    pub operands: [Option<RowOperand>; MAX_OPERANDS],
}

/// An image that a task reads, and the window that slides down its rows.
#[derive(Clone, Copy)]
pub(super) struct RowOperand {
    pub image: ImageShape,
    pub layout: ImageLayout,
    pub axis: WindowAxis,
    /// How often each row is repeated before the window sees it.
    pub repeats: usize,
}

impl RowGeometry {
    /// `None` if `task` cannot run in bands.
    pub fn of(task: &Task) -> Option<Self> {
        let blocked = |image, axis| Some(RowOperand::new(image, ImageLayout::Blocked, axis));
        let (output, first) = match *task {
            Task::Conv(ref conv)
                if !matches!(conv.weights, ConvWeights::Computed { stack: 2.., .. }) =>
            {
                let layer = &conv.layer;
                let input = RowOperand::new(layer.input, layer.layout, layer.window.rows);
                (layer.output, [blocked(layer.output, POINT), Some(input)])
            }
            Task::Pool(ref layer) => {
                (layer.output, [blocked(layer.input, layer.window.rows), None])
            }
            Task::Rescale(_, Some(image)) | Task::Affine(Affine { image, .. }) => {
                (image, [blocked(image, POINT), None])
            }
            Task::PairChannels(
                pairing @ ChannelPairing { layout: ImageLayout::Blocked, .. },
                _,
            ) => (pairing.output(), [blocked(pairing.input, POINT), None]),
            Task::ToPlain(image) => (image, [blocked(image, POINT), None]),
            Task::ToBlocked(image) => {
                (image, [Some(RowOperand::new(image, ImageLayout::Plain, POINT)), None])
            }
            Task::Elementwise(ref chain) => (chain.image?, [blocked(chain.image?, POINT), None]),
            Task::Concat(ref parts) => {
                (parts[0].target.0, parts.map(|part| blocked(part.source.0, POINT)))
            }
            Task::Upsample(ref layer) => {
                let input = RowOperand::new(layer.input, ImageLayout::Blocked, POINT);
                (layer.output, [Some(RowOperand { repeats: layer.factors[0], ..input }), None])
            }
            _ => return None,
        };
        let mut operands = [None; MAX_OPERANDS];
        operands[..2].copy_from_slice(&first);
        if let Task::Elementwise(chain) = task {
            for (operand, other) in operands[1..].iter_mut().zip(chain.image_operands()) {
                *operand = other.map(|(image, layout)| RowOperand::new(image, layout, POINT));
            }
        }
        let layout =
            if let Task::ToPlain(_) = task { ImageLayout::Plain } else { ImageLayout::Blocked };
        // A band that saw only padding would have no input.
        let sees_input = |operand: &RowOperand| {
            [0, output.height - 1].iter().all(|&y| !operand.input_rows(&(y..y + 1)).is_empty())
        };
        (output.height > 1 && operands.iter().flatten().all(sees_input)).then_some(Self {
            output,
            layout,
            operands,
        })
    }
}

impl RowOperand {
    fn new(image: ImageShape, layout: ImageLayout, axis: WindowAxis) -> Self {
        Self { image, layout, axis, repeats: 1 }
    }

    /// The rows that `outputs` are computed from.
    pub fn input_rows(&self, outputs: &Range<usize>) -> Range<usize> {
        let WindowAxis { stride, pad_before, .. } = self.axis;
        let end =
            ((outputs.end - 1) * stride + self.axis.dilated_size()).saturating_sub(pad_before);
        let start = (outputs.start * stride).saturating_sub(pad_before);
        start / self.repeats..end.div_ceil(self.repeats).min(self.image.height)
    }

    /// The most input rows that any `outputs` consecutive rows are computed from.
    pub fn max_input_rows(&self, outputs: usize) -> usize {
        let rows = (outputs - 1) * self.axis.stride + self.axis.dilated_size();
        self.image.height.min((rows - 1).div_ceil(self.repeats) + 1)
    }
}

pub(super) fn bytes(image: ImageShape, layout: ImageLayout, height: usize) -> usize {
    ImageShape { height, ..image }.len(layout) * size_of::<f32>()
}

/// `task` for only `rows` of its output, with operands that hold only the rows needed for those.
pub(super) fn banded(task: &Task, rows: &Range<usize>) -> Task {
    let crop = |image: &mut ImageShape| {
        image.height = rows.len();
        image.len(ImageLayout::Blocked)
    };
    let slide = |input: &mut ImageShape, axis: &mut WindowAxis| {
        let input_rows = RowOperand::new(*input, ImageLayout::Blocked, *axis).input_rows(rows);
        axis.pad_before = axis.pad_before.saturating_sub(rows.start * axis.stride);
        axis.pad_after = if input_rows.end == input.height { axis.pad_after } else { 0 };
        input.height = input_rows.len();
    };
    let mut task = task.clone();
    match &mut task {
        Task::Conv(conv) => {
            let Conv { layer, .. } = Arc::make_mut(conv);
            slide(&mut layer.input, &mut layer.window.rows);
            crop(&mut layer.output);
        }
        Task::Pool(layer) => {
            let layer = Arc::make_mut(layer);
            slide(&mut layer.input, &mut layer.window.rows);
            crop(&mut layer.output);
        }
        Task::Elementwise(chain) => Arc::make_mut(chain).crop(rows.len()),
        Task::ToPlain(image)
        | Task::ToBlocked(image)
        | Task::Affine(Affine { image, .. })
        | Task::PairChannels(ChannelPairing { input: image, .. }, _) => _ = crop(image),
        Task::Rescale(Rescale { plane_blocks, blocks, .. }, Some(image)) => {
            let len = crop(image);
            *plane_blocks = if blocks.is_some() { image.plane_stride() } else { len / LANES };
        }
        Task::Concat(parts) => {
            for part in Arc::make_mut(parts) {
                crop(&mut part.source.0);
                crop(&mut part.target.0);
            }
        }
        Task::Upsample(layer) => {
            let (down, layer) = (layer.factors[0], Arc::make_mut(layer));
            layer.input.height = rows.end.div_ceil(down) - rows.start / down;
            layer.skipped = rows.start % down;
            crop(&mut layer.output);
        }
        _ => unreachable!("only a task with a row geometry is banded"),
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
    let strided = StridedLoop::new(&shape, (from.0, &from.1), (to.0, &to.1));
    Task::Copy { strided: Arc::new(strided), element: size_of::<f32>() }
}
