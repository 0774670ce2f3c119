//! Arguments, the environment, clocks, random numbers and polling.

use std::time::{Duration, Instant, SystemTime};

use ring::rand::{SecureRandom, SystemRandom};

use super::descriptors::right;
use super::{Wasi, WasiResult};
use crate::abi::Memory;
use crate::files::Errno;
use crate::lock;

const MAX_SUBSCRIPTIONS: u32 = 4096;
const REAL_TIME: u32 = 0;
/// Clocks 1 to 3 are the monotonic clock, the process's CPU time and the thread's. All three are
/// the same clock here.
const LAST_CLOCK: u32 = 3;

/// The error with which `proc_exit` unwinds the program.
#[derive(Debug, thiserror::Error)]
#[error("exit code {0}")]
pub struct Exited(pub u32);

/// The host's time in nanoseconds, rounded down to the resolution that the policy sets.
#[derive(Clone, Copy)]
pub struct Clock {
    step: Option<u64>,
    start: Instant,
    epoch: u64,
}

impl Clock {
    pub fn start(step: Option<Duration>) -> Self {
        let epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
        let step = step.map(|step| step.as_nanos() as u64);
        Self { step, start: Instant::now(), epoch: step.map_or(0, |step| epoch / step * step) }
    }

    pub fn now(&self) -> u64 {
        self.epoch.saturating_add(self.elapsed())
    }

    fn elapsed(&self) -> u64 {
        self.step.map_or(0, |step| self.start.elapsed().as_nanos() as u64 / step * step)
    }

    fn read(&self, clock: u32) -> Result<u64, Errno> {
        match clock {
            REAL_TIME => Ok(self.now()),
            1..=LAST_CLOCK => Ok(self.elapsed()),
            _ => Err(Errno::Invalid),
        }
    }
}

fn put_sizes(mut memory: Memory, texts: &[String], count: u32, bytes: u32) -> WasiResult {
    memory.put_u32(count, texts.len() as u32)?;
    memory.put_u32(bytes, texts.iter().map(String::len).sum::<usize>() as u32)
}

fn put_texts(mut memory: Memory, texts: &[String], pointers: u32, start: u32) -> WasiResult {
    memory.put(start, texts.concat().as_bytes())?;
    let starts = texts
        .iter()
        .scan(start, |at, text| Some(std::mem::replace(at, at.wrapping_add(text.len() as u32))));
    memory.put(pointers, bytemuck::cast_slice(&starts.collect::<Vec<u32>>()))
}

impl Wasi {
    pub(super) fn args_sizes_get(&mut self, memory: Memory, count: u32, bytes: u32) -> WasiResult {
        put_sizes(memory, &self.args, count, bytes)
    }

    pub(super) fn args_get(&mut self, memory: Memory, pointers: u32, texts: u32) -> WasiResult {
        put_texts(memory, &self.args, pointers, texts)
    }

    pub(super) fn environ_sizes_get(
        &mut self,
        memory: Memory,
        count: u32,
        bytes: u32,
    ) -> WasiResult {
        put_sizes(memory, &self.env, count, bytes)
    }

    pub(super) fn environ_get(&mut self, memory: Memory, pointers: u32, texts: u32) -> WasiResult {
        put_texts(memory, &self.env, pointers, texts)
    }

    pub(super) fn clock_res_get(&mut self, mut memory: Memory, clock: u32, out: u32) -> WasiResult {
        self.clock.read(clock)?;
        memory.put_words(out, &[self.clock.step.unwrap_or(i64::MAX as u64)])
    }

    pub(super) fn clock_time_get(
        &mut self,
        mut memory: Memory,
        clock: u32,
        _: u64,
        out: u32,
    ) -> WasiResult {
        memory.put_words(out, &[self.clock.read(clock)?])
    }

    pub(super) fn random_get(&mut self, mut memory: Memory, at: u32, len: u32) -> WasiResult {
        SystemRandom::new().fill(memory.slice_mut(at, len)?).map_err(|_| Errno::Invalid)
    }

    pub(super) fn sched_yield(&mut self, _: Memory) -> WasiResult {
        Ok(())
    }

    /// There are no signals.
    pub(super) fn proc_raise(&mut self, _: Memory, _: u32) -> WasiResult {
        Err(Errno::NotPermitted)
    }

    /// Files are always ready, so this waits only for clocks, and never past the run's deadline.
    pub(super) fn poll_oneoff(
        &mut self,
        mut memory: Memory,
        subscriptions: u32,
        events: u32,
        count: u32,
        out: u32,
    ) -> WasiResult {
        if !(1..=MAX_SUBSCRIPTIONS).contains(&count) {
            return Err(Errno::Invalid);
        }
        let event = |index| self.event(bytemuck::cast(memory.record::<48>(subscriptions, index)?));
        let all = (0..count).map(event).collect::<Result<Vec<_>, _>>()?;
        let wait = all.iter().map(|(wait, _)| *wait).min().unwrap_or(0);
        std::thread::sleep(
            Duration::from_nanos(wait).min(self.deadline.saturating_duration_since(Instant::now())),
        );
        let due: Vec<_> =
            all.into_iter().filter(|(own, _)| *own == wait).map(|(_, event)| event).collect();
        memory
            .put_words(events, due.as_flattened())
            .and_then(|()| memory.put_u32(out, due.len() as u32))
    }

    /// Returns the nanoseconds until a subscription is due, and the event that it then produces.
    fn event(
        &self,
        [data, kind, subject, time, _, flags]: [u64; 6],
    ) -> Result<(u64, [u64; 4]), Errno> {
        let (kind, subject) = (kind & 0xff, subject as u32);
        let outcome = match kind {
            0 => self
                .clock
                .read(subject)
                .map(|now| (if flags & 1 == 0 { time } else { time.saturating_sub(now) }, 0)),
            1 | 2 => self
                .descriptor(subject, if kind == 1 { right::READ } else { right::WRITE })
                .map(|found| {
                    (
                        0,
                        if kind == 1 {
                            lock(&self.files)[found.node].len().saturating_sub(found.position)
                        } else {
                            1
                        },
                    )
                }),
            _ => return Err(Errno::Invalid),
        };
        let ((wait, bytes), errno) =
            (outcome.unwrap_or_default(), outcome.err().map_or(0, |errno| errno as u64));
        Ok((wait, [data, errno | kind << 16, bytes, 0]))
    }
}
