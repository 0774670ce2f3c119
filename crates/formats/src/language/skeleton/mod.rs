//! Everything in a language model's source but its matrices, so that `unseal` can write the source
//! again. It is sealed as the attachment `source`, which `docs/formats.md` specifies.

mod trained;

use std::collections::{BTreeMap, HashMap};
use std::io::{BufWriter, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use cloister_graph::{BlockFormat, Constant, Data, Layout, Model};
use cloister_vault::file::{AtomicFolder, Output};
use cloister_vault::{Access, AtomicFile, Reader};
use serde::{Deserialize, Serialize};

use super::Refusal;
use super::hugging_face::KEPT;
use super::safetensors::is_file_name;
use super::tensor::{StoredTensor, Tensors, in_order, narrow};
use crate::imported::SourceFile;
use crate::{Error, Unsealed};

const ATTACHMENT: &str = "source";
const MAX_BYTES: u64 = 128 << 20;

/// The constant that holds each matrix, by the name of its tensor.
pub(super) type Constants = HashMap<String, String>;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Skeleton {
    format: Format,
    files: Vec<File>,
    /// The content of every [`Part::Bytes`], in order.
    #[serde(skip)]
    bytes: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Format {
    Gguf,
    Folder,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    name: String,
    parts: Vec<Part>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum Part {
    Bytes(usize),
    /// The rows of a constant, in the format that the source had.
    Matrix {
        constant: String,
        format: BlockFormat,
    },
    /// The whole of another attachment.
    Attachment(String),
}

impl Skeleton {
    pub(super) fn gguf() -> Self {
        Self { format: Format::Gguf, files: Vec::new(), bytes: Vec::new() }
    }

    pub(super) fn folder() -> Self {
        Self { format: Format::Folder, ..Self::gguf() }
    }

    /// Adds a file of weights as it is.
    pub(super) fn add_file(
        &mut self,
        name: &str,
        file: &Arc<SourceFile>,
        tensors: &Tensors,
        constants: &Constants,
    ) -> Result<(), Refusal> {
        let (mut parts, mut end) = (Vec::new(), 0);
        for (name, tensor) in in_order(tensors, file)? {
            if let Some(matrix) = matrix(name, tensor, constants) {
                parts.extend(self.copy(file, end..tensor.offset)?.into_iter().chain([matrix]));
                end = tensor.offset + tensor.len;
            }
        }
        parts.extend(self.copy(file, end..file.len)?);
        self.files.push(File { name: name.into(), parts });
        Ok(())
    }

    /// Adds a file that has `header`, and then all `tensors`.
    pub(super) fn add_new_file(
        &mut self,
        name: &str,
        header: &[u8],
        tensors: &Tensors,
        constants: &Constants,
    ) -> Result<(), Refusal> {
        let mut parts = vec![self.keep(header)];
        for (name, tensor) in tensors {
            parts.extend(match matrix(name, tensor, constants) {
                None => self.copy(&tensor.file, tensor.offset..tensor.offset + tensor.len)?,
                matrix => matrix,
            });
        }
        self.files.push(File { name: name.into(), parts });
        Ok(())
    }

    /// Adds a folder's other `files`, and returns the attachment's name and content. A file that
    /// is among the `attachments` is not stored again.
    pub fn finish(
        mut self,
        mut files: BTreeMap<String, Vec<u8>>,
        attachments: &[(String, Vec<u8>)],
    ) -> (String, Vec<u8>) {
        files.retain(|name, _| self.format == Format::Folder && KEPT.contains(&&name[..]));
        for (name, content) in files {
            let part = match attachments.iter().find(|(_, other)| *other == content) {
                Some((attachment, _)) => Part::Attachment(attachment.clone()),
                None => self.keep(&content),
            };
            self.files.push(File { name, parts: vec![part] });
        }
        let json = serde_json::to_vec(&self).expect("its keys are text");
        self.bytes.splice(..0, (json.len() as u64).to_le_bytes().into_iter().chain(json));
        (ATTACHMENT.into(), self.bytes)
    }

    /// Writes the source of the sealed language model to `output`, with what it has learned if it
    /// was trained since.
    pub fn unseal(reader: &Reader, model: &Model, output: &Path) -> Result<Unsealed, Error> {
        let mut sealed = Sealed { reader, model, is_dequantized: false };
        let mut stored = Vec::new();
        sealed.attachment(ATTACHMENT, &mut |bytes| {
            stored.extend_from_slice(bytes);
            Ok(())
        })?;
        let parsed = stored.split_first_chunk().and_then(|(len, rest)| {
            let (json, bytes) = rest.split_at_checked(u64::from_le_bytes(*len) as usize)?;
            Some(Self { bytes: bytes.to_vec(), ..serde_json::from_slice(json).ok()? })
        });
        drop(stored);
        let mut skeleton = parsed.ok_or_else(|| sealed.malformed())?;
        if model.origin.as_ref().is_some_and(|origin| origin.training.is_some()) {
            skeleton = skeleton.trained(&sealed)?;
        }
        let (format, files, mut bytes) = (skeleton.format, skeleton.files, &skeleton.bytes[..]);
        format.check_name(output)?;
        let mut write = |file: &File, out: AtomicFile| {
            let (mut out, failed) =
                (BufWriter::new(out), || cloister_vault::Error::io("write", output));
            let mut sink = |bytes: &[u8]| Ok(out.write_all(bytes).map_err(failed())?);
            for part in &file.parts {
                match part {
                    Part::Bytes(len) => {
                        sink(bytes.split_off(..*len).ok_or_else(|| sealed.malformed())?)
                    }
                    Part::Matrix { constant, format } => {
                        sealed.matrix(constant, *format, &mut sink)
                    }
                    Part::Attachment(name) => sealed.attachment(name, &mut sink),
                }?;
            }
            Ok::<_, Error>(out.into_inner().map_err(|error| failed()(error.into_error()))?)
        };
        match (format, &files[..]) {
            (Format::Gguf, [file]) => {
                write(file, Output::Gguf.create(output, Access::Owner)?)?.commit()?
            }
            (Format::Folder, _) if files.iter().all(|file| is_file_name(&file.name)) => {
                let folder = AtomicFolder::create(output)?;
                let written = files.iter().map(|file| write(file, folder.file(&file.name)?));
                let written = written.collect::<Result<_, _>>()?;
                folder.commit(written)?;
            }
            _ => return Err(sealed.malformed()),
        }
        let format = if format == Format::Gguf { "gguf" } else { "safetensors" };
        Ok(Unsealed { is_dequantized: sealed.is_dequantized, ..Unsealed::merged(format, model) })
    }

    fn keep(&mut self, bytes: &[u8]) -> Part {
        self.bytes.extend_from_slice(bytes);
        Part::Bytes(bytes.len())
    }

    fn copy(&mut self, file: &SourceFile, range: Range<u64>) -> Result<Option<Part>, Refusal> {
        let len = range.end - range.start;
        if self.bytes.len() as u64 + len > MAX_BYTES {
            return Err(format!("it has over {} MiB beside its matrices", MAX_BYTES >> 20).into());
        }
        Ok(if len == 0 { None } else { Some(self.keep(&file.read(range.start, len as usize)?)) })
    }
}

fn matrix(name: &str, tensor: &StoredTensor, constants: &Constants) -> Option<Part> {
    Some(Part::Matrix { constant: constants.get(name)?.clone(), format: tensor.format })
}

impl Format {
    /// Refuses a name that promises another format.
    fn check_name(self, output: &Path) -> Result<(), Error> {
        let (own, others): (_, &[&str]) = match self {
            Self::Gguf => ("a GGUF file; end the name in .gguf", &["onnx", "safetensors"]),
            Self::Folder => {
                ("a Hugging Face folder; name a folder", &["onnx", "safetensors", "gguf"])
            }
        };
        let ending = output.extension().unwrap_or_default();
        match others.iter().find(|other| ending.eq_ignore_ascii_case(other)) {
            Some(other) => Err(Error::invalid(
                output,
                format!(
                    "a language model is not converted to .{other}, and this one was sealed from {own}"
                ),
            )),
            None => Ok(()),
        }
    }
}

/// The sealed model that the parts of a skeleton refer to. Its key holder may have forged them.
struct Sealed<'a> {
    reader: &'a Reader,
    model: &'a Model,
    is_dequantized: bool,
}

type Sink<'a> = &'a mut dyn FnMut(&[u8]) -> Result<(), Error>;

impl Sealed<'_> {
    fn constant(&self, name: &str) -> Option<&Constant> {
        self.model.constants.iter().find(|constant| constant.name == name)
    }

    fn attachment(&self, name: &str, sink: Sink) -> Result<(), Error> {
        let (section, _) = self.model.attachment(name).ok_or_else(|| self.malformed())?;
        self.reader.stream(section, &mut vec![0; self.reader.chunk_len()], sink)
    }

    fn matrix(&mut self, name: &str, wanted: BlockFormat, sink: Sink) -> Result<(), Error> {
        let Some((&Data::Section { index, layout: Layout::Blocks(format) }, &[mut rows, depth])) =
            self.constant(name).map(|constant| (&constant.data, &constant.shape[..]))
        else {
            return Err(self.malformed());
        };
        if wanted != format && wanted.is_quantized() {
            return Err(self.malformed());
        }
        self.is_dequantized |= wanted != format;
        let (mut pending, panel_bytes) = (Vec::new(), format.panel_bytes(depth));
        let (mut values, mut encoded) = (vec![0.0; depth], vec![0; wanted.gguf_row_bytes(depth)]);
        self.reader.stream(index, &mut vec![0; self.reader.chunk_len()], |chunk| {
            pending.extend_from_slice(chunk);
            for panel in pending.chunks_exact(panel_bytes) {
                for row in 0..rows.min(BlockFormat::PANEL_ROWS) {
                    if wanted == format {
                        format.unpack_row(panel, row, &mut encoded);
                    } else {
                        format.dequantize_row(panel, row, &mut values);
                        narrow(wanted, &values, &mut encoded);
                    }
                    sink(&encoded)?;
                }
                rows = rows.saturating_sub(BlockFormat::PANEL_ROWS);
            }
            pending.drain(..pending.len() / panel_bytes * panel_bytes);
            Ok(())
        })
    }

    fn malformed(&self) -> Error {
        Error::invalid(
            self.reader.path(),
            "it has no valid record of its source, so it cannot be unsealed",
        )
    }
}
