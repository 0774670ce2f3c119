//! Tables cross the boundary as a path, or as named columns.

use std::path::PathBuf;

use cloister_client::rows::{Outputs, Rows};
use cloister_client::tail::views;
use cloister_graph::Port;
use cloister_media::table::{Cells, Frame, Layout, write_csv};
use cloister_owner::local::check_distinct;
use cloister_protocol::inference::ModelParameters;
use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use serde_json::json;

use crate::arrays::{Answer, TEXT, copy_all};
use crate::errors::Failure;

/// The header, the lines to skip and the decimal mark.
type PyLayout = (Option<bool>, Vec<u64>, Option<String>);

#[derive(FromPyObject)]
pub enum PyTable<'py> {
    File((PathBuf, PyLayout)),
    Columns(Vec<(String, PyCells<'py>)>),
}

#[derive(FromPyObject)]
pub enum PyCells<'py> {
    Numbers(PyReadonlyArray1<'py, f64>),
    Texts(Vec<String>),
}

/// Whether the result is to be a table of answers, and where to save that.
pub type TableOptions = (bool, Option<PathBuf>);

/// A table that no longer needs the GIL.
#[derive(Clone)]
pub enum Table {
    File(PathBuf, Layout),
    Frame(Frame),
}

pub fn layout((header, skip_lines, decimal): PyLayout) -> Result<Layout, Failure> {
    let decimal = decimal.map(|mark| mark.parse()).transpose().map_err(Failure::input)?;
    Ok(Layout { header, skip_lines, decimal })
}

impl Table {
    pub fn take(table: PyTable, (_, output): &TableOptions) -> Result<Self, Failure> {
        let cells = |(name, cells)| match cells {
            PyCells::Numbers(numbers) => (name, Cells::Numbers(numbers.as_array().to_vec())),
            PyCells::Texts(texts) => (name, Cells::Texts(texts.iter().collect())),
        };
        Ok(match table {
            PyTable::File((path, given)) => {
                output.iter().try_for_each(|output| check_distinct(output, &path))?;
                Self::File(path, layout(given)?)
            }
            PyTable::Columns(columns) => {
                Self::Frame(Frame::new(columns.into_iter().map(cells).collect())?)
            }
        })
    }

    pub fn encode(
        self,
        ports: &[Port],
        model: &ModelParameters,
    ) -> Result<Rows, cloister_client::Error> {
        match self {
            Self::File(path, layout) => Rows::read(&path, &layout, ports, model),
            Self::Frame(frame) => Rows::new(frame, ports, model),
        }
    }
}

/// The outputs or the columns of the answers, and the notes as JSON.
pub fn answer(
    (rows, outputs): (&Rows, &Outputs),
    model: &ModelParameters,
    (is_table, output): &TableOptions,
) -> Result<Answer<Vec<u8>>, Failure> {
    let (outputs, notes) = (views(outputs), json!(rows.notes()).to_string());
    if !is_table {
        return Ok((copy_all(&outputs, &model.table), notes));
    }
    let answers = rows.answers(&outputs, model);
    output.iter().try_for_each(|path| write_csv(path, &answers))?;
    let column = |(name, cells): (String, Cells)| match cells {
        Cells::Numbers(numbers) => (
            name,
            "float64",
            vec![numbers.len()],
            numbers.iter().flat_map(|it| it.to_ne_bytes()).collect(),
        ),
        Cells::Texts(texts) => (name, TEXT, vec![texts.len()], json!(texts).to_string().into()),
    };
    Ok((answers.into_iter().skip(1).map(column).collect(), notes))
}
