//! Reading a `ModelInferRequest` as it arrives. A library would collect the whole message first,
//! outside the budget.

use std::sync::Arc;

use bytes::Bytes;
use cloister_graph::{Model, Port};
use cloister_protocol::inference::grpc::contents::Input;
use cloister_protocol::inference::grpc::messages::{InferRequest, Output, Parameter};
use cloister_protocol::inference::grpc::{INPUT, RAW_INPUT, malformed};
use cloister_protocol::inference::{MAX_PLAIN_BYTES, Refusal};
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::target;
use crate::buffers::Place;
use crate::caller::Admitted;
use crate::catalog::Served;
use crate::inference::{self, Account, Request, Wanted, most_bytes};
use crate::monitoring::Visit;
use crate::streams::Intake;

/// A longer input has its elements in it, and waits for memory.
const BARE_INPUT_BYTES: usize = 1024;
/// What each field counts for beside its bytes, so that there cannot be very many.
const FIELD_BYTES: usize = 32;
/// An element of a single byte can be written in ten.
const GROWTH: usize = 10;

/// One message of a call.
pub(super) struct Incoming<'a> {
    body: &'a mut Intake,
    left: usize,
    is_compressed: bool,
    /// The fields that are no inputs, so far.
    head: Vec<u8>,
}

impl<'a> Incoming<'a> {
    pub async fn begin(body: &'a mut Intake) -> Result<Self, Refusal> {
        let mut prefix = [0; 5];
        body.fill(&mut prefix).await.map_err(|_| malformed())?;
        let [flag, len @ ..] = prefix;
        Ok(Self {
            body,
            left: u32::from_be_bytes(len) as usize,
            is_compressed: flag != 0,
            head: Vec::new(),
        })
    }

    /// For a message without tensors.
    pub async fn decode<M: Message + Default>(mut self) -> Result<M, Refusal> {
        let len = Some(self.left).filter(|len| *len <= MAX_PLAIN_BYTES).ok_or_else(malformed)?;
        M::decode(self.bytes(len).await?).map_err(|_| malformed())
    }

    pub fn left(&self) -> usize {
        self.left
    }

    /// As far as it has been read.
    fn head(&self) -> Result<InferRequest, Refusal> {
        InferRequest::decode(&self.head[..]).map_err(|_| malformed())
    }

    /// Passes over the rest, so that the next message can be read. Gives the request's ID, as far
    /// as it has been read.
    pub async fn skip(mut self) -> Result<Option<String>, Refusal> {
        while self.left > 0 {
            let piece = self.body.take(self.left).await.ok().filter(|piece| !piece.is_empty());
            self.left -= piece.ok_or_else(malformed)?.len();
        }
        Ok(self.head().ok().map(|head| head.id))
    }

    /// Without a place, it reads only as far as it takes to name the request in the refusal.
    pub async fn read(
        &mut self,
        mut place: Option<Place>,
        admitted: &Admitted,
        visit: &mut Visit,
    ) -> Result<(Account, Request), Refusal> {
        let (mut inputs, mut raw, whole) = (Vec::new(), Vec::new(), self.left);
        let (mut plain, mut opened) = (0, None::<(Account, Arc<Served>)>);
        while let Some((number, len)) = self.next_field().await? {
            let has_elements = number == RAW_INPUT || (number == INPUT && len > BARE_INPUT_BYTES);
            plain += FIELD_BYTES + if has_elements { 0 } else { len };
            if plain > MAX_PLAIN_BYTES {
                return Err(Refusal::invalid(format!(
                    "over {MAX_PLAIN_BYTES} bytes are not tensor data"
                )));
            }
            place.iter_mut().try_for_each(|place| place.hold_plain(plain))?;
            if has_elements && opened.is_none() {
                let served = self.find(admitted, visit).await?;
                let model = served.model.description();
                let check = |input: &Bytes| Input::decode(input.clone())?.checked(model).map(drop);
                inputs.iter().try_for_each(check)?;
                let most = most_bytes(model, 0);
                let bounds = match number {
                    RAW_INPUT => [len.min(most), self.left.min(most)],
                    _ => [
                        len.min(most),
                        self.left.min(most_bytes(model, GROWTH).saturating_add(MAX_PLAIN_BYTES))
                            + most.min(widest(model) * whole),
                    ],
                };
                let place = place.take().ok_or_else(Refusal::overloaded)?;
                let mut account = Account::new(place, served.clone());
                visit.in_time(account.open(bounds)).await??;
                opened = Some((account, served));
            }
            if let Some((account, _)) = &mut opened {
                account.hold_plain(plain)?;
                visit.in_time(account.charge(if has_elements { len } else { 0 })).await??;
            }
            match (number, &mut opened) {
                (RAW_INPUT, Some((account, _))) => {
                    let mut words = account.words(len);
                    self.fill(&mut bytemuck::cast_slice_mut(&mut words)[..len]).await?;
                    raw.push((words, len));
                }
                (INPUT, _) => inputs.push(self.bytes(len).await?),
                _ => {
                    let value = self.bytes(len).await?;
                    encode_key(number, WireType::LengthDelimited, &mut self.head);
                    encode_varint(len as u64, &mut self.head);
                    self.head.extend_from_slice(&value);
                }
            }
        }

        let (mut account, served) = match opened {
            Some(opened) => opened,
            None => {
                let served = self.find(admitted, visit).await?;
                (Account::new(place.ok_or_else(Refusal::overloaded)?, served.clone()), served)
            }
        };
        if !raw.is_empty() && raw.len() != inputs.len() {
            return Err(Refusal::invalid(format!(
                "there are {} inputs, and raw contents for {}",
                inputs.len(),
                raw.len()
            )));
        }
        let (model, mut raw) = (served.model.description(), raw.into_iter());
        let inputs = inputs.into_iter().map(|encoded| Input::decode(encoded)?.checked(model));
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        let typed = inputs.iter().skip(raw.len()).map(Input::bytes_of_contents).sum();
        visit.in_time(account.open([typed; 2])).await??;
        visit.in_time(account.charge(typed)).await??;
        let tensor = |input: Input| {
            let tensor =
                raw.next().map_or_else(|| input.with_contents(), |raw| input.with_raw(raw))?;
            Ok((input.name, tensor))
        };
        let tensors = inputs.into_iter().map(tensor).collect::<Result<Vec<_>, Refusal>>()?;
        let inputs = Port::arrange(&model.inputs, tensors)?;

        let InferRequest { id, parameters, outputs, .. } = self.head()?;
        let wanted = |Output { name, parameters }| {
            let classes = parameters.get("classification").map_or(0, number) as usize;
            Ok(Wanted {
                position: Port::position(&model.outputs, "output", &name)?,
                is_binary: true,
                classes,
            })
        };
        let outputs = inference::wanted(
            model,
            outputs.into_iter().map(wanted).collect::<Result<_, Refusal>>()?,
            true,
        )?;
        let timeout = parameters.get("timeout").map(number);
        Ok((account, Request { id: Some(id), inputs, outputs, timeout }))
    }

    /// Every encoder writes the model's name and the parameters before the inputs.
    async fn find(
        &mut self,
        admitted: &Admitted,
        visit: &mut Visit,
    ) -> Result<Arc<Served>, Refusal> {
        let InferRequest { model_name, model_version, parameters, .. } = self.head()?;
        visit.limit(parameters.get("timeout").map(number));
        let served = admitted.open(&target(model_name, model_version)).await?;
        visit.model.clone_from(&served.name);
        Ok(served)
    }

    /// The number and the length of the next field. The message has no scalar ones.
    async fn next_field(&mut self) -> Result<Option<(u32, usize)>, Refusal> {
        if self.left == 0 {
            return Ok(None);
        }
        let (key, len) = (self.varint().await?, self.varint().await?);
        let is_valid = key & 7 == WireType::LengthDelimited as u64
            && (8..1 << 32).contains(&key)
            && len <= self.left as u64;
        is_valid.then_some(Some(((key >> 3) as u32, len as usize))).ok_or_else(malformed)
    }

    async fn varint(&mut self) -> Result<u64, Refusal> {
        let (mut value, mut byte) = (0, [0]);
        for shift in (0..64).step_by(7) {
            self.fill(&mut byte).await?;
            value |= u64::from(byte[0] & 0x7f) << shift;
            if byte[0] < 0x80 {
                return Ok(value);
            }
        }
        Err(malformed())
    }

    async fn bytes(&mut self, len: usize) -> Result<Bytes, Refusal> {
        let mut bytes = vec![0; len];
        self.fill(&mut bytes).await.map(|()| bytes.into())
    }

    async fn fill(&mut self, mut out: &mut [u8]) -> Result<(), Refusal> {
        if self.is_compressed {
            return Err(Refusal::compressed());
        }
        if out.len() > self.left {
            return Err(malformed());
        }
        // Piece by piece, so that the count is right if this is given up half way.
        while !out.is_empty() {
            let piece = self.body.take(out.len()).await.and_then(|piece| match piece.is_empty() {
                true => Err(std::io::Error::other("the body ended")),
                false => Ok(piece),
            });
            let piece = piece.map_err(|error| {
                Refusal::invalid(format!("the message did not arrive: {error}"))
            })?;
            out.split_off_mut(..piece.len()).expect("it is no longer").copy_from_slice(&piece);
            self.left -= piece.len();
        }
        Ok(())
    }
}

/// The most bytes of a tensor that one byte of typed contents can stand for.
fn widest(model: &Model) -> usize {
    let growth = |port: &Port| if port.dtype.is_float() { 1 } else { port.dtype.size() };
    model.inputs.iter().map(growth).max().unwrap_or(1)
}

fn number(parameter: &Parameter) -> u64 {
    parameter.unsigned.max(parameter.signed.try_into().unwrap_or(0))
}
