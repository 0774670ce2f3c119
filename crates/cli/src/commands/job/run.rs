use std::path::PathBuf;

use cloister_client::ErrorKind;
use cloister_client::jobs::{self, ProgramExit};
use cloister_owner::Error;
use cloister_protocol::job::policy::PolicySpec;
use serde_json::json;

use super::party::PartyArgs;
use crate::console::{self, Console};
use crate::runtime;

#[derive(clap::Args)]
pub struct Args {
    /// The instance, as https://host:port. With --local, a folder that stands for the job's root
    #[arg(value_name = "URL|DIR")]
    target: String,
    /// The program or pipeline [default: the only one that you may run]
    name: Option<String>,
    /// For debugging: run on this machine, on unencrypted files and as every party. Results are
    /// written into the folder
    #[arg(long, conflicts_with_all = ["no_wait", "instance", "trust"])]
    local: bool,
    /// Return as soon as the run has started
    #[arg(long)]
    no_wait: bool,
    #[command(flatten)]
    party_args: PartyArgs,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        if self.local {
            return self.rehearse(console);
        }
        let url = self
            .target
            .parse()
            .map_err(|problem| Error::input(format!("{problem}; for a folder, add --local")))?;
        runtime::block_on(async {
            let party = self.party_args.join(&url).await?;
            let (name, mut status) = party.start(self.name.as_deref()).await?;
            let mut reports = Vec::new();
            if !self.no_wait {
                status = party.session.wait().await?;
                reports = party.reports(name).await?;
            }
            let mut json = json!(status);
            json["programs"] = json!(reports);
            console.result(&json, || match &reports[..] {
                [] if self.no_wait => format!("started {name}"),
                [] => format!("{name} has ended; the policy does not tell {} how", party.name()),
                _ => text(&reports),
            })?;
            check(&reports)
        })
    }

    fn rehearse(self, console: Console) -> Result<(), Error> {
        let folder = PathBuf::from(self.target);
        let done = cloister_owner::jobs::local::run(
            jobs::load_policy(&self.party_args.policy)?,
            &folder,
            self.name.as_deref(),
        )?;
        for ProgramExit { program, .. } in &done.programs {
            for stream in ["stdout", "stderr"] {
                let bytes =
                    std::fs::read(folder.join(&PolicySpec::record(program, stream).path()[1..]))
                        .unwrap_or_default();
                if !bytes.is_empty() {
                    console::note(format_args!(
                        "{program}, {stream}:\n{}",
                        String::from_utf8_lossy(&bytes).trim_end()
                    ));
                }
            }
        }
        console.result(&done, || {
            format!(
                "{}wrote {} files into {}",
                text(&done.programs),
                done.files.len(),
                folder.display()
            )
        })?;
        check(&done.programs)
    }
}

fn text(reports: &[ProgramExit]) -> String {
    let line = |ProgramExit { program, exit }: &ProgramExit| match exit.is_success() {
        true => format!("{program} succeeded in {:.2} s\n", exit.seconds),
        false => format!("{program} failed after {:.2} s\n", exit.seconds),
    };
    reports.iter().map(line).collect()
}

fn check(reports: &[ProgramExit]) -> Result<(), Error> {
    let Some(ProgramExit { program, exit }) =
        reports.iter().find(|report| !report.exit.is_success())
    else {
        return Ok(());
    };
    Err(Error::new(
        ErrorKind::System,
        format!(
            "{program} {exit}\nIts standard error is in {}",
            PolicySpec::record(program, "stderr")
        ),
    ))
}
