//! Checking receipts offline, against a trust file.

mod content;
mod transcript;

use std::path::Path;

use cloister_attest::{ImageRole, Platform, Roots};
use cloister_protocol::inference::receipt::{self, Claims};
use cloister_protocol::{Error as KeysError, VerifiedSigner};
use cloister_text::decode_text;
use serde_json::{Value, json};

pub use self::content::{check_inputs, check_outputs, model_of};
pub use self::transcript::{Content, Exchange, NamedTensor, Transcript};
use crate::{Error, ErrorKind, Trust};

const MAX_FILE_BYTES: usize = 1 << 30;

/// A receipt that a trusted server of a pinned service has signed. Only [`Receipts`] makes one.
pub struct Receipt {
    /// What it states.
    pub claims: Claims,
    /// The server's deployment and code.
    pub signer: VerifiedSigner,
}

/// The receipts of one answer, each of which has passed every check.
pub struct Receipts {
    /// One for each request that the answer took. There is at least one.
    pub all: Vec<Receipt>,
    /// What they came in.
    pub source: Source,
}

/// The kind of file that receipts were read from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    /// It has nothing else.
    Receipts,
    /// A transcript, all of whose inputs and outputs they match.
    Transcript,
    /// A whole answer, whose text or numbers were not compared with them.
    Answer,
}

impl Receipts {
    /// Reads and verifies a file, as [`Self::verify`] does.
    pub fn read(path: &Path, trust: &Trust) -> Result<Self, Error> {
        let bytes = cloister_vault::read_bytes(path, MAX_FILE_BYTES, "a receipt")?;
        Self::verify(&bytes, trust).map_err(|error| error.context(path.display()))
    }

    /// Verifies receipts in COSE or Base64, or in the JSON or the event stream of an answer.
    pub fn verify(bytes: &[u8], trust: &Trust) -> Result<Self, Error> {
        let text = decode_text(bytes).map(|text| text.trim().to_owned()).unwrap_or_default();
        if text.starts_with('{') {
            return Self::of_json(&text, trust);
        } else if text.starts_with("data:") || text.starts_with("event:") {
            let mut events = text.lines().filter_map(|line| line.strip_prefix("data:"));
            let last = events.rfind(|event| event.contains(r#""receipts""#));
            return Self::of_json(last.unwrap_or("{}"), trust);
        }
        let digits = text.trim_matches('"').replace(char::is_whitespace, "");
        let decoded = receipt::from_text(&digits).filter(|it| !it.is_empty());
        let receipts = receipt::split(decoded.as_deref().unwrap_or(bytes));
        let all = receipts.into_iter().map(|receipt| Receipt::verify(receipt, trust));
        Self::new(all.collect::<Result<_, _>>()?, Source::Receipts)
    }

    /// Whether any was signed on the simulated platform, where anyone can sign one.
    pub fn is_simulated(&self) -> bool {
        self.all.iter().any(|it| it.signer.measurement.platform() == Platform::Simulated)
    }

    fn of_json(text: &str, trust: &Trust) -> Result<Self, Error> {
        let malformed = |error| Error::input(format!("it is no transcript or answer: {error}"));
        let mut json: Value = serde_json::from_str(text).map_err(malformed)?;
        if let Some(receipt) = json["parameters"][receipt::PARAMETER].as_str() {
            let all =
                vec![Receipt::verify(&receipt::from_text(receipt).unwrap_or_default(), trust)?];
            return Self::new(all, Source::Answer);
        }
        let is_transcript = json.as_object().is_some_and(|fields| fields.len() == 1);
        let mut places = ["/receipts", "/response/receipts"].into_iter();
        let found = places.find_map(|place| json.pointer_mut(place).map(Value::take));
        let found = found.ok_or_else(|| {
            Error::input("it has no receipt; ask for one with the header `cloister-receipt: true`")
        })?;
        let receipts: Vec<Exchange> = serde_json::from_value(found).map_err(malformed)?;
        let verify = |exchange: &Exchange| {
            let receipt = Receipt::verify(&exchange.receipt, trust)?;
            exchange.content.check(&receipt.claims).map(|()| receipt)
        };
        let source = if is_transcript { Source::Transcript } else { Source::Answer };
        Self::new(receipts.iter().map(verify).collect::<Result<_, _>>()?, source)
    }

    fn new(all: Vec<Receipt>, source: Source) -> Result<Self, Error> {
        let call = |Receipt { claims, .. }: &Receipt| {
            (
                claims.service.clone(),
                claims.model.clone(),
                claims.model_version,
                claims.caller.clone(),
            )
        };
        match all.first().map(call) {
            None => Err(refuse("it has no receipt")),
            Some(first) if all.iter().any(|other| call(other) != first) => Err(refuse(
                "its receipts are of different models or callers; check them one by one",
            )),
            Some(_) => Ok(Self { all, source }),
        }
    }
}

impl Receipt {
    fn verify(bytes: &[u8], trust: &Trust) -> Result<Self, Error> {
        let claims = Claims::open(bytes)?;
        let policy = trust.policy_for(ImageRole::Serve);
        let signer = claims.signer.verify(Some(&policy), &Roots::default()).map_err(|error| {
            let advice = "if that code was trusted then, use the trust file of that time";
            trust.explain(KeysError::Untrusted(format!("{error}; {advice}")).into())
        })?;
        let (deployment, service) = (&signer.deployment, &claims.service);
        let is_deployed = deployment
            .models
            .iter()
            .any(|model| (&model.name, model.version) == (&claims.model, claims.model_version));
        if (&deployment.service, deployment.version) != (service, claims.deployment)
            || signer.measurement != claims.measurement
            || !is_deployed
        {
            return Err(refuse("it does not agree with its own deployment or evidence"));
        } else if !trust.services.contains(service) {
            let trust = trust.path.display();
            return Err(refuse(format!(
                "it is from another service, {service}, than {trust} names"
            )));
        }
        match trust.seen(service)? {
            Some(seen) if deployment.is_overruled_by(&seen.service.deployment) => {
                Err(refuse("its deployment is signed by a backup owner who had been dismissed"))
            }
            _ => Ok(Self { claims, signer }),
        }
    }

    /// What it states, for people and programs.
    pub fn describe(&self) -> Value {
        let Self { claims, signer } = self;
        let deployed = signer.deployment.models.iter();
        let mut deployed = deployed.filter(|model| model.name == claims.model);
        let file = deployed.find(|model| model.version == claims.model_version);
        let tensors = |all: &[receipt::TensorDigest]| {
            Value::from_iter(all.iter().map(|it| {
                let digest = hex::encode(it.digest);
                json!({"name": it.name, "datatype": it.datatype, "shape": it.shape, "digest": digest})
            }))
        };
        let mut described = json!({
            "id": hex::encode(claims.id),
            "time": claims.time.to_string(),
            "service": claims.service,
            "deployment": claims.deployment,
            "deployed_by": signer.deployed_by.to_string(),
            "model": claims.model,
            "version": claims.model_version,
            "digest": file.map(|model| hex::encode(model.digest)),
            "measurement": claims.measurement,
            "simulated": claims.measurement.platform() == Platform::Simulated,
            "caller": claims.caller.name(),
            "role": claims.caller.role(),
            "salt": hex::encode(claims.salt),
            "inputs": tensors(&claims.inputs),
            "outputs": tensors(&claims.outputs),
            "public_key": hex::encode(claims.signer.key),
        });
        add_origin(&mut described, claims.origin.as_ref());
        described
    }
}

/// Sets `identity`, `quantized` and `training` in a JSON object.
pub fn add_origin(object: &mut Value, origin: Option<&cloister_graph::Origin>) {
    object["identity"] = json!(origin.map(|origin| &origin.identity));
    object["quantized"] = json!(origin.and_then(|origin| origin.quantized.as_ref()));
    object["training"] = json!(origin.and_then(|origin| origin.training.as_ref()).map(|training| {
        let settings = serde_json::from_str::<Value>(&training.settings).unwrap_or_default();
        json!({"run": training.run, "start": training.start, "data": training.data, "settings": settings})
    }));
}

fn refuse(message: impl ToString) -> Error {
    Error::new(ErrorKind::Integrity, message)
}
