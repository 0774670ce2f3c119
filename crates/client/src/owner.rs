//! Deploying a service.

use std::path::{Path, PathBuf};

use cloister_attest::{Measurement, Policy};
use cloister_engine::Model;
use cloister_keys::{Attested, Callers, DeployedModel, Deployment, Description, Owner};

use crate::{Error, Trust, local};

#[derive(Default)]
pub struct Offer<'a> {
    pub name: &'a str,
    pub models: &'a [PathBuf],
    /// The key of all the models, if theirs are not beside them.
    pub key: Option<&'a Path>,
    pub hosts: Vec<String>,
    /// The code that may serve. If empty, all that the trust file accepts.
    pub measurements: Vec<Measurement>,
    pub public: bool,
}

/// Attests the key service, hands it the keys, and pins the service in the trust file.
pub async fn deploy(trust: &Trust, owner: &Owner, offer: Offer<'_>) -> Result<Description, Error> {
    let service = owner.service(offer.name).map_err(Error::input)?;
    let (mut keys, mut models) = (Vec::new(), Vec::new());
    for path in offer.models {
        let key = local::key_for(path, offer.key)?;
        let digest = Model::open(path, &key)?.digest().0;
        models.push(DeployedModel { name: local::model_name(path), version: 1, digest });
        keys.push(key);
    }
    let mut measurements = offer.measurements;
    for measurement in &measurements {
        trust.policy.accepts(measurement).map_err(|refusal| {
            Error::input(format!("the trust file must accept each server: {refusal}"))
        })?;
    }
    if measurements.is_empty() {
        measurements.extend(
            trust.policy.measurements.iter().filter(|m| trust.policy.accepts(m).is_ok()).cloned(),
        );
    }
    measurements.sort();
    measurements.dedup();

    let mut key_service = Attested::connect(&trust.keys, &trust.policy).await?;
    let previous = key_service.describe(&service).await?.map(|found| found.deployment);
    let version = previous.as_ref().map_or(1, |previous| previous.version + 1);
    // A model's version is that of the deployment that brought its file.
    for model in &mut models {
        let mut before = previous.iter().flat_map(|previous| &previous.models);
        let unchanged = before.find(|old| old.name == model.name && old.digest == model.digest);
        model.version = unchanged.map_or(version, |old| old.version);
    }
    let deployment = Deployment {
        callers: if offer.public { Callers::Anyone } else { Callers::only(&owner.token(&service)) },
        service,
        version,
        models,
        servers: Policy { measurements, ..trust.policy },
        key_services: trust.policy.clone(),
        names: offer.hosts,
    };
    let deployed = key_service.deploy(owner, &deployment, &keys).await?;
    trust.pin(&deployment.service)?;
    Ok(deployed)
}
