//! How a program has ended.

use serde::{Deserialize, Serialize};

const MAX_DETAIL_CHARS: usize = 2000;

/// What `/run/PROGRAM/exit` holds, as JSON.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Exit {
    pub outcome: Outcome,
    pub code: Option<u32>,
    pub detail: String,
    pub seconds: f64,
    pub compile_seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    /// Only then is what it has written kept.
    Exited,
    Trapped,
    OutOfTime,
    /// It could not be compiled, linked or started.
    Unrunnable,
}

impl Exit {
    pub fn is_success(&self) -> bool {
        self.code == Some(0)
    }

    pub fn abnormal(outcome: Outcome, detail: impl AsRef<str>) -> Self {
        let detail = detail.as_ref().chars().take(MAX_DETAIL_CHARS).collect();
        Self { outcome, code: None, detail, seconds: 0.0, compile_seconds: 0.0 }
    }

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
