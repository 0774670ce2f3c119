//! The heap that descriptions and plans take. The sizes are rounded up from measurements.

use cloister_graph::{Attribute, Constant, Data, Graph, Model, Node, Source};

use crate::step::{Program, Task};

/// The heap that a description and its planning may take outside the budget.
const ALLOWANCE: usize = 4 << 20;
const NODE: usize = 300;
const NAME: usize = 40;
const ATTRIBUTES: usize = 700;
const CONSTANT: usize = 240;
const VALUE: usize = 390;
/// The heap for one step of a finished plan.
const PLANNED_STEP: usize = 750;
/// The heap for one step during planning, which holds several candidate programs.
const COMPARED_STEP: usize = 1400;
/// The heap for one more stage of an element-wise step, which was a step before they were fused.
const STAGE: usize = 600;
/// The heap for each part of a concatenation after the second.
const PART: usize = 150;

pub(crate) fn of_description(description: &Model) -> usize {
    let nodes: usize = description.nodes.iter().map(of_node).sum();
    let constants: usize = description.constants.iter().map(of_constant).sum();
    // While a description is parsed or written, its encoded form has the labels a second time.
    nodes + constants + 2 * (description.labels.heap_bytes() + description.table.heap_bytes())
}

fn of_node(node: &Node) -> usize {
    let attributes = node.attributes.values().map(|attribute| match attribute {
        Attribute::Int(_) | Attribute::Float(_) => 0,
        Attribute::Ints(values) => size_of_val(&values[..]),
        Attribute::Floats(values) => size_of_val(&values[..]),
        Attribute::Text(text) => text.len(),
        Attribute::Texts(texts) => of_names(texts),
        Attribute::Tensor(constant) => of_constant(constant),
        Attribute::Branch(branch) => {
            let names = of_names(branch.inputs.keys().chain(&branch.outputs));
            let names = names + of_names(&branch.parameters);
            ATTRIBUTES + names + branch.nodes.iter().map(of_node).sum::<usize>()
        }
    });
    let names = [&node.name].into_iter().chain(&node.inputs).chain(&node.outputs);
    NODE + of_names(names.chain(node.attributes.keys()))
        + ATTRIBUTES * usize::from(!node.attributes.is_empty())
        + attributes.sum::<usize>()
}

fn of_constant(constant: &Constant) -> usize {
    let inline = if let Data::Inline(bytes) = &constant.data { bytes.len() } else { 0 };
    CONSTANT + of_names([&constant.name]) + inline
}

fn of_names<'a>(names: impl IntoIterator<Item = &'a String>) -> usize {
    names.into_iter().map(|name| NAME + name.len()).sum()
}

/// The heap above the allowance, which has to come out of the budget.
pub(super) fn charge(description: &Model, graph: Graph, program: &Program) -> usize {
    let values = graph.values().iter().map(|value| match &value.source {
        Source::Literal(tensor) => VALUE + tensor.bytes().len(),
        _ => VALUE,
    });
    let total = of_description(description) + values.sum::<usize>();
    (total + COMPARED_STEP * program.steps.len() + of_tasks(program)).saturating_sub(ALLOWANCE)
}

pub(super) fn of_plan(program: &Program) -> usize {
    let literals = program.steps.iter().map(|step| match &step.task {
        Task::Literal(tensor) => tensor.bytes().len(),
        _ => 0,
    });
    literals.sum::<usize>() + PLANNED_STEP * (1 + program.steps.len()) + of_tasks(program)
}

/// What some tasks hold beyond the heap of any step.
fn of_tasks(program: &Program) -> usize {
    let held = program.steps.iter().map(|step| match &step.task {
        Task::Elementwise(chain) => STAGE * (chain.stages.len() - 1),
        Task::Concat(parts) => PART * parts.len().saturating_sub(2),
        // The bands of a layer share its table.
        Task::Resample(layer) => layer.table.heap_bytes().div_ceil(step.bands),
        _ => 0,
    });
    held.sum()
}
