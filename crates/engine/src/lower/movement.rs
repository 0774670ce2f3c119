//! Views, concatenation and look-ups in stored tables.

use std::sync::Arc;

use cloister_graph::{Source, ValueId, strides};
use cloister_kernels::{ImageLayout, ImageShape, LANES, StridedLoop};

use super::layouts::{blocked_bytes, image};
use super::{Lowered, Lowering, storage_type};
use crate::step::{Lookup, Slot, Task};

impl Lowering<'_> {
    pub(super) fn view(
        &mut self,
        id: ValueId,
        start: usize,
        view_strides: &[isize],
    ) -> Lowered<bool> {
        let value = &self.graph[id];
        let (x, element) = (value.operands()[0], storage_type(value.dtype).size());
        let (strided, read, image) = match self.slice_of_blocks(id, start, view_strides) {
            Some((whole, part)) => {
                let [from, len] =
                    [whole, part].map(|image| image.len(ImageLayout::Blocked) / image.batch);
                let start = start / whole.pixels() * whole.plane_stride();
                let strided = StridedLoop::new(
                    &[part.batch, len],
                    (start, &[from as isize, 1]),
                    (0, &[len as isize, 1]),
                );
                (strided, self.blocked(x, whole)?, Some(part))
            }
            None => {
                let strided = StridedLoop::new(
                    &value.shape,
                    (start, view_strides),
                    (0, &strides(&value.shape)),
                );
                (strided, self.plain(x), None)
            }
        };
        let bytes = image.map_or(Ok(self.plain_bytes(id)), blocked_bytes)?;
        let slot =
            self.step(Task::Copy { strided: Arc::new(strided), element }, vec![Some(read)], bytes);
        self.set(id, slot, image);
        Ok(true)
    }

    /// If the view `id` is a range of a blocked image's channels that starts on a block, returns
    /// the shapes of the image and of the slice.
    fn slice_of_blocks(
        &self,
        id: ValueId,
        start: usize,
        view_strides: &[isize],
    ) -> Option<(ImageShape, ImageShape)> {
        let (x, shape) = (self.graph[id].operands()[0], &self.graph[id].shape);
        let (from, own) = (&self.graph[x].shape, strides(&self.graph[x].shape));
        let (whole, part) = (image(from)?, image(shape)?);
        let is_slice = self.is_blocked_as(x, whole)
            && (from[0], &from[2..]) == (shape[0], &shape[2..])
            && (0..shape.len()).all(|axis| shape[axis] == 1 || view_strides[axis] == own[axis])
            && start.is_multiple_of(LANES * whole.pixels())
            && start / whole.pixels() + part.channels <= whole.channels;
        is_slice.then_some((whole, part))
    }

    /// One step for each part, so that a part can be freed as soon as it is copied.
    pub(super) fn concat(&mut self, id: ValueId, axis: usize) -> Lowered<bool> {
        let graph = self.graph;
        let (shape, parts) = (&graph[id].shape, graph[id].operands());
        let part_image =
            |whole, part: ValueId| ImageShape { channels: graph[part].shape[1], ..whole };
        let in_blocks = image(shape).filter(|&whole| {
            axis == 1
                && parts[..parts.len() - 1].iter().all(|&x| graph[x].shape[1].is_multiple_of(LANES))
                && parts.iter().any(|&x| self.is_blocked_as(x, part_image(whole, x)))
        });
        let (outer, element) =
            (shape[..axis].iter().product(), storage_type(graph[id].dtype).size());
        let bytes = in_blocks.map_or(Ok(self.plain_bytes(id)), blocked_bytes)?;
        let write = self.program.slot(Slot::Pool(bytes));
        let mut start = 0;
        for &part in parts {
            let (read, len) = match in_blocks.map(|whole| part_image(whole, part)) {
                Some(image) => {
                    (self.blocked(part, image)?, image.len(ImageLayout::Blocked) / outer)
                }
                None => (self.plain(part), graph[part].len() / outer),
            };
            let row = (bytes / element / outer) as isize;
            let strided =
                StridedLoop::new(&[outer, len], (0, &[len as isize, 1]), (start, &[row, 1]));
            self.step_into(
                write,
                Task::Copy { strided: Arc::new(strided), element },
                vec![Some(read)],
            );
            start += len;
        }
        self.set(id, write, in_blocks);
        Ok(true)
    }

    /// A gather from a stored table. The table is streamed, so it need not fit in the pool.
    pub(super) fn lookup(&mut self, id: ValueId) -> bool {
        let graph = self.graph;
        let (table, indices) = (graph[id].operands()[0], graph[id].operands()[1]);
        let (Source::Stored { section, .. }, &[1, rows, width]) =
            (&graph[self.root(table)].source, &graph[table].shape[..])
        else {
            return false;
        };
        let (dtype, len) = (graph[id].dtype, graph[id].len());
        let row_bytes = width * dtype.size();
        let lookup =
            Lookup { section: *section, rows, row_bytes, indices: self.signature(indices) };
        let reads = vec![Some(self.plain(indices))];
        let slot = self.step(Task::Lookup(lookup), reads, len * dtype.size());
        let slot = self.converted(slot, len, dtype, storage_type(dtype));
        self.set_plain(id, slot);
        true
    }
}
