//! What a party does with an instance's files.

use std::path::{Path, PathBuf};

use base64::prelude::*;
use cloister_client::jobs::{self, JoinOptions, Party};
use cloister_net::Endpoint;
use cloister_owner::Error;
use cloister_protocol::job::messages::{Entry, Status};
use cloister_protocol::job::policy::JobPath;
use serde_json::json;

use crate::arguments::{IdentityArgs, path_and_file};
use crate::console::{self, Console};
use crate::runtime;

#[derive(clap::Args)]
pub struct PartyArgs {
    /// Your own copy of the policy. The instance must run exactly this one
    #[arg(long, value_name = "FILE", default_value = "policy.toml")]
    pub policy: PathBuf,
    #[command(flatten)]
    identity: IdentityArgs,
    /// Refuse the policy if it accepts any enclave that this trust file does not list as
    /// job=PLATFORM:HEX
    #[arg(long, value_name = "FILE")]
    trust: Option<PathBuf>,
    /// Accept only this instance [default: the one that you have given inputs under this policy]
    #[arg(long, value_name = "ID")]
    instance: Option<String>,
}

#[derive(clap::Args)]
pub struct InstanceArgs {
    /// The instance, as https://host:port
    url: Endpoint,
    #[command(flatten)]
    party_args: PartyArgs,
}

#[derive(clap::Args)]
pub struct Put {
    #[command(flatten)]
    instance_args: InstanceArgs,
    /// A path in the job, and the file or folder that goes there; `-` is standard input
    #[arg(required = true, value_name = "PATH=FILE", value_parser = path_and_file)]
    files: Vec<(JobPath, PathBuf)>,
    /// Leave these folders open for more files. Runs wait until you call `job complete`
    #[arg(long)]
    partial: bool,
}

#[derive(clap::Args)]
pub struct Complete {
    #[command(flatten)]
    instance_args: InstanceArgs,
    /// A folder in the job. All of your folders at or below it are declared complete
    #[arg(default_value = "/")]
    path: JobPath,
}

#[derive(clap::Args)]
pub struct Get {
    #[command(flatten)]
    instance_args: InstanceArgs,
    /// A file in the job, or a folder if it ends in a slash
    path: JobPath,
    /// Where to save it [default: print the file, or list the folder]
    #[arg(long, short, value_name = "FILE|DIR")]
    output: Option<PathBuf>,
    /// First wait until the job has run
    #[arg(long)]
    wait: bool,
}

impl PartyArgs {
    pub async fn join(&self, url: &Endpoint) -> Result<Party, Error> {
        let (policy, identity) = (jobs::load_policy(&self.policy)?, &self.identity.identity);
        let joining = JoinOptions {
            policy,
            identity,
            trust: self.trust.as_deref(),
            instance: self.instance.as_deref(),
        };
        let party = Party::join(url, joining).await?;
        console::warn_if_simulated(party.is_simulated());
        Ok(party)
    }
}

impl InstanceArgs {
    pub fn status(self, console: Console) -> Result<(), Error> {
        runtime::block_on(async {
            let party = self.join().await?;
            let status = party.session.status().await?;
            let (instance, mut json) = (&party.session.instance, json!(status));
            json["instance"] = json!(instance.id().to_string());
            json["measurement"] = json!(instance.measurement);
            json["checks"] = json!(instance.checks);
            console.result(&json, || format!("{}\ninstance {}", text(&status), instance.id()))
        })
    }

    pub fn stop(self, console: Console) -> Result<(), Error> {
        let status = runtime::block_on(async { Ok(self.join().await?.session.stop().await?) })?;
        console.result(&Status { seconds_left: 0, ..status.clone() }, || {
            format!("stopped {}", status.job)
        })
    }

    async fn join(&self) -> Result<Party, Error> {
        self.party_args.join(&self.url).await
    }
}

impl Put {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let stdin = |(place, file): (JobPath, PathBuf)| {
            (place, if file == Path::new("-") { "/dev/stdin".into() } else { file })
        };
        let files: Vec<_> = self.files.into_iter().map(stdin).collect();
        runtime::block_on(async {
            let party = self.instance_args.join().await?;
            let put = party.put_files(&files, !self.partial).await?;
            if put.skipped > 0 {
                console::note(format_args!("{} of the files were there already", put.skipped));
            }
            // The files are in, even if the instance has ended meanwhile.
            for folder in party.incomplete().await.unwrap_or_default() {
                console::note(format_args!(
                    "runs wait for {folder}; once all of it is in, say so with `cloister job complete`"
                ));
            }
            entries(console, &put.files)
        })
    }
}

impl Complete {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let status = runtime::block_on(async {
            Ok(self.instance_args.join().await?.complete(&self.path).await?)
        })?;
        console.result(&status, || text(&status))
    }
}

impl Get {
    pub fn run(self, console: Console) -> Result<(), Error> {
        runtime::block_on(async {
            let party = self.instance_args.join().await?;
            if self.wait {
                party.session.wait().await?;
            }
            match &self.output {
                Some(output) => entries(console, &party.save(&self.path, output).await?),
                None if self.path.is_folder() => {
                    entries(console, &party.session.list(&self.path).await?)
                }
                None => match party.session.get(&self.path).await? {
                    bytes if !console.json => console::bytes(&bytes),
                    bytes => {
                        let json = json!({"path": self.path, "bytes": bytes.len(), "base64": BASE64_STANDARD.encode(&bytes)});
                        console.result(&json, String::new)
                    }
                },
            }
        })
    }
}

fn entries(console: Console, files: &[Entry]) -> Result<(), Error> {
    let line = |Entry { path, bytes }: &Entry| format!("{bytes:>12}  {path}\n");
    console.result(&json!({"files": files}), || {
        if files.is_empty() { "no files".into() } else { files.iter().map(line).collect() }
    })
}

fn text(
    Status { job, party, running, runs_done, runs_left, missing, seconds_left }: &Status,
) -> String {
    let state = match (running, runs_done) {
        (true, _) => "is running",
        (false, 0) => "has not run yet",
        (false, _) => "has run",
    };
    let missing: String = missing.iter().map(|input| format!("\nmissing: {input}")).collect();
    format!(
        "{job} {state}; runs left: {runs_left}; gone in {seconds_left} s\nyou are {party}{missing}"
    )
}
