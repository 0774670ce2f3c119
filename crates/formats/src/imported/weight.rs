//! A constant whose bytes are read only when they are needed.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use cloister_graph::{
    BlockFormat, Constant, DType, Data, Layout, Tensor, checked_len, splitmix64, strides,
};
use cloister_vault::{Blob, Cursor, Reader};

use crate::Error;
#[cfg(feature = "files")]
use crate::language::Matrix;

#[derive(Clone)]
pub(crate) struct Weight {
    pub dtype: DType,
    pub shape: Vec<usize>,
    content: WeightData,
    /// A factor for each entry of the first axis. Only a `float32` weight can have these.
    scale: Option<Arc<[f64]>>,
}

#[derive(Clone)]
pub(crate) enum WeightData {
    Memory(Bytes),
    File {
        source_file: Arc<SourceFile>,
        offset: u64,
        len: u64,
    },
    /// Another weight, with its axes in this order.
    Transposed(Arc<Weight>, Vec<usize>),
    /// The bytes of another weight from this offset on.
    Part(Arc<Weight>, usize),
    /// A placeholder for the weights of a model that is only planned.
    #[cfg(feature = "files")]
    Zeros,
    /// Random values, uniform between `-bound` and `bound`.
    Random {
        seed: u64,
        bound: f32,
    },
    Sealed(Arc<Reader>, Arc<Constant>),
    /// A language model's matrix, which is only ever written in blocks.
    #[cfg(feature = "files")]
    Matrix(Arc<Matrix>),
}

/// A file of weights. It is opened for each read: a model may have more files than a process may
/// hold open.
pub(crate) struct SourceFile {
    pub path: PathBuf,
    /// The path as the model names it, before any link is resolved.
    named: PathBuf,
    pub len: u64,
    /// The content, if it is not on this machine's disk. `path` is then only a name.
    blob: Option<Arc<dyn Blob>>,
}

impl SourceFile {
    pub fn open(path: &Path) -> Result<Arc<Self>, Error> {
        Self::open_as(path, path)
    }

    /// Opens `path`, to which the path `named` leads.
    pub fn open_as(path: &Path, named: &Path) -> Result<Arc<Self>, Error> {
        let file = cloister_vault::open_regular(path)?;
        let len = file.metadata().map_err(cloister_vault::Error::io("read", path))?.len();
        Ok(Arc::new(Self { path: path.to_owned(), named: named.to_owned(), len, blob: None }))
    }

    pub fn of(blob: Arc<dyn Blob>, path: &Path) -> Result<Arc<Self>, Error> {
        let len = blob.status().map_err(cloister_vault::Error::io("read", path))?.len;
        Ok(Arc::new(Self { path: path.to_owned(), named: path.to_owned(), len, blob: Some(blob) }))
    }

    pub fn is_on_disk(&self) -> bool {
        self.blob.is_none()
    }

    /// Reads `len` bytes from `offset` on.
    #[cfg(feature = "files")]
    pub fn read(&self, offset: u64, len: usize) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; len];
        let read = self.cursor()?.read_exact_at(&mut bytes, offset);
        read.map_err(cloister_vault::Error::io("read", &self.path))?;
        Ok(bytes)
    }

    pub fn cursor(&self) -> Result<Cursor, Error> {
        Ok(Cursor::new(match &self.blob {
            Some(blob) => blob.clone(),
            None => Arc::new(cloister_vault::open_regular(&self.path)?),
        }))
    }
}

impl Weight {
    pub fn new(dtype: DType, shape: Vec<usize>, content: WeightData) -> Result<Self, String> {
        let expected = (checked_len(&shape)? * dtype.size()) as u64;
        let found = match &content {
            WeightData::Memory(bytes) => bytes.len() as u64,
            WeightData::File { source_file, offset, len } => {
                source_file.len.saturating_sub(*offset).min(*len)
            }
            _ => expected,
        };
        if found != expected {
            return Err(format!("{dtype} {shape:?} takes {expected} bytes, but it has {found}"));
        }
        Ok(Self { dtype, shape, content, scale: None })
    }

    /// Makes a randomly initialised weight. Each `stream` of a seed gives different values.
    pub fn random(
        shape: Vec<usize>,
        (seed, stream): (u64, u64),
        bound: f64,
    ) -> Result<Self, String> {
        let seed = splitmix64(splitmix64(seed, 2), stream);
        Self::new(DType::Float32, shape, WeightData::Random { seed, bound: bound as f32 })
    }

    pub fn scaled(self, mut scale: Vec<f64>) -> Self {
        assert_eq!(self.dtype, DType::Float32);
        let earlier = self.scale.iter().flat_map(|scale| scale.iter());
        scale.iter_mut().zip(earlier).for_each(|(factor, earlier)| *factor *= earlier);
        Self { scale: Some(scale.into()), ..self }
    }

    /// Axis `i` of the result is axis `order[i]`.
    pub fn transposed(self, order: &[usize]) -> Self {
        let shape = order.iter().map(|&axis| self.shape[axis]).collect();
        if order.iter().filter(|&&axis| self.shape[axis] != 1).is_sorted() && self.scale.is_none() {
            return Self { shape, ..self };
        }
        Self {
            dtype: self.dtype,
            shape,
            scale: None,
            content: WeightData::Transposed(Arc::new(self), order.to_vec()),
        }
    }

    /// The same elements under a shape of the same length.
    pub fn reshaped(self, shape: Vec<usize>) -> Self {
        assert!(
            self.scale.is_none()
                && shape.iter().product::<usize>() == self.shape.iter().product::<usize>()
        );
        Self { shape, ..self }
    }

    /// The entry `index` of the first axis, which keeps a length of one.
    pub fn entry(&self, index: usize) -> Self {
        let content =
            WeightData::Part(Arc::new(self.clone()), self.byte_len() / self.shape[0] * index);
        Self { dtype: self.dtype, shape: [&[1], &self.shape[1..]].concat(), content, scale: None }
    }

    pub fn file(&self) -> Option<&Path> {
        match &self.content {
            WeightData::File { source_file, .. } => Some(&source_file.named),
            WeightData::Transposed(source, _) | WeightData::Part(source, _) => source.file(),
            #[cfg(feature = "files")]
            WeightData::Matrix(matrix) => Some(&matrix.file().named),
            _ => None,
        }
    }

    #[cfg(feature = "files")]
    pub fn matrix(&self) -> Option<&Matrix> {
        if let WeightData::Matrix(matrix) = &self.content { Some(matrix) } else { None }
    }

    /// The format of a language model's matrix.
    pub fn block_format(&self) -> Option<BlockFormat> {
        match &self.content {
            #[cfg(feature = "files")]
            WeightData::Matrix(matrix) => Some(matrix.format),
            WeightData::Sealed(_, constant) => match constant.data {
                Data::Section { layout: Layout::Blocks(format), .. } => Some(format),
                _ => None,
            },
            _ => None,
        }
    }

    /// The section of a sealed file that already has it, unchanged, in `layout`.
    pub fn section_in(&self, layout: Layout) -> Option<(&Reader, usize)> {
        let WeightData::Sealed(reader, constant) = &self.content else { return None };
        let Data::Section { index, layout: own } = constant.data else { return None };
        (own == layout && constant.shape == self.shape && self.scale.is_none())
            .then_some((&**reader, index))
    }

    pub fn byte_len(&self) -> usize {
        self.shape.iter().product::<usize>() * self.dtype.size()
    }

    pub fn tensor(&self) -> Result<Tensor, Error> {
        let mut tensor = Tensor::zeros(self.dtype, self.shape.clone()).expect("a checked shape");
        self.reader()?(0, tensor.bytes_mut())?;
        Ok(tensor)
    }

    /// Returns a function that fills a buffer with the row-major bytes from an offset on.
    pub fn reader(&self) -> Result<impl Fn(usize, &mut [u8]) -> Result<(), Error>, Error> {
        let read: ReadAt = match &self.content {
            WeightData::Memory(bytes) => Box::new(|start, out| {
                out.copy_from_slice(&bytes[start..][..out.len()]);
                Ok(())
            }),
            WeightData::File { source_file, offset, .. } => {
                let file = source_file.cursor()?;
                Box::new(move |start, out| {
                    let read = file.read_exact_at(out, offset + start as u64);
                    Ok(read.map_err(cloister_vault::Error::io("read", &source_file.path))?)
                })
            }
            WeightData::Transposed(source, order) => transposing(source.tensor()?, order),
            WeightData::Part(source, offset) => {
                let read = source.reader()?;
                Box::new(move |start, out| read(offset + start, out))
            }
            &WeightData::Random { seed, bound } => Box::new(move |start, out| {
                for (value, index) in out.as_chunks_mut().0.iter_mut().zip(start as u64 / 4..) {
                    let uniform = (splitmix64(seed, index) >> 40) as f32 / (1 << 23) as f32;
                    *value = ((uniform - 1.0) * bound).to_le_bytes();
                }
                Ok(())
            }),
            WeightData::Sealed(reader, constant) => {
                let plain = match constant.data {
                    Data::Section { index, layout } => {
                        super::panels::read(reader, index, (constant, layout))?
                    }
                    Data::Inline(ref bytes) => bytes.clone(),
                };
                Box::new(move |start, out| {
                    out.copy_from_slice(&plain[start..][..out.len()]);
                    Ok(())
                })
            }
            #[cfg(feature = "files")]
            WeightData::Matrix(_) => unreachable!("no pass reads the matrices of a family's graph"),
            #[cfg(feature = "files")]
            WeightData::Zeros => Box::new(|_, out| {
                out.fill(0);
                Ok(())
            }),
        };
        Ok(move |start: usize, out: &mut [u8]| {
            read(start, out)?;
            if let Some(scale) = &self.scale {
                let row = self.byte_len() / 4 / scale.len();
                for (value, index) in out.as_chunks_mut().0.iter_mut().zip(start / 4..) {
                    let scaled = f64::from(f32::from_le_bytes(*value)) * scale[index / row];
                    *value = (scaled as f32).to_le_bytes();
                }
            }
            Ok(())
        })
    }
}

type ReadAt<'a> = Box<dyn Fn(usize, &mut [u8]) -> Result<(), Error> + 'a>;

fn transposing(source: Tensor, order: &[usize]) -> ReadAt<'_> {
    Box::new(move |start, out| {
        let (size, shape, bytes) = (source.dtype().size(), source.shape(), source.bytes());
        let strides = strides(shape);
        for (element, mut rest) in out.chunks_mut(size).zip(start / size..) {
            let mut offset = 0;
            for &axis in order.iter().rev() {
                offset += rest % shape[axis] * strides[axis] as usize;
                rest /= shape[axis];
            }
            element.copy_from_slice(&bytes[offset * size..][..size]);
        }
        Ok(())
    })
}

impl From<Tensor> for Weight {
    fn from(tensor: Tensor) -> Self {
        let content = WeightData::Memory(Bytes::copy_from_slice(tensor.bytes()));
        Self { dtype: tensor.dtype(), shape: tensor.shape().to_vec(), content, scale: None }
    }
}
