//! How a secret travels to an attested enclave.

use std::marker::PhantomData;

use cloister_attest::{Binding, Nonce, Role, Verified};
use hpke::aead::ChaCha20Poly1305;
use hpke::kdf::HkdfSha256;
use hpke::kem::{X25519HkdfSha256 as X25519, XWing};
use hpke::{Deserializable, HpkeError, OpModeR, OpModeS, Serializable};
use zeroize::Zeroizing;

use crate::messages::{Applicant, Content, Envelope, Kem, decode, encode};
use crate::{Error, Prover};

const X25519_KEY_LEN: usize = 32;

/// An enclave's key for a single envelope.
pub struct Recipient {
    kem: Kem,
    private: Zeroizing<Vec<u8>>,
    /// The public key, which the enclave's evidence is bound to.
    pub public: Vec<u8>,
}

impl<T: Content> Envelope<T> {
    /// Encrypts `content` to the key of a verified enclave. This is the only way for a secret to
    /// leave the key service.
    pub fn seal(content: &T, to: &Verified) -> Result<Self, Error> {
        let seal = match to.key().len() {
            X25519_KEY_LEN => Self::seal_with::<X25519>,
            _ => Self::seal_with::<XWing>,
        };
        seal(&encode(content), to.key())
            .map_err(|_| Error::Invalid("the enclave's key is not an X-Wing key".into()))
    }

    pub(crate) fn seal_with<K: hpke::Kem>(content: &[u8], key: &[u8]) -> Result<Self, HpkeError> {
        let (encapsulated, ciphertext) = hpke::single_shot_seal::<ChaCha20Poly1305, HkdfSha256, K>(
            &OpModeS::Base,
            &Deserializable::from_bytes(key)?,
            T::LABEL.as_bytes(),
            content,
            &[],
        )?;
        Ok(Self {
            encapsulated: encapsulated.to_bytes().to_vec(),
            ciphertext,
            content: PhantomData,
        })
    }

    pub(crate) fn open_with<K: hpke::Kem>(&self, key: &[u8]) -> Result<Vec<u8>, HpkeError> {
        hpke::single_shot_open::<ChaCha20Poly1305, HkdfSha256, K>(
            &OpModeR::Base,
            &Deserializable::from_bytes(key)?,
            &Deserializable::from_bytes(&self.encapsulated)?,
            T::LABEL.as_bytes(),
            &self.ciphertext,
            &[],
        )
    }
}

impl Recipient {
    /// Generates a fresh key pair.
    pub fn generate(kem: Kem) -> Self {
        match kem {
            Kem::X25519 => Self::generate_with::<X25519>(kem),
            Kem::XWing => Self::generate_with::<XWing>(kem),
        }
    }

    /// Decrypts `envelope`, and discards the key.
    pub fn open<T: Content>(self, envelope: &Envelope<T>) -> Result<T, Error> {
        let opened = match self.kem {
            Kem::X25519 => envelope.open_with::<X25519>(&self.private),
            Kem::XWing => envelope.open_with::<XWing>(&self.private),
        };
        let opened =
            opened.map_err(|_| Error::Untrusted("the keys are for another enclave".into()));
        decode(&Zeroizing::new(opened?))
    }

    fn generate_with<K: hpke::Kem>(kem: Kem) -> Self {
        let ((key, public), mut private) =
            (K::gen_keypair(), Zeroizing::new(vec![0; K::PrivateKey::size()]));
        key.write_exact(&mut private);
        Self { kem, private, public: public.to_bytes().to_vec() }
    }
}

impl Prover {
    /// Makes a fresh key and evidence bound to it. Send the [`Applicant`], and open the answer with
    /// the [`Recipient`].
    pub async fn apply(
        &self,
        (role, kem): (Role, Kem),
        statement: &[u8],
        nonce: &Nonce,
    ) -> Result<(Recipient, Applicant), Error> {
        let recipient = Recipient::generate(kem);
        let key = recipient.public.clone();
        let evidence =
            self.evidence(Binding { role, key: &key, statement, nonce }.report_data()).await?;
        Ok((recipient, Applicant { key: key.into(), evidence }))
    }
}
