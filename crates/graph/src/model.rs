//! The description that a sealed model stores, as CBOR. `docs/formats.md` specifies it.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{DType, Error, Labels, Preprocess, ProblemType, checked_len};

/// Outputs in one panel of weights.
pub const PANEL: usize = 16;

/// Version 2 adds `problem_type`.
const VERSION: u32 = 2;
const MAX_ENCODED_LEN: usize = 16 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Model {
    /// The version of ONNX's default operator set that gives the nodes their meaning.
    pub opset: u32,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// The greatest length of each named dimension that has one.
    pub bounds: BTreeMap<String, usize>,
    pub constants: Vec<Constant>,
    /// In an order in which they can run.
    pub nodes: Vec<Node>,
    pub labels: Labels,
    pub preprocess: Option<Preprocess>,
    /// Whether each output is `[batch, candidates, 5 + classes]`: a box's centre and size as
    /// shares of the image, the chance of an object, and that of each class.
    #[serde(default)]
    pub boxes: bool,
    /// For integer inputs and outputs that stand for real numbers, by name.
    #[serde(default)]
    pub quantization: BTreeMap<String, Quantization>,
    /// What the model's config or its training says of its outputs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub problem_type: Option<ProblemType>,
}

/// An integer stands for `(integer - zero_point) * scale`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Quantization {
    pub scale: f32,
    pub zero_point: i32,
}

/// An input or an output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Port {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<Dim>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Dim {
    Fixed(usize),
    /// It may change from one request to the next.
    Named(String),
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Constant {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub data: Data,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Data {
    /// Small constants are in the description, where they can decide shapes.
    Inline(#[serde(with = "serde_bytes")] Vec<u8>),
    Section {
        index: usize,
        layout: Layout,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Layout {
    Plain,
    /// Weights as `[output / 16][the rest][16]`, filled up with zeros. With 0, the first axis
    /// counts the outputs; with 1, all the others do.
    Panels(usize),
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Node {
    pub name: String,
    /// An operator outside ONNX's default domain is written `domain:name`.
    pub operator: String,
    /// An empty name leaves out an optional input or output.
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub attributes: BTreeMap<String, Attribute>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Floats(Vec<f32>),
    Text(String),
    /// Its data is inline.
    Tensor(Box<Constant>),
    Branch(Box<Branch>),
}

/// One side of an `If`.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Branch {
    /// The values that it can use: its name for each, and the position among the node's inputs.
    pub inputs: BTreeMap<String, usize>,
    pub nodes: Vec<Node>,
    pub outputs: Vec<String>,
}

impl Model {
    /// The format's version as four bytes, then CBOR. The version is the oldest that can hold the
    /// model, since training states are bound to these bytes.
    pub fn encode(&self) -> Result<Vec<u8>, Error> {
        let version = if self.problem_type.is_some() { VERSION } else { 1 };
        let mut bytes = version.to_le_bytes().to_vec();
        ciborium::into_writer(self, &mut bytes).expect("writing to memory succeeds");
        check_len(&bytes)?;
        Ok(bytes)
    }

    /// `sections` has the length of each section of the file that the description came from.
    pub fn decode(bytes: &[u8], sections: &[u64]) -> Result<Self, Error> {
        let model = Self::parse(bytes)?;
        if model.section_lens()? != sections {
            return Err(Error::Malformed("its sections do not fit its constants".into()));
        }
        Ok(model)
    }

    /// The same, without a file to compare it with.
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
        Ok(model)
    }

    /// The bytes of each section. Constants number their sections in order, from zero.
    pub fn section_lens(&self) -> Result<Vec<u64>, Error> {
        let mut lens = Vec::new();
        for constant in &self.constants {
            let Data::Section { index, layout } = constant.data else { continue };
            if index != lens.len() {
                return Err(Error::Malformed("its sections are out of order".into()));
            }
            let len = layout.stored_len(&constant.shape).map_err(Error::Malformed)?;
            lens.push((len * constant.dtype.size()) as u64);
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
    /// For panels: the outputs, and the weights of each.
    pub fn matrix(axis: usize, shape: &[usize]) -> Option<(usize, usize)> {
        match (axis, shape) {
            (0, [outputs, rest @ ..]) => Some((*outputs, rest.iter().product())),
            (1, [depth, rest @ ..]) if !rest.is_empty() => Some((rest.iter().product(), *depth)),
            _ => None,
        }
    }

    /// The elements that a tensor of `shape` takes in this layout.
    pub fn stored_len(self, shape: &[usize]) -> Result<usize, String> {
        let len = checked_len(shape)?;
        let Self::Panels(axis) = self else { return Ok(len) };
        let (outputs, depth) = Self::matrix(axis, shape)
            .ok_or_else(|| format!("shape {shape:?} has no panels along axis {axis}"))?;
        Ok(outputs.next_multiple_of(PANEL) * depth)
    }
}

impl Node {
    /// What to call it in a message. Exporters often leave the name empty.
    pub fn label(&self) -> &str {
        match self.outputs.first() {
            Some(output) if self.name.is_empty() => output,
            _ => &self.name,
        }
    }

    /// Itself, and the nodes of its branches at any depth.
    pub fn with_branches(&self) -> Vec<&Self> {
        let nested = self.attributes.values().flat_map(|attribute| match attribute {
            Attribute::Branch(branch) => &branch.nodes[..],
            _ => &[],
        });
        [self].into_iter().chain(nested.flat_map(Self::with_branches)).collect()
    }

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
