//! Sealing data sets from tables, arrays and folders of photos. Only the targets are held in
//! memory.

mod arrays;
pub(crate) mod classes;
mod folder;
mod table;
mod targets;

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use cloister_graph::{DType, DataSet, FittedTable, Target};
use cloister_vault::{Cipher, FileSpec, Key, Kind, MAX_CHUNK_LEN, MIN_CHUNK_LEN, Writer};

pub use self::table::{Column, TableSummary};
use self::targets::{ResolvedTargets, Targets};
use crate::Error;
use crate::table::Layout;

/// How to interpret a data set's files. These are the flags of `cloister data seal`.
#[derive(Default)]
pub struct Options {
    /// The file of targets that goes with an IDX or `.npy` file.
    pub targets: Option<PathBuf>,
    /// The classes' names, in the order of their numbers.
    pub labels: Vec<String>,
    /// Whether the targets are quantities, even if they are integers.
    pub regression: bool,
    /// A factor for each value, which replaces the model's own scale for pixels.
    pub scale: Option<f64>,
    /// For an `.npz` archive: the split to take, such as `test` for `x_test` and `y_test`.
    pub split: Option<String>,
    /// For a table: the target columns, by name or by number from 1.
    pub target: Vec<String>,
    /// For a table: the columns to leave out, by name or by number from 1.
    pub drop: Vec<String>,
    /// For a table: the columns to use though they look like identifiers, dates or free text.
    pub keep: Vec<String>,
    /// For a table: the columns whose values are categories even if they are numbers.
    pub categorical: Vec<String>,
    /// For a table: what is not to be detected.
    pub layout: Layout,
    /// For photos: the height and width to resize to.
    pub size: Option<[u32; 2]>,
    /// For photos: 1 or 3, or `None` to choose 1 if all of them are grey.
    pub channels: Option<usize>,
}

impl Options {
    /// The columns that any option names.
    fn named_columns(&self) -> impl Iterator<Item = &str> {
        [&self.target, &self.drop, &self.keep, &self.categorical]
            .into_iter()
            .flatten()
            .map(|it| &it[..])
    }
}

/// A data set that is ready to be sealed: its targets are read, but not yet its examples.
pub struct ScannedData {
    /// The description that the sealed file will store.
    pub set: DataSet,
    /// How the table was interpreted, if the source is one.
    pub table: Option<TableSummary>,
    /// Names that were taken for another spelling of a class, each with that class's label.
    pub respelled: Vec<(String, String)>,
    targets: Vec<f32>,
    read: ReadExamples,
}

/// Reads the examples, and passes the bytes of each to a callback.
type ReadExamples =
    Box<dyn FnOnce(&mut dyn FnMut(&[u8]) -> Result<(), Error>) -> Result<(), Error>>;

struct Examples {
    dtype: DType,
    shape: Vec<usize>,
    columns: Vec<String>,
    targets: Targets,
    read: ReadExamples,
}

/// Detects the format of the data at `path`, checks it against `options` and reads its targets.
pub fn find(path: &Path, options: &Options) -> Result<ScannedData, Error> {
    let mut start = Vec::new();
    if !path.is_dir() {
        cloister_vault::read_start(path)?;
        if cloister_vault::is_sealed(path)? {
            return Err(Error::invalid(path, "it is already sealed"));
        }
        open(path)?.take(8).read_to_end(&mut start).map_err(|error| unreadable(path, error))?;
    }
    let (is_archive, is_array) = (start.starts_with(b"PK\x03"), arrays::starts_one(&start));
    let is_table = !path.is_dir() && !is_archive && !is_array;
    let misplaced = [
        (options.targets.is_some() && !is_array, "a second file is only for IDX and .npy files"),
        (options.split.is_some() && !is_archive, "--split is only for .npz archives"),
        (
            options.named_columns().next().is_some() && !is_table,
            "--target, --drop, --keep and --categorical are only for tables",
        ),
        (
            !options.layout.is_empty() && !is_table,
            "--header, --no-header, --skip-line and --decimal are only for tables",
        ),
        (
            (options.size.is_some() || options.channels.is_some()) && !path.is_dir(),
            "--size and --channels are only for a folder of photos",
        ),
    ];
    if let Some((_, problem)) = misplaced.iter().find(|(holds, _)| *holds) {
        return Err(Error::invalid(path, problem));
    }
    let (mut table, mut fitted) = (None, None);
    let Examples { dtype, shape, columns, targets, read } = match () {
        () if is_table => {
            let (examples, summary, columns) = table::find(path, options)?;
            (table, fitted) = (Some(summary), columns);
            examples
        }
        () if is_archive => arrays::in_archive(path, options.split.as_deref())?,
        () if is_array => arrays::in_files(path, options.targets.as_deref())?,
        () => folder::find(path, options)?,
    };
    let invalid = |problem| Error::invalid(path, problem);
    let ResolvedTargets { target, labels, values: targets, respelled } =
        targets.resolve(options).map_err(invalid)?;
    let count = (targets.len() / target.stored_values().max(1)) as u64;
    let fitted = fitted.zip(table.as_ref()).map(|(columns, summary)| match target {
        Target::Class(classes) => {
            let mut counts = vec![0_u64; classes];
            targets.iter().for_each(|&class| counts[class as usize] += 1);
            let majority = counts.into_iter().max().map(|most| most as f32 / count as f32);
            FittedTable { columns, targets: Vec::new(), majority }
        }
        Target::Values(_) | Target::NextToken => {
            FittedTable { columns, targets: table::fit_targets(summary, &targets), majority: None }
        }
    });
    let set = DataSet {
        count,
        dtype,
        shape,
        scale: options.scale,
        target,
        labels: labels.into_iter().collect(),
        columns,
        table: fitted,
        text: None,
    };
    set.validate().map_err(invalid)?;
    Ok(ScannedData { set, table, respelled, targets, read })
}

impl ScannedData {
    /// Writes the sealed data set, and calls `progress` after each example. An existing file with
    /// the same content is kept, since training runs are bound to its digest.
    pub fn seal(
        self,
        path: &Path,
        (key, cipher): (&Key, Cipher),
        mut progress: impl FnMut(),
    ) -> Result<(), Error> {
        let len = self.set.record_bytes();
        let chunk_len = len.div_ceil(len.div_ceil(MAX_CHUNK_LEN)).max(MIN_CHUNK_LEN);
        let (form, stride) =
            (FileSpec { kind: Kind::Data, cipher, chunk_len }, len.next_multiple_of(chunk_len));
        let (description, section) = (self.set.encode(), self.set.count * stride as u64);
        let mut writer = Writer::create(path, key, form, &description, &[section])?;
        let (mut targets, mut record) =
            (self.targets.chunks(self.set.target.stored_values()), Vec::new());
        let changed =
            || Error::invalid(path, "its source changed while it was read; seal it again");
        (self.read)(&mut |example| {
            let target = targets
                .next()
                .filter(|target| 4 * target.len() + example.len() == len)
                .ok_or_else(changed)?;
            record.clear();
            record.extend_from_slice(bytemuck::cast_slice(target));
            record.extend_from_slice(example);
            record.resize(stride, 0);
            progress();
            Ok(writer.write(&record)?)
        })?;
        if targets.next().is_some() { Err(changed()) } else { Ok(writer.finish()?) }
    }
}

/// Opens a file, and decompresses it if it is gzipped.
pub(crate) fn open(path: &Path) -> Result<Box<dyn Read>, Error> {
    let mut file = BufReader::new(cloister_vault::open_regular(path)?);
    let is_packed = file
        .fill_buf()
        .map_err(cloister_vault::Error::io("read", path))?
        .starts_with(&[0x1f, 0x8b]);
    Ok(if is_packed {
        Box::new(BufReader::new(flate2::bufread::MultiGzDecoder::new(file)))
    } else {
        Box::new(file)
    })
}

pub(crate) fn unreadable(path: &Path, error: std::io::Error) -> Error {
    match error.raw_os_error() {
        Some(_) => cloister_vault::Error::io("read", path)(error).into(),
        None => Error::invalid(
            path,
            format!("it is cut short or damaged ({error}); download or save it again"),
        ),
    }
}
