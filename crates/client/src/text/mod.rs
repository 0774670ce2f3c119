//! Calling models with text. Servers see only token numbers: the tokenizer and the chat template
//! are fetched with the model, and run here.

mod encoders;
mod generation;
mod options;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use cloister_graph::{Attachment, Language, Vocabulary};
pub use cloister_media::text::{Chat, Detokenizer, Entity, Prompt, Task, TextDecoder, Token};
use cloister_media::text::{Encoder, TextProcessor};
use cloister_net::{Endpoint, OutgoingRequest};
use cloister_protocol::inference::ModelMetadata;
use hyper::StatusCode;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::sync::OnceCell;

pub use self::encoders::{Embeddings, Relevance, TextOutputs, Texts};
pub(crate) use self::generation::Endings;
pub use self::generation::{Generation, Usage, finish_reason};
pub use self::options::GenerationOptions;
use crate::connector::lock;
use crate::pool::{Reply, refusal};
use crate::service::{path, unreadable};
use crate::{Error, ErrorKind, Service};

/// One version of a model, with its tokenizer. Calls that take it go to that version alone, so a
/// new deployment never gets the token numbers of an old one.
pub struct TextModel {
    /// The name under which the model is deployed.
    pub name: String,
    /// The version that the tokenizer belongs to.
    pub version: String,
    /// That version's inputs, outputs and parameters.
    pub metadata: ModelMetadata,
    processor: TextProcessor,
}

/// Each model's newest known version, which callers that come at once load only once.
pub(crate) type TextCache = Mutex<HashMap<String, (String, Arc<OnceCell<Arc<TextModel>>>)>>;

impl TextModel {
    /// The attachments that [`Self::load`] takes.
    pub const FILES: [&str; 2] = [Attachment::TOKENIZER, Attachment::TEXT_RECIPE];

    /// Refuses a model that was sealed without a tokenizer.
    pub fn check(metadata: &ModelMetadata) -> Result<(), Error> {
        let has = |file: &str| metadata.parameters.files.iter().any(|own| own == file);
        if Self::FILES.into_iter().all(has) {
            return Ok(());
        }
        Err(Error::input(format!(
            "the model {:?} takes tensors, not text; give a file under its input's name. For text, seal the whole folder of a language \
             model, or of a model for embeddings, classes, entities or ranking, with its \
             tokenizer.json",
            metadata.name
        )))
    }

    /// Reads a model's [`Self::FILES`].
    pub fn load(metadata: ModelMetadata, [tokenizer, recipe]: [&[u8]; 2]) -> Result<Self, Error> {
        Ok(Self {
            name: metadata.name.clone(),
            version: metadata.versions.last().cloned().unwrap_or_default(),
            processor: TextProcessor::load(tokenizer, recipe)?,
            metadata,
        })
    }

    /// Fails if the model does not generate text.
    pub fn language(&self) -> Result<&Language, Error> {
        self.metadata.parameters.language.as_ref().ok_or_else(|| self.is_not_generative())
    }

    /// Turns a prompt into token numbers. A hostile template can keep this busy for seconds.
    pub fn encode(&self, prompt: &Prompt) -> Result<Vec<u32>, Error> {
        self.language()?;
        Ok(self.processor.encode(prompt)?)
    }

    /// What turns this language model's tokens into text.
    pub fn decoder(&self) -> Result<&TextDecoder, Error> {
        self.processor.decoder().ok_or_else(|| self.is_not_generative())
    }

    /// The bytes of each of this language model's tokens.
    pub fn vocabulary(&self) -> Result<&Arc<Vocabulary>, Error> {
        Ok(&self.decoder()?.vocabulary)
    }

    /// The source of the template for a chat with or without tools.
    pub fn chat_template(&self, has_tools: bool) -> Option<&str> {
        self.processor.chat_template(has_tools)
    }

    /// What the model makes of a text. Fails if it is a language model.
    pub fn task(&self) -> Result<Task, Error> {
        Ok(self.encoder()?.task())
    }

    fn encoder(&self) -> Result<Encoder<'_>, Error> {
        self.processor.encoder().ok_or_else(|| {
            Error::input(format!(
                "the model {:?} is a language model, which gives no embeddings, classes or ranks; \
                 give it a prompt, as with --prompt or generate",
                self.name
            ))
        })
    }

    fn is_not_generative(&self) -> Error {
        Error::input(format!(
            "the model {:?} is an encoder, which generates no text; give it texts, as with --text or embed",
            self.name
        ))
    }
}

impl Service {
    /// Fetches a model's metadata, and its tokenizer if that version is new to this client.
    pub async fn text_model(&self, name: &str) -> Result<Arc<TextModel>, Error> {
        let metadata = self.metadata(name).await?;
        TextModel::check(&metadata)?;
        let version = metadata.versions.last().ok_or_else(|| unreadable(&"it has no version"))?;
        let (route, cell) = (pinned_path(&metadata.name, version), {
            let mut cache = lock(&self.text_models);
            let (known, cell) = cache.entry(name.into()).or_default();
            if known != version {
                (*known, *cell) = (version.clone(), Arc::default());
            }
            cell.clone()
        });
        let load = || async {
            let [tokenizer, recipe] = TextModel::FILES;
            let tokenizer = self.file(&route, tokenizer).await?;
            let recipe = self.file(&route, recipe).await?;
            compute(move || TextModel::load(metadata, [&tokenizer, &recipe]).map(Arc::new)).await
        };
        cell.get_or_try_init(load).await.cloned()
    }

    pub(crate) async fn file(&self, model: &str, name: &str) -> Result<Bytes, Error> {
        let path = format!("{model}/files/{name}");
        let outgoing = OutgoingRequest { path, headers: Vec::new(), body: None };
        match self.call_pinned(&outgoing).await? {
            Reply { head, body, .. } if head.status == StatusCode::OK => Ok(body),
            Reply { head, body, .. } => Err(refusal(&head, &body)),
        }
    }

    pub(crate) async fn call_pinned(&self, outgoing: &OutgoingRequest) -> Result<Reply, Error> {
        let call = |url| self.call_pinned_at(url, outgoing, false);
        self.pool.connector.with_failover(self.time_limit, call).await
    }

    /// In a rollout, the version may be gone by now. [`Service::call`] then starts again.
    async fn call_pinned_at(
        &self,
        url: &Endpoint,
        outgoing: &OutgoingRequest,
        is_streamed: bool,
    ) -> Result<Reply, Error> {
        match self.call_at(url, outgoing, is_streamed).await {
            Err(error) if error.status == Some(StatusCode::NOT_FOUND.as_u16()) => {
                self.pool.close_idle(url);
                self.note_replaced();
                let problem =
                    format!("the model was replaced during the call; try again ({error})");
                Err(Error { is_final: true, ..Error::new(ErrorKind::Network, problem) })
            }
            reply => reply,
        }
    }
}

/// Does `work` away from the runtime's thread, which has other calls to serve.
pub async fn compute<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::new(ErrorKind::System, error))?
}

pub(crate) fn pinned_path(name: &str, version: &str) -> String {
    format!("{}/versions/{}", path(name), utf8_percent_encode(version, NON_ALPHANUMERIC))
}
