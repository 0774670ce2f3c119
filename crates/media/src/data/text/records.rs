//! The records of a file of texts: JSON lines, or the rows of a table under their columns' names.

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use cloister_text::is_padding;
use cloister_vault::cancel;
use serde_json::{Map, Value};

use crate::Error;
use crate::data::classes::key;
use crate::data::unreadable;
use crate::table::Layout;
use crate::table::header::Preamble;
use crate::table::rows::{Lines, Row, TableFile};

/// A table's header must be among this many of its first rows.
const MAX_TITLE_ROWS: usize = 20;

/// One example's fields, under the [`key`] of each name.
pub(super) type Record = Map<String, Value>;

pub(super) enum Records {
    Json { path: PathBuf, skipped: Vec<u64> },
    Table { source: TableFile, start: Preamble, names: Vec<String> },
}

impl Records {
    /// A table's header is its first row that has one of the `known` names. Without a header, a
    /// column's name is its number.
    pub fn open(path: &Path, layout: &Layout, known: &[String]) -> Result<Self, Error> {
        let skipped = layout.skip_lines.clone();
        let mut first = Vec::new();
        let mut lines = BufReader::new(Lines::open(path, &skipped)?);
        while is_blank(&String::from_utf8_lossy(&first)) {
            first.clear();
            if lines.read_until(b'\n', &mut first).map_err(|error| unreadable(path, error))? == 0 {
                return Err(Error::invalid(path, "it has no examples"));
            }
        }
        if first.starts_with(b"PAR1") {
            let problem = "it is a Parquet file; save it as JSON lines, with `to_json` of datasets";
            return Err(Error::invalid(path, problem));
        }
        if starts_json(&first) || is_named_json(path) {
            return Ok(Self::Json { path: path.into(), skipped });
        }
        let mut source = TableFile::open(path, &skipped)?;
        let is_header = |row: &Row| row.cells.iter().any(|cell| known.contains(&key(cell)));
        // Texts are full of spaces and commas, so the header is a better sign than the rows are.
        let detected = Some(source.delimiter).filter(|&it| it != b' ');
        for delimiter in detected.into_iter().chain(*b",\t;|") {
            source.delimiter = delimiter;
            let rows = source.sample()?;
            let found = match layout.header {
                Some(false) => rows.first().map(|_| 0),
                _ => rows.iter().take(MAX_TITLE_ROWS).position(is_header),
            };
            let Some(at) = found else { continue };
            let (width, has_header) = (rows[at].cells.len(), layout.header != Some(false));
            let names = match has_header {
                true => Vec::from_iter(rows[at].cells.iter().map(|cell| key(cell))),
                false => Vec::from_iter((1..=width).map(|number| number.to_string())),
            };
            let is_twice = |name: &&String| names.iter().filter(|own| own == name).count() > 1;
            if let Some(name) = known.iter().find(is_twice) {
                let problem = format!("two columns are called {name:?}; rename one");
                return Err(source.invalid(rows[at].line, problem));
            }
            let start = Preamble {
                width,
                header: None,
                ignored: rows[..at].iter().map(|row| row.line).collect(),
                first_line: rows[at].line + u64::from(has_header),
                empty: Vec::new(),
            };
            check_quotes(&source, &skipped, start.first_line)?;
            return Ok(Self::Table { source, start, names });
        }
        Err(Error::invalid(
            path,
            "it is neither JSON lines nor a table with a column \"text\" or \"prompt\"; name the \
             column with --text, or give its number with --text and --no-header",
        ))
    }

    /// Calls `take` with each record and the number of its line.
    pub fn each(
        &self,
        mut take: impl FnMut(u64, Record) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (path, skipped) = match self {
            Self::Json { path, skipped } => (path, skipped),
            Self::Table { source, start, names } => {
                return source.each_row(start, |rows| {
                    let field =
                        |(at, name): (usize, &String)| Ok((name.clone(), rows.cell(at)?.into()));
                    take(
                        rows.line,
                        names.iter().enumerate().map(field).collect::<Result<_, Error>>()?,
                    )
                });
            }
        };
        for (number, line) in (1..).zip(BufReader::new(Lines::open(path, skipped)?).split(b'\n')) {
            let line = cancel::check().and(line).map_err(|error| unreadable(path, error))?;
            let line = str::from_utf8(&line)
                .map_err(|_| self.invalid(number, "it is not UTF-8; save the file as UTF-8"))?;
            if !is_blank(line) {
                take(number, parse(line).map_err(|problem| self.invalid(number, problem))?)?;
            }
        }
        Ok(())
    }

    pub fn invalid(&self, line: u64, problem: impl std::fmt::Display) -> Error {
        let (Self::Json { path, .. } | Self::Table { source: TableFile { path, .. }, .. }) = self;
        Error::invalid(path, format!("line {line}: {problem}"))
    }
}

/// Refuses a cell that goes on after its closing quotation mark. Some TSV files quote nothing, and
/// a text that begins with such a mark would lose it, or swallow the examples below it.
fn check_quotes(source: &TableFile, skipped: &[u64], first_line: u64) -> Result<(), Error> {
    enum Place {
        Start,
        Bare,
        Quoted,
        Closed,
    }
    let (mut place, mut line, mut opened) = (Place::Start, 1, 0);
    for byte in BufReader::new(Lines::open(&source.path, skipped)?).bytes() {
        let byte = byte.map_err(|error| unreadable(&source.path, error))?;
        line += u64::from(byte == b'\n');
        place = match (place, byte) {
            (Place::Start, b'"') => {
                opened = line;
                Place::Quoted
            }
            (Place::Quoted, b'"') => Place::Closed,
            (Place::Quoted, _) | (Place::Closed, b'"') => Place::Quoted,
            _ if byte == source.delimiter || byte == b'\n' => Place::Start,
            (Place::Closed, _) if byte.is_ascii_graphic() && opened >= first_line => {
                let problem = "a cell starts with a quotation mark, and goes on after the next; \
                               put the cell in quotation marks and double those inside it, or save \
                               the texts as JSON lines";
                return Err(source.invalid(opened, problem));
            }
            (Place::Closed, _) if opened >= first_line => Place::Closed,
            _ => Place::Bare,
        };
    }
    Ok(())
}

/// Whether a file that starts with these bytes has JSON objects, or a list of them.
pub(in crate::data) fn starts_json(start: &[u8]) -> bool {
    let text = String::from_utf8_lossy(start);
    let mut marks = text.chars().filter(|&character| !is_padding(character));
    matches!(
        [marks.next(), marks.next()],
        [Some('{'), Some('"') | None] | [Some('['), Some('{') | None]
    )
}

fn is_named_json(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    [".jsonl", ".ndjson", ".json"].iter().any(|it| name.trim_end_matches(".gz").ends_with(it))
}

/// A Markdown fence counts as blank, as it does in a table.
fn is_blank(line: &str) -> bool {
    let line = line.trim_matches(is_padding);
    line.is_empty() || line.starts_with("```")
}

fn parse(line: &str) -> Result<Record, String> {
    let line = line.trim_matches(is_padding);
    let fields = match serde_json::from_str::<Record>(line) {
        Ok(fields) => fields,
        Err(_) if line.starts_with('[') => {
            return Err(
                "it starts a list; write one object on each line, as `jq -c '.[]'` does".into()
            );
        }
        Err(error) if error.is_eof() => {
            return Err(
                "its JSON is cut short; write each object on one line, as `jq -c .` does".into()
            );
        }
        Err(error) => {
            let problem = error.to_string();
            let problem = problem.split(" at line ").next().unwrap_or_default();
            return Err(format!(
                "it is not a JSON object: {problem:.80}, at column {}",
                error.column()
            ));
        }
    };
    let mut record = Record::new();
    // A table that was saved as JSON has `null` in the fields that an example lacks.
    for (name, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
        if record.insert(key(&name), value).is_some() {
            return Err(format!("two of its fields are called {:?}; rename one", key(&name)));
        }
    }
    Ok(record)
}
