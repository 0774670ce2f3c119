//! What is done before there is an instance.

use std::path::PathBuf;

use cloister_client::jobs;
use cloister_owner::Error;
use cloister_owner::local::check_distinct;
use cloister_owner::services::Recovery;
use cloister_protocol::Owner;
use cloister_vault::Access;
use cloister_vault::file::{Output, save_private_key};
use serde_json::json;

use super::PolicyFile;
use crate::arguments::{KeyFile, ServiceFlags, Trusting};
use crate::commands::services;
use crate::console::{self, Console};
use crate::roles;

#[derive(clap::Args)]
pub struct Identify {
    #[arg(value_name = "FILE", default_value = "owner.identity")]
    identity: PathBuf,
    /// Also save a certificate and the secret key, for a stock TLS client to act as you
    #[arg(long, value_name = "FILE.pem")]
    export: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Check {
    #[command(flatten)]
    policy: PolicyFile,
    /// It is a function, which has no [enclave] and may leave parties' keys open
    #[arg(long)]
    function: bool,
}

#[derive(clap::Args)]
pub struct Certify {
    /// A name for it, among your services
    service: String,
    #[command(flatten)]
    policy: PolicyFile,
    /// Where to save the certificate that those clients are to trust
    #[arg(long, value_name = "FILE.pem", default_value = "job.pem")]
    export: PathBuf,
    /// Accept a key service that has lost its state
    #[arg(long)]
    recover: bool,
    #[command(flatten)]
    terms: ServiceFlags,
    #[command(flatten)]
    trusting: Trusting,
}

#[derive(clap::Args)]
pub struct Seal {
    file: PathBuf,
    /// [default: the file's path, ending in .sealed]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    key: KeyFile,
}

#[derive(clap::Args)]
pub struct Unseal {
    sealed: PathBuf,
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    key: KeyFile,
}

impl Identify {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let (secret, is_new) = cloister_vault::KeyFile::Identity.load_or_create(&self.identity)?;
        let (owner, path) = (Owner::new(secret), self.identity.to_string_lossy());
        if is_new {
            console::note(format_args!("made the identity {path}: keep it secret, and back it up"));
        }
        if let Some(export) = &self.export {
            save_private_key(export, &owner.tls_identity()?.to_pem())?;
        }
        let key = owner.public_key().to_string();
        console.result(&json!({"identity": path, "key": key}), || key.clone())
    }
}

impl Check {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let (json, text) = if self.function {
            let function = jobs::load_function(self.policy.path())?;
            jobs::explain(function.terms(), ("function", function.id()))
        } else {
            let policy = self.policy.load()?;
            jobs::explain(policy.terms(), ("digest", policy.digest().to_string()))
        };
        console.result(&json, || text)
    }
}

impl Certify {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let (policy, mut steward) = (self.policy.load()?, self.trusting.steward()?);
        steward.recovery = self.recover.then(Recovery::default);
        [self.policy.path(), &self.trusting.trust]
            .into_iter()
            .try_for_each(|source| check_distinct(&self.export, source))?;
        Output::Certificates.check(&self.export)?;
        let certified =
            roles::block_on(steward.certify(&self.service, &policy, &self.terms.settings(None)))?;
        Output::Certificates.save(&self.export, Access::Usual, certified.to_pem().as_bytes())?;
        console::note(format_args!(
            "give thin clients {}, and start instances with this --service:",
            self.export.display()
        ));
        let mut json = services::describe(&certified.deployment);
        json["certificate"] = json!(self.export.to_string_lossy());
        console.result(&json, || certified.deployment.service.to_string())
    }
}

impl Seal {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let sealed = cloister_owner::jobs::seal(
            &self.file,
            self.output.as_deref(),
            self.key.key.as_deref(),
        )?;
        console::note_key(&sealed.key_path, sealed.key_is_new);
        let path = sealed.path.to_string_lossy();
        console.result(&json!({"sealed": path, "key": sealed.key_path.to_string_lossy()}), || {
            path.to_string()
        })
    }
}

impl Unseal {
    pub fn run(self, console: Console) -> Result<(), Error> {
        cloister_owner::jobs::unseal(&self.sealed, self.key.key.as_deref(), &self.output)?;
        let path = self.output.to_string_lossy();
        console.result(&json!({"file": path}), || path.to_string())
    }
}
