//! Applies `--freeze` and `--train-only`.

use std::collections::{BTreeMap, HashMap};

use cloister_graph::{Binary, Graph, Model, Op, Unary};
use wildmatch::WildMatch;

use super::parameters::{self, Parameter};
use crate::{Error, Settings};

/// The most layers that an error lists.
const LISTED: usize = 300;

/// What the settings say about one parameter.
#[derive(Clone, Copy, Default)]
pub(super) struct Choice {
    /// Whether `--freeze` names it.
    pub is_frozen: bool,
    /// Whether it is left after both flags.
    pub is_chosen: bool,
}

/// A layer is a node with weights. A pattern can match its name, that of any of its parameters, or
/// that of its module in PyTorch, since an exporter renames the weights that it has folded.
pub(super) fn choose(
    graph: &Graph,
    model: &Model,
    parameters: &[Parameter],
    settings: &Settings,
) -> Result<Vec<Choice>, Error> {
    let constants = parameters::constants(model);
    let trainable = parameters.iter().zip(0..).filter(|(parameter, _)| parameter.is_trainable);
    let indices: HashMap<usize, usize> = trainable.map(|(it, index)| (it.section, index)).collect();
    let mut layers = BTreeMap::<usize, Vec<usize>>::new();
    for (section, user, _) in parameters::uses(graph) {
        if let Some(&index) = indices.get(&section) {
            layers.entry(super::node(graph, user)).or_default().push(index);
        }
    }
    let by_module = !is_plainly_convolutional(graph);
    let modules = layers.keys().map(|&node| model.nodes[node].module().filter(|_| by_module));
    let modules = Vec::from_iter(modules);
    let names = Vec::from_iter(layers.iter().zip(&modules).map(|((&node, own), module)| {
        let weights = own.iter().map(|&index| &constants[parameters[index].section].name[..]);
        Vec::from_iter(
            [model.nodes[node].label()].into_iter().chain(weights).chain(module.as_deref()),
        )
    }));
    let (frozen, chosen) =
        (matching(&names, &settings.freeze)?, matching(&names, &settings.train_only)?);
    let mut choices = vec![Choice::default(); parameters.len()];
    for (layer, own) in layers.values().enumerate() {
        for &index in own {
            choices[index].is_frozen |= frozen[layer];
            choices[index].is_chosen |= chosen[layer] || settings.train_only.is_empty();
        }
    }
    choices.iter_mut().for_each(|choice| choice.is_chosen &= !choice.is_frozen);
    Ok(choices)
}

/// Whether it has only convolutions, dense layers on one row, and the simplest activations. Stored
/// checkpoints of such networks have the layers that match by the first two kinds of name alone.
fn is_plainly_convolutional(graph: &Graph) -> bool {
    let shared = graph.shared();
    graph.values().iter().zip(&shared).all(|(value, &is_shared)| match value.op() {
        _ if is_shared => true,
        Some(Op::Conv { .. }) => value.shape[0] == 1,
        Some(Op::Unary(it)) => {
            it.is_piecewise_linear() || matches!(it, Unary::Sigmoid | Unary::Tanh)
        }
        Some(Op::Binary(Binary::Mul)) => value.operands().iter().any(|x| shared[x.0]),
        op => !matches!(op, Some(Op::Linear | Op::MatMul | Op::Gather | Op::View { .. })),
    })
}

/// Whether each layer matches any of `patterns`. A pattern that matches no layer is an error.
fn matching(layers: &[Vec<&str>], patterns: &[String]) -> Result<Vec<bool>, Error> {
    let mut found = vec![false; layers.len()];
    for pattern in patterns {
        let forms = ["", "/*", ".*"]
            .map(|rest| WildMatch::new(&format!("{}{rest}", pattern.trim_matches('/'))));
        let fits =
            |name: &&str| forms.iter().any(|form| form.matches(name.trim_start_matches('/')));
        let hits: Vec<usize> =
            (0..layers.len()).filter(|&index| layers[index].iter().any(fits)).collect();
        if hits.is_empty() {
            let known = layers.iter().filter_map(|names| names.first_chunk());
            let known: Vec<_> =
                known.take(LISTED).map(|[node, weights]| format!("{node} ({weights})")).collect();
            return Err(Error::Unfit(format!(
                "{pattern:?} names no layer with weights; there are:\n  {}",
                known.join("\n  ")
            )));
        }
        hits.into_iter().for_each(|index| found[index] = true);
    }
    Ok(found)
}
