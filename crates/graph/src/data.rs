//! The description that a sealed data set stores, as CBOR. `docs/formats.md` specifies it.

use serde::{Deserialize, Serialize};

use crate::{DType, Labels, checked_len};

/// Version 2 adds the type `uint16`.
const VERSION: u32 = 2;
/// Of one example and its target.
const MAX_RECORD_BYTES: usize = 64 << 20;

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DataSet {
    pub count: u64,
    /// `uint8` or `uint16` for the levels of pixels, or `float32`.
    pub dtype: DType,
    /// Of one example.
    pub shape: Vec<usize>,
    /// Multiplies each value, in place of the model's own scale for pixels.
    pub scale: Option<f64>,
    pub target: Target,
    /// The classes' names, if they have any.
    pub labels: Labels,
    /// The names of an example's values, if a table's header gave them.
    pub columns: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    /// One of so many, whose number is stored as a `float32`.
    Class(usize),
    /// So many of `float32`.
    Values(usize),
}

/// What a model's own file suggests for its training.
pub struct Recipe {
    pub steps: Option<u64>,
    pub batch: Option<usize>,
    pub rate: Option<f64>,
    pub momentum: Option<f64>,
    pub decay: Option<f64>,
    pub warmup: Option<u64>,
    /// As `--schedule` takes it, or the name of a policy that Cloister does not have.
    pub schedule: Result<String, String>,
}

/// SplitMix64's output for a counter. Training draws all its chances from it, so that a seed and
/// a step are its whole random state. It hides nothing.
#[inline(always)]
pub fn scramble(seed: u64, counter: u64) -> u64 {
    let mut bits = seed.wrapping_add(counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}

impl Target {
    pub const MAX_CLASSES: usize = 1 << 20;

    pub fn stored_values(self) -> usize {
        match self {
            Self::Class(_) => 1,
            Self::Values(count) => count,
        }
    }
}

impl DataSet {
    /// In the oldest version that can hold it.
    pub fn encode(&self) -> Vec<u8> {
        let version = if self.dtype == DType::Uint16 { VERSION } else { 1 };
        let mut bytes = version.to_le_bytes().to_vec();
        ciborium::into_writer(self, &mut bytes).expect("writing to memory succeeds");
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        let unreadable = "its description cannot be read";
        let (version, cbor) = bytes.split_first_chunk().ok_or(unreadable)?;
        match u32::from_le_bytes(*version) {
            1..=VERSION => {}
            newer => return Err(format!("it is in format {newer}; upgrade Cloister")),
        }
        let set: Self = ciborium::from_reader(cbor).map_err(|_| unreadable)?;
        set.validate().map(|()| set)
    }

    pub fn validate(&self) -> Result<(), String> {
        let (Target::Class(outputs) | Target::Values(outputs)) = self.target;
        if self.count == 0 || checked_len(&self.shape)? == 0 || outputs == 0 {
            Err("it has no examples, or they are empty".into())
        } else if outputs > Target::MAX_CLASSES {
            Err(format!("it has over {} classes or targets", Target::MAX_CLASSES))
        } else if !matches!(self.dtype, DType::Uint8 | DType::Uint16 | DType::Float32) {
            Err(format!("its type is {}", self.dtype))
        } else if self.record_bytes() > MAX_RECORD_BYTES {
            Err(format!("one example takes over {} MiB", MAX_RECORD_BYTES >> 20))
        } else if self.scale.is_some_and(|scale| !(scale as f32).is_normal()) {
            Err("its scale must be a finite number other than zero".into())
        } else {
            Ok(())
        }
    }

    /// Whether its values are the levels of pixels.
    pub fn has_pixels(&self) -> bool {
        self.dtype != DType::Float32
    }

    /// The target, then the example.
    pub fn record_bytes(&self) -> usize {
        4 * self.target.stored_values() + self.shape.iter().product::<usize>() * self.dtype.size()
    }
}
