//! The reply to a request that has run. It is produced piece by piece, since it may be too large to
//! hold. Its length depends on types and shapes alone, even if the run refused its values.

use std::borrow::Cow;
use std::io::{self, Read};
use std::sync::Arc;

use cloister_graph::{Bytes, DType, Scalar, View};
use cloister_protocol::audit::Outcome;
use cloister_protocol::inference::padding::json_width;
use cloister_protocol::inference::receipt::{self, TensorDigest};
use cloister_protocol::inference::{Datatype, Refusal};

use crate::body::{BodyWriter, PIECE_BYTES};
use crate::buffers::RequestBuffers;
use crate::call::Recorded;
use crate::catalog::LoadedModel;
use crate::classes::{Classes, Ranking};
use crate::inference::RequestedOutput;
use crate::monitoring::RequestTracker;
use crate::receipt::ReceiptDraft;
use crate::scheduler::RunResult;

/// The most text that is formatted at once.
const TEXT_BYTES: usize = 4 << 10;

/// A finished run, with what it takes to send its outputs. It holds their memory until dropped.
pub(crate) struct Reply {
    pub loaded: Arc<LoadedModel>,
    pub id: Option<String>,
    outputs: Vec<(RequestedOutput, Option<Ranking>)>,
    pub result: RunResult,
    /// In Base64, if one was asked for.
    pub receipt: Option<String>,
    _buffers: RequestBuffers,
    _recorded: Recorded,
}

/// One output, as the client asked for it.
pub(crate) struct ReplyOutput<'a> {
    pub name: &'a str,
    pub datatype: &'static str,
    pub shape: &'a [usize],
    pub is_binary: bool,
    content: Content<'a>,
}

enum Content<'a> {
    Numbers(View<'a>),
    Classes(Classes<'a>),
}

/// What is sent in place of an answer whose values were refused.
pub(crate) struct Substitute {
    pub start: Vec<u8>,
    /// Repeated after `start`, up to the answer's length.
    pub filler: u8,
}

/// A stretch of a body whose length is known before its bytes are produced.
pub(crate) struct Part<'a> {
    pub len: usize,
    /// The largest `len` that any values could give.
    pub max_len: usize,
    pieces: Box<dyn Iterator<Item = Cow<'a, [u8]>> + Send + 'a>,
}

impl Reply {
    /// Signs the receipt and stores the call's record. If the run refused its values, that takes the
    /// same steps.
    pub async fn new(
        loaded: Arc<LoadedModel>,
        (id, requested, draft): (Option<String>, Vec<RequestedOutput>, Option<ReceiptDraft>),
        (result, _buffers): (RunResult, RequestBuffers),
        tracker: &mut RequestTracker,
    ) -> Result<Self, Refusal> {
        let rank = |requested: RequestedOutput| {
            let scores = result.output(requested.position);
            let ranking = (requested.classes > 0).then(|| Ranking::of(scores, requested.classes));
            Ok((requested, ranking.transpose()?))
        };
        let outputs = requested.into_iter().map(rank).collect::<Result<_, Refusal>>()?;
        let outcome = if result.fault().is_some() { Outcome::Invalid } else { Outcome::Answered };
        let _recorded = tracker.record(outcome).await?;
        let mut reply = Self { loaded, id, outputs, result, receipt: None, _buffers, _recorded };
        if let Some(mut draft) = draft {
            for output in reply.outputs() {
                let digest = output.digest(&draft).await;
                draft.claims.outputs.push(digest);
            }
            reply.receipt = Some(receipt::to_text(&draft.sign(false)));
        }
        Ok(reply)
    }

    /// Why the run refused its values, if it did. The client then gets a refusal of this reply's
    /// size, because the host must not learn of it.
    pub fn refusal(&self) -> Option<String> {
        self.result.fault().map(ToString::to_string)
    }

    pub fn outputs(&self) -> Vec<ReplyOutput<'_>> {
        let (loaded, ports) = (&*self.loaded, &self.loaded.model.description().outputs);
        let outputs =
            self.outputs.iter().map(|(RequestedOutput { position, is_binary, .. }, ranking)| {
                let view = self.result.output(*position);
                let (datatype, shape, content) = match ranking {
                    Some(ranking) => {
                        let classes = Classes { ranking, scores: view, loaded };
                        ("BYTES", &ranking.shape[..], Content::Classes(classes))
                    }
                    None => (Datatype(view.dtype).into(), view.shape, Content::Numbers(view)),
                };
                ReplyOutput {
                    name: &ports[*position].name,
                    datatype,
                    shape,
                    is_binary: *is_binary,
                    content,
                }
            });
        outputs.collect()
    }

    /// Sends `parts`, or `substitute` in their place. The parts are produced in either case, so
    /// that a refusal takes as long as an answer.
    pub async fn send(
        &self,
        parts: Vec<Part<'_>>,
        substitute: Option<Substitute>,
        writer: &mut BodyWriter,
    ) -> io::Result<()> {
        let rankings = self.outputs.iter().filter_map(|(_, ranking)| ranking.as_ref());
        let in_transit = Part::len_of(&parts).min(3 * PIECE_BYTES);
        self.result.charge(Bytes(rankings.map(Ranking::heap_bytes).sum::<usize>() + in_transit));

        let mut substitute = substitute
            .map(|Substitute { start, filler }| io::Cursor::new(start).chain(io::repeat(filler)));
        for piece in parts.into_iter().flat_map(|part| part.pieces) {
            for chunk in piece.chunks(PIECE_BYTES) {
                let mut chunk = Cow::from(chunk);
                if let Some(substitute) = &mut substitute {
                    substitute.read_exact(chunk.to_mut())?;
                }
                writer.write(&chunk).await?;
            }
        }
        Ok(())
    }
}

impl<'a> ReplyOutput<'a> {
    /// The output's bytes, for gRPC and for REST's binary extension.
    pub fn binary(&self) -> Part<'a> {
        match self.content {
            Content::Numbers(view) => Part::bytes(view.bytes),
            Content::Classes(classes) => Part::classes(classes, |_, text| {
                [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat()
            }),
        }
    }

    async fn digest(&self, draft: &ReceiptDraft) -> TensorDigest {
        if let Content::Numbers(view) = self.content {
            return draft.digest(self.name, view).await;
        }
        let mut hasher = draft.hasher(self.name, self.datatype, self.shape);
        self.binary().pieces.for_each(|piece| hasher.update(&piece));
        hasher.finish()
    }

    /// The output as the items of a JSON list, without the brackets.
    pub fn json(&self) -> Part<'a> {
        match self.content {
            Content::Numbers(view) => Part::numbers(view),
            Content::Classes(classes) => Part::classes(classes, |number, text| {
                let comma = if number == 0 { "" } else { "," };
                format!("{comma}{}", serde_json::Value::from(text)).into()
            }),
        }
    }
}

impl<'a> Part<'a> {
    pub fn bytes(bytes: impl Into<Cow<'a, [u8]>>) -> Self {
        let bytes = bytes.into();
        Self { len: bytes.len(), max_len: bytes.len(), pieces: Box::new([bytes].into_iter()) }
    }

    /// `len` times `byte`.
    pub fn filler(byte: u8, len: usize) -> Self {
        let piece = move |start: usize| vec![byte; TEXT_BYTES.min(len - start)].into();
        Self { len, max_len: len, pieces: Box::new((0..len).step_by(TEXT_BYTES).map(piece)) }
    }

    pub fn len_of(parts: &[Self]) -> usize {
        parts.iter().map(|part| part.len).sum()
    }

    pub fn max_len_of(parts: &[Self]) -> usize {
        parts.iter().map(|part| part.max_len).sum()
    }

    fn classes(classes: Classes<'a>, encode: fn(usize, String) -> Vec<u8>) -> Self {
        let pieces = move || classes.texts().enumerate().map(move |(n, text)| encode(n, text));
        let len = pieces().map(|piece| piece.len()).sum();
        Self { len, max_len: classes.max_bytes(), pieces: Box::new(pieces().map(Cow::from)) }
    }

    /// Pads each number with spaces to the width of the longest of its type.
    fn numbers(view: View<'a>) -> Self {
        let (width, count) = (json_width(view.dtype), view.len());
        let step = TEXT_BYTES / (width + 1);
        let piece = move |start: usize| {
            let mut text = Vec::with_capacity(TEXT_BYTES);
            for index in start..count.min(start + step) {
                text.extend((index > 0).then_some(b','));
                let end = text.len() + width;
                write_number(&mut text, view.dtype, view.get(index));
                assert!(text.len() <= end, "a number is longer than its type allows");
                text.resize(end, b' ');
            }
            text.into()
        };
        let len = (count * (width + 1)).saturating_sub(1);
        Self { len, max_len: len, pieces: Box::new((0..count).step_by(step).map(piece)) }
    }
}

fn write_number(text: &mut Vec<u8>, dtype: DType, value: Scalar) {
    let written = match dtype {
        DType::Bool => serde_json::to_writer(text, &value.is_true()),
        DType::Float64 => serde_json::to_writer(text, &value.real()),
        _ if dtype.is_float() => serde_json::to_writer(text, &(value.real() as f32)),
        _ => serde_json::to_writer(text, &value.whole()),
    };
    written.expect("writing to memory succeeds");
}
