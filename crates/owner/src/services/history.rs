//! A service's past versions, and the way back to their models.
//!
//! The key service keeps the history. The folder `trust.history` keeps a copy of all that this owner
//! has made or listed, which outlasts a migration or the loss of the key service.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use cloister_attest::Time;
use cloister_client::Lookup;
use cloister_net::Fingerprint;
use cloister_protocol::reports::{History, PastChange};
use cloister_protocol::{
    AttestedKeyService, DeployedModel, Deployment, End, Error as KeysError, OwnerKey,
    ServiceDescription, ServiceId, decode, encode,
};
use cloister_train::TrainOrder;
use cloister_vault::{Access, AtomicFile, Error as VaultError, read_bytes};

use super::{ChangeOptions, OwnerClient};
use crate::Error;

const MAGIC: &[u8; 10] = b"CLOISHIS\x01\x00";
const EXTENSION: &str = "change";
const MAX_BYTES: usize = 2 << 20;

/// One version of a service, with its signature checked.
pub struct Version {
    /// What the service was from then on.
    pub deployment: Deployment,
    /// The owner who signed it.
    pub signer: OwnerKey,
    /// When it was made. This is not signed.
    pub time: Option<Time>,
}

impl OwnerClient {
    /// Lists all known versions of a service, the oldest first. If the key service was ever rolled
    /// back, two may have one number.
    pub async fn history(&self, id: &ServiceId) -> Result<Vec<Version>, Error> {
        let mut lookup = Lookup::following_moves(&self.trust, id, self.trust.seen(id)?).await?;
        lookup.require_fresh()?;
        let mut changes = self.saved_changes(id)?;
        if lookup.found.is_some() || changes.is_empty() {
            changes.extend(self.fetch_history(&mut lookup.keys, id).await?);
        }
        let mut versions = BTreeMap::new();
        for PastChange { deployment: signed, time } in changes {
            let (deployment, signer) = signed.open_with_signer()?;
            if deployment.service == *id {
                let place = (deployment.version, signed.signature);
                let time = time.or(versions.get(&place).and_then(|known: &Version| known.time));
                versions.insert(place, Version { deployment, signer, time });
            }
        }
        let mut versions = Vec::from_iter(versions.into_values());
        versions.sort_by_key(|version| (version.deployment.version, version.time));
        Ok(versions)
    }

    /// Deploys the models of version `to` as a new version, or else those that the service had before
    /// its present ones. Nothing but the models changes. Also returns the version that they are from.
    pub async fn rollback(
        &self,
        id: &ServiceId,
        to: Option<u64>,
    ) -> Result<(ServiceDescription, u64), Error> {
        let (current, history) = (self.show(id).await?.deployment, self.history(id).await?);
        if current.models.iter().all(|model| model.name.ends_with(TrainOrder::SUFFIX)) {
            return Err(Error::input(format!("{:?} serves no models to roll back", id.name())));
        }
        let earlier = history.iter().rev().map(|version| &version.deployment);
        let earlier = earlier.take_while(|it| it.end != Some(End::Deleted));
        let mut earlier = earlier.filter(|it| it.end.is_none() && it.version <= current.version);
        let target = match to {
            Some(to) => earlier.find(|it| it.version == to).ok_or(format!("no version {to}")),
            None => (earlier.find(|it| newest_files(it) != newest_files(&current)))
                .ok_or("no version with other models".into()),
        };
        let target = target.map_err(|problem| {
            Error::input(format!(
                "{:?} has {problem} to return to; `cloister services history` lists its versions",
                id.name()
            ))
        })?;
        let edit = |next: &mut Deployment| {
            if ![&current, target].map(newest_files).contains(&newest_files(next)) {
                let problem = "its models were changed meanwhile; check its history, and try again";
                return Err(Error::input(problem));
            }
            next.models = restored(target, next);
            Ok(())
        };
        Ok((self.change(id, ChangeOptions::default(), edit).await?, target.version))
    }

    /// Reads the key service's history of a service, and keeps a copy.
    pub(super) async fn fetch_history(
        &self,
        keys: &mut AttestedKeyService,
        id: &ServiceId,
    ) -> Result<Vec<PastChange>, KeysError> {
        let (mut changes, mut from) = (Vec::new(), None);
        loop {
            let request = History { service: id.clone(), from };
            let page = keys.send_command(&self.owner, &request).await?;
            changes.extend(page.changes);
            from = page.rest;
            if from.is_none() {
                self.save_changes(id, &changes);
                return Ok(changes);
            }
        }
    }

    /// Adds to the local copy. The folder may be read-only, so a failure is only a warning.
    pub(super) fn save_changes(&self, id: &ServiceId, changes: &[PastChange]) {
        let folder = self.history_folder(id);
        let save = |change: &PastChange| {
            let name = Fingerprint::of(&change.deployment.signature).to_string();
            let path = folder.join(&name[..32]).with_extension(EXTENSION);
            if path.exists() {
                return Ok(());
            }
            fs::create_dir_all(&folder).map_err(VaultError::io("create", &folder))?;
            AtomicFile::save(&path, Access::Usual, &[&MAGIC[..], &encode(change)].concat())
        };
        if let Err(error) = changes.iter().try_for_each(save) {
            (self.warn)(format!("no copy of the service's history is kept here: {error}"));
        }
    }

    fn saved_changes(&self, id: &ServiceId) -> Result<Vec<PastChange>, VaultError> {
        let entries = fs::read_dir(self.history_folder(id)).into_iter().flatten().flatten();
        let is_visible =
            |entry: &fs::DirEntry| !entry.file_name().as_encoded_bytes().starts_with(b".");
        let paths = entries.filter(is_visible).map(|entry| entry.path());
        let read = |path: PathBuf| {
            let bytes = read_bytes(&path, MAX_BYTES, "a past deployment")?;
            let change = bytes.strip_prefix(MAGIC).and_then(|it| decode::<PastChange>(it).ok());
            change.filter(|change| change.deployment.open().is_ok()).ok_or_else(|| {
                VaultError::unsuitable(&path, "is damaged, or is from a newer release; remove it")
            })
        };
        paths.filter(|path| path.extension() == Some(EXTENSION.as_ref())).map(read).collect()
    }

    pub(crate) fn history_folder(&self, id: &ServiceId) -> PathBuf {
        self.trust.seen_folder().with_extension("history").join(id.to_string())
    }
}

/// The file that answers for each name.
fn newest_files(deployment: &Deployment) -> BTreeMap<&str, [u8; 32]> {
    deployment.models.iter().rev().map(|model| (&model.name[..], model.digest)).collect()
}

/// The models of `next` with the newest of `target` in place of its own newest. Kept versions stay,
/// since clients may be calling them, unless they came after `target`.
fn restored(target: &Deployment, next: &Deployment) -> Vec<DeployedModel> {
    let (mut models, files) = (Vec::new(), newest_files(target));
    for name in target.model_names() {
        let mut own = next.models.iter().filter(|model| model.name == name).cloned();
        let digest = files[&name[..]];
        let same = own.next().filter(|newest| newest.digest == digest);
        models.push(same.unwrap_or(DeployedModel {
            name: name.clone(),
            version: next.version,
            digest,
        }));
        models.extend(own.filter(|kept| kept.version <= target.version));
    }
    models
}
