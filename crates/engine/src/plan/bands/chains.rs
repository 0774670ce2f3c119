//! The chains of steps that could run in bands, with estimates of their memory and cost.

use std::ops::RangeInclusive;

use super::BandPlanner;
use super::rows::{RowGeometry, bytes};
use crate::plan::costs;
use crate::step::Step;

pub(super) const MAX_STEPS: usize = 12;
/// The band heights that are tried. They do not depend on the image, so that a smaller image never
/// has worse choices.
const HEIGHTS: [usize; 18] =
    [1, 2, 3, 4, 8, 12, 16, 20, 28, 40, 56, 80, 112, 160, 224, 320, 448, 640];
const MAX_BANDS: usize = 64;
/// Neighbouring bands overlap. No step may compute more than this many times its rows in all.
const MAX_RECOMPUTATION: usize = 2;

/// Consecutive steps that each band goes through.
#[derive(Clone)]
pub(super) struct BandChain {
    /// Positions among the steps that depend on an input.
    pub steps: RangeInclusive<usize>,
    /// The rows of the last output in each band.
    pub rows: usize,
    pub bands: usize,
    pub peak: usize,
    /// The number of steps that it adds to the program.
    pub added: usize,
    /// The cycles that it adds.
    pub cost: f64,
}

/// One step of a chain, in a band in the middle of the image.
struct ChainStep<'a> {
    step: &'a Step,
    shape: RowGeometry,
    /// The rows that it computes in each band.
    rows: usize,
    /// How far down it moves from one band to the next.
    advance: usize,
    /// The bytes of bands that are live while it runs, not counting copies of its operands.
    live: usize,
    /// The rows that the chain computes of each operand, or zero if it comes from outside.
    made: [usize; 2],
}

impl BandPlanner<'_> {
    /// All chains that end with the step at position `last`.
    pub(super) fn chains(&self, last: usize) -> Vec<BandChain> {
        let mut chains = Vec::new();
        let Some(RowGeometry { output, layout, .. }) = RowGeometry::of(&self.step(last).task)
        else {
            return chains;
        };
        let usable =
            output.height.div_ceil(MAX_BANDS).min(HEIGHTS[HEIGHTS.len() - 1])..output.height;
        for rows in HEIGHTS.into_iter().filter(|rows| usable.contains(rows)) {
            let (bands, mut links, mut cost) = (output.height.div_ceil(rows), Vec::new(), 0.0);
            for first in (0..=last).rev().take(MAX_STEPS) {
                let Some(link) = self.link(first..=last, rows, &mut links) else { break };
                if link.rows > MAX_RECOMPUTATION * link.advance {
                    break;
                }
                cost += costs::of_bands(
                    &link.step.task,
                    link.shape.output,
                    [link.rows, link.advance],
                    bands,
                );
                links.push(link);
                let (copies, peak) = links.iter().fold((0, 0), |(copies, peak), link| {
                    (copies + link.copies(), peak.max(link.live + link.copies()))
                });
                let whole = bytes(output, layout, output.height);
                let cost = cost + costs::of_moving(copies * bands + whole);
                let peak = self.held[self.varying[first]] + whole + peak;
                let copying = links.iter().filter(|link| link.copies() > 0).count();
                let added = bands * (links.len() + copying + 1);
                chains.push(BandChain { steps: first..=last, rows, bands, peak, added, cost });
            }
        }
        chains
    }

    /// Extends the chain `later`, which is in reverse order, backwards by the first of `steps`.
    /// That fails unless every reader of the step's output is in the chain and reads it by rows.
    fn link<'a>(
        &'a self,
        steps: RangeInclusive<usize>,
        rows: usize,
        later: &mut [ChainStep],
    ) -> Option<ChainStep<'a>> {
        let step = self.step(*steps.start());
        let shape = RowGeometry::of(&step.task)?;
        let mut rows = if later.is_empty() { rows } else { 0 };
        let (mut last_reader, mut advance) = (later.len(), rows);
        for (index, link) in later.iter().enumerate().rev() {
            for position in
                (0..link.step.reads.len()).filter(|&at| link.step.reads[at] == Some(step.write))
            {
                let operand = (*link.shape.operands.get(position)?)?;
                if (operand.image, operand.layout) != (shape.output, shape.layout) {
                    return None;
                }
                (rows, last_reader) = (rows.max(operand.max_input_rows(link.rows)), index);
                advance =
                    advance.max((link.advance * operand.axis.stride).div_ceil(operand.repeats));
            }
        }
        let escapes = self.lifetimes.last_use[step.write.0] > self.varying[*steps.end()];
        if rows == 0 || (escapes && !later.is_empty()) {
            return None;
        }
        let live = bytes(shape.output, shape.layout, rows);
        for link in &mut later[last_reader..] {
            link.live += live;
            for (made, read) in link.made.iter_mut().zip(&link.step.reads) {
                *made = if *read == Some(step.write) { rows } else { *made };
            }
        }
        Some(ChainStep { step, shape, rows, advance, live, made: [0; 2] })
    }
}

impl ChainStep<'_> {
    /// The bytes of operands that must be copied, because their slots have other rows than it
    /// needs.
    fn copies(&self) -> usize {
        let operands = self.shape.operands.iter().zip(&self.step.reads).zip(self.made);
        let copied = operands.filter_map(|((operand, read), made)| {
            let operand = operand.filter(|_| read.is_some())?;
            let rows = operand.max_input_rows(self.rows);
            (rows != made).then(|| bytes(operand.image, operand.layout, rows))
        });
        copied.sum()
    }
}
