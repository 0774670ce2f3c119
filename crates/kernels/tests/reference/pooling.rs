use cloister_kernels::{Pooling, PoolingMode};

use super::*;

fn reference(layer: &Pooling, values: &[f32]) -> Vec<f64> {
    let Pooling { input, output, window, mode } = *layer;
    let element = |[n, c, y, x]: [usize; 4]| {
        let plane = &values[(n * input.channels + c) * input.pixels()..];
        let under = taps(window, input, y, x).into_iter().flatten();
        let under: Vec<f64> = under.map(|pixel| plane[pixel].into()).collect();
        match mode {
            PoolingMode::Max => under.into_iter().fold(f64::NEG_INFINITY, f64::max),
            PoolingMode::Sum => under.iter().sum(),
            PoolingMode::Average { count_padding } => {
                let count = if count_padding { window.taps() } else { under.len().max(1) };
                under.iter().sum::<f64>() / count as f64
            }
        }
    };
    coordinates(output).map(element).collect()
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn matches_the_reference(
        (window, input, output) in geometry(),
        channels in 1..40_usize,
        mode in prop_oneof![
            Just(PoolingMode::Max),
            Just(PoolingMode::Sum),
            any::<bool>().prop_map(|count_padding| PoolingMode::Average { count_padding }),
        ],
    ) {
        let (input, output) = (ImageShape { channels, ..input }, ImageShape { channels, ..output });
        let layer = Pooling { input, output, window, mode };
        let values = noise(1, input.len(ImageLayout::Plain));
        for isa in instruction_sets() {
            let mut found = vec![f32::NAN; output.len(ImageLayout::Blocked)];
            layer.run(isa, &blocked(input, &values), &mut found);
            assert_close(isa, &plain(output, &found), &reference(&layer, &values));
        }
    }
}
