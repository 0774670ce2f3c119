//! Matrix multiplication.

use super::{Call, Operator};
use crate::builder::Built;
use crate::error::ensure;
use crate::{Binary, ValueId};

pub(super) const OPERATORS: &[Operator] = &[
    ("Einsum", super::einsum::einsum, "no label twice in one input"),
    ("Gemm", gemm, ""),
    ("MatMul", matmul, ""),
];

fn matmul(c: &mut Call) -> Built {
    let [a, b] = c.inputs()?;
    c.matmul(a, b)
}

fn gemm(c: &mut Call) -> Built {
    let [a, b] = c.inputs()?;
    gemm_of(c, [a, b], c.optional(2))
}

pub(super) fn gemm_of(c: &mut Call, [mut a, b]: [ValueId; 2], addend: Option<ValueId>) -> Built {
    // Opsets before 7 need this attribute to broadcast; later ones always do.
    c.attribute("broadcast");
    let mut order: Vec<usize> = (0..c.rank(a)).collect();
    if let (true, [.., rows, columns]) = (c.flag("transA", false)?, &mut order[..]) {
        std::mem::swap(rows, columns);
        a = c.transpose(a, &order)?;
    }
    let axis = usize::from(!c.flag("transB", false)?);
    let (alpha, beta) = (c.float_or("alpha", 1.0)?, c.float_or("beta", 1.0)?);
    let scale =
        |c: &mut Call, x, by| if by == 1.0 { Ok(x) } else { c.with_scalar(Binary::Mul, x, by) };
    let product = c.linear(a, (b, axis))?;
    let product = scale(c, product, alpha)?;
    let Some(addend) = addend.filter(|_| beta != 0.0) else { return Ok(product) };
    let addend = scale(c, addend, beta)?;
    let sum = c.binary(Binary::Add, product, addend)?;
    ensure!(c.shape(sum) == c.shape(product), "its third input is larger than the product");
    Ok(sum)
}
