//! Opening sealed files, and sealing plain models for the engine.

use std::path::Path;
use std::sync::Arc;

use cloister_formats::{ImportedModel, Prepared};
use cloister_train::Source;
use cloister_vault::{Blob, Cipher, Cursor, Key, KeyFile, Kind, kind_of};
use serde::Deserialize;
use zeroize::Zeroizing;

use super::{Done, Failure, Natives, invalid, open, produce, request};
use crate::sandbox::Guest;
use crate::wasi::{Memory, Wasi};

const MAX_KEY_BYTES: u64 = 4096;

/// A file that may be sealed. Unless its key is named, that is beside it and ends in `.key`.
#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "a file is a path, or {\"file\": PATH, \"key\": PATH}"
)]
pub(super) enum Named {
    Path(String),
    WithKey { file: String, key: String },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    input: Named,
    output: String,
}

impl Named {
    pub fn path(&self) -> &str {
        let (Self::Path(file) | Self::WithKey { file, .. }) = self;
        file
    }

    pub fn kind(&self, wasi: &Wasi) -> Result<Option<Kind>, Failure> {
        Ok(kind_of(&open(wasi, self.path())?, self.path().as_ref())?)
    }

    pub fn source(&self, wasi: &Wasi) -> Result<Source, Failure> {
        let (path, blob) = (Path::new(self.path()), Box::new(open(wasi, self.path())?));
        if kind_of(&*blob, path)?.is_none() {
            return Err(invalid(format!("{} is not sealed", path.display())));
        }
        let name = match self {
            Self::Path(_) => path.with_extension("key").to_string_lossy().into_owned(),
            Self::WithKey { key, .. } => key.clone(),
        };
        let file = Arc::new(open(wasi, &name)?);
        let mut bytes = Zeroizing::new(vec![
            0;
            file.status().map_err(invalid)?.len.min(MAX_KEY_BYTES)
                as usize
        ]);
        Cursor::new(file).read_exact_at(&mut bytes, 0).map_err(invalid)?;
        Ok(Source { blob, path: path.into(), key: KeyFile::Sealing.parse(&bytes, name.as_ref())? })
    }

    /// Of a sealed model, or of one in ONNX or TFLite.
    pub fn draft(&self, wasi: &Wasi) -> Result<ImportedModel, Failure> {
        if self.kind(wasi)?.is_none() {
            return Ok(cloister_formats::read_blob(
                Arc::new(open(wasi, self.path())?),
                self.path().as_ref(),
            )?);
        }
        let Source { blob, path, key } = self.source(wasi)?;
        Ok(ImportedModel::of_sealed(blob, &path, &key)?)
    }
}

impl Natives {
    /// The engine takes only sealed models. Also gives the bytes that it now holds for this one.
    pub(super) fn seal(
        &mut self,
        model: &Prepared,
        path: &Path,
    ) -> Result<(Source, usize), Failure> {
        let form = cloister_vault::Form::from(Kind::Model);
        let len = form
            .file_len(&model.model.encode()?, &model.model.section_lens()?)
            .map_or(usize::MAX, |len| len as usize);
        self.hold(len)?;
        let key = Key::generate();
        let sealed =
            model.seal_into(Vec::with_capacity(len), path, (&key, Cipher::default()), drop);
        let blob = Box::new(sealed.inspect_err(|_| self.held -= len)?);
        Ok((Source { blob, path: path.into(), key }, len))
    }
}

impl Guest {
    /// A file comes out as it was sealed, and a model as ONNX.
    pub(super) fn unseal(&mut self, memory: Memory, at: u32, len: u32) -> Done {
        let Request { input, output } = request(&memory, at, len)?;
        let (kind, Source { blob, path, key }) =
            (input.kind(&self.wasi)?, input.source(&self.wasi)?);
        let paths = [&*path, output.as_ref()];
        produce(&self.wasi, &output, |sink| match kind {
            Some(Kind::Model) => Ok(cloister_formats::unseal_into(blob, &key, sink, paths)?),
            _ => Ok(cloister_vault::file::unseal(blob, &key, sink, paths)?),
        })
    }
}
