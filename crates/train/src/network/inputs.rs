//! Which of a data set's values each input of a model takes.

use cloister_graph::{DType, DataSet, Dim, Model, Port, Target};
use cloister_kernels::ImageShape;

use super::support::fits_a_tile;
use crate::Error;

pub(crate) enum Inputs {
    /// One input of `float32`: a row or an image.
    Floats { shape: Vec<usize>, image: ImageShape },
    /// `len` tokens, and what each input has for them.
    Text { len: usize, ports: Vec<TextInput> },
}

/// The inputs of a model for text, under Hugging Face's names.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TextInput {
    InputIds,
    AttentionMask,
    TokenTypeIds,
    PositionIds,
}

impl Inputs {
    pub fn of(model: &Model, set: &DataSet) -> Result<Self, Error> {
        let is_causal = model.language.is_some();
        let problem = match (&set.text, &model.inputs[..]) {
            (Some(_), _) if is_causal && set.target != Target::NextToken => {
                "a language model learns from texts without labels, or from chats".into()
            }
            (Some(_), _) if !is_causal && set.target == Target::NextToken => {
                "the texts have no labels, and this is not a language model".into()
            }
            (Some(_), _) if model.language.as_ref().is_some_and(|it| set.shape[1] > it.context) => {
                format!(
                    "the texts have {} tokens, which is beyond the model's context; raise --context, \
                     or seal them with a shorter --length",
                    set.shape[1]
                )
            }
            (Some(_), ports) => {
                let len = set.shape[1];
                let ports = ports.iter().map(|port| TextInput::of(port, len));
                return Ok(Self::Text { len, ports: ports.collect::<Result<_, _>>()? });
            }
            (None, [port])
                if port.dtype == DType::Float32 && (2..=4).contains(&port.shape.len()) =>
            {
                return Self::floats(model, port);
            }
            (None, ports) => {
                let ports = Vec::from_iter(ports.iter().map(|it| format!("{:?} ({it})", it.name)));
                format!(
                    "these data suit a model that takes one batch of float32 rows or images, but \
                     this takes {}; for text, seal the data with --for MODEL",
                    ports.join(", ")
                )
            }
        };
        Err(Error::Unfit(problem))
    }

    fn floats(model: &Model, port: &Port) -> Result<Self, Error> {
        let len = |dim: &Dim| match dim {
            Dim::Fixed(len) => Ok(*len),
            Dim::Named(name) => model.bounds.get(name).copied().ok_or_else(|| {
                Error::Unfit(format!("the input's {name:?} has no length; give it with --dim"))
            }),
        };
        let shape: Vec<usize> = port.shape[1..].iter().map(len).collect::<Result<_, _>>()?;
        let whole = [&[1], &shape[..]].concat();
        let is_sized = cloister_graph::checked_len(&whole).is_ok_and(|len| len > 0);
        match super::image(&whole).filter(|&image| is_sized && fits_a_tile(image)) {
            Some(image) => Ok(Self::Floats { shape, image }),
            None => Err(Error::Unfit(
                "the model cannot be trained: its input is empty, or one example's tensor takes \
                 over 1 GiB"
                    .into(),
            )),
        }
    }

    /// The shape of each input for `batch` examples.
    pub fn shapes(&self, model: &Model, batch: usize) -> Vec<Vec<usize>> {
        match self {
            Self::Floats { shape, .. } => vec![[&[batch], &shape[..]].concat()],
            Self::Text { len, .. } => vec![vec![batch, *len]; model.inputs.len()],
        }
    }
}

pub(super) fn fixed_batch(model: &Model) -> Option<usize> {
    match model.inputs.first()?.shape.first()? {
        Dim::Fixed(batch) => Some(*batch),
        Dim::Named(_) => None,
    }
}

impl TextInput {
    fn of(port: &Port, len: usize) -> Result<Self, Error> {
        let known = match &port.name[..] {
            "input_ids" => Some(Self::InputIds),
            "attention_mask" => Some(Self::AttentionMask),
            "token_type_ids" => Some(Self::TokenTypeIds),
            "position_ids" => Some(Self::PositionIds),
            _ => None,
        };
        match (known, &port.shape[..]) {
            (Some(_), &[_, Dim::Fixed(own)]) if own != len => Err(Error::Unfit(format!(
                "the model takes exactly {own} tokens, but the texts have {len}; seal them with \
                 --length {own}"
            ))),
            (Some(input), [_, _]) => Ok(input),
            _ => Err(Error::Unfit(format!(
                "the data are text, which gives input_ids, attention_mask, token_type_ids and \
                 position_ids as [batch, length]; the model also takes {:?} ({port})",
                port.name
            ))),
        }
    }
}
