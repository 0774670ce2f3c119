//! Threads that share the parts of one step.
//!
//! A step takes microseconds and a run may allocate nothing, which rules out the usual pools:
//! here the caller works too, and helpers spin between steps and sleep only between runs.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

/// How long a helper waits for the next step before it sleeps.
const PATIENCE: Duration = Duration::from_micros(500);
/// How long it stays on a core that it has moved to.
const STAY: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct ThreadPool {
    board: Arc<Board>,
    helpers: Vec<Thread>,
}

type Job<'a> = &'a (dyn Fn() + Sync);

#[derive(Default)]
struct Board {
    job: Mutex<Option<Job<'static>>>,
    /// Counts the jobs.
    round: AtomicUsize,
    /// Helpers that have taken the job and not yet left it. It rises only under the job's lock.
    busy: AtomicUsize,
    /// The core that the last job came from.
    core: AtomicUsize,
    panicked: AtomicBool,
    dismissed: AtomicBool,
}

impl ThreadPool {
    /// `threads` counts the caller. If the system refuses a thread, the others do its work.
    pub fn new(threads: usize) -> Self {
        let board = Arc::<Board>::default();
        let spawn = |_| {
            let board = board.clone();
            let helper = thread::Builder::new().name("compute".into()).spawn(move || board.help());
            helper.ok().map(|helper| helper.thread().clone())
        };
        Self { helpers: (1..threads).map_while(spawn).collect(), board }
    }

    pub fn threads(&self) -> usize {
        1 + self.helpers.len()
    }

    /// Does `work` on each of `parts`, and returns when all are done.
    pub fn for_each<T>(&mut self, parts: impl Iterator<Item = T> + Send, work: impl Fn(T) + Sync) {
        if self.helpers.is_empty() || parts.size_hint().1.is_some_and(|count| count < 2) {
            return parts.for_each(work);
        }
        let parts = Mutex::new(parts);
        let next = || lock(&parts).next();
        self.share(&|| std::iter::from_fn(next).for_each(&work));
    }

    /// Like [`for_each`](Self::for_each). The error is that of any part that failed.
    pub fn try_for_each<T, E: Send>(
        &mut self,
        parts: impl Iterator<Item = T> + Send,
        work: impl Fn(T) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        let outcome = Mutex::new(Ok(()));
        self.for_each(parts, |part| {
            if let Err(error) = work(part) {
                *lock(&outcome) = Err(error);
            }
        });
        outcome.into_inner().unwrap_or_else(PoisonError::into_inner)
    }

    fn share(&mut self, job: Job) {
        self.board.panicked.store(false, SeqCst);
        self.board.core.store(cores::current().unwrap_or(0), SeqCst);
        let posted = Posted(&self.board);
        // SAFETY: `posted` takes the job down and waits for all who took it, even in a panic, so
        // no helper has it once this call ends. `&mut self` keeps other jobs off the board.
        *lock(&self.board.job) = Some(unsafe { std::mem::transmute::<Job, Job<'static>>(job) });
        self.call();
        job();
        drop(posted);
        assert!(!self.board.panicked.load(SeqCst), "a helper thread panicked");
    }

    fn call(&self) {
        self.board.round.fetch_add(1, SeqCst);
        self.helpers.iter().for_each(Thread::unpark);
    }
}

impl Drop for ThreadPool {
    // Helpers are not joined: in a forked process they do not exist.
    fn drop(&mut self) {
        self.board.dismissed.store(true, SeqCst);
        self.call();
    }
}

struct Posted<'a>(&'a Board);

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        *lock(&self.0.job) = None;
        while !spin_until(|| self.0.busy.load(SeqCst) == 0) {
            thread::yield_now();
        }
    }
}

impl Board {
    fn help(&self) {
        let (mut seen, mut moved) = (0, None::<Instant>);
        while !self.dismissed.load(SeqCst) {
            let idle = Instant::now();
            while !spin_until(|| self.round.load(SeqCst) != seen) {
                if idle.elapsed() < PATIENCE { thread::yield_now() } else { thread::park() }
            }
            seen = self.round.load(SeqCst);
            if let Some(core) = cores::current().filter(|&core| core == self.core.load(SeqCst))
                && moved.is_none_or(|moved| moved.elapsed() > STAY)
            {
                cores::leave(core);
                moved = Some(Instant::now());
            }
            let job = lock(&self.job).inspect(|_| _ = self.busy.fetch_add(1, SeqCst));
            if let Some(job) = job {
                self.panicked.fetch_or(catch_unwind(AssertUnwindSafe(job)).is_err(), SeqCst);
                self.busy.fetch_sub(1, SeqCst);
            }
        }
    }
}

/// In a virtual machine, Linux often wakes a helper on its caller's core, and leaves it there for
/// a second while another core sleeps.
#[cfg(target_os = "linux")]
mod cores {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

    pub fn current() -> Option<usize> {
        Some(sched_getcpu()).filter(|&core| core < CpuSet::MAX_CPU)
    }

    /// If it may use another. It is then as free to move as before.
    pub fn leave(core: usize) {
        let Ok(allowed) = sched_getaffinity(None) else { return };
        let mut others = allowed;
        others.unset(core);
        if sched_setaffinity(None, &others).is_ok() {
            let _ = sched_setaffinity(None, &allowed);
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod cores {
    pub fn current() -> Option<usize> {
        None
    }

    pub fn leave(_: usize) {}
}

/// Gives up after some microseconds, so that a thread that waits can leave its core to another.
fn spin_until(done: impl Fn() -> bool) -> bool {
    (0..400).any(|_| {
        std::hint::spin_loop();
        done()
    })
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn each_part_is_done_once() {
        let (mut thread_pool, mut counts) = (ThreadPool::new(3), [0; 7]);
        for _ in 0..2000 {
            thread_pool.for_each(counts.iter_mut(), |count| *count += 1);
        }
        assert_eq!(counts, [2000; 7]);
        assert_eq!(
            thread_pool.try_for_each(0..9, |part| if part == 5 { Err(part) } else { Ok(()) }),
            Err(5)
        );
    }

    #[test]
    fn a_sleeping_helper_wakes_and_its_panic_reaches_the_caller() {
        let (mut thread_pool, both, caller) =
            (ThreadPool::new(2), Barrier::new(2), thread::current().id());
        thread::sleep(10 * PATIENCE);
        let work = |_| {
            both.wait();
            assert_eq!(thread::current().id(), caller);
        };
        assert!(catch_unwind(AssertUnwindSafe(|| thread_pool.for_each(0..2, work))).is_err());
        thread_pool.for_each(0..2, |_| _ = both.wait());
    }
}
