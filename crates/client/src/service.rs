//! Calling a served model. No byte is sent to a server before its identity is attested.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use cloister_graph::{Port, Tensor};
use cloister_net::{Connection, Endpoint, HTTP_1, OutgoingRequest, TlsConnection};
use cloister_protocol::inference::{
    BinarySize, Datatype, ERROR_HEADER, JSON_LENGTH_HEADER, ModelMetadata, TensorEntry,
    VERSION_HEADER,
};
use hyper::StatusCode;
use hyper::http::response::Parts;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::json;

use crate::link::lock;
use crate::{Caller, Error, Kind, Link, Trust, Verdict};

const MAX_ANSWER_BYTES: usize = 4 << 30;
/// A server has only so many, for all of its clients.
const MAX_IDLE_CONNECTIONS: usize = 16;

/// Attested connections to the servers of one service: one for each request that is under way.
pub struct Service {
    link: Link,
    idle: Mutex<Vec<Kept>>,
    /// How long a connection is used for. A balancer can move only new ones to a new server.
    pub connection_age: Duration,
    /// For each request at each address, waiting in the server's queue included.
    pub time_limit: Duration,
}

struct Kept {
    connection: Connection,
    verdict: Arc<Verdict>,
    opened: Instant,
}

/// An inference request, which can be sent any number of times.
pub struct Prepared(OutgoingRequest);

/// What became of a request that a model ran to its end.
pub struct Outcome {
    /// Of the model. A server of release 0.1 does not say it.
    pub version: Option<String>,
    /// Or the refusal of the request's values, which the host must not learn of.
    pub outputs: Result<Vec<(String, Tensor)>, Error>,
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
        urls: Vec<Endpoint>,
        trust: Trust,
        caller: Caller<'_>,
    ) -> Result<Self, Error> {
        let (link, line) = Link::open(urls, trust, caller).await?;
        let idle = Mutex::new(vec![Kept::over(line, link.verdict()).await?]);
        let [connection_age, time_limit] = [30, 600].map(Duration::from_secs);
        Ok(Self { link, idle, connection_age, time_limit })
    }

    pub fn verdict(&self) -> Arc<Verdict> {
        self.link.verdict()
    }

    pub fn model_names(&self) -> Vec<String> {
        self.verdict().service().deployment.model_names()
    }

    pub async fn metadata(&self, model: &str) -> Result<ModelMetadata, Error> {
        let (_, body) = self
            .call(&OutgoingRequest { path: path(model), headers: Vec::new(), body: None })
            .await?;
        serde_json::from_slice(&body).map_err(|error| garbled(&error))
    }

    /// `inputs` has a tensor for each of `ports`.
    pub async fn infer(
        &self,
        model: &str,
        ports: &[Port],
        inputs: &[Tensor],
    ) -> Result<Vec<(String, Tensor)>, Error> {
        self.send(&self.prepare(model, ports, inputs)).await
    }

    pub fn prepare(&self, model: &str, ports: &[Port], inputs: &[Tensor]) -> Prepared {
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
        Prepared(OutgoingRequest { path: path(model) + "/infer", headers, body: Some(body.into()) })
    }

    pub async fn send(&self, request: &Prepared) -> Result<Vec<(String, Tensor)>, Error> {
        self.run(request).await?.outputs
    }

    /// Fails only if the model did not run.
    pub async fn run(&self, Prepared(outgoing): &Prepared) -> Result<Outcome, Error> {
        let (head, body) = self.call(outgoing).await?;
        let version = head.headers.get(VERSION_HEADER).and_then(|version| version.to_str().ok());
        Ok(Outcome { version: version.map(String::from), outputs: Self::outputs(&head, &body) })
    }

    fn outputs(head: &Parts, body: &[u8]) -> Result<Vec<(String, Tensor)>, Error> {
        if head.status != StatusCode::OK {
            return Err(refusal(head, body));
        }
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

    async fn call(&self, outgoing: &OutgoingRequest) -> Result<(Parts, Bytes), Error> {
        self.link.anywhere(self.time_limit, |url| self.call_at(url, outgoing)).await
    }

    /// Requests change nothing, so one that finds its connection closed is sent once more.
    async fn call_at(
        &self,
        url: &Endpoint,
        outgoing: &OutgoingRequest,
    ) -> Result<(Parts, Bytes), Error> {
        let mut found = {
            let mut idle = lock(&self.idle);
            idle.retain(|kept| {
                !kept.verdict.is_due() && kept.opened.elapsed() < self.connection_age
            });
            let position = idle.iter().rposition(|kept| kept.connection.endpoint() == url);
            position.map(|position| idle.remove(position))
        };
        let (started, mut may_repeat, mut may_renew) = (Instant::now(), true, true);
        loop {
            let mut kept = match found.take() {
                Some(kept) => kept,
                None => {
                    let (line, verdict) = self.link.dial(url, HTTP_1).await?;
                    Kept::over(line, verdict).await?
                }
            };
            let (mut headers, authorization) =
                (outgoing.headers.clone(), self.link.authorization());
            headers.extend(authorization.iter().map(|value| ("authorization", value.to_string())));
            let signed = OutgoingRequest {
                path: outgoing.path.clone(),
                headers,
                body: outgoing.body.clone(),
            };
            let (head, body) =
                match kept.connection.send(&signed, MAX_ANSWER_BYTES, self.time_limit).await {
                    Err(_)
                        if std::mem::take(&mut may_repeat)
                            && started.elapsed() < self.time_limit =>
                    {
                        continue;
                    }
                    answer => answer?,
                };
            if head.status == StatusCode::UNAUTHORIZED
                && std::mem::take(&mut may_renew)
                && self.link.renew(authorization).await
            {
                continue;
            }
            // Another connection may lead to a server that is in better shape.
            if !head.status.is_server_error() {
                let mut idle = lock(&self.idle);
                if idle.len() == MAX_IDLE_CONNECTIONS {
                    idle.remove(0);
                }
                idle.push(kept);
            }
            return if head.status == StatusCode::OK || head.headers.contains_key(VERSION_HEADER) {
                Ok((head, body))
            } else {
                Err(refusal(&head, &body))
            };
        }
    }
}

impl Kept {
    async fn over(line: TlsConnection, verdict: Arc<Verdict>) -> Result<Self, Error> {
        Ok(Self { connection: Connection::over(line).await?, verdict, opened: Instant::now() })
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
        (_, StatusCode::TOO_MANY_REQUESTS) => Kind::Overloaded,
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
