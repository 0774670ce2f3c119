//! Writes a model's answers as CSV.

use std::io::{self, Write};
use std::path::Path;

use cloister_vault::Access;
use cloister_vault::file::Output;

use super::Cells;
use crate::Error;

/// Writes a header and the rows of `columns`, readable only by the user.
pub fn write_csv(path: &Path, columns: &[(String, Cells)]) -> Result<(), Error> {
    let mut file = Output::Answers.create(path, Access::Owner)?;
    let header = columns.iter().map(|(name, _)| name.clone()).collect();
    let row = |row| columns.iter().map(|(_, cells)| cells.text(row)).collect();
    let rows = (0..columns.first().map_or(0, |(_, cells)| cells.len())).map(row);
    write_rows(&mut file, [header].into_iter().chain(rows))
        .map_err(cloister_vault::Error::io("write", path))?;
    Ok(file.commit()?)
}

/// Writes CSV in which no cell can become a formula.
pub fn write_rows(out: impl Write, rows: impl Iterator<Item = Vec<String>>) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    for row in rows {
        writer.write_record(row.into_iter().map(as_text))?;
    }
    writer.flush()
}

/// Puts an apostrophe wherever a spreadsheet could start a formula, also if it splits cells at
/// semicolons or tabs.
fn as_text(cell: String) -> String {
    if cell.parse::<f64>().is_ok_and(f64::is_finite) {
        return cell;
    }
    let (mut text, mut is_start) = (String::new(), true);
    for character in cell.chars() {
        if is_start && "=+-@＝＋－＠".contains(character) {
            text.push('\'');
        }
        text.push(character);
        is_start = ";\t\r\n".contains(character)
            || (is_start && (character.is_whitespace() || character == '"'));
    }
    text
}
