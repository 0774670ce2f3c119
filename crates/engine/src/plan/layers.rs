//! A plan as people see it.

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};

use super::{Outline, Plan};
use crate::Bytes;
use crate::step::{Step, Task};

/// What a plan does for one of the model's nodes, with all that is fused into it.
#[derive(Default)]
pub struct Layer {
    pub name: String,
    pub operator: String,
    /// If there is a choice, or several nodes run as one.
    pub algorithm: Option<&'static str>,
    /// The most working memory in use while it runs.
    pub live: Bytes,
    pub sublayers: usize,
    pub bands: usize,
    /// The multiplications and additions of its products, as the direct algorithm has them.
    pub operations: f64,
    pub steps: Vec<usize>,
}

/// Bytes of the working memory that are in use during some steps.
pub struct Span {
    pub bytes: Range<usize>,
    pub steps: RangeInclusive<usize>,
    /// Scratch and weights in passing, rather than a tensor.
    pub is_scratch: bool,
}

impl Outline {
    /// In the model's order.
    pub fn layers(&self, plan: &Plan) -> Vec<Layer> {
        let mut layers = BTreeMap::new();
        for (index, ((step, placement), live)) in plan.steps.iter().zip(plan.live()).enumerate() {
            let layer = layers.entry(step.node.unwrap_or(usize::MAX)).or_insert_with(|| {
                let (name, operator) = self.names(step.node);
                Layer { name, operator, ..Layer::default() }
            });
            let cut = &placement.cut;
            layer.algorithm = algorithm(step, cut.winograd.is_some()).or(layer.algorithm);
            layer.live = layer.live.max(Bytes(live));
            layer.sublayers = layer.sublayers.max(cut.count * cut.share.count);
            layer.bands = layer.bands.max(step.bands);
            layer.operations += step.task.operations();
            layer.steps.push(index);
        }
        layers.into_values().collect()
    }
}

fn algorithm(step: &Step, is_winograd: bool) -> Option<&'static str> {
    Some(match &step.task {
        Task::Product(_) if is_winograd => "winograd",
        Task::Product(product) if product.is_integer => "integer",
        Task::Product(product) if product.layer.is_depthwise() => "depthwise",
        Task::Product(_) => "direct",
        Task::Attend { .. } => "attention",
        Task::Normalize { .. } => "normalize",
        _ => return None,
    })
}

impl Plan {
    pub fn spans(&self) -> impl Iterator<Item = Span> {
        let tensors = self.buffers.iter().map(|&(offset, buffer)| Span {
            bytes: offset..offset + buffer.len,
            steps: buffer.first..=buffer.last,
            is_scratch: false,
        });
        let rooms = self.steps.iter().enumerate().map(|(step, (_, placement))| Span {
            bytes: placement.room.clone(),
            steps: step..=step,
            is_scratch: true,
        });
        tensors.chain(rooms).filter(|span| !span.bytes.is_empty())
    }

    /// The bytes in use at each step.
    pub fn live(&self) -> Vec<usize> {
        let tensors =
            super::lifetimes::live(self.buffers.iter().map(|(_, buffer)| buffer), self.steps.len());
        tensors
            .iter()
            .zip(&self.steps)
            .map(|(live, (_, placement))| live + placement.room.len())
            .collect()
    }
}
