//! What each primitive means, for every element type, one element at a time.
//!
//! It folds constants, runs whatever has no vector kernel, and is the reference that the engine's
//! tests compare with. It allocates nothing.

mod binary;
mod lines;
mod products;
mod unary;

pub use binary::Binary;
pub use unary::Unary;

use crate::shape::{around, offsets};
use crate::{DType, Fault, Op, Scalar, View, broadcast_strides};

/// The tensor being computed.
struct Output<'a> {
    dtype: DType,
    shape: &'a [usize],
    bytes: &'a mut [u8],
}

impl Op {
    /// Fills `bytes`, a tensor of `dtype` and `shape`. `operand` gives the operands in turn, and
    /// they must be as a [`Graph`](crate::Graph) has them, with weights in the plain layout.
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
        let (x, mut out) = (nth(0), Output { dtype, shape, bytes });
        let spread = |view: View<'a>| {
            let strides = broadcast_strides(view.shape, shape.len());
            offsets(shape, 0, strides).map(move |offset| view.get(offset))
        };
        match *self {
            Self::Reshape => out.copy(0, x, 0, x.len()),
            Self::View { start, strides } => {
                for (to, from) in offsets(shape, start, strides).enumerate() {
                    out.copy(to, x, from, 1);
                }
            }
            Self::Concat { axis } => concat(axis, (0..).map_while(operand), &mut out),
            Self::Cast => out.fill(x.values()),
            Self::Unary(function) => out.fill(x.values().map(|x| function.apply(x))),
            Self::Binary(function) => {
                for (index, (a, b)) in spread(x).zip(spread(nth(1))).enumerate() {
                    out.set(index, function.apply(a, b)?);
                }
            }
            Self::Select => {
                let choices = spread(x).zip(spread(nth(1)).zip(spread(nth(2))));
                out.fill(
                    choices.map(|(condition, (a, b))| if condition.is_true() { a } else { b }),
                );
            }
            Self::Reduce(reduce) => lines::reduce(reduce, x, &mut out),
            Self::Softmax { logarithm } => lines::softmax(logarithm, x, &mut out),
            Self::Gather => lines::gather(x, nth(1), &mut out)?,
            Self::Convolve { window, groups, axis } => {
                products::convolve((window, groups, axis), x, nth(1), operand(2), &mut out);
            }
            Self::Pool { window, average } => products::pool(window, average, x, &mut out),
            Self::MatMul => products::multiply(x, nth(1), &mut out),
        }
        Ok(())
    }
}

impl Scalar {
    /// As an index, which may count from the end, into an axis of `len` entries.
    #[inline]
    pub fn index(self, len: usize) -> Result<usize, Fault> {
        let index = self.whole() + if self.whole() < 0 { len as i128 } else { 0 };
        usize::try_from(index).ok().filter(|&index| index < len).ok_or(Fault::Index(len))
    }
}

impl Output<'_> {
    #[inline(always)]
    fn set(&mut self, index: usize, value: Scalar) {
        self.dtype.write(self.bytes, index, value);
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
        self.bytes[to * size..][..count * size]
            .copy_from_slice(&source.bytes[from * size..][..count * size]);
    }
}

fn concat<'a>(axis: usize, parts: impl Iterator<Item = View<'a>>, out: &mut Output) {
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
