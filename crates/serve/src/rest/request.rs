//! Parsing an inference request straight into tensors.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufReader, Read};

use cloister_graph::{Model, Port, Tensor};
use serde::Deserialize;
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::elements::{Elements, Parsing};
use crate::inference::{self, Account, MAX_PLAIN_BYTES, Request, Wanted};
use crate::protocol::{BinarySize, Datatype};
use crate::refusal::Refusal;
use crate::streams::Intake;

/// A request whose binary tensors have yet to be read.
pub(super) struct Draft {
    request: Request,
    /// In the body's order, each with whether its bytes are to come.
    inputs: Vec<(String, Tensor, bool)>,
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
    classification: Option<usize>,
    timeout: Option<u64>,
}

/// Whatever is wrong with `json` is left for [`parse`] to say.
pub(super) fn timeout(json: &[u8]) -> Option<u64> {
    #[derive(Deserialize)]
    struct Head {
        parameters: Parameters,
    }
    serde_json::from_slice::<Head>(json).ok()?.parameters.timeout
}

pub(super) fn parse(
    json: impl Read,
    model: &Model,
    account: &mut Account,
) -> Result<Draft, Refusal> {
    let allowance = Cell::new(MAX_PLAIN_BYTES);
    let mut parsing = Parsing { model, account, allowance: &allowance, stop: None };
    let mut parser =
        serde_json::Deserializer::from_reader(Metered(BufReader::new(json), &allowance));
    let envelope = de::Deserializer::deserialize_map(&mut parser, EnvelopeVisitor(&mut parsing));
    let envelope = envelope.and_then(|envelope| parser.end().map(|()| envelope));
    let Envelope { id, inputs, outputs, parameters } = envelope.map_err(|error| {
        let invalid = || Refusal::invalid(format!("the request is not valid: {error}"));
        parsing.stop.take().unwrap_or_else(invalid)
    })?;

    let inputs =
        inputs.into_iter().map(|input| tensor(input, model, account)).collect::<Result<_, _>>()?;
    let Parameters { binary_data_output, timeout, .. } = parameters.unwrap_or_default();
    let all_binary = binary_data_output.unwrap_or(false);
    let wanted = |Output { name, parameters }| {
        let Parameters { binary_data, classification, .. } = parameters.unwrap_or_default();
        let position = Port::position(&model.outputs, "output", &name)?;
        Ok(Wanted {
            position,
            is_binary: binary_data.unwrap_or(all_binary),
            classes: classification.unwrap_or(0),
        })
    };
    let named = outputs.into_iter().flatten().map(wanted).collect::<Result<_, Refusal>>()?;
    let outputs = inference::wanted(model, named, all_binary)?;
    Ok(Draft { request: Request { id, inputs: Vec::new(), outputs, timeout }, inputs })
}

impl Draft {
    pub async fn complete(mut self, model: &Model, body: &mut Intake) -> Result<Request, Refusal> {
        for (name, tensor, _) in self.inputs.iter_mut().filter(|(.., is_to_come)| *is_to_come) {
            let bytes = tensor.bytes().len();
            body.fill(tensor.bytes_mut()).await.map_err(|error| {
                Refusal::invalid(format!(
                    "input {name:?}: its {bytes} bytes did not arrive: {error}"
                ))
            })?;
        }
        let inputs = Port::arrange(
            &model.inputs,
            self.inputs.into_iter().map(|(name, tensor, _)| (name, tensor)),
        )?;
        if !body.take(1).await.map_err(Refusal::invalid)?.is_empty() {
            return Err(Refusal::invalid("the body goes on after its last tensor"));
        }
        Ok(Request { inputs, ..self.request })
    }
}

/// Checks an input against the model before it takes any memory for bytes that are to come.
fn tensor(
    input: Input,
    model: &Model,
    account: &mut Account,
) -> Result<(String, Tensor, bool), Refusal> {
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
    model.check_input(Port::position(&model.inputs, "input", &name)?, dtype, &shape)?;
    let invalid = |problem| Refusal::invalid(format!("input {name:?}: {problem}"));
    let bytes = shape.iter().product::<usize>() * dtype.size();
    let is_to_come = data.is_none();
    let tensor = match (data, parameters.unwrap_or_default().binary_data_size) {
        (Some(elements), None) => elements.into_tensor(dtype, shape, account)?.map_err(invalid)?,
        (None, Some(size)) if size == bytes => {
            account.charge(bytes)?;
            Tensor::from_words(dtype, shape, account.words(bytes)).map_err(invalid)?
        }
        (None, Some(size)) => {
            return Err(invalid(format!("its shape takes {bytes} bytes, not {size}")));
        }
        _ => return Err(invalid("it needs either data or a binary_data_size".into())),
    };
    Ok((name, tensor, is_to_come))
}

struct Metered<'a, R>(R, &'a Cell<usize>);

impl<R: Read> Read for Metered<'_, R> {
    #[inline]
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(out)?;
        let excess =
            || io::Error::other(format!("over {MAX_PLAIN_BYTES} bytes are not tensor data"));
        self.1.set(self.1.get().checked_sub(count).ok_or_else(excess)?);
        Ok(count)
    }
}

struct EnvelopeVisitor<'a, 'b>(&'a mut Parsing<'b>);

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

struct Inputs<'a, 'b>(&'a mut Parsing<'b>);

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

struct OneInput<'a, 'b>(&'a mut Parsing<'b>);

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
                "shape" => {
                    input.shape = map.next_value().map_err(|error| {
                        de::Error::custom(format!(
                            "a shape lists the tensor's own lengths: {error}"
                        ))
                    })?;
                }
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
