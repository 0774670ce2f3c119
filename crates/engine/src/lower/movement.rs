//! Views, concatenation and look-ups in stored tables.

use cloister_graph::{Source, ValueId, strides};
use cloister_kernels::{Image, LANES, Layout, Walk};

use super::layouts::{blocked_bytes, image};
use super::{Lowered, Lowering, held};
use crate::step::{Lookup, Slot, Task};

impl Lowering<'_> {
    pub(super) fn view(&mut self, id: ValueId, start: usize, moved: &[isize]) -> bool {
        let value = &self.graph[id];
        let walk = Box::new(Walk::new(&value.shape, (start, moved), (0, &strides(&value.shape))));
        let task = Task::Copy { walk, element: held(value.dtype).size() };
        let reads = vec![Some(self.plain(value.operands()[0]))];
        let slot = self.step(task, reads, self.plain_bytes(id));
        self.set_plain(id, slot);
        true
    }

    /// One step for each part, so that a part can be freed as soon as it is copied.
    pub(super) fn concat(&mut self, id: ValueId, axis: usize) -> Lowered<bool> {
        let graph = self.graph;
        let (shape, parts) = (&graph[id].shape, graph[id].operands());
        let part_image = |whole, part: ValueId| Image { channels: graph[part].shape[1], ..whole };
        let in_blocks = image(shape).filter(|&whole| {
            axis == 1
                && parts[..parts.len() - 1].iter().all(|&x| graph[x].shape[1].is_multiple_of(LANES))
                && parts.iter().any(|&x| self.is_blocked_as(x, part_image(whole, x)))
        });
        let (outer, element) = (shape[..axis].iter().product(), held(graph[id].dtype).size());
        let bytes = in_blocks.map_or(Ok(self.plain_bytes(id)), blocked_bytes)?;
        let write = self.slot(Slot::Pool(bytes));
        let mut start = 0;
        for &part in parts {
            let (read, len) = match in_blocks.map(|whole| part_image(whole, part)) {
                Some(image) => (self.blocked(part, image)?, image.len(Layout::Blocked) / outer),
                None => (self.plain(part), graph[part].len() / outer),
            };
            let row = (bytes / element / outer) as isize;
            let walk = Walk::new(&[outer, len], (0, &[len as isize, 1]), (start, &[row, 1]));
            self.step_into(write, Task::Copy { walk: Box::new(walk), element }, vec![Some(read)]);
            start += len;
        }
        self.set(id, write, in_blocks);
        Ok(true)
    }

    /// Rows of a stored table, which then never has to fit the pool.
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
        let slot = self.converted(slot, len, dtype, held(dtype));
        self.set_plain(id, slot);
        true
    }
}
