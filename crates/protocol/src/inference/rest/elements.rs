//! The `data` of an input, flat or nested, parsed into a tensor as it arrives.

use cloister_graph::{DType, Scalar, Tensor};

use crate::inference::{INEXACT, MAX_NON_TENSOR_BYTES, fits, too_much_non_tensor_data};

/// The deepest nesting, as for all other JSON.
const MAX_DEPTH: usize = 128;

/// What is known of an input when its `data` begins.
pub struct ExpectedData {
    /// The type to store the elements as. JSON may give the data before its type, and the caller
    /// then guesses or takes `f64`.
    pub dtype: DType,
    /// How many elements to allocate up front.
    pub capacity: usize,
    /// Elements beyond this many are counted but not stored, so that the refusal can say how many
    /// there were.
    pub max_elements: usize,
}

/// An incremental parser for one input's `data`, which holds the elements that it has read.
pub struct ElementParser {
    dtype: DType,
    words: Vec<u64>,
    count: usize,
    max_elements: usize,
    /// The index of the first element that `dtype` cannot hold.
    out_of_range: Option<usize>,
    nesting: Nesting,
    next: Next,
    /// The text of the element that is being read.
    token: Vec<u8>,
    /// The bytes since the last element.
    gap: usize,
}

/// What the grammar allows next.
#[derive(Clone, Copy, PartialEq)]
enum Next {
    Value,
    ValueOrEnd,
    CommaOrEnd,
}

/// The shape that the lists have.
#[derive(Default)]
struct Nesting {
    /// How many items each open list has had so far.
    open: Vec<usize>,
    /// At each depth, the length of the first list that has ended.
    lens: Vec<Option<usize>>,
    /// The depth of the first element.
    depth: Option<usize>,
    is_ragged: bool,
}

impl ElementParser {
    pub(super) fn new(ExpectedData { dtype, capacity, max_elements }: ExpectedData) -> Self {
        Self {
            dtype,
            words: Vec::with_capacity((capacity * dtype.size()).div_ceil(8)),
            count: 0,
            max_elements,
            out_of_range: None,
            nesting: Nesting::default(),
            next: Next::Value,
            token: Vec::new(),
            gap: 0,
        }
    }

    /// The memory that the elements so far take.
    pub(super) fn bytes(&self) -> usize {
        self.count.min(self.max_elements) * self.dtype.size()
    }

    /// The further memory that [`Self::into_tensor`] allocates for a tensor of `dtype`.
    pub fn bytes_to_cast(&self, dtype: DType) -> usize {
        if dtype == self.dtype { 0 } else { self.count.min(self.max_elements) * dtype.size() }
    }

    /// Consumes the data at the front of `text`, and returns whether the data has ended.
    pub(super) fn feed(&mut self, text: &mut &[u8]) -> Result<bool, String> {
        while self.next != Next::CommaOrEnd || !self.nesting.open.is_empty() {
            let Some(&byte) = text.first() else { return Ok(false) };
            let is_delimiter = |byte: &u8| b",]} \n\r\t".contains(byte);
            let mut len = 1;
            match (self.next, byte) {
                _ if !self.token.is_empty() && is_delimiter(&byte) => {
                    self.push()?;
                    continue;
                }
                (_, b' ' | b'\n' | b'\r' | b'\t') => {}
                (Next::CommaOrEnd, b',') => self.next = Next::Value,
                (Next::CommaOrEnd | Next::ValueOrEnd, b']') => {
                    self.nesting.close();
                    self.next = Next::CommaOrEnd;
                }
                (Next::CommaOrEnd, _) => return Err(self.unexpected("`,` or `]`")),
                (_, b'[') if self.token.is_empty() => {
                    self.nesting.open()?;
                    self.next = Next::ValueOrEnd;
                }
                _ if is_delimiter(&byte) => return Err(self.not_an_element()),
                _ => {
                    len = text.iter().position(is_delimiter).unwrap_or(text.len());
                    self.token.extend_from_slice(&text[..len]);
                }
            }
            (*text, self.gap) = (&text[len..], self.gap + len);
            if self.gap > MAX_NON_TENSOR_BYTES {
                return Err(too_much_non_tensor_data());
            }
        }
        Ok(true)
    }

    /// Checks the elements against the input's stated type and shape, and makes the tensor. The
    /// error says what is wrong with the data.
    pub fn into_tensor(mut self, dtype: DType, shape: Vec<usize>) -> Result<Tensor, String> {
        let (len, count) = (cloister_graph::checked_len(&shape)?, self.count);
        let out_of_range = |position| format!("element {position} is not a value of type {dtype}");
        if count != len {
            return Err(format!("shape {shape:?} has {len} elements, but its data has {count}"));
        }
        self.nesting.check(&shape)?;
        if let Some(position) = self.out_of_range {
            return Err(out_of_range(position));
        }
        self.words.shrink_to_fit();
        let held = Tensor::from_words(self.dtype, shape, self.words)?;
        if held.dtype() == dtype {
            return Ok(held);
        }
        match held.view().values().enumerate().find(|(_, value)| !fits(*value, dtype)) {
            Some((_, value)) if dtype.size() == 8 && value.real().abs() >= INEXACT => {
                Err("its integers are this large only if datatype comes before data".into())
            }
            Some((position, _)) => Err(out_of_range(position)),
            None => Ok(held.view().cast(dtype)),
        }
    }

    fn push(&mut self) -> Result<(), String> {
        let value = scalar(&self.token).ok_or_else(|| self.not_an_element())?;
        let index = self.count;
        if index < self.max_elements {
            if value.is_none_or(|value| !fits(value, self.dtype)) {
                self.out_of_range.get_or_insert(index);
            }
            self.words.resize(((index + 1) * self.dtype.size()).div_ceil(8), 0);
            let bytes = bytemuck::cast_slice_mut(&mut self.words);
            self.dtype.write(bytes, index, value.unwrap_or(Scalar::Int(0)));
        } else if index - self.max_elements > u32::MAX as usize >> 8 {
            return Err("an input has far too many elements".into());
        }
        self.nesting.element();
        self.token.clear();
        (self.count, self.gap, self.next) = (index + 1, 0, Next::CommaOrEnd);
        Ok(())
    }

    fn not_an_element(&self) -> String {
        self.unexpected("a number, a boolean or a list of them")
    }

    fn unexpected(&self, expected: &str) -> String {
        format!("expected {expected} after {} elements of data", self.count)
    }
}

/// The inner `None` is a number that is too large for every type.
fn scalar(token: &[u8]) -> Option<Option<Scalar>> {
    let number = match token {
        b"true" | b"false" => return Some(Some((token == b"true").into())),
        _ => serde_json::from_slice::<serde_json::Number>(token),
    };
    match number {
        Ok(number) => {
            Some(number.as_i128().map(Scalar::Int).or(number.as_f64().map(Scalar::Float)))
        }
        Err(error) => error.to_string().starts_with("number out of range").then_some(None),
    }
}

impl Nesting {
    fn open(&mut self) -> Result<(), String> {
        if self.open.len() == MAX_DEPTH {
            return Err("data exceeds the recursion limit".into());
        }
        self.count_item();
        self.open.push(0);
        self.lens.resize(self.lens.len().max(self.open.len()), None);
        Ok(())
    }

    fn close(&mut self) {
        let len = self.open.pop().expect("only a list has an end");
        self.is_ragged |= *self.lens[self.open.len()].get_or_insert(len) != len;
    }

    fn element(&mut self) {
        self.count_item();
        self.is_ragged |= *self.depth.get_or_insert(self.open.len()) != self.open.len();
    }

    fn count_item(&mut self) {
        self.open.last_mut().into_iter().for_each(|items| *items += 1);
    }

    /// Checks that the lists are flat or nested as `shape`. The number of elements is already known
    /// to be right.
    fn check(&self, shape: &[usize]) -> Result<(), String> {
        let found = Vec::from_iter(self.lens.iter().flatten().copied());
        let advice = format!("send it flat, or nested as its shape {shape:?}");
        if self.is_ragged || self.depth.is_some_and(|depth| depth != found.len()) {
            return Err(format!("the lists of its data differ in length or depth; {advice}"));
        }
        // An empty list cannot show the lengths below it.
        let is_stated = found == shape || (found.last() == Some(&0) && shape.starts_with(&found));
        match found.len() <= 1 || is_stated {
            true => Ok(()),
            false => Err(format!("its data is nested as {found:?}; {advice}")),
        }
    }
}
