//! The memory that all instances share.

use std::sync::Arc;
use std::time::Duration;

use cloister_graph::Bytes;
use cloister_protocol::job::Error;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The most instances that run or wait to start.
const MAX_INSTANCES: usize = 4096;
/// What one permit stands for. A reservation has at most `u32::MAX` of them, which is 16 TiB.
const PAGE_BYTES: usize = 4096;

pub(super) struct MemoryBudget {
    total: Bytes,
    max_wait: Duration,
    pages: Arc<Semaphore>,
    instances: Arc<Semaphore>,
}

/// One instance's share. Dropping it gives the memory back.
pub(super) struct Reservation {
    _permits: [OwnedSemaphorePermit; 2],
}

impl MemoryBudget {
    pub fn new(total: Bytes, max_wait: Duration) -> Self {
        let pages = Arc::new(Semaphore::new(total.0.div_ceil(PAGE_BYTES)));
        Self { total, max_wait, pages, instances: Arc::new(Semaphore::new(MAX_INSTANCES)) }
    }

    /// Waits for `memory`, in the order of arrival.
    pub async fn reserve(&self, memory: Bytes) -> Result<Reservation, Error> {
        let total = self.total;
        let pages = u32::try_from(memory.0.div_ceil(PAGE_BYTES)).ok().filter(|_| memory <= total);
        let pages = pages.ok_or_else(|| {
            Error::TooLarge(format!(
                "an instance takes {memory}, but the service has {total}; lower the function's limits, or raise --memory to {}",
                memory.as_argument()
            ))
        })?;
        let wait = async {
            let instance = self.instances.clone().try_acquire_owned().ok()?;
            let pages = self.pages.clone().acquire_many_owned(pages).await.ok()?;
            Some(Reservation { _permits: [instance, pages] })
        };
        tokio::time::timeout(self.max_wait, wait).await.ok().flatten().ok_or_else(|| {
            Error::Busy(format!(
                "other instances leave no {memory} of the service's {total}; try again later, or stop one"
            ))
        })
    }
}
