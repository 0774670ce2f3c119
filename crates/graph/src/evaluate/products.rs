//! Convolution, pooling and matrix multiplication.

use super::Destination;
use super::lines::fold;
use crate::{Binary, Scalar, View, Window1d};

fn coordinates(shape: &[usize]) -> impl Iterator<Item = [usize; 4]> + use<> {
    let [batch, channels, height, width] = shape.try_into().expect("an image has four axes");
    (0..batch * channels * height * width).map(move |i| {
        [
            i / width / height / channels,
            i / width / height % channels,
            i / width % height,
            i % width,
        ]
    })
}

impl Window1d {
    /// How many taps of the window at `at` lie before `limit`, a position that counts the padding.
    fn taps_before(self, at: usize, limit: usize) -> usize {
        limit.saturating_sub(at * self.stride).div_ceil(self.dilation).min(self.size)
    }

    /// The taps of the window at `at` that fall on the input, each with its position there.
    fn taps(self, at: usize, extent: usize) -> impl Iterator<Item = (usize, usize)> + Clone {
        let taps = self.taps_before(at, self.pads[0])..self.taps_before(at, self.pads[0] + extent);
        taps.map(move |tap| (tap, at * self.stride + tap * self.dilation - self.pads[0]))
    }
}

/// The taps of the window at `(y, x)` that fall on an image of `shape`, each with its pixel.
fn taps_under(
    [rows, columns]: [Window1d; 2],
    shape: &[usize],
    (y, x): (usize, usize),
) -> impl Iterator<Item = (usize, usize)> + Clone + use<> {
    let (height, width) = (shape[2], shape[3]);
    rows.taps(y, height).flat_map(move |(row_tap, row)| {
        let taps = columns.taps(x, width);
        taps.map(move |(tap, column)| (row_tap * columns.size + tap, row * width + column))
    })
}

fn dot(start: Scalar, pairs: impl Iterator<Item = (Scalar, Scalar)>) -> Scalar {
    fold(Binary::Add, start, pairs.map(|(a, b)| fold(Binary::Mul, a, [b].into_iter())))
}

/// The bias that is added to each sum, and the zero points of the weights and the image.
#[derive(Default)]
pub(super) struct Offsets<'a> {
    pub bias: Option<View<'a>>,
    pub weights: Option<View<'a>>,
    pub image: Option<View<'a>>,
}

pub(super) fn convolve(
    (window, groups, axis): ([Window1d; 2], usize, usize),
    image: View,
    weights: View,
    offsets: Offsets,
    out: &mut Destination,
) {
    let less = |value: Scalar, zero: Option<View>, index| {
        zero.map_or(value, |zero| Scalar::Int(value.whole() - zero.get(index).whole()))
    };
    let (outputs, depth) = (out.shape[1], image.shape[1] / groups);
    let (taps, pixels) = (window[0].size * window[1].size, image.shape[2] * image.shape[3]);
    let (output_stride, stride) = if axis == 0 { (depth * taps, 1) } else { (1, outputs) };
    out.fill(coordinates(out.shape).map(|[n, o, y, x]| {
        let first = n * image.shape[1] + o / (outputs / groups) * depth;
        let pairs = taps_under(window, image.shape, (y, x)).flat_map(|(tap, pixel)| {
            (0..depth).map(move |c| {
                let weight = weights.get(o * output_stride + (c * taps + tap) * stride);
                let element = image.get((first + c) * pixels + pixel);
                (less(element, offsets.image, 0), less(weight, offsets.weights, o))
            })
        });
        dot(offsets.bias.map_or(Scalar::Int(0), |bias| bias.get(o)), pairs)
    }));
}

pub(super) fn col2im(window: [Window1d; 2], x: View, out: &mut Destination) {
    let (taps, pixels) = (window[0].size * window[1].size, out.shape[2] * out.shape[3]);
    let (rows, columns) = (x.shape[2], x.shape[3]);
    out.bytes.fill(0);
    for [n, c, y, column] in coordinates(&[out.shape[0], out.shape[1], rows, columns]) {
        let plane = n * out.shape[1] + c;
        for (tap, pixel) in taps_under(window, out.shape, (y, column)) {
            let term = x.get(((plane * taps + tap) * rows + y) * columns + column);
            let to = plane * pixels + pixel;
            out.set(to, fold(Binary::Add, out.get(to), [term].into_iter()));
        }
    }
}

pub(super) fn pool(
    window: [Window1d; 2],
    average: Option<bool>,
    image: View,
    out: &mut Destination,
) {
    let &[_, channels, height, width] = image.shape else { unreachable!("an image has four axes") };
    let padded = |window_1d: Window1d, at, extent| {
        window_1d.taps_before(at, window_1d.pads[0] + extent + window_1d.pads[1])
    };
    out.fill(coordinates(out.shape).map(|[n, c, y, x]| {
        let plane = (n * channels + c) * height * width;
        let values =
            taps_under(window, image.shape, (y, x)).map(|(_, pixel)| image.get(plane + pixel));
        let count = match average {
            None => return fold(Binary::Max, image.dtype.range()[0], values),
            Some(true) => padded(window[0], y, height) * padded(window[1], x, width),
            Some(false) => values.clone().count(),
        };
        (values.map(Scalar::real).sum::<f64>() / count.max(1) as f64).into()
    }));
}

pub(super) fn multiply(a: View, b: View, out: &mut Destination) {
    let (m, k, n) = (a.shape[1], a.shape[2], b.shape[2]);
    out.fill((0..a.shape[0] * m * n).map(|index| {
        let (row, column) = (index / n, index % n);
        let pairs = (0..k).map(|i| (a.get(row * k + i), b.get((row / m * k + i) * n + column)));
        dot(Scalar::Int(0), pairs)
    }));
}
