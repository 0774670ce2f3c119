use cloister_kernels::{
    Affine, Attention, AttentionInputs, AttentionMask, LANES, LayerNorm, StridedBatch,
};

use super::*;

proptest! {
    #![proptest_config(config())]

    #[test]
    fn attention_matches_the_reference(
        (heads, rows, depth) in (1..3_usize, 1..50_usize, 1..20_usize),
        (length, width) in (1..70_usize, 1..36_usize),
        (masked, shifted) in (any::<bool>(), 0..3_usize),
    ) {
        // Queries are `[row][head][depth]` and keys `[position][head][depth]`, as a layer leaves them.
        let [queries, keys, values, shifts] =
            [(1, rows * depth), (2, length * depth), (3, length * width), (4, length)].map(|(seed, len)| noise(seed, heads * len));
        let offsets = noise(5, rows * length);
        // The first query sees no key.
        let mask = Vec::from_iter((0..rows * length).map(|at| u8::from(at % length < at / length)));
        let stack = |strides: [usize; 3]| StridedBatch::new(&[heads, 2, 2], 0, &strides.map(|stride| stride as isize)).unwrap();
        let attention = Attention {
            queries: stack([depth, heads * depth, 1]),
            keys: stack([depth, 1, heads * depth]),
            values: stack([length * width, width, 1]),
            query_len: rows, head_dim: depth, key_len: length, value_dim: width,
            scale: 0.7,
            mask: masked.then_some(AttentionMask { layout: stack([0, length, 1]), when: false, value: f32::NEG_INFINITY }),
            biases: [(shifted > 0).then_some(stack([length, 0, 1])), (shifted > 1).then_some(stack([0, length, 1]))],
            nan_to_zero: true,
        };
        let mut expected = Vec::new();
        for (head, row) in (0..heads * rows).map(|at| (at / rows, at % rows)) {
            let power = |at: usize| {
                let terms = (0..depth).map(|k| f64::from(queries[(row * heads + head) * depth + k]) * f64::from(keys[(at * heads + head) * depth + k]));
                let shift: f32 = [shifts[head * length + at], offsets[row * length + at]][..shifted].iter().sum();
                if masked && at >= row { 0.0 } else { (0.7 * terms.sum::<f64>() + f64::from(shift)).exp() }
            };
            let powers = Vec::from_iter((0..length).map(power));
            let total = powers.iter().sum::<f64>().max(f64::MIN_POSITIVE);
            let term = |at: usize, column: usize| powers[at] / total * f64::from(values[(head * length + at) * width + column]);
            expected.extend((0..width).map(|column| (0..length).map(|at| term(at, column)).sum::<f64>()));
        }
        for isa in instruction_sets() {
            let [mut scratch, mut found] = [attention.scratch_len(), expected.len()].map(|len| vec![f32::NAN; len]);
            let operands = AttentionInputs { queries: &queries, keys: &keys, values: &values, mask: &mask, biases: [&shifts, &offsets] };
            for (head, found) in found.chunks_mut(rows * width).enumerate() {
                attention.run(isa, operands, head, &mut scratch, found);
            }
            assert_close(isa, &found, &expected);
        }
    }

    #[test]
    fn normalization_matches_the_reference(
        (lines, extent) in prop_oneof![(1..6_usize, 1..1200_usize), (1..20_usize, 1..40_usize)],
        (subtracts_mean, scaled, shifted, in_place) in any::<(bool, bool, bool, bool)>(),
    ) {
        let (values, scales, shifts) = (noise(1, lines * extent), noise(2, extent), noise(3, extent));
        let mut expected = Vec::new();
        for line in values.chunks(extent) {
            let mean = |term: &dyn Fn(f64) -> f64| line.iter().map(|&x| term(x.into())).sum::<f64>() / extent as f64;
            let centre = if subtracts_mean { mean(&|x| x) } else { 0.0 };
            let deviation = (mean(&|x| (x - centre).powi(2)) + 0.01).sqrt();
            expected.extend((0..extent).map(|at| {
                let (scale, shift) = (if scaled { scales[at] } else { 1.0 }, if shifted { shifts[at] } else { 0.0 });
                (f64::from(line[at]) - centre) / deviation * f64::from(scale) + f64::from(shift)
            }));
        }
        for isa in instruction_sets() {
            let (mut found, lists) = (if in_place { values.clone() } else { vec![f32::NAN; values.len()] }, [scaled.then_some(&scales[..]), shifted.then_some(&shifts[..])]);
            LayerNorm { extent, subtracts_mean, epsilon: 0.01 }.run(isa, lists, (!in_place).then_some(&values[..]), &mut found);
            assert_close(isa, &found, &expected);
        }
    }

    #[test]
    fn a_scale_and_a_shift_match_the_reference(
        (_, image, _) in geometry(),
        (channels, in_place) in (1..40_usize, any::<bool>()),
        activation in prop::sample::select(ACTIVATIONS),
    ) {
        let image = ImageShape { channels, ..image };
        let [values, scales, shifts] = [(1, image.len(ImageLayout::Plain)), (2, 48), (3, 48)].map(|(seed, len)| noise(seed, len));
        let element = |([_, c, ..], &x): ([usize; 4], &f32)| activate(activation, f64::from(x) * f64::from(scales[c]) + f64::from(shifts[c]));
        let (expected, input) = (Vec::from_iter(coordinates(image).zip(&values).map(element)), blocked(image, &values));
        for isa in instruction_sets() {
            let (mut found, len) = (if in_place { input.clone() } else { vec![f32::NAN; input.len()] }, 2 * image.plane_stride() * LANES);
            for (nth, (input, found)) in input.chunks(len).zip(found.chunks_mut(len)).enumerate() {
                Affine { image, activation }.run(isa, [&scales, &shifts], (2 * nth, (!in_place).then_some(input)), found);
            }
            assert_close(isa, &plain(image, &found), &expected);
        }
    }
}
