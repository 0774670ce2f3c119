//! Changing a sealed file's key or cipher. The plaintext exists only in memory, a chunk at a time.
//!
//! The file and the key beside it cannot be replaced in one step. So the new key is first saved as
//! `X.key.pending`, and a call that was interrupted is finished by the next.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use cloister_vault::{
    Cipher, Error as VaultError, FileSpec, Key, KeyFile, Kind, Reader, Writer, kind_of,
    open_regular,
};

use crate::Error;
use crate::local::{key_path, load_key};

/// What to change.
#[derive(Default)]
pub struct RekeyOptions {
    /// The present key. By default it is beside the file.
    pub key: Option<PathBuf>,
    /// The key to change to, which is created if it is missing. By default, a new key takes the
    /// place beside the output.
    pub new_key: Option<PathBuf>,
    /// By default, the file is replaced.
    pub output: Option<PathBuf>,
    /// By default, the cipher stays.
    pub cipher: Option<Cipher>,
}

/// A file under its new key.
pub struct Rekeyed {
    /// The sealed file.
    pub path: PathBuf,
    /// What it holds.
    pub kind: Kind,
    /// Its key file.
    pub key_path: PathBuf,
    /// Whether that key is new.
    pub key_is_new: bool,
    /// Where the key is now that was at `key_path`.
    pub old_key_path: Option<PathBuf>,
}

/// Seals the content of `sealed` again. `progress` is called with the bytes done and the total.
pub fn rekey(
    sealed: &Path,
    options: RekeyOptions,
    progress: impl FnMut(u64, u64),
) -> Result<Rekeyed, Error> {
    let kind = match kind_of(&open_regular(sealed)?, sealed)? {
        Some(kind @ (Kind::Model | Kind::Data | Kind::File)) => kind,
        None => return Err(VaultError::NotSealed { path: sealed.into() }.into()),
        Some(other) => {
            let problem = format!(
                "holds {other}, whose key cannot be changed; name a model, a data set or a job's file"
            );
            return Err(VaultError::unsuitable(sealed, problem).into());
        }
    };
    let path = options.output.clone().unwrap_or_else(|| sealed.into());
    let first_path = options.new_key.clone().unwrap_or_else(|| path.with_extension("key.pending"));
    let opens = |key: Key| {
        Reader::open(&path, &key, kind)
            .is_ok_and(|(reader, _)| options.cipher.is_none_or(|cipher| cipher == reader.cipher()))
    };
    let is_interrupted =
        options.new_key.is_none() && KeyFile::Sealing.load(&first_path).is_ok_and(opens);
    let mut key_is_new = true;
    if !is_interrupted {
        let old_key = load_key(sealed, options.key.as_deref(), ("file", "--key"))?;
        let (reader, description) = Reader::open(sealed, &old_key, kind)?;
        cloister_vault::file::Output::Sealed(kind).check(&path)?;
        options.check_places(sealed, &path)?;
        let (key, is_created) = KeyFile::Sealing.load_or_create(&first_path)?;
        key_is_new = is_created || options.new_key.is_none();
        let cipher = options.cipher.unwrap_or(reader.cipher());
        let form = FileSpec { kind, cipher, chunk_len: reader.chunk_len() };
        let lens = Vec::from_iter(reader.section_lens());
        let writer = Writer::create(&path, &key, form, &description, &lens);
        let copied = writer.and_then(|writer| copy(&reader, writer, progress));
        if copied.is_err() && is_created && Reader::open(&path, &key, kind).is_err() {
            let _ = fs::remove_file(&first_path);
        }
        copied?;
    }
    let key_path = key_path(&path, options.new_key.as_deref());
    let old_key_path = if key_path == first_path { None } else { install(&first_path, &key_path)? };
    Ok(Rekeyed { path, kind, key_path, key_is_new, old_key_path })
}

impl RekeyOptions {
    /// Refuses to replace another file, or to guess where the new key belongs.
    fn check_places(&self, sealed: &Path, output: &Path) -> Result<(), Error> {
        let is_in_place =
            output.canonicalize().is_ok_and(|it| sealed.canonicalize().ok() == Some(it));
        let (key, run) = (key_path(output, None), output.with_extension("run"));
        let problem = if !is_in_place && output.exists() {
            format!("{} would be overwritten; name another output", output.display())
        } else if self.new_key.is_some() {
            return Ok(());
        } else if self.key.is_some() || key.is_symlink() || output.is_symlink() {
            "the key is kept apart from the file, so say where the new one goes with --new-key FILE"
                .into()
        } else if !is_in_place && key.exists() {
            format!("{} exists; name another output, or a key with --new-key", key.display())
        } else if run.exists() {
            let (key, run) = (key.display(), run.display());
            format!("{key} also opens {run} and its results; name a new file with --output")
        } else {
            return Ok(());
        };
        Err(Error::input(problem))
    }
}

fn copy(
    reader: &Reader,
    mut writer: Writer,
    mut progress: impl FnMut(u64, u64),
) -> Result<(), VaultError> {
    let (total, mut done) = (reader.section_lens().sum(), 0);
    let mut buffer = vec![0; reader.chunk_len()];
    for section in 0..reader.section_lens().len() {
        reader.stream(section, &mut buffer, |bytes| {
            done += bytes.len() as u64;
            progress(done, total);
            writer.write(bytes)
        })?;
    }
    writer.finish()
}

/// Moves the key `new` to `path`. A key that is there may open other files, so it gets another
/// name, which is returned.
fn install(new: &Path, path: &Path) -> Result<Option<PathBuf>, VaultError> {
    let aside = path.symlink_metadata().is_ok().then(|| {
        let name = |nth| if nth == 1 { "old.key".into() } else { format!("old-{nth}.key") };
        let mut names = (1..).map(|nth| path.with_extension(name(nth)));
        names.find(|name| name.symlink_metadata().is_err()).expect("there are endless names")
    });
    if let Some(aside) = &aside {
        fs::rename(path, aside).map_err(VaultError::io("rename", path))?;
    }
    fs::rename(new, path).map_err(VaultError::io("rename", new))?;
    let folder = std::path::absolute(path).map(|path| path.with_file_name(""));
    folder
        .and_then(|folder| File::open(folder)?.sync_all())
        .map_err(VaultError::io("sync", path))?;
    Ok(aside)
}
