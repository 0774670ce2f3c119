//! Operators, tensors, shapes and validation. No I/O.
//!
//! A [`Model`] is what a sealed file describes: nodes with their ONNX meaning. Given the shapes of
//! its inputs, [`Model::resolve`] checks every node and rewrites it into a [`Graph`] of a few
//! primitive [`Op`]s whose shapes are all known. Arithmetic on shapes is folded on the way.
//!
//! A model may be hostile. A `Graph` is consistent by construction, and is all that the engine
//! sees.

#![warn(missing_docs)]

mod adapter;
mod attachments;
mod blocks;
mod builder;
mod bytes;
mod control;
mod data;
mod detector;
mod dtype;
mod error;
mod evaluate;
mod graph;
mod inputs;
mod labels;
mod language;
mod lengths;
mod model;
mod operators;
mod origin;
mod preprocess;
mod recurrent;
mod resolve;
mod scores;
mod shape;
mod table;
mod tensor;
mod training;
mod unsupported;

pub use adapter::{AdaptedMatrix, Adapter};
pub use attachments::Attachment;
pub use blocks::BlockFormat;
pub use bytes::Bytes;
pub use data::{DataSet, Recipe, Target, TextSet, splitmix64};
pub use detector::{BoxFormat, Detector};
pub use dtype::{DType, Scalar};
pub use error::{Error, Fault};
pub use evaluate::{Binary, Unary};
pub use graph::{CausalAttention, Graph, Op, Reduce, Source, Value, ValueId, Window1d};
pub use inputs::SampleShapes;
pub use labels::Labels;
pub use language::{Finish, GeneratedToken, GenerationRequest, Language, Sampling, Vocabulary};
pub use model::{
    Attribute, Branch, Constant, Data, Dim, Layout, Model, Node, PANEL, Port, ProblemType,
    Quantization,
};
pub use operators::{operator_names, operator_table};
pub use origin::{Origin, TrainingOrigin};
pub use preprocess::{Filter, Preprocess, Resize};
pub use recurrent::{Cell, Recurrent};
pub use scores::Scores;
pub use shape::{MAX_RANK, broadcast_strides, checked_len, strides};
pub use table::{ColumnEncoding, FittedTable, TableColumn, TableRecipe};
pub use tensor::{Tensor, View};
pub use training::{Gradients, LowRank};
