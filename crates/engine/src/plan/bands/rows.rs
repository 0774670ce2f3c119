//! Tasks whose output rows each need only a few input rows, and the same tasks on a band.

use std::ops::Range;
use std::sync::Arc;

use cloister_kernels::{
    Affine, ChannelPairing, ImageLayout, ImageShape, LANES, Rescale, StridedLoop, WindowAxis,
};

use super::row_map::{RowMap, repetition};
use crate::elementwise::Elementwise;
use crate::resampling::ResampledAxis;
use crate::step::{Conv, ConvWeights, Task};

const POINT: RowMap = RowMap::Window(WindowAxis::POINT);
/// The most reads of a task that can be images.
pub(super) const MAX_OPERANDS: usize = Task::MAX_PARTS;
const _: () = assert!(Elementwise::MAX_READS <= MAX_OPERANDS);

/// How the rows of a task's output depend on the rows of its operands.
#[derive(Clone, Copy)]
pub(super) struct RowGeometry<'a> {
    pub output: ImageShape,
    pub layout: ImageLayout,
    /// The reads that are images. All others are needed whole.
    pub operands: [Option<RowOperand<'a>>; MAX_OPERANDS],
}

/// An image that a task reads, and the rows of it that each output row needs.
#[derive(Clone, Copy)]
pub(super) struct RowOperand<'a> {
    pub image: ImageShape,
    pub layout: ImageLayout,
    pub map: RowMap<'a>,
}

impl<'a> RowGeometry<'a> {
    /// `None` if `task` cannot run in bands.
    pub fn of(task: &'a Task) -> Option<Self> {
        let blocked = |image, map| Some(RowOperand::new(image, ImageLayout::Blocked, map));
        let repeated = |[down, _]: [usize; 2]| RowMap::Transposed(repetition(down));
        let (output, first) = match *task {
            Task::Conv(ref conv)
                if !matches!(conv.weights, ConvWeights::Computed { stack: 2.., .. }) =>
            {
                let layer = &conv.layer;
                let input =
                    RowOperand::new(layer.input, layer.layout, RowMap::Window(layer.window.rows));
                (layer.output, [blocked(layer.output, POINT), Some(input)])
            }
            Task::Pool(ref layer) => {
                (layer.output, [blocked(layer.input, RowMap::Window(layer.window.rows)), None])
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
            Task::Concat(ref parts) => (parts[0].target.0, [None; 2]),
            Task::Upsample(ref layer) => {
                (layer.output, [blocked(layer.input, repeated(layer.factors)), None])
            }
            Task::PixelShuffle(ref layer) => {
                (layer.output, [blocked(layer.input, repeated(layer.factors)), None])
            }
            Task::Col2Im(ref layer) => {
                (layer.output, [blocked(layer.input, RowMap::Transposed(layer.window.rows)), None])
            }
            Task::Resample(ref layer) => {
                let map = match layer.axis {
                    ResampledAxis::Rows { .. } => RowMap::Table(&layer.table),
                    ResampledAxis::Columns { .. } => POINT,
                };
                (layer.output, [Some(RowOperand::new(layer.input, layer.layout, map)), None])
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
        if let Task::Concat(parts) = task {
            for (operand, part) in operands.iter_mut().zip(parts.iter()) {
                *operand = blocked(part.source.0, POINT);
            }
        }
        let layout = match task {
            Task::ToPlain(_) => ImageLayout::Plain,
            Task::Col2Im(layer) => layer.layout,
            Task::Resample(layer) => layer.layout,
            Task::PixelShuffle(layer) => layer.layout,
            _ => ImageLayout::Blocked,
        };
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

impl<'a> RowOperand<'a> {
    fn new(image: ImageShape, layout: ImageLayout, map: RowMap<'a>) -> Self {
        Self { image, layout, map }
    }

    /// The rows that `outputs` are computed from.
    pub fn input_rows(&self, outputs: &Range<usize>) -> Range<usize> {
        self.map.inputs(outputs, self.image.height)
    }

    /// The number of input rows for a band of `outputs` rows in the middle of the image.
    pub fn band_input_rows(&self, outputs: usize) -> usize {
        self.image.height.min(self.map.band_inputs(outputs))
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
        let input_rows = RowMap::Window(*axis).inputs(rows, input.height);
        axis.pad_before = axis.pad_before.saturating_sub(rows.start * axis.stride);
        axis.pad_after = if input_rows.end == input.height { axis.pad_after } else { 0 };
        input.height = input_rows.len();
    };
    // Crops the input of a transposed window, and returns the rows that its first row gives above
    // the band.
    let spread = |input: &mut ImageShape, axis: WindowAxis| {
        let input_rows = RowMap::Transposed(axis).inputs(rows, input.height);
        input.height = input_rows.len();
        axis.pad_before + rows.start - input_rows.start * axis.stride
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
            let layer = Arc::make_mut(layer);
            layer.skipped = spread(&mut layer.input, repetition(layer.factors[0]));
            crop(&mut layer.output);
        }
        Task::PixelShuffle(layer) => {
            let layer = Arc::make_mut(layer);
            layer.skipped = spread(&mut layer.input, repetition(layer.factors[0]));
            crop(&mut layer.output);
        }
        Task::Col2Im(layer) => {
            let layer = Arc::make_mut(layer);
            layer.window.rows.pad_before = spread(&mut layer.input, layer.window.rows);
            crop(&mut layer.output);
        }
        Task::Resample(layer) => {
            let layer = Arc::make_mut(layer);
            if let ResampledAxis::Rows { first } = &mut layer.axis {
                let input_rows = layer.table.inputs(rows);
                (*first, layer.input.height) = ([input_rows.start, rows.start], input_rows.len());
            } else {
                crop(&mut layer.input);
            }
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
