//! Element types, and single elements of any of them.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// The element type of a tensor. The discriminants are ONNX's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DType {
    /// IEEE 754 single precision.
    Float32 = 1,
    /// An unsigned 8-bit integer.
    Uint8 = 2,
    /// A signed 8-bit integer.
    Int8 = 3,
    /// An unsigned 16-bit integer.
    Uint16 = 4,
    /// A signed 16-bit integer.
    Int16 = 5,
    /// A signed 32-bit integer.
    Int32 = 6,
    /// A signed 64-bit integer.
    Int64 = 7,
    /// One byte, which is true unless it is zero.
    Bool = 9,
    /// IEEE 754 half precision.
    Float16 = 10,
    /// IEEE 754 double precision.
    Float64 = 11,
    /// An unsigned 32-bit integer.
    Uint32 = 12,
    /// An unsigned 64-bit integer.
    Uint64 = 13,
    /// The upper 16 bits of a `float32`.
    Bfloat16 = 16,
}

/// One element of any [`DType`], held exactly.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    /// A floating-point number.
    Float(f64),
    /// An integer. A boolean is 0 or 1.
    Int(i128),
}

impl DType {
    /// Every supported type.
    pub const ALL: [Self; 13] = [
        Self::Float32,
        Self::Uint8,
        Self::Int8,
        Self::Uint16,
        Self::Int16,
        Self::Int32,
        Self::Int64,
        Self::Bool,
        Self::Float16,
        Self::Float64,
        Self::Uint32,
        Self::Uint64,
        Self::Bfloat16,
    ];

    /// Looks up a code of ONNX's `TensorProto.DataType`. The error names an unsupported type.
    pub fn from_onnx(code: i64) -> Result<Self, String> {
        Self::ALL.into_iter().find(|&dtype| dtype as i64 == code).ok_or_else(|| {
            let name = match code {
                0 => "undefined",
                8 => "string",
                14 | 15 => "complex",
                17..=20 | 24 => "float8",
                21 | 22 => "int4",
                23 => "float4",
                25 | 26 => "int2",
                _ => return format!("element type {code} is not supported"),
            };
            format!("element type {name} is not supported")
        })
    }

    /// NumPy's name for it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Float32 => "float32",
            Self::Uint8 => "uint8",
            Self::Int8 => "int8",
            Self::Uint16 => "uint16",
            Self::Int16 => "int16",
            Self::Int32 => "int32",
            Self::Int64 => "int64",
            Self::Bool => "bool",
            Self::Float16 => "float16",
            Self::Float64 => "float64",
            Self::Uint32 => "uint32",
            Self::Uint64 => "uint64",
            Self::Bfloat16 => "bfloat16",
        }
    }

    /// Bytes in one element.
    pub fn size(self) -> usize {
        match self {
            Self::Uint8 | Self::Int8 | Self::Bool => 1,
            Self::Uint16 | Self::Int16 | Self::Float16 | Self::Bfloat16 => 2,
            Self::Float32 | Self::Int32 | Self::Uint32 => 4,
            Self::Float64 | Self::Int64 | Self::Uint64 => 8,
        }
    }

    /// Whether it is a floating-point type.
    pub fn is_float(self) -> bool {
        matches!(self, Self::Float32 | Self::Float64 | Self::Float16 | Self::Bfloat16)
    }

    /// Whether it is an integer type, which `Bool` is not.
    pub fn is_integer(self) -> bool {
        !self.is_float() && self != Self::Bool
    }

    /// The least and the greatest value.
    pub fn range(self) -> [Scalar; 2] {
        let bits = 8 * self.size();
        match self {
            _ if self.is_float() => [f64::NEG_INFINITY, f64::INFINITY].map(Scalar::Float),
            Self::Bool => [0, 1].map(Scalar::Int),
            Self::Int8 | Self::Int16 | Self::Int32 | Self::Int64 => {
                [-1 << (bits - 1), (1 << (bits - 1)) - 1].map(Scalar::Int)
            }
            _ => [0, (1 << bits) - 1].map(Scalar::Int),
        }
    }

    /// Element `index` of a little-endian array.
    #[inline(always)]
    pub fn read(self, bytes: &[u8], index: usize) -> Scalar {
        macro_rules! read {
            ($type:ty) => {
                <$type>::from_le_bytes(bytes.as_chunks().0[index])
            };
        }
        match self {
            Self::Float32 => Scalar::Float(read!(f32).into()),
            Self::Float64 => Scalar::Float(read!(f64)),
            Self::Float16 => Scalar::Float(read!(f16).to_f64()),
            Self::Bfloat16 => Scalar::Float(read!(bf16).to_f64()),
            Self::Uint8 => Scalar::Int(read!(u8).into()),
            Self::Int8 => Scalar::Int(read!(i8).into()),
            Self::Uint16 => Scalar::Int(read!(u16).into()),
            Self::Int16 => Scalar::Int(read!(i16).into()),
            Self::Uint32 => Scalar::Int(read!(u32).into()),
            Self::Int32 => Scalar::Int(read!(i32).into()),
            Self::Uint64 => Scalar::Int(read!(u64).into()),
            Self::Int64 => Scalar::Int(read!(i64).into()),
            Self::Bool => (read!(u8) != 0).into(),
        }
    }

    /// Stores `value` as ONNX's Cast would: floats round, and integers truncate and wrap.
    #[inline(always)]
    pub fn write(self, bytes: &mut [u8], index: usize, value: Scalar) {
        macro_rules! put {
            ($value:expr) => {
                bytes.as_chunks_mut().0[index] = $value.to_le_bytes()
            };
        }
        match self {
            Self::Float32 => put!(value.real() as f32),
            Self::Float64 => put!(value.real()),
            Self::Float16 => put!(f16::from_f64(value.real())),
            Self::Bfloat16 => put!(bf16::from_f64(value.real())),
            Self::Uint8 | Self::Int8 => put!(value.whole() as u8),
            Self::Uint16 | Self::Int16 => put!(value.whole() as u16),
            Self::Uint32 | Self::Int32 => put!(value.whole() as u32),
            Self::Uint64 | Self::Int64 => put!(value.whole() as u64),
            Self::Bool => put!(u8::from(value.is_true())),
        }
    }
}

impl Scalar {
    /// Converts to `f64`, which may round a large integer.
    #[inline(always)]
    pub fn real(self) -> f64 {
        match self {
            Self::Float(value) => value,
            // The first conversion is one instruction; the general one is a library call.
            Self::Int(value) => i64::try_from(value).map_or_else(|_| value as f64, |v| v as f64),
        }
    }

    /// Converts to an integer, truncating towards zero.
    #[inline(always)]
    pub fn whole(self) -> i128 {
        match self {
            Self::Float(value) if value.abs() < 9e18 => (value as i64).into(),
            Self::Float(value) => value as i128,
            Self::Int(value) => value,
        }
    }

    /// Whether it is nonzero.
    #[inline(always)]
    pub fn is_true(self) -> bool {
        self != Self::Float(0.0) && self != Self::Int(0)
    }

    /// Compares two integers exactly, and anything else as floats. NaN gives `None`.
    #[inline(always)]
    pub fn compare(self, other: Self) -> Option<std::cmp::Ordering> {
        match (self, other) {
            (Self::Int(a), Self::Int(b)) => Some(a.cmp(&b)),
            _ => self.real().partial_cmp(&other.real()),
        }
    }
}

impl From<bool> for Scalar {
    fn from(value: bool) -> Self {
        Self::Int(value.into())
    }
}

impl From<i64> for Scalar {
    fn from(value: i64) -> Self {
        Self::Int(value.into())
    }
}

impl From<usize> for Scalar {
    fn from(value: usize) -> Self {
        Self::Int(value as i128)
    }
}

impl From<f32> for Scalar {
    fn from(value: f32) -> Self {
        Self::Float(value.into())
    }
}

impl From<f64> for Scalar {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}
