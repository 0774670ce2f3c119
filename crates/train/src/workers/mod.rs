//! A run that several workers share: how they find each other, recover from a lost one, and end.
//!
//! A worker joins the ring, agrees with the others on a checkpoint, and takes steps. When the ring
//! breaks, it goes back to its last checkpoint and joins again.

mod agreement;
mod links;
mod meeting;
mod peers;

use crate::results::Results;
use crate::{Error, Ring, Trainer, Worker};

pub(crate) use links::Links;
pub use peers::Peers;

/// A killed worker can be this many checkpoints behind the others: one that it had yet to save, and
/// one that had yet to reach the disk.
const CHECKPOINTS_IN_FLIGHT: u64 = 2;

/// Takes the remaining steps with the other workers, and writes the results.
///
/// No exchange of messages can make all workers sure that all have finished. So near the end, a
/// worker waits for the others only for a while, and then goes on without them.
pub(crate) fn train(
    mut trainer: Trainer,
    mut links: Links,
    results: &Results,
) -> Result<Trainer, Error> {
    let worker = trainer.worker;
    loop {
        let [done, steps] = trainer.report().steps;
        if done == steps {
            break;
        }
        let in_flight = CHECKPOINTS_IN_FLIGHT.saturating_mul(trainer.host.mirror_every);
        if !links.join(done > 0 && steps - done <= in_flight) {
            tracing::warn!("the other workers may have finished; taking the last steps alone");
            trainer = trainer.reload(Worker::ALONE)?;
            results.take_steps(&mut trainer, None)?;
            break;
        }
        let outcome = match agreement::share_checkpoint(&mut trainer, &mut links) {
            Ok(has_received) => {
                if has_received {
                    trainer = trainer.reload(worker)?;
                }
                agreement::confirm_position(worker, trainer.position(), &mut links)
                    .and_then(|()| results.take_steps(&mut trainer, Some(&mut links)))
            }
            Err(error) => Err(error),
        };
        if is_broken(outcome, &mut links)? {
            trainer = trainer.reload(worker)?;
        }
    }
    results.save(&mut trainer)?;
    finish(&mut trainer, &mut links, results)?;
    Ok(trainer)
}

/// Stays until all workers have their results, and gives the last checkpoint to any that lacks it.
fn finish(trainer: &mut Trainer, links: &mut Links, results: &Results) -> Result<(), Error> {
    let worker = links.worker();
    if worker.rank == 0 {
        results.upload()?;
    }
    let mut is_done = links.is_joined() && !is_broken(leave_together(worker, links), links)?;
    // The worker that was lost may be the first.
    if !is_done && worker.rank > 0 {
        results.upload()?;
    }
    while !is_done {
        if trainer.worker != worker || !links.join(true) {
            tracing::warn!("this worker has its results, and stops waiting for the others");
            break;
        }
        let outcome = agreement::share_checkpoint(trainer, links)
            .and_then(|_| agreement::confirm_position(worker, trainer.position(), links))
            .and_then(|()| leave_together(worker, links));
        is_done = !is_broken(outcome, links)?;
    }
    Ok(())
}

fn leave_together(worker: Worker, ring: &mut dyn Ring) -> Result<(), Error> {
    agreement::barrier(worker, ring)?;
    // The first worker is the last to pass a barrier. The others wait until it hangs up.
    if worker.rank > 0 {
        let _ = ring.receive(&mut [0]);
    }
    Ok(())
}

/// Leaves the ring if `outcome` is the loss of a peer, and passes on any other error.
fn is_broken(outcome: Result<(), Error>, links: &mut Links) -> Result<bool, Error> {
    match outcome {
        Err(Error::PeerLost(cause)) => {
            tracing::warn!("{cause}; connecting again");
            links.leave();
            Ok(true)
        }
        other => other.map(|()| false),
    }
}
