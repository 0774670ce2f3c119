//! The optimizer's actions. A parameter is updated once its gradient is complete and nothing else
//! will read it.

use std::collections::HashMap;

use cloister_graph::{Binary, Op, ValueId};

use super::schedule::Timing;
use super::{Builder, Task, Tile};
use crate::network::Network;

/// The parameters that are still to be updated, by the value after which that can happen.
pub(super) struct Updates(HashMap<ValueId, Vec<usize>>);

impl Updates {
    pub fn of(network: &Network) -> Self {
        let mut last =
            Vec::from_iter(network.parameters.iter().map(|it| it.terms.iter().copied().max()));
        for (id, value) in network.graph.values().iter().enumerate().skip(network.seed.0) {
            // A product may read a view in place.
            let near = value.operands().iter().flat_map(|&x| match network.graph[x].op() {
                Some(Op::View { .. }) => [x, network.operand(x, 0)],
                _ => [x; 2],
            });
            for parameter in
                near.filter(|_| network.is_used[id]).filter_map(|x| network.parameter(x))
            {
                last[parameter] = last[parameter].map(|last| last.max(ValueId(id)));
            }
        }
        let mut due = HashMap::<_, Vec<_>>::new();
        for (parameter, last) in last.into_iter().enumerate() {
            if let Some(last) = last {
                due.entry(last).or_default().push(parameter);
            }
        }
        Self(due)
    }
}

impl Builder<'_> {
    /// Updates one shard at once, if the value `id` is all of its gradient and its last use. The
    /// gradient of a large matrix then never exists as a whole.
    pub(super) fn update_early(&mut self, id: ValueId, shard: usize, gradient: Tile) {
        let is_only_term = |&it: &usize| self.network.parameters[it].terms == [id];
        let Some(due) = self.updates.0.get_mut(&id) else { return };
        let Some(at) = due.iter().position(is_only_term) else { return };
        let parameter = due[at];
        if shard + 1 == self.persistent.shards[parameter].len() {
            due.remove(at);
        }
        self.update(parameter, shard, gradient);
    }

    pub(super) fn update_after(&mut self, id: ValueId) {
        for parameter in self.updates.0.remove(&id).unwrap_or_default() {
            let terms = self.network.parameters[parameter].terms.iter();
            let terms = Vec::from_iter(terms.map(|&term| self.tensor(term).tiles));
            for (index, shard) in self.persistent.shards[parameter].iter().enumerate() {
                let gradient = terms.iter().map(|tiles| tiles[index]).reduce(|sum, term| {
                    let (next, task) = (self.tile(shard.len), Task::Zip(Binary::Add, [false; 2]));
                    self.schedule.once(Timing::AfterSums, task, &[next], &[sum, term]);
                    next
                });
                self.update(parameter, index, gradient.expect("it has a term"));
            }
        }
    }

    fn update(&mut self, parameter: usize, shard: usize, gradient: Tile) {
        if self.settings.clip.is_some() {
            self.schedule.once(Timing::AfterSums, Task::Norm(parameter, shard), &[], &[gradient]);
        }
        let tiles = &self.persistent.shards[parameter][shard].tiles;
        self.schedule.once(
            Timing::Update,
            Task::OptimizerStep(parameter, shard),
            tiles,
            &[gradient],
        );
    }
}
