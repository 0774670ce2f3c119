//! Parsing a request's JSON as it arrives, so that a slow client holds no thread and no text.
//!
//! The `data` of each input goes to [`Elements`], and its number takes its place in the rest of the
//! text. That rest is small, and is left to `serde_json`.

use serde::de::DeserializeOwned;

use super::elements::{Elements, Expected};
use crate::inference::{MAX_PLAIN_BYTES, Refusal};

#[derive(Default)]
pub struct Scanner {
    rest: Vec<u8>,
    data: Vec<Option<Elements>>,
    /// The data that is being read.
    current: Option<Elements>,
    /// The objects and lists that are open.
    depth: usize,
    /// Whether the top object's present field is `inputs`.
    is_in_inputs: bool,
    /// Where in `rest` the last input and the last string began.
    input_start: usize,
    string_start: usize,
    place: Place,
}

#[derive(Clone, Copy, Default)]
enum Place {
    #[default]
    Outside,
    InString,
    AfterBackslash,
}

/// The data of all inputs.
pub struct Data(Vec<Option<Elements>>);

impl Scanner {
    /// Takes bytes off the front of `text`. If an input's data begins, it stops, gives the fields
    /// that the input has had so far, and wants [`Self::begin`] to be called.
    pub fn feed<I: DeserializeOwned>(&mut self, text: &mut &[u8]) -> Result<Option<I>, Refusal> {
        loop {
            if let Some(elements) = &mut self.current {
                if !elements.feed(text).map_err(invalid)? {
                    return Ok(None);
                }
                self.data.push(self.current.take());
            }
            let Some(&byte) = text.split_off_first() else { return Ok(None) };
            if self.rest.len() >= MAX_PLAIN_BYTES {
                return Err(invalid(format!("over {MAX_PLAIN_BYTES} bytes are not tensor data")));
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

    pub fn begin(&mut self, expected: Expected) {
        self.current = Some(Elements::new(expected));
    }

    /// The inputs whose data has ended.
    pub fn inputs(&self) -> usize {
        self.data.len()
    }

    /// The memory that elements have filled.
    pub fn tensor_bytes(&self) -> usize {
        self.data.iter().chain([&self.current]).flatten().map(Elements::bytes).sum()
    }

    /// The memory that all else has.
    pub fn plain_bytes(&self) -> usize {
        self.rest.len()
    }

    pub fn finish<T: DeserializeOwned>(self) -> Result<(T, Data), Refusal> {
        if self.current.is_some() {
            return Err(invalid("it ends in the middle of an input's data"));
        }
        if !self.rest.trim_ascii_start().starts_with(b"{") {
            return Err(invalid("expected an object with \"inputs\""));
        }
        match serde_json::from_slice(&self.rest) {
            Ok(parsed) => Ok((parsed, Data(self.data))),
            Err(error) if self.data.is_empty() => Err(invalid(error)),
            Err(error) => Err(without_position(error)),
        }
    }

    /// Whether `byte` is the colon before an input's data.
    fn step(&mut self, byte: u8) -> bool {
        match (self.place, byte) {
            (Place::InString, b'\\') => self.place = Place::AfterBackslash,
            (Place::InString, b'"') => self.place = Place::Outside,
            (Place::InString | Place::AfterBackslash, _) => self.place = Place::InString,
            (_, b'"') => (self.place, self.string_start) = (Place::InString, self.rest.len()),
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

impl Data {
    /// By the number that has taken its place.
    pub fn take(&mut self, number: usize) -> Result<Elements, Refusal> {
        let found = self.0.get_mut(number).and_then(Option::take);
        found.ok_or_else(|| invalid("each input must be an object"))
    }
}

pub fn invalid(problem: impl ToString) -> Refusal {
    Refusal::invalid(format!("the request is not valid: {}", problem.to_string()))
}

/// Lines and columns would be wrong, since they count only a part of the text.
fn without_position(error: serde_json::Error) -> Refusal {
    let text = error.to_string();
    invalid(text.rsplit_once(" at line ").map_or(&text[..], |(problem, _)| problem))
}
