//! Calling a served model. No byte is sent to a server before its identity is attested.

use std::path::Path;
use std::time::{Duration, Instant};

use bytes::Bytes;
use cloister_attest::{Measurement, Platform};
use cloister_graph::{Port, Tensor};
use cloister_keys::https::{Connection, Endpoint, Outgoing, claimed_service};
use cloister_keys::{Attested, Callers, Description, Owner, ServiceId};
use cloister_serve::protocol::{
    BinarySize, Datatype, ERROR_HEADER, JSON_LENGTH_HEADER, ModelMetadata, TensorEntry,
};
use hyper::StatusCode;
use hyper::http::response::Parts;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::json;

use crate::{Error, Kind, Trust};

const MAX_ANSWER_BYTES: usize = 4 << 30;

/// An attested connection to a server.
pub struct Service {
    trust: Trust,
    owner: Option<Owner>,
    verdict: Verdict,
    connection: Connection,
    /// For each request, waiting in the server's queue included.
    pub time_limit: Duration,
}

/// What was checked, and found good.
pub struct Verdict {
    pub key_service: Measurement,
    pub service: Description,
}

#[derive(Deserialize)]
struct Answer {
    outputs: Vec<AnsweredTensor>,
}

#[derive(Deserialize)]
struct AnsweredTensor {
    name: String,
    datatype: Datatype,
    shape: Vec<usize>,
    parameters: BinarySize,
}

impl Verdict {
    /// Whether the holder of `certificate` is a server of a service that `trust` pins.
    async fn reach(trust: &Trust, url: &Endpoint, certificate: &[u8]) -> Result<Self, Error> {
        let refuse = |message| Error::new(Kind::Attestation, message);
        let id = claimed_service(certificate).ok_or_else(|| {
            refuse(format!("{url} is not a Cloister model server; check the URL"))
        })?;
        if !trust.services.contains(&id) {
            return Err(refuse(not_pinned(trust, url, &id)));
        }
        let mut keys = Attested::connect(&trust.keys, &trust.policy).await?;
        let service = keys.describe(&id).await?;
        let service =
            service.ok_or_else(|| refuse(format!("the key service does not know {id}")))?;
        for measurement in &service.deployment.servers.measurements {
            trust.policy.accepts(measurement).map_err(|refusal| {
                refuse(format!(
                    "service {:?} allows code that is not trusted: {refusal}",
                    id.name()
                ))
            })?;
        }
        if service.certificate != certificate {
            return Err(refuse(format!(
                "{url} does not have the identity of service {:?}: it is an impostor, or must be \
                 restarted after a new deployment",
                id.name()
            )));
        }
        Ok(Self { key_service: keys.verified().measurement().clone(), service })
    }

    pub fn is_simulated(&self) -> bool {
        let mut all =
            self.service.deployment.servers.measurements.iter().chain([&self.key_service]);
        all.any(|measurement| measurement.platform() == Platform::Simulated)
    }
}

fn not_pinned(trust: &Trust, url: &Endpoint, found: &ServiceId) -> String {
    match trust.services.iter().find(|pinned| pinned.name() == found.name()) {
        Some(pinned) => format!(
            "{url} serves another owner's service called {:?}: expected {pinned}, found {found}",
            found.name()
        ),
        None => format!(
            "{url} serves {found}, which is not a service that {} pins; check the URL, or get \
             the trust file from the service's owner",
            trust.path.display()
        ),
    }
}

impl Service {
    /// `only` narrows the trust file to one of its services, by name or ID.
    pub async fn connect(
        url: &Endpoint,
        mut trust: Trust,
        identity: Option<&Path>,
        only: Option<&str>,
    ) -> Result<Self, Error> {
        if let Some(only) = only {
            trust.services.retain(|id| id.name() == only || id.to_string() == only);
            if trust.services.is_empty() {
                return Err(Error::input(format!(
                    "{} pins no service {only:?}",
                    trust.path.display()
                )));
            }
        }
        let owner = trust.owner(identity)?;
        let connection = Connection::open(url).await?;
        let verdict = Verdict::reach(&trust, url, connection.certificate()).await?;
        // A later connection must lead to this same service.
        trust.services = vec![verdict.service.deployment.service.clone()];
        Ok(Self { trust, owner, verdict, connection, time_limit: Duration::from_secs(600) })
    }

    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    pub fn model_names(&self) -> Vec<String> {
        self.verdict.service.deployment.models.iter().map(|model| model.name.clone()).collect()
    }

    pub async fn metadata(&mut self, model: &str) -> Result<ModelMetadata, Error> {
        let (_, body) =
            self.call(Outgoing { path: path(model), headers: vec![], body: None }).await?;
        serde_json::from_slice(&body).map_err(|error| garbled(&error))
    }

    /// `inputs` has a tensor for each of `ports`.
    pub async fn infer(
        &mut self,
        model: &str,
        ports: &[Port],
        inputs: &[Tensor],
    ) -> Result<Vec<(String, Tensor)>, Error> {
        let entries =
            ports.iter().zip(inputs).map(|(port, x)| TensorEntry::binary(&port.name, x.view()));
        let request =
            json!({"inputs": Vec::from_iter(entries), "parameters": {"binary_data_output": true}});
        let mut body = request.to_string().into_bytes();
        let headers = vec![
            (JSON_LENGTH_HEADER, body.len().to_string()),
            ("content-type", "application/octet-stream".into()),
        ];
        inputs.iter().for_each(|input| body.extend_from_slice(input.bytes()));
        let outgoing = Outgoing { path: path(model) + "/infer", headers, body: Some(body.into()) };

        let (head, body) = self.call(outgoing).await?;
        let json_len =
            head.headers.get(JSON_LENGTH_HEADER).and_then(|len| len.to_str().ok()?.parse().ok());
        let parts = json_len.and_then(|len| body.split_at_checked(len));
        let (json, mut rest) = parts.ok_or_else(|| garbled(&"it has no binary part"))?;
        let answer: Answer = serde_json::from_slice(json).map_err(|error| garbled(&error))?;
        let tensor = |output: AnsweredTensor| {
            let bytes = output.parameters.binary_data_size.and_then(|len| rest.split_off(..len));
            let tensor =
                Tensor::from_bytes(output.datatype.0, output.shape, bytes.unwrap_or_default());
            Ok((output.name, tensor.map_err(|problem| garbled(&problem))?))
        };
        answer.outputs.into_iter().map(tensor).collect()
    }

    /// Requests change nothing, so one that finds its connection closed is sent once more.
    async fn call(&mut self, mut outgoing: Outgoing) -> Result<(Parts, Bytes), Error> {
        let deployment = &self.verdict.service.deployment;
        let owner = self.owner.as_ref().filter(|owner| owner.owns(&deployment.service));
        if let Some(owner) = owner.filter(|_| deployment.callers != Callers::Anyone) {
            outgoing
                .headers
                .push(("authorization", format!("Bearer {}", *owner.token(&deployment.service))));
        }
        let started = Instant::now();
        let mut answer = self.connection.send(&outgoing, MAX_ANSWER_BYTES, self.time_limit).await;
        if answer.is_err() && started.elapsed() < self.time_limit {
            self.reconnect().await?;
            answer = self.connection.send(&outgoing, MAX_ANSWER_BYTES, self.time_limit).await;
        }
        let (head, body) = answer?;
        if head.status == StatusCode::OK { Ok((head, body)) } else { Err(refusal(&head, &body)) }
    }

    async fn reconnect(&mut self) -> Result<(), Error> {
        let connection = Connection::open(self.connection.endpoint()).await?;
        if connection.certificate() != self.verdict.service.certificate {
            self.verdict =
                Verdict::reach(&self.trust, connection.endpoint(), connection.certificate())
                    .await?;
        }
        self.connection = connection;
        Ok(())
    }
}

fn path(model: &str) -> String {
    format!("/v2/models/{}", utf8_percent_encode(model, NON_ALPHANUMERIC))
}

fn garbled(problem: &dyn ToString) -> Error {
    Error::new(
        Kind::Network,
        format!("the server's answer cannot be read: {}", problem.to_string()),
    )
}

fn refusal(head: &Parts, body: &[u8]) -> Error {
    let kind = match (head.headers.get(ERROR_HEADER).map(|cause| cause.as_bytes()), head.status) {
        (Some(b"integrity"), _) => Kind::Integrity,
        (Some(b"budget"), _) => Kind::Budget,
        (_, StatusCode::UNAUTHORIZED) => Kind::Attestation,
        (_, status) if status.is_client_error() => Kind::Input,
        _ => Kind::Network,
    };
    let json: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
    Error::new(
        kind,
        format!("the server refused: {}", json["error"].as_str().unwrap_or(head.status.as_str())),
    )
}
