//! Turns entries into the bytes of a log.

use std::sync::Arc;

use cloister_attest::Time;
use cloister_net::Fingerprint;

use super::keys::SegmentKey;
use super::{
    CONTENT_TYPE, ENTRY_BYTES, Entry, MAGIC, RECORD_BYTES, RECORD_LABEL, SegmentHeader, VERSION,
    stem,
};
use crate::messages::encode;
use crate::{AttestedSigner, Deployment, LogPiece, Signer};

/// The end of a log. Each piece that it returns must be stored before the next is.
pub struct LogWriter {
    signer: Arc<Signer>,
    key: SegmentKey,
    segment: u64,
    records: u64,
    /// The length of the segment.
    len: u64,
    /// The digest of the last record, or of the header.
    last: Fingerprint,
}

impl LogWriter {
    /// Begins a segment that the owners of `deployment` can read: the first of a log, or the one
    /// after `previous`.
    pub fn begin(
        previous: Option<&Self>,
        (signer, attested): (Arc<Signer>, Arc<AttestedSigner>),
        deployment: &Deployment,
        time: Time,
    ) -> (Self, LogPiece) {
        let (segment, records) = previous.map_or((0, 0), |it| (it.segment + 1, it.records));
        let key = SegmentKey::generate();
        let keys = deployment.owners().filter_map(|it| Some((it, key.wrap(it)?))).collect();
        let header = SegmentHeader { segment, first_record: records, time, signer: attested, keys };
        let signed = signer.sign_cose(CONTENT_TYPE, encode(&header).to_vec());
        let len = (signed.len() as u32).to_le_bytes();
        let mut bytes = [&MAGIC[..], &VERSION.to_le_bytes(), &len, &signed].concat();
        bytes.resize(bytes.len().next_multiple_of(RECORD_BYTES), 0);
        let last = Fingerprint::of(&bytes);
        let mut writer = Self { signer, key, segment, records, len: 0, last };
        let piece = writer.piece(bytes);
        (writer, piece)
    }

    /// Adds a record for each entry.
    pub fn append<'a>(&mut self, entries: impl ExactSizeIterator<Item = &'a Entry>) -> LogPiece {
        let mut bytes = Vec::with_capacity(entries.len() * RECORD_BYTES);
        for entry in entries {
            let mut sealed = encode(entry).to_vec();
            assert!(sealed.len() <= ENTRY_BYTES, "names are limited so that an entry fits");
            sealed.resize(ENTRY_BYTES, 0);
            self.key.seal(self.records, &mut sealed);
            let mut record =
                [&self.records.to_le_bytes()[..], &self.last.bytes(), &sealed].concat();
            record.extend(self.signer.sign(RECORD_LABEL, &record));
            (self.records, self.last) = (self.records + 1, Fingerprint::of(&record));
            bytes.extend(record);
        }
        self.piece(bytes)
    }

    /// The records in all segments so far.
    pub fn records(&self) -> u64 {
        self.records
    }

    /// The bytes in this segment so far.
    pub fn segment_bytes(&self) -> u64 {
        self.len
    }

    fn piece(&mut self, bytes: Vec<u8>) -> LogPiece {
        let offset = self.len;
        self.len += bytes.len() as u64;
        LogPiece { stem: stem(self.signer.id(), self.segment), offset, bytes: bytes.into() }
    }
}
