//! CSV and its relatives. A table is read twice: to check it and take its targets, then to seal it.
//!
//! Titles, units, currency signs and other formatting are ignored. Anything ambiguous is refused,
//! with the flag that settles it.

mod columns;
mod header;
mod numbers;
mod rows;

use std::collections::HashMap;
use std::path::Path;

use cloister_graph::DType;

pub use self::columns::Column;
use self::columns::Columns;
use self::header::Preamble;
pub use self::numbers::DecimalMark;
use self::numbers::{DecimalHints, Number};
use self::rows::{Rows, TableFile};
use super::targets::MAX_VALUES;
use super::{Examples, Options, Targets};
use crate::Error;

/// Without `--target`, a column with one of these names is taken.
const TARGET_NAMES: [&str; 4] = ["label", "labels", "class", "target"];
const MISSING: [&str; 13] = [
    "", "?", "na", "nan", "n/a", "null", "#n/a", "#div/0!", "#name?", "#null!", "#num!", "#ref!",
    "#value!",
];
/// Integer targets up to this count as classes, even if the table has fewer rows.
const FEW_CLASSES: f32 = 1000.0;
/// How many characters of a cell an error shows.
const MAX_SHOWN: usize = 40;

/// How a table was read.
#[derive(Clone, Debug)]
pub struct TableSummary {
    /// The columns of the targets.
    pub targets: Vec<Column>,
    /// The line that names the columns.
    pub header_line: Option<u64>,
    /// The lines of titles and units, which were left out.
    pub ignored_lines: Vec<u64>,
    /// The columns whose percent signs were ignored, so that `25%` is 25.
    pub percentages: Vec<Column>,
}

struct Table {
    source: TableFile,
    start: Preamble,
    columns: Columns,
    /// The decimal mark, if the user gave one.
    decimal: Option<DecimalMark>,
}

/// What one pass over all rows finds.
#[derive(Default)]
struct TableScan {
    hints: DecimalHints,
    /// For each column: its first currency or percent sign, and whether a nonzero value has none.
    units: Vec<(String, bool)>,
    /// The targets that are numbers, and whether any is written as a quantity.
    numbers: Vec<f32>,
    has_quantity: bool,
    /// If the targets may be classes: an index for each distinct text. `positions` has each
    /// example's.
    texts: HashMap<String, u32>,
    positions: Vec<u32>,
    first_text: Option<(u64, String)>,
}

pub(super) fn find(path: &Path, options: &Options) -> Result<(Examples, TableSummary), Error> {
    let invalid = |problem: String| Error::invalid(path, problem);
    let source = TableFile::open(path, &options.skip_lines)?;
    let start = header::find(&source, options)?;
    let columns = Columns::choose(&start, options).map_err(invalid)?;
    let table = Table { source, start, columns, decimal: options.decimal };

    let mut scan = table.scan(options, DecimalMark::Point)?;
    let hints = std::mem::take(&mut scan.hints);
    let (matters, verdict) = (hints.matters(), hints.decide(table.source.delimiter == b';'));
    let mark = verdict.map_err(|(line, problem)| table.source.invalid(line, problem))?;
    if matters && mark == DecimalMark::Comma {
        scan = table.scan(options, mark)?;
    }

    let Table { columns, start, .. } = &table;
    let percentages = (0..start.width).filter(|&column| scan.units[column].0 == "%");
    let mut reading = TableSummary {
        targets: columns.targets.iter().map(|&column| columns.get(column)).collect(),
        header_line: start.header.as_ref().map(|row| row.line),
        ignored_lines: start.ignored.clone(),
        percentages: percentages.map(|column| columns.get(column)).collect(),
    };
    let targets = table.targets(scan, options)?;
    if matches!(targets, Targets::Names(..)) {
        reading.percentages.retain(|column| column.number != reading.targets[0].number);
    }
    let names = columns.features.iter().filter_map(|&at| columns.names.get(at));
    let (shape, columns) =
        (vec![columns.features.len()], names.map(|name| name.to_lowercase()).collect());
    let read = Box::new(move |take: &mut dyn FnMut(&[u8]) -> _| {
        let mut values = Vec::new();
        table.each_row(|rows| {
            values.clear();
            for &column in &table.columns.features {
                values.push(table.number(rows, column)?.value(mark));
            }
            take(bytemuck::cast_slice(&values))
        })
    });
    Ok((Examples { dtype: DType::Float32, shape, columns, targets, read }, reading))
}

fn is_missing(cell: &str) -> bool {
    MISSING.iter().any(|mark| cell.eq_ignore_ascii_case(mark))
}

fn shown(text: &str) -> String {
    text.chars().take(MAX_SHOWN).collect()
}

impl Table {
    fn each_row(&self, mut take: impl FnMut(&Rows) -> Result<(), Error>) -> Result<(), Error> {
        let mut rows = self.source.rows()?;
        while rows.advance()? {
            let (line, width) = (rows.line, self.start.width);
            if line < self.start.first_line {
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

    fn number(&self, rows: &Rows, column: usize) -> Result<Number, Error> {
        let text = rows.cell(column)?;
        Number::parse(text, self.decimal).ok_or_else(|| {
            let marked = if Number::parse(text, None).is_some() { " with that --decimal" } else { "" };
            let flags = if self.columns.targets.contains(&column) { "name another with --target" } else { "name the column with --drop or --target" };
            rows.invalid(format!(
                "{} has {:?}, which is not a number{marked}; correct it, {flags}, or leave the line out with --skip-line {}",
                self.columns.get(column),
                shown(text),
                rows.line
            ))
        })
    }

    /// Checks every cell. A target like `1,200` is read under `mark`.
    fn scan(&self, options: &Options, mark: DecimalMark) -> Result<TableScan, Error> {
        let Columns { features, targets, blank, .. } = &self.columns;
        let may_be_classes = targets.len() == 1 && !options.regression;
        let mut scan =
            TableScan { units: vec![Default::default(); self.start.width], ..TableScan::default() };
        self.each_row(|rows| {
            for &column in blank {
                if !rows.cell(column)?.is_empty() {
                    let number = column + 1;
                    return Err(rows.invalid(format!(
                        "column {number} has a value here, and none above; leave it out with --drop {number}"
                    )));
                }
            }
            for &column in features {
                self.note(&mut scan, rows, column, &self.number(rows, column)?)?;
            }
            for &column in targets {
                let text = rows.cell(column)?;
                if may_be_classes && !is_missing(text) && Number::parse(text, self.decimal).is_none() {
                    scan.first_text.get_or_insert_with(|| (rows.line, shown(text)));
                } else {
                    let number = self.number(rows, column)?;
                    // Listed classes such as "5%" and "$5" need not agree in anything.
                    if !may_be_classes || options.labels.len() < 2 {
                        self.note(&mut scan, rows, column, &number)?;
                    }
                    scan.has_quantity |= number.is_quantity(mark);
                    scan.numbers.push(number.value(mark));
                }
                if may_be_classes {
                    let known = scan.texts.len() as u32;
                    scan.positions.push(*scan.texts.entry(text.into()).or_insert(known));
                }
            }
            if scan.numbers.len().max(scan.positions.len()) > MAX_VALUES {
                return Err(rows.invalid("there are too many rows; split the table"));
            }
            Ok(())
        })?;
        Ok(scan)
    }

    /// Refuses a column that mixes units, such as `$5` and `€5`, or `5%` and `5`.
    fn note(
        &self,
        scan: &mut TableScan,
        rows: &Rows,
        column: usize,
        number: &Number,
    ) -> Result<(), Error> {
        let (text, (unit, has_bare)) = (rows.cell(column)?, &mut scan.units[column]);
        if self.decimal.is_none() {
            scan.hints.note(rows.line, text, number);
        }
        *has_bare |= number.unit.is_empty() && number.value(DecimalMark::Point) != 0.0;
        if unit.is_empty() {
            unit.clone_from(&number.unit);
        }
        let others = match &number.unit[..] {
            "%" if *has_bare => "none",
            "" if *has_bare && unit == "%" => unit,
            own if !own.is_empty() && own != unit => unit,
            _ => return Ok(()),
        };
        Err(rows.invalid(format!(
            "{} has {:?}, and the unit above is {others}; write all of it in one unit, or leave it out with --drop",
            self.columns.get(column),
            shown(text)
        )))
    }

    fn targets(&self, scan: TableScan, options: &Options) -> Result<Targets, Error> {
        let TableScan { numbers, has_quantity, texts, positions, first_text, .. } = scan;
        let (width, column) =
            (self.columns.targets.len(), self.columns.get(self.columns.targets[0]));
        let refuse = |problem| {
            Err(Error::invalid(&self.source.path, format!("the target is {column}, {problem}")))
        };
        let are_listed = !positions.is_empty() && options.labels.len() > 1;
        if first_text.is_none() && !(has_quantity && are_listed) {
            let largest = numbers.iter().copied().fold(0.0, f32::max);
            let is_doubtful = !positions.is_empty()
                && options.labels.is_empty()
                && largest > FEW_CLASSES.max(numbers.len() as f32)
                && numbers.iter().all(super::targets::is_class);
            return match has_quantity {
                true => Ok(Targets::Quantities(width, numbers)),
                false if is_doubtful => refuse(format!(
                    "whose whole numbers reach {largest}; if they are quantities, add --regression, and if they are classes, name them with --labels"
                )),
                false => Ok(Targets::Numbers(width, numbers)),
            };
        }
        let mut names = Vec::from_iter(texts);
        names.sort_by_key(|&(_, position)| position);
        let names = Vec::from_iter(names.into_iter().map(|(name, _)| name));
        match first_text.filter(|_| options.labels.is_empty()) {
            Some((line, text)) if !numbers.is_empty() => Err(self.source.invalid(
                line,
                format!("the target {text:?} is text, and others in {column} are numbers; correct it, or list all classes with --labels"),
            )),
            Some((_, text)) if are_measurements(&names, positions.len()) => refuse(format!(
                "whose values such as {text:?} look like quantities; remove their unit, or if they are classes, list them with --labels"
            )),
            Some((_, text)) if names.len() == 1 && positions.len() > 1 && self.columns.is_guessed => refuse(format!(
                "which has only {text:?}; name the target with --target, or leave this column out with --drop"
            )),
            _ => Ok(Targets::Names(names, positions)),
        }
    }
}

/// Whether the distinct `names` in a table of `rows` rows are numbers with a unit, like `12 kg`,
/// `RM 85,000` or `$5k`, but unlike `stage 2`.
fn are_measurements(names: &[String], rows: usize) -> bool {
    fn split(name: &str) -> Option<([&str; 2], &str, Number)> {
        let start = name.find(|c: char| c.is_ascii_digit())?;
        let end = name.rfind(|c: char| c.is_ascii_digit())? + 1;
        let (digits, before) = (&name[start..end], name[..start].trim_end_matches('-'));
        Some(([before.trim(), name[end..].trim()], digits, Number::parse(digits, None)?))
    }
    let parts: Option<Vec<_>> = names.iter().map(|name| split(name)).collect();
    let Some(parts) = parts.filter(|parts| parts.len() > 2) else { return false };
    let are_prices =
        parts.iter().all(|(around, ..)| around.iter().any(|it| numbers::is_currency(it)));
    let has_one_unit = parts.iter().all(|(around, ..)| *around == parts[0].0);
    let has_thousands = parts.iter().any(|(.., number)| number.is_quantity(DecimalMark::Point));
    let are_quantities =
        parts.iter().any(|([before, _], digits, _)| before.is_empty() || digits.len() > 2);
    are_prices || (has_one_unit && (has_thousands || (are_quantities && 2 * names.len() > rows)))
}
