//! Tall images, which run in bands.

use cloister_graph::Attribute;

use super::models::ints;
use super::planning::{check, join};
use super::*;

/// A chain of layers that can all run in bands, from a thin image to a thin one.
fn tall(seed: u64) -> ModelBuilder {
    let mut dice = Rng(seed);
    let shape = [1 + dice.below(2), 1, 60 + dice.below(70), 2 + dice.below(4)];
    let mut sketch = ModelBuilder::new(dice, &shape);
    sketch.packs = sketch.dice.below(4) > 0;
    let mut x = sketch.convolve("x", 96, [3, 1, 1]);
    for _ in 0..1 + sketch.dice.below(4) {
        let (channels, size) = (sketch.shape(&x)[1], sketch.dice.pick(&[1, 3, 3, 5]));
        let stride = sketch.dice.pick(&[1, 1, 2]);
        x = match sketch.dice.below(6) {
            0 => sketch.convolve(&x, channels, [size, stride, channels]),
            1 => {
                let branch = sketch.convolve(&x, 5, [size, 1, 1]);
                let branch = sketch.convolve(&branch, channels, [3, 1, 1]);
                let branch = sketch.node("Tanh", &[&branch], &[]);
                sketch.node("Add", &[&x, &branch], &[])
            }
            2 => {
                let window = [("kernel_shape", size), ("strides", stride)];
                let [size, stride] = window.map(|(name, len)| (name, ints(&[len; 2])));
                let pads = ("pads", ints(&[window[0].1 / 2; 4]));
                sketch.node("MaxPool", &[&x], &[size, stride, pads])
            }
            3 => {
                let branch = sketch.convolve(&x, 7, [size, 1, 1]);
                join(&mut sketch, &[branch, x])
            }
            4 => {
                let scale = sketch.weight(&[channels, 1, 1], 1.0, Layout::Plain);
                let gate = sketch.convolve(&x, 1, [size, 1, 1]);
                let scaled = sketch.node("Mul", &[&x, &scale], &[]);
                let gated = sketch.node("Mul", &[&scaled, &gate], &[]);
                sketch.node("Sub", &[&gated, &x], &[])
            }
            _ => {
                let mut shape = Vec::from_iter(sketch.shape(&x).iter().map(|&len| len as i64));
                shape[2] *= sketch.dice.pick(&[2, 3]);
                let (sizes, mode) = (sketch.list(&shape), Attribute::Text("asymmetric".into()));
                let floor = ("nearest_mode", Attribute::Text("floor".into()));
                let options = [("coordinate_transformation_mode", mode), floor];
                sketch.node("Resize", &[&x, "", "", &sizes], &options)
            }
        };
    }
    let last = sketch.convolve(&x, 1, [3, 2, 1]);
    sketch.output(&last);
    sketch
}

fn operations(plan: &Plan) -> f64 {
    plan.steps.iter().map(|(step, _)| step.task.operations()).sum()
}

#[test]
fn bands_are_right_and_compute_no_row_twice() {
    let mut banded = 0;
    for seed in 0..40 {
        let sketch = tall(seed);
        let (_folder, model) = sketch.seal();
        let (least, whole) = (minimum(&model, &sketch.input).0, check(&sketch, &model, AMPLE));
        for budget in [least, least.midpoint(whole.total().0).max(least)] {
            let plan = check(&sketch, &model, Bytes(budget));
            assert!(operations(&plan) <= operations(&whole), "seed {seed}");
            banded += usize::from(plan.steps.iter().any(|(step, _)| step.bands > 2));
        }
    }
    assert!(banded > 40, "only {banded} plans had bands");
}

#[test]
fn bands_share_one_decryption_of_their_weights() {
    let mut sketch = ModelBuilder::new(Rng(1), &[1, 1, 240, 40]);
    sketch.packs = true;
    let mut x = String::from("x");
    for outputs in [64, 64, 64, 1] {
        x = sketch.convolve(&x, outputs, [3, 1, 1]);
    }
    sketch.output(&x);
    let (_folder, model) = sketch.seal();
    let weights = model.outline().residency.end();
    for budget in [3 << 19, 2 << 20, 3 << 20].map(Bytes) {
        let mut runner = Runner::new(budget, Isa::best());
        let layers = runner.profile(&model, from_ref(&sketch.input)).unwrap();
        assert!(layers.iter().any(|(layer, _)| layer.bands > 2));
        let decrypted: usize = layers.iter().map(|(_, timing)| timing.decrypted.0).sum();
        assert!(decrypted <= weights, "{decrypted} of {weights} in {budget}");
    }
}

#[test]
fn a_large_output_exists_in_only_one_layout() {
    let mut sketch = ModelBuilder::new(Rng(1), &[1, 1, 200, 8]);
    let wide = sketch.convolve("x", 256, [3, 1, 1]);
    let thin = sketch.convolve(&wide, 1, [1, 1, 1]);
    let outputs = [3, 128].map(|channels| sketch.convolve(&thin, channels, [3, 1, 1]));
    outputs.iter().for_each(|output| sketch.output(output));
    let (_folder, model) = sketch.seal();
    let least = minimum(&model, &sketch.input);
    assert!(least.0 < 128 * 200 * 8 * 4 * 3 / 2, "{least}");
    check(&sketch, &model, least);
}
