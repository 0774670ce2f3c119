use std::path::PathBuf;

use cloister_attest::Platform;
use cloister_client::{Kind, Trust, Verdict};
use cloister_net::Endpoint;
use cloister_owner::Error;
use cloister_vault::Access;
use cloister_vault::file::Output;
use serde_json::json;

use super::services;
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

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let trust = Trust::load(&self.calling.trusting.trust)?;
        let [url] = &self.calling.urls[..] else {
            return Err(Error::input("verify one URL at a time"));
        };
        if self.export.is_none() && !roles::block_on_client(Verdict::claims_a_service(url))? {
            return key_service(&trust, url, console);
        }
        let service = roles::block_on(self.calling.connect(trust.clone()))?;
        let verdict = service.verdict();
        if let Some(outage) = &verdict.outage {
            return Err(Error::new(Kind::Network, outage));
        }
        if let Some(path) = &self.export {
            cloister_owner::local::check_distinct(path, &trust.path)?;
            Output::Certificates.save(
                path,
                Access::Usual,
                verdict.service().to_pem().as_bytes(),
            )?;
        }
        let (deployment, (measurement, identity)) =
            (&verdict.service().deployment, verdict.key_service());
        let mut json = services::describe(deployment);
        json["key_service"] = json!(measurement);
        json["identity"] = json!(identity);
        json["simulated"] = json!(verdict.is_simulated());
        json["certificate_expiry"] = json!(verdict.expiry);
        json["checks"] = json!(verdict.checks);
        console.result(&json, || format!("{}\n{}", verdict.checks, services::text(deployment)))
    }
}

fn key_service(trust: &Trust, url: &Endpoint, console: Console) -> Result<(), Error> {
    let keys = roles::block_on_client(trust.attest(url))?;
    let simulated = keys.join_policy().uses(Platform::Simulated);
    console::warn_if_simulated(simulated);
    let json = json!({
        "key_service": keys.measurement(),
        "identity": keys.identity(),
        "policy": keys.join_policy(),
        "simulated": simulated,
        "checks": keys.checks(),
    });
    console.result(&json, || keys.checks().to_string())
}
