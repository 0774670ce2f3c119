//! Orders independent branches to lower the peak memory.
//!
//! A branch that needs much memory and leaves a small result should run first, while little else is
//! live. That rule (Sethi and Ullman's) is optimal only for trees, so its order is just a
//! candidate.

use std::cmp::Reverse;

use super::lifetimes::Lifetimes;
use crate::step::{Program, SlotId, Step, Task};

/// `program` in its own order or in that one, whichever has the lower peak.
pub(super) fn lower_peak(program: Program) -> Program {
    let program = with_early_conversions(program);
    let writers = program.writers();
    // The peak memory that computing each slot takes, and each step's reads in their best order.
    let (mut needs, mut sources) = (vec![0; program.slots.len()], Vec::new());
    let best_first = |mut slots: Vec<SlotId>, needs: &[usize]| {
        slots.sort_by_key(|&slot| Reverse(needs[slot.0].saturating_sub(program.len(slot))));
        slots
    };
    for step in &program.steps {
        let reads = best_first(step.reads.iter().flatten().copied().collect(), &needs);
        let (mut held, mut need) = (0, needs[step.write.0]);
        for &slot in &reads {
            need = need.max(held + needs[slot.0]);
            held += program.len(slot);
        }
        needs[step.write.0] = need.max(held + program.len(step.write));
        sources.push(reads);
    }

    // Depth first, without recursion, since a graph may be very deep.
    let outputs = best_first(program.outputs.iter().map(|output| output.0).collect(), &needs);
    let unvisited = |slots: &[SlotId]| {
        let steps = slots.iter().flat_map(|slot| &writers[slot.0]);
        steps.rev().map(|&step| (step, false)).collect::<Vec<_>>()
    };
    let (mut pending, mut seen) = (unvisited(&outputs), vec![false; program.steps.len()]);
    let mut steps = Vec::with_capacity(seen.len());
    while let Some((step, is_ready)) = pending.pop() {
        if is_ready {
            steps.push(program.steps[step].clone());
        } else if !std::mem::replace(&mut seen[step], true) {
            pending.push((step, true));
            pending.extend(unvisited(&sources[step]));
        }
    }
    let other = Program { steps, slots: program.slots.clone(), outputs: program.outputs.clone() };
    if Lifetimes::new(&other).peak() < Lifetimes::new(&program).peak() { other } else { program }
}

/// Converts each output to the plain layout as soon as it exists, so that both steps can be in one
/// chain of bands.
fn with_early_conversions(mut program: Program) -> Program {
    for (output, _) in &program.outputs {
        let Some(at) = program.steps.iter().position(|step| step.write == *output) else {
            continue;
        };
        let (Task::ToPlain(_), &[source]) = (&program.steps[at].task, &program.steps[at].reads[..])
        else {
            continue;
        };
        let uses = |step: &Step| Some(step.write) == source || step.reads.contains(&source);
        if let Some(last) = program.steps[..at].iter().rposition(uses) {
            program.steps[last + 1..=at].rotate_right(1);
        }
    }
    program
}
