//! Waits until the running servers can follow a change, so that making it stops none of them.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use cloister_client::ErrorKind;
use cloister_protocol::messages::ModelKeys;
use cloister_protocol::reports::{ListServers, Readiness, ServerList, Stage, StagedChange};
use cloister_protocol::{AttestedKeyService, Deployment, Error as KeysError};
use cloister_vault::{Digest, FileKey, random};

use super::OwnerClient;
use crate::Error;

/// The default for [`OwnerClient::wait`].
pub const DEFAULT_WAIT: Duration = Duration::from_secs(30);
/// A server that is listed but says nothing for this long is taken to have stopped. It is twice the
/// time in which a server connects to the key service again.
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// How long a server that has the files may take to read them.
const OPENING_LIMIT: Duration = Duration::from_secs(15 * 60);
/// After this long, the owner is told what the command is waiting for.
const NOTICE_DELAY: Duration = Duration::from_secs(2);
/// The least and the most time between two questions to the key service.
const POLL_PAUSES: [Duration; 2] = [Duration::from_millis(25), Duration::from_millis(500)];

impl OwnerClient {
    /// Returns once every running server has what `next` adds to `current`. A change that only takes
    /// away adds nothing, and so never waits.
    pub(super) async fn wait_for_servers(
        &self,
        keys: &mut AttestedKeyService,
        (current, next): (&Deployment, &Deployment),
        file_keys: &[(Digest, FileKey)],
    ) -> Result<(), Error> {
        // A file that comes back as a new version is opened anew, and the host may have removed it.
        let new = next.models.iter().filter(|model| !current.models.contains(model));
        let change = StagedChange {
            models: new.cloned().collect(),
            keys: ModelKeys::of(file_keys),
            audit: next.audit && !current.audit,
            servers: next.servers.clone(),
        };
        let adds = !change.models.is_empty() || change.audit;
        let Some(wait) = self.wait.filter(|_| adds && current.end.is_none()) else { return Ok(()) };
        let service = &next.service;
        let running = match keys.send_command(&self.owner, &ListServers(service.clone())).await {
            Err(KeysError::Unsupported(problem)) => {
                let advice = "until then, give the servers the files, and add --no-wait";
                return Err(KeysError::Unsupported(format!("{problem}; {advice}")).into());
            }
            running => running?,
        };
        if running.servers.is_empty() && !running.is_partial {
            return Ok(());
        }
        let id = u64::from_le_bytes(random()).max(1);
        let stage = |change| Stage { service: service.clone(), id, change };
        keys.send_command(&self.owner, &stage(Some(change))).await?;
        let waited = self.poll(keys, (next, id), wait).await;
        if waited.is_err() {
            let _ = keys.send_command(&self.owner, &stage(None)).await;
        }
        waited
    }

    async fn poll(
        &self,
        keys: &mut AttestedKeyService,
        (next, id): (&Deployment, u64),
        wait: Duration,
    ) -> Result<(), Error> {
        let (started, mut is_noticed) = (Instant::now(), false);
        // When each server last said anything. One that renews its connection is silent briefly.
        let mut heard = BTreeMap::new();
        loop {
            tokio::time::sleep((started.elapsed() / 8).clamp(POLL_PAUSES[0], POLL_PAUSES[1])).await;
            let ServerList { staged, servers, is_partial } =
                keys.send_command(&self.owner, &ListServers(next.service.clone())).await?;
            if staged != Some(id) {
                let problem = "nothing was changed, since another rollout of the service has \
                               begun; try again after it";
                return Err(Error::new(ErrorKind::System, problem));
            }
            let mut awaits_silent = is_partial && started.elapsed() < SILENCE_LIMIT;
            let (mut missing, mut is_opening, mut silent) = (BTreeMap::new(), false, 0);
            for (server, readiness) in &servers {
                let last = heard.entry(*server).or_insert_with(Instant::now);
                match readiness {
                    None if last.elapsed() < SILENCE_LIMIT => awaits_silent = true,
                    None => silent += 1,
                    Some(Readiness::Opening) => is_opening = true,
                    Some(Readiness::Lacking(all)) => all.iter().for_each(|lacking| {
                        *missing.entry(lacking.clone()).or_insert(0) += 1;
                    }),
                    Some(Readiness::Ready | Readiness::Dropped) => {}
                }
                readiness.iter().for_each(|_| *last = Instant::now());
            }
            let line = |((model, cause), count): (&(Option<String>, String), &usize)| {
                let what =
                    model.as_ref().map_or("an audit log".into(), |it| format!("model {it:?}"));
                format!("\n  {what} is missing on {count} of {}: {cause}", servers.len())
            };
            let (lines, waited) = (String::from_iter(missing.iter().map(line)), started.elapsed());
            if lines.is_empty() && !is_opening && !awaits_silent {
                if silent > 0 {
                    (self.warn)(format!(
                        "{silent} of the servers did not answer, and may have stopped"
                    ));
                }
                return Ok(());
            } else if (waited > wait && !lines.is_empty()) || waited > wait.max(OPENING_LIMIT) {
                return Err(Error::new(
                    ErrorKind::System,
                    format!(
                        "nothing was changed, since the running servers are not ready:{lines}\n\
                         Mend that and repeat the command, or allow more time with --wait. To \
                         withdraw a model now, do that alone, or add --no-wait"
                    ),
                ));
            } else if waited > NOTICE_DELAY && !std::mem::replace(&mut is_noticed, true) {
                (self.progress)(format!("waiting for the running servers{lines}"));
            }
        }
    }
}
