//! The `data` of an input, flat or nested, parsed into a tensor as it arrives.

use cloister_graph::{DType, Scalar, Tensor};

use crate::inference::MAX_PLAIN_BYTES;

/// The deepest nesting, as for all other JSON.
const MAX_DEPTH: usize = 128;
/// From here on, an `f64` stands for several integers.
const INEXACT: f64 = (1_u64 << 53) as f64;

/// What is known of an input when its `data` begins.
pub struct Expected {
    /// JSON may give the data before its type. If that cannot be guessed, it is held as `f64`.
    pub dtype: DType,
    /// The elements to make room for at once.
    pub likely: usize,
    /// Any more are only counted, so that the refusal can name the wrong shape.
    pub most: usize,
}

pub struct Elements {
    dtype: DType,
    words: Vec<u64>,
    count: usize,
    most: usize,
    misfit: Option<usize>,
    nesting: Nesting,
    next: Next,
    /// The part of an element that has arrived.
    token: Vec<u8>,
    /// The bytes since the last element.
    gap: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Next {
    Value,
    ValueOrEnd,
    CommaOrEnd,
}

/// The shape that the lists have.
#[derive(Default)]
struct Nesting {
    /// The items so far of each list that is open.
    open: Vec<usize>,
    /// At each depth, the length of the first list that has ended.
    lens: Vec<Option<usize>>,
    /// That of the first element.
    depth: Option<usize>,
    is_ragged: bool,
}

/// Whether `dtype` holds `value`. A float may be rounded, but not to infinity.
pub fn fits(value: Scalar, dtype: DType) -> bool {
    if dtype.is_float() {
        let mut stored = [0; 8];
        dtype.write(&mut stored, 0, value);
        return dtype.read(&stored, 0).real().is_finite() || !value.real().is_finite();
    }
    let [least, greatest] = dtype.range().map(Scalar::whole);
    let is_whole = match value {
        Scalar::Real(real) => real.fract() == 0.0 && real.abs() < INEXACT,
        Scalar::Whole(_) => true,
    };
    is_whole && (least..=greatest).contains(&value.whole())
}

impl Elements {
    pub fn new(Expected { dtype, likely, most }: Expected) -> Self {
        Self {
            dtype,
            words: Vec::with_capacity((likely * dtype.size()).div_ceil(8)),
            count: 0,
            most,
            misfit: None,
            nesting: Nesting::default(),
            next: Next::Value,
            token: Vec::new(),
            gap: 0,
        }
    }

    /// The memory that it has filled.
    pub fn bytes(&self) -> usize {
        self.count.min(self.most) * self.dtype.size()
    }

    /// The further memory that it takes to make a tensor of `dtype`.
    pub fn bytes_to_cast(&self, dtype: DType) -> usize {
        if dtype == self.dtype { 0 } else { self.count.min(self.most) * dtype.size() }
    }

    /// Takes what is its own off the front of `text`, and says whether that was all of it.
    pub fn feed(&mut self, text: &mut &[u8]) -> Result<bool, String> {
        while self.next != Next::CommaOrEnd || !self.nesting.open.is_empty() {
            let Some(&byte) = text.first() else { return Ok(false) };
            let is_mark = |byte: &u8| b",]} \n\r\t".contains(byte);
            let mut len = 1;
            match (self.next, byte) {
                _ if !self.token.is_empty() && is_mark(&byte) => {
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
                _ if is_mark(&byte) => return Err(self.not_an_element()),
                _ => {
                    len = text.iter().position(is_mark).unwrap_or(text.len());
                    self.token.extend_from_slice(&text[..len]);
                }
            }
            (*text, self.gap) = (&text[len..], self.gap + len);
            if self.gap > MAX_PLAIN_BYTES {
                return Err(format!("over {MAX_PLAIN_BYTES} bytes are not tensor data"));
            }
        }
        Ok(true)
    }

    /// The error says what is wrong with the data.
    pub fn into_tensor(mut self, dtype: DType, shape: Vec<usize>) -> Result<Tensor, String> {
        let (len, count) = (cloister_graph::checked_len(&shape)?, self.count);
        let misfit = |position| format!("element {position} is not a value of type {dtype}");
        if count != len {
            return Err(format!("shape {shape:?} has {len} elements, but its data has {count}"));
        }
        self.nesting.check(&shape)?;
        if let Some(position) = self.misfit {
            return Err(misfit(position));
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
            Some((position, _)) => Err(misfit(position)),
            None => Ok(held.view().cast(dtype)),
        }
    }

    fn push(&mut self) -> Result<(), String> {
        let value = scalar(&self.token).ok_or_else(|| self.not_an_element())?;
        let index = self.count;
        if index < self.most {
            if value.is_none_or(|value| !fits(value, self.dtype)) {
                self.misfit.get_or_insert(index);
            }
            self.words.resize(((index + 1) * self.dtype.size()).div_ceil(8), 0);
            let bytes = bytemuck::cast_slice_mut(&mut self.words);
            self.dtype.write(bytes, index, value.unwrap_or(Scalar::Whole(0)));
        } else if index - self.most > u32::MAX as usize >> 8 {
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
            Some(number.as_i128().map(Scalar::Whole).or(number.as_f64().map(Scalar::Real)))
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

    /// For lists that have as many elements as `shape`.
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
