//! Uploads files and folders to an instance. Repeating a call that was cut off resumes it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use cloister_protocol::job::function::ServicesPart;
use cloister_protocol::job::messages::{Entry, Status};
use cloister_protocol::job::policy::{self, JobPath, QUOTA_COST, Sha256};
use cloister_vault::{Error as VaultError, KeyFile, Reader, kind_of, open_regular};
use zeroize::Zeroizing;

use super::{Party, files_in, parse_path};
use crate::{Error, ErrorKind};

/// The result of [`Party::put_files`].
pub struct Uploaded {
    /// All the files, including those that the instance already had.
    pub files: Vec<Entry>,
    /// How many of them the instance already had.
    pub skipped: usize,
}

impl Party {
    /// Uploads one file.
    pub async fn put(&self, place: &JobPath, bytes: Bytes) -> Result<Entry, Error> {
        self.check_fit(&[(place, bytes.len() as u64)])?;
        self.pin.note()?;
        Ok(self.session.put(place, bytes).await?)
    }

    /// Uploads files and folders, after checking all of them against the policy. No run starts
    /// while a folder is open. With `complete`, the folders are declared complete at the end, and
    /// otherwise they stay open.
    pub async fn put_files(
        &self,
        sources: &[(JobPath, PathBuf)],
        complete: bool,
    ) -> Result<Uploaded, Error> {
        let (mut files, mut folders) = (Vec::new(), Vec::new());
        for (to, source) in sources {
            let name = source.file_name().filter(|_| to.is_folder() && !source.is_dir());
            let to = parse_path(&format!("{to}{}", name.unwrap_or_default().display()))?;
            files.extend(files_in(source, &to)?);
            folders.extend(source.is_dir().then(|| to.to_folder()));
        }
        let lens = files.iter().map(|(to, file)| {
            Ok((to, file.metadata().map_err(VaultError::io("open", file))?.len()))
        });
        self.check_fit(&lens.collect::<Result<Vec<_>, Error>>()?)?;

        let mut entries = self.already_there(&files, &folders).await?;
        let skipped = entries.iter().flatten().count();
        self.pin.note()?;
        for folder in folders.iter().filter(|_| skipped < files.len() || !complete) {
            self.session.begin(folder).await?;
        }
        for ((to, file), entry) in files.iter().zip(&mut entries).filter(|it| it.1.is_none()) {
            *entry = Some(self.put(to, self.read(to, file)?).await?);
        }
        for folder in folders.iter().filter(|_| complete) {
            self.complete(folder).await?;
        }
        Ok(Uploaded { files: entries.into_iter().flatten().collect(), skipped })
    }

    /// Declares that this party has uploaded all of its files at or below `folder`.
    pub async fn complete(&self, folder: &JobPath) -> Result<Status, Error> {
        // Completing a folder can start a run, just as an input can.
        self.pin.note()?;
        Ok(self.session.complete(&folder.to_folder()).await?)
    }

    /// Lists this party's folders that a run is still waiting for.
    pub async fn incomplete(&self) -> Result<Vec<JobPath>, Error> {
        let (mut missing, own) = (self.session.status().await?.missing, &self.terms().write);
        missing.retain(|place| place.is_folder() && own.cover(place.path()));
        Ok(missing)
    }

    /// For each of `files`, returns its entry if the instance has the same bytes in one of
    /// `folders`.
    async fn already_there(
        &self,
        files: &[(JobPath, PathBuf)],
        folders: &[JobPath],
    ) -> Result<Vec<Option<Entry>>, Error> {
        let mut uploaded = BTreeMap::new();
        for folder in folders {
            let found = self.session.uploaded(folder).await?;
            uploaded.extend(found.into_iter().map(|file| (file.entry.path.clone(), file)));
        }
        let mut entries = Vec::new();
        for (to, file) in files {
            // Reading a pipe would empty it.
            entries.push(match uploaded.get(to.path()).filter(|_| file.is_file()) {
                Some(there) if there.sha256 == Sha256::of(&self.read(to, file)?) => {
                    Some(there.entry.clone())
                }
                Some(_) if !self.policy.terms().holds(to.path(), |file| file.rewritable) => {
                    return Err(Error::input(format!(
                        "{to} is there already with other content than {}, and is written only once",
                        file.display()
                    )));
                }
                _ => None,
            });
            tokio::task::yield_now().await;
        }
        Ok(entries)
    }

    /// Reads the bytes to upload. A sealing key is replaced by its [`file_key`], unless the policy
    /// pins that file.
    fn read(&self, to: &JobPath, file: &Path) -> Result<Bytes, Error> {
        if let Some(key) = file_key(file).filter(|_| !self.policy.terms().pins().contains_key(to)) {
            return Ok(Bytes::from_owner(Zeroizing::new(key.as_bytes().to_vec())));
        }
        let (most, what) = (self.terms().quota.0, "a file within the policy's quota");
        Ok(Bytes::from_owner(cloister_vault::read_bytes(file, most, what)?))
    }

    /// Refuses files of those lengths if the instance is sure to refuse one.
    fn check_fit(&self, files: &[(&JobPath, u64)]) -> Result<(), Error> {
        let (name, policy::Party { write, quota, .. }) = (self.name(), self.terms());
        if let Some((to, _)) = files.iter().find(|(to, _)| !write.touch(to)) {
            let message = format!("the policy does not let {name} write {to}");
            return Err(Error::new(ErrorKind::Attestation, message));
        }
        let (needed, most) = (
            ServicesPart::quota_for(files.iter().map(|file| file.1)),
            self.policy.terms().limits.files,
        );
        if needed > ServicesPart::quota_for([quota.0 as u64].into_iter()) || files.len() > most {
            let subject = match files {
                [(to, _)] => format!("{to} takes"),
                _ => format!("these {} files take", files.len()),
            };
            return Err(Error::new(
                ErrorKind::Budget,
                format!(
                    "{subject} {needed}, but the policy gives {name} a `quota` of {quota}, in at most \
                     {most} `files`; {QUOTA_COST}"
                ),
            ));
        }
        Ok(())
    }

    fn terms(&self) -> &policy::Party {
        &self.policy.terms().parties[self.name()]
    }
}

/// `X.key` would also open every later version of `X.sealed`, so this returns the key of the
/// present version alone. Returns `None` if `path` is not a sealing key, or if several files in its
/// folder need that key.
fn file_key(path: &Path) -> Option<Zeroizing<String>> {
    let is_key = path.extension().is_some_and(|ending| ending == "key") && path.is_file();
    let key = is_key.then(|| KeyFile::Sealing.load(path).ok())??;
    let open = |sealed: &Path| {
        let kind = kind_of(&open_regular(sealed).ok()?, sealed).ok()??;
        Some(Reader::open(sealed, &key, kind).ok()?.0)
    };
    let own = open(&path.with_extension("sealed"))?;
    let beside = std::fs::read_dir(std::path::absolute(path).ok()?.parent()?).ok()?;
    let mut opened = beside.flatten().filter_map(|entry| open(&entry.path()));
    opened
        .all(|it| it.digest() == own.digest())
        .then(|| KeyFile::Sealing.line(own.file_key().as_key()))
}
