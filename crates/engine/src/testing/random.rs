//! Random graphs with branches, shared values, and layers of many chunks.

use cloister_graph::{Attribute, Layout};

use super::models::{ModelBuilder, Rng, ints};

const ACTIVATIONS: &[&str] = &["Relu", "Relu", "LeakyRelu", "Sigmoid", "HardSwish", "Tanh", "Abs"];

pub fn sketch(seed: u64) -> ModelBuilder {
    let mut dice = Rng(seed);
    let tallest = dice.pick(&[6, 6, 24]);
    let shape =
        [1 + dice.below(2), dice.pick(&[1, 3, 16, 21]), 1 + dice.below(tallest), 1 + dice.below(5)];
    let mut sketch = ModelBuilder::new(dice, &shape);
    let mut images = vec![String::from("x")];
    for _ in 0..2 + sketch.dice.below(14) {
        // Mostly a chain, so that there is something to fuse.
        let back = sketch.dice.pick(&[0, 0, 0, 1, 3]).min(images.len() - 1);
        let next = layer(&mut sketch, &images[images.len() - 1 - back], &images);
        images.push(next);
    }
    let (last, other) = (images[images.len() - 1].clone(), sketch.dice.pick(&images));
    let last = head(&mut sketch, &last);
    sketch.output(&last);
    if sketch.dice.below(2) == 0 {
        sketch.output(&other);
    }
    sketch
}

fn layer(sketch: &mut ModelBuilder, x: &str, images: &[String]) -> String {
    let shape = sketch.shape(x);
    let channels = shape[1];
    let window =
        |sketch: &mut ModelBuilder| [sketch.dice.pick(&[1, 3]), sketch.dice.pick(&[1, 1, 2])];
    let mut alike = |from: usize| {
        let others: Vec<_> =
            images.iter().filter(|other| sketch.shape(other)[from..] == shape[from..]).collect();
        sketch.dice.pick(&others).clone()
    };
    let (twin, sibling) = (alike(0), alike(2));
    let arithmetic = sketch.dice.pick(&["Add", "Add", "Sub", "Mul"]);
    match sketch.dice.below(13) {
        0..3 => {
            let ([size, stride], outputs) = (window(sketch), sketch.dice.pick(&[5, 16, 48, 130]));
            sketch.convolve(x, outputs, [size, stride, 1])
        }
        3 => {
            let divisors: Vec<usize> =
                (1..=channels).filter(|n| channels.is_multiple_of(*n)).collect();
            let ([size, stride], groups) = (window(sketch), sketch.dice.pick(&divisors));
            sketch.convolve(x, channels, [size, stride, groups])
        }
        4 => {
            let branch = sketch.convolve(x, channels, [3, 1, 1]);
            sketch.node("Add", &[&twin, &branch], &[])
        }
        5 | 6 => {
            let activation = sketch.dice.pick(ACTIVATIONS);
            sketch.node(activation, &[x], &[])
        }
        7 => sketch.node(arithmetic, &[x, &twin], &[]),
        8 => {
            let shapes = [
                vec![channels, 1, 1],
                vec![1],
                vec![shape[3]],
                shape[2..].to_vec(),
                shape[1..].to_vec(),
            ];
            let own = sketch.dice.pick(&shapes);
            let constant = sketch.weight(&own, 1.0, Layout::Plain);
            let order = sketch.dice.pick(&[[x, &constant], [&constant, x]]);
            let first = sketch.node(arithmetic, &order, &[]);
            let shift = sketch.weight(&own, 1.0, Layout::Plain);
            let operator = sketch.dice.pick(&["Add", "Max"]);
            sketch.node(operator, &[&first, &shift], &[])
        }
        9 => {
            let pooling = sketch.dice.pick(&["GlobalAveragePool", "GlobalMaxPool"]);
            let pooled = sketch.node(pooling, &[x], &[]);
            sketch.node(arithmetic, &[&pooled, x], &[])
        }
        10 => {
            let ([size, stride], pooling) =
                (window(sketch), sketch.dice.pick(&["MaxPool", "AveragePool"]));
            let attributes = [
                ("kernel_shape", ints(&[size; 2])),
                ("pads", ints(&[size / 2; 4])),
                ("strides", ints(&[stride; 2])),
                ("ceil_mode", Attribute::Int(sketch.dice.pick(&[0, 1]))),
            ];
            sketch.node(pooling, &[x], &attributes)
        }
        11 if channels < 200 => {
            sketch.node("Concat", &[x, &sibling], &[("axis", Attribute::Int(1))])
        }
        _ if sketch.dice.below(2) == 0 => {
            sketch.node("Transpose", &[x], &[("perm", ints(&[0, 1, 3, 2]))])
        }
        _ => {
            let unit = sketch.dice.pick(&[1, 16]);
            let lists = [(channels / 2 / unit * unit) as i64, i64::MAX, 1]
                .map(|value| sketch.list(&[value]));
            sketch.node("Slice", &[x, &lists[0], &lists[1], &lists[2]], &[])
        }
    }
}

fn head(sketch: &mut ModelBuilder, x: &str) -> String {
    match sketch.dice.below(4) {
        0 => x.into(),
        1 => {
            let other = sketch.node("Transpose", &[x], &[("perm", ints(&[0, 1, 3, 2]))]);
            sketch.node("MatMul", &[x, &other], &[])
        }
        _ => {
            let flat = sketch.node("Flatten", &[x], &[]);
            let (depth, outputs, axis) =
                (sketch.shape(&flat)[1], sketch.dice.pick(&[7, 32, 70]), sketch.dice.below(2));
            let shape = if axis == 0 { [outputs, depth] } else { [depth, outputs] };
            let weights =
                sketch.weight(&shape, (depth as f64).sqrt().recip(), Layout::Panels(axis));
            let bias = sketch.weight(&[outputs], 1.0, Layout::Plain);
            let transposed = [("transB", Attribute::Int(1 - axis as i64))];
            let scores = sketch.node("Gemm", &[&flat, &weights, &bias], &transposed);
            let last = sketch.dice.pick(&["Softmax", "Relu", "Identity"]);
            sketch.node(last, &[&scores], &[])
        }
    }
}
