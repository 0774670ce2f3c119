//! Convolution and GEMM, with the bias, residual and activation that fuse into them; and pooling.

use std::sync::Arc;

use cloister_graph::{Binary, DType, Op, Reduce, Source, ValueId, Window1d};
use cloister_kernels::{
    Activation, ChannelPairing, Col2Im, Convolution, ImageLayout, ImageShape, LANES, Pooling,
    PoolingMode, VolumeAxis, WeightMatrix, Window, WindowAxis, Winograd,
};

use super::layouts::{blocked_bytes, image, layouts_coincide, rows};
use super::{Fusion, Lowered, Lowering, storage_type};
use crate::step::{Conv, ConvWeights, Quads, SlotId, Task};

fn axis(
    Window1d { size, stride, dilation, pads: [pad_before, pad_after] }: Window1d,
) -> WindowAxis {
    WindowAxis { size, stride, dilation, pad_before, pad_after }
}

fn window([rows, columns]: [Window1d; 2]) -> Window {
    Window { rows: axis(rows), columns: axis(columns), volume: None }
}

impl Lowering<'_> {
    pub(super) fn convolve(
        &mut self,
        id: ValueId,
        slides: [Window1d; 3],
        groups: usize,
        axis: usize,
    ) -> Lowered<bool> {
        let operands = self.graph[id].operands();
        let ((source, slides), filters) = (self.without_padding(id, slides), operands[1]);
        let (input, output) = (self.image(source), self.image(id));
        // Blocks would make a photo's three channels five times larger, and a matrix needs none.
        let reads_plain = input.pixels() == 1 || (input.channels < LANES && groups == 1);
        let (layout, x) =
            if reads_plain && !self.is_blocked_as(source, input) && !layouts_coincide(input) {
                (ImageLayout::Plain, self.plain(source))
            } else {
                (ImageLayout::Blocked, self.blocked(source, input)?)
            };
        let layer = Convolution {
            input,
            layout,
            output,
            window: self.window(slides, [source, id]),
            groups,
        };
        let (depth, dtype) = (layer.depth(), self.graph[filters].dtype);
        let signed = matches!(self.graph[id].op(), Some(Op::QuantizedConv { is_signed: true, .. }));
        let (pairing, is_integer) =
            (ChannelPairing { input, layout, groups, signed }, operands.len() > 3);
        let section = self.stored_panels(filters);
        let quads = (is_integer && pairing.fits_quads()).then_some(Quads { section });
        let (layer, x) = (operands.get(3))
            .map_or((layer, x), |&zero| self.paired(layer, (pairing, quads), x, zero));
        let (weights, dtype, computed) = match section {
            Some(section) => (ConvWeights::Stored { section }, dtype, None),
            None => {
                let depth = depth * layer.window.taps();
                let matrix =
                    WeightMatrix { outputs: output.channels, depth, outputs_last: axis == 1 };
                (
                    ConvWeights::Computed { matrix, stack: 1 },
                    storage_type(dtype),
                    Some(self.plain(filters)),
                )
            }
        };

        let third = operands.get(2).copied();
        let (mut bias, zeros) = if dtype.is_float() { (third, None) } else { (None, third) };
        let (mut last, mut residual) = (id, None);
        while let Some((sum, addend)) = self.sole_addition(last, id) {
            if bias.is_none() && self.is_per_channel(addend, sum, output) {
                bias = Some(addend);
            } else if residual.is_none() && self.graph[addend].len() == self.graph[id].len() {
                residual = Some(addend);
            } else {
                break;
            }
            (self.roots[sum.0], last) = (id, sum);
        }
        let activation = self.fuse_activation(&mut last, id);
        // As in Darknet's blocks. Fused, the sum can take the place of the residual.
        let suits_winograd = self.fusion == Fusion::All
            && !is_integer
            && self.is_float(last)
            && groups == 1
            && output.height.min(output.width) >= 2 * Winograd::TILE_SIDE
            && input.channels.min(output.channels) >= 2 * LANES
            && Winograd::supports(&layer);
        let late = self.sole_addition(last, id).filter(|&(_, addend)| {
            suits_winograd && residual.is_none() && self.graph[addend].len() == self.graph[id].len()
        });
        let residual_last = late.is_some();
        if let Some((sum, addend)) = late {
            (self.roots[sum.0], residual) = (id, Some(addend));
        }
        let residual = residual.map(|x| self.blocked(x, output)).transpose()?;
        let mut list =
            |x: Option<ValueId>| x.map(|x| self.blocked(x, rows(1, output.channels))).transpose();
        let reads = vec![residual, Some(x), list(bias)?, computed, list(zeros)?];
        self.add_conv(
            id,
            Conv { layer, activation, weights, dtype, is_integer, quads, residual_last, depth },
            reads,
            output,
        )
    }

    /// The input of the convolution `id` and its window. Zeros that were joined to the input's
    /// edges become padding of the window, and are then never written.
    fn without_padding(&self, id: ValueId, mut slides: [Window1d; 3]) -> (ValueId, [Window1d; 3]) {
        let graph = self.graph;
        let is_zeros = |id: ValueId| {
            let id = match graph[id].op() {
                Some(Op::View { .. } | Op::Reshape) => graph[id].operands()[0],
                _ => id,
            };
            matches!(&graph[id].source, Source::Literal(it) if it.bytes().iter().all(|&byte| byte == 0))
        };
        let mut x = graph[id].operands()[0];
        // In a quantized image, padding stands for the zero point.
        while let (Some(&Op::Concat { axis: axis @ 2.. }), Some(Op::Conv { .. })) =
            (graph[x].op(), graph[id].op())
        {
            let len = |part: ValueId| graph[part].shape[axis];
            let (inner, added) = match *graph[x].operands() {
                [a, inner, b] if is_zeros(a) && is_zeros(b) => (inner, [len(a), len(b)]),
                [a, inner] if is_zeros(a) => (inner, [len(a), 0]),
                [inner, b] if is_zeros(b) => (inner, [0, len(b)]),
                _ => break,
            };
            let pads = &mut slides[axis + 3 - graph[x].shape.len()].pads;
            (x, *pads) = (inner, [pads[0] + added[0], pads[1] + added[1]]);
        }
        (x, slides)
    }

    /// Turns `layer` into an integer one, and adds the step that packs its input into pairs.
    fn paired(
        &mut self,
        layer: Convolution,
        (pairing, quads): (ChannelPairing, Option<Quads>),
        x: SlotId,
        zero: ValueId,
    ) -> (Convolution, SlotId) {
        let (input, reads) = (pairing.output(), vec![Some(x), Some(self.plain(zero))]);
        let pairs =
            self.step(Task::PairChannels(pairing, quads), reads, input.len(layer.layout) * 4);
        (Convolution { input, ..layer }, pairs)
    }

    pub(super) fn matmul(&mut self, id: ValueId) -> Lowered<bool> {
        let (a, b) = (self.graph[id].operands()[0], self.graph[id].operands()[1]);
        let (&[stack, m, k], n) = (&self.graph[a].shape[..], self.graph[b].shape[2]) else {
            unreachable!("a batch of matrices has three axes")
        };
        let layer = Convolution {
            input: rows(m, k),
            layout: ImageLayout::Plain,
            output: rows(m, n),
            window: window([Window1d::POINT; 2]),
            groups: 1,
        };
        let matrix = WeightMatrix { outputs: n, depth: k, outputs_last: true };
        let weights = ConvWeights::Computed { matrix, stack };
        let reads = vec![None, Some(self.plain(a)), None, Some(self.plain(b))];
        let conv = Conv {
            layer,
            activation: Activation::Identity,
            weights,
            dtype: DType::Float32,
            is_integer: false,
            quads: None,
            residual_last: false,
            depth: k,
        };
        self.add_conv(id, conv, reads, rows(stack * m, n))
    }

    pub(super) fn pool(
        &mut self,
        id: ValueId,
        slides: [Window1d; 3],
        average: Option<bool>,
    ) -> Lowered<bool> {
        let x = self.graph[id].operands()[0];
        let (input, window) = (self.image(x), self.window(slides, [x, id]));
        let mode = average
            .map_or(PoolingMode::Max, |count_padding| PoolingMode::Average { count_padding });
        self.pooling(id, Pooling { input, output: self.image(id), window, mode })
    }

    pub(super) fn col2im(&mut self, id: ValueId, slides: [Window1d; 3]) -> Lowered<bool> {
        let x = self.graph[id].operands()[0];
        let (input, output) = (self.image(x), self.image(id));
        // Blocks would multiply the size of a few channels.
        let blocked = Some(output).filter(|image| image.channels >= LANES);
        let layout = if blocked.is_some() { ImageLayout::Blocked } else { ImageLayout::Plain };
        let layer = Col2Im { input, output, layout, window: self.window(slides, [id, x]) };
        let bytes = blocked.map_or(Ok(self.plain_bytes(id)), blocked_bytes)?;
        let reads = vec![Some(self.blocked(x, input)?)];
        let slot = self.step(Task::Col2Im(Arc::new(layer)), reads, bytes);
        self.set(id, slot, blocked);
        Ok(true)
    }

    /// A window that slides over the first of `values`. The second has an element for each place.
    fn window(&self, [slices, rows, columns]: [Window1d; 3], values: [ValueId; 2]) -> Window {
        let shapes = values.map(|id| &self.graph[id].shape);
        match shapes[0].len() {
            4 => window([rows, columns]),
            _ if [rows, columns] == [Window1d::POINT; 2] && shapes[0][3..] == shapes[1][3..] => {
                window([slices, Window1d::POINT])
            }
            _ => {
                let volume = VolumeAxis { lines: axis(rows), widths: shapes.map(|shape| shape[4]) };
                Window { volume: Some(volume), ..window([slices, columns]) }
            }
        }
    }

    /// A reduction over all pixels of an image that is already blocked.
    pub(super) fn global_pool(&mut self, id: ValueId, reduce: Reduce) -> Lowered<bool> {
        let x = self.graph[id].operands()[0];
        let mode = match reduce {
            Reduce::Max => PoolingMode::Max,
            Reduce::Sum => PoolingMode::Sum,
            Reduce::Mean => PoolingMode::Average { count_padding: false },
            _ => return Ok(false),
        };
        let whole = |image: &ImageShape| self.graph[x].shape[1..] == [image.pixels(), 1];
        let Some(input) = self.blocked_as(x).filter(whole) else { return Ok(false) };
        let window =
            window([input.height, input.width].map(|size| Window1d { size, ..Window1d::POINT }));
        self.pooling(id, Pooling { input, output: rows(input.batch, input.channels), window, mode })
    }

    fn pooling(&mut self, id: ValueId, layer: Pooling) -> Lowered<bool> {
        let reads = vec![Some(self.blocked(self.graph[id].operands()[0], layer.input)?)];
        let slot = self.step(Task::Pool(Arc::new(layer)), reads, blocked_bytes(layer.output)?);
        self.set_blocked(id, slot, layer.output);
        Ok(true)
    }

    fn add_conv(
        &mut self,
        id: ValueId,
        conv: Conv,
        reads: Vec<Option<SlotId>>,
        output: ImageShape,
    ) -> Lowered<bool> {
        let slot = self.step(Task::Conv(Arc::new(conv)), reads, blocked_bytes(output)?);
        self.set_blocked(id, slot, output);
        Ok(true)
    }

    fn image(&self, id: ValueId) -> ImageShape {
        image(&self.graph[id].shape).expect("the graph has checked that it is an image")
    }

    /// If the only use of `id` is an addition whose other operand is ready before `head`, returns
    /// the sum and that operand.
    pub(super) fn sole_addition(&self, id: ValueId, head: ValueId) -> Option<(ValueId, ValueId)> {
        let (sum, own) = self.sole_user(id)?;
        let addend = *self.graph[sum].operands().iter().find(|&&operand| operand != own)?;
        let root = self.root(addend);
        let exists = root < head || !matches!(self.graph[root].source, Source::Computed { .. });
        let is_sum = self.graph[sum].op() == Some(&Op::Binary(Binary::Add));
        (is_sum && exists && self.graph[sum].len() == self.graph[head].len())
            .then_some((sum, addend))
    }

    /// Whether `addend` broadcasts in `sum` as one value for each channel of `output`.
    pub(super) fn is_per_channel(&self, addend: ValueId, sum: ValueId, output: ImageShape) -> bool {
        let (own, whole) = (&self.graph[addend].shape, &self.graph[sum].shape);
        let trailing = own.iter().rev().take_while(|&&len| len == 1).count();
        let pixels: usize = whole.iter().rev().take(trailing).product();
        self.graph[addend].len() == output.channels
            && own.contains(&output.channels)
            && pixels == output.pixels()
    }
}
