use std::path::PathBuf;

use cloister_attest::{Measurement, Platform};
use cloister_client::{Error, Trust};
use cloister_keys::Attested;
use cloister_keys::https::to_pem;
use cloister_vault::{Access, AtomicFile, Digest};
use serde_json::json;

use crate::arguments::Calling;
use crate::console::{self, Console};
use crate::roles;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    calling: Calling,
    /// Save the service's certificate, for clients that cannot attest
    #[arg(long, value_name = "FILE.pem")]
    export: Option<PathBuf>,
}

fn attested(trust: &Trust, measurement: &Measurement) -> String {
    format!(
        "ok  {} sent fresh evidence, bound to its TLS key\nok  it runs {measurement}\n",
        trust.keys
    )
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let trust = Trust::load(&self.calling.trusting.trust)?;
        if self.calling.url == trust.keys && self.export.is_none() {
            return key_service(&trust, console);
        }
        let service = roles::block_on(self.calling.connect(trust.clone()))?;
        let verdict = service.verdict();
        if let Some(path) = &self.export {
            cloister_client::local::check_distinct(path, &trust.path)?;
            AtomicFile::save(path, Access::Usual, to_pem(&verdict.service.certificate).as_bytes())?;
        }
        let deployment = &verdict.service.deployment;
        let mut json = super::deploy::describe(deployment);
        json["key_service"] = json!(verdict.key_service);
        json["simulated"] = json!(verdict.is_simulated());
        console.result(&json, || {
            let mut text = attested(&trust, &verdict.key_service);
            let (id, version) = (&deployment.service, deployment.version);
            text +=
                &format!("ok  the trust file pins {id}\nok  its owner signed version {version}\n");
            for measurement in &deployment.servers.measurements {
                text += &format!("ok  its servers may run {measurement}\n");
            }
            text += &format!("ok  {} holds the service's TLS key\n", self.calling.url);
            for model in &deployment.models {
                let (name, version, digest) = (&model.name, model.version, Digest(model.digest));
                text += &format!("    model {name}, version {version}, digest {digest}\n");
            }
            text
        })
    }
}

fn key_service(trust: &Trust, console: Console) -> Result<(), Error> {
    let keys = roles::block_on(async { Ok(Attested::connect(&trust.keys, &trust.policy).await?) })?;
    let measurement = keys.verified().measurement();
    let simulated = measurement.platform() == Platform::Simulated;
    console::warn_if_simulated(simulated);
    console.result(&json!({"key_service": measurement, "simulated": simulated}), || {
        attested(trust, measurement)
    })
}
