//! The tiles that hold a value, and their layouts.
//!
//! Each example's elements lie as a blocked image. Convolutions need their own shape for that, and
//! most other kernels row-major order, which is an image of one pixel. Element-wise kernels take
//! any. A value is converted only when a kernel needs another layout than it has.

use cloister_graph::ValueId;
use cloister_kernels::{ImageLayout, ImageShape};

use super::{Builder, NONE, Task, Tile};
use crate::network::flat;

#[derive(Clone)]
pub(super) struct Tensor {
    /// One for each micro-batch. A shared value has one, or one for each shard of a parameter.
    pub tiles: Vec<Tile>,
    pub form: ImageShape,
    is_shared: bool,
}

impl Tensor {
    /// A tile that all examples share.
    pub fn of(tile: Tile) -> Self {
        Self::shared(vec![tile])
    }

    pub fn absent() -> Self {
        Self::of(NONE)
    }

    pub fn shared(tiles: Vec<Tile>) -> Self {
        Self { tiles, form: flat(0), is_shared: true }
    }

    pub fn tile(&self, micro_batch: usize) -> Tile {
        self.tiles[if self.is_shared { 0 } else { micro_batch }]
    }

    pub fn is_row_major(&self) -> bool {
        self.form.pixels() == 1
    }
}

impl Builder<'_> {
    /// New tiles, with `form` for each example.
    pub(super) fn batched(&mut self, form: ImageShape) -> Tensor {
        let lens = Vec::from_iter(self.schedule.micro_batches.iter().map(|it| it.len()));
        let tiles = lens.into_iter().map(|len| self.tile(len * form.len(ImageLayout::Blocked)));
        Tensor { tiles: tiles.collect(), form, is_shared: false }
    }

    /// New tiles for a value like `id`, in row-major order.
    pub(super) fn like(&mut self, id: ValueId) -> Tensor {
        let words = self.network.words(id);
        if self.network.is_shared[id.0] {
            Tensor::of(self.tile(words))
        } else {
            self.batched(flat(words))
        }
    }

    /// The tiles of a gradient that is summed over the batch, or that follows from such a sum.
    pub(super) fn sums_of(&mut self, id: ValueId) -> Tensor {
        let kept = self.persistent.sums.get(&id).cloned();
        Tensor::shared(kept.unwrap_or_else(|| {
            let lens = self.persistent.gradient_lens(self.network, id);
            lens.into_iter().map(|len| self.tile(len)).collect()
        }))
    }

    /// `x` as it was computed.
    pub(super) fn tensor(&self, x: ValueId) -> Tensor {
        self.tensors[self.network.graph.origin(x).0].clone().expect("operands come first")
    }

    pub(super) fn row_major(&mut self, x: ValueId) -> Tensor {
        self.in_form(x, flat(self.network.words(x)))
    }

    pub(super) fn as_image(&mut self, x: ValueId) -> Tensor {
        self.in_form(x, self.network.image(x))
    }

    pub(super) fn in_form(&mut self, x: ValueId, form: ImageShape) -> Tensor {
        let own = self.tensor(x);
        if own.is_shared || own.form == form {
            return own;
        }
        let key = (self.network.graph.origin(x), [form.channels, form.height, form.width]);
        if let Some(copy) = self.converted.get(&key) {
            return copy.clone();
        }
        let copy = self.batched(form);
        self.schedule.each(Task::Relayout(Box::new([own.form, form])), &[&copy], &[&own]);
        self.converted.insert(key, copy.clone());
        copy
    }
}
