//! What evidence is tied to, so that it is worthless anywhere else.

use ring::digest::{SHA512, digest};

use crate::ImageRole;

/// A random challenge that the verifier chooses and uses once.
pub type Nonce = [u8; 32];

/// The bytes that every TEE lets an enclave put into its evidence.
pub type ReportData = [u8; 64];

/// The part that an enclave plays in an exchange. Evidence made for one role is refused in another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A key service that proves itself to an owner, a client or a server.
    KeyService,
    /// A model server or a training run that asks for keys.
    ModelServer,
    /// A model server that vouches for the key of its receipts and its audit log.
    Signer,
    /// A key service that asks a peer for the storage key.
    Replica,
    /// A key service that takes over an owner's records.
    Successor,
    /// An instance of a job that proves itself to a party.
    Job,
    /// An instance of a job that asks a key service for a certificate.
    Candidate,
}

/// The values whose hash an enclave puts into its evidence.
#[derive(Clone, Copy)]
pub struct Binding<'a> {
    /// What the prover is doing in this exchange.
    pub role: Role,
    /// The prover's own public key, or a certificate that has it.
    pub key: &'a [u8],
    /// What the prover vouches for beside its key, such as the policy that it runs under.
    pub statement: &'a [u8],
    /// The verifier's challenge, which shows that the evidence is fresh.
    pub nonce: &'a Nonce,
}

/// Encodes what is to be signed or hashed, unambiguously: the label and then each part, each
/// prefixed with its length.
pub fn transcript(label: &str, parts: &[&[u8]]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for part in [label.as_bytes()].iter().chain(parts) {
        bytes.extend((part.len() as u64).to_le_bytes());
        bytes.extend(*part);
    }
    bytes
}

/// The hash that evidence carries if it answers several callers at once. `batch` has what each would
/// have got alone.
pub fn batch_data(batch: &[impl AsRef<[u8]>]) -> ReportData {
    hash(&transcript(
        "cloister/evidence-batch/v1",
        &Vec::from_iter(batch.iter().map(AsRef::as_ref)),
    ))
}

fn hash(bytes: &[u8]) -> ReportData {
    digest(&SHA512, bytes).as_ref().try_into().expect("SHA-512 has 64 bytes")
}

impl Role {
    /// The kind of image that may play this role. A training run asks for its key as a model server
    /// does; its deployment tells the two apart, by listing only code that may train.
    pub(crate) fn image(self) -> ImageRole {
        match self {
            Self::KeyService | Self::Replica | Self::Successor => ImageRole::Keys,
            Self::ModelServer | Self::Signer => ImageRole::Serve,
            Self::Job | Self::Candidate => ImageRole::Job,
        }
    }
}

impl Binding<'_> {
    /// The hash that the evidence must carry.
    pub fn report_data(&self) -> ReportData {
        let role = match self.role {
            Role::KeyService => "key-service",
            Role::ModelServer => "model-server",
            Role::Signer => "signer",
            Role::Replica => "replica",
            Role::Successor => "successor",
            Role::Job => "job",
            Role::Candidate => "candidate",
        };
        let parts = [role.as_bytes(), self.key, self.statement, self.nonce];
        hash(&transcript("cloister/evidence/v2", &parts))
    }
}
