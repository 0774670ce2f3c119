//! Finding the deployed models among the host's files.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use cloister_engine::{Model, Runner};
use cloister_keys::{DeployedModel, Grant};
use cloister_vault::{Digest, Error as VaultError};

use crate::Error;

/// Folders below the models folder that are searched too.
const MAX_DEPTH: usize = 2;

pub(crate) struct Served {
    pub name: String,
    pub version: u64,
    pub model: Model,
    /// False while its file is found damaged.
    pub ready: AtomicBool,
}

/// The files at or below `path` that are sealed, or are named as if they were.
pub fn sealed_files(path: &Path) -> Result<Vec<PathBuf>, Error> {
    let (mut files, mut pending) = (Vec::new(), vec![(path.to_owned(), 0)]);
    std::fs::metadata(path).map_err(VaultError::io("open", path))?;
    while let Some((path, depth)) = pending.pop() {
        if !path.is_dir() {
            let named = path.extension().is_some_and(|extension| extension == "sealed");
            if named || cloister_vault::is_sealed(&path).unwrap_or(false) {
                files.push(path);
            }
        } else if depth <= MAX_DEPTH {
            match std::fs::read_dir(&path) {
                Ok(entries) => {
                    pending.extend(entries.flatten().map(|entry| (entry.path(), depth + 1)))
                }
                Err(error) if depth == 0 => return Err(VaultError::io("read", &path)(error).into()),
                // A volume's lost+found, for one.
                Err(_) => {}
            }
        }
    }
    files.sort();
    Ok(files)
}

pub(crate) fn open(
    grant: &Grant,
    files: &[PathBuf],
    runner: &mut Runner,
) -> Result<Vec<Arc<Served>>, Error> {
    let digests: Vec<_> =
        files.iter().map(|path| (path, cloister_vault::digest(path).ok())).collect();
    let deployed = &grant.deployment.models;
    let mut served = Vec::new();
    for (DeployedModel { name, version, digest }, key) in deployed.iter().zip(&grant.keys) {
        let wanted = Digest(*digest);
        let mismatch = |path: &Path| Error::NotDeployed {
            model: name.clone(),
            path: path.into(),
            deployed: wanted,
        };
        let Some((path, _)) = digests.iter().find(|(_, found)| *found == Some(wanted)) else {
            // Blame the file that was most likely meant: one of that name, or any that is unclaimed.
            let claimed = |found| deployed.iter().any(|model| found == Some(Digest(model.digest)));
            let suspects = digests.iter().filter(|(_, found)| !claimed(*found));
            let suspect = suspects.min_by_key(|(path, _)| path.file_stem() != Some(name.as_ref()));
            let (path, _) = suspect.ok_or_else(|| Error::Missing(name.clone()))?;
            return Err(match cloister_vault::digest(path) {
                Ok(_) | Err(VaultError::NotSealed { .. }) => mismatch(path),
                Err(error) => error.into(),
            });
        };
        let model = Model::open(path, key).map_err(|error| Error::redacted(name, error))?;
        // The host could have swapped the file since it was listed.
        if model.digest() != wanted {
            return Err(mismatch(path));
        }
        if let Some(shapes) = model.description().sample().certain() {
            let checked = match served.len() {
                0 => runner.prepare(&model, &shapes).map(drop),
                _ => model.outline().plan(&shapes, runner.budget(), 1).map(drop),
            };
            checked.map_err(|error| Error::redacted(name, error))?;
        }
        served.push(Arc::new(Served {
            name: name.clone(),
            version: *version,
            model,
            ready: true.into(),
        }));
    }
    Ok(served)
}
