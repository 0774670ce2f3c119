//! Quantized values, and weights that stay narrow until a kernel reads them.
//!
//! Between kernels, quantized integers are held as the same numbers in `float32`. The casts to the
//! integer type and back are in the graph, but nothing needs their results.

use super::{Builder, Built, Geometry};
use crate::error::ensure;
use crate::shape::broadcast;
use crate::{Binary, DType, Op, Source, Unary, ValueId};

/// A quantized tensor, meaning `(value - zero) * scale`. Without a scale, it is a half-precision
/// tensor that is cast to a wider type.
#[derive(Clone, Copy)]
pub(crate) struct NarrowTensor {
    pub value: ValueId,
    pub scale: Option<ValueId>,
    pub zero: Option<ValueId>,
    /// The axis of per-channel quantization, or `None` if there is one scale and zero point.
    pub axis: Option<usize>,
}

/// A sum of this many products of 8-bit differences is exact in `float32`.
const EXACT_DEPTH: usize = 256;

fn is_8_bit(dtype: DType) -> bool {
    matches!(dtype, DType::Uint8 | DType::Int8)
}

impl Builder {
    /// `x` rounded, plus `zero`, within the range of `dtype`. `zero` broadcasts.
    pub fn quantize(&mut self, x: ValueId, zero: Option<ValueId>, dtype: DType) -> Built {
        ensure!(dtype.is_integer() && dtype.size() <= 2, "it cannot quantize to {dtype}");
        let [mut min, mut max] = dtype.range().map(|bound| bound.real() as f32);
        let mut x = self.cast(x, DType::Float32)?;
        let zero = match zero.map(|zero| (zero, self.number(zero))) {
            None => 0.0,
            Some((_, Some(number))) => number as f32,
            Some((zero, None)) => {
                let (rounded, zero) =
                    (self.unary(Unary::Round, x)?, self.cast(zero, DType::Float32)?);
                x = self.binary(Binary::Add, rounded, zero)?;
                0.0
            }
        };
        if let Some(&Op::Unary(Unary::Clamp { min: low, max: high })) = self.values[x.0].op() {
            [min, max] =
                [low, high].map(|bound| (bound.round_ties_even() + zero).max(min).min(max));
            x = self.values[x.0].operands()[0];
        }
        let floats = self.unary(Unary::Quantize { zero, min, max }, x)?;
        self.cast_from_floats(floats, dtype)
    }

    /// `(x - zero) * scale` in the type of `scale`. Both broadcast.
    pub fn dequantize(&mut self, x: ValueId, scale: ValueId, zero: Option<ValueId>) -> Built {
        let centred = self.centred(x, zero)?;
        let wide = self.cast(scale, DType::Float32)?;
        let is_unit = self.number(scale) == Some(1.0);
        let scaled = if is_unit { centred } else { self.binary(Binary::Mul, centred, wide)? };
        self.cast(scaled, self.dtype(scale))
    }

    /// See [`Op::Nibbles`].
    pub fn nibbles(&mut self, x: ValueId, high_first: bool) -> Built {
        ensure!(self.dtype(x) == DType::Uint8, "packed weights are uint8, not {}", self.dtype(x));
        let mut shape = self.shape(x);
        *shape.last_mut().ok_or("its packed weights are a scalar")? *= 2;
        self.compute(Op::Nibbles { high_first }, &[x], DType::Float32, shape)
    }

    /// `x - zero` in `float32`.
    fn centred(&mut self, x: ValueId, zero: Option<ValueId>) -> Built {
        let floats = self.cast(x, DType::Float32)?;
        let Some(zero) = zero.filter(|&zero| self.number(zero) != Some(0.0)) else {
            return Ok(floats);
        };
        self.same_type(x, zero)?;
        let zero = self.cast(zero, DType::Float32)?;
        self.binary(Binary::Sub, floats, zero)
    }

    /// Returns `narrow` as `dtype`, and remembers where it came from. `compute` does the
    /// conversion, unless the tensor is packed in panels.
    pub fn widen(
        &mut self,
        narrow: NarrowTensor,
        dtype: DType,
        compute: impl FnOnce(&mut Self) -> Built,
    ) -> Built {
        let shape = self.shape(narrow.value);
        if matches!(self.values[narrow.value.0].source, Source::Widened) {
            self.check_plain(narrow.value)?;
        }
        let wide = match self.is_packed(narrow.value) {
            true => self.add(dtype, shape, Source::Widened)?,
            false => compute(self)?,
        };
        self.narrow.insert(wide, narrow);
        Ok(wide)
    }

    /// The narrow form of weights whose outputs lie along `axis`, if a kernel can read it.
    pub(super) fn narrow_weights(&self, weights: ValueId, axis: usize) -> Option<NarrowTensor> {
        self.narrow.get(&weights).copied().filter(|narrow| {
            let is_readable = narrow.scale.is_none() || is_8_bit(self.dtype(narrow.value));
            let is_by_output = |own| own == axis && (axis == 0 || self.rank(weights) == 2);
            is_readable && narrow.axis.is_none_or(is_by_output)
        })
    }

    /// A convolution with quantized weights, in integers if the image is quantized too.
    pub(super) fn convolve_scaled(
        &mut self,
        x: ValueId,
        (weights, axis): (NarrowTensor, usize),
        geometry: Geometry,
        groups: usize,
    ) -> Built {
        let mut source = x;
        while self.values[source.0].op() == Some(&Op::Reshape) && !self.narrow.contains_key(&source)
        {
            source = self.values[source.0].operands()[0];
        }
        let scale = weights.scale.expect("the weights are quantized");
        let scale = self.cast(scale, DType::Float32)?;
        let mut scale = self.along(scale, 0, self.rank(x).max(2) - 1)?;
        let filters = (weights.value, weights.zero, axis);
        let product = match self.narrow.get(&source).copied() {
            Some(NarrowTensor { value, scale: Some(own), zero, axis: None })
                if is_8_bit(self.dtype(value)) =>
            {
                let (image, own) =
                    (self.reshape(value, &self.shape(x))?, self.cast(own, DType::Float32)?);
                scale = self.binary(Binary::Mul, scale, own)?;
                let sums = self.convolve_integer((image, zero), filters, geometry, groups)?;
                self.cast(sums, DType::Float32)?
            }
            _ => {
                let image = self.cast(x, DType::Float32)?;
                self.convolve_integer((image, None), filters, geometry, groups)?
            }
        };
        self.binary(Binary::Mul, product, scale)
    }

    /// See [`Op::QuantizedConv`]. The image is 8-bit or `float32`. Each operand comes with its
    /// zero point.
    pub fn convolve_integer(
        &mut self,
        (x, x_zero): (ValueId, Option<ValueId>),
        (weights, zero, axis): (ValueId, Option<ValueId>, usize),
        geometry: Geometry,
        groups: usize,
    ) -> Built {
        let shape = self.convolved(x, (weights, axis), geometry, groups)?;
        let mut operands = vec![self.cast(x, DType::Float32)?, weights];
        operands.push(self.zero_points(weights, zero, shape[1])?);
        let is_exact = self.dtype(x) != DType::Float32;
        if is_exact {
            operands.push(self.zero_points(x, x_zero, 1)?);
        }
        let dtype = if is_exact { DType::Int32 } else { DType::Float32 };
        let is_signed = self.dtype(x) == DType::Int8;
        self.compute(
            Op::QuantizedConv { window: geometry.0, groups, axis, is_signed },
            &operands,
            dtype,
            shape,
        )
    }

    /// The zero point of the 8-bit `x`, as `count` values of `float32`.
    fn zero_points(&mut self, x: ValueId, zero: Option<ValueId>, count: usize) -> Built {
        ensure!(is_8_bit(self.dtype(x)), "it takes 8-bit integers, not {}", self.dtype(x));
        let zero = zero.map_or_else(|| self.scalar(x, 0.0), Ok)?;
        self.same_type(x, zero)?;
        let zero = self.cast(zero, DType::Float32)?;
        let zero = self.reshape(zero, &[self.len(zero)])?;
        self.expand(zero, &[count])
    }

    /// The exact product of 8-bit matrices, after subtracting their zero points, which broadcast.
    pub fn matmul_integer(
        &mut self,
        (a, a_zero): (ValueId, Option<ValueId>),
        (b, b_zero): (ValueId, Option<ValueId>),
    ) -> Built {
        ensure!(is_8_bit(self.dtype(a)) && is_8_bit(self.dtype(b)), "it takes only 8-bit integers");
        if self.rank(b) == 2 && a_zero.is_none_or(|zero| self.len(zero) == 1) {
            return self.by_rows(a, (b, 1), |this, rows, point| {
                this.convolve_integer((rows, a_zero), (b, b_zero, 1), point, 1)
            });
        }
        ensure!(self.rank(a) > 0 && self.rank(b) > 0, "it cannot multiply a scalar");
        let (a, b) = (self.centred(a, a_zero)?, self.centred(b, b_zero)?);
        let axes = [self.rank(a) - 1, self.rank(b).saturating_sub(2)];
        let depth = self.shape(a)[axes[0]];
        ensure!(depth == self.shape(b)[axes[1]], "its matrices cannot be multiplied");
        let mut sum = None;
        for first in (0..depth.max(1)).step_by(EXACT_DEPTH) {
            let count = EXACT_DEPTH.min(depth - first);
            let (left, right) = (
                self.slice(a, axes[0], first, 1, count)?,
                self.slice(b, axes[1], first, 1, count)?,
            );
            let part = self.matmul(left, right)?;
            let part = self.cast(part, DType::Int32)?;
            sum = Some(sum.map_or(Ok(part), |sum| self.binary(Binary::Add, sum, part))?);
        }
        Ok(sum.expect("there is at least one part"))
    }

    /// See [`Op::Rescale`].
    pub fn rescale(&mut self, operands: [ValueId; 3]) -> Built {
        ensure!(operands.iter().all(|&x| self.dtype(x) == DType::Int32), "it takes only int32");
        let shape =
            operands.iter().try_fold(Vec::new(), |all, &x| broadcast(&all, &self.shape(x)))?;
        self.compute(Op::Rescale, &operands, DType::Int32, shape)
    }

    /// Runs an operation that only moves or picks quantized elements on their `float32` copies.
    pub(super) fn move_as_floats(
        &mut self,
        op: &Op,
        operands: &[ValueId],
        shape: &[usize],
    ) -> Option<Built> {
        let first = *operands.first()?;
        let worthwhile = match op {
            Op::Reshape | Op::View { .. } | Op::Concat { .. } => {
                self.float_copies.contains_key(&first)
            }
            Op::Pool { average: None, .. } => is_8_bit(self.dtype(first)),
            _ => false,
        };
        worthwhile.then(|| {
            let floats = operands.iter().map(|&x| self.cast(x, DType::Float32));
            let floats: Vec<ValueId> = floats.collect::<Result<_, _>>()?;
            let moved = self.compute(op.clone(), &floats, DType::Float32, shape.to_vec())?;
            self.cast_from_floats(moved, self.dtype(first))
        })
    }

    fn cast_from_floats(&mut self, floats: ValueId, dtype: DType) -> Built {
        let narrow = self.cast(floats, dtype)?;
        self.float_copies.insert(narrow, floats);
        Ok(narrow)
    }
}
