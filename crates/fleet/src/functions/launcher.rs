//! Starting an instance as a process of its own.

use std::ffi::OsString;
use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use cloister_jobs::{Error, Policy};
use cloister_keys::https::Endpoint;
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;

/// An enclave of SGX1 takes seconds for each GiB.
const START_LIMIT: Duration = Duration::from_secs(120);

pub struct Launcher {
    /// It gets a file as one more argument, and prints a line of JSON with the instance's `url`.
    pub command: Vec<OsString>,
    /// The file is the policy; or with these, the settings of `cloister-enclave`.
    pub settings: Option<Vec<(&'static str, String)>>,
}

/// Dropping it kills the instance.
pub(super) struct Launched {
    pub url: Endpoint,
    child: tokio::process::Child,
    /// The instance ends when this closes, so that it does not outlive a service that is killed.
    _input: Option<tokio::process::ChildStdin>,
}

#[derive(Deserialize)]
struct Announcement {
    url: Endpoint,
}

impl Launcher {
    pub(super) async fn launch(&self, policy: &Policy) -> Result<Launched, Error> {
        let failed = |cause: String| Error::System(format!("the instance did not start: {cause}"));
        let text = self.settings.as_ref().map_or(policy.text().into(), |settings| {
            let entries = settings
                .iter()
                .map(|(name, text)| (*name, &text[..]))
                .chain([("job", policy.text())]);
            toml_edit::DocumentMut::from(toml_edit::Table::from_iter(entries)).to_string()
        });
        let spawn = || {
            let mut file =
                tempfile::Builder::new().prefix("cloister-").suffix(".toml").tempfile()?;
            file.write_all(text.as_bytes())?;
            let mut command = Command::new(&self.command[0]);
            command
                .args(&self.command[1..])
                .arg(file.path())
                .stdin(Stdio::piped())
                .stdout(Stdio::piped());
            Ok::<_, std::io::Error>((command.kill_on_drop(true).spawn()?, file))
        };
        let (mut child, _file) = spawn().map_err(|error| failed(error.to_string()))?;
        let (mut output, mut line) =
            (BufReader::new(child.stdout.take().expect("it is piped").take(4096)), String::new());
        let _ = tokio::time::timeout(START_LIMIT, output.read_line(&mut line)).await;
        let Announcement { url } =
            serde_json::from_str(&line).map_err(|_| failed("the service's log says why".into()))?;
        Ok(Launched { url, _input: child.stdin.take(), child })
    }
}

impl Launched {
    pub async fn ended(&mut self) {
        let _ = self.child.wait().await;
    }

    /// Returns once its memory is free.
    pub async fn end(mut self) {
        let _ = self.child.kill().await;
    }
}
