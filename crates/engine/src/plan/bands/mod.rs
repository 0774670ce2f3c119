//! Bands of rows through chains of layers, so that a large activation never exists whole.
//!
//! Each band copies in the rows that it needs, goes through the whole chain, and copies its result
//! out. Rows that two bands need are computed twice. A *ladder* lists ways to band a program, each
//! the cheapest that needs an eighth less memory than the one above it.

mod chains;
mod rows;

use std::cell::OnceCell;
use std::ops::Range;

use chains::Chain;
use cloister_kernels::Layout;
use rows::{Operand, Rows};

use super::lifetimes::{Buffer, Lifetimes, live};
use crate::step::{Program, Slot, SlotId, Step};

/// A plan lives outside the budget, so bands may add only this many steps to it, copies aside.
const MOST_ADDED_STEPS: usize = 2000;

pub(super) struct Ladder<'a> {
    program: &'a Program,
    lifetimes: Lifetimes,
    /// The bytes in use at each step, and those of them that earlier steps made.
    live: Vec<usize>,
    held: Vec<usize>,
    /// The steps that depend on an input. The others make constants, before the chain that they are in.
    varying: Vec<usize>,
    /// For each of those, the chains that end with it.
    chains: Vec<OnceCell<Vec<Chain>>>,
}

pub(super) struct Rung {
    chains: Vec<Chain>,
    /// An estimate.
    peak: usize,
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
        let chains = vec![OnceCell::new(); varying.len()];
        Self { program, live: lifetimes.live(), lifetimes, held, varying, chains }
    }

    /// From the one with no bands down.
    pub fn rungs(&self) -> impl Iterator<Item = Rung> {
        let peak = self.varying.iter().map(|&step| self.live[step]).max().unwrap_or(0);
        let mut ceiling = None;
        std::iter::from_fn(move || {
            let rung = match ceiling {
                None => Rung { chains: Vec::new(), peak },
                Some(0) => return None,
                Some(ceiling) => self.cheapest_within(ceiling)?,
            };
            ceiling = Some(rung.peak / 8 * 7);
            Some(rung)
        })
    }

    fn step(&self, position: usize) -> &'a Step {
        &self.program.steps[self.varying[position]]
    }

    /// A shortest path: each step either fits as it is, or is in a chain that fits.
    fn cheapest_within(&self, ceiling: usize) -> Option<Rung> {
        // For each number of steps: the least cost, and the chain that it ends with.
        let mut best: Vec<Option<(f64, Option<&Chain>)>> = vec![Some((0.0, None))];
        for (last, &step) in self.varying.iter().enumerate() {
            let mut found =
                best[last].filter(|_| self.live[step] <= ceiling).map(|(cost, _)| (cost, None));
            let is_flat = |since: usize| {
                best[last.saturating_sub(since)].map(|best| best.0) == found.map(|found| found.0)
            };
            // A chain can only help if the steps that it could take in have cost something.
            if found.is_none() || !is_flat(chains::MOST_STEPS) {
                let chains = self.chains[last].get_or_init(|| self.chains(last));
                for chain in chains.iter().filter(|chain| chain.peak <= ceiling) {
                    let Some((before, _)) = best[*chain.steps.start()] else { continue };
                    if found.is_none_or(|(least, _)| before + chain.cost < least) {
                        found = Some((before + chain.cost, Some(chain)));
                    }
                }
            }
            best.push(found);
            if best.iter().rev().take(chains::MOST_STEPS).all(Option::is_none) {
                return None;
            }
        }
        let (mut rung, mut count, mut added) =
            (Rung { chains: Vec::new(), peak: 0 }, self.varying.len(), 0);
        while count > 0 {
            let chain = best[count]?.1;
            rung.peak =
                rung.peak.max(chain.map_or(self.live[self.varying[count - 1]], |chain| chain.peak));
            count = chain.map_or(count - 1, |chain| *chain.steps.start());
            added += chain.map_or(0, |chain| chain.bands * chain.steps.clone().count());
            rung.chains.extend(chain.cloned());
        }
        rung.chains.reverse();
        (added <= MOST_ADDED_STEPS).then_some(rung)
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
        let bytes = rows::bytes(shape.output, Layout::Blocked, own.len());
        made.push(add(rows::banded(&step.task, own), reads, bytes));
    }
    let (step, Rows { output, .. }) = links[links.len() - 1];
    let task = rows::copy(output, Layout::Blocked, &band, [&band, &(0..output.height)]);
    let reads = vec![made[made.len() - 1]];
    program.steps.push(Step { task, node: step.node, bands, reads, write: step.write });
}
