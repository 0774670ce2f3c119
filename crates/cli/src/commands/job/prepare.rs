//! The job commands that need no instance.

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
use crate::arguments::{KeyArgs, ServiceArgs, TrustArgs};
use crate::commands::services;
use crate::console::{self, Console};
use crate::runtime;

#[derive(clap::Args)]
pub struct Identify {
    /// Your identity file
    #[arg(value_name = "FILE", default_value = "owner.identity")]
    identity: PathBuf,
    /// Also save a certificate with its secret key, so that a stock TLS client can act as you
    #[arg(long, value_name = "FILE.pem")]
    export: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Check {
    #[command(flatten)]
    policy: PolicyFile,
    /// Check the file as a function, which has no [enclave] and may leave out parties' keys
    #[arg(long)]
    function: bool,
}

#[derive(clap::Args)]
pub struct Certify {
    /// The name of the service that will certify the instances
    service: String,
    #[command(flatten)]
    policy: PolicyFile,
    /// Where to save the CA certificate that stock clients must trust
    #[arg(long, value_name = "FILE.pem", default_value = "job.pem")]
    export: PathBuf,
    /// Accept a key service that has lost its state
    #[arg(long)]
    recover: bool,
    #[command(flatten)]
    service_args: ServiceArgs,
    #[command(flatten)]
    trust_args: TrustArgs,
}

#[derive(clap::Args)]
pub struct Seal {
    /// The file to encrypt
    file: PathBuf,
    /// Where to write [default: the file's path, ending in .sealed]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    key: KeyArgs,
}

#[derive(clap::Args)]
pub struct Unseal {
    /// The sealed file
    sealed: PathBuf,
    /// Where to write the decrypted file
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    key: KeyArgs,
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
        let (policy, mut owner_client) = (self.policy.load()?, self.trust_args.owner_client()?);
        owner_client.recovery = self.recover.then(Recovery::default);
        [self.policy.path(), &self.trust_args.trust]
            .into_iter()
            .try_for_each(|source| check_distinct(&self.export, source))?;
        Output::Certificates.check(&self.export)?;
        let certified = runtime::block_on(owner_client.certify(
            &self.service,
            &policy,
            &self.service_args.settings(None),
        ))?;
        Output::Certificates.save(&self.export, Access::Usual, certified.to_pem().as_bytes())?;
        console::note(format_args!(
            "give stock clients {}, and start instances with this --service:",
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
