//! Whether a server may be called.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use cloister_attest::{Checks, ImageRole, Measurement, Platform, Time};
use cloister_net::{Endpoint, HTTP_1, Network, TlsConnection};
use cloister_protocol::certificates::{check_server, claimed_service};
use cloister_protocol::{Description, KeyServiceId, ServiceId};

use crate::lookup::Lookup;
use crate::seen::SeenDeployment;
use crate::{Error, Kind, Trust};

/// How long a server gets to hear of a deployment that was just made.
const CATCHING_UP: Duration = Duration::from_secs(2);
/// How long the key service's answer serves for further connections.
const REUSE: Duration = Duration::from_secs(5);

/// What was checked, and found good.
pub struct Verdict {
    sighting: SeenDeployment,
    pub checks: Checks,
    /// Of the server's certificate.
    pub expiry: Time,
    /// Why the key service could not be asked, if its last answer stood in.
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
        let mut line = TlsConnection::open(&Network::Direct, url, protocol).await?;
        if let Some(earlier) = earlier.filter(|earlier| earlier.also_covers(&line)) {
            return Ok((line, earlier.clone()));
        }
        let id = pinned(trust, &line)?;
        let known =
            trust.seen(&id)?.into_iter().chain(earlier.map(|earlier| earlier.sighting.clone()));
        let known =
            known.max_by_key(|seen| (seen.service.deployment.version, seen.witness.attested));
        let (sighting, mut checks, outage) = match Lookup::last(trust, &id, known.clone()).await {
            Ok(lookup) => answered(trust, lookup, &id)?,
            Err(error) => remembered(trust, known, error)?,
        };
        let deployment = &sighting.service.deployment;
        checks.require("service", true, (&id, &deployment.service), "");
        checks.require("signature of the deployment", true, ("by its owner", "by its owner"), "");
        let servers = deployment.servers.raised_to(sighting.witness.policy.floor());
        checks.include("servers", &trust.policy_for(ImageRole::Serve).covers(&servers));
        let subject = format!("service {:?} allows code that is not trusted", id.name());
        let checks =
            checks.passed().map_err(|refusal| trust.explain(Error::refused(&subject, &refusal)))?;

        let (started, mut pause) = (Instant::now(), Duration::from_millis(10));
        loop {
            let (now, mut checks) = (SystemTime::now().into(), checks.clone());
            let expiry = check_server(&line.certificate, &sighting.service, now, &mut checks);
            match checks.passed() {
                Ok(checks) => {
                    let expiry = expiry.expect("no check failed");
                    let due = Time(now.0.midpoint(expiry.min(sighting.expiry()).0));
                    let made = Instant::now();
                    return Ok((
                        line,
                        Arc::new(Self { sighting, checks, expiry, outage, due, made }),
                    ));
                }
                Err(refusal) if started.elapsed() > CATCHING_UP => {
                    let basis = outage.map_or(String::new(), |outage| {
                        format!(
                            " by the key service's last answer, which may be out of date ({outage})"
                        )
                    });
                    return Err(Error::refused(&format!("{url} is refused{basis}"), &refusal));
                }
                Err(_) => tokio::time::sleep(pause).await,
            }
            pause = (2 * pause).min(CATCHING_UP / 8);
            line = TlsConnection::open(&Network::Direct, url, protocol).await?;
        }
    }

    fn also_covers(&self, line: &TlsConnection) -> bool {
        let expiry = || {
            check_server(
                &line.certificate,
                self.service(),
                SystemTime::now().into(),
                &mut Checks::default(),
            )
        };
        self.made.elapsed() < REUSE
            && !self.is_due()
            && expiry().is_some_and(|expiry| expiry >= self.due)
    }

    /// Whether what listens at `url` says that it is a model server. Anyone can say so.
    pub async fn claims_a_service(url: &Endpoint) -> Result<bool, Error> {
        Ok(claimed_service(&TlsConnection::open(&Network::Direct, url, HTTP_1).await?.certificate)
            .is_some())
    }

    /// Whether half of the time that it is good for has passed.
    pub(crate) fn is_due(&self) -> bool {
        Time::from(SystemTime::now()) > self.due
    }

    pub fn service(&self) -> &Description {
        &self.sighting.service
    }

    pub fn key_service(&self) -> (&Measurement, KeyServiceId) {
        (&self.sighting.witness.measurement, self.sighting.witness.identity)
    }

    pub fn is_simulated(&self) -> bool {
        let mut all = self
            .service()
            .deployment
            .servers
            .accepted()
            .chain(self.sighting.witness.policy.accepted());
        all.any(|measurement| measurement.platform() == Platform::Simulated)
    }
}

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
    let sighting = SeenDeployment::new(found, &lookup.keys);
    // A client's folder may be read-only. The floors in its trust file hold all the same.
    let _ = trust.remember(&sighting);
    match sighting.service.deployment.end {
        None => Ok((sighting, checks, None)),
        Some(_) => Err(refuse(format!("its owner has deleted {id}"))),
    }
}

/// A host gains nothing by blocking the key service: its last answer lasts no longer than a
/// server's certificate does, and must still pass the trust file.
fn remembered(trust: &Trust, known: Option<SeenDeployment>, error: Error) -> Result<Basis, Error> {
    let is_usable = |known: &SeenDeployment| {
        let (witness, deployment) = (&known.witness, &known.service.deployment);
        error.kind == Kind::Network
            && (witness.attested..=known.expiry()).contains(&SystemTime::now().into())
            && witness.policy.is_within(&trust.policy_for(ImageRole::Keys))
            && trust.key_service.is_none_or(|pinned| pinned == witness.identity)
            && trust.versions.get(&deployment.service) <= Some(&deployment.version)
            && deployment.end.is_none()
    };
    match known.filter(is_usable) {
        Some(known) => Ok((known, Checks::default(), Some(error.to_string()))),
        None => Err(error),
    }
}

fn pinned(trust: &Trust, line: &TlsConnection) -> Result<ServiceId, Error> {
    let (url, found) = (&line.endpoint, claimed_service(&line.certificate));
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
    Error::new(Kind::Attestation, message)
}
