//! The reference implementation of each primitive, for every element type, one element at a time.
//!
//! It folds constants, runs whatever has no vector kernel, and is the reference that the engine's
//! tests compare with. It allocates nothing.

mod binary;
mod coupling;
mod indexing;
mod lines;
mod products;
mod unary;

pub use binary::Binary;
pub use unary::Unary;

use crate::shape::{around, offsets};
use crate::{DType, Fault, Op, Scalar, View, broadcast_strides};

/// The tensor being computed.
struct Destination<'a> {
    dtype: DType,
    shape: &'a [usize],
    bytes: &'a mut [u8],
    /// The first fault, if there was one.
    fault: Option<Fault>,
}

impl Op {
    /// Fills `bytes`, a tensor of `dtype` and `shape`. `operand` gives the operands in turn, and
    /// they must be as a [`Graph`](crate::Graph) has them, with weights in the plain layout.
    ///
    /// A fault does not stop it, since the time taken would show where the bad value is. It goes
    /// on with a zero in place of that index or quotient, and fills all of `bytes`.
    pub fn evaluate<'a>(
        &self,
        operand: &dyn Fn(usize) -> Option<View<'a>>,
        (dtype, shape): (DType, &[usize]),
        bytes: &mut [u8],
    ) -> Result<(), Fault> {
        if shape.contains(&0) {
            return Ok(());
        }
        let nth = |index| operand(index).expect("the graph gives each primitive its operands");
        let mut out = Destination { dtype, shape, bytes, fault: None };
        let Some(x) = operand(0) else {
            out.fill((0..shape.iter().product::<usize>()).map(Scalar::from));
            return Ok(());
        };
        let spread = |view: View<'a>| {
            let strides = broadcast_strides(view.shape, shape.len());
            offsets(shape, 0, strides).map(move |offset| view.get(offset))
        };
        match *self {
            Self::Reshape => out.copy(0, x, 0, x.len()),
            Self::Iota => unreachable!("it has no operand"),
            Self::View { start, strides } => {
                for (to, from) in offsets(shape, start, strides).enumerate() {
                    out.copy(to, x, from, 1);
                }
            }
            Self::Concat { axis } => concat(axis, (0..).map_while(operand), &mut out),
            Self::Cast => cast(x, &mut out),
            Self::Nibbles { high_first } => {
                for (to, byte) in
                    out.bytes.as_chunks_mut::<8>().0.iter_mut().zip(&x.bytes[..x.len()])
                {
                    let byte = if high_first { byte.rotate_left(4) } else { *byte };
                    let pair = [byte & 15, byte >> 4].map(|number| f32::from(number).to_le_bytes());
                    to.copy_from_slice(pair.as_flattened());
                }
            }
            Self::Unary(function) => out.fill(x.values().map(|x| function.apply(x))),
            Self::Binary(function) => {
                for (index, (a, b)) in spread(x).zip(spread(nth(1))).enumerate() {
                    out.set_checked(index, function.apply(a, b));
                }
            }
            Self::Select => {
                let choices = spread(x).zip(spread(nth(1)).zip(spread(nth(2))));
                out.fill(
                    choices.map(|(condition, (a, b))| if condition.is_true() { a } else { b }),
                );
            }
            Self::Require => {
                out.copy(0, x, 0, x.len());
                out.recover(nth(1).get(0).is_true().then_some(()).ok_or(Fault::Branch), ());
            }
            Self::Reduce(reduce) => lines::reduce(reduce, x, &mut out),
            Self::Softmax { logarithm } => lines::softmax(logarithm, x, &mut out),
            Self::Scan(function) => lines::scan(function, x, &mut out),
            Self::Trees => unreachable!("its table is stored, and it runs only on its kernel"),
            Self::CouplePairs => coupling::couple(x, &mut out),
            Self::Gather => indexing::gather(x, nth(1), &mut out),
            Self::Scatter(function) => indexing::scatter(function, [x, nth(1), nth(2)], &mut out),
            Self::ArgSort { descending } => indexing::argsort(descending, x, &mut out),
            Self::Conv { window, groups, axis } => {
                let offsets = products::Offsets { bias: operand(2), ..Default::default() };
                products::convolve((window, groups, axis), x, nth(1), offsets, &mut out);
            }
            Self::QuantizedConv { window, groups, axis, .. } => {
                let offsets =
                    products::Offsets { bias: None, weights: operand(2), image: operand(3) };
                products::convolve((window, groups, axis), x, nth(1), offsets, &mut out);
            }
            Self::Rescale => {
                let terms = spread(x).zip(spread(nth(1)).zip(spread(nth(2))));
                out.fill(
                    terms.map(|(x, (multiplier, shift))| binary::rescale(x, multiplier, shift)),
                );
            }
            Self::RoundedProduct => rounded_product(x, nth(1), &mut out),
            Self::Col2Im { window } => products::col2im(window, x, &mut out),
            Self::Pool { window, average } => products::pool(window, average, x, &mut out),
            Self::BatchNorm { .. }
            | Self::Dropout { .. }
            | Self::Gradient { .. }
            | Self::BatchSum => unreachable!("it is only trained"),
            Self::Linear | Self::Embedding | Self::CausalAttention(_) => {
                unreachable!("it runs only on its kernel")
            }
            Self::Recurrent(_) => unreachable!("it runs only on its kernel"),
            Self::MatMul => products::multiply(x, nth(1), &mut out),
        }
        out.fault.map_or(Ok(()), Err)
    }
}

impl Scalar {
    /// Converts to an index into an axis of `len` entries. A negative index counts from the end.
    #[inline]
    pub fn index(self, len: usize) -> Result<usize, Fault> {
        let index = self.whole() + if self.whole() < 0 { len as i128 } else { 0 };
        usize::try_from(index).ok().filter(|&index| index < len).ok_or(Fault::Index(len))
    }
}

impl Destination<'_> {
    #[inline(always)]
    fn set(&mut self, index: usize, value: Scalar) {
        self.dtype.write(self.bytes, index, value);
    }

    /// Unwraps `result`, or records its fault and returns `otherwise`.
    #[inline(always)]
    fn recover<T>(&mut self, result: Result<T, Fault>, otherwise: T) -> T {
        result.unwrap_or_else(|fault| {
            self.fault.get_or_insert(fault);
            otherwise
        })
    }

    #[inline(always)]
    fn set_checked(&mut self, index: usize, value: Result<Scalar, Fault>) {
        let value = self.recover(value, Scalar::Int(0));
        self.set(index, value);
    }

    #[inline(always)]
    fn get(&self, index: usize) -> Scalar {
        self.dtype.read(self.bytes, index)
    }

    #[inline(always)]
    fn fill(&mut self, values: impl Iterator<Item = Scalar>) {
        for (index, value) in values.enumerate() {
            self.set(index, value);
        }
    }

    #[inline(always)]
    fn copy(&mut self, to: usize, source: View, from: usize, count: usize) {
        let size = self.dtype.size();
        let (to, from) = (&mut self.bytes[to * size..], &source.bytes[from * size..]);
        // A constant length saves a call.
        match count * size {
            4 => to[..4].copy_from_slice(&from[..4]),
            len => to[..len].copy_from_slice(&from[..len]),
        }
    }
}

/// Casts of entire photos and weight tensors to `float32` are common, so they have fast loops.
fn cast(x: View, out: &mut Destination) {
    fn widen<const N: usize>(x: View, out: &mut Destination, read: impl Fn([u8; N]) -> f32) {
        let elements = x.bytes.as_chunks().0.iter().take(x.len());
        for (to, &from) in out.bytes.as_chunks_mut().0.iter_mut().zip(elements) {
            *to = read(from).to_le_bytes();
        }
    }
    match (x.dtype, out.dtype) {
        (DType::Uint8, DType::Float32) => widen(x, out, |b| u8::from_le_bytes(b).into()),
        (DType::Int8, DType::Float32) => widen(x, out, |b| i8::from_le_bytes(b).into()),
        (DType::Float16, DType::Float32) => widen(x, out, |b| half::f16::from_le_bytes(b).into()),
        _ => out.fill(x.values()),
    }
}

fn rounded_product(x: View, scales: View, out: &mut Destination) {
    let sums = x.bytes.as_chunks().0[..x.len()].iter();
    let scales = scales.bytes.as_chunks().0[..scales.len()].iter().cycle();
    for ((to, &sum), &scale) in out.bytes.as_chunks_mut().0.iter_mut().zip(sums).zip(scales) {
        let product = f64::from(i32::from_le_bytes(sum)) * f64::from_le_bytes(scale);
        let rounded = ((product + product) as i64).wrapping_sub(product as i64);
        *to = (rounded as i32).to_le_bytes();
    }
}

fn concat<'a>(axis: usize, parts: impl Iterator<Item = View<'a>>, out: &mut Destination) {
    let [outer, total, inner] = around(out.shape, axis);
    let mut start = 0;
    for part in parts {
        let len = part.shape[axis] * inner;
        for row in 0..outer {
            out.copy(row * total * inner + start, part, row * len, len);
        }
        start += len;
    }
}
