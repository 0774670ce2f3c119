//! Transpositions, concatenations, padding and upsampling, which should stay in the blocked layout.

use cloister_graph::Attribute;

use super::models::ints;
use super::planning::{check, count, join};
use super::*;
use crate::step::Task;

fn transpose(sketch: &mut ModelBuilder, x: &str, order: &[usize]) -> String {
    sketch.node("Transpose", &[x], &[("perm", ints(order))])
}

fn reshape(sketch: &mut ModelBuilder, x: &str, shape: &[i64]) -> String {
    let shape = sketch.list(shape);
    sketch.node("Reshape", &[x, &shape], &[])
}

fn slice(sketch: &mut ModelBuilder, x: &str, axis: usize, range: [usize; 2], step: i64) -> String {
    let lists = [range[0] as i64, range[1] as i64, axis as i64, step].map(|it| sketch.list(&[it]));
    sketch.node("Slice", &[x, &lists[0], &lists[1], &lists[2], &lists[3]], &[])
}

fn pad(
    sketch: &mut ModelBuilder,
    x: &str,
    [top, left, bottom, right]: [i64; 4],
    value: f64,
) -> String {
    let (pads, value) =
        (sketch.list(&[0, 0, top, left, 0, 0, bottom, right]), sketch.floats(&[value]));
    sketch.node("Pad", &[x, &pads, &value], &[])
}

fn upsample(sketch: &mut ModelBuilder, x: &str, [down, across]: [f64; 2]) -> String {
    let scales = sketch.floats(&[1.0, 1.0, down, across]);
    sketch.node("Resize", &[x, "", &scales], &[])
}

/// A step that moves elements, or one of `earlier` to join to it.
fn movement(sketch: &mut ModelBuilder, x: &str, earlier: &[String]) -> String {
    let shape = sketch.shape(x);
    let (mut order, is_small) = (vec![0, 1, 2, 3], shape.iter().product::<usize>() < 5000);
    match sketch.dice.below(7) {
        0 => {
            (1..4).for_each(|last| order.swap(last, sketch.dice.below(last + 1)));
            transpose(sketch, x, &order)
        }
        1 => {
            let rows = transpose(sketch, x, &[0, 2, 3, 1]);
            let rows = sketch.node("Relu", &[&rows], &[]);
            let order = sketch.dice.pick(&[[0, 3, 1, 2], [0, 3, 2, 1], [1, 3, 0, 2]]);
            transpose(sketch, &rows, &order)
        }
        2 => {
            let (axis, step) = (sketch.dice.pick(&[0, 1, 1, 2, 3]), sketch.dice.pick(&[1, 1, 2]));
            let start = sketch.dice.below(shape[axis].div_ceil(2));
            let end = shape[axis] - sketch.dice.below(shape[axis].div_ceil(3));
            slice(sketch, x, axis, [start, end], step)
        }
        3 if is_small => {
            let (pads, value) =
                ([(); 4].map(|()| sketch.dice.below(3) as i64), sketch.dice.pick(&[0.0, 0.0, 1.0]));
            pad(sketch, x, pads, value)
        }
        4 if is_small => {
            let factors = [(); 2].map(|()| sketch.dice.pick(&[1.0, 2.0, 3.0]));
            upsample(sketch, x, factors)
        }
        _ => {
            let mut parts = Vec::from(earlier);
            parts.retain(|other| {
                let own = sketch.shape(other);
                (own[0], &own[2..]) == (shape[0], &shape[2..]) && own[1] < 50
            });
            parts.truncate(2 + sketch.dice.below(2));
            parts.push(x.into());
            join(sketch, &parts)
        }
    }
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 0,
        ..Config::default()
    })]

    #[test]
    fn random_movements_between_convolutions_are_right(seed: u64) {
        let mut dice = Rng(seed);
        let shape = [dice.pick(&[1, 1, 2]), 3, dice.pick(&[1, 4, 16, 23]), 1 + dice.below(3)];
        let mut sketch = ModelBuilder::new(dice, &shape);
        let (mut x, mut earlier) = (String::from("x"), Vec::new());
        for _ in 0..4 {
            let (outputs, size) = (sketch.dice.pick(&[9, 16, 16, 21, 32]), sketch.dice.pick(&[1, 1, 3]));
            x = sketch.convolve(&x, outputs, [size, 1, 1]);
            let result = x.clone();
            for _ in 0..sketch.dice.below(3) {
                x = movement(&mut sketch, &x, &earlier);
            }
            earlier.push(result);
        }
        let last = sketch.convolve(&x, 5, [1, 1, 1]);
        sketch.output(&last);
        let (_folder, model) = sketch.seal();
        for budget in [minimum(&model, &sketch.input), AMPLE] {
            check(&sketch, &model, budget);
        }
    }
}

#[test]
fn bands_go_through_upsampling_concatenation_and_padding() {
    for (batch, channels, down) in [(1, 32, 2.0), (2, 21, 3.0)] {
        let mut sketch = ModelBuilder::new(Rng(1), &[batch, 1, 180, 8]);
        sketch.packs = true;
        let window =
            [("kernel_shape", ints(&[down as usize, 2])), ("strides", ints(&[down as usize, 2]))];
        let small = sketch.node("MaxPool", &["x"], &window);
        let small = sketch.convolve(&small, channels, [3, 1, 1]);
        let large = upsample(&mut sketch, &small, [down, 2.0]);
        let skip = sketch.convolve("x", 32, [1, 1, 1]);
        let both = join(&mut sketch, &[large, skip]);
        let padded = pad(&mut sketch, &both, [0, 1, 1, 0], 0.0);
        let last = sketch.convolve(&padded, 1, [3, 2, 1]);
        sketch.output(&last);
        let (_folder, model) = sketch.seal();
        let (least, whole) =
            (minimum(&model, &sketch.input), batch * (channels + 32) * 180 * 8 * 4);
        assert!(least.0 < whole * 2 / 3, "{least}");
        for budget in [least.0, whole] {
            let plan = check(&sketch, &model, Bytes(budget));
            assert!(count(&plan, |task| matches!(task, Task::Upsample(_))) > 2);
        }
    }
}

#[test]
fn an_image_becomes_a_matrix_and_back_in_one_copy_each() {
    let mut sketch = ModelBuilder::new(Rng(1), &[2, 3, 5, 4]);
    let image = sketch.convolve("x", 32, [1, 1, 1]);
    let rows = transpose(&mut sketch, &image, &[0, 2, 3, 1]);
    let weights = sketch.weight(&[32, 48], 0.2, Layout::Panels(1));
    let rows = sketch.node("MatMul", &[&rows, &weights], &[]);
    let image = transpose(&mut sketch, &rows, &[0, 3, 1, 2]);
    let last = sketch.convolve(&image, 16, [3, 1, 1]);
    sketch.output(&last);
    let (_folder, model) = sketch.seal();
    let plan = check(&sketch, &model, AMPLE);
    assert_eq!(count(&plan, |task| matches!(task, Task::Copy { .. })), 2);
    assert_eq!(count(&plan, |task| matches!(task, Task::ToBlocked(_) | Task::ToPlain(_))), 1);
}

#[test]
fn attention_in_windows_reads_its_packed_operands_in_place() {
    let mut sketch = ModelBuilder::new(Rng(1), &[4, 9, 3, 2, 8]);
    let packed = transpose(&mut sketch, "x", &[2, 0, 3, 1, 4]);
    let [queries, keys, values] = [0, 1, 2].map(|at| {
        let part = slice(&mut sketch, &packed, 0, [at, at + 1], 1);
        reshape(&mut sketch, &part, &[4, 2, 9, 8])
    });
    let keys = transpose(&mut sketch, &keys, &[0, 1, 3, 2]);
    let mut scores = sketch.node("MatMul", &[&queries, &keys], &[]);
    for shape in [[1, 2, 9, 9], [4, 1, 9, 9]] {
        let bias = sketch.weight(&shape, 2.0, Layout::Plain);
        scores = sketch.node("Add", &[&scores, &bias], &[]);
    }
    let probabilities = sketch.node("Softmax", &[&scores], &[("axis", Attribute::Int(-1))]);
    let last = sketch.node("MatMul", &[&probabilities, &values], &[]);
    sketch.output(&last);
    let (_folder, model) = sketch.seal();
    let plan = check(&sketch, &model, AMPLE);
    assert_eq!(count(&plan, |task| !matches!(task, Task::Load { .. })), 1);
}
