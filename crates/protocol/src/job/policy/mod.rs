//! A job's policy: a TOML file that all parties have read. `docs/jobs.md` describes it.

mod explain;
mod flows;
mod path;
mod rules;
mod spec;
mod writers;

use std::fmt;
use std::str::FromStr;

pub use explain::Explanation;
pub use flows::{Exposure, PartyInput};
pub use path::{JobPath, JobPaths, MAX_NAME_BYTES, MAX_PATH_BYTES};
use ring::digest::{Digest, SHA256, digest};
use serde::{Deserialize, Serialize};
pub use spec::{
    Branch, FileOptions, Limits, Native, Party, Pipeline, PolicySpec, Program, QUOTA_COST, RECORDS,
    Step,
};
use toml_edit::{Document, Item};
pub use writers::SuppliedInput;

/// The size of the largest policy file.
pub const MAX_BYTES: usize = 256 << 10;
const VERSION: i64 = 1;

/// A complete and validated policy, together with the text that its digest is taken from.
#[derive(Clone)]
pub struct Policy {
    text: String,
    terms: PolicySpec,
}

/// A SHA-256 digest, written in hex as `sha256sum` prints it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Sha256(pub [u8; 32]);

impl Policy {
    /// Parses a policy. It must accept an enclave, and have a key for every party.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = normalize_line_endings(text);
        let terms = PolicySpec::parse(&text)?;
        rules::check_complete(&terms).map(|()| Self { text, terms })
    }

    /// The policy's TOML, with normalised line endings.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The digest of [`Self::text`], to which an instance binds its evidence.
    pub fn digest(&self) -> Sha256 {
        Sha256::of(self.text.as_bytes())
    }

    /// The parsed policy.
    pub fn terms(&self) -> &PolicySpec {
        &self.terms
    }

    /// The enclave code that may run the job.
    pub fn enclave(&self) -> &cloister_attest::Policy {
        self.terms.enclave.as_ref().expect("a complete policy has one")
    }
}

/// Converts line endings to LF, so that a copy that went through Windows has the same digest.
pub(super) fn normalize_line_endings(text: &str) -> String {
    text.replace("\r\n", "\n")
}

impl PolicySpec {
    /// Parses a policy or a function's template, which may lack the enclave and the keys.
    ///
    /// An error never quotes a line, since a file that was named by mistake may hold a key.
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.len() > MAX_BYTES {
            return Err(format!("it is larger than {MAX_BYTES} bytes"));
        }
        rules::check_visible_text(text)?;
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
    /// Hashes `bytes`.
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
