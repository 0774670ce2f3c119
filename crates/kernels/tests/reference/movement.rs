use cloister_kernels::{ChannelCopy, LANES, StridedLoop, Upsampling};

use super::*;

proptest! {
    #![proptest_config(config())]

    #[test]
    fn a_copy_transposes_any_axes(
        shape in [1..4_usize, 1..22_usize, 1..22_usize],
        order in Just(vec![0, 1, 2]).prop_shuffle(),
    ) {
        let (values, own) = (noise(1, shape.iter().product()), [shape[1] * shape[2], shape[2], 1]);
        let [lens, moved] = [shape, own].map(|list| [0, 1, 2].map(|axis| list[order[axis]]));
        let plain = [lens[1] * lens[2], lens[2], 1];
        let source = |at: usize| (0..3).map(|axis| at / plain[axis] % lens[axis] * moved[axis]).sum::<usize>();
        let [from, to] = [moved, plain].map(|strides| strides.map(|stride| stride as isize));
        let mut found = vec![f32::NAN; values.len()];
        StridedLoop::new(&lens, (0, &from), (0, &to)).copy(&values, &mut found);
        prop_assert_eq!(found, Vec::from_iter((0..values.len()).map(|at| values[source(at)])));
    }

    #[test]
    fn layouts_convert_both_ways((_, image, _) in geometry(), channels in 1..40_usize) {
        let image = ImageShape { channels, ..image };
        let values = noise(1, image.len(ImageLayout::Plain));
        let found = blocked(image, &values);
        for ([n, c, y, x], &value) in coordinates(image).zip(&values) {
            let pixel = (n * image.blocks() + c / LANES) * image.plane_stride() + y * image.width + x;
            prop_assert_eq!(found[pixel * LANES + c % LANES], value);
        }
        prop_assert_eq!(plain(image, &found), values);
    }

    #[test]
    fn ranges_of_channels_are_joined(
        (_, image, _) in geometry(),
        ranges in prop::collection::vec((0..35_usize, 1..35_usize), 1..4),
    ) {
        let source = ImageShape { channels: ranges.iter().map(|(first, count)| first + count).max().unwrap(), ..image };
        let picked = Vec::from_iter(ranges.iter().flat_map(|&(first, count)| first..first + count));
        let target = ImageShape { channels: picked.len(), ..image };
        let values = noise(1, source.len(ImageLayout::Plain));
        let element = |[n, c, y, x]: [usize; 4]| values[(n * source.channels + picked[c]) * image.pixels() + y * image.width + x];
        let (expected, input) = (Vec::from_iter(coordinates(target).map(element)), blocked(source, &values));
        for isa in instruction_sets() {
            let (mut found, mut start) = (vec![f32::NAN; target.len(ImageLayout::Blocked)], 0);
            for &(first, count) in &ranges {
                ChannelCopy { source: (source, first), target: (target, start), count }.run(isa, &input, &mut found);
                start += count;
            }
            prop_assert_eq!(&plain(target, &found), &expected);
        }
    }

    #[test]
    fn upsampling_repeats_pixels((_, image, _) in geometry(), channels in 1..20_usize, factors in [1..4_usize, 1..4_usize], skipped in 0..3_usize) {
        let (input, skipped) = (ImageShape { channels, ..image }, skipped % factors[0]);
        let output = ImageShape { height: input.height * factors[0] - skipped, width: input.width * factors[1], ..input };
        let values = noise(1, input.len(ImageLayout::Plain));
        let element = |[n, c, y, x]: [usize; 4]| values[(n * channels + c) * input.pixels() + (y + skipped) / factors[0] * input.width + x / factors[1]];
        let mut found = vec![f32::NAN; output.len(ImageLayout::Blocked)];
        Upsampling { input, output, factors, skipped }.run(&blocked(input, &values), &mut found);
        prop_assert_eq!(plain(output, &found), Vec::from_iter(coordinates(output).map(element)));
    }
}
