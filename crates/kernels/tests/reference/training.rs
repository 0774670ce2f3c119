use cloister_kernels::training::{
    self, BatchNorm, Block, MatMul, MatrixOrder, OptimizerStep, PiecewiseLinear, PlaneSums, Smooth,
    plane_statistics,
};
use cloister_kernels::{Convolution, LANES, Panels};

use super::*;

/// The result, which every instruction set of this CPU gives to the bit.
fn same_on_every_isa(run: impl Fn(Isa) -> Vec<f32>) -> Vec<f32> {
    let bits = |isa| Vec::from_iter(run(isa).into_iter().map(f32::to_bits));
    let expected = bits(Isa::best());
    for isa in Isa::available() {
        assert!(bits(isa) == expected, "{} gives other bits", isa.name());
    }
    expected.into_iter().map(f32::from_bits).collect()
}

/// Visits each product, as positions in the plain input, the panels and the plain output.
fn each_product(layer: Convolution, mut visit: impl FnMut([usize; 3])) {
    let (Convolution { input, output, window, groups, .. }, depth) = (layer, layer.depth());
    for (to, [n, o, y, x]) in coordinates(output).enumerate() {
        let first = n * input.channels + o / (output.channels / groups) * depth;
        for (tap, pixel) in taps(window, input, y, x).into_iter().enumerate() {
            let Some(pixel) = pixel else { continue };
            for c in 0..depth {
                let row = (o / LANES * depth + c) * window.taps() + tap;
                visit([(first + c) * input.pixels() + pixel, row * LANES + o % LANES, to]);
            }
        }
    }
}

fn convolve(isa: Isa, layer: Convolution, input: (&[f32], bool), weights: &[f32]) -> Vec<f32> {
    let panels = Panels { weights, blocks: 0..layer.output.blocks(), channels: 0..layer.depth() };
    let mut scratch = vec![f32::NAN; layer.scratch_len()];
    let mut output = vec![f32::NAN; layer.output.len(ImageLayout::Blocked)];
    layer.run_reproducible(isa, input, &panels, None, &mut scratch, &mut layer.region(&mut output));
    plain(layer.output, &output)
}

fn check(layer: Convolution) {
    let (Convolution { input, output, .. }, blocks) = (layer, 0..layer.output.blocks());
    let panel = layer.depth() * layer.window.taps() * LANES;
    let given =
        [input.len(ImageLayout::Plain), blocks.len() * panel, output.len(ImageLayout::Plain)];
    let given = [0, 1, 2].map(|which| noise(which as u64, given[which]));
    // What goes to each of the three comes from the other two.
    let mut expected = given.each_ref().map(|values| vec![0.0; values.len()]);
    each_product(layer, |places| {
        let value = |which: usize| f64::from(given[which % 3][places[which % 3]]);
        (0..3).for_each(|to| expected[to][places[to]] += value(to + 1) * value(to + 2));
    });
    let (x, weights, dy) = (blocked(input, &given[0]), &given[1], blocked(output, &given[2]));
    let panels = Panels { weights, blocks: blocks.clone(), channels: 0..layer.depth() };

    let back = same_on_every_isa(|isa| {
        if layer.is_grouped() {
            let mut dx = vec![0.0; x.len()];
            let examples = dx.chunks_mut(x.len() / input.batch);
            for (dx, dy) in examples.zip(dy.chunks(dy.len() / input.batch)) {
                layer.add_grouped_input_gradient(isa, dy, &panels, dx);
            }
            return plain(input, &dx);
        }
        let len = input.blocks() * output.channels * layer.window.taps() * LANES;
        let mut transposed = vec![f32::NAN; len];
        layer.transpose_weights(&panels, 0, &mut transposed);
        convolve(isa, layer.transposed(), (&dy, true), &transposed)
    });
    let gradient = same_on_every_isa(|isa| {
        let mut sums = vec![0.0; weights.len()];
        layer.add_weight_gradient(isa, [&x, &dy], blocks.clone(), &mut sums);
        let is_used = |at: usize| at / panel * LANES + at % LANES < output.channels;
        (0..sums.len()).map(|at| if is_used(at) { sums[at] } else { 0.0 }).collect()
    });
    let forward = same_on_every_isa(|isa| convolve(isa, layer, (&x, false), weights));
    for (found, expected) in [back, gradient, forward].iter().zip(&expected) {
        assert_close(Isa::best(), found, expected);
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_convolution_and_its_gradients_have_the_same_bits_everywhere(
        (window, input, output) in geometry(),
        (groups, ins, outs) in prop_oneof![
            (Just(1), 1..36_usize, 1..70_usize),
            (2..5_usize, 1..10_usize, 1..20_usize),
            (1..40_usize, Just(1), 1..3_usize),
        ],
    ) {
        let input = ImageShape { channels: groups * ins, ..input };
        let output = ImageShape { channels: groups * outs, ..output };
        check(Convolution { input, layout: ImageLayout::Blocked, output, window, groups });
    }
}

#[test]
fn normalization_and_updates_have_the_same_bits_everywhere() {
    let [x, dy, constants] = [1, 2, 3].map(|seed| noise(seed, 37 * LANES));
    let planes: [&[Block]; 2] = [x.as_chunks().0, dy.as_chunks().0];
    let norm =
        BatchNorm::from_blocks(constants.as_chunks().0[..BatchNorm::BLOCKS].try_into().unwrap());
    let adam = OptimizerStep::AdamW {
        learning_rate: 0.1,
        betas: [0.9, 0.99],
        bias_corrections: [0.1, 0.01],
        epsilon: 1e-8,
    };
    let found = same_on_every_isa(|isa| {
        let (activation, mut sums) = (PiecewiseLinear::leaky_relu(0.1), [PlaneSums::default(); 2]);
        let [mut y, mut dx] = [0; 2].map(|_| planes[0].to_vec());
        plane_statistics(isa, planes[0], &mut sums[0]);
        norm.gradient_sums(isa, activation, planes, &mut sums[1]);
        norm.forward(isa, activation, planes[0], &mut y);
        norm.backward(isa, activation, planes, &mut dx);
        let mut kept = [x.clone(), constants.clone(), vec![0.5; x.len()]];
        for update in [OptimizerStep::Sgd { learning_rate: 0.1, momentum: 0.9 }, adam] {
            update.apply(isa, 0.01, &dy, kept.each_mut().map(Vec::as_mut_slice));
        }
        [[sums.concat(), y, dx].concat().concat(), kept.concat()].concat()
    });
    let sum = |lane: usize| planes[0].iter().map(|pixel| f64::from(pixel[lane])).sum();
    assert_close(Isa::best(), &found[..LANES], &Vec::from_iter((0..LANES).map(sum)));
}

#[test]
fn a_product_is_one_chain_of_additions_in_any_order_of_its_operands() {
    use MatrixOrder::{Columns, Panels, Rows};
    let place = |order, row: usize, column: usize| match order {
        Rows(stride) => row * stride + column,
        Columns(stride) => column * stride + row,
        Panels(stride) => column / LANES * stride + row * LANES + column % LANES,
    };
    for [rows, depth, columns] in [[1, 1, 1], [7, 3, 17], [50, 330, 8], [200, 9, 115], [8, 70, 64]]
    {
        let lefts = [Rows(depth + 1), Columns(rows + 2)];
        let rights = [Rows(columns + 3), Columns(depth), Panels(depth * LANES)];
        for case in 0..24 {
            let (left, right, accumulates) = (lefts[case % 2], rights[case / 2 % 3], case >= 12);
            let order = [Rows(columns + 5), Panels(rows * LANES)][case / 6 % 2];
            let len = |order, rows: usize, columns: usize| match order {
                Panels(stride) => columns.div_ceil(LANES) * stride,
                _ => place(order, rows - 1, columns - 1) + 1,
            };
            let (a, b) = (noise(1, len(left, rows, depth)), noise(2, len(right, depth, columns)));
            let before = noise(3, len(order, rows, columns));
            let found = same_on_every_isa(|isa| {
                let (mut out, mut scratch) = (before.clone(), vec![f32::NAN; MatMul::SCRATCH_LEN]);
                let size = MatMul { rows, depth, columns, accumulates };
                size.run(isa, [(&a, left), (&b, right)], (&mut out, order), &mut scratch);
                out
            });
            let mut expected =
                if matches!(order, Rows(_)) { before.clone() } else { found.clone() };
            for (row, column) in (0..rows * columns).map(|at| (at / columns, at % columns)) {
                let at = place(order, row, column);
                expected[at] = (0..depth)
                    .fold(if accumulates { before[at] } else { 0.0 }, |sum, k| {
                        a[place(left, row, k)].mul_add(b[place(right, k, column)], sum)
                    });
            }
            assert!(
                found == expected,
                "{rows} × {depth} × {columns}: {left:?} {right:?} {order:?}"
            );
        }
    }
}

#[test]
fn smooth_activations_have_their_slopes() {
    let x = Vec::from_iter((-1200..1203).map(|at| at as f32 / 97.0).chain([-1e30, 1e30]));
    for (function, activation) in [
        (Smooth::Silu, Activation::Silu),
        (Smooth::Gelu, Activation::Gelu),
        (Smooth::GeluTanh, Activation::GeluTanh),
    ] {
        let found = same_on_every_isa(|isa| {
            let mut both = vec![0.0; 2 * x.len()];
            let (y, dx) = both.split_at_mut(x.len());
            function.forward(isa, &x, y);
            function.backward(isa, [&x, &vec![2.0; x.len()]], dx);
            both
        });
        for ((&x, &y), &dx) in x.iter().zip(&found).zip(&found[x.len()..]) {
            let (at, near) = (|x: f64| activate(activation, x), f64::from(x).clamp(-30.0, 30.0));
            let slope = (at(near + 1e-4) - at(near - 1e-4)) / 2e-4;
            assert!((f64::from(y) - at(x.into())).abs() <= 1e-6 * f64::from(x.abs().max(1.0)));
            assert!((f64::from(dx) / 2.0 - slope).abs() < 1e-5, "{function:?} at {x}: {dx}");
        }
    }
}

#[test]
fn a_softmax_ignores_masked_scores() {
    for len in [1, 15, 16, 50, 300] {
        let mut scores = noise(4, len);
        scores.iter_mut().skip(1).step_by(3).for_each(|score| *score = f32::NEG_INFINITY);
        let found = same_on_every_isa(|isa| {
            let mut line = scores.clone();
            training::softmax(isa, &mut line);
            line
        });
        let total: f64 = scores.iter().map(|&score| f64::from(score).exp()).sum();
        let expected = Vec::from_iter(scores.iter().map(|&score| f64::from(score).exp() / total));
        assert_close(Isa::best(), &found, &expected);
        assert!(found.iter().skip(1).step_by(3).all(|&probability| probability == 0.0));
    }
}
