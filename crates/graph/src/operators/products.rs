use super::{Call, Operator};
use crate::Binary;
use crate::builder::Built;
use crate::error::ensure;

pub(super) const OPERATORS: &[Operator] = &[("Gemm", gemm, ""), ("MatMul", matmul, "")];

fn matmul(c: &mut Call) -> Built {
    let [a, b] = c.inputs()?;
    c.matmul(a, b)
}

fn gemm(c: &mut Call) -> Built {
    let [mut a, b] = c.inputs()?;
    ensure!(c.rank(a) == 2, "its input {:?} is not a matrix", c.shape(a));
    // Before opset 7, this allowed what is now always allowed.
    c.attribute("broadcast");
    if c.flag("transA", false)? {
        a = c.transpose(a, &[1, 0])?;
    }
    let axis = usize::from(!c.flag("transB", false)?);
    let (alpha, beta) = (c.float_or("alpha", 1.0)?, c.float_or("beta", 1.0)?);
    let scale =
        |c: &mut Call, x, by| if by == 1.0 { Ok(x) } else { c.with_scalar(Binary::Mul, x, by) };
    let product = c.linear(a, (b, axis))?;
    let product = scale(c, product, alpha)?;
    let Some(addend) = c.optional(2) else { return Ok(product) };
    let addend = scale(c, addend, beta)?;
    let sum = c.binary(Binary::Add, product, addend)?;
    ensure!(c.shape(sum) == c.shape(product), "its third input is larger than the product");
    Ok(sum)
}
