use cloister_kernels::{Arithmetic, Softmax, Walk};

use super::*;

#[test]
fn activations_are_accurate_relative_to_each_result() {
    let mut inputs: Vec<f32> = (-800..=800).map(|i| i as f32 / 40.0).collect();
    inputs.extend([1e-20, -1e-6, 3e-3, 80.0, -80.0, 200.0, -200.0]);
    for isa in instruction_sets() {
        for &activation in ACTIVATIONS.iter().chain(&[Activation::Sqrt]) {
            let mut found = vec![0.0; inputs.len()];
            cloister_kernels::activate(isa, activation, Some(&inputs), &mut found);
            // The piecewise linear ones cancel near their kinks.
            let linear =
                matches!(activation, Activation::HardSigmoid { .. } | Activation::HardSwish);
            for (&x, found) in inputs.iter().zip(found) {
                let expected = activate(activation, x.into());
                let tolerance = 2e-6 * expected.abs() + if linear { 1e-6 } else { 1e-30 };
                let close = (f64::from(found) - expected).abs() <= tolerance;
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
fn a_copy_follows_negative_and_swapped_strides() {
    let mut found = [0.0; 6];
    Walk::new(&[3, 2], (2, &[-1, 3]), (0, &[2, 1])).copy(&[1., 2., 3., 4., 5., 6.], &mut found);
    assert_eq!(found, [3., 6., 2., 5., 1., 4.]);
}

type Rule = (Arithmetic, fn(f64, f64) -> f64);

const RULES: &[Rule] = &[
    (Arithmetic::Add, |a, b| a + b),
    (Arithmetic::Multiply, |a, b| a * b),
    (Arithmetic::Subtract, |a, b| a - b),
    (Arithmetic::SubtractFrom, |a, b| b - a),
    (Arithmetic::Divide, |a, b| a / b),
    (Arithmetic::DivideInto, |a, b| b / a),
];

proptest! {
    #![proptest_config(config())]

    #[test]
    fn arithmetic_broadcasts(
        shape in (1..3_usize, 1..4_usize, 1..4_usize, 1..40_usize),
        broadcast in any::<[bool; 4]>(),
        (arithmetic, rule) in prop::sample::select(RULES),
        activation in prop::sample::select(ACTIVATIONS),
    ) {
        let (batch, channels, height, width) = shape;
        let image = Image { batch, channels, height, width };
        let own = [channels * height * width, height * width, width, 1].map(|s| s as isize);
        let other: [isize; 4] = std::array::from_fn(|i| if broadcast[i] { 0 } else { own[i] });
        let (a, b) = (noise(1, image.len(Layout::Plain)), noise(2, image.len(Layout::Plain)));
        let expected = coordinates(image).zip(&a).map(|(at, &a)| {
            let index: usize = at.iter().zip(other).map(|(at, stride)| at * stride as usize).sum();
            activate(activation, rule(a.into(), b[index].into()))
        });
        let expected: Vec<f64> = expected.collect();
        let walk = Walk::new(&[batch, channels, height, width], (0, &other), (0, &own));
        for isa in instruction_sets() {
            let mut found = a.clone();
            walk.combine(isa, (arithmetic, activation), &b, &mut found);
            assert_close(isa, &found, &expected);
        }
    }

    #[test]
    fn softmax_matches_the_reference(extent in 1..40_usize, inner in 1..4_usize, logarithm: bool) {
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
            Softmax { extent, inner, logarithm }.run(isa, Some(&values), &mut found);
            assert_close(isa, &found, &expected);
        }
    }
}
