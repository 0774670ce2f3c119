//! Turns a shard of a matrix into the panels of `float32` that a product reads.

use bytemuck::cast_slice;
use cloister_graph::BlockFormat;
use cloister_kernels::{LANES, StridedLoop};

use super::Pass;
use crate::program::Action;

/// A matrix is transposed in parts of this depth, which is a whole number of blocks in any format.
const PART_DEPTH: usize = 256;
const PAIR: usize = BlockFormat::PANEL_ROWS;

impl Pass<'_> {
    pub(super) fn unpack(
        &mut self,
        action: &Action,
        (outputs, transposes): (usize, bool),
        out: &mut [f32],
        weights: &[f32],
    ) {
        let parameter =
            &self.network.parameters[self.network.weights(action.value).expect("it has weights")];
        let (depth, format) = (parameter.depth, parameter.packed_as());
        // The bytes of a stored panel, from some depth on.
        let stored = |format: BlockFormat, pair: usize, from: usize| {
            &cast_slice::<f32, u8>(weights)
                [pair * format.panel_bytes(depth) + format.panel_bytes(from)..]
        };
        if let (Some(format), false) = (format, transposes) {
            return self.in_parts(out, (PAIR * depth, PAIR * depth), |pair, out| {
                format.dequantize_panel(
                    stored(format, pair, 0),
                    out.split_at_mut(LANES * depth).into(),
                );
            });
        }
        let step = format.map_or(PAIR, BlockFormat::block_len).max(4 * LANES);
        self.in_parts(out, (step * outputs, step * outputs), |part, out| {
            let (from, mut buffer) = (part * step, [[0.0; PART_DEPTH * LANES]; 2]);
            let (len, blocks) = (step.min(depth - from) * LANES, out.len() / (outputs * LANES));
            let [source, panel] = [LANES * LANES, outputs * LANES].map(|it| it as isize);
            let transposition = StridedLoop::new(
                &[blocks, LANES, LANES],
                (0, &[source, 1, LANES as isize]),
                (0, &[panel, LANES as isize, 1]),
            );
            for index in 0..outputs / LANES {
                let values = match format {
                    Some(format) if index % 2 == 0 => {
                        let halves = buffer.each_mut().map(|half| &mut half[..len]);
                        format.dequantize_panel(stored(format, index / 2, from), halves);
                        &buffer[0][..]
                    }
                    Some(_) => &buffer[1],
                    None if len == blocks * LANES * LANES => {
                        &weights[(index * depth + from) * LANES..]
                    }
                    None => {
                        buffer[0][..len]
                            .copy_from_slice(&weights[(index * depth + from) * LANES..][..len]);
                        &buffer[0]
                    }
                };
                transposition.copy(values, &mut out[index * LANES * LANES..]);
            }
        });
    }
}
