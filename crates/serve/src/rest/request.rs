//! What an inference request in JSON says, checked against its model.

use cloister_graph::{DType, Model, Port, Tensor};
use cloister_protocol::inference::rest::elements::{Elements, Expected};
use cloister_protocol::inference::rest::scanner::{Scanner, invalid};
use cloister_protocol::inference::rest::{EITHER, Input, wrong};
use cloister_protocol::inference::{Datatype, Refusal};
use serde::Deserialize;

use crate::inference::{self, Account, Request, Wanted, most_bytes, most_elements};
use crate::streams::Intake;

/// A request whose binary tensors have yet to be read.
pub(super) struct Draft {
    pub request: Request,
    /// In the body's order.
    inputs: Vec<Checked>,
}

/// The bytes of a body's two parts. One that is not known is `usize::MAX`.
#[derive(Clone, Copy)]
pub(super) struct Lengths {
    pub json: usize,
    pub binary: usize,
}

/// An input that fits the model. Without elements, its bytes are to come.
struct Checked {
    name: String,
    dtype: DType,
    shape: Vec<usize>,
    elements: Option<Elements>,
}

#[derive(Deserialize)]
struct Envelope {
    id: Option<String>,
    #[serde(default)]
    inputs: Vec<Input>,
    outputs: Option<Vec<Output>>,
    parameters: Option<Parameters>,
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

/// Whatever is wrong with `json` is left for the scanner to say.
pub(super) fn timeout(json: &[u8]) -> Option<u64> {
    #[derive(Deserialize)]
    struct Head {
        parameters: Parameters,
    }
    serde_json::from_slice::<Head>(json).ok()?.parameters.timeout
}

/// For an input whose data begins, after that of `earlier` others. Also gives the least and the
/// most memory that all of the request's tensors can take.
pub(super) fn expected(
    input: &Input,
    model: &Model,
    earlier: usize,
    lengths: Lengths,
) -> Result<(Expected, [usize; 2]), Refusal> {
    if earlier > model.inputs.len() {
        return Err(invalid(format!("the model takes only {} inputs", model.inputs.len())));
    }
    let mut types = model.inputs.iter().map(|port| port.dtype);
    let common = types.next().filter(|&first| types.all(|dtype| dtype == first));
    let dtype = input.datatype.map(|stated| stated.0).or(common).unwrap_or(DType::Float64);
    let stated = match (&input.name, input.datatype, &input.shape) {
        (Some(name), Some(Datatype(dtype)), Some(shape)) => {
            model.check_input(Port::position(&model.inputs, "input", name)?, dtype, shape)?;
            Some(shape.iter().product::<usize>())
        }
        _ => None,
    };
    let largest = || model.inputs.iter().map(|port| most_elements(model, port)).max();
    // An element takes two bytes of JSON or more.
    let possible = lengths.json / 2;
    // One input too many is only counted, so that the refusal can name it.
    let most = stated.or_else(largest).filter(|_| earlier < model.inputs.len());
    let likely = stated.and(most).unwrap_or(0).min(possible);

    let least = likely * dtype.size();
    // It may be held as `f64` before it has its type.
    let (each, more) = common.map_or((16, 8), |dtype| (dtype.size(), 0));
    let all = match stated {
        Some(_) if model.inputs.len() == 1 => least,
        _ => possible.saturating_mul(each).saturating_add(lengths.binary),
    };
    let bounds = [least, all.min(most_bytes(model, more))];
    Ok((Expected { dtype, likely, most: most.unwrap_or(0) }, bounds))
}

impl Draft {
    pub fn of(scanner: Scanner, model: &Model) -> Result<Self, Refusal> {
        let (Envelope { id, inputs, outputs, parameters }, mut data) = scanner.finish()?;
        let check = |input: Input| {
            let (name, dtype, shape) = input.described()?;
            model.check_input(Port::position(&model.inputs, "input", name)?, dtype, shape)?;
            let bytes = shape.iter().product::<usize>() * dtype.size();
            let elements = match (input.data, input.binary_size()) {
                (Some(number), None) => Some(data.take(number)?),
                (None, Some(size)) if size == bytes => None,
                (None, Some(size)) => {
                    return Err(wrong(name, format!("its shape takes {bytes} bytes, not {size}")));
                }
                _ => return Err(wrong(name, EITHER)),
            };
            Ok(Checked { name: name.into(), dtype, shape: shape.into(), elements })
        };
        let inputs: Vec<_> = inputs.into_iter().map(check).collect::<Result<_, _>>()?;
        Port::arrange(&model.inputs, inputs.iter().map(|input| (input.name.clone(), ())))?;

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
        Ok(Self { request: Request { id, inputs: Vec::new(), outputs, timeout }, inputs })
    }

    /// The memory that its tensors take beside what their elements have filled.
    pub fn bytes_to_come(&self) -> usize {
        let bytes = |Checked { dtype, shape, elements, .. }: &Checked| match elements {
            Some(elements) => elements.bytes_to_cast(*dtype),
            None => shape.iter().product::<usize>() * dtype.size(),
        };
        self.inputs.iter().map(bytes).fold(0, usize::saturating_add)
    }

    /// Whether all data that it has makes tensors.
    pub fn makes_tensors(self) -> bool {
        self.inputs.into_iter().all(|Checked { dtype, shape, elements, .. }| {
            elements.is_none_or(|elements| elements.into_tensor(dtype, shape).is_ok())
        })
    }

    /// `account` has been charged for [`Self::bytes_to_come`].
    pub async fn complete(
        self,
        model: &Model,
        body: &mut Intake,
        account: &mut Account,
    ) -> Result<Request, Refusal> {
        let mut tensors = Vec::new();
        for Checked { name, dtype, shape, elements } in self.inputs {
            let tensor = match elements {
                Some(elements) => elements.into_tensor(dtype, shape),
                None => {
                    let bytes = shape.iter().product::<usize>() * dtype.size();
                    let mut words = account.words(bytes);
                    match body.fill(&mut bytemuck::cast_slice_mut(&mut words)[..bytes]).await {
                        Ok(()) => Tensor::from_words(dtype, shape, words),
                        Err(error) => Err(format!("its {bytes} bytes did not arrive: {error}")),
                    }
                }
            };
            let tensor = tensor.map_err(|problem| wrong(&name, problem))?;
            tensors.push((name, tensor));
        }
        if !body.take(1).await.map_err(Refusal::invalid)?.is_empty() {
            return Err(Refusal::invalid("the body goes on after its last tensor"));
        }
        Ok(Request { inputs: Port::arrange(&model.inputs, tensors)?, ..self.request })
    }
}
