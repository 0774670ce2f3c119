//! `cloister job`.

mod party;
mod prepare;
mod run;
mod serve;

use std::path::PathBuf;

use cloister_client::jobs;
use cloister_owner::Error;
use cloister_protocol::job::Policy;

use crate::console::Console;

#[derive(clap::Subcommand)]
pub enum Args {
    /// Print the public key that names you in a policy, and create an identity if there is none
    Identity(prepare::Identify),
    /// Explain who can learn what under a policy
    Check(prepare::Check),
    /// Run an instance of a policy, as its host
    Serve(serve::Args),
    /// Attest an instance, and upload files or folders to it. Repeat the command to resume
    Put(party::Put),
    /// Declare your folders complete, after uploading them with `put --partial`
    Complete(party::Complete),
    /// Start a program or a pipeline, and wait for it
    Run(run::Args),
    /// Download a file, or list or download a folder
    Get(party::Get),
    /// Show whether the job has run, and which inputs are missing
    Status(party::InstanceArgs),
    /// Stop an instance for everyone, if the policy allows you to
    Stop(party::InstanceArgs),
    /// Have the key service issue certificates to a policy's instances, for stock clients
    Certify(prepare::Certify),
    /// Encrypt any file, so that a job can open it with its key
    Seal(prepare::Seal),
    /// Decrypt a file that `job seal` wrote
    Unseal(prepare::Unseal),
}

#[derive(clap::Args)]
pub struct PolicyFile {
    /// The policy file
    #[arg(value_name = "POLICY", default_value = "policy.toml")]
    path: PathBuf,
    /// Another way to name the policy file, as in `job put` and `job run`
    #[arg(long = "policy", value_name = "FILE", conflicts_with = "path")]
    named: Option<PathBuf>,
}

impl PolicyFile {
    fn path(&self) -> &PathBuf {
        self.named.as_ref().unwrap_or(&self.path)
    }

    fn load(&self) -> Result<Policy, Error> {
        Ok(jobs::load_policy(self.path())?)
    }
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        match self {
            Self::Identity(args) => args.run(console),
            Self::Check(args) => args.run(console),
            Self::Serve(args) => args.run(console),
            Self::Put(args) => args.run(console),
            Self::Complete(args) => args.run(console),
            Self::Run(args) => args.run(console),
            Self::Get(args) => args.run(console),
            Self::Status(args) => args.status(console),
            Self::Stop(args) => args.stop(console),
            Self::Certify(args) => args.run(console),
            Self::Seal(args) => args.run(console),
            Self::Unseal(args) => args.run(console),
        }
    }
}
