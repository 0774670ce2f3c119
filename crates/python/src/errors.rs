//! Errors as the package's exceptions.

use cloister_client::ErrorKind;
use cloister_owner::Error;
use pyo3::prelude::*;
use pyo3::types::PyType;

/// Why a call has failed.
pub enum Failure {
    Own(Error),
    /// An exception from a signal handler or a callback.
    Raised(PyErr),
}

impl Failure {
    pub fn input(message: impl ToString) -> Self {
        Self::Own(Error::input(message))
    }
}

impl<E: Into<Error>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::Own(error.into())
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        let error = match failure {
            Failure::Own(error) => error,
            Failure::Raised(raised) => return raised,
        };
        let name = match error.kind() {
            ErrorKind::System => "Error",
            ErrorKind::Network => "NetworkError",
            ErrorKind::Overloaded => "OverloadedError",
            ErrorKind::Input => "InputError",
            ErrorKind::Attestation => "AttestationError",
            ErrorKind::Integrity => "IntegrityError",
            ErrorKind::Budget => "BudgetError",
        };
        Python::attach(|py| {
            let class = py.import("cloister._errors")?.getattr(name)?.cast_into::<PyType>()?;
            Ok(Self::from_type(class, error.to_string()))
        })
        .unwrap_or_else(|failed_import| failed_import)
    }
}
