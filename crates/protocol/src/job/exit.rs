//! A program's exit status.

use serde::{Deserialize, Serialize};

const MAX_DETAIL_CHARS: usize = 2000;

/// A program's exit status, which `/run/PROGRAM/exit` holds as JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exit {
    /// How the program ended.
    pub outcome: Outcome,
    /// The exit code, if the program exited by itself.
    pub code: Option<u32>,
    /// An explanation for people. It may be empty.
    pub detail: String,
    /// How long the program ran.
    pub seconds: f64,
    /// How long its module took to compile.
    pub compile_seconds: f64,
}

/// The ways in which a program can end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// The program exited by itself, with any code. Only then are the files that it wrote kept.
    Exited,
    /// The program hit a Wasm trap.
    Trapped,
    /// The run used up the policy's `cpu` limit.
    OutOfTime,
    /// The program could not be compiled, linked or started.
    Unrunnable,
}

impl Exit {
    /// Whether the program exited with code 0.
    pub fn is_success(&self) -> bool {
        self.code == Some(0)
    }

    /// A status without an exit code. A long `detail` is truncated.
    pub fn abnormal(outcome: Outcome, detail: impl AsRef<str>) -> Self {
        let detail = detail.as_ref().chars().take(MAX_DETAIL_CHARS).collect();
        Self { outcome, code: None, detail, seconds: 0.0, compile_seconds: 0.0 }
    }

    /// The status of a program that exited with `code`.
    pub fn code(code: u32) -> Self {
        Self { code: Some(code), ..Self::abnormal(Outcome::Exited, "") }
    }
}

impl std::fmt::Display for Exit {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let code = self.code.unwrap_or_default();
        match self.outcome {
            Outcome::Exited if self.detail.is_empty() => write!(f, "exited with code {code}"),
            Outcome::Exited => write!(f, "exited with code {code}: {}", self.detail),
            Outcome::Trapped => write!(f, "trapped: {}", self.detail),
            Outcome::OutOfTime => write!(f, "was stopped: {}", self.detail),
            Outcome::Unrunnable => write!(f, "could not start: {}", self.detail),
        }
    }
}
