//! Lists everything in a model that cannot be trained, so that its owner can mend all of it at once.

use cloister_graph::{Model, Node};

use crate::Error;

const MAX_LINES: usize = 40;

#[derive(Default)]
pub(super) struct Refusals<'a> {
    /// For each operator and problem: the first such node, and the number of others.
    groups: Vec<(&'a Node, &'static str, usize)>,
    last: Option<usize>,
}

impl<'a> Refusals<'a> {
    /// A node may consist of several primitives. Only its first problem counts.
    pub fn add(&mut self, model: &'a Model, index: usize, problem: &'static str) {
        let node = &model.nodes[index];
        if self.last.replace(index) == Some(index) {
            return;
        }
        let is_alike =
            |own: &(&Node, &str, usize)| own.0.operator == node.operator && own.1 == problem;
        match self.groups.iter().position(is_alike) {
            Some(known) => self.groups[known].2 += 1,
            None => self.groups.push((node, problem, 0)),
        }
    }

    pub fn into_result(self) -> Result<(), Error> {
        let lines = self.groups.iter().take(MAX_LINES).map(|&(node, problem, others)| {
            let more = if others > 0 { format!(" and {others} more") } else { String::new() };
            format!(
                "node {:?} ({}){more} cannot be trained: {problem}",
                node.label(),
                node.operator
            )
        });
        let rest = (self.groups.len() > MAX_LINES).then(|| "and others".into());
        let lines = Vec::from_iter(lines.chain(rest));
        if lines.is_empty() { Ok(()) } else { Err(Error::Unfit(lines.join("\n"))) }
    }
}
