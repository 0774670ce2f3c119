//! Quantized layers, whose operands and sums are not floats.

use cloister_graph::{Attribute, DType};
use cloister_kernels::ThreadPool;

use super::*;
use crate::plan::Placement;
use crate::step::{Step, Task};
use crate::testing::models::ints;
use crate::{BatchRequest, run_batch};

/// ONNX's numbers for the types.
const FLOAT: i64 = 1;
const INT8: i64 = 3;
const INT32: i64 = 6;

/// Random values of an 8-bit type, of which a quarter are its least or its greatest. Some signed
/// tensors have only seven bits, and some just more.
fn bytes(sketch: &mut ModelBuilder, dtype: DType, shape: &[usize], layout: Layout) -> String {
    let (dice, least) = (&mut sketch.dice, if dtype == DType::Int8 { -128 } else { 0 });
    let limit = if dtype == DType::Int8 { dice.pick(&[64, 64, 65, 255]) } else { 255 };
    let values = std::iter::repeat_with(|| least + (dice.below(340) as i64 - 42).clamp(0, 255));
    let values = values.map(|value| value.clamp(-limit, limit));
    let tensor = Tensor::from_values(dtype, shape.to_vec(), values).unwrap();
    sketch.stored(tensor, layout)
}

/// Multiplies the quantized input by weights of `shape`, twice, and adds a bias and both products.
/// The types, the zero points and the weights' layout are random.
fn product(seed: u64, input: &[usize], shape: &[usize]) -> ModelBuilder {
    let mut sketch = ModelBuilder::new(Rng(seed), input);
    let [own, other] = [(); 2].map(|()| sketch.dice.pick(&[DType::Int8, DType::Uint8]));
    let (scale, zero) =
        (sketch.floats(&[1.0 / 256.0]), bytes(&mut sketch, own, &[], Layout::Plain));
    let x = sketch.node("QuantizeLinear", &["x", &scale, &zero], &[]);
    let axis = usize::from(shape.len() == 2);
    let [first, second] = [(); 2].map(|()| {
        let layout = sketch.dice.pick(&[Layout::Panels(axis), Layout::Panels(axis), Layout::Plain]);
        let weights = bytes(&mut sketch, other, shape, layout);
        let zeros = bytes(&mut sketch, other, &[shape[axis]], Layout::Plain);
        let operands = [&x[..], &weights, &zero, &zeros];
        match axis {
            1 => sketch.node("MatMulInteger", &operands, &[]),
            _ => sketch.node("ConvInteger", &operands, &[("pads", ints(&[shape[2] / 2; 4]))]),
        }
    });
    let bias_shape = [shape[axis], 1, 1][..shape.len() - 1].to_vec();
    let bias = Tensor::from_values(DType::Int32, bias_shape, (0_i64..).map(|at| 1000 - 77 * at));
    let bias = sketch.stored(bias.unwrap(), Layout::Plain);
    let second = sketch.node("Add", &[&second, &bias], &[]);
    let sums = sketch.node("Add", &[&second, &first], &[]);
    let last = sketch.node("Cast", &[&sums], &[("to", Attribute::Int(FLOAT))]);
    sketch.output(&last);
    sketch
}

/// Checks each instruction set, on one thread and on three, with the least budget and with plenty.
/// Returns the plan for the least.
fn assert_exact(sketch: &ModelBuilder) -> Plan {
    let ((_folder, model), input) = (sketch.seal(), &sketch.input);
    let (expected, least) = (sketch.reference(input), minimum(&model, input));
    for isa in Isa::available() {
        for (budget, threads) in [(least, 1), (AMPLE, 1), (AMPLE, 3)] {
            let mut runner = Runner::with_threads(budget, isa, threads);
            let found = run(&mut runner, &model, input);
            assert!(found == expected, "{} in {budget} on {threads} threads", isa.name());
            let running = allocation_counter::measure(|| {
                runner.run(&model, from_ref(input)).unwrap();
            });
            assert_eq!(running.count_total, 0);
        }
    }
    plan(&model, input, least).unwrap()
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 0, cases: 48,
        ..Config::default()
    })]

    #[test]
    fn integer_matrix_products_are_exact(seed: u64, rows in 1..30_usize, depth in 1..200_usize, outputs in 1..150_usize) {
        assert_exact(&product(seed, &[rows, depth], &[depth, outputs]));
    }

    #[test]
    fn integer_convolutions_are_exact(
        seed: u64,
        (batch, height, width) in (1..3_usize, 1..9_usize, 1..6_usize),
        (depth, outputs, size) in (1..80_usize, 1..70_usize, prop_oneof![Just(1), Just(3)]),
    ) {
        assert_exact(&product(seed, &[batch, depth, height, width], &[outputs, depth, size, size]));
    }
}

#[test]
fn an_integer_layer_is_exact_if_its_input_channels_are_split() {
    let is_split = |(step, placement): &(Step, Placement)| matches!(&step.task, Task::Conv(conv) if conv.quads.is_some() && placement.tiling.channels < conv.layer.depth());
    // The last sub-layer has a single channel.
    let plans = Vec::from_iter(
        (0..6).map(|seed| assert_exact(&product(seed, &[3, 16_385], &[16_385, 20]))),
    );
    assert!(plans.iter().any(|plan| plan.steps.iter().any(is_split)));
}

#[test]
fn an_integer_layer_is_exact_in_bands() {
    for (seed, size) in [(1, 1), (2, 3)] {
        let plan = assert_exact(&product(seed, &[1, 35, 48, 24], &[20, 35, size, size]));
        let mut banded = plan.steps.iter().filter(|(step, _)| step.bands > 1);
        assert!(
            banded.any(|(step, _)| matches!(&step.task, Task::Conv(conv) if conv.quads.is_some()))
        );
    }
}

#[test]
fn each_request_of_a_batch_has_its_own_zero_point() {
    let mut sketch = ModelBuilder::new(Rng(1), &[5, 70]);
    let weights = bytes(&mut sketch, DType::Int8, &[70, 40], Layout::Panels(1));
    let least = sketch.node("ReduceMin", &["x"], &[("keepdims", Attribute::Int(0))]);
    let scale = sketch.floats(&[1.0 / 128.0]);
    let [x, zero] = ["x", &least].map(|name| {
        let positive = sketch.node("Abs", &[name], &[]);
        sketch.node("QuantizeLinear", &[&positive, &scale], &[])
    });
    let sums = sketch.node("MatMulInteger", &[&x, &weights, &zero], &[]);
    let last = sketch.node("Cast", &[&sums], &[("to", Attribute::Int(FLOAT))]);
    sketch.output(&last);
    let (_folder, model) = sketch.seal();
    let inputs = [0.3, 1.0, 2.0].map(|scale| sketch.dice.tensor(&[5, 70], scale));
    let plan = plan(&model, &inputs[0], minimum(&model, &inputs[0])).unwrap();
    for isa in Isa::available() {
        let mut pools = [(); 3].map(|()| vec![u64::MAX; plan.working.0 / 8]);
        let members = inputs.iter().zip(&mut pools).map(|(input, pool)| {
            let (inputs, working) = (from_ref(input), bytemuck::cast_slice_mut(pool));
            BatchRequest { inputs, working, is_wanted: &|| true, fault: None }
        });
        let mut members = Vec::from_iter(members);
        run_batch((isa, &mut ThreadPool::default()), (&model, &[]), &plan, &mut members).unwrap();
        for (member, input) in members.iter().zip(&inputs) {
            let found = &member.working[plan.outputs[0].0.clone()];
            assert!(found == sketch.reference(input)[0].bytes(), "{}", isa.name());
        }
    }
}

#[test]
fn an_integer_convolution_is_exact_on_every_instruction_set() {
    for groups in [1, 3, 21] {
        let mut sketch = ModelBuilder::new(Rng(1), &[2, 21, 5, 7]);
        let scale = sketch.weight(&[21, 1, 1], 127.0, Layout::Plain);
        let x = sketch.node("Mul", &["x", &scale], &[]);
        let weights = sketch.weight(&[21, 21 / groups, 3, 3], 127.0, Layout::Plain);
        let [x, weights] =
            [x, weights].map(|name| sketch.node("Cast", &[&name], &[("to", Attribute::Int(INT8))]));
        let attributes = [("pads", ints(&[1; 4])), ("group", Attribute::Int(groups as i64))];
        let sums = sketch.node("ConvInteger", &[&x, &weights], &attributes);
        let last = sketch.node("Cast", &[&sums], &[("to", Attribute::Int(FLOAT))]);
        sketch.output(&last);
        let ((_folder, model), input) = (sketch.seal(), &sketch.input);

        let layers = model.outline().layers(&plan(&model, input, AMPLE).unwrap());
        assert!(layers.iter().any(|layer| layer.algorithm == Some("integer")));
        let expected = sketch.reference(input);
        for isa in Isa::available() {
            for budget in [minimum(&model, input), AMPLE] {
                let found = run(&mut Runner::new(budget, isa), &model, input);
                assert!(found == expected, "{} with {groups} groups", isa.name());
            }
        }
    }
}

#[test]
fn a_sum_of_integers_is_not_fused_into_a_float_convolution() {
    let mut sketch = ModelBuilder::new(Rng(1), &[1, 32, 8, 8]);
    let to = |dtype| [("to", Attribute::Int(dtype))];
    let scale = sketch.floats(&[-9.0]);
    let scaled = sketch.node("Mul", &["x", &scale], &[]);
    let residual = sketch.node("Cast", &[&scaled], &to(INT32));
    let branch = sketch.convolve("x", 32, [3, 1, 1]);
    let branch = sketch.node("Cast", &[&branch], &to(INT32));
    let sum = sketch.node("Add", &[&residual, &branch], &[]);
    let last = sketch.node("Cast", &[&sum], &to(FLOAT));
    sketch.output(&last);
    let (_folder, model) = sketch.seal();
    super::planning::check(&sketch, &model, AMPLE);
}
