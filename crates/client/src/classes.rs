//! A classifier's scores as its best labels.

use cloister_graph::{Scalar, View};
use cloister_serve::protocol::ModelParameters;
use serde::Serialize;

const TOP: usize = 5;

#[derive(Serialize)]
pub struct Class {
    pub index: usize,
    pub label: String,
    pub probability: f64,
}

/// For each item of the batch, the best five classes of the first output that has a score for
/// each label. With no labels, any scores will do, and classes are called by their numbers.
pub fn top_five(outputs: &[(&str, View)], model: &ModelParameters) -> Option<Vec<Vec<Class>>> {
    let labels = &model.labels;
    outputs.iter().find_map(|&(name, output)| {
        let [batch, ref rest @ ..] = *output.shape else { return None };
        let (classes, quantization) =
            (rest.iter().product::<usize>(), model.quantization.get(name));
        let is_scores = (output.dtype.is_float() || quantization.is_some())
            && classes > 1
            && rest.contains(&classes);
        let real = |value: Scalar| {
            quantization.map_or(value.real(), |q| {
                (value.real() - f64::from(q.zero_point)) * f64::from(q.scale)
            })
        };
        let row = |item: usize| {
            (0..classes).map(|class| real(output.get(item * classes + class))).collect()
        };
        (is_scores && (labels.is_empty() || labels.len() == classes)).then(|| {
            (0..batch).map(|item| best(row(item), quantization.is_some(), labels)).collect()
        })
    })
}

pub(crate) fn label(labels: &[String], index: usize) -> String {
    labels.get(index).cloned().unwrap_or_else(|| format!("class {index}"))
}

fn best(mut scores: Vec<f64>, is_quantized: bool, labels: &[String]) -> Vec<Class> {
    // Quantized probabilities lose all that is under half a step.
    let totals = if is_quantized { 0.0..1.5 } else { 0.99..1.01 };
    if scores.iter().any(|&score| score < 0.0) || !totals.contains(&scores.iter().sum::<f64>()) {
        let most = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let sum: f64 = scores.iter().map(|score| (score - most).exp()).sum();
        scores.iter_mut().for_each(|score| *score = (*score - most).exp() / sum);
    }
    let mut order: Vec<usize> = (0..scores.len()).collect();
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let class =
        |index: usize| Class { index, label: label(labels, index), probability: scores[index] };
    order.into_iter().take(TOP).map(class).collect()
}
