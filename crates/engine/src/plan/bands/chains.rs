//! The chains of steps that could run in bands, with about what each would need and cost.

use std::ops::RangeInclusive;

use super::Ladder;
use super::rows::{Rows, bytes};
use crate::plan::costs;
use crate::step::Step;

pub(super) const MOST_STEPS: usize = 12;
/// The rows of a band. They do not depend on the image, so that a smaller one has no worse choice.
const HEIGHTS: [usize; 18] =
    [1, 2, 3, 4, 8, 12, 16, 20, 28, 40, 56, 80, 112, 160, 224, 320, 448, 640];
const MOST_BANDS: usize = 64;
/// Neighbouring bands compute some rows twice. No step may compute over so many times its rows.
const MOST_REPETITION: usize = 2;

#[derive(Clone)]
pub(super) struct Chain {
    /// Positions among the steps that depend on an input.
    pub steps: RangeInclusive<usize>,
    /// The rows of the last output in each band.
    pub rows: usize,
    pub bands: usize,
    pub peak: usize,
    /// The steps and the cycles that it adds.
    pub added: usize,
    pub cost: f64,
}

/// One step of a chain, in a band in the middle of the image.
struct Link<'a> {
    step: &'a Step,
    shape: Rows,
    /// The rows that it computes, and those by which it moves on from one band to the next.
    rows: usize,
    advance: usize,
    /// The bands that are live while it runs, but for copies of its operands.
    live: usize,
    /// The rows that the chain makes of each operand, or zero.
    made: [usize; 2],
}

impl Ladder<'_> {
    /// Those that end with the step at `last`.
    pub(super) fn chains(&self, last: usize) -> Vec<Chain> {
        let mut chains = Vec::new();
        let Some(Rows { output, layout, .. }) = Rows::of(&self.step(last).task) else {
            return chains;
        };
        let usable =
            output.height.div_ceil(MOST_BANDS).min(HEIGHTS[HEIGHTS.len() - 1])..output.height;
        for rows in HEIGHTS.into_iter().filter(|rows| usable.contains(rows)) {
            let (bands, mut links, mut cost) = (output.height.div_ceil(rows), Vec::new(), 0.0);
            for first in (0..=last).rev().take(MOST_STEPS) {
                let Some(link) = self.link(first..=last, rows, &mut links) else { break };
                if link.rows > MOST_REPETITION * link.advance {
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
                chains.push(Chain { steps: first..=last, rows, bands, peak, added, cost });
            }
        }
        chains
    }

    /// The first of `steps` as a link before `later`, which are in reverse order. All that needs
    /// its output must be among them, and take it as rows.
    fn link<'a>(
        &'a self,
        steps: RangeInclusive<usize>,
        rows: usize,
        later: &mut [Link],
    ) -> Option<Link<'a>> {
        let step = self.step(*steps.start());
        let shape = Rows::of(&step.task)?;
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
                (rows, last_reader) = (rows.max(operand.count_under(link.rows)), index);
                advance = advance.max(link.advance * operand.axis.stride);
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
        Some(Link { step, shape, rows, advance, live, made: [0; 2] })
    }
}

impl Link<'_> {
    /// The bytes of operands that must be copied to have just the right rows.
    fn copies(&self) -> usize {
        let operands = self.shape.operands.iter().zip(&self.step.reads).zip(self.made);
        let copied = operands.filter_map(|((operand, read), made)| {
            let operand = operand.filter(|_| read.is_some())?;
            let rows = operand.count_under(self.rows);
            (rows != made).then(|| bytes(operand.image, operand.layout, rows))
        });
        copied.sum()
    }
}
