use cloister_kernels::{
    BytePanels, ChannelPairing, Convolution, Epilogue, I16Pair, LANES, Panels, QuantizedWeights,
    Rescale, Residual, WeightRange,
};

use super::*;

/// gemmlowp's two roundings, as its documentation gives them.
fn fixed_point_product(x: i32, multiplier: i32, shift: i32) -> i32 {
    let exact = (i64::from(x) << shift.max(0)) * i64::from(multiplier);
    let high = (exact + if exact >= 0 { 1 << 30 } else { 1 - (1 << 30) }) / (1 << 31);
    (high as f64 / 2_f64.powi((-shift).max(0))).round() as i32
}

/// Bytes that are random, or else only the least and the greatest of `i8` and `u8`.
fn random_bytes(seed: u64, len: usize, is_extreme: bool) -> Vec<u8> {
    let byte = |x: f32| (x * 128.0 + 128.0) as u8;
    let pick = |byte: u8| if is_extreme { [0, 127, 128, 255][usize::from(byte % 4)] } else { byte };
    noise(seed, len).into_iter().map(byte).map(pick).collect()
}

fn level(byte: u8, signed: bool) -> i32 {
    if signed { i32::from(byte as i8) } else { i32::from(byte) }
}

/// Any window on a small image, a matrix, or a 1×1 filter on an image of several bands.
fn byte_geometry() -> impl Strategy<Value = (Window, ImageShape, ImageShape)> {
    let point = |batch, height, width| {
        let (image, axis) = (ImageShape { batch, channels: 1, height, width }, WindowAxis::POINT);
        (Window { rows: axis, columns: axis, volume: None }, image, image)
    };
    prop_oneof![
        8 => geometry(),
        8 => (1..15_usize).prop_map(move |rows| point(rows, 1, 1)),
        1 => (45..50_usize).prop_map(move |width| point(1, 47, width)),
    ]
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
        let (bytes, level) = (|seed, len| random_bytes(seed, len, false), |byte| level(byte, signed));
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
        let pairing = ChannelPairing { input, layout, groups, signed: false };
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
    fn a_convolution_of_bytes_is_exact_however_it_is_split(
        (window, input, output) in byte_geometry(),
        (depth, outputs) in (prop_oneof![11..17_usize, 19..150_usize], 1..150_usize),
        (is_plain, is_extreme, signed_input, signed) in any::<(bool, bool, bool, bool)>(),
        (block_step, pair_step, cells) in (1..11_usize, 1..6_usize, prop_oneof![1..20_usize, Just(9999)]),
        (seed, has_bias, residual, converts) in (0..1000_u64, any::<bool>(), 0..3, any::<bool>()),
        is_reduced: bool,
    ) {
        let outputs = if input.pixels() > 1000 { outputs % 20 + 1 } else { outputs };
        let (input, output) = (ImageShape { channels: depth, ..input }, ImageShape { channels: outputs, ..output });
        let (count, lanes) = (window.taps(), output.blocks() * LANES);
        let bytes = |stream, len| random_bytes(4 * seed + stream, len, is_extreme);
        let (image, weights, zeros) = (bytes(0, input.len(ImageLayout::Plain)), bytes(1, lanes * depth * count), bytes(2, lanes));
        let reduced = |byte| if signed && is_reduced { (byte as i8).clamp(-64, 64) as u8 } else { byte };
        let weights = Vec::from_iter(weights.into_iter().map(reduced));
        let range = if signed { WeightRange::of_signed(&weights) } else { WeightRange::EightBits };
        prop_assert_eq!(range == WeightRange::SevenBits, signed && is_reduced);
        let zero = level(bytes(3, 2)[1], signed_input);
        // These are large enough for some sums to wrap.
        let bias = Vec::from_iter((0..lanes as i32).map(|o| i32::MAX - 1000 * o));
        let added = Vec::from_iter((0..output.len(ImageLayout::Blocked) as i32).map(|at| 7 * at - 99));
        let integers = |values: &[i32]| Vec::from_iter(plain(output, bytemuck::cast_slice(values)).iter().map(|sum| sum.to_bits() as i32));
        let expected = coordinates(output).zip(integers(&added)).map(|([n, o, y, x], added)| {
            let terms = taps(window, input, y, x).into_iter().enumerate().filter_map(|(tap, pixel)| {
                let (pixel, weight) = (pixel?, |c| weights[((o / LANES * depth + c) * count + tap) * LANES + o % LANES]);
                let value = |c| level(image[(n * depth + c) * input.pixels() + pixel], signed_input);
                Some((0..depth).map(|c| (value(c) - zero) * (level(weight(c), signed) - level(zeros[o], signed))).sum::<i32>())
            });
            let sum = (terms.sum::<i32>() + if residual > 0 { added } else { 0 }).wrapping_add(if has_bias { bias[o] } else { 0 });
            if converts { (sum as f32).to_bits() as i32 } else { sum }
        });
        let expected: Vec<i32> = expected.collect();

        let image = Vec::from_iter(image.iter().map(|&byte| level(byte, signed_input) as f32));
        let (layout, image) = if is_plain && input.pixels() == 1 { (ImageLayout::Plain, image) } else { (ImageLayout::Blocked, blocked(input, &image)) };
        let pairing = ChannelPairing { input, layout, groups: 1, signed: signed_input };
        let layer = Convolution { input: pairing.output(), layout, output, window, groups: 1 };
        let zeros = Vec::from_iter(zeros.iter().map(|&zero| level(zero, signed) as f32));
        let epilogue = Epilogue {
            bias: has_bias.then_some(&bias[..]),
            residual: [Residual::None, Residual::Separate(&added[..]), Residual::InOutput][residual as usize],
            activation: if converts { Activation::I32ToF32 } else { Activation::Identity },
        };
        let (pairs, pair_step) = (layer.depth(), layer.depth().min(pair_step * LANES));
        for isa in instruction_sets().into_iter().filter(|isa| isa.has_byte_dot(range)) {
            let [mut quads, mut staged] = [layer.input.len(layout), block_step * pair_step * count * LANES].map(|len| vec![0x7654_3210; len]);
            let mut scratch = vec![f32::NAN; layer.scratch_len()];
            let mut sums = if residual == 2 { added.clone() } else { vec![i32::MIN; added.len()] };
            pairing.run_quads(isa, &image, zero as f32, &mut quads);
            for mut region in layer.region(&mut sums).split(block_step, cells) {
                for first in (0..pairs).step_by(pair_step) {
                    let (blocks, channels) = (region.blocks(), first..pairs.min(first + pair_step));
                    let own = 2 * first..depth.min(2 * channels.end);
                    let panel = |block| &weights[(block * depth + own.start) * count * LANES..][..own.len() * count * LANES];
                    let bytes = Vec::from_iter(blocks.clone().flat_map(panel).copied());
                    let weights = QuantizedWeights { bytes: &bytes, signed, zero_points: &zeros[blocks.start * LANES..], channels: own.len(), taps: count };
                    let panels = BytePanels { weights, blocks, channels };
                    layer.run_bytes(isa, &quads, &panels, &epilogue, (&mut scratch, &mut staged), &mut region);
                }
            }
            prop_assert!(integers(&sums) == expected, "{}", isa.name());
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
