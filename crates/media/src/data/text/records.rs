//! The records of a file of texts: JSON lines, plain lines, or the rows of a table under their
//! columns' names.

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
    Lines { path: PathBuf, skipped: Vec<u64>, is_json: bool },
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
        if starts_json(&first) || has_ending(path, &[".jsonl", ".ndjson", ".json"]) {
            return Ok(Self::Lines { path: path.into(), skipped, is_json: true });
        }
        let has_header = String::from_utf8_lossy(&first)
            .split([',', '\t', ';', '|'])
            .any(|cell| known.contains(&key(cell.trim_matches(|it| it == '"' || is_padding(it)))));
        if has_ending(path, &[".txt"]) && layout.header.is_none() && !has_header {
            return Ok(Self::Lines { path: path.into(), skipped, is_json: false });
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
             column with --text, or give its number with --text and --no-header. If each line is one \
             text, let the name end in .txt",
        ))
    }

    /// Calls `take` with each record and the number of its line.
    pub fn each(
        &self,
        mut take: impl FnMut(u64, Record) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (path, skipped, is_json) = match self {
            Self::Lines { path, skipped, is_json } => (path, skipped, *is_json),
            Self::Table { source, start, names } => {
                return source.each_row(start, |rows| {
                    let field =
                        |(at, name): (usize, &String)| Ok((name.clone(), rows.cell(at)?.into()));
                    let record: Record =
                        names.iter().enumerate().map(field).collect::<Result<_, Error>>()?;
                    // Files that were joined each have the header.
                    let is_name = |(name, cell): (&String, &Value)| {
                        cell.as_str().is_some_and(|it| key(it) == *name)
                    };
                    if record.iter().all(is_name) { Ok(()) } else { take(rows.line, record) }
                });
            }
        };
        for (number, line) in (1..).zip(BufReader::new(Lines::open(path, skipped)?).split(b'\n')) {
            let line = cancel::check().and(line).map_err(|error| unreadable(path, error))?;
            let line = str::from_utf8(&line)
                .map_err(|_| self.invalid(number, "it is not UTF-8; save the file as UTF-8"))?;
            if !is_json && !line.trim_matches(is_padding).is_empty() {
                take(
                    number,
                    Record::from_iter([("text".into(), line.trim_matches(is_padding).into())]),
                )?;
            } else if is_json && !is_blank(line) {
                take(number, parse(line).map_err(|problem| self.invalid(number, problem))?)?;
            }
        }
        Ok(())
    }

    pub fn invalid(&self, line: u64, problem: impl std::fmt::Display) -> Error {
        let (Self::Lines { path, .. } | Self::Table { source: TableFile { path, .. }, .. }) = self;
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

fn has_ending(path: &Path, endings: &[&str]) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    endings.iter().any(|it| name.trim_end_matches(".gz").ends_with(it))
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
