//! CSV and its relatives. A table is read twice: to check it and take its targets, then to seal it.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use cloister_graph::DType;
use csv::{ByteRecord, ReaderBuilder};

use super::targets::MAX_VALUES;
use super::{Examples, Options, Targets, open, unreadable};
use crate::Error;
use crate::labels::is_padding;

const MAX_LINE_BYTES: u64 = 16 << 20;
/// Without `--target`, a column with one of these names is taken, or else the last.
const TARGET_NAMES: &[&str] = &["label", "labels", "class", "target", "y"];

struct Rows {
    path: PathBuf,
    reader: csv::Reader<Box<dyn Read>>,
    delimiter: u8,
    /// Lines before the reader's first.
    skipped: u64,
    record: ByteRecord,
}

struct Columns {
    /// Empty without a header.
    names: Vec<String>,
    count: usize,
    features: Vec<usize>,
    targets: Vec<usize>,
}

/// Whether a table's points and commas mark decimals, or may mark thousands.
#[derive(Default)]
struct Marks {
    /// The first number with either.
    first: Option<String>,
    /// Whether a number's comma cannot be that of thousands.
    is_sure: bool,
    doubt: Option<Error>,
}

pub(super) fn find(path: &Path, options: &Options) -> Result<Examples, Error> {
    let columns = Columns::choose(path, options)?;
    let (mut numbers, mut texts, mut positions) =
        (Some(Vec::new()), HashMap::<String, u32>::new(), Vec::new());
    let is_single = columns.targets.len() == 1 && !options.regression;
    let (mut has_number, mut first_text) = (false, None);
    columns.each_row(path, |rows, _| {
        for &column in &columns.targets {
            let (text, number) = (rows.cell(column)?, columns.number(rows, column));
            let is_missing =
                ["", "?", "na", "nan", "n/a", "null"].iter().any(|mark| text.eq_ignore_ascii_case(mark));
            match number {
                Ok(number) => {
                    has_number = true;
                    numbers.iter_mut().for_each(|numbers| numbers.push(number));
                }
                Err(_) if is_single && !is_missing => {
                    numbers = None;
                    first_text.get_or_insert_with(|| rows.invalid(format!(
                        "the target {text:?} is text, and others are numbers; mend it, or list all classes with --labels"
                    )));
                }
                Err(error) => return Err(error),
            }
            let known = texts.len() as u32;
            positions.push(if is_single { *texts.entry(text.into()).or_insert(known) } else { 0 });
        }
        if positions.len() > MAX_VALUES {
            Err(rows.invalid("there are too many rows; split the table"))
        } else {
            Ok(())
        }
    })?;
    first_text.filter(|_| has_number && options.labels.is_empty()).map_or(Ok(()), Err)?;
    let targets = numbers
        .map(|numbers| Targets::Numbers(columns.targets.len(), numbers))
        .unwrap_or_else(|| {
            let mut names: Vec<_> = texts.into_iter().collect();
            names.sort_by_key(|&(_, position)| position);
            Targets::Names(names.into_iter().map(|(name, _)| name).collect(), positions)
        });
    let (shape, path) = (vec![columns.features.len()], path.to_owned());
    let names = columns.features.iter().filter_map(|&at| columns.names.get(at).cloned()).collect();
    let read = move |take: &mut dyn FnMut(&[u8]) -> _| {
        columns.each_row(&path, |_, row| take(bytemuck::cast_slice(row)))
    };
    Ok(Examples { dtype: DType::Float32, shape, columns: names, targets, read: Box::new(read) })
}

impl Columns {
    fn choose(path: &Path, options: &Options) -> Result<Self, Error> {
        let mut rows = Rows::open(path)?;
        let mut line = || -> Result<Vec<(String, bool)>, Error> {
            let count = if rows.advance()? { rows.record.len() } else { 0 };
            (0..count)
                .map(|column| {
                    Ok((rows.cell(column)?.to_lowercase(), rows.number(column).is_some()))
                })
                .collect()
        };
        let (first, second) = (line()?, line()?);
        let count = first.len();
        if count < 2 {
            return Err(Error::invalid(
                path,
                "it is not IDX, NumPy's, or a table with a column of values and one of targets",
            ));
        }
        let is_title = |(column, (text, is_number)): (usize, &(String, bool))| {
            let is_named = TARGET_NAMES.contains(&&text[..]) && text != "y";
            !is_number && (is_named || second.get(column).is_none_or(|(_, below)| *below))
        };
        // pandas numbers the columns that have no names.
        let is_numbered = count > 3
            && first[..count - 1]
                .iter()
                .zip(0..)
                .all(|((text, _), number): (_, usize)| *text == number.to_string());
        let ends_in_mark = [&first, &second]
            .iter()
            .all(|line| line.last().is_some_and(|(text, _)| text.is_empty()));
        let has_header = is_numbered || first.iter().enumerate().any(is_title);
        let names: Vec<String> =
            first.into_iter().map(|(text, _)| text).filter(|_| has_header).collect();

        let column = |wanted: &String| {
            let numbered = wanted
                .parse::<usize>()
                .ok()
                .filter(|number| (1..=count).contains(number))
                .map(|number| number - 1);
            names.iter().position(|name| *name == wanted.to_lowercase()).or(numbered).ok_or_else(
                || {
                    let known = if has_header {
                        format!(", or one of {:?}", &names[..count.min(30)])
                    } else {
                        String::new()
                    };
                    Error::invalid(
                        path,
                        format!(
                            "it has no column {wanted:?}; give a number from 1 to {count}{known}"
                        ),
                    )
                },
            )
        };
        let mut unused = options.drop.iter().map(column).collect::<Result<Vec<_>, _>>()?;
        // pandas writes its index under an empty name.
        unused.extend(names.first().filter(|name| name.is_empty()).map(|_| 0));
        unused.extend(ends_in_mark.then_some(count - 1));
        let mut targets = options.target.iter().map(column).collect::<Result<Vec<_>, _>>()?;
        if targets.is_empty() {
            let named = TARGET_NAMES
                .iter()
                .filter_map(|wanted| names.iter().position(|name| name == wanted));
            targets.extend(named.chain((0..count).rev()).find(|column| !unused.contains(column)));
        }
        let features = (0..count)
            .filter(|column| !unused.contains(column) && !targets.contains(column))
            .collect();
        Ok(Self { names, count, features, targets })
    }

    fn each_row(
        &self,
        path: &Path,
        mut take: impl FnMut(&Rows, &[f32]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let (mut rows, mut values, mut marks) = (Rows::open(path)?, Vec::new(), Marks::default());
        if !self.names.is_empty() {
            rows.advance()?;
        }
        while rows.advance()? {
            if rows.record.len() != self.count {
                return Err(rows.invalid(format!(
                    "it has {} cells, and the first line {}; mend it, or remove a title above the table",
                    rows.record.len(),
                    self.count
                )));
            }
            values.clear();
            for &column in &self.features {
                values.push(self.number(&rows, column)?);
            }
            if rows.delimiter != b',' {
                let mut used = self.features.iter().chain(&self.targets);
                used.try_for_each(|&column| marks.note(&rows, column))?;
            }
            take(&rows, &values)?;
        }
        marks.doubt.filter(|_| !marks.is_sure && rows.delimiter != b';').map_or(Ok(()), Err)
    }

    fn number(&self, rows: &Rows, column: usize) -> Result<f32, Error> {
        rows.number(column).ok_or_else(|| {
            let name = self.names.get(column).map_or((column + 1).to_string(), |name| format!("{name:?}"));
            let text: String = String::from_utf8_lossy(&rows.record[column]).chars().take(40).collect();
            rows.invalid(format!("column {name} has {text:?}, which is not a number; mend it, or name the column with --drop or --target"))
        })
    }
}

impl Marks {
    fn note(&mut self, rows: &Rows, column: usize) -> Result<(), Error> {
        let text = rows.cell(column)?;
        if !text.contains(['.', ',']) || rows.number(column).is_none() {
            return Ok(());
        }
        let refuse = |doubt| rows.invalid(format!("{doubt}; save it without marks for thousands"));
        let first = self.first.get_or_insert_with(|| text.into());
        if first.contains(',') != text.contains(',') {
            return Err(refuse(format!("{text:?} has another mark than {first:?}")));
        }
        if let Some((whole, rest)) = text.trim_start_matches(['-', '+']).split_once(',') {
            self.is_sure |= rest.len() != 3 || whole.len() > 3 || whole.starts_with('0');
            self.doubt.get_or_insert_with(|| {
                refuse(format!("{text:?} is a decimal only between semicolons"))
            });
        }
        Ok(())
    }
}

impl Rows {
    fn open(path: &Path) -> Result<Self, Error> {
        let decoder = encoding_rs_io::DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(open(path)?);
        let (mut text, mut start) = (BufReader::new(decoder), Vec::new());
        while start.trim_ascii().is_empty() {
            let room = MAX_LINE_BYTES - start.len() as u64;
            if (&mut text)
                .take(room)
                .read_until(b'\n', &mut start)
                .map_err(|error| unreadable(path, error))?
                == 0
            {
                break;
            }
        }
        if start.contains(&0) {
            return Err(Error::invalid(path, "it is not IDX, NumPy's, or a table in UTF-8"));
        }
        // NumPy writes its header as a comment.
        if start.starts_with(b"# ") {
            start.drain(..2);
        }
        let line = start.trim_ascii().split(|&byte| byte == b'\r').next().unwrap_or_default();
        let is_used = |mark: &u8| {
            line.split(|&byte| byte == b'"').step_by(2).any(|unquoted| unquoted.contains(mark))
        };
        let (delimiter, skipped) = match line {
            // Excel's way to name it.
            [b's', b'e', b'p', b'=', mark] => (*mark, 1),
            _ => (b"\t;,| ".iter().copied().find(is_used).unwrap_or(b','), 0),
        };
        start.retain(|_| skipped == 0);
        let source: Box<dyn Read> = Box::new(Cursor::new(start).chain(text));
        let reader = ReaderBuilder::new()
            .has_headers(false)
            .flexible(true)
            .delimiter(delimiter)
            .from_reader(source);
        Ok(Self { path: path.into(), reader, delimiter, skipped, record: ByteRecord::new() })
    }

    /// To the next row that is not blank.
    fn advance(&mut self) -> Result<bool, Error> {
        while self
            .reader
            .read_byte_record(&mut self.record)
            .map_err(|error| unreadable(&self.path, error.into()))?
        {
            if !self.record.as_slice().trim_ascii().iter().all(|&byte| byte == 0x1a) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn cell(&self, column: usize) -> Result<&str, Error> {
        let text = str::from_utf8(&self.record[column])
            .map_err(|_| self.invalid("it is not UTF-8; save the table as that"))?;
        Ok(text.trim_matches(is_padding))
    }

    fn number(&self, column: usize) -> Option<f32> {
        let text = str::from_utf8(&self.record[column]).ok()?.trim_matches(is_padding);
        let otherwise = || match text {
            "True" | "TRUE" | "true" => Some(1.0),
            "False" | "FALSE" | "false" => Some(0.0),
            // Where commas mark decimals, cells are parted by something else.
            _ => text.replace(',', ".").parse().ok().filter(|_| self.delimiter != b','),
        };
        text.parse().ok().or_else(otherwise).filter(|number: &f32| number.is_finite())
    }

    fn invalid(&self, problem: impl std::fmt::Display) -> Error {
        let line = self.record.position().map_or(0, csv::Position::line) + self.skipped;
        Error::invalid(&self.path, format!("line {line}: {problem}"))
    }
}
