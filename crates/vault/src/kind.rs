//! What a sealed file can hold, and the chunk lengths that each kind allows.

use std::fmt;

/// The most plaintext bytes in one chunk.
pub const MAX_CHUNK_LEN: usize = 256 << 10;
/// The smallest chunk length that a header may declare.
pub const MIN_CHUNK_LEN: usize = 64;

/// What a sealed file holds. The discriminant is its code in the header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A model's graph and weights.
    Model = 1,
    /// The key service's stored state.
    KeyService = 2,
    /// A data set for training.
    Data = 3,
    /// A checkpoint of a training run.
    TrainingState = 4,
    /// The settings and inputs of a training run, as its owner fixed them.
    Run = 5,
    /// The progress and metrics of a training run.
    Report = 6,
    /// An arbitrary file, for a job.
    File = 7,
}

impl Kind {
    pub(crate) const ALL: [Self; 7] = [
        Self::Model,
        Self::KeyService,
        Self::Data,
        Self::TrainingState,
        Self::Run,
        Self::Report,
        Self::File,
    ];

    /// Whether a file of this kind may have that chunk length. A data set's chunks are sized to its
    /// examples, so that each example can be read alone.
    pub(crate) fn allows(self, chunk_len: usize) -> bool {
        (MIN_CHUNK_LEN..=MAX_CHUNK_LEN).contains(&chunk_len)
            && (self == Self::Data || (chunk_len >= 4 << 10 && chunk_len.is_power_of_two()))
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Model => "a model",
            Self::KeyService => "a key service's state",
            Self::Data => "a data set",
            Self::TrainingState => "the checkpoint of a training run",
            Self::Run => "the order for a training run",
            Self::Report => "the report of a training run",
            Self::File => "a file for a job",
        })
    }
}
