//! The tensors in a source file, and how a matrix is streamed from there into panels.

use std::collections::BTreeMap;
use std::sync::Arc;

use cloister_graph::{BlockFormat, checked_len};
use half::{bf16, f16};

use super::config::shortened;
use super::quantize;
use crate::Error;
use crate::imported::SourceFile;

/// The most bytes that are compared at once.
const PIECE_BYTES: usize = 1 << 20;

/// A checkpoint's tensors, by name.
pub(super) type Tensors = BTreeMap<String, StoredTensor>;

/// A tensor in row-major order that lies within its file.
#[derive(Clone)]
pub(super) struct StoredTensor {
    pub file: Arc<SourceFile>,
    pub offset: u64,
    pub len: u64,
    pub shape: Vec<usize>,
    pub format: BlockFormat,
}

/// What a file's header says of a tensor, but for its place.
pub(crate) struct TensorInfo {
    pub name: String,
    pub shape: Vec<usize>,
    pub format: BlockFormat,
}

/// A matrix that is still in its source file, and the format to seal it in.
pub(crate) struct Matrix {
    pub(super) name: String,
    pub(super) source: StoredTensor,
    pub format: BlockFormat,
}

impl TensorInfo {
    pub fn byte_len(&self) -> usize {
        self.format.gguf_row_bytes(self.shape.iter().product())
    }
}

impl StoredTensor {
    pub fn new(
        file: &Arc<SourceFile>,
        offset: u64,
        shape: Vec<usize>,
        format: BlockFormat,
    ) -> Result<Self, String> {
        let (count, depth) = (checked_len(&shape)?, shape.last().copied().unwrap_or(1));
        if format.is_quantized() && !depth.is_multiple_of(format.block_len()) {
            return Err(format!("its rows of {depth} do not fill blocks of {format:?}"));
        }
        let len = format.gguf_row_bytes(count) as u64;
        if offset.saturating_add(len) > file.len {
            return Err("the file ends before it does; download the file again".into());
        }
        Ok(Self { file: file.clone(), offset, len, shape, format })
    }

    /// All values of a tensor of floats.
    pub fn floats(&self) -> Result<Vec<f32>, Error> {
        let mut values = vec![0.0; self.shape.iter().product()];
        widen(self.format, &self.file.read(self.offset, self.len as usize)?, &mut values);
        Ok(values)
    }

    /// Whether both have the same format, shape and bytes.
    pub fn equals(&self, other: &Self) -> Result<bool, Error> {
        if (self.format, &self.shape) != (other.format, &other.shape) {
            return Ok(false);
        }
        for start in (0..self.len).step_by(PIECE_BYTES) {
            let len = PIECE_BYTES.min((self.len - start) as usize);
            let read = |tensor: &Self| tensor.file.read(tensor.offset + start, len);
            if read(self)? != read(other)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

/// The tensors of one file in the order of their offsets. No two may overlap.
pub(super) fn in_order<'a>(
    tensors: &'a Tensors,
    file: &Arc<SourceFile>,
) -> Result<Vec<(&'a String, &'a StoredTensor)>, String> {
    let mut own = Vec::from_iter(tensors.iter().filter(|(_, it)| Arc::ptr_eq(&it.file, file)));
    own.sort_by_key(|(_, tensor)| (tensor.offset, tensor.len));
    match own.windows(2).find(|pair| pair[0].1.offset + pair[0].1.len > pair[1].1.offset) {
        Some(pair) => Err(about(pair[0].0, "it overlaps the next one; the file is damaged")),
        None => Ok(own),
    }
}

/// A message about the tensor `name`.
pub(super) fn about(name: &str, problem: impl std::fmt::Display) -> String {
    format!("tensor {:?}: {problem}", shortened(name))
}

impl Matrix {
    pub fn file(&self) -> &SourceFile {
        &self.source.file
    }

    /// Passes each panel to `sink`.
    pub fn write(&self, sink: &mut dyn FnMut(&[u8]) -> Result<(), Error>) -> Result<(), Error> {
        let (Self { source, format, .. }, path) = (self, &self.source.file.path);
        let (rows, depth, file) = (source.shape[0], source.shape[1], source.file.cursor()?);
        let row_bytes = source.format.gguf_row_bytes(depth);
        let (mut slab, mut panel) = (Vec::new(), vec![0; format.panel_bytes(depth)]);
        let (mut values, mut encoded) = (vec![0.0; depth], vec![0; format.gguf_row_bytes(depth)]);
        for first in (0..rows).step_by(BlockFormat::PANEL_ROWS) {
            slab.resize(BlockFormat::PANEL_ROWS.min(rows - first) * row_bytes, 0);
            file.read_exact_at(&mut slab, source.offset + (first * row_bytes) as u64)
                .map_err(cloister_vault::Error::io("read", path))?;
            panel.fill(0);
            for (row, bytes) in slab.chunks(row_bytes).enumerate() {
                if *format == source.format {
                    format.pack_row(bytes, row, &mut panel);
                    continue;
                }
                widen(source.format, bytes, &mut values);
                quantize::encode(*format, &values, &mut encoded)
                    .map_err(|problem| Error::invalid(path, about(&self.name, problem)))?;
                format.pack_row(&encoded, row, &mut panel);
            }
            sink(&panel)?;
        }
        Ok(())
    }
}

/// Decodes floats of any width.
fn widen(format: BlockFormat, bytes: &[u8], values: &mut [f32]) {
    let (values, halves) = (values.iter_mut(), bytes.as_chunks().0);
    match format {
        BlockFormat::F16 => {
            values.zip(halves).for_each(|(x, b)| *x = f16::from_le_bytes(*b).into())
        }
        BlockFormat::BF16 => {
            values.zip(halves).for_each(|(x, b)| *x = bf16::from_le_bytes(*b).into())
        }
        _ => values.zip(bytes.as_chunks().0).for_each(|(x, b)| *x = f32::from_le_bytes(*b)),
    }
}

/// Rounds `values` to floats of any width.
pub(super) fn narrow(format: BlockFormat, values: &[f32], bytes: &mut [u8]) {
    for (&value, bytes) in values.iter().zip(bytes.chunks_mut(format.bits() / 8)) {
        match format {
            BlockFormat::F16 => bytes.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            BlockFormat::BF16 => bytes.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
            _ => bytes.copy_from_slice(&value.to_le_bytes()),
        }
    }
}
