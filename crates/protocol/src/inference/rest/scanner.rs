//! Parsing a request's JSON as it arrives, so that a slow client holds no thread and no text.
//!
//! The `data` of each input goes to an [`ElementParser`], and an index takes its place in the text.
//! What remains of the text is small, and `serde_json` parses it.

use serde::de::DeserializeOwned;

use super::elements::{ElementParser, ExpectedData};
use crate::inference::{MAX_NON_TENSOR_BYTES, Refusal, too_much_non_tensor_data};

/// An incremental parser for the JSON of an inference request.
#[derive(Default)]
pub struct Scanner {
    /// The text so far, with an index in place of each input's data.
    rest: Vec<u8>,
    data: Vec<Option<ElementParser>>,
    /// The data that is being read.
    current: Option<ElementParser>,
    /// How many objects and lists are open.
    depth: usize,
    /// Whether the current field of the top object is `inputs`.
    is_in_inputs: bool,
    /// Where in `rest` the last input and the last string began.
    input_start: usize,
    string_start: usize,
    string_state: StringState,
}

#[derive(Clone, Copy, Default)]
enum StringState {
    #[default]
    Outside,
    InString,
    AfterBackslash,
}

/// The parsed `data` of all inputs.
pub struct InputData(Vec<Option<ElementParser>>);

impl Scanner {
    /// Consumes bytes from the front of `text`. When an input's data begins, it stops and returns
    /// the fields that the input has had so far. The caller must then call [`Self::begin`] and feed
    /// the rest.
    pub fn feed<I: DeserializeOwned>(&mut self, text: &mut &[u8]) -> Result<Option<I>, Refusal> {
        loop {
            if let Some(elements) = &mut self.current {
                if !elements.feed(text).map_err(invalid)? {
                    return Ok(None);
                }
                self.data.push(self.current.take());
            }
            let Some(&byte) = text.split_off_first() else { return Ok(None) };
            if self.rest.len() >= MAX_NON_TENSOR_BYTES {
                return Err(invalid(too_much_non_tensor_data()));
            }
            let begins_data = self.step(byte);
            self.rest.push(byte);
            if begins_data {
                self.rest.extend(format!("{} ", self.data.len()).bytes());
                let input = [&self.rest[self.input_start..], b"}"].concat();
                return serde_json::from_slice(&input).map(Some).map_err(without_position);
            }
        }
    }

    /// Starts on the data of the input that [`Self::feed`] has returned.
    pub fn begin(&mut self, expected: ExpectedData) {
        self.current = Some(ElementParser::new(expected));
    }

    /// How many inputs' data has been read to its end.
    pub fn inputs(&self) -> usize {
        self.data.len()
    }

    /// The memory that the elements so far take.
    pub fn tensor_bytes(&self) -> usize {
        self.data.iter().chain([&self.current]).flatten().map(ElementParser::bytes).sum()
    }

    /// The memory that the rest of the text takes.
    pub fn non_tensor_bytes(&self) -> usize {
        self.rest.len()
    }

    /// Parses the text as `T`, in which each input's `data` is an index for [`InputData::take`].
    pub fn finish<T: DeserializeOwned>(self) -> Result<(T, InputData), Refusal> {
        if self.current.is_some() {
            return Err(invalid("it ends in the middle of an input's data"));
        }
        if !self.rest.trim_ascii_start().starts_with(b"{") {
            return Err(invalid("expected an object with \"inputs\""));
        }
        match serde_json::from_slice(&self.rest) {
            Ok(parsed) => Ok((parsed, InputData(self.data))),
            Err(error) if self.data.is_empty() => Err(invalid(error)),
            Err(error) => Err(without_position(error)),
        }
    }

    /// Tracks strings and nesting, and returns whether `byte` is the colon before an input's data.
    fn step(&mut self, byte: u8) -> bool {
        match (self.string_state, byte) {
            (StringState::InString, b'\\') => self.string_state = StringState::AfterBackslash,
            (StringState::InString, b'"') => self.string_state = StringState::Outside,
            (StringState::InString | StringState::AfterBackslash, _) => {
                self.string_state = StringState::InString
            }
            (_, b'"') => {
                (self.string_state, self.string_start) = (StringState::InString, self.rest.len())
            }
            (_, b'{' | b'[') => {
                self.depth += 1;
                if self.depth == 3 {
                    self.input_start = self.rest.len();
                }
            }
            (_, b'}' | b']') => self.depth = self.depth.saturating_sub(1),
            (_, b':') if self.depth == 1 => self.is_in_inputs = self.key_is("inputs"),
            (_, b':') => return self.depth == 3 && self.is_in_inputs && self.key_is("data"),
            _ => {}
        }
        false
    }

    fn key_is(&mut self, name: &str) -> bool {
        let start = std::mem::replace(&mut self.string_start, self.rest.len());
        serde_json::from_slice::<String>(&self.rest[start..]).is_ok_and(|key| key == name)
    }
}

impl InputData {
    /// Removes the data whose index in the text is `number`.
    pub fn take(&mut self, number: usize) -> Result<ElementParser, Refusal> {
        let found = self.0.get_mut(number).and_then(Option::take);
        found.ok_or_else(|| invalid("each input must be an object"))
    }
}

/// The refusal of a request whose JSON has `problem`.
pub fn invalid(problem: impl ToString) -> Refusal {
    Refusal::invalid(format!("the request is not valid: {}", problem.to_string()))
}

/// Lines and columns would be wrong, since they count only a part of the text.
fn without_position(error: serde_json::Error) -> Refusal {
    let text = error.to_string();
    invalid(text.rsplit_once(" at line ").map_or(&text[..], |(problem, _)| problem))
}
