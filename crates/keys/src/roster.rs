//! Which servers are running. Each replica knows those that are connected to it, and writes their
//! list to the store for the others.
//!
//! The lists decide only whether `deploy` waits. A host that withholds one can do no more than
//! stop its own servers, so they are not protected against a rollback.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use cloister_net::FailureLog;
use cloister_protocol::reports::{Readiness, ServerId, ServerList};
use cloister_protocol::{Error, ServiceId};
use cloister_vault::{Key, random};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::lock;
use crate::shared_state::SharedState;
use crate::state::{seal, unseal};

const PREFIX: &str = "servers-";
/// A list is written again after this long, and at most this often.
const REFRESH: Duration = Duration::from_secs(60);
const MIN_PAUSE: Duration = Duration::from_millis(100);
/// A list that is older is that of a replica that has stopped.
const MAX_AGE_SECONDS: u64 = 300;

/// The servers that are connected to this replica.
pub(crate) struct Roster {
    name: String,
    /// By the number of their connection.
    servers: Mutex<HashMap<u64, ListedServer>>,
    changed: Notify,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ListedServer {
    pub service: ServiceId,
    pub id: ServerId,
    pub staged: Option<(u64, Readiness)>,
}

impl Roster {
    pub fn new() -> Self {
        let name = format!("{PREFIX}{}", hex::encode(random::<8>()));
        Self { name, servers: Mutex::default(), changed: Notify::new() }
    }

    pub fn get(&self, connection: u64) -> Option<ListedServer> {
        lock(&self.servers).get(&connection).cloned()
    }

    pub fn insert(&self, connection: u64, server: ListedServer) {
        lock(&self.servers).insert(connection, server);
        self.changed.notify_one();
    }

    pub fn remove(&self, connection: u64) {
        if lock(&self.servers).remove(&connection).is_some() {
            self.changed.notify_one();
        }
    }

    /// Keeps this replica's list in the store. It stays there when the replica stops, so that a
    /// rollout waits for its servers to connect again.
    pub async fn publish(&self, state: &SharedState) -> Infallible {
        let (mut failures, mut is_stored) = (FailureLog::default(), false);
        loop {
            let _ = timeout(REFRESH, self.changed.notified()).await;
            let servers = Vec::from_iter(lock(&self.servers).values().cloned());
            if !servers.is_empty() {
                is_stored = true;
                failures.note(self.write(state, &servers).await.err());
            } else if std::mem::take(&mut is_stored) {
                state.storage.discard(&self.name).await;
            }
            sleep(MIN_PAUSE).await;
        }
    }

    /// The service's servers at all replicas, with what they say of the change that is `staged`.
    pub async fn list(
        &self,
        state: &SharedState,
        service: &ServiceId,
        staged: Option<u64>,
    ) -> Result<ServerList, Error> {
        let (mut all, mut is_partial) = (Vec::new(), false);
        let is_other = |name: &String| name.starts_with(PREFIX) && *name != self.name;
        for name in state.storage.list().await?.into_iter().filter(is_other) {
            let Some((bytes, _)) = state.storage.read(&name).await? else { continue };
            let (time, sealed) = bytes.split_first_chunk().unwrap_or((&[0; 8], &[]));
            if u64::from_le_bytes(*time).abs_diff(state.keyring.now().0) > MAX_AGE_SECONDS {
                state.storage.discard(&name).await;
                continue;
            }
            match unseal::<Vec<ListedServer>>(sealed, &name, &key(state)) {
                Ok(servers) => all.extend(servers),
                Err(_) => is_partial = true,
            }
        }
        all.extend(lock(&self.servers).values().cloned());
        let mut servers = BTreeMap::new();
        for server in all.into_iter().filter(|server| server.service == *service) {
            let said = server.staged.filter(|(id, _)| Some(*id) == staged).map(|(_, said)| said);
            // A server that has reconnected may be listed twice, and one that is ready stays so.
            let known = servers.entry(server.id).or_insert(None);
            if said.is_some() && *known != Some(Readiness::Ready) {
                *known = said;
            }
        }
        Ok(ServerList { staged, servers: servers.into_iter().collect(), is_partial })
    }

    async fn write(&self, state: &SharedState, servers: &[ListedServer]) -> Result<(), Error> {
        let time = state.keyring.now().0.to_le_bytes();
        state.storage.write(&self.name, &[&time[..], &seal(&key(state), &servers)?].concat()).await
    }
}

fn key(state: &SharedState) -> Key {
    state.snapshot().key.derive("cloister/store/v3/servers", &[])
}
