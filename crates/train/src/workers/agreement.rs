//! How the workers come to hold the same checkpoint.
//!
//! The state after a step is the same in every worker, and in every repetition of the run. So two
//! neighbours at the same position can only exchange the right sums, however the host has wired
//! them, and whichever checkpoints it has handed them.

use zeroize::Zeroizing;

use crate::{Error, Ring, Trainer, Worker};

/// The most bytes of a checkpoint in one message.
const PIECE_BYTES: usize = 64 << 10;

/// Returns once every worker has called it.
pub(super) fn barrier(worker: Worker, ring: &mut dyn Ring) -> Result<(), Error> {
    (0..2).try_for_each(|_| pass_round(worker, ring, &mut [0], |_| ()))
}

/// Passes the most advanced checkpoint on to each worker that is behind. Returns whether this is
/// one of them: it has then saved that checkpoint, and has yet to load it.
pub(super) fn share_checkpoint(trainer: &mut Trainer, ring: &mut dyn Ring) -> Result<bool, Error> {
    let (worker, own) = (trainer.worker, trainer.position());
    let mut positions = vec![[0; 8]; worker.count];
    // After the first round, only the first worker has them all.
    for _ in 0..2 {
        pass_round(worker, ring, positions.as_flattened_mut(), |all| {
            all.as_chunks_mut().0[worker.rank] = own.to_le_bytes();
        })?;
    }
    let positions = Vec::from_iter(positions.into_iter().map(u64::from_le_bytes));
    let newest = positions.iter().copied().fold(own, u64::max);
    let is_next_behind = positions[worker.next()] < newest;
    if own < newest {
        tracing::info!("taking a newer checkpoint from worker {}", worker.previous());
        receive_checkpoint(trainer, ring, is_next_behind)?;
    } else if is_next_behind {
        send_checkpoint(trainer, ring)?;
    }
    Ok(own < newest)
}

/// Checks that the previous worker has loaded the same checkpoint as this one. The host could have
/// swapped a file since [`share_checkpoint`].
pub(super) fn confirm_position(
    worker: Worker,
    position: u64,
    ring: &mut dyn Ring,
) -> Result<(), Error> {
    let (own, mut previous) = (position.to_le_bytes(), [0; 8]);
    if worker.rank == 0 {
        ring.send(&own)?;
    }
    ring.receive(&mut previous)?;
    if previous != own {
        return Err(Error::PeerLost(format!("worker {} is at another step", worker.previous())));
    }
    if worker.rank > 0 {
        ring.send(&own)?;
    }
    Ok(())
}

/// Passes `bytes` from the first worker round the ring and back to it. Each may `edit` them.
fn pass_round(
    worker: Worker,
    ring: &mut dyn Ring,
    bytes: &mut [u8],
    edit: impl FnOnce(&mut [u8]),
) -> Result<(), Error> {
    if worker.rank > 0 {
        ring.receive(bytes)?;
    }
    edit(bytes);
    ring.send(bytes)?;
    if worker.rank == 0 { ring.receive(bytes) } else { Ok(()) }
}

fn send_checkpoint(trainer: &mut Trainer, ring: &mut dyn Ring) -> Result<(), Error> {
    // The file may be missing, or that of a shorter run, whose report has another size.
    trainer.save()?;
    let checkpoint = &mut trainer.checkpoint;
    // All sections come from one authenticated file, so the report names the weights' step.
    let reader = checkpoint.last()?;
    let reader = reader.filter(|it| it.section_lens().eq(checkpoint.sections().iter().copied()));
    let reader = reader.ok_or_else(|| checkpoint.damaged("it was replaced during the run"))?;
    let mut piece = Zeroizing::new(vec![0; PIECE_BYTES]);
    let mut buffer = Zeroizing::new(vec![0; reader.chunk_len()]);
    pieces(checkpoint.sections()).try_for_each(|(section, start, len)| {
        reader.read_range(section, start, &mut piece[..len], &mut buffer)?;
        ring.send(&piece[..len])
    })
}

/// The checkpoint that is there stays in force until the new one is whole.
fn receive_checkpoint(
    trainer: &mut Trainer,
    ring: &mut dyn Ring,
    is_passed_on: bool,
) -> Result<(), Error> {
    let sections = trainer.checkpoint.sections().to_vec();
    let mut piece = Zeroizing::new(vec![0; PIECE_BYTES]);
    trainer.checkpoint.save(|sink| {
        pieces(&sections).try_for_each(|(.., len)| {
            ring.receive(&mut piece[..len])?;
            if is_passed_on {
                ring.send(&piece[..len])?;
            }
            Ok(sink.write(&piece[..len])?)
        })
    })
}

/// The section, the offset and the length of each message of a checkpoint.
fn pieces(sections: &[u64]) -> impl Iterator<Item = (usize, u64, usize)> {
    sections.iter().enumerate().flat_map(|(section, &len)| {
        let starts = (0..len).step_by(PIECE_BYTES);
        starts.map(move |start| (section, start, (len - start).min(PIECE_BYTES as u64) as usize))
    })
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

    use super::*;

    /// Has no buffer, so that two workers that both send would wait forever.
    struct Channels(SyncSender<Vec<u8>>, Receiver<Vec<u8>>);

    impl Ring for Channels {
        fn send(&mut self, bytes: &[u8]) -> Result<(), Error> {
            self.0.send(bytes.into()).map_err(|_| Error::PeerLost("gone".into()))
        }

        fn receive(&mut self, bytes: &mut [u8]) -> Result<(), Error> {
            bytes.copy_from_slice(&self.1.recv().map_err(|_| Error::PeerLost("gone".into()))?);
            Ok(())
        }
    }

    /// Whether each of three workers at these `positions` would take a step.
    fn confirmed(positions: [u64; 3]) -> Vec<bool> {
        let (mut senders, receivers): (Vec<_>, Vec<_>) = (0..3).map(|_| sync_channel(0)).unzip();
        senders.rotate_left(1);
        let rings = senders.into_iter().zip(receivers).map(|(next, own)| Channels(next, own));
        let threads = Vec::from_iter(rings.enumerate().map(|(rank, mut ring)| {
            let worker = Worker { rank, count: 3 };
            std::thread::spawn(move || confirm_position(worker, positions[rank], &mut ring).is_ok())
        }));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    }

    #[test]
    fn no_worker_takes_sums_from_one_at_another_step() {
        assert_eq!(confirmed([7, 7, 7]), [true, true, true]);
        assert_eq!(confirmed([7, 7, 6]), [false, true, false]);
        assert_eq!(confirmed([7, 6, 6]), [false, false, false]);
    }
}
