//! The `data` of an input, flat or nested, collected within the memory budget.

use std::cell::Cell;
use std::fmt;

use cloister_graph::{DType, Model, Scalar, Tensor};
use serde::de::{self, DeserializeSeed, SeqAccess, Visitor};

use crate::inference::{Account, MAX_PLAIN_BYTES, most_elements};
use crate::protocol::Datatype;
use crate::refusal::Refusal;

/// Elements that are charged to the budget at once.
pub(super) const STEP: usize = 512;

/// What the parser of one request needs beside its JSON.
pub(super) struct Parsing<'a> {
    pub model: &'a Model,
    pub account: &'a mut Account,
    /// What is left of [`MAX_PLAIN_BYTES`].
    pub allowance: &'a Cell<usize>,
    /// Why parsing was stopped, if the parser's error does not say it well.
    pub stop: Option<Refusal>,
}

pub(super) struct Elements {
    /// JSON may give the data before its type. If that cannot be guessed, it is held as `f64`.
    dtype: DType,
    words: Vec<u64>,
    count: usize,
    /// The elements of the model's largest input. Any more are only counted, so that the refusal
    /// can name the wrong shape.
    most: usize,
    misfit: Option<usize>,
    /// Why the rest was only counted, if there was no memory for it.
    shortage: Option<Refusal>,
}

pub(super) struct Collector<'a, 'b>(&'a mut Elements, &'a mut Parsing<'b>);

pub(crate) fn fits(value: Scalar, dtype: DType) -> bool {
    let [least, greatest] = dtype.range().map(Scalar::whole);
    dtype.is_float() || (value.real().fract() == 0.0 && (least..=greatest).contains(&value.whole()))
}

impl Elements {
    pub fn new(stated: Option<Datatype>, model: &Model) -> Self {
        let mut types = model.inputs.iter().map(|port| port.dtype);
        let common = types.next().filter(|&first| types.all(|dtype| dtype == first));
        let dtype = stated.map(|stated| stated.0).or(common).unwrap_or(DType::Float64);
        let lens = model.inputs.iter().map(|port| most_elements(model, port));
        Self {
            dtype,
            words: Vec::new(),
            count: 0,
            most: lens.max().unwrap_or(0),
            misfit: None,
            shortage: None,
        }
    }

    pub fn collector<'a, 'b>(&'a mut self, parsing: &'a mut Parsing<'b>) -> Collector<'a, 'b> {
        Collector(self, parsing)
    }

    /// The inner error says what is wrong with the data.
    pub fn into_tensor(
        mut self,
        dtype: DType,
        shape: Vec<usize>,
        account: &mut Account,
    ) -> Result<Result<Tensor, String>, Refusal> {
        let len: usize = shape.iter().product();
        let misfit =
            |position| Ok(Err(format!("element {position} is not a value of type {dtype}")));
        if self.count != len {
            return Ok(Err(format!(
                "shape {shape:?} has {len} elements, but its data has {}",
                self.count
            )));
        }
        if let Some(refusal) = self.shortage {
            return Err(refusal);
        }
        if let Some(position) = self.misfit {
            return misfit(position);
        }
        self.words.truncate((len * self.dtype.size()).div_ceil(8));
        let held = match Tensor::from_words(self.dtype, shape, self.words) {
            Ok(held) if held.dtype() != dtype => held,
            done => return Ok(done),
        };
        if let Some(position) = held.view().values().position(|value| !fits(value, dtype)) {
            return misfit(position);
        }
        if !dtype.is_float()
            && held.view().values().any(|value| value.real().abs() >= 2_f64.powi(53))
        {
            return Ok(
                Err("its integers are this large only if datatype comes before data".into()),
            );
        }
        account.charge(len * dtype.size())?;
        Ok(Ok(held.view().cast(dtype)))
    }
}

impl Collector<'_, '_> {
    fn push<E: de::Error>(self, value: Scalar) -> Result<(), E> {
        let Self(elements, Parsing { account, allowance, stop, .. }) = self;
        let (index, size) = (elements.count, elements.dtype.size());
        elements.count += 1;
        allowance.set(MAX_PLAIN_BYTES);
        if index >= elements.most {
            if index - elements.most > account.budget.0 {
                *stop = elements.shortage.take();
                return Err(E::custom("an input has far too many elements"));
            }
            return Ok(());
        }
        if index.is_multiple_of(STEP) {
            let more = STEP.min(elements.most - index) * size;
            if let Err(refusal) = account.charge(more) {
                (elements.most, elements.shortage) = (index, Some(refusal));
                return Ok(());
            }
            elements.words.resize((index * size + more).div_ceil(8), 0);
        }
        if !fits(value, elements.dtype) {
            elements.misfit.get_or_insert(index);
        }
        elements.dtype.write(bytemuck::cast_slice_mut(&mut elements.words), index, value);
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Collector<'_, '_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Collector<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a number, a boolean or a list of them")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while list.next_element_seed(Collector(self.0, self.1))?.is_some() {}
        Ok(())
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        self.push(value.into())
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.push(value.into())
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.push(Scalar::Whole(value.into()))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<(), E> {
        self.push(value.into())
    }
}
