//! Operator fusion: recognising functions that exporters write as several operators.

use super::{Builder, Built};
use crate::{Binary, DType, Op, Scalar, Unary, ValueId};

/// The arguments at which a formula is compared with a known function.
const PROBES: [f64; 8] = [-4.0, -1.7, -0.6, 0.1, 0.9, 2.3, 6.0, 1000.0];
/// The most operations and operands in such a formula.
const FORMULA_LEN: usize = 24;

impl Builder {
    /// A cheaper way to compute `function` of `a` and `b`, if there is one.
    pub(super) fn fuse(&mut self, function: Binary, a: ValueId, b: ValueId) -> Option<Built> {
        if function == Binary::Sub
            && let Some([sums, scales]) = self.rounded_product(a, b)
        {
            let shape = self.shape(a);
            return Some(self.compute(Op::RoundedProduct, &[sums, scales], DType::Int32, shape));
        }
        if !self.dtype(a).is_float() {
            return None;
        }
        match function {
            Binary::Pow if self.number(b) == Some(2.0) && self.rank(b) <= self.rank(a) => {
                Some(self.binary(Binary::Mul, a, a))
            }
            Binary::Mul => {
                let found = self.gate(a, b).or_else(|| self.gate(b, a)).or_else(|| self.gelu(a, b));
                found.map(|(function, x)| self.unary(function, x))
            }
            _ => None,
        }
    }

    /// The operands of [`Op::RoundedProduct`], if `a - b` is that. ONNX rounds halves to even, so
    /// rounding `p` away from zero is spelled `int(p + p) - int(p)`.
    fn rounded_product(&self, a: ValueId, b: ValueId) -> Option<[ValueId; 2]> {
        let operands = |x: ValueId, op: Op, dtype: DType| {
            let value = &self.values[x.0];
            (value.op() == Some(&op) && value.dtype == dtype).then(|| value.operands())
        };
        let doubled = operands(a, Op::Cast, DType::Int32)?[0];
        let product = operands(b, Op::Cast, DType::Int32)?[0];
        let terms = operands(doubled, Op::Binary(Binary::Add), DType::Float64)?;
        let factors = operands(product, Op::Binary(Binary::Mul), DType::Float64)?;
        let (sums, scales) = (operands(factors[0], Op::Cast, DType::Float64)?[0], factors[1]);
        let fits = self.dtype(sums) == DType::Int32
            && self.shape(sums) == self.shape(product)
            && self.rank(scales) <= 1;
        (fits && terms == [product; 2]).then_some([sums, scales])
    }

    /// Recognises `x * factor` as SiLU or hard swish, and returns that function with its argument.
    fn gate(&self, x: ValueId, factor: ValueId) -> Option<(Unary, ValueId)> {
        let factor = Some(&self.values[factor.0]).filter(|factor| factor.operands() == [x])?;
        match *factor.op()? {
            Op::Unary(Unary::Sigmoid) => Some((Unary::Silu, x)),
            Op::Unary(Unary::HardSigmoid { alpha, beta: 0.5 }) if alpha == 1.0 / 6.0 => {
                Some((Unary::HardSwish, x))
            }
            _ => None,
        }
    }

    /// Each exporter orders GELU's factors and writes its constants in its own way, so the
    /// product is recognised by its values. Only smooth formulas qualify, for which a few suffice.
    fn gelu(&self, a: ValueId, b: ValueId) -> Option<(Unary, ValueId)> {
        let factors = [a, b].map(|x| match &self.values[x.0] {
            product if product.op() == Some(&Op::Binary(Binary::Mul)) => product.operands(),
            _ => &[],
        });
        let rank = self.rank(a).max(self.rank(b));
        let mut arguments = [a, b].into_iter().chain(factors.concat());
        arguments.find_map(|x| {
            let is = |function: &Unary| {
                PROBES.iter().all(|&at| {
                    let mut steps = FORMULA_LEN;
                    let mut factor = |factor| self.formula(factor, (x, at), &mut steps);
                    let (a, b, expected) = (factor(a), factor(b), function.apply(at.into()).real());
                    a.zip(b).is_some_and(|(a, b)| (a * b - expected).abs() < 2e-7 * at.abs())
                })
            };
            let known = [false, true].map(|approximate| Unary::Gelu { approximate });
            known.into_iter().find(is).filter(|_| self.rank(x) == rank).map(|found| (found, x))
        })
    }

    /// Evaluates `value` with `x` set to `at`, if it is a smooth function of `x` alone.
    fn formula(&self, value: ValueId, (x, at): (ValueId, f64), steps: &mut usize) -> Option<f64> {
        use Binary::{Add, Div, Mul, Pow, Sub};
        *steps = steps.checked_sub(1)?;
        let operands = self.values[value.0].operands();
        let mut operand =
            |index: usize| self.formula(operands[index], (x, at), steps).map(Scalar::Float);
        match self.values[value.0].op() {
            _ if value == x => Some(at),
            Some(Op::Unary(f @ (Unary::Erf | Unary::Tanh | Unary::Neg))) => {
                Some(f.apply(operand(0)?).real())
            }
            Some(Op::Binary(f @ (Add | Sub | Mul | Div | Pow))) => {
                f.apply(operand(0)?, operand(1)?).ok().map(Scalar::real)
            }
            _ => self.number(value),
        }
    }
}
