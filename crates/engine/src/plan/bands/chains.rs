//! The chains of steps that could run in bands, with estimates of their memory and cost.

use std::ops::RangeInclusive;

use super::BandPlanner;
use super::rows::{MAX_OPERANDS, RowGeometry, bytes};
use crate::plan::costs::CostModel;
use crate::step::{ConvWeights, Step, Task};

pub(super) const MAX_STEPS: usize = 16;
/// The band heights that are tried. They do not depend on the image, so that a smaller image never
/// has worse choices.
const HEIGHTS: [usize; 18] =
    [1, 2, 3, 4, 8, 12, 16, 20, 28, 40, 56, 80, 112, 160, 224, 320, 448, 640];
const MAX_BANDS: usize = 64;
const COSTS: CostModel = CostModel::NEUTRAL;

/// Consecutive steps that each band goes through.
#[derive(Clone)]
pub(super) struct BandChain {
    /// Positions among the steps that depend on an input.
    pub steps: RangeInclusive<usize>,
    /// The rows of the last output in each band.
    pub rows: usize,
    pub bands: usize,
    /// Whether its weights are decrypted once and held, rather than streamed for each band.
    pub holds_weights: bool,
    pub peak: usize,
    /// The number of steps that it adds to the program.
    pub added: usize,
    /// The cycles that it adds.
    pub cost: f64,
}

/// One step of a chain. Its pairs are for the first band and for each later one. The first band is
/// the tallest, since it has no rows from before.
struct ChainStep<'a> {
    step: &'a Step,
    shape: RowGeometry<'a>,
    /// The rows that it computes.
    rows: [usize; 2],
    /// The bytes of its output that are kept for the next band.
    kept: usize,
    /// The bytes of bands that are live while it runs, not counting copies of its operands.
    live: [usize; 2],
    /// The part of those that is needed only until its operands are copied.
    freed: [usize; 2],
    /// The bytes that must be copied of each operand, because its slot has other rows than needed.
    copied: [[usize; 2]; MAX_OPERANDS],
}

impl BandPlanner<'_> {
    /// All chains that end with the step at position `last`.
    pub(super) fn chains(&self, last: usize) -> Vec<BandChain> {
        let mut chains = Vec::new();
        let Some(RowGeometry { output, layout, .. }) = RowGeometry::of(&self.step(last).task)
        else {
            return chains;
        };
        let whole = bytes(output, layout, output.height);
        let usable =
            output.height.div_ceil(MAX_BANDS).min(HEIGHTS[HEIGHTS.len() - 1])..output.height;
        for rows in HEIGHTS.into_iter().filter(|rows| usable.contains(rows)) {
            let (bands, mut links) = (output.height.div_ceil(rows), Vec::new());
            let (mut cost, mut weights) = (COSTS.of_moving(whole), 0);
            for first in (0..=last).rev().take(MAX_STEPS) {
                let Some(link) = self.link(first..=last, rows, &mut links) else { break };
                cost += COSTS.of_bands(&link.step.task, link.shape.output, link.rows[1], bands);
                weights += self.stored_weights(link.step);
                links.push(link);

                let kept: usize = links.iter().map(|link| link.kept).sum();
                let peak = links.iter().map(|link| link.peak(0).max(link.peak(1) + kept)).max();
                let copied: usize = links.iter().map(|link| link.copies(1)).sum();
                let copying = links.iter().map(ChainStep::copying_steps).sum::<usize>() + 1;
                let held = BandChain {
                    steps: first..=last,
                    rows,
                    bands,
                    holds_weights: true,
                    peak: self.held[self.varying[first]] + whole + peak.unwrap_or(0) + weights,
                    added: bands * (links.len() + copying) + links.len(),
                    cost: cost + bands as f64 * COSTS.of_moving(copied + kept),
                };
                if weights > 0 {
                    chains.push(BandChain {
                        holds_weights: false,
                        peak: held.peak - weights,
                        cost: held.cost + (bands - 1) as f64 * COSTS.of_decrypting(weights),
                        ..held.clone()
                    });
                }
                chains.push(held);
            }
        }
        chains
    }

    fn stored_weights(&self, step: &Step) -> usize {
        match &step.task {
            Task::Conv(conv) if let ConvWeights::Stored { section } = conv.weights => {
                self.residency.len(section)
            }
            _ => 0,
        }
    }

    /// Extends the chain `later`, which is in reverse order, backwards by the first of `steps`.
    /// That fails unless every reader of the step's output is in the chain and reads it by rows.
    fn link<'a>(
        &'a self,
        steps: RangeInclusive<usize>,
        band: usize,
        later: &mut [ChainStep],
    ) -> Option<ChainStep<'a>> {
        let step = self.step(*steps.start());
        let shape = RowGeometry::of(&step.task)?;
        let size = |rows| if rows == 0 { 0 } else { bytes(shape.output, shape.layout, rows) };
        // For each reader: where its first band's input ends, and where its second one's starts.
        let mut readers = Vec::new();
        let mut rows = if later.is_empty() { [band; 2] } else { [0; 2] };
        for (index, link) in later.iter().enumerate() {
            for position in
                (0..link.step.reads.len()).filter(|&at| link.step.reads[at] == Some(step.write))
            {
                let operand = (*link.shape.operands.get(position)?)?;
                if (operand.image, operand.layout) != (shape.output, shape.layout) {
                    return None;
                }
                let [first, advance] = link.rows;
                let end = operand.input_rows(&(0..first)).end;
                let advance = operand.map.advance(advance);
                rows = [rows[0].max(end), rows[1].max(advance.min(shape.output.height))];
                readers.push((index, position, end, operand.input_rows(&(first..first + 1)).start));
            }
        }
        let escapes = self.lifetimes.last_use[step.write.0] > self.varying[*steps.end()];
        if rows[0] == 0 || rows[0] == shape.output.height || (escapes && !later.is_empty()) {
            return None;
        }

        let restart = readers.iter().map(|&(.., start)| start).fold(rows[0], usize::min);
        let kept = size(rows[0] - restart);
        let live = rows.map(|rows| size(rows) + kept);
        for &(index, position, end, start) in &readers {
            let copied = &mut later[index].copied[position];
            let is_exact = [end == rows[0], end == rows[0] && start == end];
            *copied = [0, 1].map(|at| if is_exact[at] { 0 } else { copied[at] });
        }
        if let Some(&(index, position, ..)) = readers.first() {
            for at in 0..2 {
                later[index..].iter_mut().for_each(|link| link.live[at] += live[at]);
                if later[index].copied[position][at] > 0 {
                    later[index].freed[at] += size(rows[at]);
                }
            }
        }
        let copied = std::array::from_fn(|position| match shape.operands[position] {
            Some(operand) if step.reads.get(position).is_some_and(Option::is_some) => {
                [operand.input_rows(&(0..rows[0])).len(), operand.band_input_rows(rows[1])]
                    .map(|rows| bytes(operand.image, operand.layout, rows))
            }
            _ => [0; 2],
        });
        Some(ChainStep { step, shape, rows, kept, live, freed: [0; 2], copied })
    }
}

impl ChainStep<'_> {
    fn copies(&self, band: usize) -> usize {
        self.copied.iter().map(|copied| copied[band]).sum()
    }

    /// Its output can reuse the memory of the bands that its operands were copied from.
    fn peak(&self, band: usize) -> usize {
        let output = bytes(self.shape.output, self.shape.layout, self.rows[band]);
        self.live[band] + self.copies(band) - self.freed[band].min(output)
    }

    /// Kept rows are copied out, and then into a reader's operand.
    fn copying_steps(&self) -> usize {
        self.copied.iter().filter(|copied| copied[1] > 0).count() + 2 * usize::from(self.kept > 0)
    }
}
