//! Bands of rows through chains of layers, so that a large activation never exists whole.
//!
//! Each band copies in the rows that it needs, goes through the whole chain, and copies its result
//! out. Rows that two bands need are computed twice. A *ladder* lists ways to band a program, each
//! the cheapest that needs an eighth less memory than the one above it.

mod chains;
mod rows;

use std::ops::Range;

use chains::Chain;
use rows::{Operand, Rows};

use super::lifetimes::{Buffer, Lifetimes, live};
use crate::step::{Program, Slot, SlotId, Step};

/// A plan lives outside the budget, so bands may add only this many steps to it.
const MOST_ADDED_STEPS: usize = 2000;

pub(super) struct Ladder<'a> {
    program: &'a Program,
    lifetimes: Lifetimes,
    /// The bytes in use at each step, and those of them that earlier steps made.
    live: Vec<usize>,
    held: Vec<usize>,
    /// The steps that depend on an input. The others make constants, before the chain that they are in.
    varying: Vec<usize>,
}

pub(super) struct Rung {
    chains: Vec<Chain>,
    /// An estimate.
    peak: usize,
}

/// The cheapest way through the first few steps.
#[derive(Clone, Default)]
struct Path {
    cost: f64,
    added: usize,
    /// The chain that it ends with.
    chain: Option<Chain>,
}

impl Rung {
    /// In less, it is not worth a closer look.
    pub fn least_room(&self) -> usize {
        if self.chains.is_empty() { 0 } else { self.peak }
    }
}

impl<'a> Ladder<'a> {
    pub fn new(program: &'a Program) -> Self {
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
        Self { program, live: lifetimes.live(), lifetimes, held, varying }
    }

    /// From the one with no bands down.
    pub fn rungs(&self) -> impl Iterator<Item = Rung> {
        let peak = self.varying.iter().map(|&step| self.live[step]).max().unwrap_or(0);
        std::iter::successors(Some(Rung { chains: Vec::new(), peak }), |above| {
            // Near the bottom, the steps become small.
            let mut drops = [8, 32, 128].into_iter().map(|share| above.peak / share);
            drops.find_map(|drop| self.cheapest_within(above.peak - drop).filter(|_| drop > 0))
        })
    }

    fn step(&self, position: usize) -> &'a Step {
        &self.program.steps[self.varying[position]]
    }

    /// A shortest path: each step either fits as it is, or is in a chain that fits.
    fn cheapest_within(&self, ceiling: usize) -> Option<Rung> {
        let mut best = vec![Some(Path::default())];
        for (last, &step) in self.varying.iter().enumerate() {
            let before = best[last].as_ref().filter(|_| self.live[step] <= ceiling);
            let mut found = before.map(|path| Path { chain: None, ..*path });
            let earlier = &best[last.saturating_sub(chains::MOST_STEPS)];
            // A chain can only help if the steps that it could take in have cost something.
            if before.zip(earlier.as_ref()).is_none_or(|(now, then)| now.cost != then.cost) {
                for chain in self.chains(last).into_iter().filter(|chain| chain.peak <= ceiling) {
                    let Some(before) = &best[*chain.steps.start()] else { continue };
                    let (cost, added) = (before.cost + chain.cost, before.added + chain.added);
                    if added <= MOST_ADDED_STEPS
                        && found.as_ref().is_none_or(|path| cost < path.cost)
                    {
                        found = Some(Path { cost, added, chain: Some(chain) });
                    }
                }
            }
            best.push(found);
            if best.iter().rev().take(chains::MOST_STEPS).all(Option::is_none) {
                return None;
            }
        }
        let (mut rung, mut count) = (Rung { chains: Vec::new(), peak: 0 }, self.varying.len());
        while count > 0 {
            let (chain, alone) = (best[count].take()?.chain, self.live[self.varying[count - 1]]);
            rung.peak = rung.peak.max(chain.as_ref().map_or(alone, |chain| chain.peak));
            count = chain.as_ref().map_or(count - 1, |chain| *chain.steps.start());
            rung.chains.extend(chain);
        }
        rung.chains.reverse();
        Some(rung)
    }

    pub fn program(&self, rung: &Rung) -> Program {
        let Program { slots, steps, outputs } = self.program;
        let mut banded =
            Program { slots: slots.clone(), steps: Vec::new(), outputs: outputs.clone() };
        let mut done = 0;
        for chain in &rung.chains {
            let own = &self.varying[chain.steps.clone()];
            let end = own[own.len() - 1] + 1;
            banded.steps.extend(
                (done..end).filter(|step| !own.contains(step)).map(|step| steps[step].clone()),
            );
            let links = own.iter().map(|&step| {
                (&steps[step], Rows::of(&steps[step].task).expect("it is in a chain"))
            });
            let links = Vec::from_iter(links);
            let height = links[links.len() - 1].1.output.height;
            for top in (0..height).step_by(chain.rows) {
                add_band(&mut banded, &links, top..height.min(top + chain.rows), chain.bands);
            }
            done = end;
        }
        banded.steps.extend_from_slice(&steps[done..]);
        banded
    }
}

/// Adds the steps that compute `band` of the last output of `links`.
fn add_band(program: &mut Program, links: &[(&Step, Rows)], band: Range<usize>, bands: usize) {
    let maker = |slot: Option<SlotId>| links.iter().position(|(step, _)| Some(step.write) == slot);
    let mut wanted = vec![Range { start: usize::MAX, end: 0 }; links.len() - 1];
    wanted.push(band.clone());
    for (index, (step, shape)) in links.iter().enumerate().rev() {
        for (operand, &read) in shape.operands.iter().zip(&step.reads) {
            if let (Some(operand), Some(maker)) = (operand, maker(read)) {
                let (under, held) = (operand.under(&wanted[index]), &mut wanted[maker]);
                *held = held.start.min(under.start)..held.end.max(under.end);
            }
        }
    }

    let mut made = Vec::new();
    for (&(step, shape), own) in links.iter().zip(&wanted) {
        let mut add = |task, reads, bytes| {
            let write = program.slot(Slot::Pool(bytes));
            program.steps.push(Step { task, node: step.node, bands, reads, write });
            Some(write)
        };
        let mut reads = step.reads.clone();
        for (operand, read) in
            shape.operands.iter().zip(&mut reads).filter(|(_, read)| read.is_some())
        {
            let Some(operand @ Operand { image, layout, .. }) = *operand else { continue };
            let (under, mut held) = (operand.under(own), 0..image.height);
            if let Some(maker) = maker(*read) {
                (*read, held) = (made[maker], wanted[maker].clone());
            }
            if held != under {
                let copy = rows::copy(image, layout, &under, [&held, &under]);
                *read = add(copy, vec![*read], rows::bytes(image, layout, under.len()));
            }
        }
        let bytes = rows::bytes(shape.output, shape.layout, own.len());
        made.push(add(rows::banded(&step.task, own), reads, bytes));
    }
    let (step, Rows { output, layout, .. }) = links[links.len() - 1];
    let task = rows::copy(output, layout, &band, [&band, &(0..output.height)]);
    let reads = vec![made[made.len() - 1]];
    program.steps.push(Step { task, node: step.node, bands, reads, write: step.write });
}
