//! The reply to a request that has run. It is made piece by piece, since it may be too large to
//! hold, and its length depends on types and shapes alone: also if the run has refused its values.

use std::borrow::Cow;
use std::io::{self, Read};
use std::sync::Arc;

use cloister_graph::{Bytes, DType, Scalar, View};
use cloister_protocol::inference::padding::json_width;
use cloister_protocol::inference::{Datatype, Refusal};

use crate::buffers::Lasting;
use crate::catalog::Served;
use crate::classes::{Classes, Ranking};
use crate::inference::Wanted;
use crate::scheduler::Answer;
use crate::streams::{Outlet, PIECE_BYTES};

/// The most that is turned into text at once.
const TEXT_BYTES: usize = 4 << 10;

pub(crate) struct Reply {
    pub served: Arc<Served>,
    pub id: Option<String>,
    outputs: Vec<(Wanted, Option<Ranking>)>,
    pub answer: Answer,
    _lasting: Lasting,
}

pub(crate) struct Output<'a> {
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

/// A stretch of a body.
pub(crate) struct Part<'a> {
    pub len: usize,
    /// What `len` is at most, for any values.
    pub most: usize,
    pieces: Box<dyn Iterator<Item = Cow<'a, [u8]>> + Send + 'a>,
}

impl Reply {
    pub fn new(
        served: Arc<Served>,
        id: Option<String>,
        wanted: Vec<Wanted>,
        (answer, lasting): (Answer, Lasting),
    ) -> Result<Self, Refusal> {
        let rank = |wanted: Wanted| {
            let scores = answer.output(wanted.position);
            let ranking = (wanted.classes > 0).then(|| Ranking::of(scores, wanted.classes));
            Ok((wanted, ranking.transpose()?))
        };
        let outputs = wanted.into_iter().map(rank).collect::<Result<_, Refusal>>()?;
        Ok(Self { served, id, outputs, answer, _lasting: lasting })
    }

    /// Why the client gets a refusal in the shape of this reply. The host must not learn of it.
    pub fn refusal(&self) -> Option<String> {
        self.answer.fault().map(ToString::to_string)
    }

    pub fn outputs(&self) -> Vec<Output<'_>> {
        let (served, ports) = (&*self.served, &self.served.model.description().outputs);
        let outputs = self.outputs.iter().map(|(Wanted { position, is_binary, .. }, ranking)| {
            let view = self.answer.output(*position);
            let (datatype, shape, content) = match ranking {
                Some(ranking) => {
                    let classes = Classes { ranking, scores: view, served };
                    ("BYTES", &ranking.shape[..], Content::Classes(classes))
                }
                None => (Datatype(view.dtype).into(), view.shape, Content::Numbers(view)),
            };
            Output { name: &ports[*position].name, datatype, shape, is_binary: *is_binary, content }
        });
        outputs.collect()
    }

    /// Sends `parts`. For a refusal they are made all the same, which takes the same time, and
    /// `cover` is sent in their place, followed by as much of its filler as it takes.
    pub async fn send(
        &self,
        parts: Vec<Part<'_>>,
        cover: Option<(Vec<u8>, u8)>,
        outlet: &mut Outlet,
    ) -> io::Result<()> {
        let rankings = self.outputs.iter().filter_map(|(_, ranking)| ranking.as_ref());
        let in_transit = Part::len_of(&parts).min(3 * PIECE_BYTES);
        self.answer.charge(Bytes(rankings.map(Ranking::heap_bytes).sum::<usize>() + in_transit));

        let mut cover = cover.map(|(text, filler)| io::Cursor::new(text).chain(io::repeat(filler)));
        for piece in parts.into_iter().flat_map(|part| part.pieces) {
            for chunk in piece.chunks(PIECE_BYTES) {
                let mut chunk = Cow::from(chunk);
                if let Some(cover) = &mut cover {
                    cover.read_exact(chunk.to_mut())?;
                }
                outlet.write(&chunk).await?;
            }
        }
        Ok(())
    }
}

impl<'a> Output<'a> {
    /// As the binary forms carry it.
    pub fn binary(&self) -> Part<'a> {
        match self.content {
            Content::Numbers(view) => Part::bytes(view.bytes),
            Content::Classes(classes) => Part::classes(classes, |_, text| {
                [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat()
            }),
        }
    }

    /// The items of a list in JSON.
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
        Self { len: bytes.len(), most: bytes.len(), pieces: Box::new([bytes].into_iter()) }
    }

    /// `len` times `byte`.
    pub fn filler(byte: u8, len: usize) -> Self {
        let piece = move |start: usize| vec![byte; TEXT_BYTES.min(len - start)].into();
        Self { len, most: len, pieces: Box::new((0..len).step_by(TEXT_BYTES).map(piece)) }
    }

    pub fn len_of(parts: &[Self]) -> usize {
        parts.iter().map(|part| part.len).sum()
    }

    pub fn most_of(parts: &[Self]) -> usize {
        parts.iter().map(|part| part.most).sum()
    }

    fn classes(classes: Classes<'a>, encode: fn(usize, String) -> Vec<u8>) -> Self {
        let pieces = move || classes.texts().enumerate().map(move |(n, text)| encode(n, text));
        let len = pieces().map(|piece| piece.len()).sum();
        Self { len, most: classes.most_bytes(), pieces: Box::new(pieces().map(Cow::from)) }
    }

    /// Each takes the width of the longest of its type.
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
        Self { len, most: len, pieces: Box::new((0..count).step_by(step).map(piece)) }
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
