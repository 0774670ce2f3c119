//! Examples and targets as two arrays: IDX files, `.npy` files, or entries of an `.npz` archive.

use std::io::{self, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use cloister_graph::{DType, checked_len};

use super::targets::MAX_VALUES;
use super::{Examples, Targets, open, unreadable};
use crate::Error;
use crate::arrays::{ArrayHeader, NPY_MAGIC, elements, npy_header};

const EXAMPLES: &[&str] = &["x", "images", "image", "data", "inputs", "input", "features", "arr_0"];
const TARGETS: &[&str] = &["y", "labels", "label", "targets", "target", "classes", "arr_1"];
const MAX_ROW_LEN: usize = 64 << 20;

struct Array {
    path: PathBuf,
    entry: Option<String>,
}

pub(super) fn starts_one(start: &[u8]) -> bool {
    start.starts_with(NPY_MAGIC) || matches!(start, [0, 0, 8..=14, 1..=8, ..])
}

pub(super) fn in_files(path: &Path, targets: Option<&Path>) -> Result<Examples, Error> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let beside = path.with_file_name(name.replace("images", "labels").replace("idx3", "idx1"));
    let targets = targets.or(Some(&*beside).filter(|beside| *beside != path && beside.exists()));
    let targets = targets.ok_or_else(|| {
        Error::invalid(path, "it has no labels; give their file as a second argument")
    })?;
    let [examples, targets] = [path, targets].map(|path| Array { path: path.into(), entry: None });
    pair(examples, &targets)
}

pub(super) fn in_archive(path: &Path, split: Option<&str>) -> Result<Examples, Error> {
    let archive = archive(path)?;
    let names: Vec<String> = archive.file_names().flatten().map(|name| name.to_string()).collect();
    if names.iter().any(|name| name == "arr_2.npy") {
        let problem = "it has over two arrays without names; save it with np.savez(path, x=…, y=…)";
        return Err(Error::invalid(path, problem));
    }
    let find = |kinds: &[&str]| {
        let called = |wanted: Vec<String>| {
            names.iter().find(|name| {
                wanted.iter().any(|stem| name.eq_ignore_ascii_case(&format!("{stem}.npy")))
            })
        };
        let part = split.unwrap_or("train");
        let whole =
            called(kinds.iter().map(|&kind| kind.into()).collect()).filter(|_| split.is_none());
        let entry = whole.or_else(|| {
            called(
                kinds
                    .iter()
                    .flat_map(|kind| [format!("{kind}_{part}"), format!("{part}_{kind}")])
                    .collect(),
            )
        });
        let [x, y] =
            ["x", "y"].map(|stem| split.map_or(stem.into(), |part| format!("{stem}_{part}")));
        let missing = || {
            Error::invalid(
                path,
                format!(
                    "it needs arrays called {x} and {y}, but has {:?}",
                    &names[..names.len().min(20)]
                ),
            )
        };
        Ok::<_, Error>(Array { path: path.into(), entry: Some(entry.ok_or_else(missing)?.clone()) })
    };
    pair(find(EXAMPLES)?, &find(TARGETS)?)
}

fn archive(path: &Path) -> Result<zip::ZipArchive<BufReader<std::fs::File>>, Error> {
    zip::ZipArchive::new(BufReader::new(cloister_vault::open_regular(path)?)).map_err(|error| {
        Error::invalid(path, format!("it is not a whole .npz archive ({error}); save it again"))
    })
}

fn pair(examples: Array, targets: &Array) -> Result<Examples, Error> {
    let [(dtype, shape), (_, wanted)] = [examples.peek()?, targets.peek()?];
    if shape[0] != wanted[0] {
        return Err(examples
            .invalid(format!("it has {} examples, but there are {} labels", shape[0], wanted[0])));
    }
    let (width, mut values) = (wanted[1..].iter().product(), Vec::new());
    if wanted[0].saturating_mul(width) > MAX_VALUES || wanted.len() > shape.len().max(2) {
        return Err(targets
            .invalid(format!("{wanted:?} is too large for targets; name the examples first")));
    }
    targets.each_row(false, &mut |row| {
        values.extend(row.as_chunks().0.iter().map(|&value| f32::from_le_bytes(value)));
        Ok(())
    })?;
    let dtype = if dtype == DType::Uint8 { dtype } else { DType::Float32 };
    let read = Box::new(move |take: &mut dyn FnMut(&[u8]) -> _| examples.each_row(true, take));
    Ok(Examples {
        dtype,
        shape: shape[1..].into(),
        columns: Vec::new(),
        targets: Targets::Numbers(width, values),
        read,
    })
}

impl Array {
    fn peek(&self) -> Result<(DType, Vec<usize>), Error> {
        self.visit(|array_header, _| Ok((array_header.dtype, array_header.shape)))
    }

    /// Passes each row to `take` as `float32`, or as `uint8` if it has that type and `keeps_bytes`.
    fn each_row(
        &self,
        keeps_bytes: bool,
        take: &mut dyn FnMut(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.visit(|array_header, source| {
            let (dtype, count, len) = (
                array_header.dtype,
                array_header.shape[0],
                array_header.shape[1..].iter().product::<usize>(),
            );
            let swaps = array_header.is_big_endian && !array_header.is_column_major;
            let mut source: Box<dyn Read> = match array_header.is_column_major {
                true => Box::new(Cursor::new(
                    elements(array_header, source, u64::MAX)
                        .map_err(|problem| self.invalid(problem))?
                        .bytes()
                        .to_vec(),
                )),
                false => Box::new(source),
            };
            // The buffers grow only as bytes arrive, so a false header cannot exhaust memory.
            let (mut row, mut floats) = (Vec::new(), Vec::new());
            for number in 0..count {
                row.clear();
                let read = (&mut source).take((len * dtype.size()) as u64).read_to_end(&mut row);
                if read.map_err(|error| unreadable(&self.path, error))? < len * dtype.size() {
                    return Err(unreadable(&self.path, io::ErrorKind::UnexpectedEof.into()));
                }
                if keeps_bytes && dtype == DType::Uint8 {
                    take(&row)?;
                    continue;
                }
                row.chunks_mut(dtype.size()).filter(|_| swaps).for_each(<[u8]>::reverse);
                floats.clear();
                floats.extend((0..len).map(|at| dtype.read(&row, at).real() as f32));
                if !floats.iter().all(|value| value.is_finite()) {
                    return Err(self.invalid(format!(
                        "row {number} has a value that is not finite; fill it in or drop the row"
                    )));
                }
                take(bytemuck::cast_slice(&floats))?;
            }
            // Read to the end, where an archive verifies its checksum.
            match io::copy(&mut source.take(1), &mut io::sink())
                .map_err(|error| unreadable(&self.path, error))?
            {
                0 => Ok(()),
                _ => Err(self.invalid("it has more bytes than its header says")),
            }
        })
    }

    fn visit<T>(
        &self,
        work: impl FnOnce(ArrayHeader, &mut dyn Read) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut container = self.entry.as_ref().map(|_| archive(&self.path)).transpose()?;
        let mut source: Box<dyn Read> = match container.as_mut().zip(self.entry.as_ref()) {
            Some((archive, name)) => Box::new(BufReader::new(
                archive.by_name(name).map_err(|error| self.invalid(error))?,
            )),
            None => open(&self.path)?,
        };
        let mut start = [0; 4];
        source.read_exact(&mut start).map_err(|error| unreadable(&self.path, error))?;
        let array_header = match start {
            [0, 0, code, rank] => idx_header(code, rank, &mut source),
            [0x93, ..] => npy_header(&mut (&start[..]).chain(&mut source)),
            _ => Err("it is not an IDX or .npy file".into()),
        };
        let array_header = array_header.map_err(|problem| self.invalid(problem))?;
        match array_header.shape.split_first().map(|(&count, rest)| (count, checked_len(rest))) {
            Some((1.., Ok(1..=MAX_ROW_LEN))) => work(array_header, &mut source),
            _ => Err(self.invalid(format!(
                "its shape is {:?}, which has no rows, or empty or huge ones",
                array_header.shape
            ))),
        }
    }

    fn invalid(&self, problem: impl std::fmt::Display) -> Error {
        let entry = self.entry.as_ref().map_or(String::new(), |name| format!("entry {name:?}: "));
        Error::invalid(&self.path, format!("{entry}{problem}"))
    }
}

fn idx_header(code: u8, rank: u8, source: &mut impl Read) -> Result<ArrayHeader, String> {
    let dtype = match code {
        8 => DType::Uint8,
        9 => DType::Int8,
        11 => DType::Int16,
        12 => DType::Int32,
        13 => DType::Float32,
        14 => DType::Float64,
        _ => return Err("it is not an IDX file".into()),
    };
    let mut lens = vec![[0; 4]; rank.into()];
    source.read_exact(lens.as_flattened_mut()).map_err(|_| "it is cut short")?;
    let shape = lens.into_iter().map(|len| u32::from_be_bytes(len) as usize).collect();
    Ok(ArrayHeader { dtype, shape, is_big_endian: true, is_column_major: false })
}
