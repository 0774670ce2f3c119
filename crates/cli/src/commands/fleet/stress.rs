use std::num::NonZeroU64;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use cloister_graph::Bytes;
use cloister_owner::Error;
use serde_json::json;

use crate::arguments::duration;
use crate::console::{self, Console};
use crate::paging::EpcArgs;
use crate::runtime;

const PAGE: usize = 4096;
/// How far it may fall behind its pace.
const SLACK: Duration = Duration::from_millis(20);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    paging: EpcArgs,
    /// How much memory to touch, page by page, over and over
    #[arg(long, value_name = "SIZE")]
    memory: Bytes,
    /// Touch this many pages a second [default: as many as possible]
    #[arg(long, value_name = "PAGES")]
    pace: Option<NonZeroU64>,
    /// Stop after this long [default: run until interrupted]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let Self { paging, memory, pace, duration } = self;
        let epc = paging
            .join(true, "stress")?
            .ok_or_else(|| Error::input("name the EPC with --epc and --node"))?;
        let mut region = epc.map(memory.0.max(1)).map_err(runtime::system("reserve the memory"))?;
        let (start, is_over) = (Instant::now(), Arc::new(AtomicBool::new(false)));
        let rounds = runtime::block_on(async {
            let (stopped, ended) = (runtime::stopped()?, is_over.clone());
            let working = tokio::task::spawn_blocking(move || {
                let (mut rounds, mut pages) = (0_u64, (0..0).step_by(PAGE));
                let mut due = Instant::now();
                while !ended.load(Ordering::Relaxed) {
                    let Some(page) = pages.next() else {
                        (rounds, pages) = (rounds + 1, (0..region.len()).step_by(PAGE));
                        // Otherwise, memory that fits the EPC would keep a whole core busy.
                        std::thread::sleep(Duration::from_millis(1));
                        continue;
                    };
                    region.commit(page + PAGE);
                    *std::hint::black_box(&mut region[page]) ^= 1;
                    // The first round only takes the memory. Time that is lost is not made up for.
                    if let Some(pace) = pace.filter(|_| rounds > 1) {
                        let now = Instant::now();
                        due = due.max(now - SLACK)
                            + Duration::from_secs(1).div_f64(pace.get() as f64);
                        if due > now + SLACK / 10 {
                            std::thread::sleep(due - now);
                        }
                    }
                }
                rounds.saturating_sub(1)
            });
            console::note(format_args!("touching {memory} in a loop, in an emulated EPC"));
            let _ = tokio::time::timeout(duration.unwrap_or(Duration::MAX), stopped).await;
            is_over.store(true, Ordering::Relaxed);
            Ok(working.await.unwrap_or(0))
        })?;
        let (faults, seconds) = (epc.faults(), start.elapsed().as_secs_f64());
        console.result(
            &json!({"rounds": rounds, "emulated_faults": faults, "seconds": seconds}),
            || format!("{rounds} rounds and {faults} emulated faults in {seconds:.1} s"),
        )
    }
}
