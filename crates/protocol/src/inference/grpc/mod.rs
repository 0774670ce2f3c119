//! The protocol's gRPC form: all of its protobuf and all of its framing.
//!
//! `prost` encodes and decodes the [`messages`]. Only tensor data is framed by hand, because a
//! library would hold a whole message in memory, outside the server's budget.
//!
//! | module | what it has |
//! |---|---|
//! | `framing` | message prefixes, field headers and the padding field |
//! | `reader` | a request, read field by field as it arrives |
//! | `input` | one input tensor, with typed or raw contents |
//! | `response` | the bytes around a response's tensors |
//! | `status` | HTTP headers and trailers: status codes and deadlines |
//! | `proxy` | the rewriting that `cloister proxy` does |

mod framing;
mod input;
pub mod messages;
mod proxy;
mod reader;
mod response;
mod status;

pub use framing::{PREFIX_BYTES, framed, malformed, message_len};
pub use input::InputTensor;
pub use proxy::{streamed, with_raw_tensors};
pub use reader::{ByteSource, Field, MessageReader};
pub use response::{CallKind, OutputLen, ResponseLayout, stream_failure};
pub use status::{reason_in, refuse, respond, status, status_after_run, timeout};

/// The start of each call's path.
pub const SERVICE: &str = "/inference.GRPCInferenceService/";
