//! Files that people mistake for a model that can be sealed.

use std::io::Read;
use std::path::Path;

use crate::Error;

const EXPORT: &str = "export the model to ONNX (torch.onnx.export, or optimum-cli export onnx) \
                      and seal that";

/// Up to the first 128 bytes.
pub(crate) fn start(path: &Path) -> Result<Vec<u8>, Error> {
    let mut start = Vec::new();
    let read = cloister_vault::open_regular(path)?.take(128).read_to_end(&mut start);
    read.map_err(cloister_vault::Error::io("read", path))?;
    if start.starts_with(b"version https://git-lfs") {
        let problem = "it is a Git LFS pointer, not the file itself; run `git lfs pull`";
        return Err(Error::invalid(path, problem));
    }
    Ok(start)
}

pub(crate) fn refuse_lookalikes(path: &Path) -> Result<(), Error> {
    let start = start(path)?;
    let problem = match &start[..] {
        [] => "it is empty; download or export it again".into(),
        _ if cloister_vault::is_sealed(path)? => "it is already sealed".into(),
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => {
            format!("it is a PyTorch checkpoint or another archive; {EXPORT}")
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            format!("it is a safetensors file, which has weights but no graph; {EXPORT}")
        }
        [0x89, b'H', b'D', b'F', ..] => "it is a Keras file; convert it with tf2onnx".into(),
        _ if start.trim_ascii_start().starts_with(b"<") => {
            "it is a web page, not a model; download the raw file".into()
        }
        _ => return Ok(()),
    };
    Err(Error::invalid(path, problem))
}
