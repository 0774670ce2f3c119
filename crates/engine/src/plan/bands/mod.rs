//! Runs chains of layers on bands of rows, so that a large activation never exists whole. This is
//! also known as depth-first or fused-layer execution.
//!
//! Each band copies in the rows that it needs, goes through the whole chain, and copies its result
//! out. Rows that the next band needs too are kept for it, so none is computed twice. The planner
//! lists a series of *bandings*, each the cheapest that needs an eighth less memory than the one
//! before.

mod chains;
mod row_map;
mod rows;
mod schedule;

use chains::BandChain;

use super::lifetimes::{Buffer, Lifetimes, live};
use super::residency::Residency;
use crate::step::{Program, Slot, Step};

/// A plan lives outside the budget, so bands may add only this many steps to it.
const MAX_ADDED_STEPS: usize = 2000;

/// Finds the bandings of one program.
pub(super) struct BandPlanner<'a> {
    program: &'a Program,
    residency: &'a Residency,
    lifetimes: Lifetimes,
    /// The bytes in use at each step.
    live: Vec<usize>,
    /// The part of those bytes that earlier steps wrote.
    held: Vec<usize>,
    /// The steps that depend on an input. The others make constants, and are moved in front of any
    /// chain that they interrupt.
    varying: Vec<usize>,
}

/// The chains of a program that run in bands.
pub(super) struct Banding {
    chains: Vec<BandChain>,
    /// An estimate of the peak memory.
    peak: usize,
}

/// The cheapest banding of the first few steps.
#[derive(Clone, Default)]
struct PartialBanding {
    cost: f64,
    /// The number of steps that it adds.
    added: usize,
    /// The chain that it ends with.
    chain: Option<BandChain>,
}

impl Banding {
    /// With less memory than this, the banding is not worth trying. It is a little below the
    /// estimate, which counts copies that `aliases` may remove.
    pub fn min_memory(&self) -> usize {
        if self.chains.is_empty() { 0 } else { self.peak - self.peak / 32 }
    }
}

impl<'a> BandPlanner<'a> {
    pub fn new(program: &'a Program, residency: &'a Residency) -> Self {
        let lifetimes = Lifetimes::new(program);
        let later =
            lifetimes.buffers.iter().map(|buffer| Buffer { first: buffer.first + 1, ..*buffer });
        let held = live(&Vec::from_iter(later), program.steps.len());
        let mut varies =
            Vec::from_iter(program.slots.iter().map(|slot| matches!(slot, Slot::Input(_))));
        for step in &program.steps {
            varies[step.write.0] |= step.reads.iter().flatten().any(|slot| varies[slot.0]);
        }
        let varying =
            Vec::from_iter((0..held.len()).filter(|&step| varies[program.steps[step].write.0]));
        Self { program, residency, live: lifetimes.live(), lifetimes, held, varying }
    }

    /// The bandings by falling peak memory, starting with the one that has no bands.
    pub fn bandings(&self) -> impl Iterator<Item = Banding> {
        let peak = self.varying.iter().map(|&step| self.live[step]).max().unwrap_or(0);
        std::iter::successors(Some(Banding { chains: Vec::new(), peak }), |above| {
            // If an eighth less is out of reach, try smaller reductions.
            let mut drops = [8, 32, 128].into_iter().map(|share| above.peak / share);
            drops.find_map(|drop| self.cheapest_within(above.peak - drop).filter(|_| drop > 0))
        })
    }

    fn step(&self, position: usize) -> &'a Step {
        &self.program.steps[self.varying[position]]
    }

    /// The cheapest banding whose peak is at most `ceiling`, found as a shortest path: each step
    /// either fits as it is, or is in a chain that fits.
    fn cheapest_within(&self, ceiling: usize) -> Option<Banding> {
        let mut best = vec![Some(PartialBanding::default())];
        for (last, &step) in self.varying.iter().enumerate() {
            let before = best[last].as_ref().filter(|_| self.live[step] <= ceiling);
            let mut found = before.map(|path| PartialBanding { chain: None, ..*path });
            let earlier = &best[last.saturating_sub(chains::MAX_STEPS)];
            // A chain can only help if this step does not fit, or the steps before it have a cost
            // to save.
            if before.zip(earlier.as_ref()).is_none_or(|(now, then)| now.cost != then.cost) {
                for chain in self.chains(last).into_iter().filter(|chain| chain.peak <= ceiling) {
                    let Some(before) = &best[*chain.steps.start()] else { continue };
                    let (cost, added) = (before.cost + chain.cost, before.added + chain.added);
                    if added <= MAX_ADDED_STEPS
                        && found.as_ref().is_none_or(|path| cost < path.cost)
                    {
                        found = Some(PartialBanding { cost, added, chain: Some(chain) });
                    }
                }
            }
            best.push(found);
            if best.iter().rev().take(chains::MAX_STEPS).all(Option::is_none) {
                return None;
            }
        }
        let (mut banding, mut count) =
            (Banding { chains: Vec::new(), peak: 0 }, self.varying.len());
        while count > 0 {
            let (chain, alone) = (best[count].take()?.chain, self.live[self.varying[count - 1]]);
            banding.peak = banding.peak.max(chain.as_ref().map_or(alone, |chain| chain.peak));
            count = chain.as_ref().map_or(count - 1, |chain| *chain.steps.start());
            banding.chains.extend(chain);
        }
        banding.chains.reverse();
        Some(banding)
    }

    /// The program with each chain of `banding` replaced by the steps of its bands.
    pub fn program(&self, banding: &Banding) -> Program {
        let Program { slots, steps, outputs } = self.program;
        let mut banded =
            Program { slots: slots.clone(), steps: Vec::new(), outputs: outputs.clone() };
        let mut done = 0;
        for chain in &banding.chains {
            let own = &self.varying[chain.steps.clone()];
            let end = own[own.len() - 1] + 1;
            banded.steps.extend(
                (done..end).filter(|step| !own.contains(step)).map(|step| steps[step].clone()),
            );
            let own = own.iter().map(|&step| &steps[step]);
            schedule::add_chain(&mut banded, self.residency, own, chain);
            done = end;
        }
        banded.steps.extend_from_slice(&steps[done..]);
        banded
    }
}
