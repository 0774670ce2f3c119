//! A classifier's scores as its best labels.

use cloister_graph::{Scalar, View};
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
pub fn top_five(outputs: &[View], labels: &[String]) -> Option<Vec<Vec<Class>>> {
    outputs.iter().find_map(|output| {
        let [batch, ref rest @ ..] = *output.shape else { return None };
        let classes: usize = rest.iter().product();
        let is_scores = output.dtype.is_float() && classes > 1 && rest.contains(&classes);
        let row = |item: usize| (0..classes).map(move |class| output.get(item * classes + class));
        (is_scores && (labels.is_empty() || labels.len() == classes)).then(|| {
            (0..batch).map(|item| best(row(item).map(Scalar::real).collect(), labels)).collect()
        })
    })
}

fn best(mut scores: Vec<f64>, labels: &[String]) -> Vec<Class> {
    // Quantized probabilities add up only roughly.
    let sum: f64 = scores.iter().sum();
    if scores.iter().any(|&score| score < 0.0) || !(0.9..1.05).contains(&sum) {
        let most = scores.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let sum: f64 = scores.iter().map(|score| (score - most).exp()).sum();
        scores.iter_mut().for_each(|score| *score = (*score - most).exp() / sum);
    }
    let mut order: Vec<usize> = (0..scores.len()).collect();
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let class = |index: usize| Class {
        index,
        label: labels.get(index).cloned().unwrap_or_else(|| format!("class {index}")),
        probability: scores[index],
    };
    order.into_iter().take(TOP).map(class).collect()
}
