//! Power cuts, kills and full disks, at every write and every fence.

use std::io::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard};

use cloister_mirror::{Mirror, Store, store_len};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const LEN: usize = 700;

#[derive(Clone, Default)]
struct Disk(Arc<Mutex<Platter>>);

#[derive(Clone, Default)]
struct Platter {
    durable: Vec<u8>,
    unsynced: Vec<(usize, Vec<u8>)>,
    /// Writes and fences fail from this one on.
    fails_at: Option<usize>,
    calls: usize,
    fences: usize,
    written: usize,
}

impl Disk {
    fn of(platter: Platter) -> Self {
        Self(Arc::new(Mutex::new(platter)))
    }

    fn formatted() -> (Self, Mirror) {
        let durable = vec![0; store_len(LEN as u64) as usize];
        let disk = Self::of(Platter { durable, ..Platter::default() });
        (disk.clone(), Mirror::format(Box::new(disk), LEN as u64).unwrap())
    }

    fn platter(&self) -> MutexGuard<'_, Platter> {
        self.0.lock().unwrap()
    }

    fn open(&self) -> Mirror {
        Mirror::open(Box::new(self.clone())).unwrap()
    }

    fn fail_after(&self, calls: Option<usize>) {
        let mut platter = self.platter();
        (platter.calls, platter.fails_at) = (0, calls);
    }

    /// What a power cut may leave: writes in any order, each dropped, whole, or torn at any byte.
    fn cut(&self, mut seed: u64) -> Self {
        let mut draw = |below: usize| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (seed >> 33) as usize % below
        };
        let Platter { mut durable, mut unsynced, .. } = self.platter().clone();
        while !unsynced.is_empty() {
            let ((offset, bytes), fate) = (unsynced.swap_remove(draw(unsynced.len())), draw(3));
            for (to, byte) in durable[offset..].iter_mut().zip(bytes) {
                if fate == 0 || (fate == 1 && draw(2) == 0) {
                    *to = byte;
                }
            }
        }
        Self::of(Platter { durable, ..Platter::default() })
    }
}

impl Platter {
    fn call(&mut self) -> io::Result<()> {
        self.calls += 1;
        match self.fails_at.is_some_and(|at| self.calls > at) {
            true => Err(io::ErrorKind::StorageFull.into()),
            false => Ok(()),
        }
    }

    fn cached(&self) -> Vec<u8> {
        let mut all = self.durable.clone();
        self.unsynced
            .iter()
            .for_each(|(at, bytes)| all[*at..][..bytes.len()].copy_from_slice(bytes));
        all
    }
}

impl Store for Disk {
    fn read(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        out.copy_from_slice(&self.platter().cached()[offset as usize..][..out.len()]);
        Ok(())
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut platter = self.platter();
        let called = platter.call();
        let kept = if called.is_ok() { bytes } else { &bytes[..bytes.len() / 2] };
        platter.written += kept.len();
        platter.unsynced.push((offset as usize, kept.to_vec()));
        called
    }

    fn fence(&mut self) -> io::Result<()> {
        let mut platter = self.platter();
        platter.call()?;
        (platter.durable, platter.unsynced, platter.fences) =
            (platter.cached(), Vec::new(), platter.fences + 1);
        Ok(())
    }
}

#[derive(Clone, Debug)]
enum Change {
    Replace(u8),
    Amend(Vec<(usize, usize, u8)>),
    Abandon(usize),
}

impl Change {
    fn after(&self, before: &[u8]) -> Vec<u8> {
        let mut after = before.to_vec();
        match self {
            Self::Replace(byte) => after.fill(*byte),
            Self::Amend(parts) => {
                parts.iter().for_each(|&(at, len, byte)| after[at..at + len].fill(byte))
            }
            Self::Abandon(_) => {}
        }
        after
    }

    fn apply(&self, mirror: &mut Mirror) -> io::Result<()> {
        match self {
            Self::Replace(byte) => {
                let mut new = mirror.replace()?;
                (0..4).try_for_each(|_| new.write_all(&[*byte; LEN / 4]))?;
                let staged = new.finish()?;
                mirror.commit(staged)
            }
            Self::Amend(parts) => {
                let mut transaction = mirror.amend()?;
                for &(at, len, byte) in parts {
                    transaction.write(at as u64, &vec![byte; len])?;
                }
                transaction.commit()
            }
            Self::Abandon(at) => mirror.amend()?.write(*at as u64, &[0xee; 50]),
        }
    }
}

fn change() -> impl Strategy<Value = Change> {
    let parts = prop::collection::vec((0..LEN - 100, 1..100_usize, any::<u8>()), 0..5);
    prop_oneof![
        any::<u8>().prop_map(Change::Replace),
        parts.prop_map(Change::Amend),
        (0..LEN - 50).prop_map(Change::Abandon),
    ]
}

fn content(mirror: &Mirror) -> Vec<u8> {
    let mut content = vec![0; LEN];
    mirror.read(0, &mut content).unwrap();
    content
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn recovery_gives_the_last_or_the_next_commit(
        changes in prop::collection::vec(change(), 1..6), later in change(), seed: u32,
    ) {
        for calls in 0.. {
            let ((disk, mut mirror), mut last) = (Disk::formatted(), vec![0; LEN]);
            disk.fail_after(Some(calls));
            let failed = changes.iter().find(|change| {
                change.apply(&mut mirror).map(|()| last = change.after(&last)).is_err()
            });
            let allowed = [failed.map_or(last.clone(), |change| change.after(&last)), last];
            for way in 0..12 {
                let survivor = disk.cut(u64::from(seed) + way);
                let mut recovered = survivor.open();
                let found = content(&recovered);
                prop_assert!(allowed.contains(&found));
                later.apply(&mut recovered).unwrap();
                prop_assert_eq!(content(&survivor.cut(way).open()), later.after(&found));
            }
            // Only the process dies. The power goes later, while its successor writes.
            for more in 0..8 {
                let cached = Disk::of(disk.platter().clone());
                let mut successor = cached.open();
                let seen = content(&successor);
                cached.fail_after(Some(more));
                let _ = later.apply(&mut successor);
                let found = content(&cached.cut(seed.into()).open());
                prop_assert!(allowed.contains(&seen));
                prop_assert!(allowed.contains(&found) || found == later.after(&seen));
            }
            // The disk was only full, and has room again.
            disk.fail_after(None);
            let seen = content(&mirror);
            prop_assert!(allowed.contains(&seen));
            Change::Amend(vec![(3, 9, 1)]).apply(&mut mirror).unwrap();
            prop_assert_eq!(content(&disk.cut(0).open()), Change::Amend(vec![(3, 9, 1)]).after(&seen));
            if failed.is_none() {
                break;
            }
        }
    }
}

#[test]
fn a_commit_has_two_fences_and_writes_little_more_than_what_changed() {
    let ((disk, mut mirror), head) = (Disk::formatted(), 36);
    let small = || Change::Amend(vec![(0, 8, 1), (100, 8, 2), (600, 8, 3)]);
    let costs =
        [(Change::Replace(1), LEN), (Change::Replace(2), LEN), (small(), LEN + 24), (small(), 48)];
    for (change, bytes) in costs {
        let before = disk.platter().clone();
        change.apply(&mut mirror).unwrap();
        let after = disk.platter();
        assert_eq!(
            (after.fences - before.fences, after.written - before.written),
            (2, bytes + head)
        );
    }
}

#[test]
fn files_keep_their_commits_and_damage_is_named() {
    let file = tempfile::tempfile().unwrap();
    let again = || file.try_clone().unwrap();
    Change::Replace(5).apply(&mut Mirror::format_file(again(), LEN as u64).unwrap()).unwrap();
    assert_eq!(content(&Mirror::open_file(again()).unwrap()), [5; LEN]);
    #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
    {
        let mapped = cloister_mirror::persistent::Persistent::pretend(&file).unwrap();
        Change::Amend(vec![(61, 70, 9)])
            .apply(&mut Mirror::open(Box::new(mapped)).unwrap())
            .unwrap();
        let found = content(&Mirror::open_file(again()).unwrap());
        assert_eq!(found, Change::Amend(vec![(61, 70, 9)]).after(&[5; LEN]));
    }
    for len in [store_len(LEN as u64) - 1, 10, store_len(LEN as u64)] {
        file.set_len(len).unwrap();
        assert_eq!(Mirror::open_file(again()).err().unwrap().kind(), io::ErrorKind::InvalidData);
    }
}
