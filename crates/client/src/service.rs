//! Calling a served model. No byte is sent to a server before its identity is attested.

use std::path::Path;
use std::time::{Duration, Instant};

use bytes::Bytes;
use cloister_graph::{Port, Tensor};
use cloister_keys::https::{Connection, Endpoint, Outgoing};
use cloister_serve::protocol::{
    BinarySize, Datatype, ERROR_HEADER, JSON_LENGTH_HEADER, ModelMetadata, TensorEntry,
};
use cloister_vault::KeyFile;
use hyper::StatusCode;
use hyper::http::response::Parts;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::json;
use zeroize::Zeroizing;

use crate::trust::load_key;
use crate::{Error, Kind, TOKEN_FILE, Trust, Verdict};

const MAX_ANSWER_BYTES: usize = 4 << 30;

/// An attested connection to a server.
pub struct Service {
    trust: Trust,
    token: Option<Zeroizing<String>>,
    verdict: Verdict,
    connection: Connection,
    /// For each request, waiting in the server's queue included.
    pub time_limit: Duration,
}

/// Who calls what. Files that are not named are looked for beside the trust file.
#[derive(Default)]
pub struct Caller<'a> {
    pub identity: Option<&'a Path>,
    pub token: Option<&'a Path>,
    /// Narrows the trust file to one of its services, by name or ID.
    pub only: Option<&'a str>,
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

impl Service {
    pub async fn connect(
        url: &Endpoint,
        mut trust: Trust,
        caller: Caller<'_>,
    ) -> Result<Self, Error> {
        if let Some(only) = caller.only {
            trust.services.retain(|id| id.name() == only || id.to_string() == only);
            if trust.services.is_empty() {
                return Err(Error::input(format!(
                    "{} pins no service {only:?}",
                    trust.path.display()
                )));
            }
        }
        let owner = trust.owner(caller.identity)?;
        let invited =
            load_key(KeyFile::Token, caller.token, &trust.path.with_file_name(TOKEN_FILE))?;
        let (connection, verdict) = Verdict::reach(&trust, url, None).await?;
        let deployment = &verdict.service().deployment;
        let owner = owner.filter(|owner| {
            caller.token.is_none() && deployment.owners().any(|key| key == owner.public_key())
        });
        let token = owner
            .map(|owner| owner.token(&deployment.service))
            .or(invited.map(|key| KeyFile::Token.line(&key)));
        // A later connection must lead to this same service.
        trust.services = vec![deployment.service.clone()];
        Ok(Self { trust, token, verdict, connection, time_limit: Duration::from_secs(600) })
    }

    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    pub fn model_names(&self) -> Vec<String> {
        self.verdict.service().deployment.models.iter().map(|model| model.name.clone()).collect()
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
        outgoing.headers.extend(
            self.token.iter().map(|token| ("authorization", format!("Bearer {}", **token))),
        );
        if self.verdict.is_due() {
            self.reconnect().await?;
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
        (self.connection, self.verdict) =
            Verdict::reach(&self.trust, self.connection.endpoint(), Some(&self.verdict)).await?;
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
