//! Gathers rows of a stored table, without revealing which.
//!
//! The whole table is scanned, because reading only the wanted rows would show the host the
//! indices. For each part of the table, one row is copied for every index: to a decoy buffer, if
//! the wanted row is in another part. So the time between reads does not show the indices either.

use std::hint::select_unpredictable;

use cloister_graph::{Fault, View};

use super::buffers::StepInputs;
use super::weights::WeightStream;
use crate::Error;
use crate::step::Lookup;

/// One request's buffers in a scan.
pub(super) struct LookupRequest<'a> {
    indices: View<'a>,
    decoy: &'a mut [u8],
    out: &'a mut [u8],
}

impl<'a> LookupRequest<'a> {
    pub fn new(
        lookup: &'a Lookup,
        reads: StepInputs<'a>,
        decoy: &'a mut [u8],
        out: &'a mut [u8],
    ) -> Self {
        let (dtype, shape) = &lookup.indices;
        let indices =
            View { dtype: *dtype, shape, bytes: reads.bytes(0).expect("a look-up has indices") };
        Self { indices, decoy, out }
    }

    /// The first index that is out of range. The scan treats it as index zero, and goes on.
    pub fn fault(&self, lookup: &Lookup) -> Option<Fault> {
        self.indices.values().fold(None, |fault, index| fault.or(index.index(lookup.rows).err()))
    }
}

/// Reads `table` in parts of `part_rows` rows, and serves all `requests` from each part.
pub(super) fn scan(
    lookup: &Lookup,
    mut table: WeightStream,
    part_rows: usize,
    requests: &mut [LookupRequest],
) -> Result<(), Error> {
    let Lookup { rows, row_bytes, .. } = *lookup;
    let part_rows = if table.is_resident() { rows } else { part_rows };
    for start in (0..rows).step_by(part_rows.max(1)) {
        let count = part_rows.min(rows - start);
        let part = table.fetch(start * row_bytes..(start + count) * row_bytes)?;
        for LookupRequest { indices, decoy, out } in &mut *requests {
            for (index, wanted) in indices.values().zip(out.chunks_mut(row_bytes)) {
                let row = index.index(rows).unwrap_or(0).wrapping_sub(start);
                let to = select_unpredictable(row < count, wanted, &mut decoy[..row_bytes]);
                to.copy_from_slice(&part[row.min(count - 1) * row_bytes..][..row_bytes]);
            }
        }
    }
    Ok(())
}
