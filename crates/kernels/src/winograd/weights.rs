//! Winograd's transform of weights, one row of points at a time.

// Constant indices keep the vectors in registers.
#![allow(clippy::needless_range_loop)]

use std::ops::Range;

use super::formulas::{NODES, weight};
use super::parts::{FilterPart, points, with_taps};
use super::transforms::gather;
use super::{INPUT_SIDE, Winograd};
use crate::LANES;
use crate::channels::lane_mask;
use crate::simd::{Block, Kernel, Simd};

/// Transforms one part of the filters, for one row of its points.
pub(super) struct WeightTransform<'a> {
    pub winograd: &'a Winograd,
    /// The weights of `panels` blocks of outputs, from `block` on.
    pub raw: &'a [Block],
    pub block: usize,
    pub panels: usize,
    /// Channels of the layer's input.
    pub channels: Range<usize>,
    /// Along the rows and along the columns.
    pub part: [FilterPart; 2],
    pub row: usize,
    pub out: &'a mut [Block],
}

impl WeightTransform<'_> {
    #[inline(always)]
    pub fn launch<S: Simd>(self, s: S) {
        // The first and the last row of points are the first and the last row of taps.
        let rows = if self.row == 0 || self.row == INPUT_SIDE - 1 { 1 } else { self.part[0].taps };
        with_taps!((ROWS, COLUMNS) = (rows, self.part[1].taps), {
            s.run(SizedWeightTransform::<ROWS, COLUMNS>(self))
        });
    }
}

struct SizedWeightTransform<'a, const ROWS: usize, const COLUMNS: usize>(WeightTransform<'a>);

impl<const ROWS: usize, const COLUMNS: usize> Kernel for SizedWeightTransform<'_, ROWS, COLUMNS> {
    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let WeightTransform { winograd, raw, block, panels, channels, part, row, out } = self.0;
        let (window, depth) = (winograd.layer.window, winograd.layer.depth());
        let (taps, panel_len) = (window.taps(), winograd.weight_panel_stride() / LANES);
        let [down, across] = [window.rows.stride * window.columns.size, window.columns.stride];
        let first_tap = part[0].first_tap * window.columns.size + part[1].first_tap;
        let (first_tap, node) = match row {
            0 => (first_tap, 1.0),
            1..5 => (first_tap, NODES[row]),
            _ => (first_tap + 2 * down, 1.0),
        };
        assert!(first_tap + (ROWS - 1) * down + (COLUMNS - 1) * across < taps);
        let (columns, point) = (points(COLUMNS), panels * panel_len);
        let is_shared = winograd.shares_blocks();
        let (mut group, mut channel) = (channels.start / depth * depth, channels.start);
        while channel < channels.end {
            let count = channels.end.min(group + depth) - channel;
            // Only the lanes of the channels' own group keep their weights.
            let lane = |output: usize| output.saturating_sub(block * LANES).min(LANES);
            let mut own = [0.0; LANES];
            s.store(lane_mask(s, lane(group), lane(group + depth)), &mut own);
            for panel in 0..panels {
                let filters = &raw[(panel * depth + channel - group) * taps..][..count * taps];
                let out = &mut out[panel * panel_len + channel - channels.start..];
                let out = &mut out[..(columns.len() - 1) * point + count];
                let mut tops = [filters.as_ptr(); COLUMNS];
                for column in 0..COLUMNS {
                    tops[column] = tops[column].wrapping_add(first_tap + column * across);
                }
                for index in 0..count {
                    let mut half = [s.splat(0.0); COLUMNS];
                    for column in 0..COLUMNS {
                        // SAFETY: the part's last tap lies within the filter.
                        let line = gather(s, |row| unsafe { &*tops[column].add(row * down) });
                        tops[column] = tops[column].wrapping_add(taps);
                        half[column] = weight::<S, ROWS>(s, node, line);
                    }
                    if is_shared {
                        for column in 0..COLUMNS {
                            half[column] = s.mul(half[column], s.load(&own));
                        }
                    }
                    for column in columns.clone() {
                        let value = match column {
                            0 => half[0],
                            1..5 => weight(s, NODES[column], half),
                            _ => half[COLUMNS - 1],
                        };
                        let at = (column - columns.start) * point + index;
                        // SAFETY: `out` reaches the last channel of the last column.
                        s.store(value, unsafe { out.get_unchecked_mut(at) });
                    }
                }
            }
            (group, channel) = (group + depth, channel + count);
        }
    }
}
