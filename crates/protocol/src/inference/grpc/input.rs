//! An input of a gRPC request, with its elements in typed lists or in raw bytes.

use bytes::Bytes;
use cloister_graph::{DType, Model, Port, Scalar, Tensor};
use prost::Message;
use prost::encoding::decode_varint;

use super::framing::{malformed, split_field};
use super::messages;
use crate::inference::{Datatype, MAX_NON_TENSOR_BYTES, Refusal, fits};

/// An input's description, with its typed contents still encoded.
pub struct InputTensor {
    /// The name of the model's input that it is for.
    pub name: String,
    dtype: DType,
    shape: Vec<usize>,
    contents: Bytes,
}

impl InputTensor {
    /// Decodes an `InferInputTensor`. Its contents are not copied.
    pub fn decode(encoded: Bytes) -> Result<Self, Refusal> {
        // A decoded shape takes up to eight times its encoded size, so that size is checked first.
        let (mut rest, mut non_tensor) = (&encoded[..], encoded.len());
        while let Some((number, value)) = split_field(&mut rest) {
            non_tensor -= if number == messages::Tensor::CONTENTS_FIELD { value.len() } else { 0 };
        }
        let decoded =
            (non_tensor <= MAX_NON_TENSOR_BYTES).then(|| messages::Tensor::decode(encoded).ok());
        let messages::Tensor { name, datatype, shape, contents } =
            decoded.flatten().ok_or_else(malformed)?;
        let Datatype(dtype) = datatype.try_into().map_err(Refusal::invalid)?;
        let shape: Result<Vec<usize>, _> = shape.into_iter().map(usize::try_from).collect();
        let shape =
            shape.map_err(|_| Refusal::invalid(format!("input {name:?} has a negative length")))?;
        Ok(Self { name, dtype, shape, contents })
    }

    /// Refuses the input unless `model` has one of that name, type and shape.
    pub fn checked(self, model: &Model) -> Result<Self, Refusal> {
        let position = Port::position(&model.inputs, "input", &self.name)?;
        model.check_input(position, self.dtype, &self.shape)?;
        Ok(self)
    }

    pub(super) fn has_contents(&self) -> bool {
        !self.contents.is_empty()
    }

    pub(super) fn without_contents(&self) -> messages::Tensor {
        messages::Tensor::described(&self.name, Datatype(self.dtype).into(), &self.shape)
    }

    /// The memory that [`Self::with_contents`] allocates.
    pub fn bytes_of_contents(&self) -> usize {
        if self.len() > self.contents.len() { 0 } else { self.len() * self.dtype.size() }
    }

    /// Makes the tensor from raw contents, without a copy. They are the first `len` bytes of
    /// `words`.
    pub fn with_raw(&self, (words, len): (Vec<u64>, usize)) -> Result<Tensor, Refusal> {
        let bytes = self.shape.iter().product::<usize>() * self.dtype.size();
        match () {
            () if self.has_contents() => Err(self.invalid("it has both raw and typed contents")),
            () if len != bytes => {
                Err(self.invalid(&format!("its shape takes {bytes} bytes, not {len}")))
            }
            () => Tensor::from_words(self.dtype, self.shape.clone(), words)
                .map_err(|problem| self.invalid(&problem)),
        }
    }

    /// Decodes the typed contents straight into a tensor, with no list in between.
    pub fn with_contents(&self) -> Result<Tensor, Refusal> {
        let (dtype, len) = (self.dtype, self.len());
        let miscounted = || {
            self.invalid(&format!(
                "shape {:?} takes {len} elements of {dtype}, in the list for that type",
                self.shape
            ))
        };
        if len > self.contents.len() {
            return Err(miscounted());
        }
        let mut tensor =
            Tensor::zeros(dtype, self.shape.clone()).map_err(|problem| self.invalid(&problem))?;
        let (mut lists, mut count) = (&self.contents[..], 0);
        while !lists.is_empty() {
            let (number, mut list) = split_field(&mut lists).ok_or_else(malformed)?;
            while !list.is_empty() {
                let value = element(dtype, number, &mut list)
                    .filter(|_| count < len)
                    .ok_or_else(miscounted)?;
                if !fits(value, dtype) {
                    return Err(
                        self.invalid(&format!("element {count} is not a value of type {dtype}"))
                    );
                }
                dtype.write(tensor.bytes_mut(), count, value);
                count += 1;
            }
        }
        if count == len { Ok(tensor) } else { Err(miscounted()) }
    }

    fn len(&self) -> usize {
        self.shape.iter().copied().fold(1, usize::saturating_mul)
    }

    fn invalid(&self, problem: &str) -> Refusal {
        Refusal::invalid_input(&self.name, problem)
    }
}

/// Takes the next element off `list`, which is field `number` of an `InferTensorContents`. `None`
/// unless that field is the one for `dtype`.
fn element(dtype: DType, number: u32, list: &mut &[u8]) -> Option<Scalar> {
    use DType::*;
    Some(match (number, dtype) {
        (2, Int8 | Int16 | Int32) | (3, Int64) => (decode_varint(list).ok()? as i64).into(),
        (1, Bool) | (4, Uint8 | Uint16 | Uint32) | (5, Uint64) => {
            Scalar::Int(decode_varint(list).ok()?.into())
        }
        (6, Float32) => f64::from(f32::from_le_bytes(list.split_off(..4)?.try_into().ok()?)).into(),
        (7, Float64) => f64::from_le_bytes(list.split_off(..8)?.try_into().ok()?).into(),
        _ => return None,
    })
}
