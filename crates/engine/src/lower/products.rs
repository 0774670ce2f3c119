//! Convolutions and matrix products with what fuses into them, and pooling.

use cloister_graph::{Binary, Op, Reduce, Slide, Source, ValueId};
use cloister_kernels::{
    Activation, Axis, Convolution, Image, LANES, Layout, Matrix, Pooling, Reduction, Window,
};

use super::layouts::{blocked_bytes, image};
use super::{Lowered, Lowering};
use crate::step::{Product, SlotId, Task, Weights};

fn window([rows, columns]: [Slide; 2]) -> Window {
    let axis = |Slide { size, stride, dilation, pads: [pad_before, pad_after] }| Axis {
        size,
        stride,
        dilation,
        pad_before,
        pad_after,
    };
    Window { rows: axis(rows), columns: axis(columns) }
}

fn rows(batch: usize, channels: usize) -> Image {
    Image { batch, channels, height: 1, width: 1 }
}

impl Lowering<'_> {
    pub(super) fn convolve(
        &mut self,
        id: ValueId,
        slides: [Slide; 2],
        groups: usize,
        axis: usize,
    ) -> Lowered<bool> {
        let operands = self.graph[id].operands();
        let (x, filters) = (operands[0], operands[1]);
        let (input, output) = (self.image(x), self.image(id));
        // A photo's three channels would grow fivefold in blocks, and rows need no blocks at all.
        let reads_plain = input.pixels() == 1 || (input.channels < LANES && groups == 1);
        let (layout, x) = if reads_plain && !self.is_blocked_as(x, input) {
            (Layout::Plain, self.plain(x))
        } else {
            (Layout::Blocked, self.blocked(x, input)?)
        };
        let layer = Convolution { input, layout, output, window: window(slides), groups };
        let (weights, computed) = match self.stored_panels(filters) {
            Some(section) => (Weights::Stored { section, dtype: self.graph[filters].dtype }, None),
            None => {
                let depth = layer.depth() * layer.window.taps();
                let matrix = Matrix { outputs: output.channels, depth, outputs_last: axis == 1 };
                (Weights::Computed { matrix, stack: 1 }, Some(self.plain(filters)))
            }
        };

        let (mut last, mut bias, mut residual) = (id, operands.get(2).copied(), None);
        while let Some((sum, addend)) = self.sole_sum(last, id) {
            if bias.is_none() && self.is_per_channel(addend, sum, output) {
                bias = Some(addend);
            } else if residual.is_none() && self.graph[addend].len() == self.graph[id].len() {
                residual = Some(addend);
            } else {
                break;
            }
            (self.roots[sum.0], last) = (id, sum);
        }
        let activation = self.fuse_activation(last, id);
        let residual = residual.map(|x| self.blocked(x, output)).transpose()?;
        let bias = bias.map(|x| self.blocked(x, rows(1, output.channels))).transpose()?;
        let product = Product { layer, activation, weights };
        self.product(id, product, vec![residual, Some(x), bias, computed], output)
    }

    pub(super) fn matmul(&mut self, id: ValueId) -> Lowered<bool> {
        let (a, b) = (self.graph[id].operands()[0], self.graph[id].operands()[1]);
        let (&[stack, m, k], n) = (&self.graph[a].shape[..], self.graph[b].shape[2]) else {
            unreachable!("a stack of matrices has three axes")
        };
        let layer = Convolution {
            input: rows(m, k),
            layout: Layout::Plain,
            output: rows(m, n),
            window: window([Slide::POINT; 2]),
            groups: 1,
        };
        let matrix = Matrix { outputs: n, depth: k, outputs_last: true };
        let weights = Weights::Computed { matrix, stack };
        let reads = vec![None, Some(self.plain(a)), None, Some(self.plain(b))];
        let product = Product { layer, activation: Activation::Identity, weights };
        self.product(id, product, reads, rows(stack * m, n))
    }

    pub(super) fn pool(
        &mut self,
        id: ValueId,
        slides: [Slide; 2],
        average: Option<bool>,
    ) -> Lowered<bool> {
        let input = self.image(self.graph[id].operands()[0]);
        let reduction =
            average.map_or(Reduction::Max, |count_padding| Reduction::Average { count_padding });
        self.pooling(
            id,
            Pooling { input, output: self.image(id), window: window(slides), reduction },
        )
    }

    /// A reduction over all pixels of an image that is already blocked.
    pub(super) fn global_pool(&mut self, id: ValueId, reduce: Reduce) -> Lowered<bool> {
        let x = self.graph[id].operands()[0];
        let reduction = match reduce {
            Reduce::Max => Reduction::Max,
            Reduce::Mean => Reduction::Average { count_padding: false },
            _ => return Ok(false),
        };
        let whole = |image: &Image| self.graph[x].shape[1..] == [image.pixels(), 1];
        let Some(input) = self.blocked_as(x).filter(whole) else { return Ok(false) };
        let window = window([input.height, input.width].map(|size| Slide { size, ..Slide::POINT }));
        self.pooling(
            id,
            Pooling { input, output: rows(input.batch, input.channels), window, reduction },
        )
    }

    fn pooling(&mut self, id: ValueId, layer: Pooling) -> Lowered<bool> {
        let reads = vec![Some(self.blocked(self.graph[id].operands()[0], layer.input)?)];
        let slot = self.step(Task::Pool(Box::new(layer)), reads, blocked_bytes(layer.output)?);
        self.set_blocked(id, slot, layer.output);
        Ok(true)
    }

    fn product(
        &mut self,
        id: ValueId,
        product: Product,
        reads: Vec<Option<SlotId>>,
        output: Image,
    ) -> Lowered<bool> {
        let slot = self.step(Task::Product(Box::new(product)), reads, blocked_bytes(output)?);
        self.set_blocked(id, slot, output);
        Ok(true)
    }

    fn image(&self, id: ValueId) -> Image {
        image(&self.graph[id].shape).expect("the graph has checked that it is an image")
    }

    /// The sum that is the only use of `id`, and its other operand, if that exists by the time
    /// `head` is computed.
    fn sole_sum(&self, id: ValueId, head: ValueId) -> Option<(ValueId, ValueId)> {
        let (sum, own) = self.sole_user(id)?;
        let addend = *self.graph[sum].operands().iter().find(|&&operand| operand != own)?;
        let root = self.root(addend);
        let exists = root < head || !matches!(self.graph[root].source, Source::Computed { .. });
        let is_sum = self.graph[sum].op() == Some(&Op::Binary(Binary::Add));
        (is_sum && exists && self.graph[sum].len() == self.graph[head].len())
            .then_some((sum, addend))
    }

    /// Whether `addend` broadcasts in `sum` as one value for each channel of `output`.
    fn is_per_channel(&self, addend: ValueId, sum: ValueId, output: Image) -> bool {
        let (own, whole) = (&self.graph[addend].shape, &self.graph[sum].shape);
        let trailing = own.iter().rev().take_while(|&&len| len == 1).count();
        let pixels: usize = whole.iter().rev().take(trailing).product();
        self.graph[addend].len() == output.channels
            && own.contains(&output.channels)
            && pixels == output.pixels()
    }
}
