//! The messages of `inference.GRPCInferenceService`, with only the fields that Cloister uses.

use std::collections::BTreeMap;

use bytes::Bytes;

use crate::inference::{Datatype, ModelMetadata, TensorMetadata};

pub use prost::Message;

/// Triton's `DataType`, in order from 1.
const TRITON_TYPES: [&str; 14] = [
    "BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64", "FP16",
    "FP32", "FP64", "STRING", "BF16",
];

/// The response to `ServerLive`, `ServerReady` and `ModelReady`.
#[derive(Message)]
pub struct HealthResponse {
    /// Whether the server or the model is live or ready.
    #[prost(bool, tag = "1")]
    pub value: bool,
}

/// The request of `ModelReady`, `ModelMetadata` and `ModelConfig`.
#[derive(Message)]
pub struct ModelRequest {
    /// The name under which the model is deployed.
    #[prost(string, tag = "1")]
    pub name: String,
    /// The version, or empty for the newest.
    #[prost(string, tag = "2")]
    pub version: String,
}

/// The response to `ServerMetadata`.
#[derive(Message)]
pub struct ServerMetadataResponse {
    /// Always `cloister`.
    #[prost(string, tag = "1")]
    pub name: String,
    /// The server's release.
    #[prost(string, tag = "2")]
    pub version: String,
    /// The protocol extensions that the server supports.
    #[prost(string, repeated, tag = "3")]
    pub extensions: Vec<String>,
}

/// The response to `ModelMetadata`.
#[derive(Message)]
pub struct ModelMetadataResponse {
    /// The name under which the model is deployed.
    #[prost(string, tag = "1")]
    pub name: String,
    /// The deployed versions, from the oldest to the newest.
    #[prost(string, repeated, tag = "2")]
    pub versions: Vec<String>,
    /// Always `cloister`.
    #[prost(string, tag = "3")]
    pub platform: String,
    /// The inputs, in the model's order.
    #[prost(message, repeated, tag = "4")]
    pub inputs: Vec<Tensor>,
    /// The outputs, in the model's order.
    #[prost(message, repeated, tag = "5")]
    pub outputs: Vec<Tensor>,
}

/// A tensor in metadata, a request or a response. All three number these fields alike.
#[derive(Message)]
pub struct Tensor {
    /// The name of the model's input or output.
    #[prost(string, tag = "1")]
    pub name: String,
    /// The type of its elements, such as `FP32`.
    #[prost(string, tag = "2")]
    pub datatype: String,
    /// The length of each axis. In metadata, -1 is a length that may vary.
    #[prost(int64, repeated, tag = "3")]
    pub shape: Vec<i64>,
    /// An `InferTensorContents`, left encoded because decoding could take eight times the memory.
    #[prost(bytes = "bytes", tag = "5")]
    pub contents: Bytes,
}

/// A `ModelInferRequest` without its inputs and their raw contents, which
/// [`MessageReader`](super::MessageReader) reads one by one.
#[derive(Message)]
pub struct InferRequest {
    /// The name under which the model is deployed.
    #[prost(string, tag = "1")]
    pub model_name: String,
    /// The version, or empty for the newest.
    #[prost(string, tag = "2")]
    pub model_version: String,
    /// Any text, which the response repeats.
    #[prost(string, tag = "3")]
    pub id: String,
    /// Options by name. Only `timeout` has an effect.
    #[prost(btree_map = "string, message", tag = "4")]
    pub parameters: BTreeMap<String, Parameter>,
    /// The outputs to return, or none for all of them.
    #[prost(message, repeated, tag = "6")]
    pub outputs: Vec<OutputRequest>,
}

/// An output that a request asks for.
#[derive(Message)]
pub struct OutputRequest {
    /// The name of the model's output.
    #[prost(string, tag = "1")]
    pub name: String,
    /// Options by name. Only `classification` has an effect.
    #[prost(btree_map = "string, message", tag = "2")]
    pub parameters: BTreeMap<String, Parameter>,
}

/// The integer variants of an `InferParameter`. Clients use either.
#[derive(PartialEq, Message)]
pub struct Parameter {
    /// The value, if it was sent as `int64_param`.
    #[prost(int64, tag = "2")]
    pub signed: i64,
    /// The value, if it was sent as `uint64_param`.
    #[prost(uint64, tag = "5")]
    pub unsigned: u64,
}

/// The text variant of an `InferParameter`.
#[derive(PartialEq, Message)]
pub struct TextParameter {
    /// Its `string_param`.
    #[prost(string, tag = "3")]
    pub text: String,
}

/// A `ModelInferResponse` without its outputs' raw contents, which follow it on the wire.
#[derive(Message)]
pub struct InferResponse {
    /// The name of the model that ran.
    #[prost(string, tag = "1")]
    pub model_name: String,
    /// The version that ran.
    #[prost(string, tag = "2")]
    pub model_version: String,
    /// The request's ID.
    #[prost(string, tag = "3")]
    pub id: String,
    /// The receipt, if one was asked for.
    #[prost(btree_map = "string, message", tag = "4")]
    pub parameters: BTreeMap<String, TextParameter>,
    /// The outputs' descriptions, in the order of their raw contents.
    #[prost(message, repeated, tag = "5")]
    pub outputs: Vec<Tensor>,
}

/// One message of the response to `ModelStreamInfer`. Only failures are encoded from this type,
/// since an answer is sent piece by piece.
#[derive(Message)]
pub(super) struct StreamInferResponse {
    #[prost(string, tag = "1")]
    pub error_message: String,
    /// In a failure, this has only the request's ID.
    #[prost(message, optional, tag = "2")]
    pub response: Option<InferResponse>,
}

/// The response to Triton's `ModelConfig`.
#[derive(Message)]
pub struct ConfigResponse {
    /// Always present.
    #[prost(message, optional, tag = "1")]
    pub config: Option<ModelConfig>,
}

/// The part of Triton's model configuration that its clients read.
#[derive(Message)]
pub struct ModelConfig {
    /// The name under which the model is deployed.
    #[prost(string, tag = "1")]
    pub name: String,
    /// Always `cloister`.
    #[prost(string, tag = "2")]
    pub platform: String,
    /// The inputs, in the model's order.
    #[prost(message, repeated, tag = "5")]
    pub input: Vec<ConfigInput>,
    /// The outputs, in the model's order.
    #[prost(message, repeated, tag = "6")]
    pub output: Vec<ConfigOutput>,
}

/// An input in a [`ModelConfig`].
#[derive(Message)]
pub struct ConfigInput {
    /// The name that requests use for it.
    #[prost(string, tag = "1")]
    pub name: String,
    /// A value of Triton's `DataType` enum.
    #[prost(int32, tag = "2")]
    pub data_type: i32,
    /// The length of each axis, or -1 where it may vary.
    #[prost(int64, repeated, tag = "4")]
    pub dims: Vec<i64>,
}

/// An output in a [`ModelConfig`]. It differs from an input in the field number of `dims`.
#[derive(Message)]
pub struct ConfigOutput {
    /// The name that responses use for it.
    #[prost(string, tag = "1")]
    pub name: String,
    /// A value of Triton's `DataType` enum.
    #[prost(int32, tag = "2")]
    pub data_type: i32,
    /// The length of each axis, or -1 where it may vary.
    #[prost(int64, repeated, tag = "3")]
    pub dims: Vec<i64>,
}

/// The response to Triton's `RepositoryIndex`.
#[derive(Message)]
pub struct IndexResponse {
    /// One entry for each deployed version of each model.
    #[prost(message, repeated, tag = "1")]
    pub models: Vec<IndexEntry>,
}

/// A deployed version of a model.
#[derive(Message)]
pub struct IndexEntry {
    /// The name under which the model is deployed.
    #[prost(string, tag = "1")]
    pub name: String,
    /// The version, in decimal.
    #[prost(string, tag = "2")]
    pub version: String,
    /// `READY` or `UNAVAILABLE`.
    #[prost(string, tag = "3")]
    pub state: String,
}

impl Tensor {
    /// The number of [`Self::contents`].
    pub(super) const CONTENTS_FIELD: u32 = 5;

    /// A tensor's description, without contents.
    pub fn described(name: &str, datatype: &str, shape: &[usize]) -> Self {
        let shape = shape.iter().map(|&len| len as i64).collect();
        Self { name: name.into(), datatype: datatype.into(), shape, contents: Bytes::new() }
    }
}

impl InferRequest {
    pub(super) const INPUT_FIELD: u32 = 5;
    pub(super) const RAW_INPUT_FIELD: u32 = 7;

    /// Triton's parameter `timeout`, in microseconds.
    pub fn timeout(&self) -> Option<u64> {
        self.parameters.get("timeout").map(Parameter::number)
    }
}

impl OutputRequest {
    /// Triton's parameter `classification`: how many top classes to return, or 0 for the tensor.
    pub fn classes(&self) -> usize {
        self.parameters.get("classification").map_or(0, Parameter::number) as usize
    }
}

impl Parameter {
    /// A negative value, or one that is no integer, counts as 0.
    fn number(&self) -> u64 {
        self.unsigned.max(self.signed.try_into().unwrap_or(0))
    }
}

impl InferResponse {
    pub(super) const RAW_OUTPUT_FIELD: u32 = 6;
}

impl StreamInferResponse {
    /// The number of [`Self::response`].
    pub(super) const RESPONSE_FIELD: u32 = 2;
}

impl From<ModelMetadata> for ModelMetadataResponse {
    fn from(
        ModelMetadata { name, versions, platform, inputs, outputs, .. }: ModelMetadata,
    ) -> Self {
        let describe = |TensorMetadata { name, datatype, shape }| Tensor {
            name,
            datatype: <&str>::from(datatype).into(),
            shape,
            contents: Bytes::new(),
        };
        let [inputs, outputs] =
            [inputs, outputs].map(|ports| ports.into_iter().map(describe).collect());
        Self { name, versions, platform, inputs, outputs }
    }
}

impl From<ModelMetadata> for ConfigResponse {
    fn from(ModelMetadata { name, platform, inputs, outputs, .. }: ModelMetadata) -> Self {
        let input = inputs.into_iter().map(|port| ConfigInput {
            name: port.name,
            data_type: triton_type(port.datatype),
            dims: port.shape,
        });
        let output = outputs.into_iter().map(|port| ConfigOutput {
            name: port.name,
            data_type: triton_type(port.datatype),
            dims: port.shape,
        });
        let (input, output) = (input.collect(), output.collect());
        Self { config: Some(ModelConfig { name, platform, input, output }) }
    }
}

fn triton_type(datatype: Datatype) -> i32 {
    let position = TRITON_TYPES.iter().position(|name| *name == <&str>::from(datatype));
    position.map_or(0, |position| position as i32 + 1)
}
