//! The owner's error type.

use std::fmt;

use cloister_attest::Checks;
use cloister_client::ErrorKind;

/// A client's error that can also be made from the errors of the engine, the model formats and
/// training. It is a type of its own because the client does not depend on those crates, and the
/// orphan rule allows the conversions only for a local type.
#[derive(Debug)]
pub struct Error(cloister_client::Error);

impl Error {
    /// Creates an error from a message.
    pub fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self(cloister_client::Error::new(kind, message))
    }

    /// Creates an error of the kind [`ErrorKind::Input`].
    pub fn input(message: impl ToString) -> Self {
        Self::new(ErrorKind::Input, message)
    }

    /// Puts `context` before the message.
    pub fn context(self, context: impl fmt::Display) -> Self {
        Self(self.0.context(context))
    }

    /// Decides the exit code, and the exception in Python.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// If an attestation check failed, all the checks that were made. Otherwise empty.
    pub fn checks(&self) -> &Checks {
        &self.0.checks
    }
}

/// Converts each of the types by way of a client's error.
macro_rules! from_client_errors {
    ($($source:ty),+) => {
        $(impl From<$source> for Error {
            fn from(error: $source) -> Self {
                Self(error.into())
            }
        })+
    };
}

from_client_errors!(
    cloister_client::Error,
    cloister_graph::Error,
    cloister_media::Error,
    cloister_net::Error,
    cloister_protocol::Error,
    cloister_protocol::job::Error,
    cloister_vault::Error
);

impl From<cloister_engine::Error> for Error {
    fn from(error: cloister_engine::Error) -> Self {
        Self::new(kind_of_engine(&error), error)
    }
}

impl From<cloister_formats::Error> for Error {
    fn from(error: cloister_formats::Error) -> Self {
        Self::new(kind_of_formats(&error), error)
    }
}

impl From<cloister_train::Error> for Error {
    fn from(error: cloister_train::Error) -> Self {
        Self::new(kind_of_train(&error), error)
    }
}

fn kind_of_engine(error: &cloister_engine::Error) -> ErrorKind {
    use cloister_engine::Error;
    match error {
        Error::Vault(error) => ErrorKind::of_vault(error),
        Error::Graph(_) => ErrorKind::Input,
        Error::Budget { .. } | Error::InputsOverBudget(_) | Error::CacheOverBudget { .. } => {
            ErrorKind::Budget
        }
        Error::Reserve(..) => ErrorKind::System,
    }
}

fn kind_of_formats(error: &cloister_formats::Error) -> ErrorKind {
    match error {
        cloister_formats::Error::Vault(error) => ErrorKind::of_vault(error),
        _ => ErrorKind::Input,
    }
}

fn kind_of_train(error: &cloister_train::Error) -> ErrorKind {
    use cloister_train::Error;
    match error {
        Error::Vault(error) => ErrorKind::of_vault(error),
        Error::Keys(error) => ErrorKind::of_protocol(error),
        Error::Memory(error) => kind_of_engine(error),
        Error::Graph(_) | Error::Unfit(_) | Error::OtherRun { .. } | Error::Missing { .. } => {
            ErrorKind::Input
        }
        Error::Peers(_) => ErrorKind::Input,
        Error::PeerLost(_) => ErrorKind::Network,
        Error::Busy(_) => ErrorKind::System,
        Error::Damaged { .. } => ErrorKind::Integrity,
        Error::Budget { .. } => ErrorKind::Budget,
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Error {}
