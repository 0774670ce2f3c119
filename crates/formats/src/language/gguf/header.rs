//! The header of a GGUF file.
//!
//! ```text
//! "GGUF"  version  tensor count  key count  (key, type, value)…  (name, shape, type, offset)…  data
//! ```

use std::collections::HashMap;
use std::io::{BufReader, Read};
use std::ops::Range;
use std::sync::Arc;

use cloister_graph::BlockFormat;
use cloister_vault::Cursor;
use serde_json::{Map, Value};

use crate::imported::SourceFile;
use crate::language::config::shortened;
use crate::language::tensor::{StoredTensor, TensorInfo, Tensors, about, in_order};
use crate::language::{Config, Refusal};

const MAX_BYTES: u64 = 64 << 20;
/// The most keys, and the most tensors.
const MAX_ENTRIES: u64 = 100_000;
const MAX_LIST_LEN: u64 = 1 << 21;
const TEXT: u32 = 8;
const LIST: u32 = 9;

pub(in crate::language) struct Header {
    /// Every key. A list's value here is only a description of it.
    pub metadata: Config,
    lists: HashMap<String, List>,
    tensors: Vec<ListedTensor>,
    /// Where the list of tensors starts.
    metadata_end: usize,
    bytes: Vec<u8>,
}

struct List {
    kind: u32,
    range: Range<usize>,
}

struct ListedTensor {
    name: String,
    shape: Vec<usize>,
    kind: u32,
    offset: u64,
}

/// Reads a file from its start, and keeps what it has read.
struct Parser<'a> {
    file: &'a SourceFile,
    reader: BufReader<Cursor>,
    bytes: Vec<u8>,
}

impl Header {
    pub fn read(file: &SourceFile) -> Result<Self, Refusal> {
        let mut parser = Parser { file, reader: BufReader::new(file.cursor()?), bytes: Vec::new() };
        parser.take(4)?;
        match parser.u32()? {
            2 | 3 => {}
            version if version.swap_bytes() <= 3 => {
                return Err("it is big-endian; convert it with gguf-convert-endian".into());
            }
            version => {
                return Err(format!("it is GGUF version {version}; Cloister reads 2 and 3").into());
            }
        }
        let tensor_count = parser.count(MAX_ENTRIES, "tensors")?;
        let (mut metadata, mut lists) = (Map::new(), HashMap::new());
        for _ in 0..parser.count(MAX_ENTRIES, "keys")? {
            let key = parser.text()?;
            let value = match parser.u32()? {
                TEXT => parser.text()?.into(),
                LIST => {
                    lists.insert(key.clone(), parser.list()?);
                    "a list".into()
                }
                kind => scalar(kind, parser.take(size(kind)?)?),
            };
            if metadata.insert(key.clone(), value).is_some() {
                return Err(format!("it has the key {:?} twice", shortened(&key)).into());
            }
        }
        let metadata_end = parser.bytes.len();
        let tensors = (0..tensor_count).map(|_| parser.tensor()).collect::<Result<_, _>>()?;
        Ok(Self {
            metadata: Config::new(metadata, ""),
            lists,
            tensors,
            metadata_end,
            bytes: parser.bytes,
        })
    }

    /// The keys that start with `prefix` and a dot, without those.
    pub fn section(&self, prefix: &str) -> Config {
        let prefix = format!("{prefix}.");
        let own = self.metadata.entries.iter().filter_map(|(key, value)| {
            Some((key.strip_prefix(&prefix)?.to_owned(), value.clone()))
        });
        Config::new(own.collect(), prefix)
    }

    /// A list of strings.
    pub fn texts(&self, key: &str) -> Result<Vec<&str>, String> {
        let list = self.lists.get(key).filter(|list| list.kind == TEXT);
        let list = list.ok_or_else(|| format!("{key} is missing, or is not a list of strings"))?;
        let (mut rest, mut texts) = (&self.bytes[list.range.clone()], Vec::new());
        while let Some((len, after)) = rest.split_first_chunk() {
            let text;
            (text, rest) = after.split_at(u64::from_le_bytes(*len) as usize);
            let wrong = |_| format!("entry {} of {key} is not UTF-8", texts.len());
            texts.push(str::from_utf8(text).map_err(wrong)?);
        }
        Ok(texts)
    }

    /// A list of `len` numbers or flags, if the key is a list.
    pub fn numbers(&self, key: &str, len: usize) -> Result<Option<Vec<f64>>, String> {
        let Some(&List { kind, ref range }) = self.lists.get(key) else { return Ok(None) };
        let size =
            size(kind).ok().map(|size| size as usize).filter(|size| size * len == range.len());
        let size = size.ok_or_else(|| format!("{key} is not a list of {len} numbers"))?;
        let number = |bytes| match scalar(kind, bytes) {
            Value::Bool(flag) => f64::from(flag),
            other => other.as_f64().unwrap_or(f64::NEG_INFINITY),
        };
        Ok(Some(self.bytes[range.clone()].chunks(size).map(number).collect()))
    }

    /// Finds each tensor in the file.
    pub fn tensors(&self, file: &Arc<SourceFile>) -> Result<Tensors, String> {
        let alignment = self.alignment()?;
        let (start, mut tensors) =
            (self.bytes.len().next_multiple_of(alignment) as u64, Tensors::new());
        for ListedTensor { name, shape, kind, offset } in &self.tensors {
            let tensor = format(*kind).and_then(|format| {
                StoredTensor::new(file, start.saturating_add(*offset), shape.clone(), format)
            });
            let tensor = tensor.map_err(|problem| about(name, problem))?;
            if tensors.insert(name.clone(), tensor).is_some() {
                return Err(about(name, "it is there twice; the file is damaged"));
            }
        }
        in_order(&tensors, file)?;
        Ok(tensors)
    }

    /// The header of a file with the same metadata, in which as many other `tensors` follow in
    /// their order. Each is padded to the alignment that is returned too.
    pub fn with_tensors(&self, tensors: &[TensorInfo]) -> Result<(Vec<u8>, usize), String> {
        let (mut bytes, alignment) = (self.bytes[..self.metadata_end].to_vec(), self.alignment()?);
        let mut offset = 0;
        for tensor @ TensorInfo { name, shape, .. } in tensors {
            let kind = (0..).find(|&kind| format(kind) == Ok(tensor.format));
            bytes.extend((name.len() as u64).to_le_bytes().into_iter().chain(name.bytes()));
            bytes.extend((shape.len() as u32).to_le_bytes());
            bytes.extend(shape.iter().rev().flat_map(|&len| (len as u64).to_le_bytes()));
            bytes.extend(kind.expect("GGUF has every format").to_le_bytes());
            bytes.extend((offset as u64).to_le_bytes());
            offset += tensor.byte_len().next_multiple_of(alignment);
        }
        bytes.resize(bytes.len().next_multiple_of(alignment), 0);
        Ok((bytes, alignment))
    }

    fn alignment(&self) -> Result<usize, String> {
        Ok(self.metadata.count("general.alignment", 1 << 20)?.unwrap_or(32))
    }
}

impl Parser<'_> {
    fn take(&mut self, len: u64) -> Result<&[u8], Refusal> {
        let (start, end) = (self.bytes.len(), len.saturating_add(self.bytes.len() as u64));
        if end > self.file.len {
            return Err("it ends within its GGUF header; download it again".into());
        } else if end > MAX_BYTES {
            return Err(format!("its GGUF header is over {} MiB", MAX_BYTES >> 20).into());
        }
        self.bytes.resize(end as usize, 0);
        let read = self.reader.read_exact(&mut self.bytes[start..]);
        read.map_err(cloister_vault::Error::io("read", &self.file.path))?;
        Ok(&self.bytes[start..])
    }

    fn u32(&mut self) -> Result<u32, Refusal> {
        Ok(u32::from_le_bytes(self.take(4)?.as_chunks().0[0]))
    }

    fn u64(&mut self) -> Result<u64, Refusal> {
        Ok(u64::from_le_bytes(self.take(8)?.as_chunks().0[0]))
    }

    fn count(&mut self, most: u64, what: &str) -> Result<u64, Refusal> {
        match self.u64()? {
            count if count <= most => Ok(count),
            count => {
                Err(format!("its GGUF header claims {count} {what}; the limit is {most}").into())
            }
        }
    }

    fn string(&mut self) -> Result<&[u8], Refusal> {
        let len = self.u64()?;
        self.take(len)
    }

    fn text(&mut self) -> Result<String, Refusal> {
        Ok(String::from_utf8_lossy(self.string()?).into_owned())
    }

    fn list(&mut self) -> Result<List, Refusal> {
        let (kind, count) = (self.u32()?, self.count(MAX_LIST_LEN, "entries in a list")?);
        let start = self.bytes.len();
        match kind {
            TEXT => (0..count).try_for_each(|_| self.string().map(drop))?,
            LIST => {
                return Err(
                    "its GGUF header has a list of lists, which llama.cpp does not read either"
                        .into(),
                );
            }
            _ => _ = self.take(count * size(kind)?)?,
        }
        Ok(List { kind, range: start..self.bytes.len() })
    }

    fn tensor(&mut self) -> Result<ListedTensor, Refusal> {
        let (name, rank) = (self.text()?, self.u32()?);
        if rank > 4 {
            return Err(about(&name, format!("it claims {rank} axes; the file is damaged")).into());
        }
        // GGUF lists the innermost axis first.
        let lens = self.take(8 * u64::from(rank))?.as_chunks().0.iter().rev();
        let shape = lens.map(|&len| u64::from_le_bytes(len) as usize).collect();
        Ok(ListedTensor { name, shape, kind: self.u32()?, offset: self.u64()? })
    }
}

/// The bytes of a number or a flag.
fn size(kind: u32) -> Result<u64, String> {
    match kind {
        0 | 1 | 7 => Ok(1),
        2 | 3 => Ok(2),
        4..=6 => Ok(4),
        10..=12 => Ok(8),
        _ => Err(format!("its GGUF header has a value of the unknown type {kind}; it is damaged")),
    }
}

fn scalar(kind: u32, bytes: &[u8]) -> Value {
    let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
    let (spare, real) = (64 - 8 * bytes.len(), |number: f64| match number.is_finite() {
        true => number.into(),
        false => number.to_string().into(),
    });
    match kind {
        1 | 3 | 5 | 11 => ((bits << spare) as i64 >> spare).into(),
        6 => real(f32::from_bits(bits as u32).into()),
        7 => (bits != 0).into(),
        12 => real(f64::from_bits(bits)),
        _ => bits.into(),
    }
}

fn format(kind: u32) -> Result<BlockFormat, String> {
    let name = match kind {
        0 => return Ok(BlockFormat::F32),
        1 => return Ok(BlockFormat::F16),
        2 => return Ok(BlockFormat::Q4_0),
        3 => return Ok(BlockFormat::Q4_1),
        6 => return Ok(BlockFormat::Q5_0),
        7 => return Ok(BlockFormat::Q5_1),
        8 => return Ok(BlockFormat::Q8_0),
        12 => return Ok(BlockFormat::Q4_K),
        13 => return Ok(BlockFormat::Q5_K),
        14 => return Ok(BlockFormat::Q6_K),
        30 => return Ok(BlockFormat::BF16),
        10 => "Q2_K",
        11 => "Q3_K",
        16 => "IQ2_XXS",
        17 => "IQ2_XS",
        18 => "IQ3_XXS",
        19 => "IQ1_S",
        20 => "IQ4_NL",
        21 => "IQ3_S",
        22 => "IQ2_S",
        23 => "IQ4_XS",
        29 => "IQ1_M",
        34 => "TQ1_0",
        35 => "TQ2_0",
        39 => "MXFP4",
        _ => &format!("number {kind}"),
    };
    let known = BlockFormat::ALL.map(|format| format!("{format:?}")).join(", ");
    Err(format!(
        "its type is {name}, and Cloister reads only {known}; get the model in Q4_K_M or Q8_0"
    ))
}
