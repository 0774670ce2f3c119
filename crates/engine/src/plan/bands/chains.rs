//! The chains of steps that could run in bands, with about what each would need and cost.

use std::ops::RangeInclusive;

use cloister_kernels::{Layout, Winograd};

use super::Ladder;
use super::rows::{Rows, bytes};
use crate::plan::costs;
use crate::step::Step;

pub(super) const MOST_STEPS: usize = 12;
const BAND_COUNTS: [usize; 10] = [2, 3, 4, 6, 8, 12, 16, 24, 32, 48];
/// Neighbouring bands compute some rows twice. No step may take more than this many times its rows.
const MOST_REPETITION: usize = 2;

#[derive(Clone)]
pub(super) struct Chain {
    /// Positions among the steps that depend on an input.
    pub steps: RangeInclusive<usize>,
    /// The rows of the last output in each band.
    pub rows: usize,
    pub bands: usize,
    pub peak: usize,
    /// The cycles that it adds.
    pub cost: f64,
}

/// One step of a chain, in a band in the middle of the image.
struct Link<'a> {
    step: &'a Step,
    shape: Rows,
    rows: usize,
    /// The bands that are live while it runs, but for copies of its operands.
    live: usize,
    /// The rows that the chain makes of each operand, or zero.
    made: [usize; 2],
}

impl Ladder<'_> {
    /// Those that end with the step at `last`.
    pub(super) fn chains(&self, last: usize) -> Vec<Chain> {
        let mut chains = Vec::new();
        let Some(Rows { output, .. }) = Rows::of(&self.step(last).task) else { return chains };
        let mut heights = BAND_COUNTS.map(|count| output.height.div_ceil(count)).to_vec();
        heights
            .iter_mut()
            .filter(|rows| **rows > 4)
            .for_each(|rows| *rows = rows.next_multiple_of(Winograd::SIDE));
        heights.dedup();
        for rows in heights.into_iter().filter(|&rows| rows < output.height) {
            let (bands, mut links, mut cost) = (output.height.div_ceil(rows), Vec::new(), 0.0);
            for first in (0..=last).rev().take(MOST_STEPS) {
                let Some(link) = self.link(first..=last, rows, &mut links) else { break };
                let repetition = (link.rows * bands) as f64 / link.shape.output.height as f64;
                if first < last && repetition > MOST_REPETITION as f64 {
                    break;
                }
                cost += costs::of_bands(&link.step.task, link.shape.output, link.rows, bands);
                links.push(link);
                let (copies, peak) = links.iter().fold((0, 0), |(copies, peak), link| {
                    (copies + link.copies(), peak.max(link.live + link.copies()))
                });
                let whole = bytes(output, Layout::Blocked, output.height);
                let cost = cost + costs::of_moving(copies * bands + whole);
                let peak = self.held[self.varying[first]] + whole + peak;
                chains.push(Chain { steps: first..=last, rows, bands, peak, cost });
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
        let mut last_reader = later.len();
        for (index, link) in later.iter().enumerate().rev() {
            for position in
                (0..link.step.reads.len()).filter(|&at| link.step.reads[at] == Some(step.write))
            {
                let operand = (*link.shape.operands.get(position)?)?;
                if (operand.image, operand.layout) != (shape.output, Layout::Blocked) {
                    return None;
                }
                (rows, last_reader) = (rows.max(operand.count_under(link.rows)), index);
            }
        }
        let escapes = self.lifetimes.last_use[step.write.0] > self.varying[*steps.end()];
        if rows == 0 || (escapes && !later.is_empty()) {
            return None;
        }
        let live = bytes(shape.output, Layout::Blocked, rows);
        for link in &mut later[last_reader..] {
            link.live += live;
            for (made, read) in link.made.iter_mut().zip(&link.step.reads) {
                *made = if *read == Some(step.write) { rows } else { *made };
            }
        }
        Some(Link { step, shape, rows, live, made: [0; 2] })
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
