//! A job's policy: a TOML file that all parties have read. `docs/jobs.md` describes it.

mod explain;
mod flows;
mod place;
mod rules;
mod terms;
mod writers;

use std::fmt;
use std::str::FromStr;

pub use explain::Explanation;
pub use flows::{Learning, Source};
pub use place::{JobPath, JobPaths, MAX_NAME_BYTES, MAX_PATH_BYTES};
use ring::digest::{Digest, SHA256, digest};
use serde::{Deserialize, Serialize};
pub use terms::{Branch, Limits, Native, Party, PolicySpec, Program, QUOTA_COST, RECORDS, Step};
use toml_edit::{Document, Item};
pub use writers::Supply;

pub const MAX_BYTES: usize = 256 << 10;
const VERSION: i64 = 1;

/// Whole, and free of contradictions.
#[derive(Clone)]
pub struct Policy {
    text: String,
    terms: PolicySpec,
}

/// Written as `sha256sum` prints it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Sha256(pub [u8; 32]);

impl Policy {
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = normalised(text);
        let terms = PolicySpec::parse(&text)?;
        rules::check_whole(&terms).map(|()| Self { text, terms })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn digest(&self) -> Sha256 {
        Sha256::of(self.text.as_bytes())
    }

    pub fn terms(&self) -> &PolicySpec {
        &self.terms
    }

    /// The code that may run it.
    pub fn enclave(&self) -> &cloister_attest::Policy {
        self.terms.enclave.as_ref().expect("a whole policy has one")
    }
}

/// Line ends do not count, so that a copy that went through Windows is the same policy.
pub fn normalised(text: &str) -> String {
    text.replace("\r\n", "\n")
}

impl PolicySpec {
    /// An error never quotes a line: a file that is named by mistake may hold a key.
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("it has over {MAX_BYTES} bytes"));
        }
        rules::check_legible(text)?;
        let at = |span: Option<std::ops::Range<usize>>, message: &str| {
            let before = text.get(..span.unwrap_or_default().start).unwrap_or_default();
            format!("line {}: {}", before.matches('\n').count() + 1, message.trim_end())
        };
        let document = Document::parse(text).map_err(|error| at(error.span(), error.message()))?;
        if let Some(other) =
            document.get("version").and_then(Item::as_integer).filter(|&found| found != VERSION)
        {
            return Err(format!("this release cannot read version {other}; upgrade Cloister"));
        }
        let terms =
            toml_edit::de::from_str(text).map_err(|error| at(error.span(), error.message()))?;
        rules::check(&terms).map(|()| terms)
    }
}

impl Sha256 {
    pub fn of(bytes: &[u8]) -> Self {
        digest(&SHA256, bytes).into()
    }
}

impl From<Digest> for Sha256 {
    fn from(digest: Digest) -> Self {
        Self(digest.as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }
}

impl FromStr for Sha256 {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let digits = text.trim().trim_start_matches("sha256:");
        let problem = "a digest is 64 hex digits, as `sha256sum` prints them";
        hex::FromHex::from_hex(digits).map(Self).map_err(|_| problem.into())
    }
}

impl TryFrom<String> for Sha256 {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Sha256> for String {
    fn from(digest: Sha256) -> Self {
        digest.to_string()
    }
}

impl fmt::Display for Sha256 {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}
