//! Paths in a job's file system, and what a right over one covers.
//!
//! A path is written `/a/b`. The root's is empty.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub const MAX_NAME_BYTES: usize = 255;
pub const MAX_PATH_BYTES: usize = 1024;

/// One file; or with a slash at its end, a folder and all below it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct JobPath(String);

/// Places that one right holds for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobPaths(pub Vec<JobPath>);

impl JobPath {
    pub fn is_folder(&self) -> bool {
        self.0.ends_with('/')
    }

    pub fn path(&self) -> &str {
        self.0.strip_suffix('/').unwrap_or(&self.0)
    }

    /// The folder of the same path.
    pub fn to_folder(&self) -> Self {
        Self(format!("{}/", self.path()))
    }

    pub fn covers(&self, path: &str) -> bool {
        path == self.path() || (self.is_folder() && path.starts_with(&self.0))
    }

    /// Whether `path` is a folder on the way to it, or is that folder itself.
    pub fn lies_in(&self, path: &str) -> bool {
        self.0.strip_prefix(path).is_some_and(|rest| rest.starts_with('/'))
    }

    /// What both cover.
    pub fn overlap<'a>(&'a self, other: &'a Self) -> Option<&'a Self> {
        let inner = self.covers(other.path()).then_some(other);
        inner.or(other.covers(self.path()).then_some(self))
    }
}

impl JobPaths {
    pub fn iter(&self) -> impl Iterator<Item = &JobPath> + Clone {
        self.0.iter()
    }

    pub fn cover(&self, path: &str) -> bool {
        self.iter().any(|place| place.covers(path))
    }

    pub fn lie_in(&self, path: &str) -> bool {
        self.iter().any(|place| place.lies_in(path))
    }

    pub fn overlaps<'a>(&'a self, other: &'a JobPath) -> impl Iterator<Item = &'a JobPath> {
        self.iter().filter_map(|place| place.overlap(other))
    }

    pub fn touch(&self, other: &JobPath) -> bool {
        self.overlaps(other).next().is_some()
    }
}

impl FromStr for JobPath {
    type Err = String;

    /// There is one way to write each, so that none can pass for another.
    fn from_str(text: &str) -> Result<Self, String> {
        let is_name = |name: &str| {
            !matches!(name, "" | "." | "..")
                && name.len() <= MAX_NAME_BYTES
                && !name.contains(char::is_control)
        };
        let problem = if text.len() > MAX_PATH_BYTES {
            return Err(format!("a path has at most {MAX_PATH_BYTES} bytes"));
        } else if !text.starts_with('/') {
            "must start with /"
        } else if !text[1..].split_terminator('/').all(is_name) {
            "must have no //, . or .., no control character, and no name over 255 bytes"
        } else {
            return Ok(Self(text.into()));
        };
        Err(format!("the path {text:?} {problem}"))
    }
}

impl TryFrom<String> for JobPath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<JobPath> for String {
    fn from(place: JobPath) -> Self {
        place.0
    }
}

impl fmt::Display for JobPath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}
