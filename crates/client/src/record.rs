//! One call as its caller sees it: which version answered, and its receipts. It may take several
//! requests, and must start again if a rollout replaces the model between two of them.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cloister_net::jittered;

use crate::Service;
use crate::connector::lock;
use crate::receipts::{Exchange, Transcript};

/// How long servers may disagree about a model's version.
const ROLLOUT_LIMIT: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// What the requests of one call have shown so far.
#[derive(Default)]
pub struct CallRecord {
    pub(crate) wants_receipts: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    version: Option<u64>,
    is_replaced: bool,
    /// In the order in which the requests were begun.
    exchanges: Vec<Option<Arc<Exchange>>>,
}

impl Service {
    /// Does `work` with a service that records its requests. If the model is replaced meanwhile, it
    /// is done again, so it must fetch the model's metadata itself.
    pub async fn call<T, E, F>(
        &self,
        wants_receipts: bool,
        mut work: impl FnMut(Arc<Self>) -> F,
    ) -> Result<(T, Arc<CallRecord>), E>
    where
        F: Future<Output = Result<T, E>>,
    {
        let (mut replaced, mut pause) = (None, Duration::from_millis(2));
        loop {
            let record = Arc::new(CallRecord { wants_receipts, ..CallRecord::default() });
            match work(Arc::new(Self { record: record.clone(), ..self.clone() })).await {
                Err(_)
                    if lock(&record.state).is_replaced
                        && replaced.get_or_insert_with(Instant::now).elapsed() < ROLLOUT_LIMIT => {}
                done => return done.map(|result| (result, record)),
            }
            tokio::time::sleep(jittered(pause)).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// Says that the version that has answered is not the one that the call was prepared for.
    pub fn note_replaced(&self) {
        lock(&self.record.state).is_replaced = true;
    }
}

impl CallRecord {
    /// The version of the model that has answered.
    pub fn version(&self) -> Option<u64> {
        lock(&self.state).version
    }

    /// Each request's receipt with what it covers, if receipts were asked for.
    pub fn transcript(&self) -> Option<Transcript> {
        let receipts = lock(&self.state).exchanges.iter().flatten().cloned().collect();
        self.wants_receipts.then_some(Transcript { receipts })
    }

    pub(crate) fn set_version(&self, version: Option<u64>) {
        lock(&self.state).version = version;
    }

    /// Keeps a place for a request's receipt, if one is wanted.
    pub(crate) fn begin(&self) -> Option<usize> {
        self.wants_receipts.then(|| {
            let exchanges = &mut lock(&self.state).exchanges;
            exchanges.push(None);
            exchanges.len() - 1
        })
    }

    pub(crate) fn finish(&self, place: usize, exchange: Exchange) {
        lock(&self.state).exchanges[place] = Some(Arc::new(exchange));
    }
}
