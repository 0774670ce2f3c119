//! `cloister.Service`, which calls the models of an attested server.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cloister_client::tail::{Tail, views};
use cloister_client::text::{Prompt, TextModel, compute};
use cloister_client::{Caller, Error, ErrorKind, InferOutcome, Trust};
use cloister_net::Endpoint;
use cloister_protocol::inference::ModelMetadata;
use pyo3::prelude::*;
use tokio::runtime::Runtime;
use tokio::sync::Notify;

use crate::arrays::{self, Answer, Array, CallOptions, OwnedInput, Request};
use crate::errors::Failure;
use crate::generation::RemoteAnswer;
use crate::interrupt::{runtime, wait_on};
use crate::process::PerProcess;
use crate::receipts::Record;
use crate::rows::{self, PyTable, Table, TableOptions};
use crate::text::{self, PyOptions, PyPrompt, PyTexts};

/// An answer, with its version and its receipts.
type Recorded<T> = Result<(T, Record), Failure>;

#[pyclass(frozen)]
pub struct Service {
    /// Kept so that a forked process can connect again.
    options: ConnectOptions,
    client: PerProcess<Client>,
    #[pyo3(get)]
    id: String,
    #[pyo3(get)]
    models: Vec<String>,
    #[pyo3(get)]
    simulated: bool,
}

struct ConnectOptions {
    urls: Vec<Endpoint>,
    trust: PathBuf,
    identity: Option<PathBuf>,
    token: Option<PathBuf>,
    only: Option<String>,
    time_limit: Duration,
    receipts: bool,
}

/// One process's connections.
pub struct Client {
    service: cloister_client::Service,
    /// Each model's metadata, cached to save a round trip on every call.
    known: Mutex<HashMap<String, Arc<KnownModel>>>,
    pub runtime: Runtime,
}

struct KnownModel {
    metadata: ModelMetadata,
    tail: Option<Tail>,
}

/// Lets another thread end a call.
#[pyclass(frozen)]
#[derive(Default)]
pub struct Cancellation(Notify);

#[pymethods]
impl Cancellation {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn cancel(&self) {
        self.0.notify_one();
    }
}

impl Cancellation {
    /// Awaits `work`, unless this is cancelled or a signal's handler raises.
    pub fn wait<T: Send, E: Into<Failure> + Send>(
        &self,
        (py, runtime): (Python, &Runtime),
        work: impl Future<Output = Result<T, E>> + Send,
    ) -> Result<T, Failure> {
        let done = wait_on(py, runtime, async {
            tokio::select! {
                done = work => done.map_err(Into::into),
                () = self.0.notified() => Err(Error::new(ErrorKind::Network, "the call was cancelled").into()),
            }
        });
        done.inspect_err(|_: &Failure| {
            // The connection's own task closes it, which tells the server.
            let close = async { tokio::time::sleep(Duration::from_millis(1)).await };
            py.detach(|| runtime.block_on(close));
        })
    }
}

#[pymethods]
impl Service {
    #[new]
    fn new(
        py: Python,
        urls: Vec<String>,
        trust: PathBuf,
        credentials: (Option<PathBuf>, Option<PathBuf>),
        only: Option<String>,
        options: (f64, bool),
        cancellation: &Cancellation,
    ) -> Result<Self, Failure> {
        let (timeout, receipts) = options;
        let urls = urls
            .iter()
            .map(|url| url.parse())
            .collect::<Result<_, String>>()
            .map_err(Failure::input)?;
        let time_limit = Duration::try_from_secs_f64(timeout).ok().filter(|limit| !limit.is_zero());
        let time_limit = time_limit
            .ok_or_else(|| Failure::input("the timeout must be a positive number of seconds"))?;
        // The program may change its folder before it forks.
        let absolute = |path: PathBuf| std::path::absolute(&path).unwrap_or(path);
        let (trust, identity, token) =
            (absolute(trust), credentials.0.map(absolute), credentials.1.map(absolute));
        let options = ConnectOptions { urls, trust, identity, token, only, time_limit, receipts };
        let client = options.connect(py, cancellation)?;
        let verdict = client.service.verdict();
        let id = verdict.service().deployment.service.to_string();
        Ok(Self {
            options: ConnectOptions { only: Some(id.clone()), ..options },
            id,
            models: client.service.model_names(),
            simulated: verdict.is_simulated(),
            client: PerProcess::new(client),
        })
    }

    /// A model's metadata, as JSON.
    fn metadata(
        &self,
        py: Python,
        model: &str,
        cancellation: &Cancellation,
    ) -> Result<String, Failure> {
        let Client { service, runtime, .. } = &*self.client(py, cancellation)?;
        Ok(serde_json::json!(cancellation.wait((py, runtime), service.metadata(model))?)
            .to_string())
    }

    fn infer<'py>(
        &self,
        py: Python<'py>,
        model: String,
        given: Bound<'py, PyAny>,
        options: CallOptions,
        cancellation: &Cancellation,
    ) -> Recorded<Answer<Array<'py>>> {
        let client = &*self.client(py, cancellation)?;
        let mut inputs = Some(arrays::take(&given.extract::<Vec<_>>().map_err(Failure::input)?)?);
        // The first attempt consumes its copy. A second one is rare, and so takes the GIL again.
        let (model, options, given) = (&model, &options, given.unbind());
        let call = |service| {
            let copy = || {
                Python::attach(|py| {
                    arrays::take(&given.extract::<Vec<_>>(py).map_err(Failure::input)?)
                })
            };
            let inputs = inputs.take().map_or_else(copy, Ok);
            async move {
                // Any failure before the run may mean that the model was replaced.
                let answer = client.infer((service, model), inputs?, options).await;
                answer.inspect_err(|_| _ = client.known().remove(model))?.map_err(Failure::from)
            }
        };
        let (answer, record) = self.call(py, (client, cancellation), call)?;
        Ok((arrays::hand_over(py, answer), record))
    }

    fn infer_rows<'py>(
        &self,
        py: Python<'py>,
        model: &str,
        table: PyTable,
        options: TableOptions,
        cancellation: &Cancellation,
    ) -> Recorded<Answer<Array<'py>>> {
        let (table, options) = (&Table::take(table, &options)?, &options);
        let call = |service: Arc<cloister_client::Service>| async move {
            let (metadata, table) = (service.metadata(model).await?, table.clone());
            let (ports, parameters) = (metadata.ports(), metadata.parameters.clone());
            let rows = compute(move || table.encode(&ports, &parameters)).await?;
            let outputs = service.infer_rows(&metadata, &rows).await?;
            rows::answer((&rows, &outputs), &metadata.parameters, options)
        };
        let (answer, record) =
            self.call(py, (&*self.client(py, cancellation)?, cancellation), call)?;
        Ok((arrays::hand_over(py, answer), record))
    }

    fn infer_texts<'py>(
        &self,
        py: Python<'py>,
        model: &str,
        texts: PyTexts,
        cancellation: &Cancellation,
    ) -> Recorded<Answer<Array<'py>>> {
        let (texts, query, task) = &texts;
        let call = |service: Arc<cloister_client::Service>| async move {
            let model = service.text_model(model).await?;
            text::check_task(&model, task.as_deref())?;
            Ok(text::answer(&service.infer_texts(&model, texts, query.as_deref()).await?))
        };
        let (answer, record) =
            self.call(py, (&*self.client(py, cancellation)?, cancellation), call)?;
        Ok((arrays::hand_over(py, answer), record))
    }

    fn tokenize(
        &self,
        py: Python,
        model: &str,
        prompt: PyPrompt,
        cancellation: &Cancellation,
    ) -> Result<Vec<u32>, Failure> {
        let prompt = &prompt.parse()?;
        let call = |service: Arc<_>| async move { Ok(encode(&service, model, prompt).await?.1) };
        Ok(self.call(py, (&*self.client(py, cancellation)?, cancellation), call)?.0)
    }

    fn generate(
        &self,
        py: Python,
        model: &str,
        prompt: PyPrompt,
        options: PyOptions,
        cancellation: &Cancellation,
    ) -> Recorded<RemoteAnswer> {
        let (options, is_cached) = options;
        let (client, prompt, options) =
            (self.client(py, cancellation)?, &prompt.parse()?, &text::options(&options)?);
        let start = |service: Arc<cloister_client::Service>| async move {
            let (model, tokens) = encode(&service, model, prompt).await?;
            let request = options.request(tokens, model.language()?)?;
            Ok(match is_cached {
                true => service.generate(&model, request, prompt.continues()).await?,
                false => service.generate_as_given(&model, request, prompt.continues()).await?,
            })
        };
        let (generation, record) = self.call(py, (&client, cancellation), start)?;
        Ok((RemoteAnswer::new(generation, client), record))
    }
}

impl Service {
    fn call<T: Send, F: Future<Output = Result<T, Failure>> + Send>(
        &self,
        py: Python,
        (client, cancellation): (&Client, &Cancellation),
        work: impl FnMut(Arc<cloister_client::Service>) -> F + Send,
    ) -> Recorded<T> {
        let call = client.service.call(self.options.receipts, work);
        let (answer, record) = cancellation.wait((py, &client.runtime), call)?;
        Ok((answer, Record(record)))
    }

    fn client(&self, py: Python, cancellation: &Cancellation) -> Result<Arc<Client>, Failure> {
        self.client.get(py, |_| self.options.connect(py, cancellation).map(Arc::new))
    }
}

impl ConnectOptions {
    fn connect(&self, py: Python, cancellation: &Cancellation) -> Result<Client, Failure> {
        let caller = Caller {
            identity: self.identity.as_deref(),
            token: self.token.as_deref(),
            only: self.only.as_deref(),
        };
        let connect = async {
            cloister_client::Service::connect(self.urls.clone(), Trust::load(&self.trust)?, caller)
                .await
        };
        let runtime = runtime()?;
        match cancellation.wait((py, &runtime), connect) {
            Ok(mut service) => {
                service.time_limit = self.time_limit;
                Ok(Client { service, known: Mutex::default(), runtime })
            }
            Err(failure) => {
                // Dropping it would wait for a name server.
                runtime.shutdown_background();
                Err(failure)
            }
        }
    }
}

async fn encode(
    service: &cloister_client::Service,
    model: &str,
    prompt: &Prompt,
) -> Result<(Arc<TextModel>, Vec<u32>), Error> {
    let (model, prompt) = (service.text_model(model).await?, prompt.clone());
    compute(move || model.encode(&prompt).map(|tokens| (model, tokens))).await
}

impl Client {
    /// The inner error is one after the model has run. If the values are refused, the cached
    /// metadata is kept: fetching it again would reveal the refusal to the host.
    async fn infer(
        &self,
        (service, model): (Arc<cloister_client::Service>, &str),
        inputs: Vec<(String, OwnedInput)>,
        options: &CallOptions,
    ) -> Result<Result<Answer<Vec<u8>>, Error>, Failure> {
        let known = self.known().get(model).cloned();
        let known = match known {
            Some(known) => known,
            None => {
                let metadata = service.metadata(model).await?;
                Arc::new(KnownModel { tail: service.tail(&metadata).await?, metadata })
            }
        };
        let metadata = &known.metadata;
        let ports = metadata.ports();
        let request = Request::new(inputs, options, (&ports, metadata))?;
        let InferOutcome { version, outputs } =
            service.infer(model, &ports, &request.tensors).await?;
        if version.is_some_and(|version| metadata.versions.last() != Some(&version)) {
            service.note_replaced();
            let problem =
                format!("the servers have different versions of {model:?}; try again later");
            return Err(Error::new(ErrorKind::Network, problem).into());
        }
        self.known().insert(model.into(), known.clone());
        let is_brief = known.tail.is_none();
        let answer =
            move || request.answer((&known.metadata, known.tail.as_ref()), &views(&outputs?));
        Ok(if is_brief { answer() } else { compute(answer).await })
    }

    fn known(&self) -> MutexGuard<'_, HashMap<String, Arc<KnownModel>>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
