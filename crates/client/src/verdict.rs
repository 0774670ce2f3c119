//! Decides whether a server may be called: attests the key service, checks the service's deployment
//! against the trust file, and checks the server's certificate against the service's CA.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use cloister_attest::{Checks, ImageRole, Measurement, Platform, Time};
use cloister_net::{Endpoint, HTTP_1, Network, TlsConnection};
use cloister_protocol::certificates::{check_server, claimed_service};
use cloister_protocol::{KeyServiceId, ServiceDescription, ServiceId};

use crate::lookup::Lookup;
use crate::seen::SeenDeployment;
use crate::{Error, ErrorKind, Trust};

/// How long a server is given to learn of a deployment that was just made.
const CATCH_UP_TIME: Duration = Duration::from_secs(2);
/// How long the key service's answer is reused for new connections.
const REUSE: Duration = Duration::from_secs(5);

/// Proof that a server has passed every check. Only this module can make one.
pub struct Verdict {
    record: SeenDeployment,
    /// The checks, as `cloister verify` prints them.
    pub checks: Checks,
    /// When the server's certificate expires.
    pub expiry: Time,
    /// Why the key service could not be reached, if its last recorded answer was used instead.
    pub outage: Option<String>,
    due: Time,
    made: Instant,
}

impl Verdict {
    /// Connects to `url`, if it is a server of a service that `trust` pins.
    pub(crate) async fn reach(
        trust: &Trust,
        (url, protocol): (&Endpoint, &[u8]),
        earlier: Option<&Arc<Self>>,
    ) -> Result<(TlsConnection, Arc<Self>), Error> {
        let mut tls = TlsConnection::open(&Network::Direct, url, protocol).await?;
        if let Some(earlier) = earlier.filter(|earlier| earlier.also_covers(&tls)) {
            return Ok((tls, earlier.clone()));
        }
        let id = pinned(trust, &tls)?;
        let known =
            trust.seen(&id)?.into_iter().chain(earlier.map(|earlier| earlier.record.clone()));
        let known =
            known.max_by_key(|seen| (seen.service.deployment.version, seen.key_service.attested));
        let (record, mut checks, outage) =
            match Lookup::following_moves(trust, &id, known.clone()).await {
                Ok(lookup) => answered(trust, lookup, &id)?,
                Err(error) => remembered(trust, known, error)?,
            };
        let deployment = &record.service.deployment;
        checks.require("service", true, (&id, &deployment.service), "");
        checks.require("signature of the deployment", true, ("by its owner", "by its owner"), "");
        let servers = deployment.servers.raised_to(record.key_service.policy.floor());
        checks.include("servers", &trust.policy_for(ImageRole::Serve).covers(&servers));
        let subject = format!("service {:?} allows code that is not trusted", id.name());
        let checks =
            checks.passed().map_err(|refusal| trust.explain(Error::refused(&subject, &refusal)))?;

        let (started, mut pause) = (Instant::now(), Duration::from_millis(10));
        loop {
            let (now, mut checks) = (SystemTime::now().into(), checks.clone());
            let expiry = check_server(&tls.certificate, &record.service, now, &mut checks);
            match checks.passed() {
                Ok(checks) => {
                    let expiry = expiry.expect("no check failed");
                    let due = Time(now.0.midpoint(expiry.min(record.expiry()).0));
                    let made = Instant::now();
                    return Ok((tls, Arc::new(Self { record, checks, expiry, outage, due, made })));
                }
                Err(refusal) if started.elapsed() > CATCH_UP_TIME => {
                    let basis = outage.map_or(String::new(), |outage| {
                        format!(
                            " by the key service's last answer, which may be out of date ({outage})"
                        )
                    });
                    return Err(Error::refused(&format!("{url} is refused{basis}"), &refusal));
                }
                Err(_) => tokio::time::sleep(pause).await,
            }
            pause = (2 * pause).min(CATCH_UP_TIME / 8);
            tls = TlsConnection::open(&Network::Direct, url, protocol).await?;
        }
    }

    fn also_covers(&self, tls: &TlsConnection) -> bool {
        let expiry = || {
            check_server(
                &tls.certificate,
                self.service(),
                SystemTime::now().into(),
                &mut Checks::default(),
            )
        };
        self.made.elapsed() < REUSE
            && !self.is_due()
            && expiry().is_some_and(|expiry| expiry >= self.due)
    }

    /// Whether the peer at `url` claims to be a model server. The claim is not verified.
    pub async fn claims_a_service(url: &Endpoint) -> Result<bool, Error> {
        Ok(claimed_service(&TlsConnection::open(&Network::Direct, url, HTTP_1).await?.certificate)
            .is_some())
    }

    /// Whether half of the verdict's lifetime has passed, so that it should be renewed.
    pub(crate) fn is_due(&self) -> bool {
        Time::from(SystemTime::now()) > self.due
    }

    /// The service's deployment and CA.
    pub fn service(&self) -> &ServiceDescription {
        &self.record.service
    }

    /// The measurement and the identity of the key service that vouched for the service.
    pub fn key_service(&self) -> (&Measurement, KeyServiceId) {
        (&self.record.key_service.measurement, self.record.key_service.identity)
    }

    /// Whether the service or its key service accepts the simulated platform.
    pub fn is_simulated(&self) -> bool {
        let mut all = self
            .service()
            .deployment
            .servers
            .accepted()
            .chain(self.record.key_service.policy.accepted());
        all.any(|measurement| measurement.platform() == Platform::Simulated)
    }
}

/// The deployment to go by, the checks so far, and the reason if the key service was unreachable.
type Basis = (SeenDeployment, Checks, Option<String>);

fn answered(trust: &Trust, lookup: Lookup, id: &ServiceId) -> Result<Basis, Error> {
    let mut checks = Checks::default();
    checks.include("key service", lookup.keys.checks());
    lookup.check_fresh(&mut checks);
    let checks = checks
        .passed()
        .map_err(|refusal| Error::refused("the key service is refused", &refusal))?;
    let found = lookup.found.ok_or_else(|| {
        refuse(format!(
            "the key service does not know {id}; if its state was lost, the owner must deploy again with --recover"
        ))
    })?;
    let record = SeenDeployment::new(found, &lookup.keys);
    // A client's folder may be read-only. The minimum versions in its trust file still hold.
    let _ = trust.remember(&record);
    match record.service.deployment.end {
        None => Ok((record, checks, None)),
        Some(_) => Err(refuse(format!("its owner has deleted {id}"))),
    }
}

/// Falls back on the recorded deployment. A host gains nothing by blocking the key service: the
/// record expires as soon as a server's certificate would, and must still pass the trust file.
pub(crate) fn remembered(
    trust: &Trust,
    known: Option<SeenDeployment>,
    error: Error,
) -> Result<Basis, Error> {
    let is_usable = |known: &SeenDeployment| {
        let (key_service, deployment) = (&known.key_service, &known.service.deployment);
        error.kind == ErrorKind::Network
            && (key_service.attested..=known.expiry()).contains(&SystemTime::now().into())
            && key_service.policy.is_within(&trust.policy_for(ImageRole::Keys))
            && trust.key_service.is_none_or(|pinned| pinned == key_service.identity)
            && trust.versions.get(&deployment.service) <= Some(&deployment.version)
            && deployment.end.is_none()
    };
    match known.filter(is_usable) {
        Some(known) => Ok((known, Checks::default(), Some(error.to_string()))),
        None => Err(error),
    }
}

fn pinned(trust: &Trust, tls: &TlsConnection) -> Result<ServiceId, Error> {
    let (url, found) = (&tls.endpoint, claimed_service(&tls.certificate));
    let found = found
        .ok_or_else(|| refuse(format!("{url} is not a Cloister model server; check the URL")))?;
    if trust.services.contains(&found) {
        return Ok(found);
    }
    Err(refuse(match trust.services.iter().find(|pinned| pinned.name() == found.name()) {
        Some(pinned) => format!(
            "{url} serves another owner's service called {:?}: expected {pinned}, found {found}",
            found.name()
        ),
        None => format!(
            "{url} serves {found}, which is not a service that {} pins; check the URL, or get \
             the trust file from the service's owner",
            trust.path.display()
        ),
    }))
}

fn refuse(message: String) -> Error {
    Error::new(ErrorKind::Attestation, message)
}
