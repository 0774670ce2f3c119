//! Sealing a table. It is read at least twice: to check it, fit its encoding and take its targets,
//! and then to seal it.

mod columns;
mod features;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;

use cloister_graph::{ColumnEncoding, DType, TableColumn};

pub use self::columns::Column;
use self::columns::Columns;
use self::features::{FeatureScan, Moments, Verdict};
use super::classes::strip_invisible;
use super::targets::MAX_VALUES;
use super::{Examples, Options, Targets};
use crate::Error;
use crate::table::header::{self, Preamble};
use crate::table::numbers::{DecimalHints, Number, are_measurements};
use crate::table::rows::{Rows, TableFile};
use crate::table::{DecimalMark, category, is_missing, shown};

/// Without `--target`, a column with one of these names is taken.
pub(super) const TARGET_NAMES: [&str; 4] = ["label", "labels", "class", "target"];
/// Integer targets up to this count as classes, even if the table has fewer rows.
const FEW_CLASSES: f32 = 1000.0;
/// The most columns whose names and encodings are stored. A wider table must be plain numbers.
const MAX_FITTED: usize = 50_000;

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
    /// The columns that were left out unasked, each with what it seems to be.
    pub set_aside: Vec<(Column, &'static str)>,
    /// The columns that were read as categories.
    pub categorical: Vec<Column>,
    /// The columns of numbers in which some are missing.
    pub incomplete: Vec<Column>,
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
    /// One for each of the columns of features.
    features: Vec<FeatureScan>,
    last_line: u64,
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

type SetAside = Vec<(Column, &'static str)>;
type Found = (Examples, TableSummary, Option<Arc<[TableColumn]>>);

/// Also returns the fitted columns, unless there are too many.
pub(super) fn find(path: &Path, options: &Options) -> Result<Found, Error> {
    let invalid = |problem: &str| Error::invalid(path, problem);
    let source = TableFile::open(path, &options.layout.skip_lines)?;
    let known = options.named_columns().chain(TARGET_NAMES);
    let start = header::find(&source, options.layout.header, known)?;
    if start.width < 2 {
        return Err(invalid(
            "it is not IDX, NumPy's, or a table with a column of values and one of targets",
        ));
    }
    let columns = Columns::choose(&start, options).map_err(|problem| invalid(&problem))?;
    let mut table = Table { source, start, columns, decimal: options.layout.decimal };

    let mut scan = table.scan(options, DecimalMark::Point)?;
    let (set_aside, needs_pass) = table.classify(&scan)?;
    if needs_pass {
        scan = table.scan(options, DecimalMark::Point)?;
    }
    let hints = std::mem::take(&mut scan.hints);
    let (matters, verdict) = (hints.matters(), hints.decide(table.source.delimiter == b';'));
    let mark = verdict.map_err(|(line, problem)| table.source.invalid(line, problem))?;
    if matters && mark == DecimalMark::Comma {
        scan = table.scan(options, mark)?;
    }

    let Table { columns, start, .. } = &table;
    let (fitted, indices) = table.fit(&scan);
    let with = |holds: fn(&ColumnEncoding) -> bool| {
        let all = columns.features.iter().zip(&fitted);
        Vec::from_iter(all.filter(|(_, it)| holds(&it.encoding)).map(|(&at, _)| columns.get(at)))
    };
    let percentages = (0..start.width).filter(|&column| scan.units[column].0 == "%");
    let mut summary = TableSummary {
        targets: columns.targets.iter().map(|&column| columns.get(column)).collect(),
        header_line: start.header.as_ref().map(|row| row.line),
        ignored_lines: start.ignored.clone(),
        percentages: percentages.map(|column| columns.get(column)).collect(),
        set_aside,
        categorical: with(|it| matches!(it, ColumnEncoding::Categories { .. })),
        incomplete: with(|it| matches!(it, ColumnEncoding::Number { flags_missing: true, .. })),
    };
    let is_fitted = fitted.len() <= MAX_FITTED;
    if !is_fitted && summary.categorical.len() + summary.incomplete.len() > 0 {
        return Err(invalid(&format!(
            "a table with text or missing values may have {MAX_FITTED} columns; --drop some"
        )));
    }
    let targets = table.targets(scan, options)?;
    if matches!(targets, Targets::Names(..)) {
        summary.percentages.retain(|column| column.number != summary.targets[0].number);
    }
    let names = columns.features.iter().filter_map(|&at| columns.names.get(at));
    let (shape, columns) =
        (vec![columns.features.len()], names.map(|name| name.to_lowercase()).collect());
    let read = Box::new(move |take: &mut dyn FnMut(&[u8]) -> _| {
        let mut values = Vec::new();
        table.source.each_row(&table.start, |rows| {
            values.clear();
            for (&column, indices) in table.columns.features.iter().zip(&indices) {
                let text = rows.cell(column)?;
                values.push(match indices {
                    Some(indices) => indices.get(&category(text)).map_or(-1.0, |&at| at as f32),
                    None if is_missing(text) => f32::NAN,
                    None => table.number(rows, column)?.value(mark),
                });
            }
            take(bytemuck::cast_slice(&values))
        })
    });
    let examples = Examples { dtype: DType::Float32, shape, columns, targets, read };
    Ok((examples, summary, is_fitted.then(|| fitted.into())))
}

/// The encoding that standardises each target of a regression. `values` has those of all examples.
pub(super) fn fit_targets(summary: &TableSummary, values: &[f32]) -> Vec<TableColumn> {
    let fit = |(at, column): (usize, &Column)| {
        let mut moments = Moments::default();
        let own = values.iter().skip(at).step_by(summary.targets.len());
        own.for_each(|&value| moments.add(value.into()));
        let name = strip_invisible(column.name.as_deref().unwrap_or_default());
        TableColumn { name, encoding: moments.encoding(false, "") }
    };
    summary.targets.iter().enumerate().map(fit).collect()
}

impl Table {
    /// Sets columns aside, and marks those that hold categories. Also returns whether that has made
    /// `scan` out of date.
    fn classify(&mut self, scan: &TableScan) -> Result<(SetAside, bool), Error> {
        let (mut set_aside, mut features, mut needs_pass) = (Vec::new(), Vec::new(), false);
        let columns = &mut self.columns;
        for (&at, found) in columns.features.iter().zip(&scan.features) {
            let (column, is_categorical) = (columns.get(at), columns.categorical.contains(&at));
            if let Some(line) = found.summary_line(scan.last_line).filter(|_| !is_categorical) {
                let problem = format!(
                    "it looks like a row of totals; leave it out with --skip-line {line}, or name {column} with --categorical"
                );
                return Err(self.source.invalid(line, problem));
            }
            let is_kept =
                columns.kept.contains(&at) || (columns.features.len() == 1 && found.has_numbers());
            let name = column.name.as_deref().unwrap_or_default();
            match found.judge(name, [is_kept, is_categorical]) {
                Ok(Verdict::Numbers) => features.push(at),
                Ok(Verdict::Categories) => {
                    features.push(at);
                    columns.categorical.push(at);
                    needs_pass |= found.has_numbers();
                }
                Ok(Verdict::SetAside(reason)) => set_aside.push((column, reason)),
                Err((line, problem)) => {
                    let marked = if self.decimal.is_some() { " Is --decimal right?" } else { "" };
                    return Err(self.source.invalid(
                        line,
                        format!("{column} {problem}.{marked}").trim_end_matches('.'),
                    ));
                }
            }
        }
        if let ([], [(column, reason), ..], true) =
            (&features[..], &set_aside[..], scan.last_line > 0)
        {
            let problem = format!(
                "no feature is left, since {column} seems to be {reason}; if it is not, add --keep {}",
                column.number
            );
            return Err(Error::invalid(&self.source.path, problem));
        }
        columns.features = features;
        let needs_pass = needs_pass || !set_aside.is_empty();
        Ok((set_aside, needs_pass))
    }

    /// Fits each feature's encoding, and for categories also returns the index of each.
    fn fit(&self, scan: &TableScan) -> (Vec<TableColumn>, Vec<Option<HashMap<String, u32>>>) {
        let Columns { features, names, categorical, .. } = &self.columns;
        let name = |&at: &usize| strip_invisible(names.get(at).map_or("", String::as_str));
        let distinct: HashSet<String> =
            features.iter().map(name).filter(|it| !it.is_empty()).collect();
        let fit = |(at, found): (&usize, &FeatureScan)| {
            let (encoding, indices) =
                categorical.contains(at).then(|| found.fit_categories()).unzip();
            let encoding = encoding.unwrap_or_else(|| found.fit_numbers(&scan.units[*at].0));
            let name = if distinct.len() == features.len() { name(at) } else { String::new() };
            (TableColumn { name, encoding }, indices)
        };
        features.iter().zip(&scan.features).map(fit).unzip()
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
        let Columns { features, targets, blank, categorical, .. } = &self.columns;
        let may_be_classes = targets.len() == 1 && !options.regression;
        let mut scan =
            TableScan { units: vec![Default::default(); self.start.width], ..TableScan::default() };
        scan.features.resize(features.len(), FeatureScan::default());
        self.source.each_row(&self.start, |rows| {
            scan.last_line = rows.line;
            for &column in blank {
                if !rows.cell(column)?.is_empty() {
                    let number = column + 1;
                    return Err(rows.invalid(format!(
                        "column {number} has a value here, and none above; leave it out with --drop {number}"
                    )));
                }
            }
            for (at, &column) in features.iter().enumerate() {
                let text = rows.cell(column)?;
                match Number::parse(text, self.decimal).filter(|_| !categorical.contains(&column)) {
                    Some(number) => {
                        self.note(&mut scan, rows, column, &number)?;
                        scan.features[at].add_number(rows.line, text, number.precise(mark));
                    }
                    None if is_missing(text) => scan.features[at].add_missing(),
                    None => scan.features[at].add_text(rows.line, text),
                }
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
