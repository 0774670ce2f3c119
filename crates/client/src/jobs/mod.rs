//! What the parties to a job do on their own machines.

pub mod functions;
mod party;
mod pin;
mod put;

use std::path::{Path, PathBuf};

use cloister_protocol::Owner;
use cloister_protocol::job::Policy;
use cloister_protocol::job::function::Function;
use cloister_protocol::job::policy::{JobPath, MAX_BYTES, PolicySpec};
use cloister_text::read_text;
use cloister_vault::{Error as VaultError, KeyFile};
use serde_json::{Value, json};

use crate::Error;

pub use party::check_trust;
pub use party::{Joining, Party, Report};
pub use put::Put;

pub fn load_policy(path: &Path) -> Result<Policy, Error> {
    load(path, "policy", Policy::parse)
}

pub fn load_function(path: &Path) -> Result<Function, Error> {
    load(path, "function", Function::parse)
}

fn load<T>(path: &Path, what: &str, parse: fn(&str) -> Result<T, String>) -> Result<T, Error> {
    let text = read_text(path, 2 * MAX_BYTES, &format!("a {what}"))?;
    parse(&text).map_err(|problem| {
        Error::input(format!("{} is not a valid {what}: {problem}", path.display()))
    })
}

/// What `job check` says, as JSON and in words.
pub fn explain(terms: &PolicySpec, (key, digest): (&str, String)) -> (Value, String) {
    let explanation = terms.explain();
    let mut json = json!(explanation);
    json[key] = json!(digest);
    (json, format!("The job {}, with {key} {digest}\n\n{explanation}", terms.name))
}

pub fn load_identity(path: &Path) -> Result<Owner, Error> {
    KeyFile::Identity.load(path).map(Owner::new).map_err(|error| match error {
        missing if missing.is_not_found() => Error::input(format!(
            "there is no identity {}; name yours with --identity, or make one with `cloister job identity`",
            path.display()
        )),
        other => other.into(),
    })
}

pub fn place(text: &str) -> Result<JobPath, Error> {
    text.parse().map_err(Error::input)
}

/// What is meant by running no name: the only one of `allowed`.
pub fn only<'a>(
    named: Option<&'a str>,
    allowed: impl IntoIterator<Item = &'a String>,
) -> Result<&'a str, Error> {
    let allowed = Vec::from_iter(
        allowed.into_iter().map(String::as_str).collect::<std::collections::BTreeSet<_>>(),
    );
    match (named, &allowed[..]) {
        (Some(name), _) | (None, &[name]) => Ok(name),
        (None, []) => Err(Error::new(
            crate::Kind::Attestation,
            "the policy does not let this party run anything",
        )),
        _ => Err(Error::input(format!("say what to run: {}", allowed.join(" or ")))),
    }
}

/// The files at or below `source`, each with its place in `to`.
pub fn files_in(source: &Path, to: &JobPath) -> Result<Vec<(JobPath, PathBuf)>, Error> {
    let (mut files, mut pending) = (Vec::new(), vec![(to.path().to_owned(), source.to_owned())]);
    while let Some((path, source)) = pending.pop() {
        // A folder that links to itself ends at the limit of a path's length.
        let own = place(if path.is_empty() { "/" } else { &path })?;
        if !source.is_dir() {
            files.push((own, source));
            continue;
        }
        for entry in std::fs::read_dir(&source).map_err(VaultError::io("read", &source))? {
            let entry = entry.map_err(VaultError::io("read", &source))?;
            let name = entry.file_name().into_string().map_err(|name| {
                Error::input(format!("the name {name:?} is not UTF-8; rename it"))
            })?;
            if !LITTER.contains(&&name[..]) {
                pending.push((format!("{path}/{name}"), entry.path()));
            }
        }
    }
    files.sort();
    Ok(files)
}

/// What desktops leave in folders.
const LITTER: [&str; 3] = [".DS_Store", "Thumbs.db", "desktop.ini"];

/// Where `path`, which is in the job's `folder`, goes below `to`. Makes the folders on the way.
pub fn destination(to: &Path, folder: &JobPath, path: &JobPath) -> Result<PathBuf, Error> {
    let rest = path.path().strip_prefix(folder.path()).and_then(|rest| rest.strip_prefix('/'));
    let file = to.join(rest.ok_or_else(|| Error::input(format!("{path} is not in {folder}")))?);
    let parent = file.parent().unwrap_or(to);
    std::fs::create_dir_all(parent).map_err(VaultError::io("make", parent))?;
    Ok(file)
}
