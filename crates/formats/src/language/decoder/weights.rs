//! Taking tensors from a checkpoint, and making the graph's constants of them.

use cloister_graph::{DType, Tensor};

use super::{DOWN, Decoder, Dialect, GATE, HEAD, KEYS, MIXED, Name, QUERIES, UP, VALUES};
use crate::imported::{Weight, WeightData};
use crate::language::quantize::Sensitivity;
use crate::language::tensor::{StoredTensor, about};
use crate::language::{Matrix, Refusal};

/// The name in `transformers` of the linear layer whose matrix has this name in either dialect.
pub(crate) fn linear_module(matrix: &str) -> Option<String> {
    let name = matrix.strip_suffix(".weight")?;
    let Some(in_layer) = name.strip_prefix("blk.").or(name.strip_prefix("model.layers.")) else {
        return HEAD.contains(&name).then(|| HEAD[0].into());
    };
    let (layer, own) = in_layer.split_once('.')?;
    let linears = [QUERIES, KEYS, VALUES, MIXED, GATE, UP, DOWN];
    let [module, _] = linears.into_iter().find(|names| names.contains(&own))?;
    Some(format!("model.layers.{layer}.{module}"))
}

impl<'a> Decoder<'a> {
    /// The whole name of a tensor in the current layer.
    pub(super) fn name(&self, [own, gguf]: Name, ending: &str) -> String {
        match (self.dialect, self.layer) {
            (Dialect::HuggingFace, Some(layer)) => format!("model.layers.{layer}.{own}.{ending}"),
            (Dialect::HuggingFace, None) => format!("{own}.{ending}"),
            (Dialect::Gguf, Some(layer)) => format!("blk.{layer}.{gguf}.{ending}"),
            (Dialect::Gguf, None) => format!("{gguf}.{ending}"),
        }
    }

    /// Makes a constant in blocks, under the tensor's name.
    pub(super) fn matrix(
        &mut self,
        name: &str,
        shape: [usize; 2],
        sensitivity: Sensitivity,
    ) -> Result<(), String> {
        let source = self.take(name, &shape)?.clone();
        if self.quantize.is_some() && source.format.is_quantized() {
            return Err("it is quantized already; leave out --quantize".into());
        }
        let chosen = self.quantize.and_then(|quantize| quantize.format(sensitivity, shape[1]));
        let matrix = Matrix { name: name.into(), format: chosen.unwrap_or(source.format), source };
        let weight = Weight::new(DType::Float32, shape.into(), WeightData::Matrix(matrix.into()))?;
        self.graph.imported.weights.insert(name.into(), weight);
        self.constants.insert(name.into(), name.into());
        Ok(())
    }

    /// Makes a constant of `float32`, under the tensor's name.
    pub(super) fn vector(&mut self, name: &str, len: usize, offset: f32) -> Result<(), Refusal> {
        let values = self.floats(name, len)?.into_iter().map(|value| value + offset);
        let weight = Tensor::from_values(DType::Float32, vec![len], values)?.into();
        self.graph.imported.weights.insert(name.into(), weight);
        Ok(())
    }

    pub(super) fn floats(&mut self, name: &str, len: usize) -> Result<Vec<f32>, Refusal> {
        let tensor = self.take(name, &[len])?;
        if tensor.format.is_quantized() {
            return Err(about(name, "it is quantized, which only a matrix may be").into());
        }
        Ok(tensor.floats()?)
    }

    pub(super) fn take(&mut self, name: &str, shape: &[usize]) -> Result<&'a StoredTensor, String> {
        let (name, tensor) = self.tensors.get_key_value(name).ok_or_else(|| {
            about(name, "it is missing, although the model's family and settings need it")
        })?;
        if tensor.shape != shape {
            let problem = format!("it is {:?}, but the settings ask for {shape:?}", tensor.shape);
            return Err(about(name, problem));
        }
        self.used.insert(name);
        Ok(tensor)
    }
}
