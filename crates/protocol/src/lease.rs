//! A server's subscription to its service: it gets the keys, renews its certificate and hears of
//! changes.
//!
//! The host gives a server no policy. Which key services to accept is in the deployment, whose
//! signature the service's ID is enough to check.

use std::sync::Arc;
use std::time::Duration;

use cloister_attest::Role;
use cloister_net::{Endpoint, TlsIdentity, jittered};
use cloister_vault::Key;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::client::UnverifiedKeyService;
use crate::messages::{Challenge, Granted, Release, Secret, Watch};
use crate::reports::{LogNumber, LogPosition, Readiness, Report, ServerId, StagedFiles};
use crate::{
    AttestedKeyService, Deployment, End, Error, ExpectedKeyService, MAX_MOVES, Prover, ServiceId,
    SignedDeployment,
};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);
/// How often a server reports on a staged change that it is not ready for.
const REPORT_PERIOD: Duration = Duration::from_millis(100);
/// How often a server reports its audit log's length, at most. Each costs the key service a write.
const CHECKPOINT_PERIOD: Duration = Duration::from_secs(60);
/// How much later than asked a key service may answer a watch.
const WATCH_GRACE: Duration = Duration::from_millis(500);
/// How long a stopping server tries to make its last report.
const LAST_REPORT_LIMIT: Duration = Duration::from_secs(2);

/// What a server needs to serve.
pub struct Grant {
    /// The deployment that the keys and the certificate belong to.
    pub deployment: Deployment,
    /// The key of each of the deployment's models, in order.
    pub keys: Vec<Key>,
    /// The server's certificate and private key, from the service's authority.
    pub identity: TlsIdentity,
    /// The deployment as its owner signed it.
    pub signed: SignedDeployment,
    /// What an owner is about to deploy.
    pub staged: Option<StagedFiles>,
}

/// A server, as its [`Lease`] sees it.
pub trait Reporter {
    /// What it would tell the key service now.
    fn report(&self) -> Report;

    /// Whether it cannot answer calls until its audit log has been reported.
    fn awaits_log_number(&self) -> bool;

    /// Takes the number that the key service has given its audit log.
    fn set_log_number(&self, number: LogNumber);
}

/// News from the key service.
pub enum Update {
    /// The deployment changed, or the certificate was renewed.
    Granted(Box<Grant>),
    /// The owner has deleted the service, or no longer allows this server.
    Withdrawn(Error),
}

/// Keeps a server's [`Grant`] up to date.
pub struct Lease {
    keys: Endpoint,
    service: ServiceId,
    prover: Arc<Prover>,
    id: Option<ServerId>,
    /// The ID of the staged change that the server has, or 0.
    staged: u64,
    /// The newest deployment that was seen, for detecting a rollback.
    seen: Option<Deployment>,
    /// The version whose keys the server has.
    held: Option<u64>,
    /// The connection to watch on, and when to renew.
    link: Option<(AttestedKeyService, Instant)>,
}

impl Lease {
    /// Attests the key service, proves this enclave to it, and gets the first grant. An
    /// enclave with an `id` counts as a running server.
    pub async fn take(
        keys: Endpoint,
        service: ServiceId,
        prover: Arc<Prover>,
        id: Option<ServerId>,
    ) -> Result<(Self, Grant), Error> {
        let mut lease =
            Self { keys, service, prover, id, staged: 0, seen: None, held: None, link: None };
        let grant = lease.fetch(None).await?;
        Ok((lease, grant))
    }

    /// Waits for a change or a renewal. It keeps retrying while the key service is unreachable.
    pub async fn next(&mut self, server: &impl Reporter) -> Update {
        self.watch(server).await;
        let (mut pause, mut logged) = (FIRST_PAUSE, String::new());
        loop {
            let error = match self.fetch(server.report().log).await {
                Ok(grant) => return Update::Granted(Box::new(grant)),
                Err(error) => error,
            };
            self.link = None;
            let newest = self.seen.as_ref().map(|seen| seen.version);
            let is_refused = matches!(error, Error::Untrusted(_) | Error::KeyServiceRefused(_));
            if is_refused && self.held.take_if(|held| Some(*held) < newest).is_some() {
                return Update::Withdrawn(error);
            }
            if logged != error.to_string() {
                logged = error.to_string();
                tracing::warn!("cannot renew, and will keep trying: {error}");
            }
            sleep(jittered(pause)).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// Makes the last report of a server that stops.
    pub async fn close(mut self, report: Report) {
        let send = async {
            self.fetch(None).await?;
            self.link.as_mut().expect("it was just made").0.call(&report).await
        };
        if !matches!(timeout(LAST_REPORT_LIMIT, send).await, Ok(Ok(_))) {
            tracing::warn!("the key service was not told where the audit log ends");
        }
    }

    /// Returns when there is news, when it is time to renew, or when the connection fails. The
    /// connection stays open until the next one is made, so that the server is never unlisted.
    async fn watch(&mut self, server: &impl Reporter) {
        let Some(((link, due), version)) = self.link.as_mut().zip(self.held) else { return };
        let (mut sent, mut checkpoint) = (Report { staged: None, log: None }, Instant::now());
        // The pause avoids a busy loop with a key service that answers at once.
        sleep(FIRST_PAUSE / 10).await;
        while Instant::now() < *due {
            let mut report = server.report();
            let is_due = server.awaits_log_number() || Instant::now() >= checkpoint;
            report.log = report.log.filter(|log| is_due && Some(*log) != sent.log);
            if report.staged != sent.staged || report.log.is_some() {
                match timeout_at(*due, link.call(&report)).await {
                    Ok(Ok(number)) => {
                        if let Some(number) = number {
                            server.set_log_number(number);
                            checkpoint = Instant::now() + jittered(CHECKPOINT_PERIOD);
                        }
                        sent = Report { log: report.log.or(sent.log), ..report.clone() };
                    }
                    // A revocation must get through even if the key service cannot write.
                    Ok(Err(error)) => tracing::warn!("cannot report to the key service: {error}"),
                    Err(_) => return,
                }
            }
            let is_unsettled = server.awaits_log_number()
                || matches!(report.staged, Some((_, Readiness::Opening | Readiness::Lacking(_))));
            let left = due.saturating_duration_since(Instant::now());
            let wait = if is_unsettled { left.min(REPORT_PERIOD) } else { left };
            let request = Watch {
                service: self.service.clone(),
                version,
                staged: Some(self.staged),
                wait_millis: Some(wait.as_millis() as u64 + 1),
            };
            let answer = timeout_at(*due + WATCH_GRACE, link.call(&request)).await;
            if !matches!(answer, Ok(Ok(Some(found))) if found == version) {
                return;
            }
        }
    }

    async fn fetch(&mut self, log: Option<LogPosition>) -> Result<Grant, Error> {
        let (unverified, deployment) = self.locate().await?;
        let expected = ExpectedKeyService { policy: &deployment.key_services, identity: None };
        self.check_and_remember(&deployment)?;
        if deployment.end.is_some() {
            return Err(Error::Untrusted(format!("its owner has deleted {}", self.service)));
        }
        let mut link = unverified.verify(expected, &self.prover.context)?;
        let challenge = link.call(&Challenge).await?;
        let (recipient, server) =
            self.prover.apply((Role::ModelServer, link.kem), &[], &challenge).await?;
        // A host that blocks the log's checkpoints gets no renewal, but a revocation still arrives.
        let log = log.filter(|_| self.held == Some(deployment.version));
        let release = Release { service: self.service.clone(), server, id: self.id, log };
        let Granted { deployment: signed, keys, identity, staged } =
            recipient.open(&link.call(&release).await?)?;

        // The deployment may have changed since it was described.
        let deployment = signed.open_for(&self.service)?;
        self.check_and_remember(&deployment)?;
        deployment
            .key_services
            .covers(link.join_policy())
            .passed()
            .map_err(Error::KeyServiceRefused)?;
        let key = |digest| keys.find(digest).map(Secret::to_key)?.ok();
        let keys = deployment.models.iter().map(|model| key(&model.digest)).collect::<Option<_>>();
        let keys =
            keys.ok_or_else(|| Error::Untrusted("the keys do not fit the deployment".into()))?;

        // Renew early enough to survive an outage of half the certificate's lifetime.
        let due = Instant::now() + jittered(Duration::from_secs(deployment.certificate_age) / 2);
        (self.keys, self.held) = (link.endpoint().clone(), Some(deployment.version));
        self.link = Some((link, due));
        self.staged = staged.as_ref().map_or(0, |staged| staged.id);
        Ok(Grant { deployment, keys, identity, signed, staged })
    }

    /// Follows the owner's signed redirections to the key service that has the service now.
    async fn locate(&self) -> Result<(UnverifiedKeyService, Deployment), Error> {
        let mut keys = self.keys.clone();
        for _ in 0..MAX_MOVES {
            let mut unverified = UnverifiedKeyService::fetch(&keys, &self.prover.context).await?;
            let found = unverified.describe(&self.service).await?;
            match found.ok_or_else(|| Error::UnknownService(self.service.clone()))?.deployment {
                Deployment { end: Some(End::Moved(next)), .. } => keys = next,
                deployment => return Ok((unverified, deployment)),
            }
        }
        Err(Error::Network(format!("the moves of {} form a loop; deploy it again", self.service)))
    }

    fn check_and_remember(&mut self, deployment: &Deployment) -> Result<(), Error> {
        self.seen.iter().try_for_each(|seen| deployment.check_follows(seen)).map_err(
            |problem| Error::Untrusted(format!("the key service was rolled back: {problem}")),
        )?;
        self.seen = Some(deployment.clone());
        Ok(())
    }
}
