//! How a secret travels to an attested enclave.

use std::marker::PhantomData;

use cloister_attest::{Binding, Nonce, Role, Verified};
use hpke::aead::ChaCha20Poly1305;
use hpke::kdf::HkdfSha256;
use hpke::kem::X25519HkdfSha256 as Kem;
use hpke::{Deserializable, Kem as _, OpModeR, OpModeS, Serializable};
use zeroize::Zeroizing;

use crate::messages::{Applicant, Content, Envelope, decode, encode};
use crate::{Error, Prover};

/// An enclave's key for a single envelope.
pub struct Recipient {
    private: <Kem as hpke::Kem>::PrivateKey,
    /// The X25519 public key, which the enclave's evidence is bound to.
    pub public: Vec<u8>,
}

impl<T: Content> Envelope<T> {
    /// Encrypts `content` to the key of a verified enclave. This is the only way for a secret to
    /// leave the key service.
    pub fn seal(content: &T, to: &Verified) -> Result<Self, Error> {
        let sealed = Deserializable::from_bytes(to.key()).and_then(|key| {
            hpke::single_shot_seal::<ChaCha20Poly1305, HkdfSha256, Kem>(
                &OpModeS::Base,
                &key,
                T::LABEL.as_bytes(),
                &encode(content),
                &[],
            )
        });
        let (encapsulated, ciphertext) =
            sealed.map_err(|_| Error::Invalid("the enclave's key is not an X25519 key".into()))?;
        Ok(Self {
            encapsulated: encapsulated.to_bytes().to_vec(),
            ciphertext,
            content: PhantomData,
        })
    }
}

impl Recipient {
    /// Generates a fresh key pair.
    pub fn generate() -> Self {
        let (private, public) = Kem::gen_keypair();
        Self { private, public: public.to_bytes().to_vec() }
    }

    /// Decrypts `envelope`, and discards the key.
    pub fn open<T: Content>(self, envelope: &Envelope<T>) -> Result<T, Error> {
        let opened = Deserializable::from_bytes(&envelope.encapsulated).and_then(|encapsulated| {
            hpke::single_shot_open::<ChaCha20Poly1305, HkdfSha256, Kem>(
                &OpModeR::Base,
                &self.private,
                &encapsulated,
                T::LABEL.as_bytes(),
                &envelope.ciphertext,
                &[],
            )
        });
        let opened =
            opened.map_err(|_| Error::Untrusted("the keys are for another enclave".into()));
        decode(&Zeroizing::new(opened?))
    }
}

impl Prover {
    /// Makes a fresh key and evidence bound to it. Send the [`Applicant`], and open the answer with
    /// the [`Recipient`].
    pub async fn apply(
        &self,
        role: Role,
        statement: &[u8],
        nonce: &Nonce,
    ) -> Result<(Recipient, Applicant), Error> {
        let recipient = Recipient::generate();
        let key = recipient.public.clone();
        let evidence =
            self.evidence(Binding { role, key: &key, statement, nonce }.report_data()).await?;
        Ok((recipient, Applicant { key: key.into(), evidence }))
    }
}
