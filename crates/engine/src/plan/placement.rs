//! The addresses of a planned step's operands.

use std::ops::Range;

use super::tiling::Tiling;

/// Where a step reads and writes, and how it is tiled. Ranges are bytes of the working memory.
pub(crate) struct Placement {
    /// One for each of the step's reads. The first is absent if the step works in place.
    pub reads: Vec<Option<Location>>,
    /// Whether the output overwrites the first read.
    pub in_place: bool,
    pub write: Range<usize>,
    /// Memory for this step alone: scratch, and the weights that stream through.
    pub workspace: Range<usize>,
    pub tiling: Tiling,
}

/// Where an operand is: among the caller's inputs, or in the working memory.
pub(crate) enum Location {
    Input(usize),
    Pool(Range<usize>),
}
