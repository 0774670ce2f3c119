//! Deploying models.

use std::path::{Path, PathBuf};

use cloister_attest::{Floor, ImageRole, Measurement, Policy};
use cloister_engine::Model;
use cloister_protocol::{DeployedModel, Deployment, IdentityChange, ServiceDescription};
use cloister_train::TrainOrder;
use cloister_vault::{Digest, FileKey, Kind as Content, Reader};

use super::{ChangeOptions, OwnerClient, ServiceSettings};
use crate::{Error, local};

/// What to deploy, and how.
#[derive(Default)]
pub struct DeployOptions<'a> {
    /// The service's name. A backup owner gives its full ID.
    pub name: &'a str,
    /// All the models that the service is to have.
    pub models: Vec<ModelFile>,
    /// The deployed models to remove. With `None`, every model that is not in `models` is removed.
    pub drop: Option<Vec<String>>,
    /// The key of all the models. By default, each model's key is beside it.
    pub key: Option<&'a Path>,
    /// The code that may serve. If this is empty, a service keeps its list, and a new service gets
    /// all the code that the trust file lists for the role.
    pub measurements: Vec<Measurement>,
    /// The settings to change.
    pub settings: ServiceSettings,
    /// Whether to override a key service that was rolled back.
    pub anew: bool,
    /// Whether the old code keeps its CA, while the added code gets a new one.
    pub overlap: bool,
    /// How many earlier versions of each model stay deployed.
    pub keep: usize,
    /// Whether the key service deletes the keys of earlier files, so that no rollback reaches them.
    pub forget: bool,
    /// Whether the only file is the run file of an attested run.
    pub is_run: bool,
}

/// A sealed file, and the name that clients call it by.
pub struct ModelFile {
    /// The model's name in the service.
    pub name: String,
    /// The sealed file.
    pub path: PathBuf,
}

impl ModelFile {
    /// Names the model after the file's stem.
    pub fn at(path: PathBuf) -> Self {
        Self { name: local::model_name(&path), path }
    }

    /// Parses `FILE` or `NAME=FILE`. A path that exists is taken whole, even if it has a `=`.
    pub fn parse(argument: PathBuf) -> Self {
        match argument.to_str().and_then(|text| text.split_once('=')) {
            Some((name, path)) if !name.contains('/') && !argument.exists() => {
                Self { name: name.into(), path: path.into() }
            }
            _ => Self::at(argument),
        }
    }
}

impl OwnerClient {
    /// Attests the key service, hands it the keys, and pins the service in the trust file.
    pub async fn deploy(&self, options: DeployOptions<'_>) -> Result<ServiceDescription, Error> {
        let id = self.own(options.name)?;
        if let Some(other) = self.service(options.name).ok().filter(|pinned| *pinned != id) {
            (self.warn)(format!(
                "this is your own service; to deploy {other}, write that whole ID"
            ));
        }
        if options.name.ends_with(".sealed") {
            return Err(Error::input(format!(
                "{} is a model's file; write the service's name before the models",
                options.name
            )));
        }
        if options.forget && options.keep > 0 {
            let problem = "a kept version keeps its key; leave out --keep or --forget-earlier";
            return Err(Error::input(problem));
        }
        let keys = options.models.iter().map(|model| options.file_key(&model.path));
        let keys = keys.collect::<Result<Vec<_>, _>>()?;
        let trusted = self.trust.policy_for(options.role());
        let edit = |next: &mut Deployment| {
            if next.job.is_some() {
                return Err(Error::input(format!("{id} certifies a job; take another name")));
            }
            let is_other =
                |old: &DeployedModel| old.name.ends_with(TrainOrder::SUFFIX) != options.is_run;
            if options.is_run && next.models.iter().any(is_other) {
                return Err(Error::input(format!("{id} serves models; give the run another name")));
            }
            if next.models.iter().any(is_other) {
                return Err(Error::input(format!("{id} is a training run; take another name")));
            }
            let is_current = self.trust.versions.get(&id).is_some_and(|it| it + 1 >= next.version);
            options.set_code(next, &trusted, is_current).map_err(|error| {
                self.trust.missing_roles().into_iter().fold(error, Error::context)
            })?;
            options.set_models(next, keys.iter().map(|(digest, _)| *digest))?;
            self.apply(&options.settings, next)
        };
        let identity =
            if options.overlap { IdentityChange::Overlapping } else { IdentityChange::Usual };
        let DeployOptions { anew, forget, .. } = options;
        let change_options = ChangeOptions { keys: Some(&keys), anew, forget, identity };
        let deployed = self.change(&id, change_options, edit).await?;
        let Deployment { servers, excluded, .. } = &deployed.deployment;
        for code in trusted.accepted().filter(|it| !servers.admits(it) && !excluded.contains(it)) {
            (self.warn)(format!(
                "{code} is in the trust file, but not in this service; to add it, name all of the \
                 service's code with --measurement"
            ));
        }
        Ok(deployed)
    }
}

impl DeployOptions<'_> {
    fn role(&self) -> ImageRole {
        if self.is_run { ImageRole::Train } else { ImageRole::Serve }
    }

    /// The sealing key stays here: it also opens every other file that is sealed under it.
    fn file_key(&self, path: &Path) -> Result<(Digest, FileKey), Error> {
        let key = local::key_for(path, self.key)?;
        if !self.is_run {
            Model::open(path, &key)?;
        }
        let content = if self.is_run { Content::Run } else { Content::Model };
        let (reader, _) = Reader::open(path, &key, content)?;
        Ok((reader.digest(), reader.file_key()))
    }

    fn set_models(
        &self,
        next: &mut Deployment,
        digests: impl Iterator<Item = Digest>,
    ) -> Result<(), Error> {
        let (names, earlier) = (next.model_names(), std::mem::take(&mut next.models));
        for (ModelFile { name, .. }, Digest(digest)) in self.models.iter().zip(digests) {
            if next.models.iter().any(|model| model.name == *name) {
                return Err(Error::input(format!(
                    "two models are called {name:?}; deploy one as NAME=FILE"
                )));
            }
            if name.ends_with(TrainOrder::SUFFIX) != self.is_run || name.contains('/') {
                return Err(Error::input(format!(
                    "a model's name has no / and does not end in {}; deploy {name:?} as NAME=FILE",
                    TrainOrder::SUFFIX
                )));
            }
            let mut alike = earlier.iter().filter(|old| old.name == *name).peekable();
            // A model's version is that of the deployment that brought its file.
            let version = alike
                .next_if(|newest| newest.digest == digest)
                .map_or(next.version, |newest| newest.version);
            next.models.push(DeployedModel { name: name.clone(), version, digest });
            next.models.extend(alike.take(self.keep).cloned());
        }

        let Some(dropped) = &self.drop else { return Ok(()) };
        let is_offered = |name: &String| self.models.iter().any(|model| model.name == *name);
        if let Some(name) = dropped.iter().find(|name| is_offered(name)) {
            return Err(Error::input(format!("{name:?} is both deployed and dropped; choose one")));
        }
        let lost = names.into_iter().filter(|name| !is_offered(name) && !dropped.contains(name));
        match &Vec::from_iter(lost)[..] {
            [] => Ok(()),
            lost @ [first, ..] => Err(Error::input(format!(
                "this deployment would drop {lost:?}; list the file of each model that stays, \
                 write a new version as {first}=FILE, or name what goes with --drop {first}"
            ))),
        }
    }

    /// Sets the code that may serve. Code that an owner has excluded comes back only if it is
    /// named, because the trust file may be an older copy, or may list that code for another
    /// service. `is_current` says whether the service's last change was made with this trust file.
    fn set_code(
        &self,
        next: &mut Deployment,
        trusted: &Policy,
        is_current: bool,
    ) -> Result<(), Error> {
        let (role, before) = (self.role(), &next.servers);
        let is_named = !self.measurements.is_empty();
        let is_first = next.models.is_empty();
        let candidates: Vec<_> = trusted.accepted().cloned().collect();
        let mut measurements = candidates.clone();
        if is_named {
            let is_listed = |code: &&Measurement| {
                trusted.admits(code) && code.role().is_none_or(|it| it == role)
            };
            if let Some(code) = self.measurements.iter().find(|code| !is_listed(code)) {
                return Err(Error::input(format!(
                    "{code} is not listed for the role {role}; add {} to the trust file",
                    code.with_role(Some(role))
                )));
            }
            measurements = self.measurements.iter().map(|code| code.with_role(None)).collect();
        } else if self.overlap || is_first {
            measurements.retain(|code| !next.excluded.contains(code));
        } else {
            measurements.retain(|code| before.admits(code));
        }
        let is_unasked = |code: &&Measurement| !is_first && !is_named && !trusted.admits(code);
        if let Some(code) = before.accepted().find(is_unasked).filter(|_| !is_current) {
            return Err(Error::input(format!(
                "the service runs {code}, which this trust file lacks; bring the file up to date, \
                 or name the code that stays with --measurement"
            )));
        }
        if measurements.is_empty() {
            return Err(Error::input(format!(
                "the trust file lists none of the code that may {role} here; add it as \
                 {role}=PLATFORM:HEX, and name it with --measurement"
            )));
        }
        measurements.sort();
        measurements.dedup();

        let mut servers = Policy { measurements, ..trusted.clone() };
        if !is_first {
            servers = servers.raised_to(before.floor());
        }
        if !is_first && !is_named {
            let rules = Policy { measurements: servers.measurements.clone(), ..before.clone() };
            rules.with_floor(Floor::default()).covers(&servers).passed().map_err(|refusal| {
                let check = refusal.cause();
                Error::input(format!(
                    "the trust file accepts more than the service does ({}: {}, where the service \
                     has {}); bring the file up to date, or name the code with --measurement to \
                     loosen the service",
                    check.name, check.found, check.expected
                ))
            })?;
        }
        if is_first {
            next.servers.measurements.clear();
        }
        next.set_servers(servers, if is_named { &candidates } else { &[] });
        Ok(())
    }
}
