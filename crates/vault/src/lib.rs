//! The sealed container and its keys. `docs/formats.md` specifies the bytes.
//!
//! ```text
//! ┌────────┬──────────────────────┬───────────────────────┬───────────────────────┬───
//! │ header │ index: chunk, chunk… │ section 0: chunk, …   │ section 1: chunk, …   │ …
//! └────────┴──────────────────────┴───────────────────────┴───────────────────────┴───
//!            each chunk is ciphertext, then a tag, and decrypts on its own
//! ```
//!
//! The index holds the length of each section and a description whose meaning the caller gives.

#![warn(missing_docs)]

mod atomic;
mod blob;
pub mod cancel;
mod cipher;
mod error;
pub mod file;
mod header;
mod key;
mod key_file;
mod kind;
mod open;
mod reader;
mod spill;
mod writer;

pub use atomic::{Access, AtomicFile};
pub use blob::{Blob, BlobStatus, BlobStore, Cursor, FolderStore};
pub use cipher::Cipher;
pub use error::{Damage, Error};
pub use header::Digest;
pub use key::{FileKey, Key, RunId, random};
pub use key_file::KeyFile;
pub use kind::{Kind, MAX_CHUNK_LEN, MIN_CHUNK_LEN};
pub use open::{open_regular, read_bytes, read_start};
pub use reader::{Reader, digest, digest_of, is_sealed, kind_of};
pub use spill::{Spill, SpillHandle};
pub use writer::{CHUNK_LEN, FileSpec, Writer, seal};
