//! Bands through resizing, padding, concatenation, transposed convolution and pixel shuffles.

use cloister_graph::Attribute;

use super::models::ints;
use super::planning::{check, count, join};
use super::*;
use crate::step::Task;
use crate::testing::Rng;

type Layer = fn(&mut ModelBuilder, &str) -> String;

const LAYERS: [Layer; 5] = [resize, pad, concatenate, transpose_convolve, shuffle];

fn text(sketch: &mut ModelBuilder, options: &[&str]) -> Attribute {
    Attribute::Text(sketch.dice.pick(options).into())
}

fn resize(sketch: &mut ModelBuilder, x: &str) -> String {
    let mut scales = vec![1.0; sketch.shape(x).len()];
    scales[2] = sketch.dice.pick(&[0.4, 0.75, 1.5, 2.0, 2.0, 3.0]);
    scales[3..].fill_with(|| sketch.dice.pick(&[1.0, 1.5, 2.0]));
    let options = [
        ("mode", text(sketch, &["linear", "linear", "cubic", "nearest"])),
        (
            "coordinate_transformation_mode",
            text(sketch, &["half_pixel", "align_corners", "asymmetric"]),
        ),
    ];
    let scales = sketch.floats(&scales);
    sketch.node("Resize", &[x, "", &scales], &options)
}

fn pad(sketch: &mut ModelBuilder, x: &str) -> String {
    let shape = sketch.shape(x);
    let mut pads = vec![0; 2 * shape.len()];
    for (at, pad) in pads.iter_mut().enumerate().filter(|(at, _)| at % shape.len() > 1) {
        *pad = sketch.dice.below(shape[at % shape.len()].min(4)) as i64;
    }
    pads[2] = pads[2].max(1);
    let mode = ("mode", text(sketch, &["reflect", "reflect", "edge", "constant"]));
    let (pads, value) = (sketch.list(&pads), sketch.floats(&[0.5]));
    sketch.node("Pad", &[x, &pads, &value], &[mode])
}

fn concatenate(sketch: &mut ModelBuilder, x: &str) -> String {
    let mut parts = vec![x.to_owned()];
    for _ in 0..2 + sketch.dice.below(4) {
        let (outputs, size) = (sketch.dice.pick(&[7, 16, 16]), sketch.dice.pick(&[1, 3]));
        parts.push(sketch.convolve(x, outputs, [size, 1, 1]));
    }
    join(sketch, &parts)
}

fn transpose_convolve(sketch: &mut ModelBuilder, x: &str) -> String {
    let [size, stride, dilation] =
        [[1, 2, 3, 4], [1, 2, 2, 3], [1, 1, 1, 2]].map(|options| sketch.dice.pick(&options));
    let (shape, outputs) = (sketch.shape(x), sketch.dice.pick(&[16, 21]));
    let weights = sketch.weight(&[shape[1], outputs, size, 2], 0.2, Layout::Panels(1));
    let bias = sketch.weight(&[outputs], 1.0, Layout::Plain);
    let [top, bottom, extra] = [size, size, stride].map(|limit| sketch.dice.below(limit));
    let options = [
        ("strides", ints(&[stride, 2])),
        ("dilations", ints(&[dilation, 1])),
        ("pads", ints(&[top, 0, bottom, 1])),
        ("output_padding", ints(&[extra, 0])),
    ];
    sketch.node("ConvTranspose", &[x, &weights, &bias], &options)
}

fn shuffle(sketch: &mut ModelBuilder, x: &str) -> String {
    let (side, channels) = sketch.dice.pick(&[(2, 16), (2, 21), (3, 9), (3, 5)]);
    let wide = sketch.convolve(x, channels * side * side, [1, 1, 1]);
    let options =
        [("blocksize", Attribute::Int(side as i64)), ("mode", text(sketch, &["CRD", "DCR"]))];
    sketch.node("DepthToSpace", &[&wide], &options)
}

/// `layers` on an image of `channels`, between two that have one channel.
fn around(mut dice: Rng, channels: usize, height: usize, layers: &[Layer]) -> ModelBuilder {
    let shape = [1 + dice.below(2), 1, height + dice.below(20), 2 + dice.below(3)];
    let mut sketch = ModelBuilder::new(dice, &shape);
    sketch.packs = true;
    let mut x = sketch.convolve("x", channels, [3, 1, 1]);
    for layer in layers {
        x = layer(&mut sketch, &x);
    }
    let last = sketch.convolve(&x, 1, [3, 1, 1]);
    sketch.output(&last);
    sketch
}

#[test]
fn each_layer_runs_in_bands_and_its_output_never_exists_whole() {
    for (kind, layer) in LAYERS.into_iter().enumerate() {
        for seed in 0..4 {
            let sketch = around(Rng(seed), [32, 41][seed as usize % 2], 400, &[layer]);
            let (_folder, model) = sketch.seal();
            let least = minimum(&model, &sketch.input);
            let whole = plan(&model, &sketch.input, AMPLE).unwrap();
            assert_eq!(count(&whole, |task| matches!(task, Task::Evaluate(_))), 0);
            let plan = check(&sketch, &model, least);
            let layers = model.outline().layers(&plan);
            assert!(layers.iter().all(|layer| layer.bands > 2), "layer {kind}, seed {seed}");
            assert!(plan.working.0 < whole.working.0 / 2, "layer {kind}, seed {seed}: {least}");
        }
    }
}

#[test]
fn chains_of_them_are_right_in_any_budget_and_allocate_nothing() {
    let mut banded = 0;
    for seed in 0..24 {
        let mut dice = Rng(seed);
        let (channels, layers) = (dice.pick(&[3, 16, 20]), [(); 3].map(|()| dice.pick(&LAYERS)));
        let sketch = around(dice, channels, 20, &layers);
        let ((_folder, model), input) = (sketch.seal(), &sketch.input);
        let (least, expected) = (minimum(&model, input).0, sketch.reference(input));
        let most = plan(&model, input, AMPLE).unwrap().total().0.max(least);
        for budget in [least, least.midpoint(most), AMPLE.0].map(Bytes) {
            let plan = plan(&model, input, budget).unwrap();
            assert_no_live_buffers_overlap(&plan);
            banded += usize::from(plan.steps.iter().any(|(step, _)| step.bands > 2));
            let mut runner = Runner::with_threads(budget, Isa::best(), 1 + seed as usize % 3);
            assert_close(&run(&mut runner, &model, input), &expected);
            let again = allocation_counter::measure(|| _ = runner.run(&model, from_ref(input)));
            assert_eq!(again.count_total, 0);
        }
    }
    assert!(banded > 24, "only {banded} plans had bands");
}

#[test]
fn wrapped_padding_is_right_although_its_first_row_needs_the_last() {
    let wrap: Layer = |sketch, x| {
        let pads = sketch.list(&[0, 0, 2, 1, 0, 0, 3, 1]);
        sketch.node("Pad", &[x, &pads], &[("mode", Attribute::Text("wrap".into()))])
    };
    let sketch = around(Rng(1), 32, 200, &[wrap]);
    let (_folder, model) = sketch.seal();
    for budget in [minimum(&model, &sketch.input), AMPLE] {
        let plan = check(&sketch, &model, budget);
        assert!(count(&plan, |task| matches!(task, Task::Resample(_))) >= 2);
    }
}

#[test]
fn a_constant_index_outside_an_image_is_reported() {
    let mut sketch = ModelBuilder::new(Rng(1), &[1, 2, 5, 5]);
    let indices = sketch.list(&[0, 5, 1]);
    let rows = sketch.node("Gather", &["x", &indices], &[("axis", Attribute::Int(2))]);
    sketch.output(&rows);
    let (_folder, model) = sketch.seal();
    let mut runner = Runner::new(AMPLE, Isa::best());
    let failure = runner.run(&model, from_ref(&sketch.input)).err();
    assert!(matches!(failure, Some(Error::Graph(cloister_graph::Error::Value { .. }))));
}
