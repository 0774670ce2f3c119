//! Gives each tensor an offset, and divides the rest of a budget between workspaces and resident
//! weights.

use std::collections::BTreeMap;
use std::ops::Range;

use super::candidates::TilingContext;
use super::costs::CostModel;
use super::lifetimes::{Buffer, Lifetimes, live};
use super::offsets;
use super::placement::{Location, Placement};
use super::residency::Residency;
use super::tiling::Tiling;
use crate::step::{Program, Slot, SlotId};

/// The amounts of working memory above the minimum that are tried, for each thread.
const EXTRA_KIB: [usize; 9] = [0, 256, 512, 1024, 2048, 4096, 8192, 16384, 65536];

/// A program with an offset for each of its tensors.
pub(super) struct Allocation {
    pub program: Program,
    pub lifetimes: Lifetimes,
    pub offsets: Vec<usize>,
    /// The least working memory that it runs in.
    pub len: usize,
    /// The step during which the most memory is in use.
    pub peak_step: Option<usize>,
    /// For each step, the widest gap between the live tensors, and the end of the highest one. The
    /// step's workspace goes in one of those two places.
    gaps: Vec<(Range<usize>, usize)>,
}

/// A tiling for each step.
pub(super) struct TilingChoice {
    pub tilings: Vec<Tiling>,
    /// The working memory that they need.
    pub len: usize,
    pub cost: f64,
    /// Whether a larger workspace would make some step faster.
    pub wants_more_memory: bool,
}

impl Allocation {
    /// Packs the tensors, leaving each step its smallest workspace. `None` if that exceeds `limit`.
    pub fn new(program: Program, residency: &Residency, limit: usize) -> Option<Self> {
        let lifetimes = Lifetimes::new(&program);
        if lifetimes.peak() > limit {
            return None;
        }
        let (mut buffers, context) = (
            lifetimes.buffers.clone(),
            TilingContext { residency, resident_end: 0, threads: 1, costs: CostModel::NEUTRAL },
        );
        for (index, step) in program.steps.iter().enumerate() {
            let mut least = usize::MAX;
            context.tilings(&step.task, 0, &mut |tiling| least = least.min(tiling.workspace_len()));
            buffers.push(Buffer::new(least, index));
        }
        let live = live(&buffers, program.steps.len());
        let peak_step = (0..live.len()).rev().max_by_key(|&step| live[step]);
        let (mut offsets, len) = offsets::pack(&buffers, peak_step.map_or(0, |step| live[step]));
        offsets.truncate(lifetimes.buffers.len());
        let gaps = (len <= limit).then(|| gaps(&lifetimes, &offsets))?;
        Some(Self { program, lifetimes, offsets, len, peak_step, gaps })
    }

    /// The fastest way to divide `room` bytes between working memory and resident weights.
    ///
    /// If `algorithms` is given, each step keeps the algorithm (direct or Winograd) that it has
    /// there.
    pub fn choose(
        &self,
        residency: &Residency,
        room: usize,
        (costs, threads): (CostModel, usize),
        algorithms: Option<&TilingChoice>,
    ) -> TilingChoice {
        let mut lens =
            Vec::from_iter(EXTRA_KIB.map(|extra| room.min(self.len + (extra << 10) * threads)));
        // Also try the size of the given choice, which is known to work, and the size that leaves
        // all weights resident, which is often best.
        lens.extend(algorithms.map(|choice| choice.len));
        lens.extend(
            room.checked_sub(residency.end())
                .filter(|len| (self.len..lens[lens.len() - 1]).contains(len)),
        );
        lens.sort_unstable();
        lens.dedup();
        let mut best: Option<TilingChoice> = None;
        let mut wants_more_memory = true;
        for len in lens {
            let context = TilingContext {
                residency,
                resident_end: residency.end_within(room - len),
                threads,
                costs,
            };
            let Some(choice) = self.within(context, len, algorithms) else { continue };
            wants_more_memory = choice.wants_more_memory;
            best = best.filter(|best| best.cost <= choice.cost).or(Some(choice));
            if !wants_more_memory {
                break;
            }
        }
        TilingChoice { wants_more_memory, ..best.expect("the minimum or the given choice fits") }
    }

    /// Gives each step its fastest tiling that fits in a working memory of `limit` bytes.
    fn within(
        &self,
        context: TilingContext,
        limit: usize,
        algorithms: Option<&TilingChoice>,
    ) -> Option<TilingChoice> {
        let mut choice =
            TilingChoice { tilings: Vec::new(), len: 0, cost: 0.0, wants_more_memory: false };
        for (index, (step, (gap, top))) in self.program.steps.iter().zip(&self.gaps).enumerate() {
            let (room, mut best, mut ideal) =
                (gap.len().max(limit - top), None::<Tiling>, f64::INFINITY);
            context.tilings(&step.task, self.program.len(step.write), &mut |tiling| {
                if algorithms.is_none_or(|kept| {
                    kept.tilings[index].winograd.is_some() == tiling.winograd.is_some()
                }) {
                    ideal = ideal.min(tiling.cost);
                    if tiling.workspace_len() <= room
                        && best.is_none_or(|best| tiling.cost < best.cost)
                    {
                        best = Some(tiling);
                    }
                }
            });
            let tiling = best?;
            choice.wants_more_memory |= tiling.cost > ideal;
            choice.len = choice.len.max(*top).max(self.workspace(index, &tiling).end);
            choice.cost += tiling.cost;
            choice.tilings.push(tiling);
        }
        Some(choice)
    }

    /// Packs once more, with each step's chosen workspace. Returns the offsets of the workspaces,
    /// and the size of the working memory.
    pub fn repack(&mut self, choice: &TilingChoice) -> (Vec<usize>, usize) {
        let workspaces = choice
            .tilings
            .iter()
            .enumerate()
            .map(|(step, tiling)| Buffer::new(tiling.workspace_len(), step));
        let buffers = Vec::from_iter(self.lifetimes.buffers.iter().copied().chain(workspaces));
        let peak = live(&buffers, choice.tilings.len()).into_iter().max().unwrap_or(0);
        let repacked =
            (!offsets::is_tight(choice.len, peak)).then(|| offsets::pack(&buffers, peak));
        let Some((mut offsets, len)) = repacked.filter(|(_, len)| *len < choice.len) else {
            let starts = choice
                .tilings
                .iter()
                .enumerate()
                .map(|(step, tiling)| self.workspace(step, tiling).start);
            return (starts.collect(), choice.len);
        };
        let starts = offsets.split_off(self.lifetimes.buffers.len());
        self.offsets = offsets;
        (starts, len)
    }

    fn workspace(&self, step: usize, tiling: &Tiling) -> Range<usize> {
        let (gap, top) = &self.gaps[step];
        let start = if tiling.workspace_len() <= gap.len() { gap.start } else { *top };
        start..start + tiling.workspace_len()
    }

    pub fn range(&self, slot: SlotId) -> Range<usize> {
        let (buffer, bytes) = self.lifetimes.find(&self.program, slot);
        self.offsets[buffer] + bytes.start..self.offsets[buffer] + bytes.end
    }

    pub fn place(&self, index: usize, tiling: Tiling, workspace: usize) -> Placement {
        let (step, in_place) = (&self.program.steps[index], self.lifetimes.in_place[index]);
        let place = |(position, read): (usize, &Option<SlotId>)| {
            let slot = read.filter(|_| position > 0 || !in_place)?;
            Some(match self.program.slots[slot.0] {
                Slot::Input(input) => Location::Input(input),
                _ => Location::Pool(self.range(slot)),
            })
        };
        let reads = step.reads.iter().enumerate().map(place).collect();
        Placement {
            reads,
            in_place,
            write: self.range(step.write),
            workspace: workspace..workspace + tiling.workspace_len(),
            tiling,
        }
    }
}

fn gaps(lifetimes: &Lifetimes, offsets: &[usize]) -> Vec<(Range<usize>, usize)> {
    // Buffers are in the order of their first steps.
    let mut coming =
        lifetimes.buffers.iter().zip(offsets).filter(|(buffer, _)| buffer.len > 0).peekable();
    let mut live = BTreeMap::new();
    let at_step = |step: usize| {
        live.retain(|_, buffer: &mut &Buffer| buffer.last >= step);
        while let Some((buffer, &offset)) = coming.next_if(|(buffer, _)| buffer.first <= step) {
            live.insert(offset, buffer);
        }
        live.iter().fold((0..0, 0), |(widest, end): (Range<usize>, usize), (&offset, buffer)| {
            (if offset - end > widest.len() { end..offset } else { widest }, offset + buffer.len)
        })
    };
    (0..lifetimes.in_place.len()).map(at_step).collect()
}
