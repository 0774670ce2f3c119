//! Data sets, from the files that people have to a sealed one. Only the targets are held in memory.

mod arrays;
mod classes;
mod folder;
mod table;
mod targets;

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use cloister_graph::{DType, DataSet};
use cloister_vault::{Cipher, Form, Key, Kind, MAX_CHUNK_LEN, MIN_CHUNK_LEN, Writer};
pub use table::{Column, DecimalMark, Reading};
use targets::{Settled, Targets};

use crate::Error;

#[derive(Default)]
pub struct Options {
    /// The file of targets that goes with an IDX or `.npy` file.
    pub targets: Option<PathBuf>,
    /// The classes' names, in the order of their numbers.
    pub labels: Vec<String>,
    pub regression: bool,
    pub scale: Option<f64>,
    /// In an archive: the arrays whose names have this word.
    pub split: Option<String>,
    /// In a table: columns by name, or by number from 1.
    pub target: Vec<String>,
    pub drop: Vec<String>,
    /// In a table: whether its first row names the columns, if that is not to be detected.
    pub header: Option<bool>,
    /// In a table: lines to leave out, from 1.
    pub skip_lines: Vec<u64>,
    /// In a table: the decimal mark, if that is not to be detected.
    pub decimal: Option<DecimalMark>,
    /// For photos: height and width.
    pub size: Option<[u32; 2]>,
    pub channels: Option<usize>,
}

/// A data set whose targets are read, and whose examples are not yet.
pub struct Found {
    pub set: DataSet,
    /// If it is a table.
    pub table: Option<Reading>,
    /// Names that were taken for another spelling of a class, each with that class's label.
    pub respelled: Vec<(String, String)>,
    targets: Vec<f32>,
    read: Walk,
}

/// Passes each example's bytes on.
type Walk = Box<dyn FnOnce(&mut dyn FnMut(&[u8]) -> Result<(), Error>) -> Result<(), Error>>;

struct Examples {
    dtype: DType,
    shape: Vec<usize>,
    columns: Vec<String>,
    targets: Targets,
    read: Walk,
}

pub fn find(path: &Path, options: &Options) -> Result<Found, Error> {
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
            options.target.len() + options.drop.len() > 0 && !is_table,
            "--target and --drop are only for tables",
        ),
        (
            (options.header.is_some()
                || options.decimal.is_some()
                || !options.skip_lines.is_empty())
                && !is_table,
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
    let mut table = None;
    let Examples { dtype, shape, columns, targets, read } = match () {
        () if is_table => {
            let (examples, reading) = table::find(path, options)?;
            table = Some(reading);
            examples
        }
        () if is_archive => arrays::in_archive(path, options.split.as_deref())?,
        () if is_array => arrays::in_files(path, options.targets.as_deref())?,
        () => folder::find(path, options)?,
    };
    let invalid = |problem| Error::invalid(path, problem);
    let Settled { target, labels, values: targets, respelled } =
        targets.settle(options).map_err(invalid)?;
    let count = (targets.len() / target.stored_values().max(1)) as u64;
    let set = DataSet {
        count,
        dtype,
        shape,
        scale: options.scale,
        target,
        labels: labels.into_iter().collect(),
        columns,
    };
    set.validate().map_err(invalid)?;
    Ok(Found { set, table, respelled, targets, read })
}

impl Found {
    /// `progress` is told of each example. A file that has the same content already is kept, since
    /// runs are bound to its digest.
    pub fn seal(
        self,
        path: &Path,
        (key, cipher): (&Key, Cipher),
        mut progress: impl FnMut(),
    ) -> Result<(), Error> {
        let len = self.set.record_bytes();
        let chunk_len = len.div_ceil(len.div_ceil(MAX_CHUNK_LEN)).max(MIN_CHUNK_LEN);
        let (form, stride) =
            (Form { kind: Kind::Data, cipher, chunk_len }, len.next_multiple_of(chunk_len));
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

/// Unpacks what is gzipped.
fn open(path: &Path) -> Result<Box<dyn Read>, Error> {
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

fn unreadable(path: &Path, error: std::io::Error) -> Error {
    match error.raw_os_error() {
        Some(_) => cloister_vault::Error::io("read", path)(error).into(),
        None => Error::invalid(
            path,
            format!("it is cut short or damaged ({error}); download or save it again"),
        ),
    }
}
