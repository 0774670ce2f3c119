//! What a server's answer says about itself, and `cloister.check_receipt`.

use std::path::PathBuf;
use std::sync::Arc;

use cloister_client::receipts::{self, Receipts};
use cloister_client::{CallRecord, Trust};
use pyo3::prelude::*;

use crate::errors::Failure;
use crate::interrupt::compute;

#[pyclass(frozen)]
pub struct Record(pub Arc<CallRecord>);

#[pymethods]
impl Record {
    fn version(&self) -> Option<u64> {
        self.0.version()
    }

    fn receipt(&self) -> Option<Vec<u8>> {
        Some(self.0.transcript()?.to_cose()).filter(|receipts| !receipts.is_empty())
    }

    fn transcript(&self) -> Option<String> {
        self.0.transcript().filter(|it| !it.receipts.is_empty()).map(|it| it.to_json())
    }
}

/// Returns what the receipts state, as a JSON list.
#[pyfunction]
pub fn check_receipt(
    py: Python,
    receipt: Vec<u8>,
    trust: PathBuf,
    only: Option<String>,
) -> Result<String, Failure> {
    compute(py, move || {
        let checked = Receipts::verify(&receipt, &Trust::load(&trust)?.narrowed(only.as_deref())?)?;
        let described = checked.all.iter().map(receipts::Receipt::describe);
        Ok::<_, Failure>(serde_json::Value::from_iter(described).to_string())
    })
}
