//! Every failure, sorted by what its caller can do about it.

use std::{fmt, io};

use cloister_attest::{Checks, Refusal};

#[derive(Debug)]
pub struct Error {
    pub kind: Kind,
    message: String,
    /// All that were made, if one of them is the cause.
    pub checks: Checks,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A disk or the memory failed.
    System,
    Network,
    /// A server's queue is full.
    Overloaded,
    Input,
    Attestation,
    Integrity,
    Budget,
}

impl Kind {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::System | Self::Network | Self::Overloaded => 1,
            Self::Input => 2,
            Self::Attestation | Self::Integrity => 3,
            Self::Budget => 4,
        }
    }

    /// The kind of a failure to read or write a file.
    pub fn of_vault(error: &cloister_vault::Error) -> Self {
        use io::ErrorKind::{InvalidFilename, IsADirectory, NotADirectory, NotFound};
        match error {
            _ if error.is_integrity() => Self::Integrity,
            cloister_vault::Error::Io { source, .. } => match source.kind() {
                NotFound | NotADirectory | IsADirectory | InvalidFilename => Self::Input,
                _ => Self::System,
            },
            _ => Self::Input,
        }
    }

    fn of_media(error: &cloister_media::Error) -> Self {
        match error {
            cloister_media::Error::Vault(error) => Self::of_vault(error),
            _ => Self::Input,
        }
    }

    /// The kind of a failure in the key service's protocol.
    pub fn of_keys(error: &cloister_protocol::Error) -> Self {
        use cloister_protocol::Error;
        match error {
            Error::Network(_) | Error::Conflict(_) => Self::Network,
            Error::KeyServiceRefused(_) | Error::Untrusted(_) => Self::Attestation,
            Error::UnknownService(_) | Error::Invalid(_) => Self::Input,
            Error::Platform(_) => Self::System,
            Error::Vault(error) => Self::of_vault(error),
        }
    }
}

impl Error {
    pub fn new(kind: Kind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string(), checks: Checks::default() }
    }

    pub fn input(message: impl ToString) -> Self {
        Self::new(Kind::Input, message)
    }

    pub fn after(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    pub fn refused(subject: &str, refusal: &Refusal) -> Self {
        Self {
            checks: refusal.checks().clone(),
            ..Self::new(Kind::Attestation, format!("{subject}: {refusal}"))
        }
    }
}

impl From<cloister_protocol::Error> for Error {
    fn from(error: cloister_protocol::Error) -> Self {
        let mut sorted = Self::new(Kind::of_keys(&error), &error);
        if let cloister_protocol::Error::KeyServiceRefused(refusal) = error {
            sorted.checks = refusal.checks().clone();
        }
        sorted
    }
}

impl From<cloister_net::Error> for Error {
    fn from(error: cloister_net::Error) -> Self {
        cloister_protocol::Error::from(error).into()
    }
}

impl From<cloister_protocol::job::Error> for Error {
    fn from(error: cloister_protocol::job::Error) -> Self {
        use cloister_protocol::job::Error;
        let kind = match error {
            Error::Keys(error) => return error.into(),
            Error::Refused(refusal) => {
                return Self::refused("the instance failed attestation", &refusal);
            }
            Error::Invalid(_) | Error::Absent(_) | Error::Untimely(_) => Kind::Input,
            Error::Denied(_) => Kind::Attestation,
            Error::Mismatch(_) => Kind::Integrity,
            Error::TooLarge(_) => Kind::Budget,
            Error::Busy(_) => Kind::Overloaded,
            Error::System(_) => Kind::Network,
        };
        Self::new(kind, error)
    }
}

macro_rules! sorted {
    ($($source:ty => $kind:expr,)+) => {
        $(impl From<$source> for Error {
            fn from(error: $source) -> Self {
                Self::new($kind(&error), error)
            }
        })+
    };
}

sorted! {
    cloister_vault::Error => Kind::of_vault,
    cloister_graph::Error => |_| Kind::Input,
    cloister_media::Error => Kind::of_media,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
