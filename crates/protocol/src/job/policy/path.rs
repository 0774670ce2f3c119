//! Paths in a job's file system, and what a permission on a path covers.
//!
//! Plain `&str` paths here are written `/a/b`, without a trailing slash. The root's is the empty
//! string.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The longest name of a file or a folder.
pub const MAX_NAME_BYTES: usize = 255;
/// The longest path.
pub const MAX_PATH_BYTES: usize = 1024;

/// A validated absolute path. With a trailing slash it stands for a folder and everything below it,
/// and otherwise for one file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct JobPath(String);

/// The paths to which one permission applies.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct JobPaths(pub Vec<JobPath>);

impl JobPath {
    /// Whether the path ends in a slash.
    pub fn is_folder(&self) -> bool {
        self.0.ends_with('/')
    }

    /// The path without its trailing slash.
    pub fn path(&self) -> &str {
        self.0.strip_suffix('/').unwrap_or(&self.0)
    }

    /// The same path with a trailing slash.
    pub fn to_folder(&self) -> Self {
        Self(format!("{}/", self.path()))
    }

    /// Whether `path` is this path, or lies below this folder.
    pub fn covers(&self, path: &str) -> bool {
        path == self.path() || (self.is_folder() && path.starts_with(&self.0))
    }

    /// Whether this lies below the folder `path`, or is that folder itself.
    pub fn lies_in(&self, path: &str) -> bool {
        self.0.strip_prefix(path).is_some_and(|rest| rest.starts_with('/'))
    }

    /// The intersection of two paths: the inner one, if either covers the other.
    pub fn overlap<'a>(&'a self, other: &'a Self) -> Option<&'a Self> {
        let inner = self.covers(other.path()).then_some(other);
        inner.or(other.covers(self.path()).then_some(self))
    }
}

impl JobPaths {
    /// Iterates over the paths.
    pub fn iter(&self) -> impl Iterator<Item = &JobPath> + Clone {
        self.0.iter()
    }

    /// Whether any of these paths [covers](JobPath::covers) `path`.
    pub fn cover(&self, path: &str) -> bool {
        self.iter().any(|job_path| job_path.covers(path))
    }

    /// Whether any of these paths [lies in](JobPath::lies_in) the folder `path`.
    pub fn lie_in(&self, path: &str) -> bool {
        self.iter().any(|job_path| job_path.lies_in(path))
    }

    /// The [intersection](JobPath::overlap) of `other` with each of these paths that has one.
    pub fn overlaps<'a>(&'a self, other: &'a JobPath) -> impl Iterator<Item = &'a JobPath> {
        self.iter().filter_map(|job_path| job_path.overlap(other))
    }

    /// Whether any of these paths overlaps `other`.
    pub fn touch(&self, other: &JobPath) -> bool {
        self.overlaps(other).next().is_some()
    }
}

impl FromStr for JobPath {
    type Err = String;

    /// Accepts only the canonical spelling, so that no path can be disguised as another.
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
    fn from(job_path: JobPath) -> Self {
        job_path.0
    }
}

impl fmt::Display for JobPath {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}
