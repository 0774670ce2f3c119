//! CSV and its relatives, as people and programs save them.
//!
//! Titles, units, currency signs and other formatting are ignored. Anything ambiguous is refused,
//! with the flag that settles it. [`data`](crate::data) seals a table for training, and [`Frame`]
//! holds the rows that a model is asked about.

mod answers;
mod encode;
mod frame;
pub(crate) mod header;
pub(crate) mod numbers;
pub(crate) mod rows;

pub use self::answers::{write_csv, write_rows};
pub use self::encode::{Encoded, RowEncoder, TextEncoder};
pub use self::frame::{Cells, Frame};
pub use self::numbers::DecimalMark;
use crate::data::classes::key;

const MISSING: [&str; 13] = [
    "", "?", "na", "nan", "n/a", "null", "#n/a", "#div/0!", "#name?", "#null!", "#num!", "#ref!",
    "#value!",
];
/// How many characters of a cell an error shows.
const MAX_SHOWN: usize = 40;

/// What the user says about a file whose layout is ambiguous.
#[derive(Clone, Default)]
pub struct Layout {
    /// Whether its first row names the columns, or `None` to detect that.
    pub header: Option<bool>,
    /// The lines to leave out, from 1.
    pub skip_lines: Vec<u64>,
    /// The decimal mark, or `None` to detect it.
    pub decimal: Option<DecimalMark>,
}

impl Layout {
    /// Whether everything is left to be detected.
    pub fn is_empty(&self) -> bool {
        self.header.is_none() && self.skip_lines.is_empty() && self.decimal.is_none()
    }
}

pub(crate) fn is_missing(cell: &str) -> bool {
    MISSING.iter().any(|mark| cell.eq_ignore_ascii_case(mark))
}

pub(crate) fn shown(text: &str) -> String {
    text.chars().take(MAX_SHOWN).collect()
}

/// The one spelling of a category. A missing value is empty, and `3.0` is `3`, as which pandas
/// writes it in a column with gaps.
pub(crate) fn category(cell: &str) -> String {
    match cell.parse::<f64>() {
        _ if is_missing(cell) => String::new(),
        Ok(number)
            if number.fract() == 0.0 && number.abs() < 1e15 && !cell.contains(['e', 'E']) =>
        {
            number.to_string()
        }
        _ => key(cell),
    }
}
