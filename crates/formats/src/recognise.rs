//! A model's format, and files that people mistake for a model that can be sealed.

use std::path::Path;

use crate::Error;

const EXPORT: &str = "export the model to ONNX (torch.onnx.export, or optimum-cli export onnx) \
                      and seal that";

pub(crate) enum Format {
    Onnx,
    Tflite,
    Darknet,
}

pub(crate) fn format(path: &Path) -> Result<Format, Error> {
    let start = cloister_vault::read_start(path)?;
    let is_named = |wanted| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(wanted));
    let text = start.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&start).trim_ascii_start();
    let problem = match &start[..] {
        [] => "it is empty; download or export it again".into(),
        _ if cloister_vault::is_sealed(path)? => "it is already sealed".into(),
        [_, _, _, _, b'T', b'F', b'L', b'3', ..] => return Ok(Format::Tflite),
        _ if is_named("weights") => {
            "it has only Darknet's weights; seal the .cfg file, and name this with --weights".into()
        }
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => {
            format!("it is a PyTorch checkpoint or another archive; {EXPORT}")
        }
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => {
            format!("it is a safetensors file, which has weights but no graph; {EXPORT}")
        }
        [0x89, b'H', b'D', b'F', ..] => "it is a Keras file; convert it with tf2onnx".into(),
        _ if text.starts_with(b"<") => {
            "it is a web page, not a model; download the raw file".into()
        }
        _ if is_named("cfg") || text.starts_with(b"[net") => return Ok(Format::Darknet),
        _ if is_named("tflite") => "it is not a TFLite model; download or convert it again".into(),
        _ => return Ok(Format::Onnx),
    };
    Err(Error::invalid(path, problem))
}
