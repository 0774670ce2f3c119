//! The steps that take each band through a chain.

use std::ops::Range;
use std::sync::Arc;

use cloister_kernels::{ImageLayout, ImageShape};

use super::chains::BandChain;
use super::rows::{self, RowGeometry, RowOperand};
use crate::ALIGN;
use crate::plan::Residency;
use crate::step::{ConvWeights, Program, Slot, SlotId, Step, Task};

/// Adds the steps that compute `steps`, one band after another.
pub(super) fn add_chain<'a>(
    program: &mut Program,
    residency: &Residency,
    steps: impl Iterator<Item = &'a Step>,
    chain: &BandChain,
) {
    let mut writer = BandWriter { program, links: Vec::new(), bands: chain.bands, node: None };
    for step in steps {
        let shape = RowGeometry::of(&step.task).expect("every step of a chain has a row geometry");
        let mut step = step.clone();
        if chain.holds_weights {
            writer.hold_weights(&mut step, residency);
        }
        writer.links.push(Link { step, shape, done: 0, pieces: Vec::new() });
    }
    for band in 1..=chain.bands {
        writer.add_band(band * chain.rows, band == chain.bands);
    }
}

struct BandWriter<'a> {
    program: &'a mut Program,
    links: Vec<Link<'a>>,
    bands: usize,
    /// The node that new steps belong to.
    node: Option<usize>,
}

/// One step of the chain.
struct Link<'a> {
    step: Step,
    shape: RowGeometry<'a>,
    /// The rows of its output that have been computed.
    done: usize,
    /// Those of them that can still be read, from the top down.
    pieces: Vec<Piece>,
}

/// A slot that holds some rows of an image.
#[derive(Clone)]
struct Piece {
    slot: SlotId,
    rows: Range<usize>,
}

impl<'a> BandWriter<'a> {
    /// Decrypts the weights of `step` once, before the first band.
    fn hold_weights(&mut self, step: &mut Step, residency: &Residency) {
        if let Task::Conv(conv) = &mut step.task
            && let ConvWeights::Stored { section } = conv.weights
        {
            self.node = step.node;
            let bytes = residency.len(section).next_multiple_of(ALIGN);
            step.reads[3] = Some(self.add(Task::Load { section }, Vec::new(), bytes));
            Arc::make_mut(conv).weights = ConvWeights::Loaded;
        }
    }

    /// Takes the chain's output down to the row `end`.
    fn add_band(&mut self, end: usize, is_last: bool) {
        let last = self.links.len() - 1;
        let mut ends = Vec::from_iter(self.links.iter().map(|link| link.done));
        ends[last] = end.min(self.links[last].shape.output.height);
        for index in (0..last).rev() {
            let active = self.readers(index).filter(|&(reader, _)| ends[reader] > 0);
            let needs = active.map(|(reader, operand)| operand.input_rows(&(0..ends[reader])).end);
            ends[index] = needs.fold(ends[index], usize::max);
        }

        let mut kept = Vec::new();
        for (index, &end) in ends.iter().enumerate() {
            self.node = self.links[index].step.node;
            if self.links[index].done < end {
                self.compute(index, end);
            }
            // Copied at once, so that the larger pieces can be freed by their last reader.
            let next = self.readers(index).filter_map(|(reader, operand)| {
                let is_open = !is_last && ends[reader] < self.links[reader].shape.output.height;
                is_open.then(|| operand.input_rows(&(ends[reader]..ends[reader] + 1)).start)
            });
            kept.push(next.min().filter(|&start| start < end).map(|start| {
                let Link { shape, ref pieces, .. } = self.links[index];
                self.gather(&pieces.clone(), (shape.output, shape.layout), start..end)
            }));
        }

        let Link { ref step, shape, ref pieces, .. } = self.links[last];
        let whole = Piece { slot: step.write, rows: 0..shape.output.height };
        self.copy(&pieces[0].clone(), &whole, (shape.output, shape.layout));
        for (link, kept) in self.links.iter_mut().zip(kept) {
            link.pieces = Vec::from_iter(kept);
        }
    }

    /// The links that read the output of link `index`, each with how it does.
    fn readers(&self, index: usize) -> impl Iterator<Item = (usize, RowOperand<'a>)> {
        let written = self.links[index].step.write;
        self.links.iter().enumerate().flat_map(move |(reader, link)| {
            let operands = link.shape.operands.iter().zip(&link.step.reads);
            operands.filter_map(move |(operand, &read)| {
                Some((reader, operand.filter(|_| read == Some(written))?))
            })
        })
    }

    /// Computes the rows of link `index` that are missing above `end`.
    fn compute(&mut self, index: usize, end: usize) {
        let Link { ref step, shape, done, .. } = self.links[index];
        let (task, mut reads) = (rows::banded(&step.task, &(done..end)), step.reads.clone());
        for (operand, read) in shape.operands.iter().zip(&mut reads) {
            let (Some(operand), Some(slot)) = (operand, read) else { continue };
            let pieces = match self.links.iter().find(|link| link.step.write == *slot) {
                Some(link) => link.pieces.clone(),
                None => vec![Piece { slot: *slot, rows: 0..operand.image.height }],
            };
            let rows = operand.input_rows(&(done..end));
            *slot = self.gather(&pieces, (operand.image, operand.layout), rows).slot;
        }
        let slot = self.add(task, reads, rows::bytes(shape.output, shape.layout, end - done));
        self.links[index].pieces.push(Piece { slot, rows: done..end });
        self.links[index].done = end;
    }

    /// A piece with exactly `rows`: one of `pieces`, or else a copy from them.
    fn gather(
        &mut self,
        pieces: &[Piece],
        (image, layout): (ImageShape, ImageLayout),
        rows: Range<usize>,
    ) -> Piece {
        if let Some(piece) = pieces.iter().find(|piece| piece.rows == rows) {
            return piece.clone();
        }
        let slot = self.program.slot(Slot::Pool(rows::bytes(image, layout, rows.len())));
        let whole = Piece { slot, rows };
        let copied: usize = pieces.iter().map(|it| self.copy(it, &whole, (image, layout))).sum();
        assert_eq!(copied, whole.rows.len(), "every row that a band reads was kept");
        whole
    }

    /// Copies the rows that both pieces have, and returns their number.
    fn copy(
        &mut self,
        from: &Piece,
        to: &Piece,
        (image, layout): (ImageShape, ImageLayout),
    ) -> usize {
        let common = from.rows.start.max(to.rows.start)..from.rows.end.min(to.rows.end);
        if !common.is_empty() {
            let task = rows::copy(image, layout, &common, [&from.rows, &to.rows]);
            self.add_into(to.slot, task, vec![Some(from.slot)]);
        }
        common.len()
    }

    fn add(&mut self, task: Task, reads: Vec<Option<SlotId>>, bytes: usize) -> SlotId {
        let write = self.program.slot(Slot::Pool(bytes));
        self.add_into(write, task, reads);
        write
    }

    fn add_into(&mut self, write: SlotId, task: Task, reads: Vec<Option<SlotId>>) {
        self.program.steps.push(Step { task, node: self.node, bands: self.bands, reads, write });
    }
}
