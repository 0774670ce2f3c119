//! Lists everything in a model that cannot be trained, so that its owner can mend all of it at once.

use std::collections::BTreeMap;

use cloister_graph::{Model, Node};

use crate::Error;

const MAX_LINES: usize = 40;

/// The problem of each node, by its position in the model.
#[derive(Default)]
pub(super) struct Refusals(BTreeMap<usize, &'static str>);

impl Refusals {
    /// A node may consist of several primitives. Only its first problem counts.
    pub fn add(&mut self, node: usize, problem: &'static str) {
        self.0.entry(node).or_insert(problem);
    }

    pub fn into_result(self, model: &Model) -> Result<(), Error> {
        // For each operator and problem: the first such node, and the number of others.
        let mut groups: Vec<(&Node, &str, usize)> = Vec::new();
        for (index, problem) in self.0 {
            let node = &model.nodes[index];
            match groups.iter_mut().find(|it| it.0.operator == node.operator && it.1 == problem) {
                Some(known) => known.2 += 1,
                None => groups.push((node, problem, 0)),
            }
        }
        let lines = groups.iter().take(MAX_LINES).map(|&(node, problem, others)| {
            let more = if others > 0 { format!(" and {others} more") } else { String::new() };
            format!(
                "node {:?} ({}){more} cannot be trained: {problem}",
                node.label(),
                node.operator
            )
        });
        let rest = (groups.len() > MAX_LINES).then(|| "and others".into());
        let lines = Vec::from_iter(lines.chain(rest));
        if lines.is_empty() { Ok(()) } else { Err(Error::Unfit(lines.join("\n"))) }
    }
}
