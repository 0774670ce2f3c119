//! Message prefixes, field headers and the padding field.
//!
//! ```text
//! prefix                          message
//! ┌────────────┬───────────────┬────────┬───────────────────────────────────────────┐
//! │ compressed │ length        │ fields │ padding, in responses to inference:       │
//! │ 1 byte     │ 4, big-endian │        │ key (2 bytes), length (5 bytes) and zeros │
//! └────────────┴───────────────┴────────┴───────────────────────────────────────────┘
//! ```

use prost::Message;
use prost::encoding::{WireType, decode_key, decode_varint, encode_key, encode_varint};

use crate::inference::Refusal;

/// The size of the prefix before each message.
pub const PREFIX_BYTES: usize = 5;
/// The most that a field's key and length take, and exactly what those of the padding take.
pub(super) const FIELD_HEADER_BYTES: usize = 7;
/// Far above the protocol's own field numbers, so clients skip it. It is the last number whose key
/// takes two bytes.
const PADDING_FIELD: u32 = 2047;

/// The length of the message that starts `stream`, prefix included. `None` until the whole prefix
/// has arrived.
pub fn message_len(stream: &[u8]) -> Option<usize> {
    let [_, len @ ..] = *stream.first_chunk::<PREFIX_BYTES>()?;
    Some(PREFIX_BYTES + u32::from_be_bytes(len) as usize)
}

/// Encodes `message` behind its prefix.
pub fn framed(message: &impl Message) -> Vec<u8> {
    [&prefix(message.encoded_len() as u32)[..], &message.encode_to_vec()].concat()
}

/// The refusal of bytes that are not the expected message.
pub fn malformed() -> Refusal {
    Refusal::invalid("the message is not valid")
}

/// The prefix of an uncompressed message of `len` bytes.
pub(super) fn prefix(len: u32) -> [u8; PREFIX_BYTES] {
    let [a, b, c, d] = len.to_be_bytes();
    [0, a, b, c, d]
}

/// The key and the length of a field whose `len` bytes follow.
pub(super) fn field_header(number: u32, len: usize) -> Vec<u8> {
    let mut header = Vec::new();
    encode_key(number, WireType::LengthDelimited, &mut header);
    encode_varint(len as u64, &mut header);
    header
}

/// The key and the length of the padding field. The length always takes five bytes, which every
/// decoder allows, so that a message can be padded to any size.
pub(super) fn padding_header(zeros: usize) -> Vec<u8> {
    let mut header = Vec::new();
    encode_key(PADDING_FIELD, WireType::LengthDelimited, &mut header);
    header.extend([0, 7, 14, 21].map(|shift| (zeros >> shift) as u8 | 0x80));
    header.push((zeros >> 28) as u8);
    header
}

/// Takes the next field off `message` without a copy, and returns its number and its value's bytes.
pub(super) fn split_field<'a>(message: &mut &'a [u8]) -> Option<(u32, &'a [u8])> {
    let (number, kind) = decode_key(message).ok()?;
    let len = match kind {
        WireType::Varint => message.iter().position(|byte| *byte < 0x80)? + 1,
        WireType::ThirtyTwoBit => 4,
        WireType::SixtyFourBit => 8,
        WireType::LengthDelimited => decode_varint(message).ok()?.try_into().ok()?,
        WireType::StartGroup | WireType::EndGroup => return None,
    };
    Some((number, message.split_off(..len)?))
}
