//! What the parties to a job do on their own machines.

pub mod functions;
mod party;
pub(crate) mod pin;
mod put;
mod trust;

use std::path::{Path, PathBuf};

use cloister_protocol::Owner;
use cloister_protocol::job::Policy;
use cloister_protocol::job::function::Function;
use cloister_protocol::job::policy::{JobPath, MAX_BYTES, PolicySpec};
use cloister_text::read_text;
use cloister_vault::{Error as VaultError, KeyFile};
use serde_json::{Value, json};

use crate::Error;

pub use party::{JoinOptions, Party, ProgramExit};
pub use put::Uploaded;
pub use trust::JobTrust;

/// Reads and validates a job's policy.
pub fn load_policy(path: &Path) -> Result<Policy, Error> {
    load(path, "policy", Policy::parse)
}

/// Reads and validates a function.
pub fn load_function(path: &Path) -> Result<Function, Error> {
    load(path, "function", Function::parse)
}

fn load<T>(path: &Path, what: &str, parse: fn(&str) -> Result<T, String>) -> Result<T, Error> {
    let text = read_text(path, 2 * MAX_BYTES, &format!("a {what}"))?;
    parse(&text).map_err(|problem| {
        Error::input(format!("{} is not a valid {what}: {problem}", path.display()))
    })
}

/// Explains who can learn what, as JSON and as text. `key` is the JSON key for the digest.
pub fn explain(terms: &PolicySpec, (key, digest): (&str, String)) -> (Value, String) {
    let explanation = terms.explain();
    let mut json = json!(explanation);
    json[key] = json!(digest);
    (json, format!("The job {}, with {key} {digest}\n\n{explanation}", terms.name))
}

fn load_identity(path: &Path) -> Result<Owner, Error> {
    KeyFile::Identity.load(path).map(Owner::new).map_err(|error| match error {
        missing if missing.is_not_found() => Error::input(format!(
            "there is no identity {}; name yours with --identity, or make one with `cloister job identity`",
            path.display()
        )),
        other => other.into(),
    })
}

/// Parses a path in a job's file system.
pub fn parse_path(text: &str) -> Result<JobPath, Error> {
    text.parse().map_err(Error::input)
}

/// Returns the program or pipeline to run: the `named` one, or else the only one that is `allowed`.
pub fn choose_program<'a>(
    named: Option<&'a str>,
    allowed: impl IntoIterator<Item = &'a String>,
) -> Result<&'a str, Error> {
    let allowed = Vec::from_iter(
        allowed.into_iter().map(String::as_str).collect::<std::collections::BTreeSet<_>>(),
    );
    match (named, &allowed[..]) {
        (Some(name), _) | (None, &[name]) => Ok(name),
        (None, []) => Err(Error::new(
            crate::ErrorKind::Attestation,
            "the policy does not let this party run anything",
        )),
        _ => Err(Error::input(format!("say what to run: {}", allowed.join(" or ")))),
    }
}

/// Lists the files at or below `source`, each with the path below `to` that it gets in the job.
pub fn files_in(source: &Path, to: &JobPath) -> Result<Vec<(JobPath, PathBuf)>, Error> {
    let (mut files, mut pending) = (Vec::new(), vec![(to.path().to_owned(), source.to_owned())]);
    while let Some((path, source)) = pending.pop() {
        // A folder that links to itself ends at the limit of a path's length.
        let own = parse_path(if path.is_empty() { "/" } else { &path })?;
        if !source.is_dir() {
            files.push((own, source));
            continue;
        }
        for entry in std::fs::read_dir(&source).map_err(VaultError::io("read", &source))? {
            let entry = entry.map_err(VaultError::io("read", &source))?;
            let name = entry.file_name().into_string().map_err(|name| {
                Error::input(format!("the name {name:?} is not UTF-8; rename it"))
            })?;
            if !IGNORED_FILES.contains(&&name[..]) {
                pending.push((format!("{path}/{name}"), entry.path()));
            }
        }
    }
    files.sort();
    Ok(files)
}

/// Files that desktops leave in folders.
const IGNORED_FILES: [&str; 3] = [".DS_Store", "Thumbs.db", "desktop.ini"];

/// Maps `path`, which is in the job's `folder`, to a local path below `to`, and creates its parent
/// folders.
pub fn destination(to: &Path, folder: &JobPath, path: &JobPath) -> Result<PathBuf, Error> {
    let rest = path.path().strip_prefix(folder.path()).and_then(|rest| rest.strip_prefix('/'));
    let file = to.join(rest.ok_or_else(|| Error::input(format!("{path} is not in {folder}")))?);
    let parent = file.parent().unwrap_or(to);
    std::fs::create_dir_all(parent).map_err(VaultError::io("make", parent))?;
    Ok(file)
}
