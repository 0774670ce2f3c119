//! Decrypting a model on its owner's machine.

use std::path::{Path, PathBuf};

use cloister_formats::Unsealed;
use serde_json::{Value, json};

use crate::Error;
use crate::local::{check_distinct, key_for};

/// A model or an adapter that has been written in the clear.
pub struct UnsealedModel {
    path: PathBuf,
    written: Unsealed,
}

/// Decrypts the model at `sealed` to `output`, with the key at `key` or else the one beside it.
/// With `is_adapter`, it writes only the model's LoRA adapter.
pub fn unseal(
    sealed: &Path,
    key: Option<&Path>,
    output: &Path,
    is_adapter: bool,
) -> Result<UnsealedModel, Error> {
    let key = key_for(sealed, key)?;
    check_distinct(output, sealed)?;
    let write =
        if is_adapter { cloister_formats::unseal_adapter } else { cloister_formats::unseal };
    Ok(UnsealedModel { path: output.into(), written: write(sealed, &key, output)? })
}

impl UnsealedModel {
    /// The JSON result of `cloister unseal`.
    pub fn describe(&self) -> Value {
        let Unsealed { format, is_dequantized, .. } = self.written;
        json!({"model": self.path.to_string_lossy(), "format": format, "dequantized": is_dequantized})
    }

    /// A warning if the weights are not quite what they may be taken for.
    pub fn warning(&self) -> Option<&'static str> {
        self.written.is_dequantized.then_some(
            "it was sealed with --quantize, so these weights are dequantized and not the original ones",
        )
    }

    /// A note if there is an adapter to be had as well.
    pub fn note(&self) -> Option<&'static str> {
        self.written.has_merged_adapter.then_some(
            "its LoRA adapter is merged into these weights; --adapter writes that alone, for PEFT",
        )
    }
}
