//! Folding batch normalisation into the convolution before it.

use std::collections::HashMap;

use cloister_graph::{Attribute, DType, Node, Scalar, Tensor};

use super::ImportedModel;
use crate::Error;

/// Folds each exact match of the pattern. Other nodes are left to be run or refused as they are.
pub(super) fn fold(imported: &mut ImportedModel) -> Result<(), Error> {
    let mut uses: HashMap<String, usize> = HashMap::new();
    let outputs = imported.model.outputs.iter().map(|port| &port.name);
    for name in imported.model.nodes.iter().flat_map(|node| &node.inputs).chain(outputs) {
        *uses.entry(name.clone()).or_default() += 1;
    }
    let mut kept: Vec<Node> = Vec::new();
    let mut convolutions: HashMap<String, usize> = HashMap::new();
    for node in std::mem::take(&mut imported.model.nodes) {
        let before = node.inputs.first().filter(|&name| uses[name] == 1);
        if node.operator == "BatchNormalization"
            && let Some(&position) = before.and_then(|name| convolutions.get(name))
            && merge(imported, &mut kept[position], &node)?
        {
            continue;
        }
        if let ("Conv", [output]) = (&node.operator[..], &node.outputs[..]) {
            convolutions.insert(output.clone(), kept.len());
        }
        kept.push(node);
    }
    imported.model.nodes = kept;
    Ok(())
}

fn merge(imported: &mut ImportedModel, convolution: &mut Node, norm: &Node) -> Result<bool, Error> {
    let float = |name: &String| imported.weights.get(name).filter(|w| w.dtype == DType::Float32);
    let filters = convolution.inputs.get(1).and_then(float);
    let Some(filters) = filters.filter(|w| w.shape.len() > 2 && w.byte_len() > 0).cloned() else {
        return Ok(false);
    };
    let mut epsilon = 1e-5;
    for (name, value) in &norm.attributes {
        match (&name[..], value) {
            ("epsilon", &Attribute::Float(value)) => epsilon = value,
            ("momentum", _) | ("training_mode", Attribute::Int(0)) => {}
            _ => return Ok(false),
        }
    }
    if norm.inputs.len() != 5 || norm.outputs.len() != 1 {
        return Ok(false);
    }
    let channels = filters.shape[0];
    let bias = convolution.inputs.get(2).filter(|name| !name.is_empty());
    let mut vectors: Vec<Vec<f64>> = Vec::new();
    for name in norm.inputs[1..].iter().chain(bias) {
        let Some(vector) = float(name).filter(|w| w.shape == [channels]) else { return Ok(false) };
        vectors.push(vector.tensor()?.view().values().map(Scalar::real).collect());
    }
    vectors.resize(5, vec![0.0; channels]);
    let [gamma, beta, mean, variance, bias] = &vectors[..] else { unreachable!("resized above") };

    let scale = (0..channels).map(|c| gamma[c] / (variance[c] + f64::from(epsilon)).sqrt());
    let scale: Vec<f64> = scale.collect();
    let shift = (0..channels).map(|c| (bias[c] - mean[c]) * scale[c] + beta[c]);
    let shift = Tensor::from_values(DType::Float32, vec![channels], shift).expect("one for each");
    let base = convolution.inputs[1].clone();
    convolution.inputs.truncate(1);
    for weight in [filters.scaled(scale), shift.into()] {
        let name = imported.fresh_name(&base);
        imported.weights.insert(name.clone(), weight);
        convolution.inputs.push(name);
    }
    convolution.outputs.clone_from(&norm.outputs);
    Ok(true)
}
