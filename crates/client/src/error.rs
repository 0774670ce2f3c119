//! The client's error type.

use std::{fmt, io};

use cloister_attest::{Checks, Refusal};

/// A failure, with a message for the user and a kind that says what they can do about it.
#[derive(Debug)]
pub struct Error {
    /// Decides the exit code, and the exception in Python.
    pub kind: ErrorKind,
    pub(crate) message: String,
    /// If an attestation check failed, all the checks that were made. Otherwise empty.
    pub checks: Checks,
    /// The HTTP status, if a model server refused.
    pub status: Option<u16>,
    /// Whether it is no use to send the same request again, whatever the kind.
    pub(crate) is_final: bool,
}

/// The category of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// A disk or the memory failed.
    System,
    /// A peer could not be reached, or has failed. Trying again may help.
    Network,
    /// A server's queue is full.
    Overloaded,
    /// A file, a tensor or an argument is invalid.
    Input,
    /// A peer is not trusted, or does not accept the caller.
    Attestation,
    /// A sealed or pinned file was changed, or the key is wrong.
    Integrity,
    /// Something does not fit a memory budget or a quota.
    Budget,
}

impl ErrorKind {
    /// The exit code of the `cloister` command.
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
    pub fn of_protocol(error: &cloister_protocol::Error) -> Self {
        use cloister_protocol::Error;
        match error {
            Error::Network(_) | Error::Conflict(_) => Self::Network,
            Error::Unsupported(_) => Self::System,
            Error::KeyServiceRefused(_) | Error::Untrusted(_) => Self::Attestation,
            Error::UnknownService(_) | Error::Invalid(_) => Self::Input,
            Error::Platform(_) => Self::System,
            Error::Vault(error) => Self::of_vault(error),
        }
    }
}

impl Error {
    /// Creates an error from a message.
    pub fn new(kind: ErrorKind, message: impl ToString) -> Self {
        Self {
            kind,
            message: message.to_string(),
            checks: Checks::default(),
            status: None,
            is_final: false,
        }
    }

    /// Creates an error of the kind [`ErrorKind::Input`].
    pub fn input(message: impl ToString) -> Self {
        Self::new(ErrorKind::Input, message)
    }

    /// Puts `context` in front of the message.
    pub fn context(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    /// Creates an attestation error that keeps the checks. `subject` starts the message.
    pub fn refused(subject: &str, refusal: &Refusal) -> Self {
        Self {
            checks: refusal.checks().clone(),
            ..Self::new(ErrorKind::Attestation, format!("{subject}: {refusal}"))
        }
    }
}

impl From<cloister_protocol::Error> for Error {
    fn from(error: cloister_protocol::Error) -> Self {
        let mut converted = Self::new(ErrorKind::of_protocol(&error), &error);
        if let cloister_protocol::Error::KeyServiceRefused(refusal) = error {
            converted.checks = refusal.checks().clone();
        }
        converted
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
            Error::Invalid(_) | Error::Absent(_) | Error::Untimely(_) => ErrorKind::Input,
            Error::Denied(_) => ErrorKind::Attestation,
            Error::Mismatch(_) => ErrorKind::Integrity,
            Error::TooLarge(_) => ErrorKind::Budget,
            Error::Busy(_) => ErrorKind::Overloaded,
            Error::System(_) => ErrorKind::Network,
        };
        Self::new(kind, error)
    }
}

macro_rules! convert_with_kind {
    ($($source:ty => $kind:expr,)+) => {
        $(impl From<$source> for Error {
            fn from(error: $source) -> Self {
                Self::new($kind(&error), error)
            }
        })+
    };
}

convert_with_kind! {
    cloister_vault::Error => ErrorKind::of_vault,
    cloister_graph::Error => |_| ErrorKind::Input,
    cloister_media::Error => ErrorKind::of_media,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}
