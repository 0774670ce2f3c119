use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use cloister_client::Trust;
use cloister_owner::services::{ModelFile, Offer, OwnerClient, Recovery, Settings};
use pyo3::prelude::*;

use crate::errors::Failure;
use crate::interrupt::wait;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Options {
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
}

/// The service's ID and version, whether it is simulated, and any warnings.
type Deployed = (String, u64, bool, Vec<String>);

#[pyfunction]
pub fn deploy(
    py: Python,
    name: String,
    models: Vec<PathBuf>,
    options: Options,
) -> Result<Deployed, Failure> {
    let Options {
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
    } = options;
    let measurements = measurements
        .iter()
        .map(|text| text.parse())
        .collect::<Result<_, String>>()
        .map_err(Failure::input)?;
    let certificate_age =
        certificate_age.map(Duration::try_from_secs_f64).transpose().map_err(Failure::input)?;
    if !recover && !clients.is_empty() {
        return Err(Failure::input("clients are restored only with recover=True"));
    }
    if models.is_empty() {
        return Err(Failure::input("give at least one sealed model"));
    }
    wait(py, async {
        let (mut steward, (warn, warnings)) =
            (OwnerClient::new(Trust::load(&trust)?, identity.as_deref())?, mpsc::channel());
        steward.warn = Box::new(move |warning| _ = warn.send(warning));
        steward.recovery = recover.then_some(Recovery { clients });
        let settings =
            Settings { public: Some(public), hosts: names, certificate_age, backup_owner: None };
        let offer = Offer {
            name: &name,
            models: models.into_iter().map(ModelFile::parse).collect(),
            drop: Some(drop),
            key: key.as_deref(),
            measurements,
            settings,
            keep,
            overlap,
            ..Offer::default()
        };
        let deployment = steward.deploy(offer).await?.deployment;
        Ok::<_, Failure>((
            deployment.service.to_string(),
            deployment.version,
            steward.trust.policy.simulated,
            warnings.try_iter().collect(),
        ))
    })
}
