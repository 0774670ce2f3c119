use cloister_kernels::{BinaryOp, ReduceAxis, ReduceOp, StridedLoop};

use super::*;

#[test]
fn activations_are_accurate_relative_to_each_result() {
    let mut inputs: Vec<f32> = (-800..=800).map(|i| i as f32 / 40.0).collect();
    inputs.extend([1e-20, -1e-6, 3e-3, 80.0, -80.0, 200.0, -200.0]);
    use Activation::*;
    let quantize = Quantize { zero: 3.0, min: -4.0, max: 12.0 };
    let others =
        [Sqrt, Abs, Erf, Exp, Floor, Neg, Reciprocal, Round, Sign, quantize, I32ToF32, F32ToI32];
    for isa in instruction_sets() {
        for &activation in ACTIVATIONS.iter().chain(&others) {
            let mut found = vec![0.0; inputs.len()];
            cloister_kernels::activate(isa, activation, Some(&inputs), &mut found);
            // These cancel near their kinks, or in their tails.
            let linear = matches!(activation, HardSigmoid { .. } | HardSwish | Gelu | GeluTanh);
            for (&x, found) in inputs.iter().zip(found) {
                let expected = activate(activation, x.into());
                let tolerance = 2e-6 * expected.abs() + if linear { 1e-6 } else { 1e-30 };
                let close = f64::from(found) == expected
                    || (f64::from(found) - expected).abs() <= tolerance;
                assert!(
                    close || expected.is_nan() && found.is_nan(),
                    "{activation:?}({x}): {found}"
                );
            }
        }
    }
}

#[test]
fn activations_keep_nan() {
    for isa in instruction_sets() {
        for &activation in ACTIVATIONS {
            let mut values = [f32::NAN; 37];
            cloister_kernels::activate(isa, activation, None, &mut values);
            assert!(values.iter().all(|value| value.is_nan()), "{activation:?}");
        }
    }
}

#[test]
fn gates_close_and_open_fully_for_huge_inputs() {
    for isa in instruction_sets() {
        for activation in [Activation::Silu, Activation::Gelu, Activation::GeluTanh] {
            let mut values = [-3e38, -1e10, 1e10, 3e38, f32::INFINITY];
            cloister_kernels::activate(isa, activation, None, &mut values);
            assert!(values[..2].iter().all(|value| value.abs() < 1e-20), "{activation:?}");
            assert_eq!(values[2..], [1e10, 3e38, f32::INFINITY], "{activation:?}");
        }
    }
}

#[test]
fn a_copy_follows_negative_and_swapped_strides() {
    let mut found = [0.0; 6];
    StridedLoop::new(&[3, 2], (2, &[-1, 3]), (0, &[2, 1]))
        .copy(&[1., 2., 3., 4., 5., 6.], &mut found);
    assert_eq!(found, [3., 6., 2., 5., 1., 4.]);
}

type Rule = (BinaryOp, fn(f64, f64) -> f64);

const RULES: &[Rule] = &[
    (BinaryOp::Add, |a, b| a + b),
    (BinaryOp::Multiply, |a, b| a * b),
    (BinaryOp::Subtract, |a, b| a - b),
    (BinaryOp::SubtractFrom, |a, b| b - a),
    (BinaryOp::Divide, |a, b| a / b),
    (BinaryOp::DivideInto, |a, b| b / a),
    (BinaryOp::Max, f64::max),
    (BinaryOp::Min, f64::min),
    (BinaryOp::Prelu, |a, b| a.max(0.0) + a.min(0.0) * b),
];

proptest! {
    #![proptest_config(config())]

    #[test]
    fn arithmetic_broadcasts(
        shape in (1..3_usize, 1..4_usize, 1..4_usize, 1..40_usize),
        broadcast in any::<[bool; 4]>(),
        (arithmetic, rule) in prop::sample::select(RULES),
        activation in prop::sample::select(ACTIVATIONS),
        strip in prop::sample::select(&[1, 7, 16, 48, 1000]),
    ) {
        let (batch, channels, height, width) = shape;
        let image = ImageShape { batch, channels, height, width };
        let own = [channels * height * width, height * width, width, 1].map(|s| s as isize);
        let other: [isize; 4] = std::array::from_fn(|i| if broadcast[i] { 0 } else { own[i] });
        let (a, b) = (noise(1, image.len(ImageLayout::Plain)), noise(2, image.len(ImageLayout::Plain)));
        let expected = coordinates(image).zip(&a).map(|(at, &a)| {
            let index: usize = at.iter().zip(other).map(|(at, stride)| at * stride as usize).sum();
            activate(activation, rule(a.into(), b[index].into()))
        });
        let expected: Vec<f64> = expected.collect();
        let walk = StridedLoop::new(&[batch, channels, height, width], (0, &other), (0, &own));
        for isa in instruction_sets() {
            let mut found = a.clone();
            for (nth, part) in found.chunks_mut(strip).enumerate() {
                walk.combine(isa, arithmetic, &b, (nth * strip, part));
            }
            cloister_kernels::activate(isa, activation, None, &mut found);
            assert_close(isa, &found, &expected);
        }
    }

    #[test]
    fn an_extreme_is_any_special_value(
        (len, at) in (1..70_usize).prop_flat_map(|len| (Just(len), 0..len)),
        special in prop::sample::select(&[f32::NAN, f32::INFINITY, 7.0]),
    ) {
        for (op, sign) in [(ReduceOp::Max, 1.0), (ReduceOp::Min, -1.0)] {
            let mut values = noise(1, len);
            values[len - 1 - at] = -sign * f32::INFINITY;
            values[at] = sign * special;
            for isa in instruction_sets() {
                let mut found = [0.0];
                ReduceAxis { extent: len, inner: 1 }.reduce(isa, op, &values, &mut found);
                prop_assert!(found[0] == values[at] || (found[0].is_nan() && special.is_nan()));
            }
        }
    }

    #[test]
    fn softmax_matches_the_reference(extent in 1..40_usize, inner in prop::sample::select(&[1, 1, 3, 35]), logarithm: bool) {
        let values: Vec<f32> = noise(1, 2 * extent * inner).iter().map(|x| x * 9.0 + 200.0).collect();
        let expected = values.iter().enumerate().map(|(index, &x)| {
            let first = index / (extent * inner) * extent * inner + index % inner;
            let sum: f64 = (0..extent).map(|k| f64::from(values[first + k * inner]).exp()).sum();
            let share = f64::from(x).exp() / sum;
            if logarithm { share.ln() } else { share }
        });
        let expected: Vec<f64> = expected.collect();
        for isa in instruction_sets() {
            let mut found = vec![0.0; values.len()];
            ReduceAxis { extent, inner }.softmax(isa, logarithm, Some(&values), &mut found);
            assert_close(isa, &found, &expected);
        }
    }

    #[test]
    fn reductions_match_the_reference(
        (extent, inner) in prop_oneof![(1..1500_usize, Just(1)), (1..9_usize, 2..80_usize)],
        fold in prop::sample::select(&[ReduceOp::Sum, ReduceOp::Mean, ReduceOp::Max, ReduceOp::Min]),
    ) {
        let values = noise(1, 2 * extent * inner);
        let expected = (0..2 * inner).map(|at| {
            let line = (0..extent).map(|k| f64::from(values[(at / inner * extent + k) * inner + at % inner]));
            match fold {
                ReduceOp::Sum => line.sum(),
                ReduceOp::Mean => line.sum::<f64>() / extent as f64,
                ReduceOp::Max => line.fold(-1.0, f64::max),
                ReduceOp::Min => line.fold(1.0, f64::min),
            }
        });
        let expected: Vec<f64> = expected.collect();
        for isa in instruction_sets() {
            let mut found = vec![0.0; expected.len()];
            ReduceAxis { extent, inner }.reduce(isa, fold, &values, &mut found);
            assert_close(isa, &found, &expected);
        }
    }
}
