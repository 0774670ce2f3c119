//! Concatenation and slicing without copies: a part is computed where the whole will be, and a
//! slice is read where it is. The whole then lives as long as any part, which may cost memory.

use crate::ALIGN;
use crate::step::{Program, Slot, SlotId, Step, Task};

/// A smaller slice than this share is cheaper to copy than its source is to keep.
const LEAST_SLICE: usize = 4;

/// A copy of neighbouring bytes, in whole cache lines.
#[derive(Clone, Copy)]
struct Run {
    source: SlotId,
    from: usize,
    to: usize,
    len: usize,
}

/// `program` with fewer copies, if it has any to spare.
pub(super) fn without_copies(program: &Program) -> Option<Program> {
    let runs: Vec<Option<Run>> = program.steps.iter().map(|step| run(program, step)).collect();
    // The slots that such copies alone fill.
    let filled = program.writers().into_iter().enumerate().filter_map(|(slot, writers)| {
        let parts: Vec<Run> = writers.iter().map(|&step| runs[step]).collect::<Option<_>>()?;
        let len: usize = parts.iter().map(|part| part.len).sum();
        (len > 0 && len == program.len(SlotId(slot))).then_some((SlotId(slot), parts))
    });
    let filled: Vec<(SlotId, Vec<Run>)> = filled.collect();
    let mut result = (!filled.is_empty()).then(|| program.clone())?;
    let mut holds_parts = vec![false; program.slots.len()];

    // Last first: in a dense block, the last concatenation has all the others within it.
    for &(whole, ref parts) in filled.iter().rev().filter(|(_, parts)| parts.len() > 1) {
        if !join(&mut result, whole, parts) {
            for part in parts.iter().filter(|part| part.len == program.len(part.source)) {
                place(&mut result, part.source, whole, part.to);
            }
        }
        holds_parts[whole.0] = true;
    }
    for (slice, parts) in &filled {
        if let [part] = parts[..]
            && part.len * LEAST_SLICE >= program.len(part.source)
        {
            holds_parts[slice.0] = place(&mut result, *slice, part.source, part.from);
        }
    }

    // A copy that remains writes only its own part, since its source may lie beside it.
    for (mut step, run) in std::mem::take(&mut result.steps).into_iter().zip(runs) {
        if let Some(Run { source, from, to, len }) = run.filter(|_| holds_parts[step.write.0]) {
            let ((a, start), (b, other)) = (result.locate(source), result.locate(step.write));
            if (a, start + from) == (b, other + to) {
                continue;
            }
            step.write = result.slot(Slot::Within { parent: step.write, start: to, len });
            step.task = Task::copy_bytes(from, len);
        }
        result.steps.push(step);
    }
    (result.steps.len() < program.steps.len()).then_some(result)
}

fn run(program: &Program, step: &Step) -> Option<Run> {
    let Task::Copy { walk, element } = &step.task else { return None };
    let ((elements, to), source) = (walk.as_contiguous()?, step.reads[0]?);
    let bytes @ [from, to, len] = [elements.start, to, elements.len()].map(|at| at * element);
    (program.len(source) > 0 && bytes.iter().all(|bytes| bytes.is_multiple_of(ALIGN)))
        .then_some(Run { source, from, to, len })
}

/// If `parts` already lie side by side, makes `whole` that place.
fn join(program: &mut Program, whole: SlotId, parts: &[Run]) -> bool {
    let origin = |part: &Run| {
        let (root, start) = program.locate(part.source);
        Some((root, (start + part.from).checked_sub(part.to)?))
    };
    let common =
        origin(&parts[0]).filter(|&first| parts.iter().all(|part| origin(part) == Some(first)));
    common.is_some_and(|(root, start)| place(program, whole, root, start))
}

/// Moves `slot` into `parent`, unless it has a place.
fn place(program: &mut Program, slot: SlotId, parent: SlotId, start: usize) -> bool {
    let (parent, offset) = program.locate(parent);
    let (Slot::Pool(len), true) = (program.slots[slot.0], parent != slot) else { return false };
    program.slots[slot.0] = Slot::Within { parent, start: offset + start, len };
    true
}
