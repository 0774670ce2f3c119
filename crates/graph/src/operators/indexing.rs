use super::{Call, Operator};
use crate::builder::Built;

pub(super) const OPERATORS: &[Operator] = &[("Gather", gather, "")];

fn gather(c: &mut Call) -> Built {
    let [x, indices] = c.inputs()?;
    let axis = c.axis(x, 0)?;
    c.gather(x, axis, indices)
}
