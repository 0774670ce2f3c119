//! The heap that descriptions and plans take. The sizes are rounded up from measurements.

use cloister_graph::{Data, Graph, Model, Source};

use crate::step::{Program, Task};

/// A description and its planning get this much of the allowance beside the budget.
const ALLOWANCE: usize = 4 << 20;
const NODE: usize = 500;
const ATTRIBUTES: usize = 900;
const CONSTANT: usize = 300;
const VALUE: usize = 350;
/// A step in a plan, and in all the programs that are compared on the way to one.
const PLANNED_STEP: usize = 750;
const COMPARED_STEP: usize = 1400;

pub(crate) fn of_description(description: &Model) -> usize {
    let nodes = description
        .nodes
        .iter()
        .map(|node| NODE + ATTRIBUTES * usize::from(!node.attributes.is_empty()));
    let constants = description.constants.iter().map(|constant| match &constant.data {
        Data::Inline(bytes) => CONSTANT + bytes.len(),
        Data::Section { .. } => CONSTANT,
    });
    // While a description is parsed or written, its encoded form has the labels a second time.
    nodes.chain(constants).sum::<usize>() + 2 * description.labels.heap_bytes()
}

/// What is over the allowance, and so comes out of the budget.
pub(super) fn charge(description: &Model, graph: Graph, program: &Program) -> usize {
    let values = graph.values().iter().map(|value| match &value.source {
        Source::Literal(tensor) => VALUE + tensor.bytes().len(),
        _ => VALUE,
    });
    let total = of_description(description) + values.sum::<usize>();
    (total + COMPARED_STEP * program.steps.len()).saturating_sub(ALLOWANCE)
}

pub(super) fn of_plan(program: &Program) -> usize {
    let literals = program.steps.iter().map(|step| match &step.task {
        Task::Literal(tensor) => tensor.bytes().len(),
        _ => 0,
    });
    literals.sum::<usize>() + PLANNED_STEP * (1 + program.steps.len())
}
