//! A server's signed statement of which model gave which answer to whom. `docs/formats.md`
//! specifies it.

use std::sync::Arc;

use axum::http::HeaderMap;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use cloister_attest::{Measurement, Time};
use cloister_graph::{Model, Origin, View};
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{Datatype, ModelMetadata, ModelParameters, Refusal, TensorMetadata};
use crate::messages::{decode, encode, encoded_len};
use crate::{AttestedSigner, CallerId, Error, ServiceId, Signer};

/// The header by which a request asks for a receipt, with the value `true`.
pub const HEADER: &str = "cloister-receipt";
/// The entry of an answer's `parameters` that has the receipt, in Base64.
pub const PARAMETER: &str = "receipt";

/// The names under which a generation's prompt, settings and answer count as tensors.
const GENERATION: [&str; 3] = ["prompt_token_ids", "settings", "token_ids"];
const CONTENT_TYPE: &str = "application/cloister-receipt+cbor";
const VERSION: u16 = 1;
const MAX_RECIPE_BYTES: usize = 32 << 10;
/// CBOR writes the length of 24 to 255 bytes in the same two bytes.
const MIN_PADDING: usize = 24;
/// The longest encodings of a [`CallerId`] and of a number.
const MAX_CALLER_BYTES: usize = 73;
const MAX_NUMBER_BYTES: usize = 9;

/// What a receipt states.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Claims {
    /// A random ID, which the call also has in the audit log.
    #[serde(with = "serde_bytes")]
    pub id: [u8; 16],
    /// When the server answered, by its host's clock.
    pub time: Time,
    /// The service that was called.
    pub service: ServiceId,
    /// The version of its deployment.
    pub deployment: u64,
    /// The server's code.
    pub measurement: Measurement,
    /// The name under which the model is deployed.
    pub model: String,
    /// The model's version.
    pub model_version: u64,
    /// The model's identity, unless its file was sealed without one.
    pub origin: Option<Origin>,
    /// Who called.
    pub caller: CallerId,
    /// Random bytes that each digest begins with.
    #[serde(with = "serde_bytes")]
    pub salt: [u8; 32],
    /// What the model was given.
    pub inputs: Vec<TensorDigest>,
    /// What the caller was sent.
    pub outputs: Vec<TensorDigest>,
    /// How files become the model's inputs.
    pub recipe: Option<Arc<InputRecipe>>,
    /// The key that has signed the receipt.
    pub signer: Arc<AttestedSigner>,
}

/// One input or output.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TensorDigest {
    /// Its name in the request or the answer.
    pub name: String,
    /// The protocol's name for the type of its elements.
    pub datatype: String,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// The SHA-256 of the salt and then the tensor's bytes.
    #[serde(with = "serde_bytes")]
    pub digest: [u8; 32],
}

/// A [`TensorDigest`] whose bytes are still being added.
pub struct TensorHasher(TensorDigest, Context);

/// The part of a model's metadata with which a photo or a table can be checked against a receipt.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InputRecipe {
    /// The model's inputs.
    pub inputs: Vec<TensorMetadata>,
    /// Only those that say how to prepare inputs.
    pub parameters: ModelParameters,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Payload<C> {
    version: u16,
    claims: C,
    padding: ByteBuf,
}

impl Claims {
    /// Signs the receipt. Its length shows neither who called, nor with `hides_lengths` the first
    /// axes of its tensors.
    pub fn sign(&self, signer: &Signer, hides_lengths: bool) -> Vec<u8> {
        let tensors = self.inputs.iter().chain(&self.outputs).filter(|_| hides_lengths);
        let slack = tensors.map(|tensor| MAX_NUMBER_BYTES - encoded_len(&tensor.shape.first()));
        let len = MIN_PADDING + MAX_CALLER_BYTES - encoded_len(&self.caller) + slack.sum::<usize>();
        let payload = Payload { version: VERSION, claims: self, padding: vec![0; len].into() };
        signer.sign_cose(CONTENT_TYPE, std::mem::take(&mut *encode(&payload)))
    }

    /// Checks the signature on a receipt. The caller must then verify [`Self::signer`].
    pub fn open(receipt: &[u8]) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u16,
        }
        let changed = || {
            Error::Untrusted("it was changed, or is no receipt: its signature is not valid".into())
        };
        let (payload, key) =
            AttestedSigner::open_cose(receipt, CONTENT_TYPE).ok_or_else(changed)?;
        match decode::<Versioned>(&payload).map_err(|_| changed())?.version {
            VERSION => {}
            found => {
                return Err(Error::Invalid(format!("it has format {found}; upgrade Cloister")));
            }
        }
        let claims = decode::<Payload<Self>>(&payload).ok().map(|payload| payload.claims);
        claims.filter(|claims| claims.signer.key == key).ok_or_else(changed)
    }
}

impl TensorDigest {
    /// Hashes a whole tensor.
    pub fn of(salt: &[u8; 32], name: &str, view: View) -> Self {
        let mut hasher = TensorHasher::new(salt, name, Datatype(view.dtype).into(), view.shape);
        hasher.update(view.bytes);
        hasher.finish()
    }
}

impl TensorHasher {
    /// Begins with the salt.
    pub fn new(salt: &[u8; 32], name: &str, datatype: &str, shape: &[usize]) -> Self {
        let (name, datatype, shape) = (name.into(), datatype.into(), shape.into());
        let mut hasher =
            Self(TensorDigest { name, datatype, shape, digest: [0; 32] }, Context::new(&SHA256));
        hasher.update(salt);
        hasher
    }

    /// Adds the tensor's next bytes.
    pub fn update(&mut self, bytes: &[u8]) {
        self.1.update(bytes);
    }

    /// Ends the tensor.
    pub fn finish(self) -> TensorDigest {
        let digest = self.1.finish().as_ref().try_into().expect("SHA-256 has 32 bytes");
        TensorDigest { digest, ..self.0 }
    }
}

impl InputRecipe {
    /// `None` if it is too large to repeat in each receipt, as with a table of many categories.
    pub fn of(model: &Model) -> Option<Self> {
        let ModelMetadata { inputs, parameters: all, .. } = ModelMetadata::of("", 0, model);
        let ModelParameters { preprocess, quantization, table, max_batch, .. } = all;
        let parameters =
            ModelParameters { preprocess, quantization, table, max_batch, ..Default::default() };
        Some(Self { inputs, parameters }).filter(|recipe| encoded_len(recipe) <= MAX_RECIPE_BYTES)
    }
}

/// The digests of a generation's prompt, and of its [settings](super::generation::settings_text).
pub fn of_prompt(salt: &[u8; 32], prompt: &[u32], settings: &str) -> [TensorDigest; 2] {
    let mut hasher = TensorHasher::new(salt, GENERATION[1], "UINT8", &[settings.len()]);
    hasher.update(settings.as_bytes());
    [of_tokens(salt, GENERATION[0], prompt), hasher.finish()]
}

/// The digest of a generation's answer.
pub fn of_answer(salt: &[u8; 32], tokens: &[u32]) -> TensorDigest {
    of_tokens(salt, GENERATION[2], tokens)
}

fn of_tokens(salt: &[u8; 32], name: &str, tokens: &[u32]) -> TensorDigest {
    let mut hasher = TensorHasher::new(salt, name, "UINT32", &[tokens.len()]);
    hasher.update(bytemuck::cast_slice(tokens));
    hasher.finish()
}

/// Whether a request asks for a receipt.
pub fn is_requested(headers: &HeaderMap) -> Result<bool, Refusal> {
    match headers.get(HEADER).map(|value| value.as_bytes().to_ascii_lowercase()).as_deref() {
        None | Some(b"false" | b"0") => Ok(false),
        Some(b"true" | b"1") => Ok(true),
        Some(_) => Err(Refusal::invalid(format!("the header {HEADER} must be true or false"))),
    }
}

/// A receipt as it stands in JSON and in gRPC.
pub fn to_text(receipt: &[u8]) -> String {
    STANDARD.encode(receipt)
}

/// The reverse of [`to_text`].
pub fn from_text(text: &str) -> Option<Vec<u8>> {
    STANDARD.decode(text).ok()
}

/// Splits a CBOR sequence (RFC 8742) of receipts. What cannot be split stays one piece.
pub fn split(mut rest: &[u8]) -> Vec<&[u8]> {
    let mut receipts = Vec::new();
    while !rest.is_empty() {
        let start = rest;
        if ciborium::from_reader::<ciborium::Value, _>(&mut rest).is_err() {
            rest = &[];
        }
        receipts.push(&start[..start.len() - rest.len()]);
    }
    receipts
}
