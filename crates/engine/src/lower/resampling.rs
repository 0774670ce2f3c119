//! Recognizes resizing and padding in their primitives. Along each axis they become one step, which
//! keeps the image's layout and can run in bands.

use std::sync::Arc;

use cloister_graph::{Binary, Op, Source, ValueId, View, strides};
use cloister_kernels::{ImageLayout, LANES};

use super::layouts::{blocked_bytes, image};
use super::matcher::PatternMatcher;
use super::{Lowered, Lowering};
use crate::resampling::{Entries, ResampledAxis, Resampling, ResamplingTable};
use crate::step::Task;

/// The most entries in all tables of a program. What is beyond them runs as its primitives.
pub(super) const MAX_TABLE_ENTRIES: usize = 1 << 20;
/// The most terms that are matched as one sum.
const MAX_TAPS: usize = 64;

/// A resampling of `source`, seen as an image of `shape`.
#[derive(Clone)]
pub(super) struct ResamplingMatch {
    source: ValueId,
    shape: Vec<usize>,
    axis: usize,
    table: Arc<ResamplingTable>,
}

/// The positions along an axis that a primitive takes.
#[derive(Clone, Copy)]
enum Picks<'a> {
    Listed(View<'a>),
    /// Each position in turn, this often.
    Repeated(usize),
}

/// One term of a weighted sum: positions along `axis` of `source`, and a weight for each.
struct Term<'a> {
    source: ValueId,
    axis: usize,
    picks: Picks<'a>,
    weights: View<'a>,
}

impl Picks<'_> {
    /// `None` for an index that is out of range, which is left for a run to report.
    fn get(self, at: usize, extent: usize) -> Option<u32> {
        match self {
            Self::Listed(indices) => indices.get(at).index(extent).ok()?.try_into().ok(),
            Self::Repeated(times) => (at / times).try_into().ok(),
        }
    }
}

/// The axes along which an image or a volume of `shape` has pixels.
fn pixel_axes(shape: &[usize]) -> std::ops::Range<usize> {
    2..if matches!(shape.len(), 4 | 5) { shape.len() } else { 2 }
}

/// The elements of `shape` before, along and after `axis`.
fn around(shape: &[usize], axis: usize) -> [usize; 3] {
    [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()]
}

impl<'a> Lowering<'a> {
    pub(super) fn resample(&mut self, id: ValueId, found: ResamplingMatch) -> Lowered<bool> {
        let ResamplingMatch { source, mut shape, axis, table } = found;
        let (input, [.., inner]) = (image(&shape).expect("it has pixels"), around(&shape, axis));
        shape[axis] = table.to();
        let output = image(&shape).expect("it has pixels");
        // Blocks would multiply the size of a few channels.
        let blocked = (self.is_blocked_as(source, input) && input.channels >= LANES / 2)
            .then_some(output)
            .filter(|output| output.pixels() > 1);
        let (layout, read, bytes) = match blocked {
            Some(_) => (ImageLayout::Blocked, self.blocked(source, input)?, blocked_bytes(output)?),
            None => (ImageLayout::Plain, self.plain(source), self.plain_bytes(id)),
        };
        let axis = match axis {
            2 => ResampledAxis::Rows { first: [0; 2] },
            _ => ResampledAxis::Columns { inner },
        };
        let task = Task::Resample(Arc::new(Resampling { input, output, layout, axis, table }));
        let slot = self.step(task, vec![Some(read)], bytes);
        self.set(id, slot, blocked);
        Ok(true)
    }

    /// Matches nearest-neighbour resizing: a gather or a repetition along one axis of an image.
    pub(super) fn nearest(&self, id: ValueId) -> Option<ResamplingMatch> {
        let lines = &self.graph[self.graph[id].operands()[0]];
        let source = *lines.operands().first().filter(|_| lines.op() == Some(&Op::Reshape))?;
        let shape = self.graph[source].shape.clone();
        let (axis, picks) = pixel_axes(&shape)
            .filter(|_| self.is_float(id))
            .find_map(|axis| Some((axis, self.picks(id, around(&shape, axis))?)))?;
        let (from, to) = (shape[axis], self.graph[id].len() / (lines.len() / shape[axis]));
        self.reserve_table(from, to)?;
        let sources = (0..to).map(|at| picks.get(at, from).map(Some)).collect::<Option<_>>()?;
        let table = ResamplingTable::new(from, Entries::Copied { sources, fill: 0.0 });
        Some(ResamplingMatch { source, shape, axis, table: Arc::new(table) })
    }

    /// Matches padding: an image between margins that are slices of it, or hold one constant.
    pub(super) fn padding(&self, id: ValueId, axis: usize) -> Option<ResamplingMatch> {
        let (graph, parts) = (self.graph, self.graph[id].operands());
        if !pixel_axes(&graph[id].shape).contains(&axis) || !self.is_float(id) || parts.len() > 3 {
            return None;
        }
        parts.iter().find_map(|&source| {
            let (shape, mut fill) = (graph[source].shape.clone(), None);
            let mut run = |part: ValueId| match self.slice_of(part, source, axis) {
                Some(slice) => Some(Some(slice)),
                None => {
                    let value = self.uniform(part)?;
                    (fill.get_or_insert(value).to_bits() == value.to_bits()).then_some(None)
                }
            };
            let runs: Vec<_> = parts.iter().map(|&part| run(part)).collect::<Option<_>>()?;
            self.reserve_table(shape[axis], graph[id].shape[axis])?;
            let sources = parts.iter().zip(runs).flat_map(|(&part, run)| {
                (0..graph[part].shape[axis] as isize)
                    .map(move |at| run.map(|[first, step]| (first + at * step) as u32))
            });
            let entries = Entries::Copied { sources: sources.collect(), fill: fill.unwrap_or(0.0) };
            let table = Arc::new(ResamplingTable::new(shape[axis], entries));
            Some(ResamplingMatch { source, shape, axis, table })
        })
    }

    /// If `part` is `source` or a slice of it along `axis`, its first position and its step.
    fn slice_of(&self, part: ValueId, source: ValueId, axis: usize) -> Option<[isize; 2]> {
        let (value, shape) = (&self.graph[part], &self.graph[source].shape);
        if self.graph[part].shape == *shape && self.root(part) == self.root(source) {
            return Some([0, 1]);
        }
        let &Op::View { start, strides: steps } = value.op()? else { return None };
        let (own, start) = (strides(shape), start as isize);
        let [first, step] = [start, steps[axis]].map(|at| at / own[axis]);
        let last = first + step * (value.shape[axis] as isize - 1);
        let is_whole =
            |other: usize| other == axis || shape[other] == 1 || steps[other] == own[other];
        let is_slice = value.operands() == [source]
            && (0..shape.len()).all(is_whole)
            && [first, step].map(|at| at * own[axis]) == [start, steps[axis]]
            && [first, last].iter().all(|at| (0..shape[axis] as isize).contains(at));
        is_slice.then_some([first, step])
    }

    /// The value of all elements of `id`, if it is a constant or a view of one with only one value.
    fn uniform(&self, id: ValueId) -> Option<f32> {
        let value = &self.graph[self.root(id)];
        let is_view = matches!(value.op(), Some(Op::View { .. }));
        let constant = self.literal(if is_view { value.operands()[0] } else { id })?;
        let mut elements = constant.bytes.chunks(constant.dtype.size());
        let first = elements.next()?;
        elements.all(|other| other == first).then(|| constant.get(0).real() as f32)
    }

    /// What `id` takes along the middle axis of its first operand, if that is all that it does.
    fn picks(&self, id: ValueId, lines @ [outer, extent, inner]: [usize; 3]) -> Option<Picks<'a>> {
        let value = &self.graph[id];
        match (value.op()?, value.operands(), &value.shape[..]) {
            (Op::Gather, &[x, indices], _) if self.graph[x].shape == lines => {
                self.literal(indices).map(Picks::Listed)
            }
            (&Op::View { start: 0, strides }, &[x], &[rows, times, len]) => {
                let repeats = (rows, len) == (outer * extent, inner)
                    && self.graph[x].len() == rows * len
                    && strides[..2] == [inner as isize, 0]
                    && (inner == 1 || strides[2] == 1);
                repeats.then_some(Picks::Repeated(times))
            }
            _ => None,
        }
    }

    fn literal(&self, id: ValueId) -> Option<View<'a>> {
        match &self.graph[self.root(id)].source {
            Source::Literal(tensor) => Some(tensor.view()),
            _ => None,
        }
    }

    /// Takes room for a table of `entries` over an axis of `extent` positions, if there is any.
    fn reserve_table(&self, extent: usize, entries: usize) -> Option<()> {
        let left = self.table_room.get().checked_sub(entries)?;
        (1..u32::MAX as usize).contains(&extent).then(|| self.table_room.set(left))
    }
}

impl<'a> PatternMatcher<'a> {
    /// Matches linear or cubic resizing: a sum of weighted picks along one axis of one image.
    pub(super) fn interpolation(&mut self, id: ValueId) -> Option<ResamplingMatch> {
        let (lowering, mut terms, mut sum) = (self.lowering, Vec::new(), id);
        loop {
            let value = &lowering.graph[sum];
            let (Op::Binary(Binary::Add), &[earlier, last]) = (value.op()?, value.operands())
            else {
                return None;
            };
            terms.push(self.term(last, id).filter(|_| terms.len() + 1 < MAX_TAPS)?);
            if let Some(first) = self.attempt(|matcher| matcher.term(earlier, id)) {
                terms.push(first);
                break;
            }
            sum = self.enter(earlier, 1).filter(|_| self.shape(earlier) == self.shape(id))?.0;
            if self.shape(sum) != self.shape(id) {
                return None;
            }
        }
        terms.reverse();
        let Term { source, axis, .. } = terms[0];
        let is_alike =
            |term: &Term| term.axis == axis && lowering.root(term.source) == lowering.root(source);
        if !terms.iter().all(is_alike) {
            return None;
        }
        let (mut shape, taps) = (self.shape(id).to_vec(), terms.len());
        let [outer, to, inner] = around(&shape, axis);
        let from = self.len(source) / (outer * inner);
        shape[axis] = from;
        lowering.reserve_table(from, to * taps)?;
        let entries = (0..to).flat_map(|at| {
            let entry =
                move |it: &Term| Some((it.picks.get(at, from)?, it.weights.get(at).real() as f32));
            terms.iter().map(entry)
        });
        let entries = Entries::Blended { terms: entries.collect::<Option<_>>()?, taps };
        let table = Arc::new(ResamplingTable::new(from, entries));
        Some(ResamplingMatch { source, shape, axis, table })
    }

    /// Matches `id` as one term of the sum `whole`.
    fn term(&mut self, id: ValueId, whole: ValueId) -> Option<Term<'a>> {
        let (product, Op::Binary(Binary::Mul), &[picked, list]) = self.enter(id, 1)? else {
            return None;
        };
        let (shape, weights) = (self.shape(whole), self.lowering.literal(list)?);
        let own = self.shape(list);
        let is_along = |&axis: &usize| own[axis] == shape[axis] && own[axis] == self.len(list);
        if own.len() != shape.len() || [id, product, picked].iter().any(|&x| self.shape(x) != shape)
        {
            return None;
        }
        let axis = pixel_axes(shape).find(is_along)?;
        let (taken, _, &[source, ..]) = self.enter(picked, 1)? else { return None };
        let [outer, _, inner] = around(shape, axis);
        let picks =
            self.lowering.picks(taken, [outer, self.len(source) / (outer * inner), inner])?;
        Some(Term { source, axis, picks, weights })
    }
}
