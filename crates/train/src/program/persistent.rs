//! The tiles that outlast a pass through a program.

use std::collections::HashMap;
use std::ops::Range;

use cloister_graph::{BlockFormat, Op, ValueId};
use cloister_kernels::LANES;

use super::{NONE, TILE_LEN, Tile};
use crate::Settings;
use crate::network::{Network, Parameter, ParameterKind};

/// The parameters, the optimizer's state and any gradients that accumulate over several batches.
/// They are the first tiles of every program.
pub(crate) struct PersistentTiles {
    /// Each tile's length in floats.
    pub lens: Vec<usize>,
    /// Each parameter's shards.
    pub shards: Vec<Vec<Shard>>,
    /// The section and the bytes of each frozen tile, which is read from the sealed model.
    pub frozen: HashMap<Tile, (usize, Range<usize>)>,
    /// The tiles of each sum over a batch, if a step has several batches.
    pub sums: HashMap<ValueId, Vec<Tile>>,
}

/// The part of a parameter that belongs to a range of its rows, or output channels.
#[derive(Clone)]
pub(crate) struct Shard {
    pub outputs: Range<usize>,
    /// Where its section has it.
    pub bytes: Range<usize>,
    /// Its size as `float32`, with the padding of panels. A tile may be padded beyond that.
    pub len: usize,
    /// The values, and the optimizer's two moments. Unused moments are [`NONE`].
    pub tiles: [Tile; 3],
}

impl PersistentTiles {
    pub fn of(network: &Network, settings: &Settings) -> Self {
        let (frozen, sums) = Default::default();
        let mut this = Self { lens: vec![0], shards: Vec::new(), frozen, sums };
        for parameter in &network.parameters {
            let moments = if parameter.has_gradient() { settings.moments() } else { 0 };
            let mut shards = split(parameter);
            for shard in &mut shards {
                let len =
                    parameter.packed_as().map_or(shard.len, |_| shard.bytes.len().div_ceil(4));
                shard.tiles[..=moments].fill_with(|| this.tile(len));
                if !parameter.is_trainable {
                    this.frozen.insert(shard.tiles[0], (parameter.section, shard.bytes.clone()));
                }
            }
            this.shards.push(shards);
        }
        let values = (0..network.is_used.len()).filter(|&id| network.is_used[id]).map(ValueId);
        for id in values.filter(|&id| settings.batches() > 1 && network.is_batch_sum(id)) {
            let tiles = this.gradient_lens(network, id).into_iter().map(|len| this.tile(len));
            let tiles = tiles.collect();
            this.sums.insert(id, tiles);
        }
        this
    }

    fn tile(&mut self, len: usize) -> Tile {
        self.lens.push(len.next_multiple_of(LANES));
        self.lens.len() - 1
    }

    /// The lengths of the tiles of a shared gradient. That of a parameter is split as it is.
    pub fn gradient_lens(&self, network: &Network, id: ValueId) -> Vec<usize> {
        let parameter = match network.graph[id].op() {
            Some(&Op::Gradient { of, operand, .. }) => {
                network.parameter(network.operand(of, operand))
            }
            _ => None,
        };
        match parameter {
            Some(index) => self.shards[index].iter().map(|shard| shard.len).collect(),
            None => vec![network.words(id)],
        }
    }

    pub fn len(&self) -> usize {
        self.lens.iter().sum()
    }

    /// Each tile's offset in the pool, if they are resident.
    pub fn offsets(&self) -> Vec<usize> {
        self.lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len))).collect()
    }
}

impl Shard {
    /// Its output channels, in blocks of [`LANES`].
    pub fn blocks(&self) -> Range<usize> {
        self.outputs.start / LANES..self.outputs.end.div_ceil(LANES)
    }
}

fn split(&Parameter { kind, outputs, depth, bytes, .. }: &Parameter) -> Vec<Shard> {
    // A unit is a panel, or else a row.
    let rows = match kind {
        ParameterKind::Panels => LANES,
        ParameterKind::Blocks(_) => BlockFormat::PANEL_ROWS,
        _ => 1,
    };
    let (units, step) = (outputs.div_ceil(rows), (TILE_LEN / (depth * rows).max(1)).max(1));
    // The kernels work on four panels at a time.
    let step = if (5..units).contains(&step) && kind == ParameterKind::Panels {
        step / 4 * 4
    } else {
        step
    };
    let shard = |first: usize| {
        let end = units.min(first + step);
        Shard {
            outputs: first * rows..outputs.min(end * rows),
            bytes: first * (bytes / units)..end * (bytes / units),
            len: (end - first) * rows * depth,
            tiles: [NONE; 3],
        }
    };
    (0..units).step_by(step).map(shard).collect()
}
