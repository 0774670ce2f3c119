//! Tidying the list of nodes.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, HashSet};

use cloister_graph::{Error, Model};

use super::Draft;

/// Orders the nodes so that each can run, moving none that need not move.
pub(super) fn sort(model: &mut Model) -> Result<(), Error> {
    let nodes = &model.nodes;
    let outputs =
        nodes.iter().enumerate().flat_map(|(i, node)| node.outputs.iter().map(move |n| (n, i)));
    let producers: HashMap<&String, usize> = outputs.filter(|(name, _)| !name.is_empty()).collect();
    let (mut waiting, mut users) = (vec![0; nodes.len()], vec![Vec::new(); nodes.len()]);
    for (index, node) in nodes.iter().enumerate() {
        for &producer in node.inputs.iter().filter_map(|name| producers.get(name)) {
            waiting[index] += 1;
            users[producer].push(index);
        }
    }
    let mut ready: BinaryHeap<_> =
        (0..nodes.len()).filter(|&i| waiting[i] == 0).map(Reverse).collect();
    let mut order = Vec::new();
    while let Some(Reverse(index)) = ready.pop() {
        order.push(index);
        for &user in &users[index] {
            waiting[user] -= 1;
            if waiting[user] == 0 {
                ready.push(Reverse(user));
            }
        }
    }
    if let Some(stuck) = waiting.iter().position(|&count| count > 0) {
        return Err(Error::Malformed(format!(
            "node {:?} depends on a cycle",
            nodes[stuck].label()
        )));
    }
    model.nodes = order.into_iter().map(|index| std::mem::take(&mut model.nodes[index])).collect();
    Ok(())
}

/// PyTorch exports equal weights once, with an Identity node for each further use.
pub(super) fn alias_weights(Draft { model, weights }: &mut Draft) {
    model.nodes.retain(|node| {
        let ([input], [output]) = (&node.inputs[..], &node.outputs[..]) else { return true };
        let alias = weights.get(input).filter(|_| node.operator == "Identity").cloned();
        alias.map(|weight| weights.insert(output.clone(), weight)).is_none()
    });
}

/// Drops the nodes that no output depends on.
pub(super) fn prune(model: &mut Model) {
    let mut needed: HashSet<String> = model.outputs.iter().map(|port| port.name.clone()).collect();
    model.nodes.reverse();
    model.nodes.retain(|node| {
        let is_needed = node.outputs.iter().any(|name| !name.is_empty() && needed.contains(name));
        if is_needed {
            needed.extend(node.inputs.iter().cloned());
        }
        is_needed
    });
    model.nodes.reverse();
}
