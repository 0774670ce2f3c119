//! The key service's messages: CBOR, posted over one TLS connection.

use std::io;
use std::marker::PhantomData;

use cloister_attest::{Binding, Evidence, Nonce, Policy, Role};
use cloister_net::TlsIdentity;
use cloister_vault::{Digest, FileKey, Key};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_bytes::{ByteArray, ByteBuf};
use zeroize::Zeroizing;

use crate::reports::{
    History, HistoryPage, ListLogs, ListServers, LogNumber, LogPosition, LogRegistry, Report,
    ServerId, ServerList, Stage, StagedFiles,
};
use crate::{Error, Owner, OwnerKey, ServiceId, SignedDeployment};

/// The largest request or answer.
pub const MAX_MESSAGE_BYTES: usize = 1 << 20;
const COMMAND_LABEL: &str = "cloister/order/v1";

/// A request, its path and its answer.
pub trait Request: Serialize + DeserializeOwned + Send + 'static {
    /// The path to which the request is posted.
    const PATH: &str;
    /// What the key service answers with.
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
    Report, "/v1/report" => Option<LogNumber>;
    SignedCommand<Stage>, "/v1/stage" => ();
    SignedCommand<ListServers>, "/v1/servers" => ServerList;
    SignedCommand<ListLogs>, "/v1/logs" => LogRegistry;
    SignedCommand<History>, "/v1/history" => HistoryPage;
}

/// Asks the key service for fresh evidence.
#[derive(Serialize, Deserialize)]
pub struct Attest {
    /// The caller's challenge.
    pub nonce: Nonce,
}

/// A key service's answer to [`Attest`].
#[derive(Serialize, Deserialize)]
pub struct Attestation {
    /// Evidence that is bound to the nonce, the connection's certificate and the join policy.
    pub evidence: Evidence,
    /// The encoded [`JoinPolicy`](crate::JoinPolicy).
    #[serde(rename = "charter")]
    pub join_policy: ByteBuf,
    /// The strongest KEM that it can seal an [`Envelope`] with. The host cannot weaken this, since
    /// it comes over the attested connection.
    #[serde(default)]
    pub kem: Kem,
}

/// The key encapsulation mechanism (KEM) of an [`Envelope`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kem {
    /// That of a key service of 0.1, which names none. The keys that it stores can leave it in no
    /// other way.
    #[default]
    X25519,
    /// X25519 and ML-KEM-768 together.
    XWing,
}

/// Asks for a nonce that is good for the next [`SignedCommand`] or [`Applicant`] on this connection.
#[derive(Serialize, Deserialize)]
pub struct Challenge;

/// Asks the key service to raise its join policy's floor as far as the replica's own collateral
/// allows. Anyone may ask, since only the vendor's signatures decide how far.
#[derive(Serialize, Deserialize)]
pub struct RaiseFloor;

/// Asks for a service's public [`Listing`].
#[derive(Serialize, Deserialize)]
pub struct Describe {
    /// The service to describe.
    pub service: ServiceId,
}

/// What a key service tells anyone about a service.
#[derive(Serialize, Deserialize)]
pub struct Listing {
    /// The current deployment, as its owner signed it.
    pub deployment: SignedDeployment,
    /// The certificate that signs those of the servers. Empty for a service that has ended.
    pub authority: ByteBuf,
    /// During an overlapping upgrade, the authority that certifies the old code. Otherwise empty.
    pub earlier: ByteBuf,
}

/// A long poll for a change. The answer is the service's current version, or `None` if the server
/// must attest again.
#[derive(Serialize, Deserialize)]
pub struct Watch {
    /// The service to watch.
    pub service: ServiceId,
    /// The version that the server has.
    pub version: u64,
    /// The ID of the staged files that the server has, or 0. With `None`, staging is no news.
    #[serde(default)]
    pub staged: Option<u64>,
    /// The longest that the key service should wait for news, in milliseconds.
    #[serde(default)]
    pub wait_millis: Option<u64>,
}

/// An enclave that asks for a secret.
#[derive(Serialize, Deserialize)]
pub struct Applicant {
    /// A fresh HPKE public key, which the evidence is bound to.
    pub key: ByteBuf,
    /// The enclave's evidence, bound to `key` and to the connection's challenge.
    pub evidence: Evidence,
}

/// Asks for a service's model keys and a server certificate.
#[derive(Serialize, Deserialize)]
pub struct Release {
    /// The service to serve.
    pub service: ServiceId,
    /// The enclave that asks.
    pub server: Applicant,
    /// Present if it will [`Report`] on this connection, which a training run does not.
    #[serde(default)]
    pub id: Option<ServerId>,
    /// The end of its audit log, which must be stored before it gets a certificate.
    #[serde(default)]
    pub log: Option<LogPosition>,
}

/// Asks for a certificate for an instance's own P-256 key, which is the applicant's.
#[derive(Serialize, Deserialize)]
pub struct Certify {
    /// The service whose authority is to sign.
    pub service: ServiceId,
    /// The digest of the job's policy.
    pub policy: ByteArray<32>,
    /// The enclave that asks.
    pub instance: Applicant,
}

/// The secrets that answer a [`Release`].
#[derive(Serialize, Deserialize)]
pub struct Granted {
    /// The deployment that the keys belong to.
    pub deployment: SignedDeployment,
    /// The key of each model.
    pub keys: ModelKeys,
    /// A certificate and its private key, for the server to present.
    pub identity: TlsIdentity,
    /// What an owner is about to deploy.
    #[serde(default)]
    pub staged: Option<StagedFiles>,
}

/// Asks for the storage key, on behalf of a new replica.
#[derive(Serialize, Deserialize)]
pub struct Join(pub Applicant);

/// The key that encrypts the key service's state, in answer to a [`Join`].
#[derive(Serialize, Deserialize)]
pub struct StorageKey(pub Secret);

/// Asks a key service to apply for the keys that another one holds, under that one's challenge.
#[derive(Serialize, Deserialize)]
pub struct Receive {
    /// The challenge of the key service that holds the keys.
    pub nonce: Nonce,
    /// That key service's [`Attestation::kem`].
    #[serde(default)]
    pub kem: Kem,
}

/// A key service that applies to take over a service's keys.
#[derive(Serialize, Deserialize)]
pub struct Successor {
    /// Its key and its evidence.
    pub applicant: Applicant,
    /// Its encoded [`JoinPolicy`](crate::JoinPolicy), which the evidence is bound to.
    #[serde(rename = "charter")]
    pub join_policy: ByteBuf,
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

/// An owner's command to store a new version of a service.
#[derive(Serialize, Deserialize)]
pub struct Deploy {
    /// The new version.
    pub deployment: SignedDeployment,
    /// The version that the owner has read, so that two changes cannot undo each other.
    pub replaces: Option<u64>,
    /// The keys of the models that the key service does not have yet.
    pub keys: ModelKeys,
    /// In place of `keys`: the keys from another key service, after a [`Receive`].
    pub handed: Option<Envelope<ModelKeys>>,
    /// Whether to replace the service's certificate authority even if the same code may serve.
    pub rotate: bool,
    /// Whether the earlier code keeps its authority while added code gets a new one.
    pub overlap: bool,
    /// Whether to delete the keys of earlier files, which are otherwise kept for a rollback.
    #[serde(default)]
    pub forget: bool,
    /// With `handed`: the audit logs that the other key service has registered.
    #[serde(default)]
    pub logs: Option<LogRegistry>,
}

/// An owner's command to encrypt a service's model keys to another key service.
#[derive(Serialize, Deserialize)]
pub struct HandOver {
    /// The service to move.
    pub service: ServiceId,
    /// The policy that the successor, and every replica that could join it, must meet.
    pub policy: Policy,
    /// The key service that is to get the keys.
    pub successor: Successor,
}

/// Asks for the signer's services.
#[derive(Serialize, Deserialize)]
pub struct List;

/// A secret that can be sent in an [`Envelope`].
pub trait Content: Serialize + DeserializeOwned {
    /// HPKE's `info`, which keeps one kind of content from being opened as another.
    const LABEL: &str;
}

/// A secret that is encrypted with HPKE to one attested enclave.
#[derive(Serialize, Deserialize)]
pub struct Envelope<T> {
    #[serde(with = "serde_bytes")]
    pub(crate) encapsulated: Vec<u8>,
    #[serde(with = "serde_bytes")]
    pub(crate) ciphertext: Vec<u8>,
    #[serde(skip)]
    pub(crate) content: PhantomData<fn() -> T>,
}

/// Pairs of a sealed file's digest and its key.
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
    /// What the applicant's evidence must be bound to.
    pub fn binding<'a>(&'a self, role: Role, statement: &'a [u8], nonce: &'a Nonce) -> Binding<'a> {
        Binding { role, key: &self.key, statement, nonce }
    }
}

impl<C: Serialize + DeserializeOwned> SignedCommand<C>
where
    Self: Request,
{
    /// Signs `command` as `owner`, for the connection that gave `challenge`.
    pub fn sign(command: &C, owner: &Owner, challenge: &Nonce) -> Self {
        let command = Secret(std::mem::take(&mut *encode(command)));
        let signature = owner.sign(COMMAND_LABEL, &[Self::PATH.as_bytes(), challenge, &command.0]);
        Self { signer: owner.public_key(), command, signature: signature.into(), kind: PhantomData }
    }

    /// Verifies the signature, and returns the signer and the command. The caller must check that
    /// the signer is allowed to give it.
    pub fn open(&self, challenge: &Nonce) -> Result<(OwnerKey, C), Error> {
        let parts = [Self::PATH.as_bytes(), challenge, &self.command.0];
        if !self.signer.signed(COMMAND_LABEL, &parts, &self.signature) {
            return Err(Error::Untrusted("the request is replayed, or was changed".into()));
        }
        Ok((self.signer, decode(&self.command.0)?))
    }
}

impl ModelKeys {
    /// Copies the keys of these files.
    pub fn of(keys: &[(Digest, FileKey)]) -> Self {
        Self(keys.iter().map(|(digest, key)| (digest.0.into(), Secret::of(key.as_key()))).collect())
    }

    /// The key of the sealed file with this `digest`.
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
    /// Copies a key's bytes.
    pub fn of(key: &Key) -> Self {
        Self(key.expose().to_vec())
    }

    /// Reads the bytes as a key. It fails unless there are 32.
    pub fn to_key(&self) -> Result<Key, Error> {
        let bytes = self.0[..].try_into();
        bytes.map(Key::from_bytes).map_err(|_| Error::Invalid("a key has 32 bytes".into()))
    }
}

/// Encodes a message as CBOR, in a buffer that is wiped when dropped.
pub fn encode(message: &impl Serialize) -> Zeroizing<Vec<u8>> {
    // Measured first, so that no buffer grows and leaves a copy of a key behind.
    let mut bytes = Zeroizing::new(Vec::with_capacity(encoded_len(message)));
    ciborium::into_writer(message, &mut *bytes).expect("writing to memory succeeds");
    bytes
}

/// The length of a message's encoding.
pub fn encoded_len(message: &impl Serialize) -> usize {
    let mut len = Length(0);
    ciborium::into_writer(message, &mut len).expect("counting succeeds");
    len.0
}

/// Decodes a message from CBOR. The parser's own error could quote a secret, so it is dropped.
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
