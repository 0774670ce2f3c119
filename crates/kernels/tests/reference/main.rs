//! Every kernel, on every instruction set that this CPU has, against a naive reference.

mod convolution;
mod elementwise;
mod fused;
mod integer;
mod language;
mod movement;
mod pooling;
mod training;

use cloister_kernels::{
    Activation, ImageLayout, ImageShape, Isa, Window, WindowAxis, to_blocked, to_plain,
};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

/// With `CLOISTER_TEST_ISA` set, only the sets whose names start so run, and the CPU must have one.
fn instruction_sets() -> Vec<Isa> {
    let wanted = std::env::var("CLOISTER_TEST_ISA").ok();
    let sets: Vec<Isa> = Isa::available()
        .filter(|isa| wanted.as_ref().is_none_or(|w| isa.name().starts_with(w)))
        .collect();
    assert!(!sets.is_empty(), "this CPU lacks {wanted:?}");
    sets
}

/// Seeded. `PROPTEST_CASES` sets the number of cases.
fn config() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Values in [-1, 1).
fn noise(seed: u64, len: usize) -> Vec<f32> {
    let mut state = seed;
    let next = |_| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..len).map(next).collect()
}

/// Every element that belongs to no channel is NaN, so that a kernel that uses one is caught.
fn blocked(image: ImageShape, plain: &[f32]) -> Vec<f32> {
    let mut values = vec![0.0; image.len(ImageLayout::Blocked)];
    let mut used = values.clone();
    to_blocked(image, plain, &mut values);
    to_blocked(image, &vec![1.0; plain.len()], &mut used);
    values
        .iter()
        .zip(used)
        .map(|(&value, used)| if used == 1.0 { value } else { f32::NAN })
        .collect()
}

fn plain(image: ImageShape, blocked: &[f32]) -> Vec<f32> {
    let mut values = vec![f32::NAN; image.len(ImageLayout::Plain)];
    to_plain(image, blocked, &mut values);
    values
}

/// The batch, channel, row and column of each element, in plain order.
fn coordinates(image: ImageShape) -> impl Iterator<Item = [usize; 4]> {
    let ImageShape { channels, height, width, .. } = image;
    (0..image.len(ImageLayout::Plain)).map(move |i| {
        [
            i / width / height / channels,
            i / width / height % channels,
            i / width % height,
            i % width,
        ]
    })
}

fn assert_close(isa: Isa, found: &[f32], expected: &[f64]) {
    assert_within(isa, found, expected, 1.0);
}

/// Relative to the largest result, or to `least` if that is larger.
fn assert_within(isa: Isa, found: &[f32], expected: &[f64], least: f64) {
    assert_eq!(found.len(), expected.len());
    let finite = expected.iter().filter(|value| value.is_finite());
    let tolerance = 1e-5 * finite.fold(least, |most, value| most.max(value.abs()));
    for (index, (&found, &expected)) in found.iter().zip(expected).enumerate() {
        let found = f64::from(found);
        assert!(
            found == expected || (found - expected).abs() <= tolerance,
            "{}: element {index} is {found}, not {expected}",
            isa.name()
        );
    }
}

fn activate(activation: Activation, x: f64) -> f64 {
    match activation {
        Activation::Identity => x,
        Activation::Clamp { min, max } => x.clamp(min.into(), max.into()),
        Activation::LeakyRelu { slope } => x.max(0.0) + x.min(0.0) * f64::from(slope),
        Activation::HardSigmoid { slope, offset } => {
            (x * f64::from(slope) + f64::from(offset)).clamp(0.0, 1.0)
        }
        Activation::HardSwish => x * (x + 3.0).clamp(0.0, 6.0) / 6.0,
        Activation::Sigmoid => 1.0 / (1.0 + (-x).exp()),
        Activation::Silu => x / (1.0 + (-x).exp()),
        Activation::Tanh => x.tanh(),
        Activation::Sqrt => x.sqrt(),
        Activation::Abs => x.abs(),
        Activation::Erf => libm::erf(x),
        Activation::Exp => f64::from(x.exp() as f32),
        Activation::Floor => x.floor(),
        Activation::Gelu => 0.5 * x * (1.0 + libm::erf(x / 2_f64.sqrt())),
        Activation::GeluTanh => {
            0.5 * x
                * (1.0 + (std::f64::consts::FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
        }
        Activation::Mish => x * x.exp().ln_1p().tanh(),
        Activation::Neg => -x,
        Activation::Reciprocal => x.recip(),
        Activation::Round => x.round_ties_even(),
        Activation::Sign => f64::from(i8::from(x > 0.0) - i8::from(x < 0.0)),
        Activation::Quantize { zero, min, max } => {
            (x.round_ties_even() + f64::from(zero)).clamp(min.into(), max.into())
        }
        Activation::I32ToF32 => f64::from((x as f32).to_bits() as i32),
        Activation::F32ToI32 => f32::from_bits(x as i32 as u32).into(),
    }
}

const ACTIVATIONS: &[Activation] = &[
    Activation::Identity,
    Activation::Clamp { min: 0.0, max: f32::INFINITY },
    Activation::Clamp { min: -0.5, max: 6.0 },
    Activation::LeakyRelu { slope: 0.1 },
    Activation::HardSigmoid { slope: 0.2, offset: 0.5 },
    Activation::HardSwish,
    Activation::Sigmoid,
    Activation::Silu,
    Activation::Tanh,
    Activation::Gelu,
    Activation::GeluTanh,
    Activation::Mish,
];

/// A window along one axis, with an input extent and the output extent that they give.
fn axis() -> impl Strategy<Value = (WindowAxis, usize, usize)> {
    (1..4_usize, 1..3_usize, 1..3_usize, 0..3_usize, 0..3_usize, 0..7_usize).prop_map(
        |(size, stride, dilation, pad_before, pad_after, slack)| {
            let reach = (size - 1) * dilation + 1;
            let input = reach.saturating_sub(pad_before + pad_after).max(1) + slack;
            let output = (input + pad_before + pad_after - reach) / stride + 1;
            (WindowAxis { size, stride, dilation, pad_before, pad_after }, input, output)
        },
    )
}

/// A window with its input and output, each of one channel.
fn geometry() -> impl Strategy<Value = (Window, ImageShape, ImageShape)> {
    (axis(), axis(), 1..3_usize).prop_map(|(y, x, batch)| {
        let image = |height, width| ImageShape { batch, channels: 1, height, width };
        (Window { rows: y.0, columns: x.0, volume: None }, image(y.1, x.1), image(y.2, x.2))
    })
}

/// For each tap of the window at `(y, x)`: the input pixel under it, if there is one.
fn taps(window: Window, input: ImageShape, y: usize, x: usize) -> Vec<Option<usize>> {
    let along = |axis: WindowAxis, at: usize, extent: usize| {
        (0..axis.size).map(move |tap| {
            let padded = at * axis.stride + tap * axis.dilation;
            padded.checked_sub(axis.pad_before).filter(|&position| position < extent)
        })
    };
    along(window.rows, y, input.height)
        .flat_map(|row| {
            along(window.columns, x, input.width)
                .map(move |column| Some(row? * input.width + column?))
        })
        .collect()
}
