use cloister_kernels::{
    ChannelPairing, Convolution, Epilogue, I16Pair, LANES, Panels, QuantizedWeights, Rescale,
    Residual,
};

use super::*;

/// gemmlowp's two roundings, as its documentation gives them.
fn fixed_point_product(x: i32, multiplier: i32, shift: i32) -> i32 {
    let exact = (i64::from(x) << shift.max(0)) * i64::from(multiplier);
    let high = (exact + if exact >= 0 { 1 << 30 } else { 1 - (1 << 30) }) / (1 << 31);
    (high as f64 / 2_f64.powi((-shift).max(0))).round() as i32
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn an_integer_convolution_is_exact(
        (window, input, output) in geometry(),
        (groups, depth, each) in prop_oneof![
            (Just(1), 1..70_usize, 1..70_usize),
            (2..4_usize, 1..20_usize, 1..20_usize),
            (1..40_usize, Just(1), 1..3_usize),
        ],
        (is_plain, signed, zero) in (any::<bool>(), any::<bool>(), 0..256),
    ) {
        let (input, output) = (ImageShape { channels: groups * depth, ..input }, ImageShape { channels: groups * each, ..output });
        let bytes = |seed, len| Vec::from_iter(noise(seed, len).iter().map(|x| (x * 128.0 + 128.0) as u8));
        let level = |byte: u8| if signed { i32::from(byte as i8) } else { i32::from(byte) };
        let (count, lanes) = (window.taps(), output.blocks() * LANES);
        let (image, weights, zeros) = (bytes(1, input.len(ImageLayout::Plain)), bytes(2, lanes * depth * count), bytes(3, lanes));
        let expected = coordinates(output).map(|[n, o, y, x]| {
            let first = n * input.channels + o / each * depth;
            let terms = taps(window, input, y, x).into_iter().enumerate().filter_map(|(tap, pixel)| {
                let (pixel, weight) = (pixel?, |c| weights[((o / LANES * depth + c) * count + tap) * LANES + o % LANES]);
                let term = |c| (i32::from(image[(first + c) * input.pixels() + pixel]) - zero) * (level(weight(c)) - level(zeros[o]));
                Some((0..depth).map(term).sum::<i32>())
            });
            terms.sum::<i32>() - o as i32
        });
        let expected: Vec<i32> = expected.collect();

        let image = Vec::from_iter(image.into_iter().map(f32::from));
        let (layout, image) = if is_plain { (ImageLayout::Plain, image) } else { (ImageLayout::Blocked, blocked(input, &image)) };
        let pairing = ChannelPairing { input, layout, groups };
        let layer = Convolution { input: pairing.output(), layout, output, window, groups };
        let zeros = Vec::from_iter(zeros.into_iter().map(|zero| level(zero) as f32));
        let bias = Vec::from_iter((0..lanes as i32).map(|o| -o));
        let epilogue = Epilogue { bias: Some(&bias), residual: Residual::None, activation: Activation::Identity };
        for isa in instruction_sets() {
            let junk: I16Pair = bytemuck::cast(0x7654_3210);
            let [mut pairs, mut wide] = [layer.input.len(layout), lanes * layer.depth() * count].map(|len| vec![junk; len]);
            let (mut scratch, mut sums) = (vec![f32::NAN; layer.scratch_len()], vec![i32::MIN; output.len(ImageLayout::Blocked)]);
            pairing.run(isa, &image, zero as f32, &mut pairs);
            QuantizedWeights { bytes: &weights, signed, zero_points: &zeros, channels: depth, taps: count }.to_pairs(isa,  &mut wide);
            let panels = Panels { weights: &wide, blocks: 0..output.blocks(), channels: 0..layer.depth() };
            layer.run_integer(isa, &pairs, &panels, &epilogue, &mut scratch, &mut layer.region(&mut sums));
            prop_assert!(plain(output, bytemuck::cast_slice(&sums)).iter().map(|sum| sum.to_bits() as i32).eq(expected.clone()), "{}", isa.name());
        }
    }

    #[test]
    fn rescaling_rounds_as_tflite_does(
        sums in prop::array::uniform32(prop_oneof![-40..40, -1 << 27..1 << 27]),
        multipliers in prop::array::uniform32(prop_oneof![Just(1 << 30), 1 << 30..=i32::MAX]),
        shifts in prop::array::uniform32(prop_oneof![-3..3, -31..0]),
    ) {
        let expected = (0..32).map(|i| fixed_point_product(sums[i], multipliers[i], shifts[i]) as f32);
        let rescale = Rescale { plane_blocks: 1, blocks: Some(2), activations: [Activation::I32ToF32, Activation::Identity] };
        for isa in instruction_sets() {
            let mut found = sums;
            rescale.run(isa, &multipliers, &shifts, &mut found);
            prop_assert!(expected.clone().eq(found.map(bytemuck::cast::<i32, f32>)), "{}", isa.name());
        }
    }
}
