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

use crate::connector::lock;
use crate::{Caller, Connector, Error, ErrorKind, Trust, Verdict};

const MAX_ANSWER_BYTES: usize = 4 << 30;
/// A server has a limited number of connections for all of its clients.
const MAX_IDLE_CONNECTIONS: usize = 16;

/// A pool of attested connections to the servers of one service. Each request in flight has its own
/// connection.
pub struct Service {
    connector: Connector,
    idle: Mutex<Vec<PooledConnection>>,
    /// How long a connection is reused. A balancer can send only new connections to a new server.
    pub connection_age: Duration,
    /// The timeout of a request at one address, including its wait in the server's queue.
    pub time_limit: Duration,
}

struct PooledConnection {
    connection: Connection,
    verdict: Arc<Verdict>,
    opened: Instant,
}

/// An inference request, which can be sent any number of times.
pub struct PreparedRequest(OutgoingRequest);

/// The outcome of a request for which the model has run.
pub struct InferOutcome {
    /// The model's version. A server of release 0.1 does not report it.
    pub version: Option<String>,
    /// The outputs by name, or the refusal of the request's values, which the host must not see.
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
    /// Attests the first of `urls` that can be reached and is trusted.
    pub async fn connect(
        urls: Vec<Endpoint>,
        trust: Trust,
        caller: Caller<'_>,
    ) -> Result<Self, Error> {
        let (connector, tls) = Connector::open(urls, trust, caller).await?;
        let idle = Mutex::new(vec![PooledConnection::over(tls, connector.verdict()).await?]);
        let [connection_age, time_limit] = [30, 600].map(Duration::from_secs);
        Ok(Self { connector, idle, connection_age, time_limit })
    }

    /// The newest result of attesting the service.
    pub fn verdict(&self) -> Arc<Verdict> {
        self.connector.verdict()
    }

    /// The models in the newest deployment that was seen.
    pub fn model_names(&self) -> Vec<String> {
        self.verdict().service().deployment.model_names()
    }

    /// Fetches a model's inputs, outputs, labels and preprocessing.
    pub async fn metadata(&self, model: &str) -> Result<ModelMetadata, Error> {
        let (_, body) = self
            .call(&OutgoingRequest { path: path(model), headers: Vec::new(), body: None })
            .await?;
        serde_json::from_slice(&body).map_err(|error| unreadable(&error))
    }

    /// Runs a model and returns its outputs by name. `inputs` has a tensor for each of `ports`.
    pub async fn infer(
        &self,
        model: &str,
        ports: &[Port],
        inputs: &[Tensor],
    ) -> Result<Vec<(String, Tensor)>, Error> {
        self.send(&self.prepare(model, ports, inputs)).await
    }

    /// Encodes a request once, so that it can be sent many times.
    pub fn prepare(&self, model: &str, ports: &[Port], inputs: &[Tensor]) -> PreparedRequest {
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
        PreparedRequest(OutgoingRequest {
            path: path(model) + "/infer",
            headers,
            body: Some(body.into()),
        })
    }

    /// Sends a prepared request and returns the outputs by name.
    pub async fn send(&self, request: &PreparedRequest) -> Result<Vec<(String, Tensor)>, Error> {
        self.run(request).await?.outputs
    }

    /// Like [`Service::send`], but also returns the model's version, and fails only if the model did
    /// not run.
    pub async fn run(
        &self,
        PreparedRequest(outgoing): &PreparedRequest,
    ) -> Result<InferOutcome, Error> {
        let (head, body) = self.call(outgoing).await?;
        let version = head.headers.get(VERSION_HEADER).and_then(|version| version.to_str().ok());
        Ok(InferOutcome {
            version: version.map(String::from),
            outputs: Self::outputs(&head, &body),
        })
    }

    fn outputs(head: &Parts, body: &[u8]) -> Result<Vec<(String, Tensor)>, Error> {
        if head.status != StatusCode::OK {
            return Err(refusal(head, body));
        }
        let json_len =
            head.headers.get(JSON_LENGTH_HEADER).and_then(|len| len.to_str().ok()?.parse().ok());
        let parts = json_len.and_then(|len| body.split_at_checked(len));
        let (json, mut rest) = parts.ok_or_else(|| unreadable(&"it has no binary part"))?;
        let answer: Answer = serde_json::from_slice(json).map_err(|error| unreadable(&error))?;
        let tensor = |output: AnsweredTensor| {
            let bytes = output.parameters.binary_data_size.and_then(|len| rest.split_off(..len));
            let tensor =
                Tensor::from_bytes(output.datatype.0, output.shape, bytes.unwrap_or_default());
            Ok((output.name, tensor.map_err(|problem| unreadable(&problem))?))
        };
        answer.outputs.into_iter().map(tensor).collect()
    }

    async fn call(&self, outgoing: &OutgoingRequest) -> Result<(Parts, Bytes), Error> {
        self.connector.with_failover(self.time_limit, |url| self.call_at(url, outgoing)).await
    }

    /// Requests have no side effects, so a request whose connection was closed is sent once more.
    async fn call_at(
        &self,
        url: &Endpoint,
        outgoing: &OutgoingRequest,
    ) -> Result<(Parts, Bytes), Error> {
        let mut found = {
            let mut idle = lock(&self.idle);
            idle.retain(|pooled| {
                !pooled.verdict.is_due() && pooled.opened.elapsed() < self.connection_age
            });
            let position = idle.iter().rposition(|pooled| pooled.connection.endpoint() == url);
            position.map(|position| idle.remove(position))
        };
        let (started, mut may_repeat, mut may_renew) = (Instant::now(), true, true);
        loop {
            let mut pooled = match found.take() {
                Some(pooled) => pooled,
                None => {
                    let (tls, verdict) = self.connector.dial(url, HTTP_1).await?;
                    PooledConnection::over(tls, verdict).await?
                }
            };
            let (mut headers, authorization) =
                (outgoing.headers.clone(), self.connector.authorization());
            headers.extend(authorization.iter().map(|value| ("authorization", value.to_string())));
            let signed = OutgoingRequest {
                path: outgoing.path.clone(),
                headers,
                body: outgoing.body.clone(),
            };
            let (head, body) =
                match pooled.connection.send(&signed, MAX_ANSWER_BYTES, self.time_limit).await {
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
                && self.connector.renew(authorization).await
            {
                continue;
            }
            // Another connection may lead to a server that is in better shape.
            if !head.status.is_server_error() {
                let mut idle = lock(&self.idle);
                if idle.len() == MAX_IDLE_CONNECTIONS {
                    idle.remove(0);
                }
                idle.push(pooled);
            }
            return if head.status == StatusCode::OK || head.headers.contains_key(VERSION_HEADER) {
                Ok((head, body))
            } else {
                Err(refusal(&head, &body))
            };
        }
    }
}

impl PooledConnection {
    async fn over(tls: TlsConnection, verdict: Arc<Verdict>) -> Result<Self, Error> {
        Ok(Self { connection: Connection::over(tls).await?, verdict, opened: Instant::now() })
    }
}

fn path(model: &str) -> String {
    format!("/v2/models/{}", utf8_percent_encode(model, NON_ALPHANUMERIC))
}

fn unreadable(problem: &dyn ToString) -> Error {
    Error::new(
        ErrorKind::Network,
        format!("the server's answer cannot be read: {}", problem.to_string()),
    )
}

fn refusal(head: &Parts, body: &[u8]) -> Error {
    let kind = match (head.headers.get(ERROR_HEADER).map(|cause| cause.as_bytes()), head.status) {
        (Some(b"integrity"), _) => ErrorKind::Integrity,
        (Some(b"budget"), _) => ErrorKind::Budget,
        (_, StatusCode::TOO_MANY_REQUESTS) => ErrorKind::Overloaded,
        (_, StatusCode::UNAUTHORIZED) => ErrorKind::Attestation,
        (_, status) if status.is_client_error() => ErrorKind::Input,
        _ => ErrorKind::Network,
    };
    let json: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
    Error::new(
        kind,
        format!("the server refused: {}", json["error"].as_str().unwrap_or(head.status.as_str())),
    )
}
