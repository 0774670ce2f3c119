//! A service's secrets, and how they travel to an attested server.

use cloister_attest::Verified;
use cloister_vault::Key;
use hpke::aead::ChaCha20Poly1305;
use hpke::kdf::HkdfSha256;
use hpke::kem::X25519HkdfSha256 as Kem;
use hpke::{Deserializable, Kem as _, OpModeR, OpModeS, Serializable};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::deployment::Signed;
use crate::https::TlsIdentity;
use crate::protocol::{Envelope, Listing, Secret, decode, encode};
use crate::{Deployment, Error, ServiceId};

const INFO: &[u8] = b"cloister/grant/v1";

/// All that the key service keeps of a service.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Record {
    pub deployment: Signed,
    pub keys: Vec<Secret>,
    pub identity: TlsIdentity,
}

/// What a server needs to serve.
pub struct Grant {
    pub deployment: Deployment,
    /// One for each of the deployment's models.
    pub keys: Vec<Key>,
    pub identity: TlsIdentity,
}

/// A server's key for a single release.
pub(crate) struct Recipient {
    private: <Kem as hpke::Kem>::PrivateKey,
    pub public: Vec<u8>,
}

impl Record {
    pub fn listing(&self) -> Listing {
        let certificate = self.identity.certificate().to_vec();
        Listing { deployment: self.deployment.clone(), certificate }
    }

    /// The only way out of the key service for a secret, and it takes the verifier's word.
    pub fn seal_to(&self, server: &Verified) -> Result<Envelope, Error> {
        let sealed = Deserializable::from_bytes(server.key()).and_then(|key| {
            let mode = OpModeS::Base;
            hpke::single_shot_seal::<ChaCha20Poly1305, HkdfSha256, Kem>(
                &mode,
                &key,
                INFO,
                &encode(self),
                &[],
            )
        });
        let (encapsulated, ciphertext) =
            sealed.map_err(|_| Error::Invalid("the server's key is not an X25519 key".into()))?;
        Ok(Envelope { encapsulated: encapsulated.to_bytes().to_vec(), ciphertext })
    }
}

impl Recipient {
    pub fn generate() -> Self {
        let (private, public) = Kem::gen_keypair();
        Self { private, public: public.to_bytes().to_vec() }
    }

    pub fn open(self, envelope: &Envelope, service: &ServiceId) -> Result<Grant, Error> {
        let opened = Deserializable::from_bytes(&envelope.encapsulated).and_then(|encapsulated| {
            hpke::single_shot_open::<ChaCha20Poly1305, HkdfSha256, Kem>(
                &OpModeR::Base,
                &self.private,
                &encapsulated,
                INFO,
                &envelope.ciphertext,
                &[],
            )
        });
        let opened = opened.map_err(|_| Error::Untrusted("the keys are for another server".into()));
        let record: Record = decode(&Zeroizing::new(opened?))?;
        let deployment = record.deployment.open_for(service)?;
        let keys = record.keys.iter().map(Secret::to_key).collect::<Result<Vec<_>, _>>()?;
        if keys.len() != deployment.models.len() {
            return Err(Error::Untrusted("the keys do not fit the deployment".into()));
        }
        Ok(Grant { deployment, keys, identity: record.identity })
    }
}
