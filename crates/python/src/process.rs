//! State that `fork` copies but that the copy cannot use: threads are gone, locks may stay held, and
//! sockets and the runtime's list of them are shared with the parent.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;

/// A value that only the process that made it may use or drop.
pub struct PerProcess<T>(Mutex<Slot<T>>);

struct Slot<T> {
    process: u32,
    value: Arc<T>,
}

impl<T> PerProcess<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(Slot { process: std::process::id(), value: Arc::new(value) }))
    }

    /// This process's value. At its first call after a `fork`, `renew` makes that from the parent's.
    pub fn get<E>(
        &self,
        py: Python,
        renew: impl FnOnce(&Arc<T>) -> Result<Arc<T>, E>,
    ) -> Result<Arc<T>, E> {
        let process = std::process::id();
        let (owner, value) = {
            let slot = self.slot(py);
            (slot.process, slot.value.clone())
        };
        if owner == process {
            return Ok(value);
        }
        let value = renew(&value)?;
        let mut slot = self.slot(py);
        // Another thread may have been faster.
        if slot.process != process {
            std::mem::forget(std::mem::replace(&mut *slot, Slot { process, value }));
        }
        Ok(slot.value.clone())
    }

    /// Python forks under the GIL, so a lock that is held only under it is never copied locked.
    fn slot(&self, _: Python) -> MutexGuard<'_, Slot<T>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        let slot = self.0.get_mut().unwrap_or_else(PoisonError::into_inner);
        if slot.process != std::process::id() {
            std::mem::forget(slot.value.clone());
        }
    }
}
