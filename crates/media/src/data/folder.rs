//! Photos in a folder for each class.

use std::path::{Path, PathBuf};

use cloister_graph::{DType, Dim, Port, Preprocess};

use super::{Examples, Options, Targets};
use crate::Error;
use crate::photo::{ImageInput, Photo};

const MAX_DEPTH: usize = 8;
/// All extensions of images, also unsupported ones, so that a photo that cannot be read is refused
/// instead of silently skipped.
const ENDINGS: &[&str] = &[
    "jpg", "jpeg", "jfif", "png", "avif", "bmp", "gif", "heic", "pgm", "ppm", "tif", "tiff", "webp",
];

pub(super) fn find(path: &Path, options: &Options) -> Result<Examples, Error> {
    let (mut names, mut classes, mut files) = (Vec::new(), Vec::new(), Vec::new());
    for folder in entries(path)?.into_iter().filter(|entry| entry.is_dir()) {
        gather(&folder, 0, &mut files)?;
        classes.resize(files.len(), names.len() as u32);
        names.push(folder.file_name().unwrap_or_default().to_string_lossy().into_owned());
    }
    let first = files.first().ok_or_else(|| {
        Error::invalid(path, "it needs a folder of JPEG or PNG files for each class")
    })?;
    if names.iter().any(|name| name == "train")
        && names.iter().any(|name| ["test", "val", "valid"].contains(&&name[..]))
    {
        return Err(Error::invalid(
            path,
            "its folders are parts of a data set, not classes; seal each of them",
        ));
    }
    let (size, is_resized) = (
        options.size.map_or_else(|| Photo::read(first).map(|photo| size_of(&photo)), Ok)?,
        options.size.is_some(),
    );
    let channels = match options.channels {
        Some(channels @ (1 | 3)) => channels,
        Some(_) => return Err(Error::invalid(path, "--channels must be 1 or 3")),
        None if are_grey(&files)? => 1,
        None => 3,
    };
    let (steps, shape) =
        (Preprocess::filling(size), vec![channels, size[0] as usize, size[1] as usize]);
    steps.validate().map_err(|problem| Error::invalid(path, problem))?;
    let is_16_bit = files.iter().any(|file| Photo::is_16_bit(file));
    let dtype = if is_16_bit { DType::Uint16 } else { DType::Uint8 };
    let port =
        Port { name: String::new(), dtype, shape: shape.iter().copied().map(Dim::Fixed).collect() };
    let read = move |take: &mut dyn FnMut(&[u8]) -> _| {
        files.iter().try_for_each(|file| {
            let photo = Photo::read(file)?;
            let photo = if is_16_bit { photo.into_16_bit() } else { photo };
            if let own @ [height, width] = size_of(&photo) && own != size && !is_resized {
                let problem = format!("it is {height}x{width}, and the first photo {}x{}; give the model's size with --size", size[0], size[1]);
                return Err(Error::invalid(file, problem));
            }
            let tensor = photo.to_tensor(&steps, &port, ImageInput { channels, channels_last: false, size: Some(size) });
            take(tensor.map_err(|problem| Error::invalid(file, problem))?.0.bytes())
        })
    };
    Ok(Examples {
        dtype,
        shape,
        columns: Vec::new(),
        targets: Targets::Names(names, classes),
        read: Box::new(read),
    })
}

fn size_of(photo: &Photo) -> [u32; 2] {
    [photo.0.height(), photo.0.width()]
}

fn are_grey(files: &[PathBuf]) -> Result<bool, Error> {
    for file in files {
        if Photo::read(file)?.0.pixels().any(|pixel| pixel.0 != [pixel[0]; 3]) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn gather(folder: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<(), Error> {
    if depth == MAX_DEPTH {
        return Err(Error::invalid(
            folder,
            format!("it is over {MAX_DEPTH} folders deep, or a link leads in a circle"),
        ));
    }
    for entry in entries(folder)? {
        if entry.is_dir() {
            gather(&entry, depth + 1, files)?;
        } else if entry
            .extension()
            .is_some_and(|own| ENDINGS.iter().any(|ending| own.eq_ignore_ascii_case(ending)))
        {
            files.push(entry);
        }
    }
    Ok(())
}

/// Lists a folder in sorted order, without hidden files and system folders.
fn entries(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let listed =
        std::fs::read_dir(folder).and_then(|entries| entries.collect::<Result<Vec<_>, _>>());
    let is_wanted = |entry: &std::fs::DirEntry| {
        let name = entry.file_name();
        !name.as_encoded_bytes().starts_with(b".") && name != "__MACOSX" && name != "lost+found"
    };
    let listed = listed.map_err(cloister_vault::Error::io("read", folder))?;
    let mut paths: Vec<_> =
        listed.into_iter().filter(is_wanted).map(|entry| entry.path()).collect();
    paths.sort();
    Ok(paths)
}
