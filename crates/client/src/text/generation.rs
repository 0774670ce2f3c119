//! An answer that a server streams.
//!
//! The host sees when a connection ends, so a client never closes one where the answer ended or
//! where it lost interest. It reads on to the next multiple of the model's padding.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::BytesMut;
use cloister_graph::{Finish, GeneratedToken, GenerationRequest};
use cloister_net::{Endpoint, IncomingBody, OutgoingRequest};
use cloister_protocol::inference::generation::{
    ROUTE, Record, encode_request, record_len, settings_text,
};
use cloister_protocol::inference::receipt;
use serde::Serialize;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::JoinHandle;

use super::{Detokenizer, TextModel, Token, pinned_path};
use crate::connector::lock;
use crate::pool::{Pool, PooledConnection, Reply, refusal, refused};
use crate::receipts::{Content, Exchange};
use crate::service::{no_receipt, unreadable};
use crate::{CallRecord, Error, Service};

/// How long to wait for the end of the body, which follows the last record at once.
const END_LIMIT: Duration = Duration::from_secs(1);

/// An answer in progress. Dropping it ends the answer, in the background.
pub struct Generation {
    /// Present until the last token or a failure.
    records: Option<Records>,
    first: Option<GeneratedToken>,
    detokenizer: Detokenizer,
    usage: Usage,
    runtime: Handle,
    closing: Option<JoinHandle<()>>,
    /// Present if the server keeps its cache.
    opening: Option<Opening>,
    /// Present until a receipt that was asked for has come.
    awaited: Option<AwaitedReceipt>,
}

/// Where an answer's receipt goes, and what it will cover.
struct AwaitedReceipt {
    record: Arc<CallRecord>,
    place: usize,
    prompt: Vec<u32>,
    settings: String,
}

/// The cache key of a conversation, and the tokens that its next turn starts with.
type Opening = ([u8; 16], Vec<u32>);

/// The answers whose padding is still being read. A server keeps a cache only after that, and the
/// time of the next turn would show where the answer ended, so that turn waits.
#[derive(Default)]
pub(crate) struct Endings(Mutex<Vec<(Opening, watch::Receiver<()>)>>);

impl Endings {
    /// The answer has ended once the result is dropped.
    fn add(&self, opening: Opening) -> watch::Sender<()> {
        let (sender, receiver) = watch::channel(());
        let mut all = lock(&self.0);
        all.retain(|(_, ended)| ended.has_changed().is_ok());
        all.push((opening, receiver));
        sender
    }

    async fn wait_for_earlier_turn(&self, request: &GenerationRequest) {
        let is_earlier = |(key, start): &Opening| {
            Some(*key) == request.cache_key && request.prompt.starts_with(start)
        };
        let earlier = {
            let all = lock(&self.0);
            Vec::from_iter(all.iter().filter(|it| is_earlier(&it.0)).map(|it| it.1.clone()))
        };
        for mut ended in earlier {
            let _ = ended.changed().await;
        }
    }
}

/// The tokens that an answer has taken.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Usage {
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// The length of the answer, with its end-of-sequence token.
    pub completion_tokens: usize,
    /// How many of the prompt's tokens were not computed again.
    pub cached_tokens: usize,
}

struct Records {
    body: IncomingBody,
    connection: PooledConnection,
    pool: Arc<Pool>,
    unread: BytesMut,
    record_len: usize,
    count: usize,
    tokens: Vec<u32>,
    /// Set once the last record has announced a receipt.
    receipt_len: Option<usize>,
    /// Whether the last token has come, so that only padding is left.
    is_finished: bool,
    padding: usize,
    time_limit: Duration,
}

/// Why an answer ended, in the words of OpenAI's API.
pub fn finish_reason(finish: Finish) -> &'static str {
    match finish {
        Finish::Eos | Finish::Stop => "stop",
        Finish::Length => "length",
    }
}

impl Service {
    /// Sends a prompt, and returns once the first token is here. Until then, a failure leads to
    /// the next server. Servers may keep the conversation for this `Service` to continue.
    /// `continues` is [`Prompt::continues`](super::Prompt::continues).
    pub async fn generate(
        &self,
        model: &TextModel,
        mut request: GenerationRequest,
        continues: bool,
    ) -> Result<Generation, Error> {
        request.cache_key.get_or_insert(self.cache_key);
        self.generate_as_given(model, request, continues).await
    }

    /// Like [`Self::generate`], but servers keep nothing unless the request has a key of its own.
    pub async fn generate_as_given(
        &self,
        model: &TextModel,
        request: GenerationRequest,
        continues: bool,
    ) -> Result<Generation, Error> {
        let language = model.language()?;
        request.validate(language)?;
        let detokenizer = model.decoder()?.start(&request.stop, continues);
        self.pool.endings.wait_for_earlier_turn(&request).await;
        // A template may write the end of a prompt in another way once the answer is there.
        let len = request.prompt.len();
        let opening =
            request.cache_key.map(|key| (key, request.prompt[..len - (len / 2).min(8)].into()));
        let (body, place) = (encode_request(&request, language), self.record.begin());
        let awaited = place.map(|place| AwaitedReceipt {
            record: self.record.clone(),
            place,
            prompt: request.prompt.clone(),
            settings: settings_text(&body).unwrap_or_default(),
        });
        let mut headers = vec![("content-type", "application/octet-stream".into())];
        headers.extend(place.map(|_| (receipt::HEADER, "true".into())));
        let path = format!("{}/{ROUTE}", pinned_path(&model.name, &model.version));
        let outgoing = OutgoingRequest { path, headers, body: Some(body.into()) };
        let sizes = [record_len(request.top_logprobs), language.padding.max(1)];
        let start = |url| self.start_at(url, &outgoing, sizes);
        let (first, records) = self.pool.connector.with_failover(self.time_limit, start).await?;
        self.record.set_version(model.version.parse().ok());
        Ok(Generation {
            records: Some(records),
            first: Some(first),
            detokenizer,
            usage: Usage { prompt_tokens: request.prompt.len(), ..Usage::default() },
            runtime: Handle::current(),
            closing: None,
            opening,
            awaited,
        })
    }

    async fn start_at(
        &self,
        url: &Endpoint,
        outgoing: &OutgoingRequest,
        [record_len, padding]: [usize; 2],
    ) -> Result<(GeneratedToken, Records), Error> {
        let Reply { head, body, stream } = self.call_pinned_at(url, outgoing, true).await?;
        let (body, connection) = stream.ok_or_else(|| refusal(&head, &body))?;
        let mut records = Records {
            body,
            connection,
            pool: self.pool.clone(),
            unread: BytesMut::new(),
            record_len,
            count: 0,
            tokens: Vec::new(),
            receipt_len: None,
            is_finished: false,
            padding,
            time_limit: self.time_limit,
        };
        match records.token().await {
            Ok(first) => Ok((first, records)),
            Err(error) => {
                records.close().await;
                Err(error)
            }
        }
    }
}

impl Generation {
    /// The next token, or `None` after the one that has a `finish`. Nothing is lost if the future
    /// is dropped.
    pub async fn next(&mut self) -> Result<Option<Token>, Error> {
        let Some(records) = &mut self.records else { return Ok(None) };
        let arrived = async {
            if self.first.is_none() {
                self.first = Some(records.token().await?);
            }
            if records.is_finished && self.awaited.is_some() {
                let receipt = records.receipt().await?;
                let AwaitedReceipt { record, place, prompt, settings } =
                    self.awaited.take().expect("it was just there");
                let token_ids = std::mem::take(&mut records.tokens);
                let content = Content::Tokens { prompt_token_ids: prompt, settings, token_ids };
                record.finish(place, Exchange { receipt, content });
            }
            Ok(self.first.take().expect("it was just set"))
        };
        let token = arrived.await.inspect_err(|_: &Error| self.stop())?;
        if token.finish.is_some() {
            self.stop();
        }
        self.usage.count(&token);
        Ok(Some(self.detokenizer.push(token)))
    }

    /// Reads the rest of an answer that is no longer needed, if its receipt is.
    pub async fn skip_to_receipt(&mut self) -> Result<(), Error> {
        while self.awaited.is_some() && self.next().await?.is_some() {}
        Ok(())
    }

    /// The tokens so far.
    pub fn usage(&self) -> Usage {
        self.usage
    }

    /// Ends the answer, and waits until its padding is read. A process must do that before it
    /// exits.
    pub async fn close(mut self) {
        self.stop();
        if let Some(closing) = self.closing.take() {
            let _ = closing.await;
        }
    }

    fn stop(&mut self) {
        if let Some(records) = self.records.take() {
            let ending = self.opening.take().map(|opening| records.pool.endings.add(opening));
            self.closing = Some(self.runtime.spawn(async move {
                records.close().await;
                drop(ending);
            }));
        }
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Usage {
    /// Counts one more token of the answer.
    pub fn count(&mut self, token: &GeneratedToken) {
        self.completion_tokens += 1;
        self.cached_tokens = self.cached_tokens.max(token.cached_tokens);
    }
}

impl Records {
    async fn token(&mut self) -> Result<GeneratedToken, Error> {
        match self.next().await? {
            Some(Record::Token(token)) => {
                self.tokens.push(token.id);
                Ok(token)
            }
            Some(Record::Failure(it)) => Err(refused(it.status, it.cause, &it.message)),
            Some(Record::Padding | Record::Receipt(_)) | None => {
                Err(unreadable(&"it ends before its last token, as when a server stops; ask again"))
            }
        }
    }

    /// Reads the padding after the last token, and the receipt after that.
    async fn receipt(&mut self) -> Result<Vec<u8>, Error> {
        while self.receipt_len.is_none() {
            match self.next().await?.ok_or_else(no_receipt)? {
                Record::Receipt(len) => (self.receipt_len, self.padding) = (Some(len), 1),
                Record::Failure(it) => return Err(refused(it.status, it.cause, &it.message)),
                Record::Token(_) | Record::Padding => {}
            }
        }
        let len = self.receipt_len.unwrap_or(0);
        match self.fill(len).await? {
            true => Ok(self.unread.split_to(len).into()),
            false => Err(unreadable(&"it ends within its receipt")),
        }
    }

    /// Returns whether `len` bytes have come before the body's end.
    async fn fill(&mut self, len: usize) -> Result<bool, Error> {
        while self.unread.len() < len {
            // After a failure there is nothing to wait for.
            let read = self.body.next(self.time_limit).await.inspect_err(|_| self.padding = 1);
            let Some(bytes) = read? else { return Ok(false) };
            self.unread.extend_from_slice(&bytes);
        }
        Ok(true)
    }

    async fn next(&mut self) -> Result<Option<Record>, Error> {
        if !self.fill(self.record_len).await? {
            return Ok(None);
        }
        self.count += 1;
        let record = Record::decode(&self.unread.split_to(self.record_len));
        self.is_finished |= matches!(&record, Some(Record::Token(it)) if it.finish.is_some());
        record.map(Some).ok_or_else(|| unreadable(&"a token's record is malformed"))
    }

    /// Reads up to a multiple of the padding, and keeps the connection if the answer ends there.
    async fn close(mut self) {
        while !self.count.is_multiple_of(self.padding) {
            if !matches!(self.next().await, Ok(Some(_))) {
                return;
            }
        }
        if self.is_finished && matches!(self.body.next(END_LIMIT).await, Ok(None)) {
            self.pool.put_back(self.connection);
        }
    }
}
