//! An instance as a process of its own.

use std::ffi::OsString;
use std::io::Write;
use std::process::Stdio;

use cloister_net::Endpoint;
use serde::Deserialize;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::{Child, ChildStdin, Command};

use super::START_TIMEOUT;

/// Dropping it kills the instance.
pub(super) struct Process {
    pub url: Endpoint,
    pub child: Child,
    /// The instance ends when this closes, so that it does not outlive a service that is killed.
    _input: Option<ChildStdin>,
}

#[derive(Deserialize)]
struct Announcement {
    url: Endpoint,
}

impl Process {
    pub async fn start(line: &[OsString], text: &str) -> Result<Self, String> {
        let spawn = || {
            let mut file =
                tempfile::Builder::new().prefix("cloister-").suffix(".toml").tempfile()?;
            file.write_all(text.as_bytes())?;
            let mut command = Command::new(&line[0]);
            command.args(&line[1..]).arg(file.path()).stdin(Stdio::piped()).stdout(Stdio::piped());
            Ok::<_, std::io::Error>((command.kill_on_drop(true).spawn()?, file))
        };
        let (mut child, _file) = spawn().map_err(|error| error.to_string())?;
        let (mut output, mut line) =
            (BufReader::new(child.stdout.take().expect("it is piped").take(4096)), String::new());
        let _ = tokio::time::timeout(START_TIMEOUT, output.read_line(&mut line)).await;
        let Announcement { url } =
            serde_json::from_str(&line).map_err(|_| "the service's log says why")?;
        Ok(Self { url, _input: child.stdin.take(), child })
    }
}
