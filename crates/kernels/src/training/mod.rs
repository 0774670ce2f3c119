//! Kernels that only training needs: gradients, batch norm and optimizers.
//!
//! Every sum has an order that depends on shapes alone, and every kernel gives the same bits on
//! every instruction set. That is what makes a resumed run identical to an unbroken one. A change
//! to any result needs a new version of the checkpoint's arithmetic.

mod batch_norm;
mod convolution;
mod elementwise;
mod grouped;
mod lines;
mod matmul;
mod optimizer;
mod pooling;

pub use batch_norm::{BatchNorm, PlaneSums, plane_statistics};
pub use elementwise::{PiecewiseLinear, RangeCopy};
pub use lines::{Smooth, dot, exponentiate, largest, softmax, sum};
pub use matmul::{MatMul, MatrixOrder};
pub use optimizer::OptimizerStep;

pub use crate::simd::Block;

#[inline(always)]
fn lanes(mut lane: impl FnMut(usize) -> f32) -> Block {
    let mut block = [0.0; crate::LANES];
    for (index, value) in block.iter_mut().enumerate() {
        *value = lane(index);
    }
    block
}
