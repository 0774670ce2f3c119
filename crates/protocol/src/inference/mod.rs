//! What servers and clients share of the Open Inference Protocol.

pub mod grpc;
pub mod padding;
mod refusal;
pub mod rest;

use std::collections::BTreeMap;

use cloister_graph::{
    DType, Dim, Labels, Model, Port, Preprocess, Quantization, Scalar, Scores, View,
};
pub use refusal::Refusal;
use serde::{Deserialize, Serialize, Serializer};

/// The most of a request that may pass without an element of a tensor.
pub const MAX_PLAIN_BYTES: usize = 64 << 10;
/// The length of a body's JSON, when binary tensors follow it.
pub const JSON_LENGTH_HEADER: &str = "inference-header-content-length";
/// On a refusal: `integrity`, `budget` or `overload`, where the status alone would not tell.
pub const ERROR_HEADER: &str = "cloister-error";
/// On an answer, and on a refusal for a request's values: the version of the model that ran.
pub const VERSION_HEADER: &str = "cloister-model-version";
pub const EXTENSIONS: [&str; 3] = ["binary_tensor_data", "classification", "model_configuration"];

#[derive(Clone, Serialize, Deserialize)]
pub struct ModelMetadata {
    pub name: String,
    pub versions: Vec<String>,
    pub platform: String,
    pub inputs: Vec<TensorMetadata>,
    pub outputs: Vec<TensorMetadata>,
    #[serde(default)]
    pub parameters: ModelParameters,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ModelParameters {
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
    /// The meaning of each output that has a known one, by name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub scores: BTreeMap<String, Scores>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preprocess: Option<Preprocess>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub boxes: bool,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub quantization: BTreeMap<String, Quantization>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TensorMetadata {
    pub name: String,
    pub datatype: Datatype,
    /// A length that may vary is -1.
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
    data: Option<Elements<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    parameters: Option<BinarySize>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct BinarySize {
    pub binary_data_size: Option<usize>,
}

pub struct Elements<'a>(pub View<'a>);

impl ModelMetadata {
    pub fn of(name: &str, version: u64, model: &Model) -> Self {
        let describe = |ports: &[Port]| ports.iter().map(TensorMetadata::of).collect();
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
                quantization: model.quantization.clone(),
            },
        }
    }

    pub fn ports(&self) -> Vec<Port> {
        self.inputs.iter().map(TensorMetadata::port).collect()
    }
}

impl TensorMetadata {
    pub fn of(port: &Port) -> Self {
        let len = |dim: &Dim| if let Dim::Fixed(len) = dim { *len as i64 } else { -1 };
        Self {
            name: port.name.clone(),
            datatype: Datatype(port.dtype),
            shape: port.shape.iter().map(len).collect(),
        }
    }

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
    pub fn without_data(name: &'a str, view: View<'a>) -> Self {
        Self {
            name,
            datatype: Datatype(view.dtype),
            shape: view.shape,
            data: None,
            parameters: None,
        }
    }

    pub fn with_data(name: &'a str, view: View<'a>) -> Self {
        Self { data: Some(Elements(view)), ..Self::without_data(name, view) }
    }

    /// Its bytes are to follow the JSON.
    pub fn binary(name: &'a str, view: View<'a>) -> Self {
        let parameters = Some(BinarySize { binary_data_size: Some(view.bytes.len()) });
        Self { parameters, ..Self::without_data(name, view) }
    }
}

impl Serialize for Elements<'_> {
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
