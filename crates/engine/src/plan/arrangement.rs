//! A program with an offset for each tensor, and the choice of how to spend the rest of a budget.

use std::collections::BTreeMap;
use std::ops::Range;

use super::cuts::{Cut, Means};
use super::lifetimes::{Buffer, Lifetimes, live};
use super::{Place, Placement, Residency, offsets};
use crate::step::{Program, Slot, SlotId};

/// What is tried as room for scratch, beyond the least.
const EXTRA_KIB: [usize; 9] = [0, 256, 512, 1024, 2048, 4096, 8192, 16384, 65536];

pub(super) struct Arrangement {
    pub program: Program,
    pub lifetimes: Lifetimes,
    pub offsets: Vec<usize>,
    /// The least working memory, and the step that has the most of it in use.
    pub len: usize,
    pub fullest: Option<usize>,
    /// For each step, the widest gap between the tensors that are live, and where the last ends.
    gaps: Vec<(Range<usize>, usize)>,
}

pub(super) struct Choice {
    pub cuts: Vec<Cut>,
    /// The working memory.
    pub len: usize,
    pub cost: f64,
    /// Whether more room would make a step faster.
    pub is_cramped: bool,
}

impl Arrangement {
    /// Leaves each step the least room that it can run in. Nothing, if that takes over `limit`.
    pub fn new(program: Program, residency: &Residency, limit: usize) -> Option<Self> {
        let lifetimes = Lifetimes::new(&program);
        if lifetimes.peak() > limit {
            return None;
        }
        let (mut buffers, means) =
            (lifetimes.buffers.clone(), Means { residency, resident_end: 0, threads: 1 });
        for (index, step) in program.steps.iter().enumerate() {
            let mut least = usize::MAX;
            means.cuts(&step.task, 0, &mut |cut| least = least.min(cut.room()));
            buffers.push(Buffer::new(least, index));
        }
        let live = live(&buffers, program.steps.len());
        let fullest = (0..live.len()).rev().max_by_key(|&step| live[step]);
        let (mut offsets, len) = offsets::pack(&buffers, fullest.map_or(0, |step| live[step]));
        offsets.truncate(lifetimes.buffers.len());
        let gaps = (len <= limit).then(|| gaps(&lifetimes, &offsets))?;
        Some(Self { program, lifetimes, offsets, len, fullest, gaps })
    }

    /// The fastest way to divide `room` between scratch and resident weights.
    ///
    /// With `algorithms`, each step keeps the one that it has there.
    pub fn choose(
        &self,
        residency: &Residency,
        room: usize,
        threads: usize,
        algorithms: Option<&Choice>,
    ) -> Choice {
        let mut lens =
            Vec::from_iter(EXTRA_KIB.map(|extra| room.min(self.len + (extra << 10) * threads)));
        // That choice is known to work, and that which keeps all weights is a likely best.
        lens.extend(algorithms.map(|choice| choice.len));
        lens.extend(
            room.checked_sub(residency.end())
                .filter(|len| (self.len..lens[lens.len() - 1]).contains(len)),
        );
        lens.sort_unstable();
        lens.dedup();
        let mut best: Option<Choice> = None;
        let mut is_cramped = true;
        for len in lens {
            let means =
                Means { residency, resident_end: residency.end_within(room - len), threads };
            let Some(choice) = self.within(means, len, algorithms) else { continue };
            is_cramped = choice.is_cramped;
            best = best.filter(|best| best.cost <= choice.cost).or(Some(choice));
            if !is_cramped {
                break;
            }
        }
        Choice { is_cramped, ..best.expect("the least room or the given choice works") }
    }

    fn within(&self, means: Means, limit: usize, algorithms: Option<&Choice>) -> Option<Choice> {
        let mut choice = Choice { cuts: Vec::new(), len: 0, cost: 0.0, is_cramped: false };
        for (index, (step, (gap, top))) in self.program.steps.iter().zip(&self.gaps).enumerate() {
            let (room, mut best, mut ideal) =
                (gap.len().max(limit - top), None::<Cut>, f64::INFINITY);
            means.cuts(&step.task, self.program.len(step.write), &mut |cut| {
                if algorithms.is_none_or(|kept| {
                    kept.cuts[index].winograd.is_some() == cut.winograd.is_some()
                }) {
                    ideal = ideal.min(cut.cost);
                    if cut.room() <= room && best.is_none_or(|best| cut.cost < best.cost) {
                        best = Some(cut);
                    }
                }
            });
            let cut = best?;
            choice.is_cramped |= cut.cost > ideal;
            choice.len = choice.len.max(*top).max(self.room(index, &cut).end);
            choice.cost += cut.cost;
            choice.cuts.push(cut);
        }
        Some(choice)
    }

    /// Packs once more, now that each step's room is known. Returns where each room starts, and
    /// the working memory.
    pub fn settle(&mut self, choice: &Choice) -> (Vec<usize>, usize) {
        let rooms = choice.cuts.iter().enumerate().map(|(step, cut)| Buffer::new(cut.room(), step));
        let buffers = Vec::from_iter(self.lifetimes.buffers.iter().copied().chain(rooms));
        let peak = live(&buffers, choice.cuts.len()).into_iter().max().unwrap_or(0);
        let repacked =
            (!offsets::is_tight(choice.len, peak)).then(|| offsets::pack(&buffers, peak));
        let Some((mut offsets, len)) = repacked.filter(|(_, len)| *len < choice.len) else {
            let starts =
                choice.cuts.iter().enumerate().map(|(step, cut)| self.room(step, cut).start);
            return (starts.collect(), choice.len);
        };
        let starts = offsets.split_off(self.lifetimes.buffers.len());
        self.offsets = offsets;
        (starts, len)
    }

    fn room(&self, step: usize, cut: &Cut) -> Range<usize> {
        let (gap, top) = &self.gaps[step];
        let start = if cut.room() <= gap.len() { gap.start } else { *top };
        start..start + cut.room()
    }

    pub fn range(&self, slot: SlotId) -> Range<usize> {
        let (buffer, bytes) = self.lifetimes.find(&self.program, slot);
        self.offsets[buffer] + bytes.start..self.offsets[buffer] + bytes.end
    }

    pub fn place(&self, index: usize, cut: Cut, room: usize) -> Placement {
        let (step, in_place) = (&self.program.steps[index], self.lifetimes.in_place[index]);
        let place = |(position, read): (usize, &Option<SlotId>)| {
            let slot = read.filter(|_| position > 0 || !in_place)?;
            Some(match self.program.slots[slot.0] {
                Slot::Input(input) => Place::Input(input),
                _ => Place::Pool(self.range(slot)),
            })
        };
        let reads = step.reads.iter().enumerate().map(place).collect();
        Placement {
            reads,
            in_place,
            write: self.range(step.write),
            room: room..room + cut.room(),
            cut,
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
