//! A client's errors, and those of the engine, the model formats and training.

use std::fmt;
use std::ops::Deref;

use cloister_client::Kind;

/// Every failure, sorted by what its caller can do about it.
#[derive(Debug)]
pub struct Error(cloister_client::Error);

impl Error {
    /// An error with its own message.
    pub fn new(kind: Kind, message: impl ToString) -> Self {
        Self(cloister_client::Error::new(kind, message))
    }

    /// An error in what the user has given.
    pub fn input(message: impl ToString) -> Self {
        Self::new(Kind::Input, message)
    }

    /// Puts `context` before the message.
    pub fn after(self, context: impl fmt::Display) -> Self {
        Self(self.0.after(context))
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

fn kind_of_engine(error: &cloister_engine::Error) -> Kind {
    use cloister_engine::Error;
    match error {
        Error::Vault(error) => Kind::of_vault(error),
        Error::Graph(_) => Kind::Input,
        Error::Budget { .. } | Error::InputsOverBudget(_) => Kind::Budget,
        Error::Reserve(..) => Kind::System,
    }
}

fn kind_of_formats(error: &cloister_formats::Error) -> Kind {
    match error {
        cloister_formats::Error::Vault(error) => Kind::of_vault(error),
        _ => Kind::Input,
    }
}

fn kind_of_train(error: &cloister_train::Error) -> Kind {
    use cloister_train::Error;
    match error {
        Error::Vault(error) => Kind::of_vault(error),
        Error::Keys(error) => Kind::of_keys(error),
        Error::Memory(error) => kind_of_engine(error),
        Error::Graph(_) | Error::Unfit(_) | Error::OtherRun { .. } | Error::Missing { .. } => {
            Kind::Input
        }
        Error::Busy(_) => Kind::System,
        Error::Damaged { .. } => Kind::Integrity,
        Error::Budget { .. } => Kind::Budget,
    }
}

impl From<Error> for cloister_client::Error {
    fn from(error: Error) -> Self {
        error.0
    }
}

impl Deref for Error {
    type Target = cloister_client::Error;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Error {}
