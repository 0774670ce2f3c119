//! One pass over a batch, as a list of actions on tiles.
//!
//! A batch is split into *micro-batches* of a few examples, and large weights into *shards* of a
//! few output channels. A *tile* is one micro-batch of a value of the graph, or one shard. Each
//! value becomes a few actions: `layers` has those for images, `products` those with matrices and
//! tables, and `values` all others. `schedule` puts them in order.

mod action;
mod layers;
mod loss;
mod persistent;
mod products;
mod schedule;
mod tensors;
mod update;
mod values;

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use cloister_graph::{Op, Source, ValueId};
use cloister_kernels::{ImageLayout, LANES};

pub(crate) use self::action::{
    Action, Columns, Exchange, MAX_OPERANDS, Movement, StackedMatrices, Task,
};
pub(crate) use self::loss::{SCORE_LEN, TOKEN_STATS_LEN};
pub(crate) use self::persistent::{PersistentTiles, Shard};
use self::schedule::Schedule;
use self::tensors::Tensor;
use crate::loader::DataLoader;
use crate::network::{Inputs, Network, flat};
use crate::{Error, Settings, Worker};

/// The target size of a tile in floats. A tile is larger only if one example or one block of
/// channels is.
const TILE_LEN: usize = 256 << 10;
/// The same for the activations of a network without convolutions, whose products need many rows.
const ROWS_TILE_LEN: usize = 4 * TILE_LEN;
const MAX_ACTIONS: usize = 1 << 20;

/// An index into [`Program::lens`].
pub(crate) type Tile = usize;
/// The empty tile, which stands for an absent operand.
pub(crate) const NONE: Tile = 0;

pub(crate) struct Program {
    /// Each tile's length in floats.
    pub lens: Vec<usize>,
    pub actions: Vec<Action>,
    /// If a step has several batches: the actions from here on follow only the last of them.
    pub updates: Option<usize>,
    /// The examples of a batch that this worker takes.
    pub share: Range<usize>,
}

/// What a program is built from.
#[derive(Clone, Copy)]
pub(crate) struct Blueprint<'a> {
    pub network: &'a Network,
    pub persistent: &'a PersistentTiles,
    pub settings: &'a Settings,
    pub loader: &'a DataLoader,
    pub worker: Worker,
    /// Without this, the program has only the forward pass and the loss.
    pub is_training: bool,
}

struct Builder<'a> {
    network: &'a Network,
    persistent: &'a PersistentTiles,
    settings: &'a Settings,
    is_training: bool,
    lens: Vec<usize>,
    schedule: Schedule,
    /// The tiles of each value but a reshape, in the layout in which it was computed.
    tensors: Vec<Option<Tensor>>,
    /// Copies in other layouts, by value and by the image's channels, height and width.
    converted: HashMap<(ValueId, [usize; 3]), Tensor>,
    /// For each value, whether it follows from a sum over the batch.
    follows_sum: Vec<bool>,
    /// Each batch normalisation's coefficients.
    coefficients: HashMap<ValueId, Tile>,
    /// The number of each dropout layer.
    dropouts: HashMap<ValueId, u64>,
    /// A language model's logits, in a tensor for each shard of its vocabulary.
    logits: Option<loss::Logits>,
    /// The views that products read in place.
    absorbed: HashSet<ValueId>,
    updates: update::Updates,
}

impl Program {
    pub fn new(blueprint: Blueprint) -> Result<Self, Error> {
        let Blueprint { network, persistent, settings, loader, worker, is_training } = blueprint;
        let (share, micro_batches) = micro_batches(network, settings.batch, worker);
        if micro_batches.len().max(1) * least_actions(network, persistent) > MAX_ACTIONS {
            return Err(Error::Unfit(
                "one step would take over a million operations; lower --batch".into(),
            ));
        }
        let defers = worker.count > 1 || settings.clip.is_some() || settings.batches() > 1;
        let mut builder = Builder {
            network,
            persistent,
            settings,
            is_training,
            lens: persistent.lens.clone(),
            schedule: Schedule::new((settings.batch, micro_batches), worker, defers),
            tensors: vec![None; network.is_used.len()],
            converted: HashMap::new(),
            follows_sum: vec![false; network.is_used.len()],
            coefficients: HashMap::new(),
            dropouts: HashMap::new(),
            logits: None,
            absorbed: products::absorbed_views(network),
            updates: update::Updates::of(network),
        };
        let targets = builder.load(loader);
        builder.expect_logits(loader.set.target, &targets);
        network.forward().for_each(|id| builder.lower(id));
        builder.loss(&targets);
        if is_training {
            for id in (network.seed.0 + 1..network.is_used.len()).filter(|&id| network.is_used[id])
            {
                if worker.count > 1 {
                    builder.hoist_weight_gradient(ValueId(id));
                }
                builder.lower(ValueId(id));
                builder.update_after(ValueId(id));
            }
        }
        let (actions, updates) = builder.schedule.finish();
        let updates = (is_training && settings.batches() > 1).then_some(updates);
        Ok(Self { lens: builder.lens, actions, updates, share })
    }
}

/// The actions for one micro-batch, without those that change a layout or unpack weights.
fn least_actions(network: &Network, persistent: &PersistentTiles) -> usize {
    let graph = &network.graph;
    let of = |id: ValueId| match graph[id].op() {
        None | Some(Op::Reshape) => 0,
        Some(Op::Concat { .. }) => graph[id].operands().len(),
        Some(Op::Conv { .. } | Op::Linear | Op::Embedding | Op::Gather) => {
            network.weights(id).map_or(1, |weights| persistent.shards[weights].len())
        }
        _ => 1,
    };
    let used = (0..network.is_used.len()).filter(|&id| network.is_used[id]).map(ValueId);
    used.map(|id| match graph[id].op() {
        Some(&Op::Gradient { of: layer, .. }) => of(layer),
        _ => of(id),
    })
    .sum()
}

/// This worker's examples, and those of each of its micro-batches. The first worker has at least one.
fn micro_batches(
    network: &Network,
    batch: usize,
    worker: Worker,
) -> (Range<usize>, Vec<Range<usize>>) {
    let share = |count: usize| {
        let [start, end] = [0, 1].map(|end| ((worker.rank + end) * count).div_ceil(worker.count));
        start..end
    };
    let mut largest = match network.inputs {
        Inputs::Floats { image, .. } => image.len(ImageLayout::Blocked),
        Inputs::Text { .. } => 1,
    };
    let (graph, head) = (&network.graph, network.graph.origin(network.output()));
    for id in network.forward().filter(|id| !network.is_shared[id.0]) {
        let len = |x: ValueId| network.image(x).len(ImageLayout::Blocked);
        largest = largest.max(match graph[id].op() {
            // A language model's logits have their own tiles.
            Some(Op::Linear) if id == head => 0,
            Some(Op::Conv { .. } | Op::BatchNorm { .. } | Op::Pool { .. }) => {
                len(id).max(len(network.operand(id, 0)))
            }
            Some(Op::Binary(_) | Op::Concat { .. }) => len(id),
            _ => network.words(id),
        });
    }
    // The gradient of a convolution's weights is summed in an order that depends on the
    // micro-batches, so those must be the same for any number of workers. No other sum does.
    if network.forward().any(|id| network.convolution(id, 1).is_some()) {
        let each = 1 << (TILE_LEN / largest).max(1).ilog2();
        let (own, bound) = (share(batch.div_ceil(each)), |part: usize| batch.min(part * each));
        return (
            bound(own.start)..bound(own.end),
            own.map(|at| bound(at)..bound(at + 1)).collect(),
        );
    }
    let own = share(batch);
    let count = own.len().div_ceil((ROWS_TILE_LEN / largest).max(1));
    let bound = |part: usize| own.start + part * own.len() / count;
    (own.clone(), (0..count).map(|part| bound(part)..bound(part + 1)).collect())
}

impl Builder<'_> {
    fn tile(&mut self, len: usize) -> Tile {
        self.lens.push(len.next_multiple_of(LANES));
        self.lens.len() - 1
    }

    /// Loads the model's inputs. Returns what the loss compares with: the targets, or for a language
    /// model the tokens.
    fn load(&mut self, loader: &DataLoader) -> Tensor {
        let network = self.network;
        let form = match network.inputs {
            Inputs::Floats { image, .. } => image,
            Inputs::Text { len, .. } => flat(2 * len),
        };
        let [x, targets, records] =
            [form, flat(loader.target_len().max(1)), flat(loader.record_len())]
                .map(|form| self.batched(form));
        self.schedule.each(Task::LoadBatch, &[&x, &targets, &records], &[]);
        for id in network.forward() {
            let Source::Input(index) = network.graph[id].source else { continue };
            let mut input = x.clone();
            if let Inputs::Text { ports, .. } = &network.inputs {
                self.schedule.value = id;
                input = self.batched(flat(network.words(id)));
                self.schedule.each(Task::TextInput(ports[index]), &[&input], &[&x]);
            }
            self.tensors[id.0] = Some(input);
        }
        if loader.target_len() == 0 { x } else { targets }
    }
}
