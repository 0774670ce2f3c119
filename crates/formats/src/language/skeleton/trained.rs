//! The skeleton of a trained model. Its source's headers and vectors are out of date, so each file
//! of weights is parsed again and laid out anew.

use std::collections::HashMap;
use std::io::{self, IoSliceMut};
use std::sync::Arc;

use cloister_graph::{BlockFormat, Data, Layout};
use cloister_vault::{Blob, BlobStatus};
use serde_json::Value;

use super::{File, Format, MAX_BYTES, Part, Sealed, Skeleton};
use crate::Error;
use crate::imported::{SourceFile, panels};
use crate::language::families::FAMILIES;
use crate::language::gguf::Header;
use crate::language::hugging_face::KEPT;
use crate::language::safetensors::{self, INDEX};
use crate::language::tensor::{StoredTensor, TensorInfo, Tensors};

const CONFIG: &str = "config.json";

/// A file of the source without its matrices, which cannot be read.
#[derive(Default)]
struct Outline {
    len: u64,
    /// The bytes that are not in a matrix, by their offsets.
    pieces: Vec<(u64, Vec<u8>)>,
    /// The constant of the matrix at each offset.
    matrices: HashMap<u64, String>,
}

enum Content {
    Bytes(Vec<u8>),
    Matrix(String),
}

impl Skeleton {
    /// Gives every tensor the values of the `sealed` model, in a type that holds them.
    pub(super) fn trained(self, sealed: &Sealed) -> Result<Self, Error> {
        let mut bytes = &self.bytes[..];
        let outlines = self.files.iter().map(|file| Outline::of(file, &mut bytes, sealed));
        let outlines = outlines.collect::<Option<Vec<_>>>().ok_or_else(|| sealed.malformed())?;
        let mut config = self.files.iter().zip(&outlines).filter(|(file, _)| file.name == CONFIG);
        let config = config.next().and_then(|(_, outline)| outline.json()).unwrap_or_default();
        let family = FAMILIES.iter().find(|it| config["model_type"] == it.model_type);
        let is_folder = self.format == Format::Folder;
        let norm_offset = match family {
            None if is_folder => return Err(sealed.malformed()),
            family => family.map_or(0.0, |family| family.norm_offset),
        };
        let (mut new, mut total) = (Self { files: Vec::new(), bytes: Vec::new(), ..self }, 0);
        for (File { name, mut parts }, outline) in self.files.into_iter().zip(outlines) {
            if !is_folder || !KEPT.contains(&&name[..]) {
                parts = new.lay_out(outline, (sealed, norm_offset), &mut total)?;
            } else if [CONFIG, INDEX].contains(&&name[..]) {
                let mut json = outline.json().ok_or_else(|| sealed.malformed())?;
                // Loading in the source's narrower type would round most of an update away.
                let changes = [
                    ("/dtype", Value::from("float32")),
                    ("/torch_dtype", "float32".into()),
                    ("/metadata/total_size", total.into()),
                ];
                for (pointer, value) in changes {
                    json.pointer_mut(pointer).into_iter().for_each(|old| *old = value.clone());
                }
                parts = vec![new.keep(format!("{json:#}\n").as_bytes())];
            } else {
                new.bytes.extend(outline.pieces.into_iter().flat_map(|(_, bytes)| bytes));
            }
            new.files.push(File { name, parts });
        }
        Ok(new)
    }

    /// The parts of a file of weights. `total` grows by the size of its tensors.
    fn lay_out(
        &mut self,
        mut outline: Outline,
        (sealed, norm_offset): (&Sealed, f32),
        total: &mut usize,
    ) -> Result<Vec<Part>, Error> {
        let matrices = std::mem::take(&mut outline.matrices);
        let file = SourceFile::of(Arc::new(outline), sealed.reader.path())?;
        let (mut tensors, mut gguf) = (Tensors::new(), None);
        match self.format {
            Format::Folder => safetensors::add_tensors(&file, &mut tensors),
            Format::Gguf => Header::read(&file).and_then(|header| {
                tensors = gguf.insert(header).tensors(&file)?;
                Ok(())
            }),
        }
        .map_err(|_| sealed.malformed())?;
        let mut tensors = Vec::from_iter(tensors);
        tensors.sort_by_key(|(_, tensor)| tensor.offset);
        let (mut infos, mut contents, mut room) = (Vec::new(), Vec::new(), 2 * MAX_BYTES);
        for (name, tensor) in tensors {
            let (format, content) = match matrices.get(&tensor.offset) {
                Some(constant) => matrix(sealed, constant, &tensor)?,
                None => {
                    room = room.checked_sub(tensor.len).ok_or_else(|| sealed.malformed())?;
                    vector(sealed, &name, &tensor, norm_offset)?
                }
            };
            infos.push(TensorInfo { name, shape: tensor.shape, format });
            contents.push(content);
        }
        let (header, alignment) = match gguf {
            Some(header) => header.with_tensors(&infos).map_err(|_| sealed.malformed())?,
            None => (safetensors::header(&infos), 1),
        };
        let mut parts = vec![self.keep(&header)];
        for (info, content) in infos.iter().zip(contents) {
            parts.push(match content {
                Content::Bytes(bytes) => self.keep(&bytes),
                Content::Matrix(constant) => Part::Matrix { constant, format: info.format },
            });
            let len = info.byte_len();
            parts.push(self.keep(&vec![0; len.next_multiple_of(alignment) - len]));
            *total += len;
        }
        Ok(parts)
    }
}

/// A matrix keeps the format that it is sealed in, unless only sealing has quantized it.
fn matrix(
    sealed: &Sealed,
    name: &str,
    source: &StoredTensor,
) -> Result<(BlockFormat, Content), Error> {
    let constant = sealed.constant(name).filter(|constant| constant.shape == source.shape);
    let Some(&Data::Section { layout: Layout::Blocks(format), .. }) = constant.map(|it| &it.data)
    else {
        return Err(sealed.malformed());
    };
    let format = if format.is_quantized() { source.format } else { format };
    Ok((format, Content::Matrix(name.into())))
}

/// A vector that training has changed becomes `float32`. Any other stays as it was.
fn vector(
    sealed: &Sealed,
    name: &str,
    source: &StoredTensor,
    norm_offset: f32,
) -> Result<(BlockFormat, Content), Error> {
    if let Some(constant) = sealed.constant(name) {
        if constant.shape != source.shape || source.format.is_quantized() {
            return Err(sealed.malformed());
        }
        let mut norms = sealed.model.nodes.iter().filter(|it| it.operator == "RMSNormalization");
        let is_scale = norms.any(|node| node.inputs.contains(&constant.name));
        let offset = if is_scale { norm_offset } else { 0.0 };
        let values = panels::read_floats(sealed.reader, constant)?;
        if !source.floats()?.iter().map(|old| old + offset).eq(values.iter().copied()) {
            let bytes = values.iter().flat_map(|value| (value - offset).to_le_bytes());
            return Ok((BlockFormat::F32, Content::Bytes(bytes.collect())));
        }
    }
    Ok((source.format, Content::Bytes(source.file.read(source.offset, source.len as usize)?)))
}

impl Outline {
    /// Takes the file's own bytes from the front of `bytes`.
    fn of(file: &File, bytes: &mut &[u8], sealed: &Sealed) -> Option<Self> {
        let mut outline = Self::default();
        for part in &file.parts {
            let len = match part {
                &Part::Bytes(len) => {
                    outline.pieces.push((outline.len, bytes.split_off(..len)?.to_vec()));
                    len
                }
                Part::Matrix { constant, format } => {
                    let [rows, depth] = sealed.constant(constant)?.shape[..] else { return None };
                    outline.matrices.insert(outline.len, constant.clone());
                    rows.checked_mul(format.gguf_row_bytes(depth))?
                }
                Part::Attachment(_) => 0,
            };
            outline.len = outline.len.checked_add(len as u64)?;
        }
        Some(outline)
    }

    fn json(&self) -> Option<Value> {
        serde_json::from_str(&cloister_text::decode_text(&self.pieces.first()?.1)?).ok()
    }
}

impl Blob for Outline {
    fn status(&self) -> io::Result<BlobStatus> {
        Ok(BlobStatus { len: self.len, stamp: 0 })
    }

    fn read_at(&self, offset: u64, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        let before = self.pieces.partition_point(|(start, _)| *start <= offset);
        match self.pieces[..before].last() {
            Some((start, bytes)) => bytes.read_at(offset - start, parts),
            None => Ok(0),
        }
    }
}
