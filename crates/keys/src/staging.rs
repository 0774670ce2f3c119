//! A change that the running servers try before the owner makes it, and what they report.

use std::sync::Arc;

use cloister_attest::{Time, Verified};
use cloister_protocol::messages::{ModelKeys, SignedCommand};
use cloister_protocol::reports::{
    ListServers, LogNumber, LogPosition, Report, ServerId, ServerList, Stage, StagedChange,
    StagedFiles,
};
use cloister_protocol::{Deployment, Error, ServiceId};
use serde::{Deserialize, Serialize};

use crate::owners::{check_owner, keys_of};
use crate::roster::ListedServer;
use crate::{Session, logs};

/// How long a change stays staged if its owner goes away.
const LIFETIME_SECONDS: u64 = 60 * 60;

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct StagedRecord {
    pub id: u64,
    pub until: Time,
    change: StagedChange,
}

impl StagedRecord {
    /// Whether it still waits to be made, once the service is at `deployment`.
    pub fn outlasts(&self, deployment: &Deployment) -> bool {
        let StagedChange { models, audit, .. } = &self.change;
        let newest = |name: &str| deployment.models.iter().find(|model| model.name == name);
        let is_made = (deployment.audit || !audit)
            && models.iter().all(|it| newest(&it.name).is_some_and(|m| m.digest == it.digest));
        deployment.end.is_none() && !is_made
    }

    /// What a server gets. `verify` checks it against the policy that the change would set.
    pub fn release(self, verify: impl Fn(&StagedChange) -> Result<Verified, Error>) -> StagedFiles {
        StagedFiles { id: self.id, change: Some(self.change).filter(|it| verify(it).is_ok()) }
    }
}

impl Session {
    pub(crate) async fn stage(self: Arc<Self>, command: SignedCommand<Stage>) -> Result<(), Error> {
        let (signer, Stage { service, id, change }) = command.open(&self.take_challenge()?)?;
        let until = Time(self.state().keyring.now().0 + LIFETIME_SECONDS);
        let staged = self.state().update(&service, |record| {
            let deployment = record.deployment.open()?;
            check_owner(signer, &deployment)?;
            let Some(mut change) = change.clone().filter(|_| deployment.end.is_none()) else {
                return Ok(((), record.staged.take_if(|staged| staged.id == id).is_some()));
            };
            self.check_served(&service)?;
            let known = ModelKeys([&change.keys.0[..], &record.keys.0].concat());
            change.keys = keys_of(&change.models, &known)?;
            record.staged = Some(StagedRecord { id, until, change });
            Ok(((), true))
        });
        staged.await
    }

    /// Withdraws a change whose owner has gone away, so that servers close its files.
    pub(crate) async fn expire_staged(&self, service: &ServiceId) -> Result<(), Error> {
        let (now, snapshot) = (self.state().keyring.now(), self.state().snapshot());
        let staged = snapshot.index.services.get(service).and_then(|entry| entry.staged);
        if staged.is_none_or(|(_, until)| now < until) {
            return Ok(());
        }
        let expire = self.state().update(service, |record| {
            Ok(((), record.staged.take_if(|staged| staged.until <= now).is_some()))
        });
        expire.await
    }

    pub(crate) async fn list_servers(
        self: Arc<Self>,
        command: SignedCommand<ListServers>,
    ) -> Result<ServerList, Error> {
        let (signer, ListServers(service)) = command.open(&self.take_challenge()?)?;
        let staged = self.owned(signer, &service).await?.staged.map(|staged| staged.id);
        self.service.roster.list(self.state(), &service, staged).await
    }

    pub(crate) async fn report(
        self: Arc<Self>,
        Report { staged, log }: Report,
    ) -> Result<Option<LogNumber>, Error> {
        let roster = &self.service.roster;
        let server = roster.get(self.number).ok_or_else(|| {
            Error::Untrusted("only a server that was attested on this connection can report".into())
        })?;
        if staged != server.staged {
            roster.insert(self.number, ListedServer { staged, ..server.clone() });
        }
        let Some(position) = log else { return Ok(None) };
        self.note_log(&server.service, (server.id, position)).await.map(Some)
    }

    /// Stores how far a server's audit log has got.
    pub(crate) async fn note_log(
        &self,
        service: &ServiceId,
        log: (ServerId, LogPosition),
    ) -> Result<LogNumber, Error> {
        let now = self.state().keyring.now();
        self.state().update(service, |record| Ok(logs::note(&mut record.logs, log, now))).await
    }
}
