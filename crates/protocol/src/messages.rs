//! The key service's messages: CBOR, posted over one TLS connection.

use std::io;
use std::marker::PhantomData;

use cloister_attest::{Binding, Evidence, Nonce, Policy, Role};
use cloister_net::TlsIdentity;
use cloister_vault::Key;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteArray, ByteBuf};
use zeroize::Zeroizing;

use crate::{Error, Owner, OwnerKey, ServiceId, Signed};

pub const MAX_MESSAGE_BYTES: usize = 1 << 20;
const ORDER_LABEL: &str = "cloister/order/v1";

/// A request, its path and its answer.
pub trait Request: Serialize + DeserializeOwned + Send + 'static {
    const PATH: &str;
    type Answer: Serialize + DeserializeOwned;
}

macro_rules! requests {
    ($($request:ty, $path:literal => $answer:ty;)+) => {
        $(impl Request for $request {
            const PATH: &str = $path;
            type Answer = $answer;
        })+
    };
}

requests! {
    Attest, "/v1/attest" => Attestation;
    Challenge, "/v1/challenge" => Nonce;
    Describe, "/v1/describe" => Option<Listing>;
    Watch, "/v1/watch" => Option<u64>;
    Release, "/v1/release" => Envelope<Granted>;
    Certify, "/v1/certify" => ByteBuf;
    RaiseFloor, "/v1/raise-floor" => ();
    Join, "/v1/join" => Envelope<StorageKey>;
    Receive, "/v1/receive" => Successor;
    SignedCommand<Deploy>, "/v1/deploy" => Listing;
    SignedCommand<HandOver>, "/v1/hand-over" => Envelope<ModelKeys>;
    SignedCommand<List>, "/v1/list" => Vec<ServiceId>;
}

#[derive(Serialize, Deserialize)]
pub struct Attest {
    pub nonce: Nonce,
}

/// The evidence is bound to the connection's certificate and to the charter.
#[derive(Serialize, Deserialize)]
pub struct Attestation {
    pub evidence: Evidence,
    pub charter: ByteBuf,
}

/// Asks for a nonce that is good for the next [`SignedCommand`] or [`Applicant`] on this connection.
#[derive(Serialize, Deserialize)]
pub struct Challenge;

/// Has the policy for joining brought up to the floor that the replica's own collateral allows.
/// Anyone may ask, since only the vendor's signatures decide how far.
#[derive(Serialize, Deserialize)]
pub struct RaiseFloor;

#[derive(Serialize, Deserialize)]
pub struct Describe {
    pub service: ServiceId,
}

#[derive(Serialize, Deserialize)]
pub struct Listing {
    pub deployment: Signed,
    /// The certificate that signs those of the servers. Empty for a service that has ended.
    pub authority: ByteBuf,
    /// The same for the old code of an upgrade that overlaps. Otherwise empty.
    pub earlier: ByteBuf,
}

/// Answered with the service's version, as soon as it is another; or with none, if the server must
/// start over.
#[derive(Serialize, Deserialize)]
pub struct Watch {
    pub service: ServiceId,
    pub version: u64,
}

/// An enclave that asks for a secret.
#[derive(Serialize, Deserialize)]
pub struct Applicant {
    /// A fresh HPKE public key, which the evidence is bound to.
    pub key: ByteBuf,
    pub evidence: Evidence,
}

#[derive(Serialize, Deserialize)]
pub struct Release {
    pub service: ServiceId,
    pub server: Applicant,
}

/// Asks for a certificate for an instance's own P-256 key, which is the applicant's.
#[derive(Serialize, Deserialize)]
pub struct Certify {
    pub service: ServiceId,
    pub policy: ByteArray<32>,
    pub instance: Applicant,
}

#[derive(Serialize, Deserialize)]
pub struct Granted {
    pub deployment: Signed,
    pub keys: ModelKeys,
    pub identity: TlsIdentity,
}

#[derive(Serialize, Deserialize)]
pub struct Join(pub Applicant);

#[derive(Serialize, Deserialize)]
pub struct StorageKey(pub Secret);

/// Asks a key service to apply for the keys that another one holds, under that one's challenge.
#[derive(Serialize, Deserialize)]
pub struct Receive {
    pub nonce: Nonce,
}

#[derive(Serialize, Deserialize)]
pub struct Successor {
    pub applicant: Applicant,
    pub charter: ByteBuf,
}

/// A command, signed together with the challenge so that it works once.
#[derive(Serialize, Deserialize)]
pub struct SignedCommand<C> {
    signer: OwnerKey,
    command: Secret,
    signature: ByteBuf,
    #[serde(skip)]
    kind: PhantomData<fn() -> C>,
}

#[derive(Serialize, Deserialize)]
pub struct Deploy {
    pub deployment: Signed,
    /// The version that the owner has read, so that two changes cannot undo each other.
    pub replaces: Option<u64>,
    /// Those of the models that the key service does not have yet.
    pub keys: ModelKeys,
    /// Or the same from another key service, after a [`Receive`].
    pub handed: Option<Envelope<ModelKeys>>,
    pub rotate: bool,
    pub overlap: bool,
}

#[derive(Serialize, Deserialize)]
pub struct HandOver {
    pub service: ServiceId,
    /// The owner's approval: all that the successor and its replicas may be.
    pub policy: Policy,
    pub successor: Successor,
}

/// Asks for the signer's services.
#[derive(Serialize, Deserialize)]
pub struct List;

pub trait Content: Serialize + DeserializeOwned {
    const LABEL: &str;
}

#[derive(Serialize, Deserialize)]
pub struct Envelope<T> {
    #[serde(with = "serde_bytes")]
    pub(crate) encapsulated: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub(crate) ciphertext: Vec<u8>,
    #[serde(skip)]
    pub(crate) content: PhantomData<fn() -> T>,
}

/// Each with the digest of its sealed file.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ModelKeys(pub Vec<(ByteArray<32>, Secret)>);

/// Bytes that are wiped when dropped and have no `Debug` output.
#[derive(Clone, Serialize, Deserialize)]
pub struct Secret(#[serde(with = "serde_bytes")] pub Vec<u8>);

impl Content for Granted {
    const LABEL: &str = "cloister/grant/v2";
}

impl Content for StorageKey {
    const LABEL: &str = "cloister/storage-key/v1";
}

impl Content for ModelKeys {
    const LABEL: &str = "cloister/hand-over/v1";
}

impl Applicant {
    pub fn binding<'a>(&'a self, role: Role, statement: &'a [u8], nonce: &'a Nonce) -> Binding<'a> {
        Binding { role, key: &self.key, statement, nonce }
    }
}

impl<C: Serialize + DeserializeOwned> SignedCommand<C>
where
    Self: Request,
{
    pub fn sign(command: &C, owner: &Owner, challenge: &Nonce) -> Self {
        let command = Secret(std::mem::take(&mut *encode(command)));
        let signature = owner.sign(ORDER_LABEL, &[Self::PATH.as_bytes(), challenge, &command.0]);
        Self { signer: owner.public_key(), command, signature: signature.into(), kind: PhantomData }
    }

    pub fn open(&self, challenge: &Nonce) -> Result<(OwnerKey, C), Error> {
        let parts = [Self::PATH.as_bytes(), challenge, &self.command.0];
        if !self.signer.signed(ORDER_LABEL, &parts, &self.signature) {
            return Err(Error::Untrusted("the request is replayed, or was changed".into()));
        }
        Ok((self.signer, decode(&self.command.0)?))
    }
}

impl ModelKeys {
    pub fn find(&self, digest: &[u8; 32]) -> Option<&Secret> {
        self.0.iter().find(|(found, _)| **found == *digest).map(|(_, key)| key)
    }
}

impl Drop for Secret {
    fn drop(&mut self) {
        zeroize::Zeroize::zeroize(&mut self.0);
    }
}

impl Secret {
    pub fn of(key: &Key) -> Self {
        Self(key.expose().to_vec())
    }

    pub fn to_key(&self) -> Result<Key, Error> {
        let bytes = self.0[..].try_into();
        bytes.map(Key::from_bytes).map_err(|_| Error::Invalid("a key has 32 bytes".into()))
    }
}

pub fn encode(message: &impl Serialize) -> Zeroizing<Vec<u8>> {
    // Measured first, so that no buffer grows and leaves a copy of a key behind.
    let mut len = Length(0);
    ciborium::into_writer(message, &mut len).expect("counting succeeds");
    let mut bytes = Zeroizing::new(Vec::with_capacity(len.0));
    ciborium::into_writer(message, &mut *bytes).expect("writing to memory succeeds");
    bytes
}

/// The parser's own message could quote a secret, so it is dropped.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Error> {
    ciborium::from_reader(bytes)
        .map_err(|_| Error::Invalid("a message is malformed, or is from a newer release".into()))
}

struct Length(usize);

impl io::Write for Length {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
