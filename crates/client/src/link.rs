//! The way to one service: its addresses, the caller's credential, and the newest verdict on it.

use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cloister_net::{Endpoint, HTTP_1, TlsConnection, jittered};
use cloister_protocol::Owner;
use cloister_vault::{Key, KeyFile};
use zeroize::Zeroizing;

use crate::trust::load_key;
use crate::{Error, Kind, TOKEN_FILE, Trust, Verdict};

/// How long a request is sent again while servers are away, so that a balancer can notice.
const PATIENCE: Duration = Duration::from_secs(4);
/// The same at the start, when the address may simply be wrong.
const FIRST_PATIENCE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub struct Link {
    trust: Trust,
    urls: Vec<Endpoint>,
    /// The one to try first.
    preferred: AtomicUsize,
    /// The caller, if that is the service's owner; and else an invited client's token.
    owner: Option<Owner>,
    invited: Option<Key>,
    verdict: Mutex<Arc<Verdict>>,
}

/// Who calls what. Files that are not named are looked for beside the trust file.
#[derive(Default)]
pub struct Caller<'a> {
    pub identity: Option<&'a Path>,
    pub token: Option<&'a Path>,
    /// Narrows the trust file to one of its services, by name or ID.
    pub only: Option<&'a str>,
}

impl Link {
    /// Attests the first of `urls` that passes, and also gives the connection to it.
    pub async fn open(
        urls: Vec<Endpoint>,
        mut trust: Trust,
        caller: Caller<'_>,
    ) -> Result<(Self, TlsConnection), Error> {
        if let Some(only) = caller.only {
            trust.services.retain(|id| id.name() == only || id.to_string() == only);
            if trust.services.is_empty() {
                return Err(Error::input(format!(
                    "{} pins no service {only:?}",
                    trust.path.display()
                )));
            }
        }
        let owner = trust.owner(caller.identity)?;
        let invited =
            load_key(KeyFile::Token, caller.token, &trust.path.with_file_name(TOKEN_FILE))?;
        let preferred = AtomicUsize::new(0);
        let round =
            || first_good((&urls, &preferred), |url| Verdict::reach(&trust, (url, HTTP_1), None));
        let (line, verdict) = persist(FIRST_PATIENCE, FIRST_PATIENCE * 8, round).await?;
        let deployment = &verdict.service().deployment;
        let owner = owner.filter(|owner| {
            caller.token.is_none() && deployment.owners().any(|key| key == owner.public_key())
        });
        // A later connection must lead to this same service.
        trust.services = vec![deployment.service.clone()];
        Ok((Self { trust, urls, preferred, owner, invited, verdict: Mutex::new(verdict) }, line))
    }

    pub fn verdict(&self) -> Arc<Verdict> {
        lock(&self.verdict).clone()
    }

    /// The value of the header, by the newest verdict: an owner's token changes with a rotation.
    pub(crate) fn authorization(&self) -> Option<Zeroizing<String>> {
        let verdict = self.verdict();
        let deployment = &verdict.service().deployment;
        let token = self.owner.as_ref().map(|owner| deployment.owner_token(owner));
        let token = token.or_else(|| Some(KeyFile::Token.line(self.invited.as_ref()?)));
        token.map(|token| Zeroizing::new(format!("Bearer {}", *token)))
    }

    /// After `refused` was not admitted. Attests afresh, and says whether that gives another value.
    pub(crate) async fn renew(&self, refused: Option<Zeroizing<String>>) -> bool {
        if self.owner.is_some() && self.authorization() == refused {
            let reach = |url| self.reach(url, HTTP_1, None);
            // If that fails, the refusal says more than the failure would.
            let _ = first_good((&self.urls, &self.preferred), reach).await;
        }
        self.authorization() != refused
    }

    /// An attested connection, with the verdict that says for how long.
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
        let (line, verdict) =
            Verdict::reach(&self.trust, (url, protocol), earlier.as_ref()).await?;
        let (mut newest, version) =
            (lock(&self.verdict), |verdict: &Verdict| verdict.service().deployment.version);
        if version(&verdict) >= version(&newest) {
            *newest = verdict.clone();
        }
        Ok((line, verdict))
    }

    /// Does `work` at each address in turn, until one is neither away, refused nor overloaded. It
    /// goes round again while all are away, but not past `time_limit`.
    pub(crate) async fn anywhere<'a, T, F>(
        &'a self,
        time_limit: Duration,
        work: impl Fn(&'a Endpoint) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        persist(PATIENCE, time_limit, || first_good((&self.urls, &self.preferred), &work)).await
    }
}

/// Repeats `round` for `patience` from its first failure. Behind one address there may be many
/// servers, and each new connection may lead to another.
async fn persist<T, F>(
    patience: Duration,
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
                if error.kind == Kind::Network
                    && failed.get_or_insert_with(Instant::now).elapsed() < patience
                    && started.elapsed() < time_limit => {}
            done => return done,
        }
        tokio::time::sleep(jittered(pause)).await;
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}

async fn first_good<'a, T, F>(
    (urls, preferred): (&'a [Endpoint], &AtomicUsize),
    work: impl Fn(&'a Endpoint) -> F,
) -> Result<T, Error>
where
    F: Future<Output = Result<T, Error>>,
{
    let (first, mut failures) = (preferred.load(Ordering::Relaxed), Vec::new());
    for position in (0..urls.len()).map(|step| (first + step) % urls.len()) {
        match work(&urls[position]).await {
            Err(error) if !matches!(error.kind, Kind::Input | Kind::Budget) => {
                preferred.store((position + 1) % urls.len(), Ordering::Relaxed);
                failures.push(error);
            }
            done => return done,
        }
    }
    // One that has answered says more than one that is away.
    let telling = failures.into_iter().min_by_key(|error| error.kind == Kind::Network);
    let telling = telling.unwrap_or_else(|| Error::input("give at least one URL"));
    Err(if urls.len() > 1 {
        telling.after(format!("all {} addresses have failed", urls.len()))
    } else {
        telling
    })
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
