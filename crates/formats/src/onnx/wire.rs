//! Reading an ONNX file while leaving its weights on disk.
//!
//! Only the path from the model to its initializers' raw data is walked here. All other fields
//! are collected as they are and decoded by `prost`.

use std::io::{self, BufReader, ErrorKind, Read};
use std::ops::Range;

use bytes::Bytes;
use cloister_vault::Cursor;
use prost::Message;

use super::MAX_NODES;
use super::messages::{self, GRAPH_INITIALIZER, GRAPH_NODE, MODEL_GRAPH, TENSOR_RAW_DATA};
use crate::Error;
use crate::imported::SourceFile;

pub(super) struct Parsed {
    pub model: messages::Model,
    pub graph: messages::Graph,
    /// The weights, each with the range of its raw data in the file.
    pub initializers: Vec<(messages::Tensor, Option<Range<u64>>)>,
}

struct WireReader {
    file: BufReader<Cursor>,
    position: u64,
}

fn invalid(problem: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, problem.into())
}

pub(super) fn parse(source_file: &SourceFile) -> Result<Parsed, Error> {
    let path = &source_file.path;
    walk(source_file.cursor()?, source_file.len).map_err(|error| match error.kind() {
        ErrorKind::UnexpectedEof => Error::invalid(
            path,
            "it is cut short, or is not an ONNX model; download or export it again",
        ),
        ErrorKind::InvalidData => Error::invalid(path, format!("it is not an ONNX model: {error}")),
        _ => cloister_vault::Error::io("read", path)(error).into(),
    })
}

fn walk(file: Cursor, len: u64) -> io::Result<Parsed> {
    let mut wire = WireReader { file: BufReader::new(file), position: 0 };
    let (mut graph, mut initializers, mut nodes) = (None, Vec::new(), 0);
    let model = wire.message(len, |wire, field, end| {
        if field != MODEL_GRAPH {
            return Ok(false);
        }
        graph = Some(wire.message(end, |wire, field, end| {
            nodes += usize::from(field == GRAPH_NODE);
            if nodes.max(initializers.len()) > MAX_NODES {
                return Err(invalid(format!("it has over {MAX_NODES} nodes or weights")));
            }
            if field == GRAPH_INITIALIZER {
                initializers.push(wire.initializer(end)?);
            }
            Ok(field == GRAPH_INITIALIZER)
        })?);
        Ok(true)
    })?;
    Ok(Parsed { model, graph: graph.ok_or_else(|| invalid("it has no graph"))?, initializers })
}

impl WireReader {
    fn initializer(&mut self, end: u64) -> io::Result<(messages::Tensor, Option<Range<u64>>)> {
        let mut raw = None;
        let tensor = self.message(end, |wire, field, end| {
            if field == TENSOR_RAW_DATA {
                raw = Some(wire.position..end);
                wire.file.seek_relative((end - wire.position) as i64)?;
                wire.position = end;
            }
            Ok(field == TENSOR_RAW_DATA)
        })?;
        Ok((tensor, raw))
    }

    /// Decodes the message that ends at `end`. `take` is offered each field that has a length,
    /// with the field's end, and says whether it has consumed it.
    fn message<M: Message + Default>(
        &mut self,
        end: u64,
        mut take: impl FnMut(&mut Self, u32, u64) -> io::Result<bool>,
    ) -> io::Result<M> {
        let mut kept = Vec::new();
        while self.position < end {
            let start = kept.len();
            let key = self.varint(&mut kept)?;
            let len = match key & 7 {
                _ if key >> 3 == 0 || key >> 32 != 0 => return Err(invalid("a field is unknown")),
                0 => self.varint(&mut kept).map(|_| 0)?,
                1 => 8,
                2 => self.varint(&mut kept)?,
                5 => 4,
                _ => return Err(invalid("a field is unknown")),
            };
            let field_end = self.position.checked_add(len).filter(|&field_end| field_end <= end);
            let field_end = field_end.ok_or(ErrorKind::UnexpectedEof)?;
            if key & 7 == 2 && take(self, (key >> 3) as u32, field_end)? {
                kept.truncate(start);
            } else if self.file.by_ref().take(len).read_to_end(&mut kept)? as u64 != len {
                return Err(ErrorKind::UnexpectedEof.into());
            }
            self.position = field_end;
        }
        M::decode(Bytes::from(kept)).map_err(|error| invalid(error.to_string()))
    }

    /// Reads a varint, and appends its bytes to `kept`.
    fn varint(&mut self, kept: &mut Vec<u8>) -> io::Result<u64> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let mut byte = [0];
            self.file.read_exact(&mut byte)?;
            self.position += 1;
            kept.push(byte[0]);
            value |= u64::from(byte[0] & 0x7f) << shift;
            if byte[0] < 0x80 {
                return Ok(value);
            }
        }
        Err(invalid("a number never ends"))
    }
}
