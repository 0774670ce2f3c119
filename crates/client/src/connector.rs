//! Opens attested connections to one service, with failover between its addresses.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cloister_net::{Endpoint, HTTP_1, TlsConnection, jittered};
use cloister_protocol::Owner;
use cloister_vault::{Key, KeyFile};
use zeroize::Zeroizing;

use crate::trust::load_key;
use crate::{Error, ErrorKind, TOKEN_FILE, Trust, Verdict};

/// How long a request is retried while no server answers, so that a balancer can notice.
const RETRY_PERIOD: Duration = Duration::from_secs(4);
/// The first connection is retried for less time, since the address may simply be wrong.
const FIRST_RETRY_PERIOD: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

/// One service's addresses, the caller's credential, and the newest [`Verdict`] on the service.
pub struct Connector {
    trust: Trust,
    urls: Vec<Endpoint>,
    /// The index of the URL to try first.
    preferred: AtomicUsize,
    /// The caller's identity, if the caller owns the service.
    owner: Option<Owner>,
    /// Otherwise, an invited client's token.
    token: Option<Key>,
    verdict: Mutex<Arc<Verdict>>,
}

/// The caller's credentials, and the service to call.
#[derive(Default)]
pub struct Caller<'a> {
    /// An owner's identity file. By default, it is looked for beside the trust file.
    pub identity: Option<&'a Path>,
    /// An invited client's token file. By default, it is looked for beside the trust file.
    pub token: Option<&'a Path>,
    /// Narrows the trust file to one of its services, by name or ID.
    pub only: Option<&'a str>,
}

impl Connector {
    /// Finds the first of `urls` that passes attestation, and also returns the connection to it.
    pub async fn open(
        urls: Vec<Endpoint>,
        trust: Trust,
        caller: Caller<'_>,
    ) -> Result<(Self, TlsConnection), Error> {
        let mut trust = trust.narrowed(caller.only)?;
        let owner = trust.owner(caller.identity)?;
        let token = load_key(KeyFile::Token, caller.token, &trust.path.with_file_name(TOKEN_FILE))?;
        let preferred = AtomicUsize::new(0);
        let round =
            || try_in_turn((&urls, &preferred), |url| Verdict::reach(&trust, (url, HTTP_1), None));
        let (tls, verdict) = retry(FIRST_RETRY_PERIOD, FIRST_RETRY_PERIOD * 8, round).await?;
        let deployment = &verdict.service().deployment;
        let owner = owner.filter(|owner| {
            caller.token.is_none() && deployment.owners().any(|key| key == owner.public_key())
        });
        // A later connection must lead to this same service.
        trust.services = vec![deployment.service.clone()];
        Ok((Self { trust, urls, preferred, owner, token, verdict: Mutex::new(verdict) }, tls))
    }

    /// The verdict with the newest deployment so far.
    pub fn verdict(&self) -> Arc<Verdict> {
        lock(&self.verdict).clone()
    }

    /// The value of the `Authorization` header. It follows the newest verdict, because a rotation
    /// changes an owner's token.
    pub(crate) fn authorization(&self) -> Option<Zeroizing<String>> {
        let verdict = self.verdict();
        let deployment = &verdict.service().deployment;
        let token = self.owner.as_ref().map(|owner| deployment.owner_token(owner));
        let token = token.or_else(|| Some(KeyFile::Token.line(self.token.as_ref()?)));
        token.map(|token| Zeroizing::new(format!("Bearer {}", *token)))
    }

    /// Attests again after a server has `refused` a credential. Returns whether the credential has
    /// changed, so that a retry is worthwhile.
    pub(crate) async fn renew(&self, refused: Option<Zeroizing<String>>) -> bool {
        if self.owner.is_some() && self.authorization() == refused {
            let reach = |url| self.reach(url, HTTP_1, None);
            // If that fails, the refusal says more than the failure would.
            let _ = try_in_turn((&self.urls, &self.preferred), reach).await;
        }
        self.authorization() != refused
    }

    /// Opens an attested connection. The verdict says for how long it may be used.
    pub(crate) async fn dial(
        &self,
        url: &Endpoint,
        protocol: &[u8],
    ) -> Result<(TlsConnection, Arc<Verdict>), Error> {
        self.reach(url, protocol, Some(self.verdict())).await
    }

    async fn reach(
        &self,
        url: &Endpoint,
        protocol: &[u8],
        earlier: Option<Arc<Verdict>>,
    ) -> Result<(TlsConnection, Arc<Verdict>), Error> {
        let (tls, verdict) = Verdict::reach(&self.trust, (url, protocol), earlier.as_ref()).await?;
        let (mut newest, version) =
            (lock(&self.verdict), |verdict: &Verdict| verdict.service().deployment.version);
        if version(&verdict) >= version(&newest) {
            *newest = verdict.clone();
        }
        Ok((tls, verdict))
    }

    /// Tries `work` at each address until one is neither unreachable, untrusted nor overloaded.
    /// While all are unreachable it starts over, but not after `time_limit`.
    pub(crate) async fn with_failover<'a, T, F>(
        &'a self,
        time_limit: Duration,
        work: impl Fn(&'a Endpoint) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        retry(RETRY_PERIOD, time_limit, || try_in_turn((&self.urls, &self.preferred), &work)).await
    }
}

/// Repeats `round` after network errors, for up to `period` from the first one. There may be many
/// servers behind one address, and each new connection may reach another.
async fn retry<T, F>(
    period: Duration,
    time_limit: Duration,
    round: impl Fn() -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let (started, mut failed, mut pause) = (Instant::now(), None, Duration::from_millis(2));
    loop {
        match round().await {
            Err(error)
                if error.kind == ErrorKind::Network
                    && !error.is_final
                    && failed.get_or_insert_with(Instant::now).elapsed() < period
                    && started.elapsed() < time_limit => {}
            done => return done,
        }
        tokio::time::sleep(jittered(pause)).await;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}

async fn try_in_turn<'a, T, F>(
    (urls, preferred): (&'a [Endpoint], &AtomicUsize),
    work: impl Fn(&'a Endpoint) -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let (first, mut failures) = (preferred.load(Ordering::Relaxed), Vec::new());
    for position in (0..urls.len()).map(|step| (first + step) % urls.len()) {
        match work(&urls[position]).await {
            Err(error) if !matches!(error.kind, ErrorKind::Input | ErrorKind::Budget) => {
                preferred.store((position + 1) % urls.len(), Ordering::Relaxed);
                failures.push(error);
            }
            done => return done,
        }
    }
    // A server's refusal is more informative than a failure to connect.
    let error = failures.into_iter().min_by_key(|error| error.kind == ErrorKind::Network);
    let error = error.unwrap_or_else(|| Error::input("give at least one URL"));
    Err(if urls.len() > 1 {
        error.context(format!("all {} addresses have failed", urls.len()))
    } else {
        error
    })
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
