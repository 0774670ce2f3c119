//! The figures of `bench/mirroring.py`. It takes a folder and the rounds, and prints rows of numbers.

use std::fs::File;
use std::io::{self, IoSliceMut, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use cloister_mirror::Mirror;
use cloister_vault::{Blob, BlobStatus, FileSpec, Key, Kind, Reader, Writer};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const WORDS: u64 = 10_000_000 / 8;

fn main() -> Outcome {
    let [_, folder, rounds] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give a folder and the rounds".into());
    };
    let (path, rounds) = (Path::new(folder).join("mirror"), rounds.parse()?);
    for megabytes in [10, 25, 50, 100] {
        saving(&path, megabytes, rounds)?;
    }
    for swaps in [2, 8, 32, 128, 512, 2048] {
        let (file, time) = (open(&path)?, Duration::from_millis(100) * rounds);
        let synced = swapping(Mirror::format_file(file.try_clone()?, 8 * WORDS)?, swaps, time)?;
        #[cfg(all(target_os = "linux", target_arch = "x86_64"))]
        let file = cloister_mirror::persistent::Persistent::pretend(&file)?;
        println!(
            "swaps {swaps} {synced} {}",
            swapping(Mirror::open(Box::new(file))?, swaps, time)?
        );
    }
    Ok(())
}

fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

fn seconds(work: impl FnOnce() -> Outcome) -> Outcome<f64> {
    let start = Instant::now();
    work().map(|()| start.elapsed().as_secs_f64())
}

/// The same sealed container, in the mirror and in a file that is written, synced and renamed.
fn saving(path: &Path, megabytes: usize, rounds: u32) -> Outcome {
    let (mut state, key, kind) =
        (vec![7; megabytes * 1_000_000], Key::generate(), Kind::TrainingState);
    let (lens, checkpoint) = ([state.len() as u64], path.with_extension("sealed"));
    let mut mirror = Mirror::format_file(
        open(path)?,
        FileSpec::from(kind).file_len(&[], &lens).ok_or("too large")?,
    )?;
    for _ in 0..rounds {
        let mirrored = seconds(|| {
            let mut writer = Writer::start(mirror.replace()?, path, &key, kind.into(), &[], &lens)?;
            writer.write(&state)?;
            let staged = writer.into_sink().finish()?;
            Ok(mirror.commit(staged)?)
        })?;
        let written = seconds(|| {
            let mut writer = Writer::create(&checkpoint, &key, kind, &[], &lens)?;
            writer.write(&state)?;
            // `finish` would keep the last round's file, which has the same content.
            Ok(writer.into_sink().commit()?)
        })?;
        let restored = seconds(|| {
            let last = Last(Mirror::open_file(open(path)?)?.into());
            Ok(Reader::of(Box::new(last), path, &key, kind)?.0.read(0, 0, &mut state)?)
        })?;
        let read =
            seconds(|| Ok(Reader::open(&checkpoint, &key, kind)?.0.read(0, 0, &mut state)?))?;
        writeln!(io::stdout(), "saving {megabytes} {mirrored} {written} {restored} {read}")?;
    }
    Ok(())
}

struct Last(std::sync::Mutex<Mirror>);

impl Blob for Last {
    fn status(&self) -> io::Result<BlobStatus> {
        Ok(BlobStatus { len: self.0.lock().expect("one thread").content_len(), stamp: 0 })
    }

    fn read_at(&self, offset: u64, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        self.0.lock().expect("one thread").read(offset, &mut parts[0]).map(|()| parts[0].len())
    }
}

/// Romulus' benchmark: swaps a second, of random words in an array.
fn swapping(mut mirror: Mirror, swaps: u64, time: Duration) -> Outcome<f64> {
    let (mut words, mut seed, mut done) = (Vec::from_iter(0..WORDS), 1_u64, 0);
    mirror.amend()?.commit()?;
    let start = Instant::now();
    while start.elapsed() < time {
        let mut transaction = mirror.amend()?;
        for _ in 0..swaps {
            let pair = [(); 2].map(|()| {
                seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
                ((seed >> 33) % WORDS) as usize
            });
            words.swap(pair[0], pair[1]);
            pair.iter()
                .try_for_each(|&at| transaction.write(8 * at as u64, &words[at].to_le_bytes()))?;
        }
        transaction.commit()?;
        done += swaps;
    }
    Ok(done as f64 / start.elapsed().as_secs_f64())
}
