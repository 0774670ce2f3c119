//! Concatenation, and look-ups in stored tables.

use std::sync::Arc;

use cloister_graph::{Source, ValueId};
use cloister_kernels::{ChannelCopy, ImageLayout, ImageShape, LANES, StridedLoop};

use super::layouts::{blocked_bytes, image};
use super::{Lowered, Lowering, storage_type};
use crate::step::{Lookup, Slot, Task};

impl Lowering<'_> {
    /// One step for each part, so that a part can be freed as soon as it is copied. A few blocked
    /// images take one step, which can run in bands.
    pub(super) fn concat(&mut self, id: ValueId, axis: usize) -> Lowered<bool> {
        let graph = self.graph;
        let (shape, parts) = (&graph[id].shape, &self.parts_to_join(id)[..]);
        let part_image =
            |whole, part: ValueId| ImageShape { channels: graph[part].shape[1], ..whole };
        let is_aligned = |x: &ValueId| graph[*x].shape[1].is_multiple_of(LANES);
        let in_blocks = image(shape).filter(|&whole| {
            axis == 1 && parts.iter().any(|&x| self.is_blocked_as(x, part_image(whole, x)))
        });
        let are_aligned = axis == 1 && parts.iter().rev().skip(1).all(is_aligned);
        if let Some(whole) = in_blocks.filter(|whole| whole.pixels() > 1 && whole.channels >= LANES)
            && (!are_aligned || parts.len() <= Task::MAX_PARTS)
        {
            return self.concat_channels(id, parts, whole);
        }
        let in_blocks = in_blocks.filter(|_| are_aligned);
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

    /// The operands of the concatenation `id`. If they start with those of the one before it, as
    /// in a DenseNet, that one's result takes their place.
    fn parts_to_join(&mut self, id: ValueId) -> Vec<ValueId> {
        let (graph, parts) = (self.graph, self.graph[id].operands());
        let earlier = self.last_concat.replace(id).filter(|&it| graph[it].op() == graph[id].op());
        match earlier.and_then(|it| Some((it, parts.strip_prefix(graph[it].operands())?))) {
            Some((earlier, rest @ [_, ..])) => [&[earlier], rest].concat(),
            _ => parts.to_vec(),
        }
    }

    /// Joins blocked images, which need not start on a block.
    fn concat_channels(
        &mut self,
        id: ValueId,
        parts: &[ValueId],
        whole: ImageShape,
    ) -> Lowered<bool> {
        let (write, mut start) = (self.program.slot(Slot::Pool(blocked_bytes(whole)?)), 0);
        let (mut copies, mut reads) = (Vec::new(), Vec::new());
        for &part in parts {
            let count = self.graph[part].shape[1];
            let image = ImageShape { channels: count, ..whole };
            let copy = ChannelCopy { source: (image, 0), target: (whole, start), count };
            let read = Some(self.blocked(part, image)?);
            if parts.len() <= Task::MAX_PARTS {
                copies.push(copy);
                reads.push(read);
            } else {
                self.step_into(write, Task::CopyChannels(Arc::new(copy)), vec![read]);
            }
            start += count;
        }
        if !copies.is_empty() {
            self.step_into(write, Task::Concat(copies.into()), reads);
        }
        self.set_blocked(id, write, whole);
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
