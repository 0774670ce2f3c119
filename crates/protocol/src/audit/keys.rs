//! The key of a segment's records, and how it reaches the owners.
//!
//! An owner is known only by an Ed25519 key. Its X25519 form (RFC 7748, section 4.1) receives the
//! segment's key, so a backup owner can read the log from their appointment on.

use cloister_vault::Key;
use curve25519_dalek::edwards::CompressedEdwardsY;
use hpke::kem::X25519HkdfSha256 as X25519;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use ring::digest::{SHA512, digest};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::messages::{Content, Envelope, Secret, decode, encode};
use crate::{Owner, OwnerKey};

#[derive(Serialize, Deserialize)]
pub(super) struct SegmentKey(Secret);

impl Content for SegmentKey {
    const LABEL: &str = "cloister/audit/v1/key";
}

impl SegmentKey {
    pub fn generate() -> Self {
        Self(Secret::of(&Key::generate()))
    }

    /// `None` if `owner` is no point on the curve, and so nobody's key.
    pub fn wrap(&self, owner: OwnerKey) -> Option<Envelope<Self>> {
        let public = CompressedEdwardsY(owner.0).decompress()?.to_montgomery();
        Envelope::seal_with::<X25519>(&encode(self), public.as_bytes()).ok()
    }

    pub fn unwrap(envelope: &Envelope<Self>, owner: &Owner) -> Option<Self> {
        let expanded = digest(&SHA512, owner.seed().expose());
        let opened = Zeroizing::new(envelope.open_with::<X25519>(&expanded.as_ref()[..32]).ok()?);
        decode::<Self>(&opened).ok().filter(|key| key.0.to_key().is_ok())
    }

    /// Encrypts the entry of record `number`, and appends the tag.
    pub fn seal(&self, number: u64, entry: &mut Vec<u8>) {
        let sealed = self.cipher().seal_in_place_append_tag(nonce(number), Aad::empty(), entry);
        sealed.expect("an entry is short");
    }

    pub fn open<'a>(&self, number: u64, sealed: &'a mut [u8]) -> Option<&'a mut [u8]> {
        self.cipher().open_in_place(nonce(number), Aad::empty(), sealed).ok()
    }

    fn cipher(&self) -> LessSafeKey {
        LessSafeKey::new(UnboundKey::new(&CHACHA20_POLY1305, &self.0.0).expect("it has 32 bytes"))
    }
}

fn nonce(number: u64) -> Nonce {
    let mut nonce = [0; 12];
    nonce[..8].copy_from_slice(&number.to_le_bytes());
    Nonce::assume_unique_for_key(nonce)
}
