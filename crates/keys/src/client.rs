//! Talking to a key service. Nothing but a nonce or a service's ID is sent before it is attested.

use std::time::Duration;

use bytes::Bytes;
use cloister_attest::{Binding, Nonce, Policy, Role, Verified};
use cloister_platform::Enclave;
use cloister_vault::{Key, random};
use hyper::StatusCode;

use crate::grant::Recipient;
use crate::https::{Connection, Endpoint, Outgoing};
use crate::protocol::{
    self, Attest, Attestation, Deploy, Describe, Listing, MAX_MESSAGE_BYTES, Release, Request,
    Secret,
};
use crate::{Deployment, Error, Grant, Owner, ServiceId};

const TIME_LIMIT: Duration = Duration::from_secs(20);

/// A connection whose other end has proved to be an accepted key service.
pub struct Attested {
    connection: Connection,
    verified: Verified,
    challenge: Nonce,
}

/// A service, with its owner's signature checked.
pub struct Description {
    pub deployment: Deployment,
    /// In DER. All servers of the service present it.
    pub certificate: Vec<u8>,
}

/// A connection with evidence that is not yet checked.
struct Offered {
    connection: Connection,
    nonce: Nonce,
    attestation: Attestation,
}

/// Gets a server its keys.
///
/// The host gives a server no policy. Which key services to accept is in the deployment, whose
/// signature the service's ID is enough to check.
pub async fn join(
    keys: &Endpoint,
    service: &ServiceId,
    enclave: &dyn Enclave,
) -> Result<Grant, Error> {
    let mut offered = Offered::fetch(keys).await?;
    let described = describe(&mut offered.connection, service).await?;
    let described = described.ok_or_else(|| Error::UnknownService(service.clone()))?;
    let mut attested = offered.verify(&described.deployment.key_services)?;

    let recipient = Recipient::generate();
    let key = recipient.public.clone();
    let binding = Binding { role: Role::ModelServer, key: &key, nonce: &attested.challenge };
    let evidence = enclave.evidence(&binding)?;
    let request = Release { service: service.clone(), key, evidence };
    let grant = recipient.open(&call(&mut attested.connection, &request).await?, service)?;
    // The deployment may have changed since it was described.
    let policy = &grant.deployment.key_services;
    policy.accepts(attested.verified.measurement()).map_err(Error::KeyServiceRefused)?;
    Ok(grant)
}

impl Offered {
    async fn fetch(keys: &Endpoint) -> Result<Self, Error> {
        let (mut connection, nonce) = (Connection::open(keys).await?, random());
        let attestation = call(&mut connection, &Attest { nonce }).await?;
        Ok(Self { connection, nonce, attestation })
    }

    fn verify(self, policy: &Policy) -> Result<Attested, Error> {
        let Self { connection, nonce, attestation: Attestation { evidence, challenge } } = self;
        let binding =
            Binding { role: Role::KeyService, key: connection.certificate(), nonce: &nonce };
        let verified = policy.verify(&evidence, &binding).map_err(Error::KeyServiceRefused)?;
        Ok(Attested { connection, verified, challenge })
    }
}

impl Attested {
    pub async fn connect(keys: &Endpoint, policy: &Policy) -> Result<Self, Error> {
        Offered::fetch(keys).await?.verify(policy)
    }

    pub fn verified(&self) -> &Verified {
        &self.verified
    }

    pub async fn describe(&mut self, service: &ServiceId) -> Result<Option<Description>, Error> {
        describe(&mut self.connection, service).await
    }

    /// `keys` has one key for each of the deployment's models.
    pub async fn deploy(
        mut self,
        owner: &Owner,
        deployment: &Deployment,
        keys: &[Key],
    ) -> Result<Description, Error> {
        let keys = keys.iter().map(|key| Secret(key.expose().to_vec())).collect();
        let mut request = Deploy { deployment: deployment.sign(owner)?, keys, proof: Vec::new() };
        request.proof = owner.sign(Deploy::PROOF_LABEL, &request.proven(&self.challenge));
        Description::of(call(&mut self.connection, &request).await?, &deployment.service)
    }
}

impl Description {
    fn of(listing: Listing, service: &ServiceId) -> Result<Self, Error> {
        Ok(Self {
            deployment: listing.deployment.open_for(service)?,
            certificate: listing.certificate,
        })
    }
}

async fn describe(
    connection: &mut Connection,
    service: &ServiceId,
) -> Result<Option<Description>, Error> {
    let listing = call(connection, &Describe { service: service.clone() }).await?;
    listing.map(|listing| Description::of(listing, service)).transpose()
}

pub(crate) async fn call<R: Request>(
    connection: &mut Connection,
    request: &R,
) -> Result<R::Answer, Error> {
    let outgoing = Outgoing {
        path: R::PATH.into(),
        headers: vec![("content-type", "application/cbor".into())],
        body: Some(Bytes::from_owner(protocol::encode(request))),
    };
    let (head, body) = connection.send(&outgoing, MAX_MESSAGE_BYTES, TIME_LIMIT).await?;
    let refusal = || {
        format!(
            "the key service refused: {}",
            String::from_utf8_lossy(&body[..body.len().min(2000)])
        )
    };
    match head.status {
        StatusCode::OK => protocol::decode(&body),
        StatusCode::FORBIDDEN => Err(Error::Untrusted(refusal())),
        StatusCode::BAD_REQUEST => Err(Error::Invalid(refusal())),
        StatusCode::INTERNAL_SERVER_ERROR => Err(Error::Network(refusal())),
        status => Err(Error::Network(format!(
            "{} is not a Cloister key service: it answered {status}; check the URL",
            connection.endpoint()
        ))),
    }
}
