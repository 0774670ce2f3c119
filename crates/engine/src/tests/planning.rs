//! What the planner saves, each on a graph that needs it.

use cloister_graph::Attribute;

use super::models::ints;
use super::*;
use crate::step::Task;

pub(super) fn check(sketch: &ModelBuilder, model: &Model, budget: Bytes) -> Plan {
    let found = run(&mut Runner::new(budget, Isa::best()), model, &sketch.input);
    assert_close(&found, &sketch.reference(&sketch.input));
    let plan = plan(model, &sketch.input, budget).unwrap();
    assert_no_live_buffers_overlap(&plan);
    plan
}

pub(super) fn count(plan: &Plan, is_wanted: impl Fn(&Task) -> bool) -> usize {
    plan.steps.iter().filter(|(step, _)| is_wanted(&step.task)).count()
}

pub(super) fn join(sketch: &mut ModelBuilder, parts: &[String]) -> String {
    let parts = Vec::from_iter(parts.iter().map(String::as_str));
    sketch.node("Concat", &parts, &[("axis", Attribute::Int(1))])
}

#[test]
fn a_large_activation_never_exists_whole() {
    let mut sketch = ModelBuilder::new(Rng(1), &[2, 1, 200, 8]);
    sketch.packs = true;
    let first = sketch.convolve("x", 32, [3, 1, 1]);
    let branch = sketch.convolve(&first, 5, [1, 1, 1]);
    let branch = sketch.convolve(&branch, 32, [3, 1, 1]);
    let sum = sketch.node("Add", &[&first, &branch], &[]);
    let window =
        [("kernel_shape", ints(&[5; 2])), ("strides", ints(&[4; 2])), ("pads", ints(&[2; 4]))];
    let last = sketch.node("AveragePool", &[&sum], &window);
    sketch.output(&last);
    let (_folder, model) = sketch.seal();
    let (least, one) = (minimum(&model, &sketch.input), 2 * 32 * 200 * 8 * 4);
    assert!(least.0 < one / 2, "{least}");
    for budget in [least.0, one * 2 / 3, one] {
        let plan = check(&sketch, &model, Bytes(budget));
        assert!(model.outline().layers(&plan).iter().all(|layer| layer.bands > 1));
    }
    assert!(check(&sketch, &model, AMPLE).steps.iter().all(|(step, _)| step.bands == 1));
}

#[test]
fn a_dense_block_and_a_slice_of_it_copy_nothing() {
    let mut sketch = ModelBuilder::new(Rng(1), &[1, 3, 6, 6]);
    let mut parts = vec![sketch.convolve("x", 32, [3, 1, 1])];
    for _ in 0..4 {
        let all = join(&mut sketch, &parts);
        parts.push(sketch.convolve(&all, 16, [3, 1, 1]));
    }
    let (all, lists) = (join(&mut sketch, &parts), [16, 80, 1].map(|value| sketch.list(&[value])));
    let slice = sketch.node("Slice", &[&all, &lists[0], &lists[1], &lists[2]], &[]);
    let last = sketch.convolve(&slice, 7, [1, 1, 1]);
    sketch.output(&last);
    let (_folder, model) = sketch.seal();
    assert_eq!(count(&check(&sketch, &model, AMPLE), |task| matches!(task, Task::Copy { .. })), 0);
}

#[test]
fn a_branch_is_finished_before_the_next_begins() {
    let mut sketch = ModelBuilder::new(Rng(1), &[1, 1, 1, 300]);
    let wide = [(); 6].map(|()| sketch.convolve("x", 256, [1, 1, 1]));
    let narrow = wide.map(|wide| sketch.node("GlobalMaxPool", &[&wide], &[]));
    let last = join(&mut sketch, &narrow);
    sketch.output(&last);
    let (_folder, model) = sketch.seal();
    assert!(check(&sketch, &model, AMPLE).working.0 < 2 * 256 * 300 * 4);
}

#[test]
fn a_batch_decrypts_each_weight_once() {
    let decrypted = |batch| {
        let mut sketch = ModelBuilder::new(Rng(1), &[batch, 256, 14, 14]);
        sketch.packs = true;
        let mut x = String::from("x");
        for size in [3, 1, 3, 1, 3, 3] {
            x = sketch.convolve(&x, 256, [size, 1, 1]);
        }
        sketch.output(&x);
        let ((_folder, model), budget) = (sketch.seal(), Bytes(7 << 20));
        let layers =
            Runner::new(budget, Isa::best()).profile(&model, from_ref(&sketch.input)).unwrap();
        let streamed = plan(&model, &sketch.input, budget).unwrap().streamed.0;
        (layers.iter().map(|(_, timing)| timing.decrypted.0).sum::<usize>(), streamed)
    };
    for (decrypted, streamed) in [1, 4].map(decrypted) {
        assert!(streamed > 0 && decrypted == streamed, "{decrypted} of {streamed}");
    }
}

#[test]
fn attention_and_normalization_are_one_step_each() {
    let mut sketch = ModelBuilder::new(Rng(1), &[2, 30, 3, 8]);
    let [scale, shift] = [(); 2].map(|()| sketch.weight(&[8], 1.0, Layout::Plain));
    let x = sketch.node("LayerNormalization", &["x", &scale, &shift], &[]);
    let [queries, keys, values] = [[0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]]
        .map(|order| sketch.node("Transpose", &[&x], &[("perm", ints(&order))]));
    let (scores, mask) = (
        sketch.node("MatMul", &[&queries, &keys], &[]),
        sketch.weight(&[2, 1, 1, 30], 3.0, Layout::Plain),
    );
    let masked = sketch.node("Add", &[&scores, &mask], &[]);
    let probabilities = sketch.node("Softmax", &[&masked], &[]);
    let last = sketch.node("MatMul", &[&probabilities, &values], &[]);
    sketch.output(&last);
    let (_folder, model) = sketch.seal();
    let plan = check(&sketch, &model, AMPLE);
    assert_eq!(count(&plan, |task| !matches!(task, Task::Load { .. })), 2);

    // With another user of the softmax, the pattern must not be fused.
    sketch.output(&probabilities);
    let (_folder, model) = sketch.seal();
    assert_eq!(
        count(&check(&sketch, &model, AMPLE), |task| matches!(task, Task::Attention { .. })),
        0
    );
}

#[test]
fn a_chain_of_elementwise_operators_is_one_step() {
    let mut sketch = ModelBuilder::new(Rng(1), &[2, 3, 20, 30]);
    let x = sketch.convolve("x", 21, [3, 1, 1]);
    let [scale, shift] = [&[21, 1, 1][..], &[1]].map(|it| sketch.weight(it, 1.0, Layout::Plain));
    let y = sketch.node("Sub", &[&x, &shift], &[]);
    let y = sketch.node("Tanh", &[&y], &[]);
    let y = sketch.node("Abs", &[&y], &[]);
    let y = sketch.node("Mul", &[&y, &scale], &[]);
    let y = sketch.node("Max", &[&y, &x], &[]);
    sketch.output(&y);
    let (_folder, model) = sketch.seal();
    let plan = check(&sketch, &model, AMPLE);
    assert_eq!(count(&plan, |task| matches!(task, Task::Elementwise(_))), 1);
}

#[test]
fn a_residual_after_an_activation_is_overwritten_by_its_sum() {
    for activation in ["LeakyRelu", "Relu", "Sigmoid"] {
        let mut sketch = ModelBuilder::new(Rng(1), &[2, 3, 26, 23]);
        sketch.packs = true;
        let x = sketch.convolve("x", 70, [3, 1, 1]);
        let branch = sketch.convolve(&x, 33, [1, 1, 1]);
        let branch = sketch.convolve(&branch, 70, [3, 1, 1]);
        let branch = sketch.node(activation, &[&branch], &[]);
        let sum = sketch.node("Add", &[&x, &branch], &[]);
        let last = sketch.convolve(&sum, 1, [1, 1, 1]);
        sketch.output(&last);
        let (_folder, model) = sketch.seal();
        check(&sketch, &model, minimum(&model, &sketch.input));
        let plan = check(&sketch, &model, AMPLE);
        let is_fused = |task: &Task| matches!(task, Task::Conv(conv) if conv.residual_last);
        assert!(plan.steps.iter().any(|(step, place)| is_fused(&step.task) && place.in_place));
    }
}

#[test]
fn fusing_a_residual_does_not_raise_the_smallest_budget() {
    let [fused, apart] = ["Add", "Sub"].map(|operator| {
        let mut sketch = ModelBuilder::new(Rng(1), &[1, 1, 8, 8]);
        sketch.packs = true;
        let [wide, residual] = [512, 32].map(|outputs| sketch.convolve("x", outputs, [1, 1, 1]));
        let branch = sketch.convolve(&wide, 32, [3, 1, 1]);
        let branch = sketch.node("LeakyRelu", &[&branch], &[]);
        let last = sketch.node(operator, &[&branch, &residual], &[]);
        sketch.output(&last);
        let (_folder, model) = sketch.seal();
        let least = minimum(&model, &sketch.input);
        check(&sketch, &model, least);
        least
    });
    assert!(fused <= apart, "{fused} and {apart}");
}
