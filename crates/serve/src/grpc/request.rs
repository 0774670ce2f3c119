//! Streaming a `ModelInferRequest` into the budget: each tensor is read only once there is memory
//! for it.

use std::sync::Arc;

use bytes::Bytes;
use cloister_graph::{Model, Port};
use cloister_protocol::inference::grpc::messages::{InferRequest, OutputRequest};
use cloister_protocol::inference::grpc::{InputTensor, MessageReader};
use cloister_protocol::inference::{MAX_NON_TENSOR_BYTES, Refusal, too_much_non_tensor_data};

use crate::body::BodyReader;
use crate::buffers::Admission;
use crate::caller::{Authorized, ModelRef};
use crate::catalog::LoadedModel;
use crate::inference::{self, InputMemory, Request, RequestedOutput, max_bytes};
use crate::monitoring::RequestTracker;

/// An input field longer than this is taken to carry typed contents, and waits for memory.
const BARE_INPUT_BYTES: usize = 1024;
/// Each field counts for this much beside its own bytes, which limits the number of fields.
const FIELD_OVERHEAD: usize = 32;
/// In typed contents, even a one-byte element can take this many.
const MAX_VARINT_BYTES: usize = 10;

/// Reads and checks the request. Without an `admission`, it reads only far enough to put the
/// request's ID in the refusal.
pub(super) async fn read(
    message: &mut MessageReader<'_, BodyReader>,
    mut admission: Option<Admission>,
    authorized: &Authorized,
    tracker: &mut RequestTracker,
) -> Result<(InputMemory, Request), Refusal> {
    let (mut inputs, mut raw, message_len) = (Vec::new(), Vec::new(), message.remaining());
    let (mut non_tensor, mut reserved) = (0, None::<(InputMemory, Arc<LoadedModel>)>);
    while let Some(field) = message.next_field().await? {
        let len = field.len;
        let has_elements = field.is_raw_input() || (field.is_input() && len > BARE_INPUT_BYTES);
        non_tensor += FIELD_OVERHEAD + if has_elements { 0 } else { len };
        if non_tensor > MAX_NON_TENSOR_BYTES {
            return Err(Refusal::invalid(too_much_non_tensor_data()));
        }
        admission.iter_mut().try_for_each(|admission| admission.reserve_non_tensor(non_tensor))?;
        if has_elements && reserved.is_none() {
            let loaded = find_model(message, authorized, tracker).await?;
            let model = loaded.model.description();
            let check =
                |input: &Bytes| InputTensor::decode(input.clone())?.checked(model).map(drop);
            inputs.iter().try_for_each(check)?;
            let max_inputs = max_bytes(model, 0);
            let bounds = match field.is_raw_input() {
                true => [len.min(max_inputs), message.remaining().min(max_inputs)],
                false => [
                    len.min(max_inputs),
                    message.remaining().min(
                        max_bytes(model, MAX_VARINT_BYTES).saturating_add(MAX_NON_TENSOR_BYTES),
                    ) + max_inputs.min(max_expansion(model) * message_len),
                ],
            };
            let admission = admission.take().ok_or_else(Refusal::overloaded)?;
            let mut memory = InputMemory::new(admission, loaded.clone());
            tracker.before_deadline(memory.reserve(bounds)).await??;
            reserved = Some((memory, loaded));
        }
        if let Some((memory, _)) = &mut reserved {
            memory.reserve_non_tensor(non_tensor)?;
            tracker.before_deadline(memory.charge(if has_elements { len } else { 0 })).await??;
        }
        match &mut reserved {
            Some((memory, _)) if field.is_raw_input() => {
                let mut words = memory.words(len);
                message.fill(&mut bytemuck::cast_slice_mut(&mut words)[..len]).await?;
                raw.push((words, len));
            }
            _ if field.is_input() => inputs.push(message.bytes(len).await?),
            _ => message.add_to_head(field).await?,
        }
    }

    let (mut memory, loaded) = match reserved {
        Some(reserved) => reserved,
        None => {
            let loaded = find_model(message, authorized, tracker).await?;
            (InputMemory::new(admission.ok_or_else(Refusal::overloaded)?, loaded.clone()), loaded)
        }
    };
    if !raw.is_empty() && raw.len() != inputs.len() {
        return Err(Refusal::invalid(format!(
            "there are {} inputs, and raw contents for {}",
            inputs.len(),
            raw.len()
        )));
    }
    let (model, mut raw) = (loaded.model.description(), raw.into_iter());
    let inputs = inputs.into_iter().map(|encoded| InputTensor::decode(encoded)?.checked(model));
    let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
    let typed = inputs.iter().skip(raw.len()).map(InputTensor::bytes_of_contents).sum();
    tracker.before_deadline(memory.reserve([typed; 2])).await??;
    tracker.before_deadline(memory.charge(typed)).await??;
    let tensor = |input: InputTensor| {
        let tensor = raw.next().map_or_else(|| input.with_contents(), |raw| input.with_raw(raw))?;
        Ok((input.name, tensor))
    };
    let tensors = inputs.into_iter().map(tensor).collect::<Result<Vec<_>, Refusal>>()?;
    let inputs = Port::arrange(&model.inputs, tensors)?;

    let head = message.head()?;
    let (timeout, InferRequest { id, outputs, .. }) = (head.timeout(), head);
    let requested = |output: OutputRequest| {
        let position = Port::position(&model.outputs, "output", &output.name)?;
        Ok(RequestedOutput { position, is_binary: true, classes: output.classes() })
    };
    let outputs = inference::requested_outputs(
        model,
        outputs.into_iter().map(requested).collect::<Result<_, Refusal>>()?,
        true,
    )?;
    Ok((memory, Request { id: Some(id), inputs, outputs, timeout }))
}

/// Finds the model from the fields so far. Every encoder writes the model's name and the parameters
/// before the inputs.
async fn find_model(
    message: &mut MessageReader<'_, BodyReader>,
    authorized: &Authorized,
    tracker: &mut RequestTracker,
) -> Result<Arc<LoadedModel>, Refusal> {
    let head = message.head()?;
    let (timeout, InferRequest { model_name, model_version, .. }) = (head.timeout(), head);
    tracker.set_timeout(timeout);
    let slot = authorized.find(&ModelRef::from_grpc(model_name, model_version))?;
    tracker.set_model(&slot.deployed);
    slot.opened().await
}

/// The most bytes of a tensor that one byte of typed contents can stand for.
fn max_expansion(model: &Model) -> usize {
    let growth = |port: &Port| if port.dtype.is_float() { 1 } else { port.dtype.size() };
    model.inputs.iter().map(growth).max().unwrap_or(1)
}
