//! The audit log's format. `docs/formats.md` specifies it.
//!
//! Each server process writes one log, as a series of files that are called segments.
//!
//! ```text
//! segment   header │ record │ record │ …                   all in multiples of 512 bytes
//! header    magic │ version │ length │ COSE_Sign1 │ zeros
//! record    number │ SHA-256 of what precedes it │ encrypted entry │ signature
//! ```

mod keys;
mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::sync::Arc;

use cloister_attest::Time;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteArray;

pub use self::reader::{Record, Segment};
pub use self::writer::LogWriter;
use crate::messages::Envelope;
use crate::reports::{LogNumber, ServerId};
use crate::{AttestedSigner, CallerId, OwnerKey};

/// The size of every record. It is a disk's sector, so that a crash cannot tear one.
pub const RECORD_BYTES: usize = 512;
/// A longer name of a model is cut to this.
pub const MAX_MODEL_NAME_BYTES: usize = 96;

const MAGIC: &[u8; 8] = b"CLOISLOG";
const VERSION: u16 = 1;
const CONTENT_TYPE: &str = "application/cloister-audit+cbor";
const RECORD_LABEL: &str = "cloister/audit/v1/record";
/// The record's number and the digest.
const LINK_BYTES: usize = 8 + 32;
const SIGNATURE_BYTES: usize = 64;
const TAG_BYTES: usize = 16;
const ENTRY_BYTES: usize = RECORD_BYTES - LINK_BYTES - TAG_BYTES - SIGNATURE_BYTES;

/// What a record says.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    /// Milliseconds since 1970, by the host's clock.
    pub time: u64,
    /// What happened.
    pub event: Event,
}

/// What a server logs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// Someone called a model, or was refused.
    Call(Call),
    /// This many calls got no answer and no record of their own, since they came too fast.
    Skipped(u64),
    /// The key service has given the log this number.
    Registered(LogNumber),
    /// The server has stopped, and this is its last record.
    Stopped,
}

/// One call. It has nothing of the inputs or the outputs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Call {
    /// A random ID, which the call's receipt has too.
    #[serde(with = "serde_bytes")]
    pub id: [u8; 16],
    /// Who called.
    pub caller: CallerId,
    /// The start of the SHA-256 of the token or the certificate that they showed.
    pub credential: Option<ByteArray<8>>,
    /// The version of the deployment that admitted or refused them.
    pub deployment: u64,
    /// The name of a deployed model, and never other text from the caller.
    pub model: Option<String>,
    /// That model's version.
    pub version: Option<u64>,
    /// That model's identity.
    pub identity: Option<ByteArray<32>>,
    /// How the call ended.
    pub outcome: Outcome,
}

/// How a call ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The model ran, and its answer was released to the caller.
    Answered,
    /// The caller was not admitted.
    Unauthorized,
    /// The request or its values were refused.
    Invalid,
    /// The queue was full.
    Overloaded,
    /// The caller's deadline passed.
    Late,
    /// The caller went away.
    Abandoned,
    /// The server could not answer.
    Failed,
}

/// The signed start of a segment.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SegmentHeader {
    /// The segment's number in its log, from 0.
    pub segment: u64,
    /// The number of its first record, counted from 0 through the whole log.
    pub first_record: u64,
    /// When it was begun, by the host's clock.
    pub time: Time,
    /// The key that signs the log.
    pub signer: Arc<AttestedSigner>,
    /// The segment's key, encrypted to each owner.
    keys: Vec<(OwnerKey, Envelope<keys::SegmentKey>)>,
}

impl Outcome {
    /// Every outcome.
    pub const ALL: [Self; 7] = [
        Self::Answered,
        Self::Unauthorized,
        Self::Invalid,
        Self::Overloaded,
        Self::Late,
        Self::Abandoned,
        Self::Failed,
    ];

    /// Its name in the metrics and in `cloister audit`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Answered => "answered",
            Self::Unauthorized => "unauthorized",
            Self::Invalid => "invalid",
            Self::Overloaded => "overloaded",
            Self::Late => "late",
            Self::Abandoned => "abandoned",
            Self::Failed => "failed",
        }
    }
}

/// The name of a segment's file, without its extension.
pub fn stem(server: ServerId, segment: u64) -> String {
    format!("{server}-{segment:06}")
}
