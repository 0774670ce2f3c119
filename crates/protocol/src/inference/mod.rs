//! The Open Inference Protocol (KServe v2), as far as servers, clients and the proxy share it.
//!
//! [`rest`] and [`grpc`] have its two wire formats, and [`padding`] keeps the sizes of messages
//! from showing their values. [`generation`] is Cloister's own route for language models.

pub mod generation;
pub mod grpc;
pub mod padding;
pub mod receipt;
mod refusal;
pub mod rest;

use std::collections::BTreeMap;

use cloister_graph::{
    DType, Detector, Dim, Labels, Language, Model, Origin, Port, Preprocess, Quantization, Scalar,
    Scores, TableRecipe, View,
};
use serde::{Deserialize, Serialize, Serializer};

pub use refusal::Refusal;

/// The most bytes of a request that are not elements of a tensor: names, shapes, parameters, and
/// the white space between two elements.
pub const MAX_NON_TENSOR_BYTES: usize = 64 << 10;
/// The header with the length of a body's JSON, when binary tensors follow it.
pub const JSON_LENGTH_HEADER: &str = "inference-header-content-length";
/// The header that gives a refusal's cause where its status would not tell: `integrity`, `budget`
/// or `overload`.
pub const ERROR_HEADER: &str = "cloister-error";
/// The header with the version of the model that ran. An answer has it, and so does a refusal of
/// a request's values.
pub const VERSION_HEADER: &str = "cloister-model-version";
/// The extensions of Triton's that a server lists in its metadata.
pub const EXTENSIONS: [&str; 3] = ["binary_tensor_data", "classification", "model_configuration"];
/// From this magnitude on, one `f64` stands for several integers.
const INEXACT: f64 = (1_u64 << 53) as f64;

/// What a client needs to know to call a model. It is the answer to `GET /v2/models/NAME`.
#[derive(Clone, Serialize, Deserialize)]
pub struct ModelMetadata {
    /// The name under which the model is deployed.
    pub name: String,
    /// The deployed versions, from the oldest to the newest.
    pub versions: Vec<String>,
    /// Always `cloister`.
    pub platform: String,
    /// The inputs, in the model's order.
    pub inputs: Vec<TensorMetadata>,
    /// The outputs, in the model's order.
    pub outputs: Vec<TensorMetadata>,
    /// Cloister's additions to the protocol.
    #[serde(default)]
    pub parameters: ModelParameters,
}

/// How a client prepares a model's inputs and reads its outputs.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ModelParameters {
    /// The name of each class, if the owner gave them.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// The meaning of each output that has a known one, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub scores: BTreeMap<String, Scores>,
    /// How to turn a photo into the input tensor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preprocess: Option<Preprocess>,
    /// Whether the outputs are a Darknet detector's candidate boxes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub boxes: bool,
    /// How the outputs of any other detector describe its boxes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detector: Option<Detector>,
    /// The scale and zero point of each quantized input or output, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub quantization: BTreeMap<String, Quantization>,
    /// Present if the model generates text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub language: Option<Language>,
    /// The files that a client may fetch, such as the tokenizer.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<String>,
    /// How to turn a table's rows into inputs.
    #[serde(default, skip_serializing_if = "TableRecipe::is_empty")]
    pub table: TableRecipe,
    /// The greatest length of the first input's first axis, if the owner has set one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub max_batch: Option<usize>,
    /// The model's identity, unless its file was sealed without one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Origin>,
}

/// An input or an output of a model.
#[derive(Clone, Serialize, Deserialize)]
pub struct TensorMetadata {
    /// The name that requests and responses use for it.
    pub name: String,
    /// The type of its elements.
    pub datatype: Datatype,
    /// The length of each axis, or -1 where it may vary.
    pub shape: Vec<i64>,
}

/// An element type under the protocol's name for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "&'static str")]
pub struct Datatype(pub DType);

/// A tensor in a request or a response. Its elements are serialized one by one, with no copy.
#[derive(Serialize)]
pub struct TensorEntry<'a> {
    name: &'a str,
    datatype: Datatype,
    shape: &'a [usize],
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<JsonElements<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parameters: Option<BinarySize>,
}

/// The `parameters` of a tensor in JSON, as Triton's binary extension uses them.
#[derive(Default, Serialize, Deserialize)]
pub struct BinarySize {
    /// The size of the tensor's bytes, if they follow the JSON.
    pub binary_data_size: Option<usize>,
}

struct JsonElements<'a>(View<'a>);

impl ModelMetadata {
    /// Describes one version of `model`, deployed as `name`.
    pub fn of(name: &str, version: u64, model: &Model) -> Self {
        let describe = |ports: &[Port]| ports.iter().map(TensorMetadata::of).collect();
        let files = model.attachments.iter().filter(|file| file.is_for_clients());
        Self {
            name: name.into(),
            versions: vec![version.to_string()],
            platform: "cloister".into(),
            inputs: describe(&model.inputs),
            outputs: describe(&model.outputs),
            parameters: ModelParameters {
                labels: model.labels.clone(),
                scores: model.scores(),
                preprocess: model.preprocess.clone(),
                boxes: model.boxes,
                detector: model.detector.clone(),
                quantization: model.quantization.clone(),
                language: model.language.clone(),
                files: files.map(|file| file.name.clone()).collect(),
                table: model.table.clone(),
                origin: model.origin.clone(),
                max_batch: model.inputs.first().and_then(|port| match port.shape.first()? {
                    Dim::Named(name) => model.bounds.get(name).copied(),
                    Dim::Fixed(_) => None,
                }),
            },
        }
    }

    /// The inputs as ports of a graph, so that a client can check tensors before it sends them.
    pub fn ports(&self) -> Vec<Port> {
        self.inputs.iter().map(TensorMetadata::port).collect()
    }
}

impl ModelParameters {
    /// Whether the model is a detector whose outputs a client can read as boxes.
    pub fn gives_boxes(&self) -> bool {
        self.boxes || self.detector.is_some()
    }
}

impl TensorMetadata {
    fn of(port: &Port) -> Self {
        let len = |dim: &Dim| if let Dim::Fixed(len) = dim { *len as i64 } else { -1 };
        Self {
            name: port.name.clone(),
            datatype: Datatype(port.dtype),
            shape: port.shape.iter().map(len).collect(),
        }
    }

    /// The same tensor as a port of a graph. An axis that may vary is named `any`.
    pub fn port(&self) -> Port {
        let dim =
            |&len: &i64| usize::try_from(len).map_or_else(|_| Dim::Named("any".into()), Dim::Fixed);
        Port {
            name: self.name.clone(),
            dtype: self.datatype.0,
            shape: self.shape.iter().map(dim).collect(),
        }
    }
}

impl<'a> TensorEntry<'a> {
    /// An entry with only the name, the type and the shape.
    pub fn without_data(name: &'a str, view: View<'a>) -> Self {
        Self {
            name,
            datatype: Datatype(view.dtype),
            shape: view.shape,
            data: None,
            parameters: None,
        }
    }

    /// An entry with the elements as a flat JSON list.
    pub fn with_data(name: &'a str, view: View<'a>) -> Self {
        Self { data: Some(JsonElements(view)), ..Self::without_data(name, view) }
    }

    /// An entry that announces the tensor's bytes, which the caller sends after the JSON.
    pub fn binary(name: &'a str, view: View<'a>) -> Self {
        let parameters = Some(BinarySize { binary_data_size: Some(view.bytes.len()) });
        Self { parameters, ..Self::without_data(name, view) }
    }
}

impl Serialize for JsonElements<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let values = self.0.values();
        match self.0.dtype {
            DType::Bool => serializer.collect_seq(values.map(Scalar::is_true)),
            DType::Float64 => serializer.collect_seq(values.map(Scalar::real)),
            dtype if dtype.is_float() => serializer.collect_seq(values.map(|v| v.real() as f32)),
            _ => serializer.collect_seq(values.map(Scalar::whole)),
        }
    }
}

impl From<Datatype> for &'static str {
    fn from(datatype: Datatype) -> Self {
        match datatype.0 {
            DType::Bool => "BOOL",
            DType::Uint8 => "UINT8",
            DType::Uint16 => "UINT16",
            DType::Uint32 => "UINT32",
            DType::Uint64 => "UINT64",
            DType::Int8 => "INT8",
            DType::Int16 => "INT16",
            DType::Int32 => "INT32",
            DType::Int64 => "INT64",
            DType::Float16 => "FP16",
            DType::Bfloat16 => "BF16",
            DType::Float32 => "FP32",
            DType::Float64 => "FP64",
        }
    }
}

impl TryFrom<String> for Datatype {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let known =
            DType::ALL.map(Self).into_iter().find(|&datatype| <&str>::from(datatype) == name);
        known.ok_or_else(|| format!("datatype {name:?} is not supported; see the model's metadata"))
    }
}

/// The reason for refusing a request that is over [`MAX_NON_TENSOR_BYTES`].
pub fn too_much_non_tensor_data() -> String {
    format!("over {MAX_NON_TENSOR_BYTES} bytes are not tensor data")
}

/// Whether `dtype` holds `value`. A float may be rounded, but not to infinity.
fn fits(value: Scalar, dtype: DType) -> bool {
    if dtype.is_float() {
        let mut stored = [0; 8];
        dtype.write(&mut stored, 0, value);
        return dtype.read(&stored, 0).real().is_finite() || !value.real().is_finite();
    }
    let [min, max] = dtype.range().map(Scalar::whole);
    let is_whole = match value {
        Scalar::Float(real) => real.fract() == 0.0 && real.abs() < INEXACT,
        Scalar::Int(_) => true,
    };
    is_whole && (min..=max).contains(&value.whole())
}
