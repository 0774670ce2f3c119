//! Rows of a stored table.
//!
//! The whole table is scanned, because reading only the wanted rows would show the host the indices.
//! Each part copies a row for every index, to a decoy if it is not there, so that the time between
//! reads does not show them either.

use std::hint::select_unpredictable;

use cloister_graph::{Fault, View};

use super::steps::Reads;
use super::weights::Stream;
use crate::Error;
use crate::step::Lookup;

/// One request's part in a scan.
pub(super) struct Seeker<'a> {
    indices: View<'a>,
    decoy: &'a mut [u8],
    out: &'a mut [u8],
}

impl<'a> Seeker<'a> {
    /// Checks the indices first: stopping halfway through the table would place the bad one.
    pub fn new(
        lookup: &'a Lookup,
        reads: Reads<'a>,
        decoy: &'a mut [u8],
        out: &'a mut [u8],
    ) -> Result<Self, Fault> {
        let (dtype, shape) = &lookup.indices;
        let indices =
            View { dtype: *dtype, shape, bytes: reads.bytes(0).expect("a look-up has indices") };
        indices.values().try_for_each(|index| index.index(lookup.rows).map(drop))?;
        Ok(Self { indices, decoy, out })
    }
}

pub(super) fn scan(
    lookup: &Lookup,
    mut table: Stream,
    part_rows: usize,
    seekers: &mut [Seeker],
) -> Result<(), Error> {
    let Lookup { rows, row_bytes, .. } = *lookup;
    let part_rows = if table.is_resident() { rows } else { part_rows };
    for start in (0..rows).step_by(part_rows) {
        let count = part_rows.min(rows - start);
        let part = table.fetch(start * row_bytes..(start + count) * row_bytes)?;
        for Seeker { indices, decoy, out } in &mut *seekers {
            for (index, wanted) in indices.values().zip(out.chunks_mut(row_bytes)) {
                let row = index.index(rows).expect("the indices were checked").wrapping_sub(start);
                let to = select_unpredictable(row < count, wanted, &mut decoy[..row_bytes]);
                to.copy_from_slice(&part[row.min(count - 1) * row_bytes..][..row_bytes]);
            }
        }
    }
    Ok(())
}
