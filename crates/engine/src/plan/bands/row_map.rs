//! Which rows of an operand each row of an output is computed from.

use std::ops::Range;

use cloister_kernels::WindowAxis;

use crate::resampling::ResamplingTable;

/// As the output rows go down, neither end of their input rows moves up.
#[derive(Clone, Copy)]
pub(super) enum RowMap<'a> {
    /// A window slides down the input, and gives an output row at each place.
    Window(WindowAxis),
    /// A window slides down the output, and takes an input row at each place.
    Transposed(WindowAxis),
    Table(&'a ResamplingTable),
}

/// The transposed window that gives `times` output rows for each input row.
pub(super) fn repetition(times: usize) -> WindowAxis {
    WindowAxis { size: times, stride: times, ..WindowAxis::POINT }
}

impl RowMap<'_> {
    /// The rows that `outputs` are computed from, in an input of `height` rows.
    pub fn inputs(self, outputs: &Range<usize>, height: usize) -> Range<usize> {
        match self {
            Self::Window(axis @ WindowAxis { stride, pad_before, .. }) => {
                let end = (outputs.end - 1) * stride + axis.dilated_size();
                let start = (outputs.start * stride).saturating_sub(pad_before);
                start..end.saturating_sub(pad_before).min(height)
            }
            // A row that no window reaches still gets the nearest input row above it.
            Self::Transposed(axis @ WindowAxis { stride, pad_before, .. }) => {
                let start = (outputs.start + pad_before).saturating_sub(overlap(axis)) / stride;
                start.min(height - 1)..(outputs.end + pad_before).div_ceil(stride).min(height)
            }
            Self::Table(table) => table.inputs(outputs),
        }
    }

    /// The number of input rows for a band of `outputs` rows, far from the image's edges.
    pub fn band_inputs(self, outputs: usize) -> usize {
        match self {
            Self::Window(axis) => (outputs - 1) * axis.stride + axis.dilated_size(),
            Self::Transposed(axis) => (outputs - 1 + overlap(axis)).div_ceil(axis.stride) + 1,
            Self::Table(table) => {
                let start = table.to().saturating_sub(outputs) / 2;
                table.inputs(&(start..table.to().min(start + outputs))).len()
            }
        }
    }

    /// The number of those that the band before it did not need.
    pub fn advance(self, outputs: usize) -> usize {
        match self {
            Self::Window(axis) => outputs * axis.stride,
            Self::Transposed(axis) => outputs.div_ceil(axis.stride),
            Self::Table(table) => (outputs * table.from).div_ceil(table.to()),
        }
    }
}

/// The rows that two neighbouring windows share.
fn overlap(axis: WindowAxis) -> usize {
    axis.dilated_size().saturating_sub(axis.stride)
}
