//! What the parties to a job do on their own machines.

pub mod functions;
pub mod local;
mod party;
mod pin;
mod put;

use std::path::{Path, PathBuf};

use cloister_jobs::Policy;
use cloister_jobs::function::Function;
use cloister_jobs::policy::{MAX_BYTES, Place, Terms};
use cloister_keys::Owner;
use cloister_vault::file::Output;
use cloister_vault::{Access, Error as VaultError, KeyFile, Kind, open_regular, read_text};
pub(crate) use party::check_trust;
pub use party::{Joining, Party, Report};
pub use put::Put;
use serde_json::{Value, json};

use crate::Error;
use crate::local::{Sealed, check_distinct, key_path, key_under};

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
pub fn explain(terms: &Terms, (key, digest): (&str, String)) -> (Value, String) {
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

pub fn place(text: &str) -> Result<Place, Error> {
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

/// Seals any file, for a job's native module to open.
pub fn seal(source: &Path, output: Option<&Path>, key: Option<&Path>) -> Result<Sealed, Error> {
    let (file, path) = (
        open_regular(source)?,
        output.map_or_else(|| source.with_extension("sealed"), Path::to_owned),
    );
    let (key_path, len) =
        (key_path(&path, key), file.metadata().map_err(VaultError::io("read", source))?.len());
    [source, &key_path].into_iter().try_for_each(|other| check_distinct(&path, other))?;
    Output::Sealed(Kind::File).check(&path)?;
    let (key, key_is_new) = KeyFile::Sealing.load_or_create(&key_path)?;
    cloister_vault::file::seal(file, source, &key, &path)?;
    Ok(Sealed { path, key_path, key_is_new, weights: cloister_graph::Bytes(len as usize) })
}

pub fn unseal(sealed: &Path, key: Option<&Path>, output: &Path) -> Result<(), Error> {
    let key = key_under(sealed, key, ("file", "--key"))?;
    check_distinct(output, sealed)?;
    let mut file = Output::Any.create(output, Access::Owner)?;
    cloister_vault::file::unseal(
        Box::new(open_regular(sealed)?),
        &key,
        &mut file,
        [sealed, output],
    )?;
    Ok(file.commit()?)
}

/// The files at or below `source`, each with its place in `to`.
fn files_in(source: &Path, to: &Place) -> Result<Vec<(Place, PathBuf)>, Error> {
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
fn destination(to: &Path, folder: &Place, path: &Place) -> Result<PathBuf, Error> {
    let rest = path.path().strip_prefix(folder.path()).and_then(|rest| rest.strip_prefix('/'));
    let file = to.join(rest.ok_or_else(|| Error::input(format!("{path} is not in {folder}")))?);
    let parent = file.parent().unwrap_or(to);
    std::fs::create_dir_all(parent).map_err(VaultError::io("make", parent))?;
    Ok(file)
}
