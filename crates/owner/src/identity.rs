//! A model's identity: the digest of the files that it is sealed from.

use std::collections::BTreeSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use cloister_formats::ImportedModel;
use cloister_net::Fingerprint;
use cloister_vault::{Error as VaultError, cancel, open_regular};
use ring::digest::{Context, SHA256};

use crate::Error;

/// A model's files, each with its SHA-256 in hex: the one that was named, and then the others in
/// the order of their paths.
#[derive(Default)]
pub struct SourceFiles(pub Vec<(PathBuf, String)>);

impl SourceFiles {
    /// Hashes the file `named`, the files `read` from the folder `named`, and those with weights.
    pub(crate) fn hash(
        named: &Path,
        read: &[PathBuf],
        model: &ImportedModel,
    ) -> Result<Self, Error> {
        let others = read.iter().map(PathBuf::as_path).chain(model.files());
        let mut others = BTreeSet::from_iter(others);
        others.remove(named);
        let all = Some(named).filter(|named| !named.is_dir()).into_iter().chain(others);
        all.map(|path| Ok((path.to_owned(), sha256(path)?))).collect::<Result<_, _>>().map(Self)
    }

    /// A single file's own digest. For several, the digest of their digests, one on each line.
    pub fn identity(&self) -> String {
        match &self.0[..] {
            [(_, only)] => only.clone(),
            all => {
                let lines = String::from_iter(all.iter().map(|(_, digest)| format!("{digest}\n")));
                Fingerprint::of(lines.as_bytes()).to_string()
            }
        }
    }
}

fn sha256(path: &Path) -> Result<String, VaultError> {
    let (mut file, mut hash) = (open_regular(path)?, Context::new(&SHA256));
    let mut buffer = vec![0; 256 << 10];
    loop {
        let read = cancel::check().and_then(|()| file.read(&mut buffer));
        match read.map_err(VaultError::io("read", path))? {
            0 => return Ok(hex::encode(hash.finish())),
            len => hash.update(&buffer[..len]),
        }
    }
}
