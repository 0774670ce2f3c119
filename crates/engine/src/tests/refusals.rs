//! A request that is refused for its values looks to the host like one that is answered.

use cloister_graph::{Attribute, Binary, DType, Fault, Op};
use cloister_kernels::ThreadPool;

use super::*;
use crate::run::{BatchRequest, run_batch};

const BUDGET: Bytes = Bytes(300 << 10);

/// Each operator that can meet a bad value, that value, and what it is refused for.
const FAULTS: [(&str, f64, Fault); 7] = [
    ("Gather", 4000.0, Fault::Index(4000)),
    ("Gather", -4001.0, Fault::Index(4000)),
    ("GatherElements", 2.0, Fault::Index(2)),
    ("GatherND", 1.0, Fault::Index(1)),
    ("ScatterElements", -3.0, Fault::Index(2)),
    ("Div", 0.0, Fault::DivisionByZero),
    ("Mod", 0.0, Fault::DivisionByZero),
];

/// `operator` on the input's two integers, and then weights that do not fit the budget.
fn sketch(operator: &str) -> ModelBuilder {
    let mut sketch = ModelBuilder::new(Rng(1), &[1, 2]);
    let whole = sketch.node("Cast", &["x"], &[("to", Attribute::Int(7))]);
    let (table, along) =
        (sketch.weight(&[4000, 32], 1.0, Layout::Plain), [("axis", Attribute::Int(1))]);
    let result = match operator {
        "Gather" => sketch.node(operator, &[&table, &whole], &[]),
        "GatherElements" => sketch.node(operator, &["x", &whole], &along),
        "GatherND" => sketch.node(operator, &["x", &whole], &[]),
        "ScatterElements" => sketch.node(operator, &["x", &whole, "x"], &along),
        _ => sketch.node(operator, &[&whole, &whole], &[]),
    };
    let real = sketch.node("Cast", &[&result], &[("to", Attribute::Int(1))]);
    let mut x = sketch.node("Flatten", &[&real], &[]);
    for outputs in [400, 400] {
        let depth = sketch.shape(&x)[1];
        let weights = sketch.weight(&[depth, outputs], 0.1, Layout::Panels(1));
        x = sketch.node("MatMul", &[&x, &weights], &[]);
    }
    sketch.output(&x);
    sketch
}

fn input(first: f64) -> Tensor {
    Tensor::from_values(DType::Float32, vec![1, 2], [first, -1.0]).unwrap()
}

#[test]
fn a_refused_run_reads_all_that_an_answered_one_does() {
    for (operator, bad, expected) in FAULTS {
        let (_folder, model) = sketch(operator).seal();
        let mut runner = Runner::new(BUDGET, Isa::best());
        let answer = run(&mut runner, &model, &input(-1.0));
        model.take_decrypted();

        let error = runner.run(&model, &[input(bad)]).err().unwrap();
        let refused = model.take_decrypted();
        assert!(run(&mut runner, &model, &input(-1.0)) == answer, "{operator}");
        assert_eq!(refused, model.take_decrypted(), "{operator}");
        assert!(refused > 300 << 10, "{operator}: the weights are not streamed");
        assert!(error.depends_on_values(), "{operator}");
        assert!(error.to_string().ends_with(&format!("({operator}): {expected}")), "{error}");
    }
}

#[test]
fn a_batch_reads_the_same_whichever_of_its_members_are_refused() {
    for (operator, bad, _) in FAULTS {
        let (_folder, model) = sketch(operator).seal();
        let plan = plan(&model, &input(-1.0), BUDGET).unwrap();
        let answer = run(&mut Runner::new(BUDGET, Isa::best()), &model, &input(-1.0));
        let reads = [[false, false], [true, false], [false, true], [true, true]].map(|are_bad| {
            let inputs = are_bad.map(|is_bad| input(if is_bad { bad } else { -1.0 }));
            let mut pools = [(); 2].map(|()| vec![0_u64; plan.working.0 / 8]);
            let mut members =
                Vec::from_iter(inputs.iter().zip(&mut pools).map(|(input, pool)| BatchRequest {
                    inputs: from_ref(input),
                    working: bytemuck::cast_slice_mut(pool),
                    is_wanted: &|| true,
                    fault: None,
                }));
            model.take_decrypted();
            run_batch(
                (Isa::best(), &mut ThreadPool::default()),
                (&model, &[]),
                &plan,
                &mut members,
            )
            .unwrap();
            for (member, is_bad) in members.iter().zip(are_bad) {
                assert_eq!(member.fault.is_some(), is_bad, "{operator}");
                assert!(is_bad || &member.working[plan.outputs[0].0.clone()] == answer[0].bytes());
            }
            model.take_decrypted()
        });
        assert_eq!(reads, [reads[0]; 4], "{operator}");
    }
}

#[test]
fn a_step_does_not_stop_at_its_bad_element() {
    let list = |shape: &[usize], values: [i64; 3]| {
        Tensor::from_values(DType::Int64, shape.to_vec(), values).unwrap()
    };
    for (op, shape, second, expected) in [
        (Op::Binary(Binary::Div), &[1, 3, 1][..], [0, 2, 3], [0, 4, 3]),
        (Op::Gather, &[1, 3, 1], [3, 2, 1], [7, 9, 8]),
    ] {
        let (operands, mut out) =
            ([list(shape, [7, 8, 9]), list(shape, second)], list(shape, [-1; 3]));
        let operand = |index: usize| operands.get(index).map(Tensor::view);
        assert!(op.evaluate(&operand, (DType::Int64, shape), out.bytes_mut()).is_err());
        assert!(out == list(shape, expected), "{op:?}");
    }
}
