//! Deploying models.

use std::path::{Path, PathBuf};

use cloister_attest::{Measurement, Policy};
use cloister_engine::Model;
use cloister_keys::{DeployedModel, Deployment, Description, Identity};
use cloister_train::Order;

use super::{Manner, Settings, Steward};
use crate::{Error, local};

#[derive(Default)]
pub struct Offer<'a> {
    /// Or an ID, for a backup owner.
    pub name: &'a str,
    pub models: &'a [PathBuf],
    /// The key of all the models, if theirs are not beside them.
    pub key: Option<&'a Path>,
    /// The code that may serve. If empty, all that the trust file accepts.
    pub measurements: Vec<Measurement>,
    pub settings: Settings,
    /// Overrules a key service that was rolled back.
    pub anew: bool,
    /// The code from before keeps its identity, beside a new one for the code that is added.
    pub overlap: bool,
    /// The earlier versions of each model that stay deployed.
    pub keep: usize,
    /// Whether its one file is the order for a training run.
    pub is_run: bool,
}

impl Steward {
    /// Attests the key service, hands it the keys, and pins the service in the trust file.
    pub async fn deploy(&self, offer: Offer<'_>) -> Result<Description, Error> {
        let (id, policy) = (self.own(offer.name)?, &self.trust.policy);
        if let Some(other) = self.service(offer.name).ok().filter(|pinned| *pinned != id) {
            (self.warn)(format!(
                "this is your own service; to deploy {other}, write that whole ID"
            ));
        }
        if offer.name.ends_with(".sealed") {
            (self.warn)(format!(
                "{} is taken as the service's name, which comes before the models",
                offer.name
            ));
        }
        let mut keys = Vec::new();
        for path in offer.models {
            let key = local::key_for(path, offer.key)?;
            let digest = if offer.is_run {
                cloister_vault::digest(path)?
            } else {
                Model::open(path, &key)?.digest()
            };
            keys.push((digest, key));
        }
        let mut measurements = offer.measurements;
        if let Some(unlisted) = measurements.iter().find(|m| !policy.admits(m)) {
            return Err(Error::input(format!(
                "the trust file must accept each server, and {unlisted} is not listed"
            )));
        }
        if measurements.is_empty() {
            measurements.extend(policy.accepted().cloned());
        }
        measurements.sort();
        measurements.dedup();

        let edit = |next: &mut Deployment| {
            let (earlier, version) = (std::mem::take(&mut next.models), next.version);
            if next.job.is_some() {
                return Err(Error::input(format!("{id} certifies a job; take another name")));
            }
            if offer.is_run && earlier.iter().any(|old| !old.name.ends_with(Order::SUFFIX)) {
                return Err(Error::input(format!("{id} serves models; give the run another name")));
            }
            for (path, (digest, _)) in offer.models.iter().zip(&keys) {
                let (name, digest) = (
                    local::model_name(path) + if offer.is_run { Order::SUFFIX } else { "" },
                    digest.0,
                );
                if next.models.iter().any(|model| model.name == name) {
                    return Err(Error::input(format!(
                        "two models are called {name:?}; rename one of the files"
                    )));
                }
                let mut alike = earlier.iter().filter(|old| old.name == name).peekable();
                // A model's version is that of the deployment that brought its file.
                let version = alike
                    .next_if(|newest| newest.digest == digest)
                    .map_or(version, |newest| newest.version);
                next.models.push(DeployedModel { name: name.clone(), version, digest });
                next.models.extend(alike.take(offer.keep).cloned());
            }
            next.servers = Policy { measurements: measurements.clone(), ..policy.clone() };
            next.key_services = policy.clone();
            self.apply(&offer.settings, next)
        };
        let identity = if offer.overlap { Identity::Overlapping } else { Identity::Usual };
        self.change(&id, Manner { keys: Some(&keys), anew: offer.anew, identity }, edit).await
    }
}
