//! Calling a served model. No byte is sent to a server before its identity is attested.

use std::sync::Arc;
use std::time::Duration;

use cloister_graph::{Port, Tensor};
use cloister_net::{Endpoint, OutgoingRequest};
use cloister_protocol::inference::{
    BinarySize, Datatype, JSON_LENGTH_HEADER, ModelMetadata, TensorEntry, VERSION_HEADER, receipt,
};
use hyper::StatusCode;
use hyper::http::response::Parts;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::json;
use zeroize::Zeroizing;

use crate::pool::{Pool, Reply, refusal};
use crate::receipts::{Content, Exchange, NamedTensor};
use crate::rows::Outputs;
use crate::tail::route;
use crate::text::{TextCache, pinned_path};
use crate::{CallRecord, Caller, Connector, Error, ErrorKind, Trust, Verdict};

/// A pool of attested connections to the servers of one service. Each request in flight has its own
/// connection.
///
/// Wherever it takes a model's name, `NAME@VERSION` means that version, and `NAME` the newest.
#[derive(Clone)]
pub struct Service {
    pub(crate) pool: Arc<Pool>,
    pub(crate) text_models: Arc<TextCache>,
    /// That of the call in progress. See [`Service::call`].
    pub(crate) record: Arc<CallRecord>,
    /// Lets servers keep this caller's earlier turns, for nobody else to use.
    pub(crate) cache_key: [u8; 16],
    /// How long a connection is reused. A balancer can send only new connections to a new server.
    pub connection_age: Duration,
    /// The timeout of a request at one address, including its wait in the server's queue. In a
    /// streamed answer, it limits the wait for each token.
    pub time_limit: Duration,
}

/// An inference request, which can be sent any number of times.
pub struct PreparedRequest(OutgoingRequest);

/// The outcome of a request for which the model has run.
pub struct InferOutcome {
    /// The model's version. A server of release 0.1 does not report it.
    pub version: Option<String>,
    /// The outputs by name, or the refusal of the request's values, which the host must not see.
    pub outputs: Result<Outputs, Error>,
}

#[derive(Deserialize)]
struct Answer {
    outputs: Vec<AnsweredTensor>,
    #[serde(default)]
    parameters: AnswerParameters,
}

#[derive(Default, Deserialize)]
struct AnswerParameters {
    receipt: Option<String>,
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
        let service = Self::over(Arc::new(connector), None);
        service.pool.adopt(tls).await?;
        Ok(service)
    }

    /// A pool that has no connection yet. `authorization` is the header's value in case the
    /// connector has no credential.
    pub(crate) fn over(
        connector: Arc<Connector>,
        authorization: Option<Zeroizing<String>>,
    ) -> Self {
        let [connection_age, time_limit] = [30, 600].map(Duration::from_secs);
        Self {
            pool: Arc::new(Pool::new(connector, authorization)),
            text_models: Arc::default(),
            record: Arc::default(),
            cache_key: cloister_vault::random(),
            connection_age,
            time_limit,
        }
    }

    /// The newest result of attesting the service.
    pub fn verdict(&self) -> Arc<Verdict> {
        self.pool.connector.verdict()
    }

    /// The models in the newest deployment that was seen.
    pub fn model_names(&self) -> Vec<String> {
        self.verdict().service().deployment.model_names()
    }

    /// Fetches a model's inputs, outputs, labels and preprocessing. The last of its `versions` is the
    /// one that it describes.
    pub async fn metadata(&self, model: &str) -> Result<ModelMetadata, Error> {
        let outgoing = OutgoingRequest { path: self.path(model), headers: Vec::new(), body: None };
        let Reply { body, .. } = self.request(&outgoing).await?;
        let mut metadata: ModelMetadata =
            serde_json::from_slice(&body).map_err(|error| unreadable(&error))?;
        if let Some((_, version)) = self.split_version(model) {
            metadata.versions = vec![version.into()];
        }
        Ok(metadata)
    }

    /// Encodes a request once, so that it can be sent many times.
    pub fn prepare(&self, model: &str, ports: &[Port], inputs: &[Tensor]) -> PreparedRequest {
        PreparedRequest(Self::infer_request(self.path(model), ports, inputs))
    }

    fn infer_request(model: String, ports: &[Port], inputs: &[Tensor]) -> OutgoingRequest {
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
        OutgoingRequest { path: model + "/infer", headers, body: Some(body.into()) }
    }

    /// Sends a prepared request and returns the outputs by name.
    pub async fn send(&self, request: &PreparedRequest) -> Result<Outputs, Error> {
        let Reply { head, body, .. } = self.request(&request.0).await?;
        Ok(Self::outputs(&head, &body)?.0)
    }

    /// Runs a model, and fails only if it did not run. `inputs` has a tensor for each of `ports`.
    pub async fn infer(
        &self,
        model: &str,
        ports: &[Port],
        inputs: &[Tensor],
    ) -> Result<InferOutcome, Error> {
        self.exchange((self.path(model), false), ports, inputs).await
    }

    /// Like [`Self::infer`], for exactly the version that `model` describes.
    pub(crate) async fn infer_pinned(
        &self,
        model: &ModelMetadata,
        inputs: &[Tensor],
    ) -> Result<InferOutcome, Error> {
        self.exchange((route(model)?, true), &model.ports(), inputs).await
    }

    async fn exchange(
        &self,
        (path, is_pinned): (String, bool),
        ports: &[Port],
        inputs: &[Tensor],
    ) -> Result<InferOutcome, Error> {
        let (mut outgoing, place) = (Self::infer_request(path, ports, inputs), self.record.begin());
        outgoing.headers.extend(place.map(|_| (receipt::HEADER, "true".into())));
        let Reply { head, body, .. } = match is_pinned {
            true => self.call_pinned(&outgoing).await?,
            false => self.request(&outgoing).await?,
        };
        let version = head.headers.get(VERSION_HEADER).and_then(|version| version.to_str().ok());
        self.record.set_version(version.and_then(|version| version.parse().ok()));
        let outputs = Self::outputs(&head, &body).and_then(|(outputs, text)| {
            let Some(place) = place else { return Ok(outputs) };
            let receipt = text.as_deref().and_then(receipt::from_text).ok_or_else(no_receipt)?;
            let content = Content::Tensors {
                inputs: ports
                    .iter()
                    .zip(inputs)
                    .map(|(it, x)| NamedTensor::new(&it.name, x))
                    .collect(),
                outputs: outputs.iter().map(|(name, y)| NamedTensor::new(name, y)).collect(),
            };
            self.record.finish(place, Exchange { receipt, content });
            Ok(outputs)
        });
        Ok(InferOutcome { version: version.map(String::from), outputs })
    }

    /// Reads an answer's outputs, and its receipt if it has one.
    fn outputs(head: &Parts, body: &[u8]) -> Result<(Outputs, Option<String>), Error> {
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
        let outputs = answer.outputs.into_iter().map(tensor).collect::<Result<_, Error>>()?;
        Ok((outputs, answer.parameters.receipt))
    }

    /// Splits `NAME@VERSION`, unless a model has that whole name.
    fn split_version<'a>(&self, model: &'a str) -> Option<(&'a str, &'a str)> {
        let is_number = |text: &str| text.parse::<u64>().is_ok_and(|it| it.to_string() == text);
        let split = model.rsplit_once('@').filter(|(_, version)| is_number(version));
        split.filter(|_| !self.model_names().iter().any(|name| name == model))
    }

    fn path(&self, model: &str) -> String {
        self.split_version(model).map_or_else(|| path(model), |(name, it)| pinned_path(name, it))
    }

    async fn request(&self, outgoing: &OutgoingRequest) -> Result<Reply, Error> {
        let call = |url| self.call_at(url, outgoing, false);
        self.pool.connector.with_failover(self.time_limit, call).await
    }

    pub(crate) async fn call_at(
        &self,
        url: &Endpoint,
        outgoing: &OutgoingRequest,
        is_streamed: bool,
    ) -> Result<Reply, Error> {
        self.pool.call(url, outgoing, is_streamed, [self.connection_age, self.time_limit]).await
    }
}

pub(crate) fn path(model: &str) -> String {
    format!("/v2/models/{}", utf8_percent_encode(model, NON_ALPHANUMERIC))
}

pub(crate) fn unreadable(problem: &dyn ToString) -> Error {
    Error::new(
        ErrorKind::Network,
        format!("the server's answer cannot be read: {}", problem.to_string()),
    )
}

pub(crate) fn no_receipt() -> Error {
    Error::new(ErrorKind::System, "the server gave no receipt; its host must upgrade it")
}
