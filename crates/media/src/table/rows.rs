//! A table's text as rows of cells, each with its line in the file.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use cloister_text::is_padding;
use cloister_vault::cancel;
use csv::{ByteRecord, ReaderBuilder};

use super::header::Preamble;
use crate::Error;
use crate::data::{open, unreadable};

const MAX_LINE_BYTES: usize = 16 << 20;
/// The first rows show how a table is laid out: this many, or this many bytes of them.
const SAMPLE_ROWS: usize = 1000;
const SAMPLE_BYTES: u64 = 256 << 10;
/// At least this many rows are sampled, however long they are.
const MIN_SAMPLE_ROWS: usize = 8;

/// A file, and how to split it.
#[derive(Clone)]
pub(crate) struct TableFile {
    pub path: PathBuf,
    pub delimiter: u8,
    /// The lines that the user has left out.
    skipped: Vec<u64>,
}

pub(crate) struct Rows<'a> {
    source: &'a TableFile,
    reader: csv::Reader<Lines>,
    record: ByteRecord,
    /// The line on which the current row starts, from 1.
    pub line: u64,
}

/// A row from the start of the table, which is kept to detect the header.
pub(crate) struct Row {
    pub line: u64,
    pub cells: Vec<String>,
    /// Whether it started with "# ", which is not in its cells.
    pub is_comment: bool,
}

/// A reader that turns every line ending into one line feed, which is all that the CSV reader
/// counts.
pub(crate) struct Lines {
    text: BufReader<Box<dyn Read>>,
    skipped: Vec<u64>,
    line: u64,
    /// The bytes of the current line that have been read so far.
    len: usize,
    follows_return: bool,
    has_ended: bool,
}

impl TableFile {
    /// Detects the delimiter: the one that splits the most of the first rows into equally many
    /// cells.
    pub fn open(path: &Path, skipped: &[u64]) -> Result<Self, Error> {
        let (mut lines, mut sample) = (BufReader::new(Lines::open(path, skipped)?), Vec::new());
        let mut count = 0;
        while !is_enough(count, sample.len() as u64) {
            let start = sample.len();
            if lines.read_until(b'\n', &mut sample).map_err(|error| unreadable(path, error))? == 0 {
                break;
            }
            if sample[start..].trim_ascii().is_empty() {
                sample.truncate(start);
            } else if count == 0 && sample.contains(&0) {
                return Err(Error::invalid(path, "it is not IDX, NumPy's, or a table in UTF-8"));
            } else {
                count += 1;
            }
        }
        let score = |&delimiter: &u8| {
            let records =
                splitter(delimiter).from_reader(&sample[..]).into_byte_records().flatten();
            let widths = records.filter(|row| !row[0].starts_with(b"# ")).map(|row| row.len());
            let alike = commonest(widths.filter(|&width| width > 1)).map_or(0, |(_, count)| count);
            // Titles, names and classes have spaces too.
            alike * if delimiter == b' ' { 2 } else { 5 }
        };
        let delimiter = match sample[..] {
            // Excel declares the delimiter in a first line like `sep=;`.
            [b's', b'e', b'p', b'=', mark, b'\n', ..] => mark,
            // A tie goes to the last of these, so a single column is not split.
            _ => b" |,;\t".iter().copied().max_by_key(score).expect("there are several"),
        };
        Ok(Self { path: path.into(), delimiter, skipped: skipped.to_vec() })
    }

    pub fn rows(&self) -> Result<Rows<'_>, Error> {
        let reader = splitter(self.delimiter).from_reader(Lines::open(&self.path, &self.skipped)?);
        Ok(Rows { source: self, reader, record: ByteRecord::new(), line: 0 })
    }

    /// Calls `take` for each row from `start.first_line` on, which must have the table's width.
    pub fn each_row(
        &self,
        start: &Preamble,
        mut take: impl FnMut(&Rows) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut rows = self.rows()?;
        while rows.advance()? {
            let (line, width) = (rows.line, start.width);
            if line < start.first_line {
                continue;
            }
            if rows.len() != width {
                return Err(rows.invalid(format!(
                    "it has {} cells, and the table {width}; correct it, or leave it out with --skip-line {line}",
                    rows.len()
                )));
            }
            take(&rows)?;
        }
        Ok(())
    }

    /// The first rows. A cell that is not UTF-8 is refused only where it is used.
    pub fn sample(&self) -> Result<Vec<Row>, Error> {
        let (mut rows, mut sample, mut bytes) = (self.rows()?, Vec::new(), 0);
        while !is_enough(sample.len(), bytes) && rows.advance()? {
            bytes += (rows.record.as_slice().len() + rows.len()) as u64;
            let text = |cell| String::from_utf8_lossy(cell).trim_matches(is_filler).to_owned();
            let mut cells: Vec<String> = rows.record.iter().map(text).collect();
            // NumPy writes its header as a comment.
            let is_comment = if self.delimiter == b' ' && cells[0] == "#" && cells.len() > 1 {
                cells.remove(0);
                true
            } else if let Some(rest) = cells[0].strip_prefix("# ") {
                cells[0] = rest.into();
                true
            } else {
                false
            };
            sample.push(Row { line: rows.line, cells, is_comment });
        }
        Ok(sample)
    }

    pub fn invalid(&self, line: u64, problem: impl std::fmt::Display) -> Error {
        Error::invalid(&self.path, format!("line {line}: {problem}"))
    }
}

impl Rows<'_> {
    /// Moves to the next row that is not blank, Excel's `sep=` or a Markdown fence.
    pub fn advance(&mut self) -> Result<bool, Error> {
        cancel::check().map_err(cloister_vault::Error::io("read", &self.source.path))?;
        let unreadable = |error: csv::Error| unreadable(&self.source.path, error.into());
        while self.reader.read_byte_record(&mut self.record).map_err(unreadable)? {
            // A record's own position is before the blank lines above it, so count from its end.
            let (bytes, is_open) = (self.record.as_slice(), self.reader.get_ref().has_ended);
            let inside = bytes.iter().filter(|&&byte| byte == b'\n').count() as u64;
            let is_first = self.line == 0;
            self.line = self.reader.position().line() - inside - u64::from(!is_open);
            if is_open {
                return Err(self.invalid("a quotation mark is never closed"));
            }
            let is_blank = self
                .record
                .iter()
                .all(|cell| str::from_utf8(cell).is_ok_and(|cell| cell.chars().all(is_filler)));
            let is_markup = (self.len() == 1 && inside == 0 && bytes.starts_with(b"```"))
                || (is_first && bytes == b"sep=");
            if !is_blank && !is_markup {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn len(&self) -> usize {
        self.record.len()
    }

    pub fn cell(&self, column: usize) -> Result<&str, Error> {
        let text = str::from_utf8(&self.record[column])
            .map_err(|_| self.invalid("it is not UTF-8; save the table as UTF-8"))?;
        Ok(text.trim_matches(is_filler))
    }

    pub fn invalid(&self, problem: impl std::fmt::Display) -> Error {
        self.source.invalid(self.line, problem)
    }
}

/// Returns the most frequent value and its count. A tie goes to the least value.
pub(crate) fn commonest(values: impl Iterator<Item = usize>) -> Option<(usize, usize)> {
    let mut counts = HashMap::new();
    values.for_each(|value| *counts.entry(value).or_insert(0) += 1);
    counts.into_iter().max_by_key(|&(value, count)| (count, std::cmp::Reverse(value)))
}

/// Exports of fixed width fill their cells with zeros.
fn is_filler(character: char) -> bool {
    is_padding(character) || character == '\0'
}

fn is_enough(rows: usize, bytes: u64) -> bool {
    rows >= SAMPLE_ROWS || (rows >= MIN_SAMPLE_ROWS && bytes >= SAMPLE_BYTES)
}

fn splitter(delimiter: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(delimiter);
    builder
}

impl Lines {
    pub fn open(path: &Path, skipped: &[u64]) -> Result<Self, Error> {
        let decoder = cloister_text::decode_stream(open(path)?);
        let (text, skipped) = (BufReader::new(Box::new(decoder) as _), skipped.to_vec());
        Ok(Self { text, skipped, line: 1, len: 0, follows_return: false, has_ended: false })
    }
}

impl Read for Lines {
    /// Gives at most one line.
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while !out.is_empty() {
            let text = self.text.fill_buf()?;
            let end = text.iter().position(|byte| matches!(byte, b'\n' | b'\r'));
            let (len, first) = (end.unwrap_or(text.len()).min(out.len()), text.first().copied());
            let follows_return = std::mem::replace(&mut self.follows_return, first == Some(b'\r'));
            out[..len].copy_from_slice(&text[..len]);
            self.text.consume(len.max(first.is_some().into()));
            self.len += len;
            match first {
                None if self.len == 0 => break,
                Some(b'\n') if follows_return => {}
                None | Some(b'\n' | b'\r') => {
                    (out[0], self.line, self.len) = (b'\n', self.line + 1, 0);
                    return Ok(1);
                }
                _ if self.len > MAX_LINE_BYTES => {
                    let most = MAX_LINE_BYTES >> 20;
                    return Err(io::Error::other(format!("line {} is over {most} MiB", self.line)));
                }
                _ if self.skipped.contains(&self.line) => {}
                _ => return Ok(len),
            }
        }
        self.has_ended = !out.is_empty();
        Ok(0)
    }
}
