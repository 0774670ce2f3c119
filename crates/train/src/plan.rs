//! Decides where a program's tiles lie in the pool, and when they are spilled to disk.
//!
//! When memory runs out, the tile whose next use is furthest away is evicted (Belady's rule). Each
//! interval that a tile spends in memory is then a buffer with a lifetime, and the engine's planner
//! packs those. No choice here changes a bit of the result, or depends on a value.
//!
//! All lengths and offsets are in floats.

use std::collections::BTreeSet;

use cloister_engine::{Buffer, pack};

use crate::program::{MAX_OPERANDS, NONE, PersistentTiles, Program};

const NEVER: usize = usize::MAX;
/// Fragmentation can make a packed plan larger than its peak. Each further try leaves more room for
/// that.
const TRIES: usize = 6;

pub(crate) struct Plan {
    /// The size of the pool that the plan needs.
    pub len: usize,
    /// The placement of each operand of each action.
    pub uses: Vec<[Placement; MAX_OPERANDS]>,
}

/// Where one operand of one action lies.
#[derive(Clone, Copy, Default)]
pub(crate) struct Placement {
    pub offset: usize,
    /// Whether it is read back from the spill before the action.
    pub fetches: bool,
    /// Whether it is written to the spill after the action.
    pub spills: bool,
}

/// Where the persistent tiles are between uses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Residency {
    /// They stay in memory, one after another at the start of the pool.
    Resident,
    /// They are spilled and fetched like any other tile.
    Spilled,
}

/// A span of actions during which a tile stays in memory.
struct Interval {
    len: usize,
    /// The action and the operand of the last use.
    last: (usize, usize),
    /// The action of the first use.
    first: usize,
    is_dirty: bool,
}

impl Plan {
    /// Plans each program within `room`. The error is the smallest room that would work.
    pub fn for_all(
        programs: &[Program],
        persistent: &PersistentTiles,
        room: usize,
    ) -> Result<(Vec<Self>, Residency), usize> {
        let smallest =
            |program| Self::with_capacity(program, persistent, Residency::Spilled, 0).0.len;
        if let Some(needed) = programs.iter().map(smallest).max().filter(|&needed| needed > room) {
            return Err(needed);
        }
        let all = |residency| {
            programs.iter().map(move |program| Self::within(program, persistent, residency, room))
        };
        // Weights are used least often, so they stay resident only if that leaves enough room for
        // the activations.
        if persistent.len() < room {
            let plans: Vec<Self> = all(Residency::Resident).collect();
            let spills =
                plans.iter().flat_map(|plan| plan.uses.as_flattened()).any(|used| used.spills);
            if plans.iter().all(|plan| plan.len <= room)
                && (!spills || persistent.len() <= room / 2)
            {
                return Ok((plans, Residency::Resident));
            }
        }
        Ok((all(Residency::Spilled).collect(), Residency::Spilled))
    }

    /// Like [`Self::for_all`], but never spills.
    pub fn unspilled(
        programs: &[Program],
        persistent: &PersistentTiles,
        room: usize,
    ) -> Result<(Vec<Self>, Residency), usize> {
        let plan =
            |program| Self::with_capacity(program, persistent, Residency::Resident, usize::MAX).0;
        let plans: Vec<Self> = programs.iter().map(plan).collect();
        let needed = plans.iter().map(|plan| plan.len).fold(0, usize::max);
        if needed > room { Err(needed) } else { Ok((plans, Residency::Resident)) }
    }

    /// Tries to plan within `room`, and falls back to the smallest plan.
    fn within(
        program: &Program,
        persistent: &PersistentTiles,
        residency: Residency,
        room: usize,
    ) -> Self {
        let mut capacity = room;
        for _ in 0..TRIES {
            let (plan, peak) = Self::with_capacity(program, persistent, residency, capacity);
            if plan.len <= room {
                return plan;
            }
            capacity = capacity.min(peak).saturating_sub(plan.len - room + room / 32);
        }
        Self::with_capacity(program, persistent, residency, 0).0
    }

    /// Plans so that at most `capacity` is in memory at once, unless one action needs more. Also
    /// returns the actual peak.
    fn with_capacity(
        program: &Program,
        persistent: &PersistentTiles,
        residency: Residency,
        capacity: usize,
    ) -> (Self, usize) {
        let Program { lens, actions, updates, .. } = program;
        let (front, fixed) = match residency {
            Residency::Resident => (persistent.len(), persistent.offsets()),
            Residency::Spilled => (0, vec![0]),
        };
        let moving = |action: usize| {
            actions[action]
                .tiles
                .iter()
                .copied()
                .enumerate()
                .filter(|&(_, tile)| tile != NONE && tile >= fixed.len())
        };
        let (mut next_uses, mut next) =
            (vec![[NEVER; MAX_OPERANDS]; actions.len()], vec![NEVER; lens.len()]);
        for action in (0..actions.len()).rev() {
            // A pass may end before the updates, so what outlasts it must be stored by then.
            if Some(action + 1) == *updates {
                next[..persistent.lens.len()].fill(NEVER);
            }
            for (operand, tile) in moving(action) {
                next_uses[action][operand] = std::mem::replace(&mut next[tile], action);
            }
        }

        // Until the intervals are packed, `offset` holds the index of the interval.
        let mut uses = vec![[Placement::default(); MAX_OPERANDS]; actions.len()];
        let (mut intervals, mut current) = (Vec::<Interval>::new(), vec![None; lens.len()]);
        let mut exists: Vec<bool> =
            (0..lens.len()).map(|tile| tile < persistent.lens.len()).collect();
        let (mut waiting, mut held, mut peak) = (BTreeSet::new(), front, front);
        for action in 0..actions.len() {
            for (operand, tile) in moving(action) {
                waiting.remove(&(action, tile));
                let interval = *current[tile].get_or_insert_with(|| {
                    uses[action][operand].fetches = std::mem::replace(&mut exists[tile], true);
                    held += lens[tile];
                    intervals.push(Interval {
                        len: lens[tile],
                        first: action,
                        last: (action, operand),
                        is_dirty: false,
                    });
                    intervals.len() - 1
                });
                (uses[action][operand].offset, intervals[interval].last) =
                    (interval, (action, operand));
                intervals[interval].is_dirty |= operand < actions[action].written;
            }
            // Ends the tile's interval, and returns the room that this frees.
            let mut end = |tile: usize, is_needed: bool| {
                let interval = &intervals[current[tile].take().expect("it is in memory")];
                uses[interval.last.0][interval.last.1].spills = interval.is_dirty && is_needed;
                interval.len
            };
            while held > capacity
                && let Some((_, tile)) = waiting.pop_last()
            {
                held -= end(tile, true);
            }
            peak = peak.max(held);
            for (operand, tile) in moving(action) {
                match next_uses[action][operand] {
                    NEVER => held -= end(tile, tile < persistent.lens.len()),
                    next => _ = waiting.insert((next, tile)),
                }
            }
        }

        let buffers: Vec<_> = intervals
            .iter()
            .map(|interval| Buffer {
                len: interval.len,
                first: interval.first,
                last: interval.last.0,
            })
            .collect();
        let (offsets, len) = pack(&buffers, peak - front);
        for (action, uses) in actions.iter().zip(&mut uses) {
            for (&tile, used) in action.tiles.iter().zip(uses) {
                used.offset =
                    fixed.get(tile).copied().unwrap_or_else(|| front + offsets[used.offset]);
            }
        }
        (Self { len: front + len, uses }, peak)
    }
}
