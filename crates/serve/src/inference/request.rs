//! Parsing an inference request straight into tensors.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufReader, Read};

use cloister_engine::Runner;
use cloister_graph::{Model, Port, Tensor};
use serde::Deserialize;
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::elements::{Account, Elements};
use crate::protocol::{BinarySize, Datatype};
use crate::routes::Refusal;

/// The most JSON that may pass without an element of a tensor. It bounds every string and list.
pub(super) const MAX_PLAIN_JSON: usize = 64 << 10;

pub(super) struct Request {
    pub id: Option<String>,
    /// In the model's order.
    pub inputs: Vec<Tensor>,
    /// The position of each wanted output, and whether it is wanted as bytes.
    pub outputs: Vec<(usize, bool)>,
}

#[derive(Default)]
struct Envelope {
    id: Option<String>,
    inputs: Vec<Input>,
    outputs: Option<Vec<Output>>,
    parameters: Option<Parameters>,
}

#[derive(Default)]
struct Input {
    name: Option<String>,
    datatype: Option<Datatype>,
    shape: Option<Vec<usize>>,
    data: Option<Elements>,
    parameters: Option<BinarySize>,
}

#[derive(Deserialize)]
struct Output {
    name: String,
    parameters: Option<Parameters>,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Parameters {
    binary_data_output: Option<bool>,
    binary_data: Option<bool>,
    classification: Option<u64>,
}

/// `json_len` is where binary tensors start, if there are any.
pub(super) fn read(
    body: &mut impl Read,
    json_len: Option<u64>,
    model: &Model,
    runner: &mut Runner,
) -> Result<Request, Refusal> {
    let allowance = Cell::new(MAX_PLAIN_JSON);
    let mut account = Account::new(model, runner, &allowance);
    let json = BufReader::new(body.by_ref().take(json_len.unwrap_or(u64::MAX)));
    let mut parser = serde_json::Deserializer::from_reader(Metered(json, &allowance));
    let envelope = de::Deserializer::deserialize_map(&mut parser, EnvelopeVisitor(&mut account));
    let envelope = envelope.and_then(|envelope| parser.end().map(|()| envelope));
    let envelope = envelope.map_err(|error| {
        let invalid = || Refusal::invalid(format!("the request is not valid: {error}"));
        account.refusal.take().unwrap_or_else(invalid)
    })?;

    let inputs = envelope.inputs.into_iter().map(|input| tensor(input, body, &mut account));
    let inputs = Port::arrange(&model.inputs, inputs.collect::<Result<Vec<_>, _>>()?)?;
    if body.read(&mut [0]).map_err(Refusal::invalid)? > 0 {
        return Err(Refusal::invalid("the body goes on after its last tensor"));
    }

    let all_binary = envelope.parameters.and_then(|p| p.binary_data_output).unwrap_or(false);
    let wanted = |output: &Output| {
        let parameters = output.parameters.unwrap_or_default();
        if parameters.classification.is_some_and(|count| count > 0) {
            return Err(Refusal::invalid("classification is not supported; ask for the tensor"));
        }
        let position = Port::position(&model.outputs, "output", &output.name)?;
        Ok((position, parameters.binary_data.unwrap_or(all_binary)))
    };
    let outputs = match envelope.outputs.unwrap_or_default() {
        none if none.is_empty() => (0..model.outputs.len()).map(|i| (i, all_binary)).collect(),
        listed => listed.iter().map(wanted).collect::<Result<_, _>>()?,
    };
    Ok(Request { id: envelope.id, inputs, outputs })
}

/// Checks an input against the model before any of its bytes are taken from `body`.
fn tensor(
    input: Input,
    body: &mut impl Read,
    account: &mut Account,
) -> Result<(String, Tensor), Refusal> {
    let Input {
        name: Some(name),
        datatype: Some(Datatype(dtype)),
        shape: Some(shape),
        data,
        parameters,
    } = input
    else {
        return Err(Refusal::invalid("each input needs a name, a datatype and a shape"));
    };
    let model = account.model;
    model.check_input(Port::position(&model.inputs, "input", &name)?, dtype, &shape)?;
    let invalid = |problem| Refusal::invalid(format!("input {name:?}: {problem}"));
    let bytes = shape.iter().product::<usize>() * dtype.size();
    let tensor = match (data, parameters.unwrap_or_default().binary_data_size) {
        (Some(elements), None) => elements.into_tensor(dtype, shape, account)?.map_err(invalid)?,
        (None, Some(size)) if size == bytes => {
            account.charge(bytes)?;
            let mut tensor = Tensor::zeros(dtype, shape).map_err(invalid)?;
            let read = body.read_exact(tensor.bytes_mut());
            read.map_err(|error| invalid(format!("its {bytes} bytes did not arrive: {error}")))?;
            tensor
        }
        (None, Some(size)) => {
            return Err(invalid(format!("its shape takes {bytes} bytes, not {size}")));
        }
        _ => return Err(invalid("it needs either data or a binary_data_size".into())),
    };
    Ok((name, tensor))
}

struct Metered<'a, R>(R, &'a Cell<usize>);

impl<R: Read> Read for Metered<'_, R> {
    #[inline]
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(out)?;
        let excess =
            || io::Error::other(format!("over {MAX_PLAIN_JSON} bytes are not tensor data"));
        self.1.set(self.1.get().checked_sub(count).ok_or_else(excess)?);
        Ok(count)
    }
}

struct EnvelopeVisitor<'a, 'b>(&'a mut Account<'b>);

impl<'de> Visitor<'de> for EnvelopeVisitor<'_, '_> {
    type Value = Envelope;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an object with \"inputs\"")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Envelope, A::Error> {
        let mut envelope = Envelope::default();
        while let Some(key) = map.next_key::<String>()? {
            match &key[..] {
                "id" => envelope.id = map.next_value()?,
                "inputs" => envelope.inputs = map.next_value_seed(Inputs(self.0))?,
                "outputs" => envelope.outputs = map.next_value()?,
                "parameters" => envelope.parameters = map.next_value()?,
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(envelope)
    }
}

struct Inputs<'a, 'b>(&'a mut Account<'b>);

impl<'de> DeserializeSeed<'de> for Inputs<'_, '_> {
    type Value = Vec<Input>;

    fn deserialize<D: de::Deserializer<'de>>(
        self,
        deserializer: D,
    ) -> Result<Vec<Input>, D::Error> {
        deserializer.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for Inputs<'_, '_> {
    type Value = Vec<Input>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of inputs")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Vec<Input>, A::Error> {
        let (mut inputs, most) = (Vec::new(), self.0.model.inputs.len());
        while let Some(input) = list.next_element_seed(OneInput(self.0))? {
            // One too many is kept, so that the refusal can name it.
            if inputs.len() > most {
                return Err(de::Error::custom(format!("the model takes only {most} inputs")));
            }
            inputs.push(input);
        }
        Ok(inputs)
    }
}

struct OneInput<'a, 'b>(&'a mut Account<'b>);

impl<'de> DeserializeSeed<'de> for OneInput<'_, '_> {
    type Value = Input;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Input, D::Error> {
        deserializer.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for OneInput<'_, '_> {
    type Value = Input;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("an input with a name, a datatype, a shape and data")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Input, A::Error> {
        let mut input = Input::default();
        while let Some(key) = map.next_key::<String>()? {
            match &key[..] {
                "name" => input.name = map.next_value()?,
                "datatype" => input.datatype = map.next_value()?,
                "shape" => input.shape = map.next_value()?,
                "parameters" => input.parameters = map.next_value()?,
                "data" => {
                    let elements = input.data.insert(Elements::new(input.datatype, self.0.model));
                    map.next_value_seed(elements.collector(self.0))?;
                }
                _ => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Ok(input)
    }
}
