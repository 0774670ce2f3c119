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
    pub fn new(
        lookup: &'a Lookup,
        reads: Reads<'a>,
        decoy: &'a mut [u8],
        out: &'a mut [u8],
    ) -> Self {
        let (dtype, shape) = &lookup.indices;
        let indices =
            View { dtype: *dtype, shape, bytes: reads.bytes(0).expect("a look-up has indices") };
        Self { indices, decoy, out }
    }

    /// A bad index takes the first row in the scan, which goes on as for a good one.
    pub fn fault(&self, lookup: &Lookup) -> Option<Fault> {
        self.indices.values().fold(None, |fault, index| fault.or(index.index(lookup.rows).err()))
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
    for start in (0..rows).step_by(part_rows.max(1)) {
        let count = part_rows.min(rows - start);
        let part = table.fetch(start * row_bytes..(start + count) * row_bytes)?;
        for Seeker { indices, decoy, out } in &mut *seekers {
            for (index, wanted) in indices.values().zip(out.chunks_mut(row_bytes)) {
                let row = index.index(rows).unwrap_or(0).wrapping_sub(start);
                let to = select_unpredictable(row < count, wanted, &mut decoy[..row_bytes]);
                to.copy_from_slice(&part[row.min(count - 1) * row_bytes..][..row_bytes]);
            }
        }
    }
    Ok(())
}
