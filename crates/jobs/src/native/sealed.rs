//! Opening sealed files, and sealing plain models for the engine.

use std::path::Path;
use std::sync::Arc;

use cloister_formats::{ImportedModel, PreparedModel};
use cloister_train::SealedInput;
use cloister_vault::{Blob, Cipher, Cursor, Key, KeyFile, Kind, kind_of};
use serde::Deserialize;
use zeroize::Zeroizing;

use super::{
    NativeCall, NativeError, NativeResult, NativeState, create_output, invalid, open, request,
};
use crate::abi::Memory;
use crate::wasi::Wasi;

const MAX_KEY_BYTES: u64 = 4096;

/// An input file, which may be sealed. By default its key is beside it, with the extension `.key`.
#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "a file is a path, or {\"file\": PATH, \"key\": PATH}"
)]
pub(super) enum InputFile {
    Path(String),
    WithKey { file: String, key: String },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct UnsealRequest {
    input: InputFile,
    output: String,
}

impl InputFile {
    pub fn path(&self) -> &str {
        let (Self::Path(file) | Self::WithKey { file, .. }) = self;
        file
    }

    /// What the file holds if it is sealed, and otherwise `None`.
    pub fn kind(&self, wasi: &Wasi) -> Result<Option<Kind>, NativeError> {
        Ok(kind_of(&open(wasi, self.path())?, self.path().as_ref())?)
    }

    /// Opens the sealed file, and reads its key.
    pub fn source(&self, wasi: &Wasi) -> Result<SealedInput, NativeError> {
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
        Ok(SealedInput {
            blob,
            path: path.into(),
            key: KeyFile::Sealing.parse(&bytes, name.as_ref())?,
        })
    }

    /// Imports the file as a model: a sealed one, or one in ONNX or TFLite.
    pub fn import(&self, wasi: &Wasi) -> Result<ImportedModel, NativeError> {
        if self.kind(wasi)?.is_none() {
            return Ok(cloister_formats::read_blob(
                Arc::new(open(wasi, self.path())?),
                self.path().as_ref(),
            )?);
        }
        let SealedInput { blob, path, key } = self.source(wasi)?;
        Ok(ImportedModel::of_sealed(blob, &path, &key)?)
    }
}

impl NativeState {
    /// Seals `model` in memory under a fresh key, since the engine takes only sealed models. Also
    /// returns the bytes that were charged to the budget.
    pub(super) fn seal(
        &mut self,
        model: &PreparedModel,
        path: &Path,
    ) -> Result<(SealedInput, usize), NativeError> {
        let form = cloister_vault::FileSpec::from(Kind::Model);
        let len = form
            .file_len(&model.model.encode()?, &model.model.section_lens()?)
            .map_or(usize::MAX, |len| len as usize);
        self.reserve(len)?;
        let key = Key::generate();
        let sealed =
            model.seal_into(Vec::with_capacity(len), path, (&key, Cipher::default()), drop);
        let blob = Box::new(sealed.inspect_err(|_| self.reserved -= len)?);
        Ok((SealedInput { blob, path: path.into(), key }, len))
    }
}

impl NativeCall<'_> {
    /// Decrypts a sealed file. A model is written as ONNX, and any other file as it was before
    /// sealing.
    pub(super) fn unseal(&mut self, memory: Memory, at: u32, len: u32) -> NativeResult {
        let UnsealRequest { input, output } = request(&memory, at, len)?;
        let (kind, SealedInput { blob, path, key }) =
            (input.kind(self.wasi)?, input.source(self.wasi)?);
        let paths = [&*path, output.as_ref()];
        create_output(self.wasi, &output, |sink| match kind {
            Some(Kind::Model) => Ok(cloister_formats::unseal_into(blob, &key, sink, paths)?),
            _ => Ok(cloister_vault::file::unseal(blob, &key, sink, paths)?),
        })
    }
}
