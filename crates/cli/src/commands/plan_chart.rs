//! Draws a plan: steps run from left to right, and addresses in the pool from bottom to top.

use cloister_chart::{Axis, BLUE, Chart, ORANGE};
use cloister_engine::{Layer, Plan, Span};
use cloister_graph::Bytes;

/// The most layers that are named below the chart.
const MAX_NAMES: usize = 40;
/// Only this many characters at the end of a layer's name are shown there.
const MAX_NAME_LEN: usize = 28;

pub fn draw(name: &str, plan: &Plan, layers: &[Layer], budget: Bytes) -> String {
    let mut steps: Vec<_> = layers
        .iter()
        .flat_map(|layer| layer.steps.iter().map(move |&step| (step, layer)))
        .collect();
    steps.sort_by_key(|&(step, _)| step);
    let (x, y) = (Axis::linear(steps.len() as f64), Axis::linear(plan.working.0 as f64));
    let mut chart = Chart::new(1100.0, 440.0, x, y);
    chart.title(&format!(
        "{name} in {budget}: {} of working memory (drawn), {} of inputs, {} of resident weights, {} streamed",
        plan.working, plan.inputs, plan.resident, plan.streamed
    ));
    chart.legend(&[("tensors", BLUE), ("scratch space and streamed weights", ORANGE)]);
    chart.caption("Steps run from left to right. A layer in bands appears once for each band.");
    for byte in (0..=4).map(|quarter| plan.working.0 * quarter / 4) {
        chart.y_tick(byte as f64, &Bytes(byte).to_string());
    }
    for Span { bytes, steps: live, is_scratch } in plan.spans() {
        chart.area(
            *live.start() as f64..(live.end() + 1) as f64,
            bytes.start as f64..bytes.end as f64,
            if is_scratch { ORANGE } else { BLUE },
            &format!("{}: {}", steps[*live.start()].1.name, Bytes(bytes.len())),
        );
    }
    for &(step, layer) in steps.iter().step_by(steps.len().div_ceil(MAX_NAMES).max(1)) {
        let skipped = layer.name.chars().count().saturating_sub(MAX_NAME_LEN);
        chart.slanted_x_tick(step as f64, &String::from_iter(layer.name.chars().skip(skipped)));
    }
    chart.finish()
}
