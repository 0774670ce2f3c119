//! Removes the copies of concatenation and slicing. Each part of a concatenation is computed
//! directly into its place, and a slice is read where it is. The whole tensor then lives as long as
//! any of its parts, which may cost memory.

use std::sync::Arc;

use cloister_kernels::{ChannelCopy, ImageLayout, LANES, StridedLoop};

use crate::ALIGN;
use crate::step::{Program, Slot, SlotId, Step, Task};

/// A slice is copied after all if its source is more than this many times larger, so that the
/// source can be freed.
const MAX_SOURCE_TO_SLICE: usize = 4;

/// A step that copies one range of bytes, in whole cache lines.
#[derive(Clone, Copy)]
struct ContiguousCopy {
    source: SlotId,
    from: usize,
    to: usize,
    len: usize,
}

/// `program` with fewer copies, or `None` if none can be removed.
pub(super) fn without_copies(program: &Program) -> Option<Program> {
    let mut result = with_concats_as_copies(program);
    let (program, count) = (&result, result.steps.len());
    let copies: Vec<Option<ContiguousCopy>> =
        program.steps.iter().map(|step| contiguous_copy(program, step)).collect();
    // The slots that are written by such copies and nothing else.
    let filled = program.writers().into_iter().enumerate().filter_map(|(slot, writers)| {
        let parts: Vec<ContiguousCopy> =
            writers.iter().map(|&step| copies[step]).collect::<Option<_>>()?;
        let len: usize = parts.iter().map(|part| part.len).sum();
        (len > 0 && len == program.len(SlotId(slot))).then_some((SlotId(slot), parts))
    });
    let filled: Vec<(SlotId, Vec<ContiguousCopy>)> = filled.collect();
    let mut holds_parts = vec![false; result.slots.len()];

    // In reverse, because in a DenseNet block the last concatenation contains all the others.
    for &(whole, ref parts) in filled.iter().rev().filter(|(_, parts)| parts.len() > 1) {
        if !join(&mut result, whole, parts) {
            for part in parts {
                if part.len == result.len(part.source) {
                    place(&mut result, part.source, whole, part.to);
                }
            }
        }
        holds_parts[whole.0] = true;
    }
    for (slice, parts) in &filled {
        if let [part] = parts[..]
            && part.len * MAX_SOURCE_TO_SLICE >= result.len(part.source)
        {
            holds_parts[slice.0] = place(&mut result, *slice, part.source, part.from);
        }
    }

    // A copy that remains writes only its own part, since its source may lie beside it.
    for (mut step, copy) in std::mem::take(&mut result.steps).into_iter().zip(copies) {
        if let Some(ContiguousCopy { source, from, to, len }) =
            copy.filter(|_| holds_parts[step.write.0])
        {
            let ((a, start), (b, other)) = (result.locate(source), result.locate(step.write));
            if (a, start + from) == (b, other + to) {
                continue;
            }
            step.write = result.slot(Slot::Within { parent: step.write, start: to, len });
            step.task = Task::copy_bytes(from, len);
        }
        result.steps.push(step);
    }
    (result.steps.len() < count).then_some(result)
}

/// Replaces each [`Task::Concat`] whose parts are ranges of its output by a copy for each part.
fn with_concats_as_copies(program: &Program) -> Program {
    let is_range = |&ChannelCopy { target: (whole, first), .. }: &ChannelCopy| {
        whole.batch == 1 && first.is_multiple_of(LANES)
    };
    let mut steps = Vec::with_capacity(program.steps.len());
    for step in &program.steps {
        match &step.task {
            Task::Concat(parts) if parts.iter().all(is_range) => {
                let mut start = 0;
                for (part, &read) in parts.iter().zip(&step.reads) {
                    let len = part.source.0.len(ImageLayout::Blocked);
                    let strided = Arc::new(StridedLoop::new(&[len], (0, &[1]), (start, &[1])));
                    let task = Task::Copy { strided, element: size_of::<f32>() };
                    steps.push(Step { task, reads: vec![read], ..*step });
                    start += len;
                }
            }
            _ => steps.push(step.clone()),
        }
    }
    Program { slots: program.slots.clone(), steps, outputs: program.outputs.clone() }
}

fn contiguous_copy(program: &Program, step: &Step) -> Option<ContiguousCopy> {
    let Task::Copy { strided, element } = &step.task else { return None };
    let ((elements, to), source) = (strided.as_contiguous()?, step.reads[0]?);
    let bytes @ [from, to, len] = [elements.start, to, elements.len()].map(|at| at * element);
    (program.len(source) > 0 && bytes.iter().all(|bytes| bytes.is_multiple_of(ALIGN)))
        .then_some(ContiguousCopy { source, from, to, len })
}

/// If the sources of `parts` already lie side by side, makes `whole` an alias of them.
fn join(program: &mut Program, whole: SlotId, parts: &[ContiguousCopy]) -> bool {
    let origin = |part: &ContiguousCopy| {
        let (root, start) = program.locate(part.source);
        Some((root, (start + part.from).checked_sub(part.to)?))
    };
    let common =
        origin(&parts[0]).filter(|&first| parts.iter().all(|part| origin(part) == Some(first)));
    common.is_some_and(|(root, start)| place(program, whole, root, start))
}

/// Makes `slot` an alias of bytes in `parent`, unless it is an alias or an input already.
fn place(program: &mut Program, slot: SlotId, parent: SlotId, start: usize) -> bool {
    let (parent, offset) = program.locate(parent);
    let (Slot::Pool(len), true) = (program.slots[slot.0], parent != slot) else { return false };
    program.slots[slot.0] = Slot::Within { parent, start: offset + start, len };
    true
}
