//! What training needs beyond the kernels of inference.
//!
//! Each sum has an order that depends on shapes alone, and each kernel gives the same bits on every
//! instruction set. A change to either is a new version of the training state's arithmetic.

mod channels;
mod elements;
mod grouped;
mod optimizer;
mod pooling;
mod products;

pub use channels::{BatchNorm, PlaneSums, plane_statistics, scale_and_shift};
pub use elements::{PiecewiseLinear, RangeCopy};
pub use optimizer::OptimizerStep;

/// Sixteen channels of one pixel.
pub type Block = [f32; crate::LANES];

#[inline(always)]
fn lanes(mut lane: impl FnMut(usize) -> f32) -> Block {
    let mut block = [0.0; crate::LANES];
    for (index, value) in block.iter_mut().enumerate() {
        *value = lane(index);
    }
    block
}
