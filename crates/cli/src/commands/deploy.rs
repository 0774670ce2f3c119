use std::path::PathBuf;

use cloister_attest::Measurement;
use cloister_client::owner::{self, Offer};
use cloister_client::{Error, Trust};
use cloister_keys::{Callers, Deployment};
use cloister_vault::Digest;
use serde_json::{Value, json};

use crate::arguments::{KeyFile, Trusting};
use crate::console::{self, Console};
use crate::roles;

#[derive(clap::Args)]
pub struct Args {
    /// The service's name
    service: String,
    /// All of its models. They replace those of an earlier deployment
    #[arg(required = true, value_name = "SEALED")]
    models: Vec<PathBuf>,
    /// A host name or address for the certificate, which stock clients check
    #[arg(long = "name", value_name = "HOST")]
    hosts: Vec<String>,
    /// Code that may serve [default: all that the trust file accepts]
    #[arg(long = "measurement", value_name = "PLATFORM:HEX")]
    measurements: Vec<Measurement>,
    /// Let anyone call it, not only its owner
    #[arg(long)]
    public: bool,
    #[command(flatten)]
    key: KeyFile,
    #[command(flatten)]
    trusting: Trusting,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let trust = Trust::load(&self.trusting.trust)?;
        let owner = trust.owner(self.trusting.identity.as_deref())?.ok_or_else(|| {
            let path = trust.identity_path();
            Error::input(format!(
                "there is no identity {}; run `cloister init`, or name it with --identity",
                path.display()
            ))
        })?;
        console::warn_if_simulated(trust.policy.simulated);
        let offer = Offer {
            name: &self.service,
            models: &self.models,
            key: self.key.key.as_deref(),
            hosts: self.hosts,
            measurements: self.measurements,
            public: self.public,
        };
        let deployment = roles::block_on(owner::deploy(&trust, &owner, offer))?.deployment;
        console::note(format_args!(
            "deployed version {}, {}; start or restart its servers with this --service:",
            deployment.version,
            if self.public { "open to anyone" } else { "private to its owner" }
        ));
        console.result(&describe(&deployment), || deployment.service.to_string())
    }
}

pub(super) fn describe(deployment: &Deployment) -> Value {
    let models = deployment.models.iter().map(|model| {
        json!({"name": model.name, "version": model.version, "digest": Digest(model.digest).to_string()})
    });
    json!({
        "service": deployment.service,
        "version": deployment.version,
        "public": deployment.callers == Callers::Anyone,
        "measurements": deployment.servers.measurements,
        "models": Vec::from_iter(models),
    })
}
