//! Talking to a key service. Nothing but a nonce or a service's ID is sent before it is attested.

use std::time::Duration;

use bytes::Bytes;
use cloister_attest::{Binding, Checks, Floor, Measurement, Nonce, Policy, Role, Time};
use cloister_net::{Connection, Endpoint, OutgoingRequest, to_pem};
use cloister_vault::{Digest, FileKey, random};
use hyper::StatusCode;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::join_policy::JoinPolicy;
use crate::messages::{
    Attest, Attestation, Challenge, Deploy, Describe, Envelope, HandOver, Kem, List, Listing,
    MAX_MESSAGE_BYTES, ModelKeys, RaiseFloor, Receive, Request, SignedCommand, decode, encode,
};
use crate::reports::{ListLogs, LogRegistry};
use crate::{
    AttestationContext, Deployment, Error, KeyServiceId, Owner, ServiceId, SignedDeployment,
};

/// The most key services that a moved service is followed through.
pub const MAX_MOVES: usize = 8;
/// How far a replica's clock may be behind, when it raises its floor.
const CLOCK_LAG: Duration = Duration::from_secs(2 * 24 * 60 * 60);
const TIME_LIMIT: Duration = Duration::from_secs(30);

/// What a key service must prove before it is trusted.
#[derive(Clone, Copy)]
pub struct ExpectedKeyService<'a> {
    /// The policy that the answering replica must meet, and so must every replica that could join
    /// it.
    pub policy: &'a Policy,
    /// The pinned identity of the key service, if one is known.
    pub identity: Option<KeyServiceId>,
}

/// A connection whose other end has proved to be an accepted key service.
pub struct AttestedKeyService {
    connection: Connection,
    /// The join policy that its evidence vouches for.
    pub join_policy: JoinPolicy,
    /// The KEM with which to ask it for a secret.
    pub kem: Kem,
    measurement: Measurement,
    /// When the evidence was found valid.
    attested: Time,
    checks: Checks,
}

/// A service, with its owner's signature checked.
#[derive(Clone)]
pub struct ServiceDescription {
    /// The service's current deployment.
    pub deployment: Deployment,
    /// The deployment as its owner signed it.
    pub signed: SignedDeployment,
    /// The service's identity: the certificate, in DER, that signs those of its servers.
    pub authority: Vec<u8>,
    /// During an overlapping upgrade, the authority that certifies the old code. Otherwise empty.
    pub earlier: Vec<u8>,
}

/// A new deployment for a key service to store.
pub struct Change<'a> {
    /// The deployment to sign and store.
    pub deployment: &'a Deployment,
    /// The version that the key service has now, or `None` for a new service.
    pub replaces: Option<u64>,
    /// The keys of the models that the key service does not have yet.
    pub keys: &'a [(Digest, FileKey)],
    /// What happens to the service's certificate authority.
    pub identity: IdentityChange,
    /// Whether to delete the keys of earlier files, which are otherwise kept for a rollback.
    pub forget: bool,
}

/// What a change does to the service's identity, which is its certificate authority.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum IdentityChange {
    /// The authority is kept, unless the code that may serve changes.
    #[default]
    Usual,
    /// Added code gets a new authority, and the earlier code keeps the old one.
    Overlapping,
    /// The authority is replaced, even if the same code may serve.
    New,
}

/// A connection with evidence that is not yet checked.
pub(crate) struct UnverifiedKeyService {
    connection: Connection,
    nonce: Nonce,
    attestation: Attestation,
}

impl UnverifiedKeyService {
    pub async fn fetch(keys: &Endpoint, context: &AttestationContext) -> Result<Self, Error> {
        Self::over(Connection::open(&context.network, keys).await?).await
    }

    async fn over(mut connection: Connection) -> Result<Self, Error> {
        let nonce = random();
        let attestation = call(&mut connection, &Attest { nonce }).await?;
        Ok(Self { connection, nonce, attestation })
    }

    /// Asks for a service. Only its deployment can be believed, since the owner has signed that.
    pub async fn describe(
        &mut self,
        service: &ServiceId,
    ) -> Result<Option<ServiceDescription>, Error> {
        describe(&mut self.connection, service).await
    }

    pub fn verify(
        self,
        expected: ExpectedKeyService,
        context: &AttestationContext,
    ) -> Result<AttestedKeyService, Error> {
        let Self { connection, nonce, attestation: Attestation { evidence, join_policy, kem } } =
            self;
        let (role, key) = (Role::KeyService, connection.certificate());
        let binding = Binding { role, key, statement: &join_policy, nonce: &nonce };
        let verifier = context.verifier();
        let verified = verifier.verify(&evidence, expected.policy, &binding);
        let verified = verified.map_err(Error::KeyServiceRefused)?;
        let (join_policy, mut checks) =
            (JoinPolicy::parse(&join_policy)?, verified.checks().clone());
        checks.include("replicas that may join", &expected.policy.covers(join_policy.policy()));
        match expected.identity {
            None => checks.unchecked("key service ID", ("any", join_policy.id())),
            Some(pinned) => pinned.check(join_policy.id(), &mut checks),
        }
        let checks = checks.passed().map_err(Error::KeyServiceRefused)?;
        let (measurement, attested) = (verified.measurement().clone(), verifier.now);
        Ok(AttestedKeyService { connection, join_policy, kem, measurement, attested, checks })
    }
}

impl AttestedKeyService {
    /// Connects to `keys`, asks for fresh evidence and verifies it.
    pub async fn connect(
        keys: &Endpoint,
        expected: ExpectedKeyService<'_>,
        context: &AttestationContext,
    ) -> Result<Self, Error> {
        UnverifiedKeyService::fetch(keys, context).await?.verify(expected, context)
    }

    /// The address that was connected to.
    pub fn endpoint(&self) -> &Endpoint {
        self.connection.endpoint()
    }

    /// The code that the answering replica runs.
    pub fn measurement(&self) -> &Measurement {
        &self.measurement
    }

    /// The permanent ID that all its replicas share.
    pub fn identity(&self) -> KeyServiceId {
        self.join_policy.id()
    }

    /// What a replica must meet to get the storage key.
    pub fn join_policy(&self) -> &Policy {
        self.join_policy.policy()
    }

    /// The highest floor that no honest machine of `policy` falls below.
    pub fn floor_for(&self, policy: &Policy) -> Floor {
        if !policy.needs_floor() {
            return Floor::default();
        }
        Floor::at(self.attested).max(self.join_policy().floor())
    }

    /// Has the key service raise its floor if that is due by this machine's clock, so that machines
    /// revoked over two months ago cannot get the storage key. Call it before handing over any
    /// secret.
    pub async fn with_current_floor(
        mut self,
        policy: &Policy,
        context: &AttestationContext,
    ) -> Result<Self, Error> {
        let due = Floor::at(Time(self.attested.0.saturating_sub(CLOCK_LAG.as_secs()))).day;
        if self.join_policy().floor().day >= self.floor_for(self.join_policy()).day {
            return Ok(self);
        }
        let (raised, identity) = (self.call(&RaiseFloor).await, Some(self.identity()));
        let unverified = UnverifiedKeyService::over(self.connection).await?;
        let keys = unverified.verify(ExpectedKeyService { policy, identity }, context)?;
        if keys.join_policy().floor().day >= due {
            return Ok(keys);
        }
        Err(Error::Untrusted(format!(
            "the key service lets replicas join on old collateral, and did not raise its floor{}; \
             its host must set its clock right, or upgrade it",
            raised.err().map_or(String::new(), |error| format!(" ({error})"))
        )))
    }

    /// The checks that the key service passed.
    pub fn checks(&self) -> &Checks {
        &self.checks
    }

    /// Asks for a service's deployment and authority. Gives `None` if the service is unknown.
    pub async fn describe(
        &mut self,
        service: &ServiceId,
    ) -> Result<Option<ServiceDescription>, Error> {
        describe(&mut self.connection, service).await
    }

    /// Lists the services that have `owner` in their ID, including deleted and moved ones.
    pub async fn list(&mut self, owner: &Owner) -> Result<Vec<ServiceId>, Error> {
        self.send_command(owner, &List).await
    }

    /// Signs the change as `owner`, and has the key service store it.
    pub async fn deploy(
        &mut self,
        owner: &Owner,
        change: Change<'_>,
    ) -> Result<ServiceDescription, Error> {
        self.deploy_with(owner, change, None, None).await
    }

    /// Deploys with the keys that `old` holds, which pass between the two enclaves unseen.
    pub async fn take_over(
        &mut self,
        old: &mut Self,
        owner: &Owner,
        change: Change<'_>,
    ) -> Result<ServiceDescription, Error> {
        let Deployment { service, key_services, .. } = change.deployment.clone();
        let logs = match old.send_command(owner, &ListLogs(service.clone())).await {
            Err(Error::Unsupported(_)) => None,
            logs => Some(logs?),
        };
        let nonce = old.call(&Challenge).await?;
        let successor = self.call(&Receive { nonce, kem: old.kem }).await?;
        let approval = HandOver { service, policy: key_services, successor };
        let handed = old.call(&SignedCommand::sign(&approval, owner, &nonce)).await?;
        self.deploy_with(owner, change, Some(handed), logs).await
    }

    /// Sends any request on the attested connection.
    pub async fn call<R: Request>(&mut self, request: &R) -> Result<R::Answer, Error> {
        call(&mut self.connection, request).await
    }

    async fn deploy_with(
        &mut self,
        owner: &Owner,
        change: Change<'_>,
        handed: Option<Envelope<ModelKeys>>,
        logs: Option<LogRegistry>,
    ) -> Result<ServiceDescription, Error> {
        let Change { deployment, replaces, keys, identity, forget } = change;
        let (rotate, overlap) =
            (identity == IdentityChange::New, identity == IdentityChange::Overlapping);
        let (signed, keys) = (deployment.sign(owner)?, ModelKeys::of(keys));
        let command =
            Deploy { deployment: signed, replaces, keys, handed, rotate, overlap, forget, logs };
        ServiceDescription::of(self.send_command(owner, &command).await?, &deployment.service)
    }

    /// Signs `command` as `owner`, and sends it.
    pub async fn send_command<C: Serialize + DeserializeOwned>(
        &mut self,
        owner: &Owner,
        command: &C,
    ) -> Result<<SignedCommand<C> as Request>::Answer, Error>
    where
        SignedCommand<C>: Request,
    {
        let challenge = self.call(&Challenge).await?;
        self.call(&SignedCommand::sign(command, owner, &challenge)).await
    }
}

impl ServiceDescription {
    /// The service's authorities in DER, the current one first.
    pub fn authorities(&self) -> impl Iterator<Item = &[u8]> {
        [&self.authority[..], &self.earlier].into_iter().filter(|der| !der.is_empty())
    }

    /// The service's authorities in PEM, for a stock client to trust.
    pub fn to_pem(&self) -> String {
        self.authorities().map(to_pem).collect()
    }

    fn of(
        Listing { deployment: signed, authority, earlier }: Listing,
        service: &ServiceId,
    ) -> Result<Self, Error> {
        let (authority, earlier) = (authority.into_vec(), earlier.into_vec());
        Ok(Self { deployment: signed.open_for(service)?, signed, authority, earlier })
    }
}

async fn describe(
    connection: &mut Connection,
    service: &ServiceId,
) -> Result<Option<ServiceDescription>, Error> {
    let listing = call(connection, &Describe { service: service.clone() }).await?;
    listing.map(|listing| ServiceDescription::of(listing, service)).transpose()
}

pub(crate) async fn call<R: Request>(
    connection: &mut Connection,
    request: &R,
) -> Result<R::Answer, Error> {
    let outgoing = OutgoingRequest {
        path: R::PATH.into(),
        headers: vec![("content-type", "application/cbor".into())],
        body: Some(Bytes::from_owner(encode(request))),
    };
    let (head, body) = connection.send(&outgoing, MAX_MESSAGE_BYTES, TIME_LIMIT).await?;
    let refusal = || {
        format!(
            "the key service refused: {}",
            String::from_utf8_lossy(&body[..body.len().min(4000)])
        )
    };
    match head.status {
        StatusCode::OK => decode(&body),
        StatusCode::FORBIDDEN => Err(Error::Untrusted(refusal())),
        StatusCode::BAD_REQUEST => Err(Error::Invalid(refusal())),
        StatusCode::CONFLICT => Err(Error::Conflict(refusal())),
        StatusCode::INTERNAL_SERVER_ERROR => Err(Error::Network(refusal())),
        StatusCode::NOT_FOUND if R::PATH != Attest::PATH => Err(Error::Unsupported(format!(
            "the key service is from an earlier release, which lacks {}; its host must upgrade it",
            R::PATH
        ))),
        status => Err(Error::Network(format!(
            "{} is not a Cloister key service: it answered {status}; check the URL",
            connection.endpoint()
        ))),
    }
}
