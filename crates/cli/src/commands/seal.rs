use std::path::{Path, PathBuf};

use cloister_owner::local::{ImportOptions, SealOptions, SealedFile};
use cloister_owner::{Error, SourceFiles};
use cloister_vault::Cipher;
use serde_json::json;

use crate::arguments::{ImportArgs, KeyArgs};
use crate::console::{self, Console};

#[derive(clap::Args)]
pub struct Args {
    /// An ONNX, TFLite, GGUF or Darknet cfg file, or a Hugging Face folder
    model: PathBuf,
    /// Where to write [default: the model's path, ending in .sealed]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    key: KeyArgs,
    /// aegis-128x2, aegis-128l or aes-256-gcm
    #[arg(long, default_value = Cipher::FOR_MODELS.name())]
    cipher: Cipher,
    #[command(flatten)]
    import_args: ImportArgs,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let to = SealOptions { output: self.output, key: self.key.key, cipher: self.cipher };
        let sealed = with_progress(&self.import_args.into(), &self.model, &to)?;
        let (path, key) = (sealed.path.to_string_lossy(), sealed.key_path.to_string_lossy());
        console::note_key(&sealed.key_path, sealed.key_is_new);
        let digest = cloister_vault::digest(&sealed.path)?.to_string();
        let (identity, SourceFiles(files)) = (sealed.sources.identity(), &sealed.sources);
        console::note(match &files[..] {
            [(only, _)] => format!("its identity is {identity}, the SHA-256 of {}", only.display()),
            all => {
                format!("its identity is {identity}, from {} files that --json lists", all.len())
            }
        });
        let file = |(path, digest): &(PathBuf, _)| json!({"path": path.to_string_lossy(), "sha256": digest});
        let json = json!({
            "sealed": path, "key": key, "digest": digest, "weight_bytes": sealed.weights.0,
            "identity": identity, "files": Vec::from_iter(files.iter().map(file)),
        });
        console.result(&json, || path.to_string())
    }
}

pub(super) fn with_progress(
    import: &ImportOptions,
    model: &Path,
    to: &SealOptions,
) -> Result<SealedFile, Error> {
    let bar = console::bar("sealing {wide_bar} {bytes}/{total_bytes}, {eta} left");
    let sealed = import.seal(model, to, |done, total| console::advance(&bar, done, total))?;
    drop(bar);
    if sealed.has_tail {
        console::note(
            "the model's last nodes have shapes that depend on values, so its callers will fetch \
             and run them; see docs/detectors.md",
        );
    }
    Ok(sealed)
}
