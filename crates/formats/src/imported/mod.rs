//! A model that has been read from any format, and the passes that prepare it for sealing.

mod batch_norm;
mod builder;
mod detector;
mod folding;
mod layouts;
mod nodes;
pub(crate) mod panels;
mod parameters;
mod recurrent;
pub(crate) mod tail;
mod training;
mod weight;

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::path::Path;

use cloister_graph::{Attachment, Constant, DType, Data, Dim, Graph, Layout, Model, Port};
use cloister_vault::file::Output;
use cloister_vault::{Access, Cipher, Key, Kind, Writer};

pub(crate) use self::builder::ModelBuilder;
#[cfg(feature = "files")]
pub(crate) use self::builder::ints;
pub(crate) use self::detector::DetectorHint;
pub(crate) use self::nodes::prune;
pub(crate) use self::weight::{SourceFile, Weight, WeightData};
use crate::Error;

/// Constants up to this size go into the description, where they can decide shapes.
pub(crate) const INLINE_BYTES: usize = 512;

/// A model as a reader produced it: not yet validated, and with its large weights still unread.
pub struct ImportedModel {
    /// The graph and metadata. It has no constants yet, and its outputs' shapes are only what the
    /// source declares.
    pub model: Model,
    pub(crate) weights: HashMap<String, Weight>,
    /// The files to seal with it, by name, each as a list of bytes.
    pub(crate) attachments: Vec<(String, Weight)>,
    pub(crate) detector_hint: DetectorHint,
}

/// A validated model that is ready to be sealed.
pub struct PreparedModel {
    /// The description that the sealed file will store.
    pub model: Model,
    sections: Vec<(Weight, Layout)>,
    /// Whether sealing trades more reads for less memory, to stay within a budget.
    saves_memory: bool,
}

/// The weights that are stored otherwise than would be best for inference.
#[derive(Default)]
struct Placement {
    /// These get a section, however small they are.
    stored: HashSet<String>,
    /// These are stored once and in row-major order, whatever uses them.
    plain: HashSet<String>,
}

/// Whether a sealed model generates text, or has matrices that only such a model may have.
pub(crate) fn is_language_model(model: &Model) -> bool {
    let is_in_blocks =
        |it: &Constant| matches!(it.data, Data::Section { layout: Layout::Blocks(_), .. });
    model.language.is_some() || model.constants.iter().any(is_in_blocks)
}

impl ImportedModel {
    /// The files that its unread weights are in, with repeats.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.weights.values().filter_map(Weight::file)
    }

    /// Reads one of the files to seal with it.
    pub fn attachment(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        let found = self.attachments.iter().find(|(own, _)| own == name);
        found.map(|(_, content)| Ok(content.tensor()?.bytes().to_vec())).transpose()
    }

    /// Adds a file to seal with it, or replaces the one of that name.
    pub fn attach(&mut self, name: &str, bytes: Vec<u8>) -> Result<(), Error> {
        let content =
            Weight::new(DType::Uint8, vec![bytes.len()], WeightData::Memory(bytes.into()));
        let content = content.map_err(cloister_graph::Error::Malformed)?;
        match self.attachments.iter_mut().find(|(own, _)| own == name) {
            Some((_, old)) => *old = content,
            None => self.attachments.push((name.into(), content)),
        }
        Ok(())
    }

    /// Simplifies the graph, lays out its weights and checks every node.
    pub fn prepare(mut self) -> Result<PreparedModel, Error> {
        self.simplify()?;
        folding::fold_weights(&mut self)?;
        recurrent::split_directions(&mut self);
        nodes::widen_for_each_use(&mut self);
        batch_norm::fold(&mut self)?;
        let tail = tail::cut(&mut self)?;
        self.finish(&Placement::default(), tail)
    }

    fn simplify(&mut self) -> Result<(), Error> {
        nodes::prune(&mut self.model)?;
        self.model.check_operators()?;
        self.model.check_dimensions(self.model.bounds.keys())?;
        nodes::alias_weights(self);
        Ok(())
    }

    /// Lays out the weights and validates the graph.
    fn finish(
        mut self,
        placement: &Placement,
        tail: Option<Model>,
    ) -> Result<PreparedModel, Error> {
        let hint = std::mem::take(&mut self.detector_hint);
        let mut prepared = self.place_weights(placement)?;
        let graph = prepared.describe_outputs()?;
        let shapes = graph.outputs().iter().map(|&id| graph[id].shape.clone());
        let outputs = match tail {
            Some(tail) => prepared.attach_tail(tail, &graph)?,
            None => prepared.model.outputs.iter().cloned().zip(shapes).collect(),
        };
        detector::settle(&mut prepared.model, hint, &outputs)?;
        prepared.check_labels()?;
        Ok(prepared)
    }

    /// Makes a name from `base` that no weight has yet.
    pub(crate) fn fresh_name(&self, base: &str) -> String {
        let names = (1..).map(|copy| format!("{base}#{copy}"));
        let mut unused = names.filter(|name| !self.weights.contains_key(name));
        unused.next().expect("there are endless names")
    }

    /// Makes a constant for each layout that a weight is used in, in the order of first use, so
    /// that a run reads the file from front to back.
    fn place_weights(mut self, placement: &Placement) -> Result<PreparedModel, Error> {
        let layouts = layouts::choose(&self);
        let mut nodes = std::mem::take(&mut self.model.nodes);
        let mut sections = Vec::new();
        let mut placed: HashMap<(String, Layout), String> = HashMap::new();
        let mut named = HashSet::new();
        let mut place = |imported: &mut Self, name: &str, wanted: Layout| {
            let Some(weight) = imported.weights.get(name).cloned() else {
                return Ok(name.to_owned());
            };
            let is_inline = weight.byte_len() <= INLINE_BYTES
                && !placement.stored.contains(name)
                && !matches!(wanted, Layout::Blocks(_));
            let is_plain = is_inline
                || (placement.plain.contains(name) && !matches!(wanted, Layout::Blocks(_)));
            let key = (name.to_owned(), if is_plain { Layout::Plain } else { wanted });
            if let Some(name) = placed.get(&key) {
                return Ok::<_, Error>(name.clone());
            }
            let name =
                if named.insert(name.to_owned()) { name.into() } else { imported.fresh_name(name) };
            imported.weights.insert(name.clone(), weight.clone());
            let (dtype, shape) = (weight.dtype, weight.shape.clone());
            let data = if is_inline {
                Data::Inline(weight.tensor()?.bytes().to_vec())
            } else {
                sections.push((weight, key.1));
                Data::Section { index: sections.len() - 1, layout: key.1 }
            };
            imported.model.constants.push(Constant { name: name.clone(), dtype, shape, data });
            placed.insert(key, name.clone());
            Ok(name)
        };
        for output in self.model.outputs.clone() {
            place(&mut self, &output.name, Layout::Plain)?;
        }
        for (input, layout) in nodes.iter_mut().flat_map(|node| &mut node.inputs).zip(layouts) {
            *input = place(&mut self, input, layout)?;
        }
        let mut attachments = Vec::new();
        for (name, content) in self.attachments {
            attachments.push(Attachment { name, len: content.byte_len() as u64 });
            sections.push((content, Layout::Plain));
        }
        let model = Model { nodes, attachments, ..self.model };
        Ok(PreparedModel { model, sections, saves_memory: false })
    }
}

impl PreparedModel {
    /// The total size of all sections.
    pub fn weight_bytes(&self) -> Result<u64, Error> {
        Ok(self.model.section_lens()?.iter().sum())
    }

    /// The files that its sections are read from.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        let files: HashSet<&Path> =
            self.sections.iter().filter_map(|(weight, _)| weight.file()).collect();
        files.into_iter()
    }

    /// Writes the sealed file, unless the existing one has the same content. `progress` is called
    /// with the size of each piece of weights that is written.
    pub fn seal(
        &self,
        path: &Path,
        secret: (&Key, Cipher),
        progress: impl FnMut(usize),
    ) -> Result<(), Error> {
        let file = Output::Sealed(Kind::Model).create(path, Access::Usual)?;
        Ok(self.seal_into(file, path, secret, progress)?.commit_sealed(secret.0)?)
    }

    /// Writes the sealed file to `sink`, which `path` names in errors.
    pub fn seal_into<Sink: Write>(
        &self,
        sink: Sink,
        path: &Path,
        (key, cipher): (&Key, Cipher),
        mut progress: impl FnMut(usize),
    ) -> Result<Sink, Error> {
        let (description, lens) = (self.model.encode()?, self.model.section_lens()?);
        let mut writer =
            Writer::start(sink, path, key, (Kind::Model, cipher).into(), &description, &lens)?;
        for (weight, layout) in &self.sections {
            panels::write(weight, *layout, self.saves_memory, &mut |bytes| {
                progress(bytes.len());
                Ok(writer.write(bytes)?)
            })?;
        }
        Ok(writer.into_sink())
    }

    /// Resolves the graph once, and replaces the declared types and shapes of the outputs with the
    /// inferred ones.
    fn describe_outputs(&mut self) -> Result<Graph, cloister_graph::Error> {
        let sample = self.model.sample();
        let graph = self.model.resolve(&sample.shapes).map_err(|error| {
            let guesses = sample.guesses.iter().map(|(name, len)| format!("--dim {name}={len}"));
            match guesses.collect::<Vec<_>>().join(" ") {
                none if none.is_empty() => error,
                guesses => cloister_graph::Error::Input(format!(
                    "{error}\nNo lengths were found that the model accepts; it got furthest as if \
                     with {guesses}. If those are the cause, give ones that suit it"
                )),
            }
        })?;
        let is_dynamic = self.model.is_dynamic();
        for (port, &id) in self.model.outputs.iter_mut().zip(graph.outputs()) {
            let found = &graph[id];
            let dim = |(axis, &len): (usize, &usize)| match port
                .shape
                .get(axis)
                .filter(|_| port.shape.len() == found.shape.len())
            {
                _ if !is_dynamic => Dim::Fixed(len),
                Some(Dim::Fixed(declared)) if *declared == len => Dim::Fixed(len),
                Some(Dim::Named(name)) => Dim::Named(name.clone()),
                _ => Dim::Named(format!("{}_{axis}", port.name)),
            };
            let shape = found.shape.iter().enumerate().map(dim).collect();
            *port = Port { name: port.name.clone(), dtype: found.dtype, shape };
        }
        Ok(graph)
    }

    /// Checks that there is one label for each class. One too few or too many would silently name
    /// the wrong classes.
    pub fn check_labels(&self) -> Result<(), cloister_graph::Error> {
        let (count, outputs) = (self.model.labels.len(), &self.model.outputs);
        let scores = count + if self.model.boxes { 5 } else { 0 };
        let may_fit = |dim: &Dim| !matches!(dim, Dim::Fixed(len) if *len != scores);
        // Here the classes need not have an axis of their own.
        if self.model.detector.is_some() || self.model.has_tail() {
            return Ok(());
        }
        if count == 0 || outputs.iter().any(|port| port.shape.iter().skip(1).any(may_fit)) {
            return Ok(());
        }
        Err(cloister_graph::Error::Input(format!(
            "there are {count} labels, but output {:?} is {}{}; give one label for each class",
            outputs[0].name,
            outputs[0],
            if self.model.boxes { " (5 + classes)" } else { "" }
        )))
    }
}
