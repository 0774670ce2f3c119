use std::ops::Range;

use cloister_kernels::{Convolution, Epilogue, LANES, Panels, Residual, Winograd};

use super::*;

#[derive(Clone, Debug)]
struct Problem {
    layer: Convolution,
    bias: bool,
    /// With a residual: whether the output holds it.
    residual: Option<bool>,
    activation: Activation,
    /// The blocks and the channels in one call.
    part_size: (usize, usize),
    /// The tiles in a pass, if the algorithm is Winograd's.
    winograd: Option<usize>,
}

impl Problem {
    fn square(channels: [usize; 2], extent: usize, size: usize, stride: usize) -> Self {
        let axis =
            WindowAxis { size, stride, dilation: 1, pad_before: size / 2, pad_after: size / 2 };
        let image = |channels, side| ImageShape { batch: 1, channels, height: side, width: side };
        let layer = Convolution {
            input: image(channels[0], extent),
            layout: if channels[0] < LANES { ImageLayout::Plain } else { ImageLayout::Blocked },
            output: image(channels[1], extent.div_ceil(stride)),
            window: Window { rows: axis, columns: axis, volume: None },
            groups: 1,
        };
        Self {
            layer,
            bias: true,
            residual: Some(true),
            activation: ACTIVATIONS[1],
            part_size: (1, 48),
            winograd: None,
        }
    }

    fn input(&self) -> Vec<f32> {
        noise(1, self.layer.input.len(ImageLayout::Plain))
    }

    /// `[output][channel][tap]`, with outputs up to a whole block.
    fn weights(&self) -> Vec<f32> {
        noise(2, self.layer.output.blocks() * LANES * self.layer.depth() * self.layer.window.taps())
    }

    fn bias(&self) -> Vec<f32> {
        noise(3, self.layer.output.blocks() * LANES)
    }

    fn residual(&self) -> Vec<f32> {
        noise(4, self.layer.output.len(ImageLayout::Plain))
    }

    fn reference(&self) -> Vec<f64> {
        let Convolution { input, output, window, groups, .. } = self.layer;
        let (values, weights, bias) = (self.input(), self.weights(), self.bias());
        let depth = self.layer.depth();
        let element = |([n, o, y, x], residual): ([usize; 4], f32)| {
            let mut sum = f64::from(if self.bias { bias[o] } else { 0.0 });
            sum += f64::from(self.residual.map_or(0.0, |_| residual));
            let first = n * input.channels + o / (output.channels / groups) * depth;
            for (tap, pixel) in taps(window, input, y, x).into_iter().enumerate() {
                let Some(pixel) = pixel else { continue };
                for c in 0..depth {
                    sum += f64::from(values[(first + c) * input.pixels() + pixel])
                        * f64::from(weights[(o * depth + c) * window.taps() + tap]);
                }
            }
            activate(self.activation, sum)
        };
        coordinates(output).zip(self.residual()).map(element).collect()
    }

    fn run(&self, isa: Isa, (block_step, channel_step): (usize, usize), cells: usize) -> Vec<f32> {
        let layer = self.layer;
        let (depth, taps) = (layer.depth(), layer.window.taps());
        let input = match layer.layout {
            ImageLayout::Plain => self.input(),
            ImageLayout::Blocked => blocked(layer.input, &self.input()),
        };
        let (all_weights, bias) = (self.weights(), self.bias());
        let other = blocked(layer.output, &self.residual());
        let (residual, mut output) = match self.residual {
            Some(true) => (Residual::InOutput, other.clone()),
            Some(false) => (Residual::Separate(&other), vec![f32::NAN; other.len()]),
            None => (Residual::None, vec![f32::NAN; other.len()]),
        };
        let bias = self.bias.then_some(&bias[..]);
        let epilogue = Epilogue { bias, residual, activation: self.activation };
        let winograd =
            self.winograd.map(|tiles| Winograd::new(layer, tiles.min(cells), block_step));
        let mut scratch = vec![f32::NAN; winograd.map_or(layer.scratch_len(), |w| w.scratch_len())];
        let channel_step =
            if layer.groups == 1 && winograd.is_none() { channel_step } else { depth };
        let parts = |blocks: Range<usize>| {
            let firsts = blocks.clone().step_by(block_step);
            let firsts =
                firsts.flat_map(|block| (0..depth).step_by(channel_step).map(move |c| (block, c)));
            Vec::from_iter(firsts.map(|(block, channel)| {
                let blocks = block..blocks.end.min(block + block_step);
                let channels = channel..depth.min(channel + channel_step);
                let mut weights = Vec::new();
                for block in blocks.clone() {
                    for k in channels.start * taps..channels.end * taps {
                        let outputs = block * LANES..(block + 1) * LANES;
                        weights.extend(outputs.map(|o| all_weights[o * depth * taps + k]));
                    }
                }
                (weights, blocks, channels)
            }))
        };
        let whole = match winograd {
            Some(winograd) => winograd.region(&mut output),
            None => layer.region(&mut output),
        };
        let cells = if layer.is_depthwise() && winograd.is_none() { 1 << 20 } else { cells };
        for mut region in whole.split(2 * block_step + 1, cells) {
            let parts = parts(region.blocks());
            let panels = parts.iter().map(|(weights, blocks, channels)| Panels {
                weights,
                blocks: blocks.clone(),
                channels: channels.clone(),
            });
            let Some(winograd) = winograd else {
                panels.for_each(|panels| {
                    layer.run(isa, &input, &panels, &epilogue, &mut scratch, &mut region)
                });
                continue;
            };
            for mut pass in winograd.passes(&region) {
                for panels in panels.clone() {
                    winograd.run(
                        isa,
                        (&input, &mut pass),
                        &panels,
                        &epilogue,
                        &mut scratch,
                        &mut region,
                    );
                }
            }
        }
        plain(layer.output, &output)
    }

    fn check(&self) {
        let expected = self.reference();
        for isa in instruction_sets() {
            let whole = self.run(isa, (1 << 20, 1 << 20), 1 << 20);
            // Winograd's error grows with the sums, however small an activation makes them.
            let sums = ((self.layer.depth() * self.layer.window.taps()) as f64).sqrt();
            assert_within(
                isa,
                &whole,
                &expected,
                if self.winograd.is_some() { 2.0 * sums } else { 1.0 },
            );
            assert!(
                whole == self.run(isa, self.part_size, 5),
                "{}: the tiling changed a bit",
                isa.name()
            );
        }
    }
}

fn problem() -> impl Strategy<Value = Problem> {
    // Groups, and the inputs and outputs of each.
    let channels = prop_oneof![
        (Just(1), 1..40_usize, 1..120_usize),
        (2..5_usize, 1..20_usize, 1..36_usize),
        (1..40_usize, Just(1), 1..3_usize),
    ];
    let fused = (any::<bool>(), any::<Option<bool>>(), prop::sample::select(ACTIVATIONS));
    (geometry(), channels, any::<bool>(), fused, 1..6_usize, 1..3_usize).prop_map(
        |((window, input, output), (groups, ins, outs), is_plain, fused, blocks, channels)| {
            Problem {
                layer: Convolution {
                    input: ImageShape { channels: groups * ins, ..input },
                    layout: if is_plain { ImageLayout::Plain } else { ImageLayout::Blocked },
                    output: ImageShape { channels: groups * outs, ..output },
                    window,
                    groups,
                },
                bias: fused.0,
                residual: fused.1,
                activation: fused.2,
                part_size: (blocks, channels * LANES),
                winograd: None,
            }
        },
    )
}

/// The size and the stride along each axis.
const WINOGRAD_FILTERS: &[[(usize, usize); 2]] = &[
    [(3, 1), (3, 1)],
    [(3, 1), (3, 1)],
    [(3, 2), (3, 2)],
    [(2, 1), (2, 1)],
    [(5, 1), (4, 2)],
    [(1, 1), (7, 1)],
    [(7, 2), (5, 2)],
    [(2, 2), (6, 1)],
];

proptest! {
    #![proptest_config(config())]

    #[test]
    fn matches_the_reference_however_it_is_tiled(problem in problem()) {
        problem.check();
    }

    #[test]
    fn winograd_matches_the_reference_however_it_is_tiled(
        mut problem in problem(),
        (groups, ins, outs) in prop_oneof![
            (Just(1), 1..80_usize, 1..90_usize),
            (2..6_usize, prop::sample::select(&[1, 2, 3, 4, 8, 16, 24, 32, 40][..])).prop_map(|(groups, n)| (groups, n, n)),
        ],
        (height, width, tiles) in (1..10_usize, 1..10_usize, 1..15_usize),
        filter in prop::sample::select(WINOGRAD_FILTERS),
    ) {
        let Convolution { input, output, window, .. } = &mut problem.layer;
        let sides = [(&mut window.rows, height, filter[0]), (&mut window.columns, width, filter[1])].map(|(axis, side, (size, stride))| {
            *axis = WindowAxis { size, stride, dilation: 1, ..*axis };
            let input = (side + size - 1).saturating_sub(axis.pad_before + axis.pad_after).max(1);
            (input, (input + axis.pad_before + axis.pad_after - size) / stride + 1)
        });
        *input = ImageShape { channels: groups * ins, height: sides[0].0, width: sides[1].0, ..*input };
        *output = ImageShape { channels: groups * outs, height: sides[0].1, width: sides[1].1, ..*output };
        let layer = Convolution { layout: ImageLayout::Blocked, groups, ..problem.layer };
        Problem { layer, winograd: Some(tiles), ..problem }.check();
    }

    #[test]
    fn depthwise_tiles_match_the_reference(
        mut problem in problem(),
        (size, stride) in prop::sample::select(&[(3, 1), (3, 2), (5, 1), (5, 2), (7, 1), (7, 2)][..]),
        (channels, width, pad_before, pad_after) in (1..20_usize, 1..30_usize, 0..5_usize, 0..5_usize),
    ) {
        let Convolution { input, output, mut window, .. } = problem.layer;
        window.columns = WindowAxis { size, stride, dilation: 1, pad_before, pad_after };
        let width = width.max(size.saturating_sub(pad_before + pad_after));
        let input = ImageShape { channels, width, ..input };
        let output = ImageShape { channels, width: (width + pad_before + pad_after - size) / stride + 1, ..output };
        problem.layer = Convolution { input, layout: ImageLayout::Blocked, output, window, groups: channels };
        problem.check();
    }
}

#[test]
fn wide_depthwise_layers() {
    for (size, stride) in [(3, 1), (3, 2), (5, 1), (5, 2)] {
        let mut problem = Problem::square([40, 40], 17, size, stride);
        problem.layer.groups = 40;
        problem.check();
    }
}

#[test]
fn first_layer_in_several_bands() {
    Problem::square([3, 64], 28, 7, 2).check();
}

#[test]
fn deep_layer_in_several_passes() {
    Problem::square([150, 80], 7, 3, 1).check();
}

#[test]
fn matrix_product() {
    for rows in [1, 2, 3, 4, 5, 6, 13] {
        let mut problem = Problem::square([1100, 100], 1, 1, 1);
        problem.layer.input.batch = rows;
        problem.layer.output.batch = rows;
        problem.check();
    }
}

#[test]
#[should_panic(expected = "input.len() >= input_len")]
fn a_short_slice_is_stopped_before_any_pointer_is_used() {
    let layer = Problem::square([16, 16], 2, 1, 1).layer;
    let panels = Panels { weights: &[0.0; 256], blocks: 0..1, channels: 0..16 };
    let epilogue = Epilogue { bias: None, residual: Residual::None, activation: ACTIVATIONS[0] };
    layer.run(
        Isa::best(),
        &[0.0; 64],
        &panels,
        &epilogue,
        &mut [0.0; 64],
        &mut layer.region(&mut [0.0; 80]),
    );
}
