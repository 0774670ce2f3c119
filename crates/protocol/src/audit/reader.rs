//! Reads one segment of a log.

use cloister_net::Fingerprint;

use super::keys::SegmentKey;
use super::{
    CONTENT_TYPE, Entry, LINK_BYTES, MAGIC, RECORD_BYTES, RECORD_LABEL, SIGNATURE_BYTES,
    SegmentHeader, VERSION,
};
use crate::messages::decode;
use crate::{AttestedSigner, Error, Owner};

/// A segment whose header has a valid signature. The caller must verify the header's signer.
pub struct Segment<'a> {
    /// What the segment says about itself.
    pub header: SegmentHeader,
    /// The digest of the header's bytes.
    start: Fingerprint,
    body: &'a [u8],
}

/// A record with a valid signature.
pub struct Record {
    /// Its number in the log.
    pub number: u64,
    /// Whether it was written right after the bytes that precede it in the file.
    pub is_linked: bool,
    /// `None` if it is not encrypted to the reader.
    pub entry: Option<Entry>,
}

impl<'a> Segment<'a> {
    /// Parses a whole file. [`Error::Untrusted`] means that its header is damaged.
    pub fn open(bytes: &'a [u8]) -> Result<Self, Error> {
        let read = || {
            let (version, rest) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
            let (len, rest) = rest.split_first_chunk()?;
            let (signed, rest) = rest.split_at_checked(u32::from_le_bytes(*len) as usize)?;
            let end = bytes.len() - rest.len();
            let (head, body) = bytes.split_at_checked(end.next_multiple_of(RECORD_BYTES))?;
            let (payload, key) = AttestedSigner::open_cose(signed, CONTENT_TYPE)?;
            let header: SegmentHeader = decode(&payload).ok()?;
            let is_whole = u16::from_le_bytes(*version) == VERSION
                && header.signer.key == key
                && head[end..].iter().all(|byte| *byte == 0);
            is_whole.then(|| Self { header, start: Fingerprint::of(head), body })
        };
        read().ok_or_else(|| {
            Error::Untrusted("its header is edited, cut, missing or from a newer release".into())
        })
    }

    /// Each record in the order of the file, or `None` for one that is edited or cut.
    pub fn records(&self, reader: &Owner) -> impl Iterator<Item = Option<Record>> {
        let own = self.header.keys.iter().find(|(owner, _)| *owner == reader.public_key());
        let key = own.and_then(|(_, envelope)| SegmentKey::unwrap(envelope, reader));
        let mut last = self.start;
        self.body.chunks(RECORD_BYTES).map(move |record| {
            let before = std::mem::replace(&mut last, Fingerprint::of(record));
            let (signed, signature) = record.split_at_checked(RECORD_BYTES - SIGNATURE_BYTES)?;
            self.header.signer.has_signed(RECORD_LABEL, signed, signature).then_some(())?;
            let (link, sealed) = signed.split_at(LINK_BYTES);
            let (number, previous) = link.split_first_chunk()?;
            let (number, mut sealed) = (u64::from_le_bytes(*number), sealed.to_vec());
            let entry = key.as_ref().and_then(|key| decode(key.open(number, &mut sealed)?).ok());
            Some(Record { number, is_linked: previous == before.bytes(), entry })
        })
    }
}
