//! WASI's error numbers.

use std::io;

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Errno {
    #[error("the policy does not allow it")]
    Access = 2,
    #[error("no such descriptor")]
    BadDescriptor = 8,
    #[error("it already exists")]
    Exists = 20,
    #[error("an address is outside the program's memory")]
    Fault = 21,
    #[error("it is not UTF-8")]
    IllegalSequence = 25,
    #[error("an argument is invalid")]
    Invalid = 28,
    #[error("it is a folder")]
    IsFolder = 31,
    #[error("too many links")]
    Loop = 32,
    #[error("too many files are open")]
    TooManyOpen = 33,
    #[error("the name is too long")]
    NameTooLong = 37,
    #[error("there is no such file")]
    NotFound = 44,
    #[error("the policy's `storage` or `files` limit is used up")]
    NoSpace = 51,
    #[error("it is not a folder")]
    NotFolder = 54,
    #[error("it is not empty")]
    NotEmpty = 55,
    #[error("it is not a socket")]
    NotSocket = 57,
    #[error("it is not permitted")]
    NotPermitted = 63,
    #[error("a stream cannot seek")]
    IllegalSeek = 70,
    #[error("it is outside the opened folder, or the descriptor lacks the right")]
    NotCapable = 76,
}

impl From<Errno> for io::Error {
    fn from(errno: Errno) -> Self {
        Self::other(errno)
    }
}
