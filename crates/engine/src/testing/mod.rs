//! Models and checks for tests, also for those of the crates that run plans.
#![allow(missing_docs)]

pub mod language;
pub mod models;
pub mod random;

use std::slice::from_ref;

use cloister_graph::{Layout, Scalar, Tensor, View};
pub use models::{ModelBuilder, Rng};

use crate::{Bytes, Error, Model, Plan, Runner};

pub const AMPLE: Bytes = Bytes(1 << 30);

pub fn plan(model: &Model, input: &Tensor, budget: Bytes) -> Result<Plan, Error> {
    model.outline().plan(&[input.shape().to_vec()], budget, (crate::Isa::best(), 1))
}

pub fn minimum(model: &Model, input: &Tensor) -> Bytes {
    model.outline().minimum(&[input.shape().to_vec()]).unwrap().budget
}

pub fn run(runner: &mut Runner, model: &Model, input: &Tensor) -> Vec<Tensor> {
    runner.run(model, from_ref(input)).unwrap().iter().map(View::to_tensor).collect()
}

#[track_caller]
pub fn assert_close(found: &[Tensor], expected: &[Tensor]) {
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.iter().zip(expected) {
        assert_eq!(found.shape(), expected.shape());
        let values = |tensor: &Tensor| tensor.view().values().map(Scalar::real).collect::<Vec<_>>();
        let (found, expected) = (values(found), values(expected));
        let tolerance = 1e-4 * expected.iter().fold(0.1_f64, |most, value| most.max(value.abs()));
        for (found, expected) in found.into_iter().zip(expected) {
            assert!((found - expected).abs() <= tolerance, "{found} is not {expected}");
        }
    }
}

/// One layer with 4 MB of weights, and 1 MB in each panel.
pub fn wide(seed: u64) -> ModelBuilder {
    let mut sketch = ModelBuilder::new(Rng(seed), &[1, 16_400]);
    let weights = sketch.weight(&[16_400, 60], 0.01, Layout::Panels(1));
    let product = sketch.node("MatMul", &["x", &weights], &[]);
    sketch.output(&product);
    sketch
}
