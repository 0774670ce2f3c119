//! What a party does with a job's files and programs before there is an instance.

#[cfg(feature = "sandbox")]
pub mod local;

use std::path::Path;

use cloister_vault::file::Output;
use cloister_vault::{Access, Error as VaultError, KeyFile, Kind, open_regular};

use crate::Error;
use crate::local::{SealedFile, check_distinct, key_path, load_key};

/// Seals any file, for a job's native module to open.
pub fn seal(source: &Path, output: Option<&Path>, key: Option<&Path>) -> Result<SealedFile, Error> {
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
    Ok(SealedFile {
        sources: Default::default(),
        path,
        key_path,
        key_is_new,
        weights: cloister_graph::Bytes(len as usize),
        has_tail: false,
    })
}

/// Decrypts a file that [`seal`] wrote.
pub fn unseal(sealed: &Path, key: Option<&Path>, output: &Path) -> Result<(), Error> {
    let key = load_key(sealed, key, ("file", "--key"))?;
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
