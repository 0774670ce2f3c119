//! Reading a `ModelInferRequest` as it arrives. A library would collect the whole message first,
//! outside the budget.

use std::sync::Arc;

use bytes::Bytes;
use cloister_engine::Ticket;
use cloister_graph::Port;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint};

use super::contents::Input;
use super::messages::{InferRequest, Output, Parameter};
use super::{malformed, target};
use crate::caller::Admitted;
use crate::catalog::Served;
use crate::inference::{self, Account, MAX_PLAIN_BYTES, Request, Wanted, most_bytes};
use crate::monitoring::Visit;
use crate::refusal::Refusal;
use crate::streams::Intake;
use crate::{Place, Shared};

const INPUT: u64 = 5;
const RAW_INPUT: u64 = 7;
/// A longer input has its elements in it, and waits for memory.
const BARE_INPUT_BYTES: usize = 1024;
/// What each field counts for beside its bytes, so that there cannot be very many.
const FIELD_BYTES: usize = 32;
/// An element of eight bytes can be written in one, and one of a single byte in ten.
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
    pub fn head(&self) -> Result<InferRequest, Refusal> {
        InferRequest::decode(&self.head[..]).map_err(|_| malformed())
    }

    /// Passes over the rest, so that the next message can be read.
    pub async fn skip(self) -> Result<(), Refusal> {
        let mut left = self.left;
        while left > 0 {
            let piece = self.body.take(left).await.ok().filter(|piece| !piece.is_empty());
            left -= piece.ok_or_else(malformed)?.len();
        }
        Ok(())
    }

    pub async fn read(
        &mut self,
        shared: &Shared,
        place: Option<Place<'_>>,
        admitted: &Admitted,
        visit: &mut Visit,
    ) -> Result<(Ticket, Arc<Served>, Request), Refusal> {
        let ((mut ticket, _unread), whole) = (place.unzip(), self.left);
        let (mut inputs, mut raw, mut plain, mut claimed) = (Vec::new(), Vec::new(), 0, None);
        while let Some((number, len)) = self.next_field().await? {
            let has_elements = number == RAW_INPUT || (number == INPUT && len > BARE_INPUT_BYTES);
            plain += FIELD_BYTES + if has_elements { 0 } else { len };
            if plain > MAX_PLAIN_BYTES {
                return Err(Refusal::invalid(format!(
                    "over {MAX_PLAIN_BYTES} bytes are not tensor data"
                )));
            }
            if has_elements && claimed.is_none() {
                let served = self.find(admitted, visit).await?;
                let model = served.model.description();
                inputs
                    .iter()
                    .try_for_each(|input: &Bytes| Input::decode(input.clone(), model).map(drop))?;
                let most = most_bytes(model, 0);
                let bounds = match number {
                    RAW_INPUT => [len.min(most), self.left.min(most)],
                    _ => [
                        len.min(most),
                        self.left.min(most_bytes(model, GROWTH).saturating_add(MAX_PLAIN_BYTES))
                            + most.min(GROWTH * whole),
                    ],
                };
                let ticket = ticket.as_mut().ok_or_else(Refusal::overloaded)?;
                claimed = Some(visit.in_time(Account::open(shared, ticket, bounds)).await??);
                self.body.resume();
            }
            claimed
                .iter_mut()
                .filter(|_| has_elements)
                .try_for_each(|account| account.charge(len))?;
            match number {
                RAW_INPUT => {
                    let mut words = claimed.as_mut().expect("it has claimed").words(len);
                    self.fill(&mut bytemuck::cast_slice_mut(&mut words)[..len]).await?;
                    raw.push((words, len));
                }
                INPUT => inputs.push(self.bytes(len).await?),
                _ => {
                    let value = self.bytes(len).await?;
                    encode_key(number as u32, WireType::LengthDelimited, &mut self.head);
                    encode_varint(len as u64, &mut self.head);
                    self.head.extend_from_slice(&value);
                }
            }
        }

        let served = self.find(admitted, visit).await?;
        let (mut ticket, model) =
            (ticket.ok_or_else(Refusal::overloaded)?, served.model.description());
        let mut account = match claimed {
            Some(account) => account,
            None => {
                let bounds = [0, most_bytes(model, 0).min(GROWTH * whole)];
                visit.in_time(Account::open(shared, &mut ticket, bounds)).await??
            }
        };
        if !raw.is_empty() && raw.len() != inputs.len() {
            return Err(Refusal::invalid(format!(
                "there are {} inputs, and raw contents for {}",
                inputs.len(),
                raw.len()
            )));
        }
        let mut raw = raw.into_iter();
        let tensor = |encoded| {
            let input = Input::decode(encoded, model)?;
            let tensor = raw
                .next()
                .map_or_else(|| input.with_contents(&mut account), |raw| input.with_raw(raw))?;
            Ok((input.name, tensor))
        };
        let inputs = Port::arrange(
            &model.inputs,
            inputs.into_iter().map(tensor).collect::<Result<Vec<_>, Refusal>>()?,
        )?;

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
        Ok((
            ticket,
            served,
            Request {
                id: Some(id),
                inputs,
                outputs,
                timeout: parameters.get("timeout").map(number),
            },
        ))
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
    async fn next_field(&mut self) -> Result<Option<(u64, usize)>, Refusal> {
        if self.left == 0 {
            return Ok(None);
        }
        let (key, len) = (self.varint().await?, self.varint().await?);
        let is_valid = key & 7 == WireType::LengthDelimited as u64
            && (8..1 << 32).contains(&key)
            && len <= self.left as u64;
        is_valid.then_some(Some((key >> 3, len as usize))).ok_or_else(malformed)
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

    async fn fill(&mut self, out: &mut [u8]) -> Result<(), Refusal> {
        if self.is_compressed {
            return Err(Refusal::compressed());
        }
        self.left = self.left.checked_sub(out.len()).ok_or_else(malformed)?;
        self.body
            .fill(out)
            .await
            .map_err(|error| Refusal::invalid(format!("the message did not arrive: {error}")))
    }
}

fn number(parameter: &Parameter) -> u64 {
    parameter.unsigned.max(parameter.signed.try_into().unwrap_or(0))
}
