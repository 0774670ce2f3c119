//! Where a program's tiles lie, and when they are spilled.
//!
//! When room runs out, the tile that is needed last goes (Belady's rule). Each stay of a tile in
//! memory is then a buffer with a lifetime, and the engine's planner packs those. No choice here
//! changes a bit of the result, or depends on a value.

use std::collections::BTreeSet;

use cloister_engine::{Buffer, pack};

use crate::program::{Kept, MAX_OPERANDS, NONE, Program};

const NEVER: usize = usize::MAX;
/// A packing may be longer than its peak. Each further try leaves more room for that.
const TRIES: usize = 6;

pub(crate) struct Plan {
    /// In floats, as all here.
    pub len: usize,
    /// For each operand of each action.
    pub uses: Vec<[Use; MAX_OPERANDS]>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Use {
    pub offset: usize,
    pub fetches: bool,
    /// After the action.
    pub spills: bool,
}

/// How the kept tiles are held.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Keeping {
    /// One after another, at the front.
    Resident,
    Spilled,
}

/// From the first of some uses of a tile through the last. Each is an action and an operand.
struct Stay {
    len: usize,
    last: (usize, usize),
    first: usize,
    is_changed: bool,
}

impl Kept {
    pub fn len(&self) -> usize {
        self.lens.iter().sum()
    }

    /// Where each lies if they are resident.
    pub fn offsets(&self) -> Vec<usize> {
        self.lens.iter().scan(0, |end, len| Some(std::mem::replace(end, *end + len))).collect()
    }
}

impl Plan {
    /// A plan for each program. Otherwise, the least room that would do.
    pub fn for_all(
        programs: &[Program],
        kept: &Kept,
        room: usize,
    ) -> Result<(Vec<Self>, Keeping), usize> {
        let smallest = |program| Self::holding(program, kept, Keeping::Spilled, 0).0.len;
        if let Some(needed) = programs.iter().map(smallest).max().filter(|&needed| needed > room) {
            return Err(needed);
        }
        let all = |keeping| {
            programs.iter().map(move |program| Self::within(program, kept, keeping, room))
        };
        // The weights are used least often, so they stay only if that costs the tensors little.
        if kept.len() < room {
            let plans: Vec<Self> = all(Keeping::Resident).collect();
            let spills =
                plans.iter().flat_map(|plan| plan.uses.as_flattened()).any(|used| used.spills);
            if plans.iter().all(|plan| plan.len <= room) && (!spills || kept.len() <= room / 2) {
                return Ok((plans, Keeping::Resident));
            }
        }
        Ok((all(Keeping::Spilled).collect(), Keeping::Spilled))
    }

    /// The same without any spill.
    pub fn unspilled(
        programs: &[Program],
        kept: &Kept,
        room: usize,
    ) -> Result<(Vec<Self>, Keeping), usize> {
        let plan = |program| Self::holding(program, kept, Keeping::Resident, usize::MAX).0;
        let plans: Vec<Self> = programs.iter().map(plan).collect();
        let needed = plans.iter().map(|plan| plan.len).fold(0, usize::max);
        if needed > room { Err(needed) } else { Ok((plans, Keeping::Resident)) }
    }

    /// Or else the smallest.
    fn within(program: &Program, kept: &Kept, keeping: Keeping, room: usize) -> Self {
        let mut capacity = room;
        for _ in 0..TRIES {
            let (plan, peak) = Self::holding(program, kept, keeping, capacity);
            if plan.len <= room {
                return plan;
            }
            capacity = capacity.min(peak).saturating_sub(plan.len - room + room / 32);
        }
        Self::holding(program, kept, keeping, 0).0
    }

    /// Also gives the most that is in memory at once.
    fn holding(program: &Program, kept: &Kept, keeping: Keeping, capacity: usize) -> (Self, usize) {
        let Program { lens, actions } = program;
        let (front, fixed) = match keeping {
            Keeping::Resident => (kept.len(), kept.offsets()),
            Keeping::Spilled => (0, vec![0]),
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
            for (operand, tile) in moving(action) {
                next_uses[action][operand] = std::mem::replace(&mut next[tile], action);
            }
        }

        // Until the stays are packed, an offset is the number of its stay.
        let mut uses = vec![[Use::default(); MAX_OPERANDS]; actions.len()];
        let (mut stays, mut current) = (Vec::<Stay>::new(), vec![None; lens.len()]);
        let mut exists: Vec<bool> = (0..lens.len()).map(|tile| tile < kept.lens.len()).collect();
        let (mut waiting, mut held, mut peak) = (BTreeSet::new(), front, front);
        for action in 0..actions.len() {
            for (operand, tile) in moving(action) {
                waiting.remove(&(action, tile));
                let stay = *current[tile].get_or_insert_with(|| {
                    uses[action][operand].fetches = std::mem::replace(&mut exists[tile], true);
                    held += lens[tile];
                    stays.push(Stay {
                        len: lens[tile],
                        first: action,
                        last: (action, operand),
                        is_changed: false,
                    });
                    stays.len() - 1
                });
                (uses[action][operand].offset, stays[stay].last) = (stay, (action, operand));
                stays[stay].is_changed |= operand < actions[action].written;
            }
            // Gives the room that it frees.
            let mut end = |tile: usize, is_needed: bool| {
                let stay = &stays[current[tile].take().expect("it is in memory")];
                uses[stay.last.0][stay.last.1].spills = stay.is_changed && is_needed;
                stay.len
            };
            while held > capacity
                && let Some((_, tile)) = waiting.pop_last()
            {
                held -= end(tile, true);
            }
            peak = peak.max(held);
            for (operand, tile) in moving(action) {
                match next_uses[action][operand] {
                    NEVER => held -= end(tile, tile < kept.lens.len()),
                    next => _ = waiting.insert((next, tile)),
                }
            }
        }

        let buffers: Vec<_> = stays
            .iter()
            .map(|stay| Buffer { len: stay.len, first: stay.first, last: stay.last.0 })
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
