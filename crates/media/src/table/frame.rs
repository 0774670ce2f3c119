//! The rows that a model is asked about, from a file or a data frame.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::{Path, PathBuf};

use cloister_graph::Labels;

use super::numbers::{DecimalHints, Number};
use super::rows::TableFile;
use super::{DecimalMark, Layout, header, is_missing, shown};
use crate::Error;
use crate::data::classes::strip_invisible;

/// The most bytes of cells in one file, which is held in memory.
const MAX_BYTES: usize = 1 << 30;

/// How to keep pandas from changing categories.
const READ_AS_TEXT: &str = "read the file with dtype=str, keep_default_na=False, or give its path";

/// One column's values.
#[derive(Clone)]
pub enum Cells {
    /// Numbers, of which NaN is a missing one.
    Numbers(Vec<f64>),
    /// Cells as they were written. They may be numbers too.
    Texts(Labels),
}

/// A table in memory.
#[derive(Clone)]
pub struct Frame {
    /// The name of each column, or none if there is no header.
    pub names: Vec<String>,
    /// The columns, which have equally many cells.
    pub columns: Vec<Cells>,
    /// What errors call it.
    pub(super) path: PathBuf,
    /// Each row's line, if it is from a file.
    lines: Vec<u64>,
    decimal: Option<DecimalMark>,
    has_semicolons: bool,
}

impl Cells {
    /// The number of rows.
    pub fn len(&self) -> usize {
        match self {
            Self::Numbers(numbers) => numbers.len(),
            Self::Texts(texts) => texts.len(),
        }
    }

    /// Whether there is no row.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// A cell as text. A missing number is empty.
    pub fn text(&self, row: usize) -> String {
        match self {
            Self::Numbers(numbers) if numbers[row].is_nan() => String::new(),
            // A `float32` has a shorter form than the same number in double precision.
            Self::Numbers(numbers)
                if numbers[row].fract() != 0.0
                    && f64::from(numbers[row] as f32) == numbers[row] =>
            {
                (numbers[row] as f32).to_string()
            }
            Self::Numbers(numbers) => numbers[row].to_string(),
            Self::Texts(texts) => texts.get(row).unwrap_or_default().into(),
        }
    }
}

impl Frame {
    /// Takes the named columns of a data frame.
    pub fn new(columns: Vec<(String, Cells)>) -> Result<Self, Error> {
        let (names, columns): (_, Vec<Cells>) = columns.into_iter().unzip();
        let (path, decimal) = ("the data frame".into(), Some(DecimalMark::Point));
        let frame =
            Self { names, columns, path, lines: Vec::new(), decimal, has_semicolons: false };
        if frame.columns.iter().any(|cells| cells.len() != frame.rows()) {
            return Err(frame.invalid("its columns differ in length"));
        }
        Ok(frame)
    }

    /// Reads a file. A row with one of the `known` names is its header.
    pub fn read(path: &Path, layout: &Layout, known: &[&str]) -> Result<Self, Error> {
        let source = TableFile::open(path, &layout.skip_lines)?;
        let start = header::find(&source, layout.header, known.iter().copied())?;
        let (mut columns, mut lines, mut bytes) =
            (vec![Labels::default(); start.width], Vec::new(), 0);
        source.each_row(&start, |rows| {
            for (at, column) in columns.iter_mut().enumerate() {
                let cell = rows.cell(at)?;
                column.push(cell);
                bytes += cell.len() + size_of::<u32>();
            }
            lines.push(rows.line);
            if bytes > MAX_BYTES {
                return Err(rows.invalid(format!("it is over {} GiB; split it", MAX_BYTES >> 30)));
            }
            Ok(())
        })?;
        let mut names = start.header.map_or(Vec::new(), |row| row.cells);
        // Spreadsheets leave empty columns at the end.
        while columns
            .last()
            .is_some_and(|cells| !cells.is_empty() && cells.iter().all(str::is_empty))
            && names.last().is_some_and(String::is_empty)
        {
            columns.pop();
            names.pop();
        }
        Ok(Self {
            names: names.iter().map(|name| strip_invisible(name)).collect(),
            columns: columns.into_iter().map(Cells::Texts).collect(),
            path: path.into(),
            lines,
            decimal: layout.decimal,
            has_semicolons: source.delimiter == b';',
        })
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.columns.first().map_or(0, Cells::len)
    }

    /// The columns that have names, or all if none has. That leaves out pandas' index.
    pub fn data_columns(&self) -> Vec<usize> {
        let is_index = self.names.len() > 1 && self.names[0].is_empty();
        (usize::from(is_index)..self.columns.len()).collect()
    }

    pub(super) fn invalid(&self, problem: impl std::fmt::Display) -> Error {
        Error::invalid(&self.path, problem)
    }

    /// An error about one cell. `problem` continues "line 3: column "age"".
    pub fn invalid_cell(
        &self,
        [row, column]: [usize; 2],
        problem: impl std::fmt::Display,
    ) -> Error {
        let place =
            self.lines.get(row).map_or(format!("row {}", row + 1), |line| format!("line {line}"));
        self.invalid(format!("{place}: {} {problem}", self.describe(column)))
    }

    pub(super) fn describe(&self, column: usize) -> String {
        self.names
            .get(column)
            .map_or(format!("column {}", column + 1), |it| format!("column {it:?}"))
    }

    /// A column whose categories are `known`. A data frame may have lost their spellings, so a number
    /// in it stands for the one category that has its value, such as `038.9` for 38.9.
    pub(super) fn as_categories(
        &self,
        column: usize,
        known: &Labels,
        notes: &mut Vec<String>,
    ) -> Result<Cow<'_, Cells>, Error> {
        let cells = &self.columns[column];
        if self.lines.is_empty()
            && known.iter().any(|name| name.eq_ignore_ascii_case("none"))
            && (0..cells.len()).any(|row| cells.text(row).is_empty())
        {
            notes.push(format!(
                "{} has missing values, which may be the category \"None\" as pandas reads it; \
                 {READ_AS_TEXT}",
                self.describe(column)
            ));
        }
        let Cells::Numbers(_) = cells else { return Ok(Cow::Borrowed(cells)) };
        let mut spellings = HashMap::<String, Vec<&str>>::new();
        for name in known.iter() {
            if let Ok(number) = name.parse::<f64>() {
                spellings.entry(number.to_string()).or_default().push(name);
            }
        }
        let spelling = |row| {
            let text = cells.text(row);
            match spellings.get(&text).map(Vec::as_slice) {
                Some([first, second, ..]) => Err(self.invalid_cell(
                    [row, column],
                    format!("has {text}, which may be {first:?} or {second:?}; {READ_AS_TEXT}"),
                )),
                Some(&[only]) => Ok(only.to_owned()),
                _ => Ok(text),
            }
        };
        Ok(Cow::Owned(Cells::Texts((0..cells.len()).map(spelling).collect::<Result<_, _>>()?)))
    }

    /// The decimal mark of the numbers in `columns`.
    pub(super) fn decimal_mark(
        &self,
        columns: impl Iterator<Item = usize>,
    ) -> Result<DecimalMark, Error> {
        if let Some(mark) = self.decimal {
            return Ok(mark);
        }
        let mut hints = DecimalHints::default();
        for column in columns {
            let Cells::Texts(texts) = &self.columns[column] else { continue };
            for (text, &line) in texts.iter().zip(&self.lines) {
                Number::parse(text, None).inspect(|number| hints.note(line, text, number));
            }
        }
        let verdict = hints.decide(self.has_semicolons);
        verdict.map_err(|(line, problem)| self.invalid(format!("line {line}: {problem}")))
    }

    /// A cell's number, or NaN if it is missing. `accepts` is asked about its unit.
    pub(super) fn number(
        &self,
        at @ [row, column]: [usize; 2],
        mark: DecimalMark,
        accepts: impl Fn(&str) -> bool,
    ) -> Result<f64, Error> {
        let text = match &self.columns[column] {
            Cells::Numbers(numbers) if (numbers[row] as f32).is_infinite() => {
                return Err(self.invalid_cell(at, "is infinite, or too large"));
            }
            Cells::Numbers(numbers) => return Ok(numbers[row]),
            Cells::Texts(texts) => texts.get(row).unwrap_or_default().trim(),
        };
        let problem = match Number::parse(text, self.decimal) {
            Some(number) if accepts(&number.unit) => return Ok(number.precise(mark)),
            Some(_) => "is not in the model's unit; write the plain number that the model expects",
            None if is_missing(text) => return Ok(f64::NAN),
            None => "is not a number; correct it, or leave the cell empty",
        };
        Err(self.invalid_cell(at, format!("has {:?}, which {problem}", shown(text))))
    }
}
