//! Which layers LoRA adapts: those that multiply each token with a matrix, but for a language
//! model's last. The dense layers after them are a classifier's head, and are trained in full.

use std::collections::HashSet;

use cloister_graph::{Attachment, Graph, LowRank, Model, Op, PANEL, ValueId};

use super::freezing::Choice;
use super::parameters::{self, Parameter, ParameterKind};
use super::support::is_dense;
use crate::{Error, Settings};

/// Indices of parameters: a frozen matrix, and the factors `A` and `B` of its update.
pub(crate) struct AdaptedLayer {
    pub matrix: usize,
    pub factors: [usize; 2],
}

pub(super) fn add(
    graph: Graph,
    (model, settings): (&Model, &Settings),
    parameters: &mut Vec<Parameter>,
    choices: &[Choice],
) -> Result<(Graph, Vec<AdaptedLayer>), Error> {
    let (rank, alpha) = settings.low_rank().expect("the run has LoRA");
    let (uses, output) = (parameters::uses(&graph), graph.origin(graph.outputs()[0]));
    let is_by_token = |layer: ValueId| match graph[layer].op() {
        Some(Op::Linear) => layer != output,
        _ => is_dense(&graph, layer) && graph[layer].shape[0] > 1,
    };
    let last = uses.iter().map(|it| it.1).filter(|&layer| is_by_token(layer)).max();
    let is_head = |layer: ValueId| {
        Some(layer) > last && is_dense(&graph, layer) && graph[layer].op() != Some(&Op::Linear)
    };
    let sections = |test: &dyn Fn(ValueId, usize) -> bool| -> HashSet<usize> {
        uses.iter().filter(|&&(_, layer, at)| test(layer, at)).map(|it| it.0).collect()
    };
    // A matrix with any other use, such as a look-up, would change there too once it is merged.
    let unsuited = sections(&|layer, at| at != 1 || !is_by_token(layer));
    let head = sections(&|layer, at| at > 0 && is_head(layer));

    let mut lora =
        LowRank { rank, scale: (alpha / rank as f64) as f32, sections: Default::default() };
    let (mut adapters, first) = (Vec::new(), parameters::constants(model).len());
    let mut floats = 0;
    for (matrix, choice) in choices.iter().enumerate() {
        let Parameter { section, outputs, depth, is_trainable, .. } = parameters[matrix];
        parameters[matrix].is_trainable &= head.contains(&section) && !choice.is_frozen;
        if !is_trainable || !choice.is_chosen || unsuited.contains(&section) {
            continue;
        }
        let own = first + 2 * adapters.len();
        lora.sections.insert(section, own);
        adapters.push(AdaptedLayer { matrix, factors: [parameters.len(), parameters.len() + 1] });
        parameters.extend([factor(own, rank, depth), factor(own + 1, outputs, rank)]);
        floats += (rank * (outputs + depth)) as u64;
    }
    if adapters.is_empty() {
        return Err(Error::Unfit(
            "--lora adapts the dense layers that a transformer applies to each token, and none is \
             left to train; leave out --lora, --freeze or --train-only"
                .into(),
        ));
    } else if 4 * floats > Attachment::MAX_BYTES {
        let limit = Attachment::MAX_BYTES >> 20;
        return Err(Error::Unfit(format!("the adapter would take over {limit} MiB; lower --lora")));
    }
    Ok((graph.with_adapters(&lora)?, adapters))
}

fn factor(section: usize, outputs: usize, depth: usize) -> Parameter {
    Parameter {
        section,
        kind: ParameterKind::Panels,
        outputs,
        depth,
        bytes: 4 * outputs.next_multiple_of(PANEL) * depth,
        is_trainable: true,
        decays: true,
        terms: Vec::new(),
    }
}
