//! What evidence is tied to, so that it is worthless anywhere else.

use ring::digest::{SHA512, digest};

use crate::ImageRole;

/// Chosen by the verifier, and used once.
pub type Nonce = [u8; 32];

/// The bytes that every TEE lets an enclave put into its evidence.
pub type ReportData = [u8; 64];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    KeyService,
    ModelServer,
    /// A key service that asks a peer for the storage key.
    Replica,
    /// A key service that takes over an owner's records.
    Successor,
    /// An instance of a job, to a party.
    Job,
    /// The same to a key service that is to certify it.
    Candidate,
}

#[derive(Clone, Copy)]
pub struct Binding<'a> {
    pub role: Role,
    /// The prover's own public key, or a certificate that has it.
    pub key: &'a [u8],
    /// What the prover vouches for beside its key, such as the policy that it runs under.
    pub statement: &'a [u8],
    pub nonce: &'a Nonce,
}

/// The one encoding of all that is signed or hashed: each part after its length, the label first.
pub fn transcript(label: &str, parts: &[&[u8]]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for part in [label.as_bytes()].iter().chain(parts) {
        bytes.extend((part.len() as u64).to_le_bytes());
        bytes.extend(*part);
    }
    bytes
}

impl Role {
    /// The image that may speak in this role. A training run asks for its key as a server does, and
    /// is told from one by its deployment, which lists only the code that may train.
    pub(crate) fn image(self) -> ImageRole {
        match self {
            Self::KeyService | Self::Replica | Self::Successor => ImageRole::Keys,
            Self::ModelServer => ImageRole::Serve,
            Self::Job | Self::Candidate => ImageRole::Job,
        }
    }
}

impl Binding<'_> {
    pub fn report_data(&self) -> ReportData {
        let role = match self.role {
            Role::KeyService => "key-service",
            Role::ModelServer => "model-server",
            Role::Replica => "replica",
            Role::Successor => "successor",
            Role::Job => "job",
            Role::Candidate => "candidate",
        };
        let parts = [role.as_bytes(), self.key, self.statement, self.nonce];
        let bytes = transcript("cloister/evidence/v2", &parts);
        digest(&SHA512, &bytes).as_ref().try_into().expect("SHA-512 has 64 bytes")
    }
}
