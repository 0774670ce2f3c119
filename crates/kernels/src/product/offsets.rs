//! The table that places a band of output pixels.
//!
//! Row 0 has each pixel's offset in the output. Row `1 + t` has the offset of the input pixel
//! under tap `t`, or [`PADDING`]. All offsets are those of channel 0.

use std::ops::Range;

use super::Convolution;
use crate::{LANES, Layout};

pub(super) const PADDING: u32 = u32::MAX;

pub(super) fn len(layer: &Convolution, pixels: usize) -> usize {
    pixels * (1 + layer.window.taps())
}

/// Fills `table` for `band`, a range of the pixels of all output images in turn.
pub(super) fn fill(layer: &Convolution, band: Range<usize>, table: &mut [u32]) {
    let Convolution { input, output, window, .. } = layer;
    let (from, to) = (input.strides(layer.layout), output.strides(Layout::Blocked));
    let mut done = 0;
    while done < band.len() {
        // The part of the band that lies in one output row.
        let pixel = band.start + done;
        let (image, y) = (pixel / output.pixels(), pixel % output.pixels() / output.width);
        let left = pixel % output.width;
        let run = (output.width - left).min(band.len() - done);
        let mut rows = table.chunks_exact_mut(band.len()).map(|row| &mut row[done..done + run]);
        let mut next_row = || rows.next().expect("a row for each tap").iter_mut().zip(left..);

        for (entry, x) in next_row() {
            *entry = (image * to.image + (y * output.width + x) * LANES) as u32;
        }
        for row in (0..window.rows.size).map(|tap| window.rows.position(y, tap)) {
            for tap in 0..window.columns.size {
                for (entry, x) in next_row() {
                    let column = window.columns.position(x, tap);
                    *entry = if row < input.height && column < input.width {
                        (image * from.image + (row * input.width + column) * from.pixel) as u32
                    } else {
                        PADDING
                    };
                }
            }
        }
        done += run;
    }
}
