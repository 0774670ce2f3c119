//! `cloister.deploy`.

use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use cloister_client::Trust;
use cloister_owner::services::{DeployOptions, ModelFile, OwnerClient, Recovery, ServiceSettings};
use pyo3::prelude::*;

use crate::errors::Failure;
use crate::interrupt::wait;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct DeployArguments {
    trust: PathBuf,
    identity: Option<PathBuf>,
    key: Option<PathBuf>,
    public: bool,
    names: Option<Vec<String>>,
    measurements: Vec<String>,
    certificate_age: Option<f64>,
    keep: usize,
    overlap: bool,
    drop: Vec<String>,
    recover: bool,
    clients: Vec<String>,
    audit: Option<bool>,
    wait: Option<f64>,
    forget_earlier: bool,
}

/// What Python gets: the service's ID and version, whether it is simulated, and any warnings.
type Deployed = (String, u64, bool, Vec<String>);

#[pyfunction]
pub fn deploy(
    py: Python,
    name: String,
    models: Vec<PathBuf>,
    options: DeployArguments,
) -> Result<Deployed, Failure> {
    let DeployArguments {
        trust,
        identity,
        key,
        public,
        names,
        measurements,
        certificate_age,
        keep,
        overlap,
        drop,
        recover,
        clients,
        audit,
        wait: patience,
        forget_earlier,
    } = options;
    let measurements = measurements
        .iter()
        .map(|text| text.parse())
        .collect::<Result<_, String>>()
        .map_err(Failure::input)?;
    let certificate_age =
        certificate_age.map(Duration::try_from_secs_f64).transpose().map_err(Failure::input)?;
    let patience = patience.map(Duration::try_from_secs_f64).transpose().map_err(Failure::input)?;
    if !recover && !clients.is_empty() {
        return Err(Failure::input("clients are restored only with recover=True"));
    }
    if models.is_empty() {
        return Err(Failure::input("give at least one sealed model"));
    }
    wait(py, async {
        let (mut owner_client, (warn, warnings)) =
            (OwnerClient::new(Trust::load(&trust)?, identity.as_deref())?, mpsc::channel());
        owner_client.warn = Box::new(move |warning| _ = warn.send(warning));
        owner_client.recovery = recover.then_some(Recovery { clients });
        owner_client.wait = patience;
        let settings = ServiceSettings {
            public: Some(public),
            hosts: names,
            certificate_age,
            backup_owner: None,
            audit,
        };
        let options = DeployOptions {
            name: &name,
            models: models.into_iter().map(ModelFile::parse).collect(),
            drop: Some(drop),
            key: key.as_deref(),
            measurements,
            settings,
            keep,
            overlap,
            forget: forget_earlier,
            ..DeployOptions::default()
        };
        let deployment = owner_client.deploy(options).await?.deployment;
        Ok::<_, Failure>((
            deployment.service.to_string(),
            deployment.version,
            owner_client.trust.policy.simulated,
            warnings.try_iter().collect(),
        ))
    })
}
