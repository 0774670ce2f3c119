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
    /// Print the key that names you in a policy. It makes an identity if there is none
    Identity(prepare::Identify),
    /// Say in plain words who can learn what under a policy
    Check(prepare::Check),
    /// Run an instance of a policy, as its host
    Serve(serve::Args),
    /// Attest an instance, and put in files or folders. The same command resumes
    Put(party::Put),
    /// Say that your folders are complete, if you have put them in piece by piece
    Complete(party::Complete),
    /// Start a program or a pipeline, and wait for it
    Run(run::Args),
    /// Get a file, or list or get a folder
    Get(party::Get),
    /// Say whether it has run, and which inputs are missing
    Status(party::Visit),
    /// End an instance for everyone, if the policy lets you
    Stop(party::Visit),
    /// Have the key service certify a policy's instances, for clients that cannot attest
    Certify(prepare::Certify),
    /// Encrypt any file, so that a job can open it with its key
    Seal(prepare::Seal),
    /// Decrypt such a file here
    Unseal(prepare::Unseal),
}

#[derive(clap::Args)]
pub struct PolicyFile {
    /// The policy
    #[arg(value_name = "POLICY", default_value = "policy.toml")]
    path: PathBuf,
    /// The same, as the parties' commands take it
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
