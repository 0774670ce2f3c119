//! When each slot is needed, and which outputs can overwrite an operand.

use crate::ALIGN;
use crate::step::{Program, Slot, SlotId};

/// Bytes that are needed from step `first` through step `last`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Buffer {
    pub len: usize,
    pub first: usize,
    pub last: usize,
}

pub(super) struct Lifetimes {
    pub buffers: Vec<Buffer>,
    /// For each step, whether its output takes over the buffer of its first read.
    pub in_place: Vec<bool>,
    of_slot: Vec<Option<usize>>,
}

impl Buffer {
    pub fn new(len: usize, step: usize) -> Self {
        Self { len: len.next_multiple_of(ALIGN), first: step, last: step }
    }
}

impl Lifetimes {
    pub fn new(program: &Program) -> Self {
        let end = program.steps.len();
        let mut last_use = vec![0; program.slots.len()];
        for (index, step) in program.steps.iter().enumerate() {
            for slot in step.reads.iter().flatten().chain([&step.write]) {
                last_use[slot.0] = index;
            }
        }
        for (slot, _) in &program.outputs {
            last_use[slot.0] = end;
        }

        let mut this =
            Self { buffers: vec![], in_place: vec![], of_slot: vec![None; program.slots.len()] };
        for (index, step) in program.steps.iter().enumerate() {
            let Slot::Pool(len) = program.slots[step.write.0] else {
                unreachable!("no step writes to an input")
            };
            let dying = (step.reads.first().copied().flatten())
                .filter(|slot| last_use[slot.0] == index && !step.reads[1..].contains(&Some(*slot)))
                .filter(|_| step.task.works_in_place())
                .and_then(|slot| this.of_slot[slot.0]);
            this.in_place.push(dying.is_some());
            let buffer = dying.or(this.of_slot[step.write.0]).unwrap_or_else(|| {
                this.buffers.push(Buffer::new(len, index));
                this.buffers.len() - 1
            });
            debug_assert!(this.buffers[buffer].len >= len);
            this.buffers[buffer].last = last_use[step.write.0].min(end - 1);
            this.of_slot[step.write.0] = Some(buffer);
        }
        this
    }

    pub fn buffer(&self, slot: SlotId) -> usize {
        self.of_slot[slot.0].expect("a slot in the pool is written before it is read")
    }
}
