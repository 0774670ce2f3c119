//! The gradient of pooling.

use super::{Block, lanes};
use crate::{Isa, LANES, Pooling, PoolingMode, Window};

impl Pooling {
    /// For one plane. Only a maximum reads `input` and `output`; the first of equals gets all.
    pub fn backward(&self, isa: Isa, [input, output, gradient]: [&[Block]; 3], out: &mut [Block]) {
        let Self { input: from, output: to, window: Window { rows, columns }, mode } = *self;
        out.fill([0.0; LANES]);
        isa.with(
            #[inline(always)]
            move || {
                for y in 0..to.height {
                    for x in 0..to.width {
                        let (down, across) =
                            (rows.inside(y, from.height), columns.inside(x, from.width));
                        let count = match mode {
                            PoolingMode::Average { count_padding: true } => {
                                rows.padded(y, from.height) * columns.padded(x, from.width)
                            }
                            PoolingMode::Average { .. } => down.len() * across.len(),
                            _ => 1,
                        };
                        let (at, share) = (y * to.width + x, 1.0 / count.max(1) as f32);
                        let whole = gradient[at];
                        let mut left = lanes(|l| whole[l] * share);
                        for row in down {
                            for column in across.clone() {
                                let place = rows.position(y, row) * from.width
                                    + columns.position(x, column);
                                let mut given = left;
                                if mode == PoolingMode::Max {
                                    let (own, most) = (input[place], output[at]);
                                    given =
                                        lanes(|l| if own[l] == most[l] { left[l] } else { 0.0 });
                                    left = lanes(|l| left[l] - given[l]);
                                }
                                let held = out[place];
                                out[place] = lanes(|l| held[l] + given[l]);
                            }
                        }
                    }
                }
            },
        );
    }
}
