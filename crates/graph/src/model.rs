//! The description that a sealed model stores, as CBOR. `docs/formats.md` specifies it.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{
    Attachment, BlockFormat, DType, Detector, Error, Labels, Language, Origin, Preprocess, Scores,
    TableRecipe, checked_len,
};

/// The number of output channels in one panel of packed weights. See [`Layout::Panels`].
pub const PANEL: usize = 16;

/// Version 2 adds `problem_type`. Version 3 adds `language`, with its operators and weights in
/// blocks, `attachments`, `detector`, `table` and `declared_scores`. Version 4 adds `origin`.
const VERSION: u32 = 4;
const MAX_ENCODED_LEN: usize = 16 << 20;

/// A model's graph and metadata: everything but its large weights. It is not validated until it is
/// [resolved](Self::resolve).
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Model {
    /// The version of ONNX's default operator set that gives the nodes their meaning.
    pub opset: u32,
    /// The tensors that a request must give.
    pub inputs: Vec<Port>,
    /// The tensors that a run returns.
    pub outputs: Vec<Port>,
    /// The greatest length of each named dimension that has one.
    pub bounds: BTreeMap<String, usize>,
    /// The weights and other constant tensors.
    pub constants: Vec<Constant>,
    /// The operators, in topological order.
    pub nodes: Vec<Node>,
    /// The names of the classes, if there are any.
    pub labels: Labels,
    /// How a client turns a photo into an input.
    pub preprocess: Option<Preprocess>,
    /// Whether each output is `[batch, candidates, 5 + classes]`: a box's centre and size as
    /// fractions of the image, the probability of an object, and that of each class.
    ///
    /// Stored files of version 1 may lack this field and `quantization`.
    #[serde(default)]
    pub boxes: bool,
    /// How the outputs describe boxes, if it is a detector of another kind than Darknet's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detector: Option<Detector>,
    /// The scale and zero point of each quantized input and output, by name.
    #[serde(default)]
    pub quantization: BTreeMap<String, Quantization>,
    /// The task that the model's config or its training run declares.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem_type: Option<ProblemType>,
    /// The meaning of the outputs for which the source states it, and the graph may not show it.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub declared_scores: BTreeMap<String, Scores>,
    /// Present if the model generates text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub language: Option<Language>,
    /// The files that are sealed with it, in the order of their sections.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attachments: Vec<Attachment>,
    /// How a client turns a table's rows into inputs.
    #[serde(default, skip_serializing_if = "TableRecipe::is_empty")]
    pub table: TableRecipe,
    /// What it was made from.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
}

/// What a model was trained for, under the names of Hugging Face's `problem_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProblemType {
    /// Each example belongs to exactly one class.
    SingleLabelClassification,
    /// An example may belong to any number of classes.
    MultiLabelClassification,
    /// The outputs are quantities, not scores of classes.
    Regression,
}

/// Affine quantization: an integer stands for `(integer - zero_point) * scale`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Quantization {
    /// The real difference between neighbouring integers.
    pub scale: f32,
    /// The integer that stands for zero.
    pub zero_point: i32,
}

/// The declaration of a model's input or output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Port {
    /// The name that nodes and requests refer to it by.
    pub name: String,
    /// The element type.
    pub dtype: DType,
    /// The length or the name of each axis.
    pub shape: Vec<Dim>,
}

/// One axis of a [`Port`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Dim {
    /// The axis always has this length.
    Fixed(usize),
    /// A dynamic dimension, whose length may change from one request to the next.
    Named(String),
}

/// A weight or another constant tensor, which ONNX calls an initializer.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Constant {
    /// The name that nodes refer to it by.
    pub name: String,
    /// The element type.
    pub dtype: DType,
    /// The logical shape, whatever the layout.
    pub shape: Vec<usize>,
    /// Where its elements are.
    pub data: Data,
}

/// Where the elements of a [`Constant`] are stored.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Data {
    /// In the description, as little-endian bytes. Only these constants can decide shapes.
    Inline(#[serde(with = "serde_bytes")] Vec<u8>),
    /// In a section of the sealed file, which is read on demand.
    Section {
        /// The section's index.
        index: usize,
        /// The order of the elements in it.
        layout: Layout,
    },
}

/// The order in which a tensor's elements are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layout {
    /// Row-major order.
    Plain,
    /// Weights packed for GEMM as `[outputs / 16][weights of an output][16]`, padded with zeros.
    /// With 0, the tensor's first axis counts the outputs; with 1, all the others do; with 2,
    /// the first two of its three axes do.
    Panels(usize),
    /// A language model's matrix `[outputs, depth]`, whose type is `float32` whatever the format.
    Blocks(BlockFormat),
}

/// One use of an operator, with the meaning that ONNX gives it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Node {
    /// The exporter's name for the node, which may be empty.
    pub name: String,
    /// An operator outside ONNX's default domain is written `domain:name`.
    pub operator: String,
    /// The names of the values that it reads. An empty name omits an optional input.
    pub inputs: Vec<String>,
    /// The names of the values that it defines. An empty name omits an optional output.
    pub outputs: Vec<String>,
    /// The operator's settings, by name.
    pub attributes: BTreeMap<String, Attribute>,
}

/// The value of a node's attribute.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Attribute {
    /// An integer, which also serves as a flag.
    Int(i64),
    /// A list of integers.
    Ints(Vec<i64>),
    /// A float.
    Float(f32),
    /// A list of floats.
    Floats(Vec<f32>),
    /// A UTF-8 string.
    Text(String),
    /// A list of UTF-8 strings.
    Texts(Vec<String>),
    /// A small tensor, whose data is inline.
    Tensor(Box<Constant>),
    /// A subgraph of an `If`, a `Loop` or a `Scan`.
    Branch(Box<Branch>),
}

/// The `then` or `else` subgraph of an `If`, or the body of a `Loop` or a `Scan`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Branch {
    /// The outer values that it uses: its name for each, and the position among its node's inputs.
    pub inputs: BTreeMap<String, usize>,
    /// The names of a body's own inputs. Its node has as many inputs before the outer values.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parameters: Vec<String>,
    /// Its operators, in topological order.
    pub nodes: Vec<Node>,
    /// The names of its results.
    pub outputs: Vec<String>,
}

impl Model {
    /// Serializes the model as a four-byte version and then CBOR. The version is the oldest that
    /// can hold the model, since checkpoints are bound to these bytes.
    pub fn encode(&self) -> Result<Vec<u8>, Error> {
        let version = match self {
            Self { origin: Some(_), .. } => VERSION,
            _ if self.language.is_some() || !self.attachments.is_empty() => 3,
            _ if !self.table.is_empty() || !self.declared_scores.is_empty() => 3,
            _ if self.has_new_layers() => 3,
            Self { detector: Some(_), .. } => 3,
            Self { preprocess: Some(Preprocess { bars: Some(_), .. }), .. } => 3,
            Self { problem_type: Some(_), .. } => 2,
            _ => 1,
        };
        let mut bytes = version.to_le_bytes().to_vec();
        ciborium::into_writer(self, &mut bytes).expect("writing to memory succeeds");
        check_len(&bytes)?;
        Ok(bytes)
    }

    /// Whether it has an attribute or a layout that version 2 lacks.
    fn has_new_layers(&self) -> bool {
        let nodes = self.nodes.iter().flat_map(Node::with_branches);
        let is_new = |attribute: &Attribute| match attribute {
            Attribute::Branch(branch) => !branch.parameters.is_empty(),
            other => matches!(other, Attribute::Texts(_)),
        };
        let is_stack =
            |it: &Constant| matches!(it.data, Data::Section { layout: Layout::Panels(2), .. });
        nodes.flat_map(|node| node.attributes.values()).any(is_new)
            || self.constants.iter().any(is_stack)
    }

    /// Parses a description, and checks it against the lengths of its file's `sections`.
    pub fn decode(bytes: &[u8], sections: &[u64]) -> Result<Self, Error> {
        let model = Self::parse(bytes)?;
        if model.section_lens()? != sections {
            return Err(Error::Malformed("its sections do not fit its constants".into()));
        }
        Ok(model)
    }

    /// Parses a description without checking it against a file.
    pub fn parse(bytes: &[u8]) -> Result<Self, Error> {
        // The parser's own message could quote the description, which is secret.
        let unreadable = || Error::Malformed("its description cannot be read".into());
        check_len(bytes)?;
        let (version, cbor) = bytes.split_first_chunk().ok_or_else(unreadable)?;
        match u32::from_le_bytes(*version) {
            1..=VERSION => {}
            newer => return Err(Error::TooNew(newer)),
        }
        let model: Self = ciborium::from_reader(cbor).map_err(|_| unreadable())?;
        model.preprocess.iter().try_for_each(Preprocess::validate).map_err(Error::Malformed)?;
        model.language.iter().try_for_each(Language::validate).map_err(Error::Malformed)?;
        model.origin.iter().try_for_each(Origin::validate).map_err(Error::Malformed)?;
        Ok(model)
    }

    /// The length of each section in bytes: the weights, and then the attachments.
    pub fn section_lens(&self) -> Result<Vec<u64>, Error> {
        let is_too_large = |file: &Attachment| match &file.name[..] {
            Attachment::ONNX_SOURCE => file.len > 1 << 31,
            _ => file.len > Attachment::MAX_BYTES,
        };
        if self.attachments.iter().any(is_too_large) {
            let limit = Attachment::MAX_BYTES >> 20;
            return Err(Error::Malformed(format!("a file beside its weights is over {limit} MiB")));
        }
        let files = self.attachments.iter().map(|file| file.len);
        Ok(self.weight_lens()?.into_iter().chain(files).collect())
    }

    /// The length of each section of weights. Constants number theirs in order, from zero.
    pub fn weight_lens(&self) -> Result<Vec<u64>, Error> {
        let mut lens = Vec::new();
        for constant in &self.constants {
            let Data::Section { index, layout } = constant.data else { continue };
            if index != lens.len() {
                return Err(Error::Malformed("its sections are out of order".into()));
            }
            let bytes = layout.stored_bytes(constant.dtype, &constant.shape);
            lens.push(bytes.map_err(Error::Malformed)? as u64);
        }
        Ok(lens)
    }
}

fn check_len(encoded: &[u8]) -> Result<(), Error> {
    if encoded.len() > MAX_ENCODED_LEN {
        let limit = MAX_ENCODED_LEN >> 20;
        return Err(Error::Malformed(format!("its graph and labels take over {limit} MiB")));
    }
    Ok(())
}

impl Layout {
    /// Views `shape` as the matrix of `Panels(axis)`: returns the number of outputs, and the number
    /// of weights for each.
    pub fn matrix(axis: usize, shape: &[usize]) -> Option<(usize, usize)> {
        match (axis, shape) {
            (0, [outputs, rest @ ..]) => Some((*outputs, rest.iter().product())),
            (1, [depth, rest @ ..]) if !rest.is_empty() => Some((rest.iter().product(), *depth)),
            (2, [stack, outputs, depth]) => Some((stack * outputs, *depth)),
            _ => None,
        }
    }

    /// The bytes that a tensor takes in this layout.
    pub fn stored_bytes(self, dtype: DType, shape: &[usize]) -> Result<usize, String> {
        let len = self.stored_len(shape)?;
        match (self, dtype, shape) {
            (Self::Blocks(format), DType::Float32, &[outputs @ (1..), depth @ (1..)])
                if !format.is_quantized() || depth.is_multiple_of(format.block_len()) =>
            {
                Ok(outputs.div_ceil(BlockFormat::PANEL_ROWS) * format.panel_bytes(depth))
            }
            (Self::Blocks(format), ..) => {
                Err(format!("{dtype} {shape:?} cannot be stored in blocks of {format:?}"))
            }
            _ => Ok(len * dtype.size()),
        }
    }

    /// The elements that a tensor of `shape` takes in this layout, with the padding of its panels.
    pub fn stored_len(self, shape: &[usize]) -> Result<usize, String> {
        let len = checked_len(shape)?;
        let Self::Panels(axis) = self else { return Ok(len) };
        let (outputs, depth) = Self::matrix(axis, shape)
            .ok_or_else(|| format!("shape {shape:?} has no panels along axis {axis}"))?;
        Ok(outputs.next_multiple_of(PANEL) * depth)
    }
}

impl Node {
    /// The node's name in messages. Exporters often leave `name` empty, and its first output is
    /// used then.
    pub fn label(&self) -> &str {
        match self.outputs.first() {
            Some(output) if self.name.is_empty() => output,
            _ => &self.name,
        }
    }

    /// The PyTorch module in a name such as `/encoder/layer.0/query/MatMul`.
    pub fn module(&self) -> Option<String> {
        let (path, _) = self.name.strip_prefix('/')?.rsplit_once('/')?;
        let mut parts: Vec<&str> = Vec::new();
        for part in path.split('/') {
            // The members of a Sequential repeat its name.
            parts.pop_if(|outer| part.strip_prefix(*outer).is_some_and(|it| it.starts_with('.')));
            parts.push(part);
        }
        Some(parts.join("."))
    }

    /// Lists this node and the nodes of its branches, at any depth.
    pub fn with_branches(&self) -> Vec<&Self> {
        let nested = self.attributes.values().flat_map(|attribute| match attribute {
            Attribute::Branch(branch) => &branch.nodes[..],
            _ => &[],
        });
        [self].into_iter().chain(nested.flat_map(Self::with_branches)).collect()
    }

    /// The attribute `name`, if it is present and an integer.
    pub fn int(&self, name: &str) -> Option<i64> {
        match self.attributes.get(name) {
            Some(&Attribute::Int(value)) => Some(value),
            _ => None,
        }
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let dims = self.shape.iter().map(|dim| match dim {
            Dim::Fixed(len) => len.to_string(),
            Dim::Named(name) => name.escape_debug().to_string(),
        });
        write!(f, "{} [{}]", self.dtype, dims.collect::<Vec<_>>().join(", "))
    }
}
