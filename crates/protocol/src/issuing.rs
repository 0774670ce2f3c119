//! Certificates for keys that their holders keep: an owner's, and that of a job's instance.

use cloister_attest::{Binding, Role};
use cloister_net::{Connection, Endpoint, TlsIdentity, ed25519_pkcs8};

use crate::client::call;
use crate::messages::{Applicant, Certify, Challenge};
use crate::{Error, Owner, Prover, ServiceId};

impl Owner {
    /// A client certificate whose key is the owner's own.
    pub fn tls_identity(&self) -> Result<TlsIdentity, Error> {
        Ok(TlsIdentity::for_client("Cloister party", ed25519_pkcs8(self.seed().expose()))?)
    }
}

/// Asks the key service to certify the key of an instance of the job whose policy has the digest
/// `policy`. No secret passes either way, so the key service need not be attested.
pub async fn certify(
    (keys, service): (&Endpoint, ServiceId),
    policy: [u8; 32],
    identity: TlsIdentity,
    prover: &Prover,
) -> Result<TlsIdentity, Error> {
    let mut connection = Connection::open(&prover.context.network, keys).await?;
    let (nonce, key) = (call(&mut connection, &Challenge).await?, identity.public_key()?);
    let binding = Binding { role: Role::Candidate, key: &key, statement: &policy, nonce: &nonce };
    let evidence = prover.evidence(binding.report_data()).await?;
    let request = Certify {
        service,
        policy: policy.into(),
        instance: Applicant { key: key.into(), evidence },
    };
    Ok(identity.with_certificate(call(&mut connection, &request).await?.into_vec()))
}
