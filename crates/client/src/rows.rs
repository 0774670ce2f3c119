//! Asking a model about the rows of a table, a batch at a time.

use std::path::Path;

use cloister_graph::{DType, Dim, Port, Scalar, Tensor, View};
use cloister_media::photo::Photo;
use cloister_media::table::{Cells, Encoded, Frame, Layout, RowEncoder};
use cloister_protocol::inference::{ModelMetadata, ModelParameters};

use crate::classes::rankings;
use crate::tail::views;
use crate::{Error, Service};

/// A request has at most this many rows, and about this many numbers.
const MAX_BATCH: usize = 1024;
const MAX_BATCH_NUMBERS: usize = 64 << 10;
/// The answers have a column for each class up to this many classes.
const MAX_CLASS_COLUMNS: usize = 100;

/// A model's outputs by name.
pub type Outputs = Vec<(String, Tensor)>;

/// Named columns of answers.
pub type Columns = Vec<(String, Cells)>;

/// A table that is encoded for one model.
pub struct Rows {
    frame: Frame,
    encoded: Encoded,
    batch: usize,
    /// Whether the model takes no smaller batch, so that the last one repeats a row.
    is_fixed: bool,
}

/// Whether the file at `path` is to be read as a table for this model.
pub fn is_table(path: &Path, ports: &[Port], model: &ModelParameters) -> bool {
    let is_other = |start: Vec<u8>| {
        start.starts_with(b"\x93NUMPY")
            || start.starts_with(b"PK\x03\x04")
            || Photo::is_image(&start)
    };
    encoder(ports, model).is_ok()
        && cloister_vault::read_start(path).is_ok_and(|it| !is_other(it.to_vec()))
}

fn encoder<'a>(ports: &'a [Port], model: &'a ModelParameters) -> Result<RowEncoder<'a>, Error> {
    RowEncoder::new(ports, &model.table, &model.quantization).ok_or_else(|| {
        let inputs = Vec::from_iter(ports.iter().take(3).map(Port::to_string));
        Error::input(format!(
            "the model does not take a table's rows, but {}",
            inputs.join(" and ")
        ))
    })
}

impl Rows {
    /// Reads and encodes a file.
    pub fn read(
        path: &Path,
        layout: &Layout,
        ports: &[Port],
        model: &ModelParameters,
    ) -> Result<Self, Error> {
        Self::new(Frame::read(path, layout, &encoder(ports, model)?.names())?, ports, model)
    }

    /// Encodes a table for a model with these inputs.
    pub fn new(frame: Frame, ports: &[Port], model: &ModelParameters) -> Result<Self, Error> {
        let encoder = encoder(ports, model)?;
        let encoded = encoder.encode(&frame)?;
        let (batch, is_fixed) = match ports[0].shape[0] {
            Dim::Fixed(len) => (len, true),
            Dim::Named(_) => {
                let most = MAX_BATCH.min(model.max_batch.unwrap_or(usize::MAX));
                (most.min(MAX_BATCH_NUMBERS / encoder.width()), false)
            }
        };
        Ok(Self { frame, encoded, batch: batch.max(1), is_fixed })
    }

    /// What the user should check, such as unknown categories.
    pub fn notes(&self) -> &[String] {
        &self.encoded.notes
    }

    /// The inputs of each request.
    pub fn batches(&self) -> impl ExactSizeIterator<Item = Vec<Tensor>> {
        let count = self.frame.rows();
        (0..count).step_by(self.batch).map(move |first| {
            let len = if self.is_fixed { self.batch } else { self.batch.min(count - first) };
            let part = |all: &Tensor| {
                let size = all.bytes().len() / count;
                let rows = (first..first + len)
                    .map(|row| &all.bytes()[row.min(count - 1) * size..][..size]);
                let shape = [&[len], &all.shape()[1..]].concat();
                Tensor::from_bytes(all.dtype(), shape, &Vec::from_iter(rows).concat())
                    .expect("they fill it")
            };
            self.encoded.tensors.iter().map(part).collect()
        })
    }

    /// Joins the outputs of all batches.
    pub fn join(&self, batches: &[Outputs]) -> Result<Outputs, Error> {
        let (count, first) = (self.frame.rows(), &batches[0]);
        let len = if self.is_fixed { self.batch } else { self.batch.min(count) };
        let join = |(at, (name, tensor)): (usize, &(String, Tensor))| {
            let unfit = || {
                Error::input(format!(
                    "the model's output {name:?} has no entry for each row; give it arrays"
                ))
            };
            let rest = tensor.shape().strip_prefix(&[len]).ok_or_else(unfit)?;
            let bytes = Vec::from_iter(batches.iter().filter_map(|it| Some(it.get(at)?.1.bytes())))
                .concat();
            let bytes = bytes.get(..tensor.bytes().len() / len * count).ok_or_else(unfit)?;
            let joined = Tensor::from_bytes(tensor.dtype(), [&[count], rest].concat(), bytes);
            Ok((name.clone(), joined.map_err(Error::input)?))
        };
        let outputs: Outputs = first.iter().enumerate().map(join).collect::<Result<_, Error>>()?;
        // Such a row would get an arbitrary label.
        let is_lost = |&&[row, _]: &&[usize; 2]| {
            outputs.iter().any(|(_, tensor)| {
                let (view, width) = (tensor.view(), tensor.view().len() / count);
                (row * width..(row + 1) * width).any(|at| view.get(at).real().is_nan())
            })
        };
        match self.encoded.missing.iter().find(is_lost) {
            Some(&cell) => Err(self
                .frame
                .invalid_cell(
                    cell,
                    "is empty, and the model has no answer for a missing value; fill it in",
                )
                .into()),
            None => Ok(outputs),
        }
    }

    /// The table of answers: `row`, the prediction, the model's other outputs, and then the columns
    /// that it did not take.
    pub fn answers(&self, outputs: &[(&str, View)], model: &ModelParameters) -> Columns {
        let count = self.frame.rows();
        let (mut predicted, mut others) = (Vec::new(), Vec::new());
        let (ranked, scores) = class_columns(outputs, model).unzip();
        for &(name, view) in
            outputs.iter().filter(|it| ranked.as_ref().is_none_or(|own| own.0 != it.0))
        {
            // A classifier's own label decides, since it need not be that of the best score.
            let is_label =
                view.len() == count && (view.dtype == DType::Int64 || view.dtype == DType::Bool);
            let is_prediction = predicted.is_empty() && (ranked.is_none() || is_label);
            let columns =
                columns(if is_prediction { "prediction" } else { name }, (name, view), model);
            if is_prediction { &mut predicted } else { &mut others }.extend(columns);
        }
        if predicted.is_empty() {
            predicted.extend(ranked.map(|(_, best)| ("prediction".to_owned(), best)));
        }
        let numbers =
            ("row".to_owned(), Cells::Numbers((1..=count).map(|row| row as f64).collect()));
        let mut all = [vec![numbers], predicted, scores.unwrap_or_default(), others].concat();
        for &at in &self.encoded.unused {
            let mut name = self.frame.names.get(at).cloned().unwrap_or_default();
            while all.iter().any(|(known, _)| *known == name) {
                name += "_input";
            }
            all.push((name, self.frame.columns[at].clone()));
        }
        all
    }
}

/// For a classifier: the name of its output of scores with each row's best class, and a column for
/// each class. Of very many classes, only the best one's score has a column.
fn class_columns<'a>(
    outputs: &[(&'a str, View<'a>)],
    model: &'a ModelParameters,
) -> Option<((&'a str, Cells), Columns)> {
    let (name, rankings) = rankings(outputs, model, MAX_CLASS_COLUMNS + 1)?;
    let (mut best, mut columns, mut kind) = (Vec::new(), Vec::<Vec<f64>>::new(), "score");
    for ranking in rankings {
        best.push(ranking[0].index);
        let is_wide = ranking.len() > MAX_CLASS_COLUMNS;
        columns.resize(if is_wide { 1 } else { ranking.len() }, Vec::new());
        for class in &ranking[..columns.len()] {
            kind = if class.probability.is_some() { "probability" } else { kind };
            let value = class.probability.unwrap_or(class.score) as f32;
            columns[if is_wide { 0 } else { class.index }].push(value.into());
        }
    }
    let label = |at: usize| model.labels.get(at).map_or(at.to_string(), String::from);
    let best = match model.labels.is_empty() {
        true => Cells::Numbers(best.into_iter().map(|at| at as f64).collect()),
        false => Cells::Texts(best.into_iter().map(label).collect()),
    };
    let is_wide = columns.len() == 1;
    let column = |(at, values)| {
        (
            if is_wide { kind.into() } else { format!("{kind}_{}", label(at)) },
            Cells::Numbers(values),
        )
    };
    Some(((name, best), columns.into_iter().enumerate().map(column).collect()))
}

/// A column for each element in a row of an output.
fn columns(stem: &str, (name, view): (&str, View), model: &ModelParameters) -> Columns {
    let width: usize = view.shape[1..].iter().product();
    let real = |value: Scalar| match model.quantization.get(name) {
        Some(it) => ((value.real() - f64::from(it.zero_point)) as f32 * it.scale).into(),
        None => value.real(),
    };
    let column = |at: usize| {
        let target = model
            .table
            .targets
            .get(at)
            .filter(|it| !it.is_empty() && model.table.targets.len() == width);
        let title = match target {
            _ if width == 1 => stem.to_owned(),
            Some(target) => format!("{stem}_{target}"),
            None => format!("{stem}_{at}"),
        };
        (
            title,
            match model.table.is_text(name) {
                true => Cells::Texts(model.table.texts(view).skip(at).step_by(width).collect()),
                false => Cells::Numbers(
                    (at..view.len()).step_by(width).map(|it| real(view.get(it))).collect(),
                ),
            },
        )
    };
    (0..width).map(column).collect()
}

impl Service {
    /// Runs the version that `model` describes on all rows.
    pub async fn infer_rows(&self, model: &ModelMetadata, rows: &Rows) -> Result<Outputs, Error> {
        let (tail, mut batches) = (self.tail(model).await?, Vec::new());
        for inputs in rows.batches() {
            // All batches are sent before any refusal counts, or the host would see where it was.
            let outputs = self.infer_pinned(model, &inputs).await?.outputs;
            batches.push(match &tail {
                Some(tail) => outputs.and_then(|served| tail.run(&views(&served))),
                None => outputs,
            });
        }
        rows.join(&batches.into_iter().collect::<Result<Vec<_>, _>>()?)
    }
}
