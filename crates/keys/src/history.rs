//! A service's past deployments. Each is an object of its own that links to the one before, so a
//! record stays small, and the host can change none of them unnoticed.

use cloister_net::Fingerprint;
use cloister_protocol::messages::{MAX_MESSAGE_BYTES, Secret};
use cloister_protocol::reports::{HistoryLink, HistoryPage, PastChange};
use cloister_protocol::{Error, SignedDeployment};
use cloister_vault::Key;
use serde::{Deserialize, Serialize};

use crate::shared_state::SharedState;
use crate::state::{Record, edited, seal, unseal};

/// Each takes a read of the store, and a page must come within the caller's time limit.
const PAGE_LEN: usize = 64;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct HistoryObject {
    change: PastChange,
    previous: Option<HistoryLink>,
}

impl SharedState {
    /// Stores `deployment` as the change that follows the one in `old`.
    pub async fn add_to_history(
        &self,
        old: Option<&Record>,
        deployment: SignedDeployment,
    ) -> Result<HistoryLink, Error> {
        let previous = match old {
            Some(old @ Record { history: None, .. }) => Some(self.store(undated(old), None).await?),
            old => old.and_then(|old| old.history.clone()),
        };
        self.store(PastChange { deployment, time: Some(self.keyring.now()) }, previous).await
    }

    /// Reads the changes from `from` on, or else from the record's own.
    pub async fn history(
        &self,
        record: &Record,
        from: Option<HistoryLink>,
    ) -> Result<HistoryPage, Error> {
        let mut page = HistoryPage { changes: Vec::new(), rest: from.or(record.history.clone()) };
        if page.rest.is_none() {
            page.changes.push(undated(record));
        }
        let mut len = 0;
        while let Some(link) = page.rest.as_ref().filter(|_| page.changes.len() < PAGE_LEN) {
            let (name, key) = (object(link), link.key.to_key()?);
            let place = self.storage.place(&name);
            let found = self.storage.read(&name).await?;
            let found = found.filter(|(bytes, _)| Fingerprint::of(bytes) == link.digest);
            let (bytes, _) = found.ok_or_else(|| edited(&place))?;
            len += bytes.len();
            if len > MAX_MESSAGE_BYTES / 2 && !page.changes.is_empty() {
                break;
            }
            let HistoryObject { change, previous } = unseal(&bytes, &place, &key)?;
            page.changes.push(change);
            page.rest = previous;
        }
        Ok(page)
    }

    async fn store(
        &self,
        change: PastChange,
        previous: Option<HistoryLink>,
    ) -> Result<HistoryLink, Error> {
        let key = Key::generate();
        let bytes = seal(&key, &HistoryObject { change, previous })?;
        let link = HistoryLink { digest: Fingerprint::of(&bytes), key: Secret::of(&key) };
        self.storage.write(&object(&link), &bytes).await.map(|()| link)
    }
}

/// The deployment in a record of format 2, which has no history.
fn undated(record: &Record) -> PastChange {
    PastChange { deployment: record.deployment.clone(), time: None }
}

fn object(link: &HistoryLink) -> String {
    format!("history-{}", link.digest)
}
