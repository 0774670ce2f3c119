//! The messages between workers.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::program::Exchange;
use crate::{Error, Ring, Worker};

/// `share` has this worker's examples. [`Exchange::Send`] has its tile in `read`, and all others in
/// `written`.
pub(crate) fn exchange(
    message: Exchange,
    (ring, Worker { rank, count }, share): (&mut dyn Ring, Worker, &Range<usize>),
    written: &mut [f32],
    read: &[f32],
) -> Result<(), Error> {
    match message {
        Exchange::Send => return ring.send(cast_slice(read)),
        Exchange::Receive => return ring.receive(cast_slice_mut(written)),
        Exchange::AllGather(each) => {
            if rank > 0 {
                ring.receive(cast_slice_mut(&mut written[..share.start * each]))?;
            }
            if rank + 1 < count {
                ring.send(cast_slice(&written[..share.end * each]))?;
            }
        }
        Exchange::Broadcast => {}
    }
    if rank + 1 < count {
        ring.receive(cast_slice_mut(written))?;
    }
    if rank + 2 != count {
        ring.send(cast_slice(written))?;
    }
    Ok(())
}
