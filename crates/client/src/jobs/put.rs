//! Putting in files and folders. The same call goes on where an earlier one was cut off.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use cloister_protocol::job::function::ServicesPart;
use cloister_protocol::job::messages::{Entry, Status};
use cloister_protocol::job::policy::{self, JobPath, QUOTA_COST, Sha256};
use cloister_vault::{Error as VaultError, KeyFile, Reader, kind_of, open_regular};
use zeroize::Zeroizing;

use super::{Party, files_in, place};
use crate::{Error, Kind};

/// What a call has put in.
pub struct Put {
    /// Those that were there already too.
    pub files: Vec<Entry>,
    /// How many of them were not sent again.
    pub skipped: usize,
}

impl Party {
    /// Puts in one file.
    pub async fn put(&self, place: &JobPath, bytes: Bytes) -> Result<Entry, Error> {
        self.check_fit(&[(place, bytes.len() as u64)])?;
        self.pin.note()?;
        Ok(self.session.put(place, bytes).await?)
    }

    /// Each source is a file, or a folder. All are looked at before any is sent. No run starts on a part
    /// of the folders: with `complete`, they are declared complete at the end, and otherwise left open.
    pub async fn put_files(
        &self,
        sources: &[(JobPath, PathBuf)],
        complete: bool,
    ) -> Result<Put, Error> {
        let (mut files, mut folders) = (Vec::new(), Vec::new());
        for (to, source) in sources {
            let name = source.file_name().filter(|_| to.is_folder() && !source.is_dir());
            let to = place(&format!("{to}{}", name.unwrap_or_default().display()))?;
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
        Ok(Put { files: entries.into_iter().flatten().collect(), skipped })
    }

    /// Says that this party has put in all that it has at or below `folder`.
    pub async fn complete(&self, folder: &JobPath) -> Result<Status, Error> {
        // It lets a run start, as an input does.
        self.pin.note()?;
        Ok(self.session.complete(&folder.to_folder()).await?)
    }

    /// The folders of this party that a run still waits for.
    pub async fn incomplete(&self) -> Result<Vec<JobPath>, Error> {
        let (mut missing, own) = (self.session.status().await?.missing, &self.terms().write);
        missing.retain(|place| place.is_folder() && own.cover(place.path()));
        Ok(missing)
    }

    /// For each of `files`, its entry if the instance has these very bytes in one of `folders`.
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

    /// A pinned file goes as it is.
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
            return Err(Error::new(Kind::Attestation, message));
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
                Kind::Budget,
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

/// In place of `X.key`, which opens every later `X.sealed` too: the key of the present one. `None`
/// for any other file, and for a key that several files in its folder need.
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
