//! Reading a request field by field as it arrives, so that the server can find memory for each
//! tensor before it takes that tensor's bytes.

use std::io;

use bytes::Bytes;
use prost::Message;
use prost::encoding::WireType;

use super::framing::{PREFIX_BYTES, field_header, malformed, message_len};
use super::messages::InferRequest;
use crate::inference::{MAX_NON_TENSOR_BYTES, Refusal};

/// The body of a call.
pub trait ByteSource: Send {
    /// Waits for the next bytes, and returns up to `max` of them. It returns none only at the end.
    /// No byte is lost if the future is dropped.
    fn take(&mut self, max: usize) -> impl Future<Output = io::Result<Bytes>> + Send;
}

/// Reads one message of a call, and never past its end.
pub struct MessageReader<'a, S> {
    source: &'a mut S,
    remaining: usize,
    is_compressed: bool,
    /// The encoded fields that [`Self::add_to_head`] has read.
    head: Vec<u8>,
}

/// The header of a field of a `ModelInferRequest`. Its value has yet to be read.
#[derive(Clone, Copy)]
pub struct Field {
    number: u32,
    /// The length of its value, in bytes.
    pub len: usize,
}

impl Field {
    /// Whether the value is an [`InputTensor`](super::InputTensor).
    pub fn is_input(self) -> bool {
        self.number == InferRequest::INPUT_FIELD
    }

    /// Whether the value is the elements of one input, in little-endian bytes.
    pub fn is_raw_input(self) -> bool {
        self.number == InferRequest::RAW_INPUT_FIELD
    }
}

impl<'a, S: ByteSource> MessageReader<'a, S> {
    /// Reads the prefix of the next message in `source`.
    pub async fn begin(source: &'a mut S) -> Result<Self, Refusal> {
        let (mut prefix, mut remaining) = ([0; PREFIX_BYTES], PREFIX_BYTES);
        fill(source, &mut prefix, &mut remaining).await.map_err(|_| malformed())?;
        let remaining = message_len(&prefix).ok_or_else(malformed)? - PREFIX_BYTES;
        Ok(Self { source, remaining, is_compressed: prefix[0] != 0, head: Vec::new() })
    }

    /// The bytes of the message that have not been read.
    pub fn remaining(&self) -> usize {
        self.remaining
    }

    /// Reads a whole message that carries no tensors.
    pub async fn decode<M: Message + Default>(mut self) -> Result<M, Refusal> {
        if self.remaining > MAX_NON_TENSOR_BYTES {
            return Err(malformed());
        }
        M::decode(self.bytes(self.remaining).await?).map_err(|_| malformed())
    }

    /// Reads the header of the next field of a `ModelInferRequest`, all of whose fields are
    /// length-delimited. The caller must then read the value, with [`Self::fill`], [`Self::bytes`]
    /// or [`Self::add_to_head`].
    pub async fn next_field(&mut self) -> Result<Option<Field>, Refusal> {
        if self.remaining == 0 {
            return Ok(None);
        }
        let (key, len) = (self.varint().await?, self.varint().await?);
        let is_valid = key & 7 == WireType::LengthDelimited as u64
            && (8..1 << 32).contains(&key)
            && len <= self.remaining as u64;
        let field = Field { number: (key >> 3) as u32, len: len as usize };
        is_valid.then_some(Some(field)).ok_or_else(malformed)
    }

    /// Reads the next `out.len()` bytes into `out`.
    pub async fn fill(&mut self, out: &mut [u8]) -> Result<(), Refusal> {
        if self.is_compressed {
            return Err(Refusal::compressed());
        }
        if out.len() > self.remaining {
            return Err(malformed());
        }
        let filled = fill(self.source, out, &mut self.remaining).await;
        filled.map_err(|error| Refusal::invalid(format!("the message did not arrive: {error}")))
    }

    /// Reads the next `len` bytes into new memory.
    pub async fn bytes(&mut self, len: usize) -> Result<Bytes, Refusal> {
        let mut bytes = vec![0; len];
        self.fill(&mut bytes).await.map(|()| bytes.into())
    }

    /// Reads the value of `field`, which is no tensor, and keeps it for [`Self::head`].
    pub async fn add_to_head(&mut self, field: Field) -> Result<(), Refusal> {
        let value = self.bytes(field.len).await?;
        self.head.extend(field_header(field.number, field.len));
        self.head.extend_from_slice(&value);
        Ok(())
    }

    /// Decodes the request's fields other than its inputs, as far as they have been read.
    pub fn head(&self) -> Result<InferRequest, Refusal> {
        InferRequest::decode(&self.head[..]).map_err(|_| malformed())
    }

    /// Discards the rest of the message, so that the next one can be read. Returns the request's
    /// ID, which is empty unless it had been read before.
    pub async fn skip(mut self) -> Result<Option<String>, Refusal> {
        while self.remaining > 0 {
            let piece = self.source.take(self.remaining).await.ok();
            self.remaining -= piece.filter(|piece| !piece.is_empty()).ok_or_else(malformed)?.len();
        }
        Ok(self.head().ok().map(|head| head.id))
    }

    async fn varint(&mut self) -> Result<u64, Refusal> {
        let (mut value, mut byte) = (0, [0]);
        for shift in (0..64).step_by(7) {
            self.fill(&mut byte).await?;
            value |= u64::from(byte[0] & 0x7f) << shift;
            if byte[0] < 0x80 {
                return Ok(value);
            }
        }
        Err(malformed())
    }
}

/// Lowers `remaining` with each piece, so that it is right even if the future is dropped half way.
async fn fill(
    source: &mut impl ByteSource,
    mut out: &mut [u8],
    remaining: &mut usize,
) -> io::Result<()> {
    while !out.is_empty() {
        let piece = source.take(out.len()).await?;
        if piece.is_empty() {
            return Err(io::Error::other("the body ended"));
        }
        out.split_off_mut(..piece.len()).expect("it is no longer").copy_from_slice(&piece);
        *remaining -= piece.len();
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Hands out its bytes in pieces of at most the given size.
    struct Pieces(Bytes, usize);

    impl ByteSource for Pieces {
        async fn take(&mut self, max: usize) -> io::Result<Bytes> {
            Ok(self.0.split_to(max.min(self.1).min(self.0.len())))
        }
    }

    #[tokio::test]
    async fn messages_are_read_or_skipped_alike_in_pieces_of_any_size() {
        // The ID "a", and then 300 bytes of raw contents.
        let message = [&[0, 0, 0, 1, 50, 0x1a, 1, b'a', 0x3a, 0xac, 2][..], &[9; 300]].concat();
        for size in [1, 2, 3, 7, 1000] {
            let mut source = Pieces(message.repeat(2).into(), size);
            for is_skipped in [true, false] {
                let mut reader = MessageReader::begin(&mut source).await.unwrap();
                let id = reader.next_field().await.unwrap().unwrap();
                reader.add_to_head(id).await.unwrap();
                let raw = reader.next_field().await.unwrap().unwrap();
                assert!(raw.is_raw_input() && !id.is_input());
                if !is_skipped {
                    assert_eq!(reader.bytes(raw.len).await.unwrap(), &[9; 300][..]);
                    assert!(reader.next_field().await.unwrap().is_none());
                }
                assert_eq!(reader.skip().await.unwrap().as_deref(), Some("a"));
            }
            assert!(source.0.is_empty());
        }
    }

    #[tokio::test]
    async fn a_field_that_is_scalar_unnumbered_or_longer_than_its_message_is_refused() {
        for field in [[0x08, 0], [0x02, 0], [0x3a, 1]] {
            let mut source = Pieces([&[0, 0, 0, 0, 2][..], &field, &[0; 9]].concat().into(), 100);
            let mut reader = MessageReader::begin(&mut source).await.unwrap();
            assert!(reader.next_field().await.is_err(), "{field:?}");
        }
    }
}
