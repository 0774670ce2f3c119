//! From the files and arrays that people have to the tensors that a model takes.

use std::path::{Path, PathBuf};

pub use cloister_formats::photo::Region;
use cloister_formats::photo::{Frame, Photo};
use cloister_formats::{arrays, preprocess};
use cloister_graph::{Port, Preprocess, Scalar, Tensor};

use crate::Error;

/// Collects the inputs of one request.
pub struct Inputs<'a> {
    ports: &'a [Port],
    preprocess: Option<&'a Preprocess>,
    given: Vec<(String, Tensor)>,
    /// The photo among them, and the part of it that the model sees.
    pub photo: Option<(PathBuf, Region)>,
    /// What the person should be told, though nothing is wrong.
    pub warnings: Vec<String>,
}

impl<'a> Inputs<'a> {
    pub fn new(ports: &'a [Port], preprocess: Option<&'a Preprocess>) -> Self {
        Self { ports, preprocess, given: Vec::new(), photo: None, warnings: Vec::new() }
    }

    /// Converts between widths of floats, and to integers from booleans or where no value changes.
    pub fn add(&mut self, name: &str, mut tensor: Tensor) -> Result<(), Error> {
        let port = self.port(Some(name))?;
        let (from, to) = (tensor.dtype(), port.dtype);
        let [least, greatest] = to.range().map(Scalar::whole);
        let in_range = |value: Scalar| (least..=greatest).contains(&value.whole());
        if from != to
            && ((from.is_float() && to.is_float())
                || (!from.is_float() && to.is_integer() && tensor.view().values().all(in_range)))
        {
            tensor = tensor.view().cast(to);
        }
        port.check(tensor.dtype(), tensor.shape())?;
        self.given.push((port.name.clone(), tensor));
        Ok(())
    }

    /// A `.npy`, `.npz`, JPEG or PNG file, told apart by content. Without a name, it is for the
    /// next input that has none, or if it is an archive, for those that its arrays are named after.
    pub fn add_file(&mut self, name: Option<&str>, path: &Path) -> Result<(), Error> {
        let Some(mut arrays) = arrays::read(path)? else {
            return self.add_photo(self.port(name)?, path);
        };
        if let Some(name) = name.filter(|_| arrays.len() > 1) {
            arrays.retain(|(entry, _)| entry.as_deref() == Some(name));
        }
        if arrays.is_empty() {
            let wanted = name.map_or(String::new(), |name| format!(" called {name:?}"));
            return Err(Error::input(format!("{} has no array{wanted}", path.display())));
        }
        let is_only = arrays.len() == 1 && self.ports.len() == 1;
        for (entry, tensor) in arrays {
            // NumPy calls the arrays that it was given no names for arr_0, arr_1 and so on.
            let is_input = |entry: &str| self.ports.iter().any(|port| port.name == entry);
            let own =
                entry.as_deref().filter(|e| is_input(e) || !(is_only || e.starts_with("arr_")));
            self.add(&self.port(name.or(own))?.name, tensor)?;
        }
        Ok(())
    }

    fn add_photo(&mut self, port: &Port, path: &Path) -> Result<(), Error> {
        let photo = Photo::read(path)?;
        let frame = Frame::of(port).ok_or_else(|| {
            Error::input(format!("input {:?} is {port}, not an image; give a .npy file", port.name))
        })?;
        let steps = self.preprocess.cloned().unwrap_or_else(|| {
            self.warnings.push(
                "the model does not say how to prepare a photo, so the usual steps are assumed; \
                 seal it with --preprocess if it needs others"
                    .into(),
            );
            preprocess::assumed(frame)
        });
        let (tensor, region) = photo.to_tensor(&steps, port, frame).map_err(Error::input)?;
        self.photo = Some((path.to_owned(), region));
        self.add(&port.name, tensor)
    }

    fn port(&self, name: Option<&str>) -> Result<&'a Port, Error> {
        if let Some(name) = name {
            return Ok(&self.ports[Port::position(self.ports, "input", name)?]);
        }
        let is_free = |port: &&Port| self.given.iter().all(|(name, _)| *name != port.name);
        let surplus =
            || Error::input(format!("too many inputs: the model takes {}", self.ports.len()));
        self.ports.iter().find(is_free).ok_or_else(surplus)
    }

    /// In the model's order.
    pub fn finish(&mut self) -> Result<Vec<Tensor>, Error> {
        Ok(Port::arrange(self.ports, std::mem::take(&mut self.given))?)
    }
}
