//! Resizing and padding along one axis of an image, by a table of the input positions that each
//! output position is made from.

use std::ops::Range;
use std::sync::Arc;

use cloister_kernels::{ImageLayout, ImageShape, LANES};

/// Resamples each plane of an image.
#[derive(Clone)]
pub(crate) struct Resampling {
    pub input: ImageShape,
    pub output: ImageShape,
    /// The layout of both.
    pub layout: ImageLayout,
    pub axis: ResampledAxis,
    pub table: Arc<ResamplingTable>,
}

#[derive(Clone, Copy)]
pub(crate) enum ResampledAxis {
    /// The rows. A band's input and output start at these positions of the table.
    Rows { first: [usize; 2] },
    /// An axis within each row, whose positions are `inner` pixels apart.
    Columns { inner: usize },
}

/// What each position along an output's axis is made from.
pub(crate) struct ResamplingTable {
    /// The length of the axis in the input.
    pub from: usize,
    entries: Entries,
    /// For each output position, a range that has its inputs. None is empty, and neither end ever
    /// moves back.
    spans: Vec<Range<u32>>,
}

pub(crate) enum Entries {
    /// Each position is a copy of an input, bit for bit, or else is `fill`.
    Copied { sources: Vec<Option<u32>>, fill: f32 },
    /// Each position is the sum of `taps` consecutive terms, each an input and its weight.
    Blended { terms: Vec<(u32, f32)>, taps: usize },
}

impl ResamplingTable {
    pub fn new(from: usize, entries: Entries) -> Self {
        // Positions are below `u32::MAX`, so this range is neutral in a union.
        let nothing = Range { start: u32::MAX, end: 0 };
        let union = |span: Range<u32>, at: u32| Range {
            start: span.start.min(at),
            end: span.end.max(at + 1),
        };
        let mut spans: Vec<Range<u32>> = match &entries {
            Entries::Copied { sources, .. } => {
                sources.iter().map(|at| at.iter().copied().fold(nothing.clone(), union)).collect()
            }
            Entries::Blended { terms, taps } => (terms.chunks(*taps))
                .map(|terms| terms.iter().map(|term| term.0).fold(nothing.clone(), union))
                .collect(),
        };
        let (mut start, mut end) = (from as u32 - 1, 0);
        for span in spans.iter_mut().rev() {
            start = start.min(span.start);
            span.start = start;
        }
        for span in &mut spans {
            end = end.max(span.end).max(span.start + 1);
            span.end = end;
        }
        Self { from, entries, spans }
    }

    /// The length of the axis in the output.
    pub fn to(&self) -> usize {
        self.spans.len()
    }

    /// A range of input positions that has all that `outputs` are made from.
    pub fn inputs(&self, outputs: &Range<usize>) -> Range<usize> {
        self.spans[outputs.start].start as usize..self.spans[outputs.end - 1].end as usize
    }

    pub fn heap_bytes(&self) -> usize {
        size_of_val(&self.spans[..])
            + match &self.entries {
                Entries::Copied { sources, .. } => size_of_val(&sources[..]),
                Entries::Blended { terms, .. } => size_of_val(&terms[..]),
            }
    }

    /// Computes positions of `len` floats each. Both slices start at their position in `first`.
    #[inline(always)]
    fn apply(&self, first: [usize; 2], len: usize, input: &[f32], output: &mut [f32]) {
        let source = |at: u32| &input[(at as usize - first[0]) * len..][..len];
        let outputs = output.chunks_exact_mut(len);
        match &self.entries {
            Entries::Copied { sources, fill } => {
                for (output, at) in outputs.zip(&sources[first[1]..]) {
                    match *at {
                        Some(at) => output.copy_from_slice(source(at)),
                        None => output.fill(*fill),
                    }
                }
            }
            Entries::Blended { terms, taps } => {
                for (output, terms) in outputs.zip(terms[first[1] * taps..].chunks_exact(*taps)) {
                    let (at, weight) = terms[0];
                    output.iter_mut().zip(source(at)).for_each(|(sum, x)| *sum = x * weight);
                    for &(at, weight) in &terms[1..] {
                        output.iter_mut().zip(source(at)).for_each(|(sum, x)| *sum += x * weight);
                    }
                }
            }
        }
    }
}

impl Resampling {
    /// The floats from one plane to the next, in the input and in the output.
    pub fn plane_lens(&self) -> [usize; 2] {
        [self.input, self.output]
            .map(|image| ImageShape { batch: 1, channels: 1, ..image }.len(self.layout))
    }

    /// Computes the whole planes that `output` has, from those at the start of `input`.
    pub fn run(&self, input: &[f32], output: &mut [f32]) {
        let pixel = if self.layout == ImageLayout::Blocked { LANES } else { 1 };
        let (first, len, [from, to]) = match self.axis {
            ResampledAxis::Rows { first } => {
                (first, self.input.width * pixel, [self.input.height, self.output.height])
            }
            ResampledAxis::Columns { inner } => {
                ([0; 2], inner * pixel, [self.table.from, self.table.to()])
            }
        };
        let [input_plane, output_plane] = self.plane_lens();
        for (input, output) in input.chunks(input_plane).zip(output.chunks_mut(output_plane)) {
            let lines = output[..self.output.pixels() * pixel].chunks_mut(to * len);
            for (input, output) in input.chunks(from * len).zip(lines) {
                // With a constant length, a pixel needs no loop.
                match len {
                    1 => self.table.apply(first, 1, input, output),
                    LANES => self.table.apply(first, LANES, input, output),
                    _ => self.table.apply(first, len, input, output),
                }
            }
        }
    }
}
