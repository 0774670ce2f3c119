//! Generation on the wire. Servers take and stream token numbers, in sizes that follow from the
//! padded lengths alone. All numbers are little-endian.
//!
//! ```text
//! request   length: u32 │ settings: JSON, padded with spaces │ tokens: u32, padded with 0xffffffff
//! record    kind: u32 │ token: u32 │ logprob: f32 │ cached tokens: u32 │ (token, logprob) × top_logprobs
//! ```
//!
//! If a receipt was asked for, it follows the last record.

use axum::http::StatusCode;
use cloister_graph::{Finish, GeneratedToken, GenerationRequest, Language};

use super::Refusal;

/// The last part of the path, after that of the model.
pub const ROUTE: &str = "generate_tokens";
/// The most bytes of a request's settings.
pub const MAX_SETTINGS_BYTES: usize = 128 << 10;
/// Settings are padded to a multiple of this.
const SETTINGS_STEP: usize = 1024;
const NO_TOKEN: u32 = u32::MAX;
/// A record without its likeliest tokens. It has room for the reason of a failure.
const BASE_BYTES: usize = 128;

const FINISHES: [Option<Finish>; 4] =
    [None, Some(Finish::Eos), Some(Finish::Stop), Some(Finish::Length)];
const PADDING: u32 = 4;
const FAILURE: u32 = 5;
const RECEIPT: u32 = 6;

/// One step of an answer.
#[derive(Debug)]
pub enum Record {
    /// The next token.
    Token(GeneratedToken),
    /// The answer has ended, and this hides when.
    Padding,
    /// The answer cannot go on. The record has its status where a token would be, then a 1 if the
    /// cause is a damaged file, and from byte 16 on its message, padded with zeros.
    Failure(Refusal),
    /// The last record, which this many bytes of a receipt follow.
    Receipt(usize),
}

/// The body of a request for a model with these facts.
pub fn encode_request(request: &GenerationRequest, language: &Language) -> Vec<u8> {
    let mut settings = serde_json::to_vec(request).expect("it has only plain fields");
    settings.resize(settings.len().next_multiple_of(SETTINGS_STEP), b' ');
    let padded = request.prompt.iter().copied().chain(std::iter::repeat(NO_TOKEN));
    let tokens = padded.take(request.prompt.len().next_multiple_of(language.padding.max(1)));
    let head = (settings.len() as u32).to_le_bytes().into_iter().chain(settings);
    head.chain(tokens.flat_map(u32::to_le_bytes)).collect()
}

/// The length of the settings, from a body's first bytes.
pub fn settings_len(start: &[u8]) -> Result<usize, Refusal> {
    let len = start.first_chunk().map(|len| u32::from_le_bytes(*len) as usize);
    len.filter(|&len| len <= MAX_SETTINGS_BYTES).ok_or_else(|| {
        Refusal::invalid(format!(
            "the body must start with the length of its settings, which is at most \
             {MAX_SETTINGS_BYTES}; to send text, call through `cloister proxy`"
        ))
    })
}

/// Parses a body. The request is not yet checked against its model.
pub fn decode_request(body: &[u8]) -> Result<GenerationRequest, Refusal> {
    let len = settings_len(body)?;
    let parts =
        body[4..].split_at_checked(len).map(|(settings, rest)| (settings, rest.as_chunks()));
    let Some((settings, (tokens, []))) = parts else {
        return Err(Refusal::invalid("the body ends within its settings or within a token"));
    };
    let request: GenerationRequest = serde_json::from_slice(settings)
        .map_err(|error| Refusal::invalid(format!("the settings cannot be read: {error}")))?;
    let mut prompt = Vec::from_iter(tokens.iter().copied().map(u32::from_le_bytes));
    while prompt.pop_if(|last| *last == NO_TOKEN).is_some() {}
    Ok(GenerationRequest { prompt, ..request })
}

/// The settings in a body, as a receipt covers them: compact JSON without the secret cache key.
pub fn settings_text(body: &[u8]) -> Option<String> {
    let text = body.get(4..)?.get(..settings_len(body).ok()?)?;
    let mut settings: serde_json::Map<_, _> = serde_json::from_slice(text).ok()?;
    settings.shift_remove("cache_key");
    serde_json::to_string(&settings).ok()
}

/// The size of every record of an answer.
pub fn record_len(top_logprobs: usize) -> usize {
    BASE_BYTES + 8 * top_logprobs
}

impl Record {
    /// The record's bytes, in an answer with `top_logprobs`.
    pub fn encode(&self, top_logprobs: usize) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(record_len(top_logprobs));
        let mut put =
            |words: &[u32]| bytes.extend(words.iter().flat_map(|word| word.to_le_bytes()));
        match self {
            Self::Token(token) => {
                let kind = FINISHES.iter().position(|finish| *finish == token.finish).unwrap_or(0);
                put(&[kind as u32, token.id, token.logprob.to_bits(), token.cached_tokens as u32]);
                for nth in 0..top_logprobs {
                    let (id, logprob) = token.top_logprobs.get(nth).unwrap_or(&(NO_TOKEN, 0.0));
                    put(&[*id, logprob.to_bits()]);
                }
            }
            Self::Receipt(len) => put(&[RECEIPT, *len as u32]),
            Self::Padding => put(&[PADDING]),
            Self::Failure(Refusal { status, message, cause }) => {
                put(&[FAILURE, status.as_u16().into(), (*cause == Some("integrity")).into(), 0]);
                bytes.extend(message[..message.floor_char_boundary(BASE_BYTES - 16)].bytes());
            }
        }
        bytes.resize(record_len(top_logprobs), 0);
        bytes
    }

    /// Parses one whole record, or gives `None` if it is not one.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let count = bytes.len().checked_sub(BASE_BYTES)? / 8;
        let word = |index: usize| u32::from_le_bytes(bytes.as_chunks().0[index]);
        Some(match word(0) {
            PADDING => Self::Padding,
            RECEIPT => Self::Receipt(word(1) as usize),
            FAILURE => {
                let status = StatusCode::from_u16(word(1).try_into().ok()?).ok()?;
                let message = String::from_utf8_lossy(&bytes[16..]);
                let refusal = Refusal::new(status, message.trim_end_matches('\0'));
                Self::Failure(Refusal { cause: (word(2) == 1).then_some("integrity"), ..refusal })
            }
            kind => {
                let top =
                    (0..count).map(|nth| (word(4 + 2 * nth), f32::from_bits(word(5 + 2 * nth))));
                Self::Token(GeneratedToken {
                    id: word(1),
                    logprob: f32::from_bits(word(2)),
                    top_logprobs: top.filter(|(id, _)| *id != NO_TOKEN).collect(),
                    finish: *FINISHES.get(kind as usize)?,
                    cached_tokens: word(3) as usize,
                })
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use cloister_graph::{Sampling, splitmix64};

    use super::*;

    fn encoded(prompt: &[u32], stop: &str) -> Vec<u8> {
        let (eos_tokens, sampling) = (Vec::new(), Sampling::default());
        let language = Language { context: 64, vocabulary: 9, eos_tokens, sampling, padding: 16 };
        let (prompt, stop) = (prompt.into(), vec![stop.into()]);
        encode_request(&GenerationRequest { prompt, stop, ..Default::default() }, &language)
    }

    #[test]
    fn requests_of_one_padded_length_have_one_size() {
        let (short, long) = (encoded(&[1], "a"), encoded(&[2; 16], "a longer one"));
        assert_eq!(short.len(), long.len());
        assert_eq!(decode_request(&short).unwrap().prompt, [1]);
        assert_eq!(decode_request(&long).unwrap().stop, ["a longer one"]);
    }

    #[test]
    fn every_record_has_one_size_and_comes_back() {
        let (top_logprobs, finish) = (vec![(4, -0.5)], Some(Finish::Length));
        let token =
            GeneratedToken { id: 3, logprob: -1.0, top_logprobs, finish, cached_tokens: 16 };
        let failure = Record::Failure(Refusal::damaged("é".repeat(56)));
        for record in [Record::Token(token), Record::Padding, failure, Record::Receipt(9)] {
            let bytes = record.encode(2);
            assert_eq!(bytes.len(), record_len(2));
            assert_eq!(format!("{:?}", Record::decode(&bytes).unwrap()), format!("{record:?}"));
        }
    }

    #[test]
    fn damaged_bytes_are_read_or_refused() {
        let (whole, mut refused) = (encoded(&[1, 2], "a"), 0);
        for seed in 0..2000 {
            let [place, byte, len] = [0, 1, 2].map(|nth| splitmix64(seed, nth) as usize);
            let mut bytes = whole.clone();
            bytes[place % 200] = byte as u8;
            bytes.truncate(len % (4 * whole.len()));
            refused += usize::from(decode_request(&bytes).is_err());
            Record::decode(&bytes);
        }
        assert!((1000..2000).contains(&refused), "{refused}");
    }
}
