//! Which values of a forward pass training has kernels for. The graph may be hostile, so whatever a
//! kernel assumes beyond the graph's own rules is checked here.

use cloister_graph::{DType, Graph, Layout, Op, Source, ValueId, Window1d};
use cloister_kernels::{ImageLayout, ImageShape};

use super::refusals::Refusals;
use super::{flat, image};

/// The most floats in one example's tensor, including padding. It keeps the kernels' offsets within
/// 32 bits.
const MAX_LEN: usize = 1 << 28;
const NOT_FLOATS: &str = "its weights must be stored as plain float32, not computed or quantized";
const NOT_AN_IMAGE: &str = "it is trained only on one image, or one sequence, for each example";

pub(super) fn check(graph: &Graph, refusals: &mut Refusals) {
    let (users, shared) = (graph.users(), graph.shared());
    for (id, value) in graph.values().iter().enumerate() {
        if let Source::Computed { node, .. } = value.source
            && !users[id].is_empty()
            && let Err(problem) = check_value(graph, ValueId(id), (&users, &shared))
        {
            refusals.add(node, problem);
        }
    }
}

fn check_value(
    graph: &Graph,
    id: ValueId,
    (users, shared): (&[Vec<Option<ValueId>>], &[bool]),
) -> Result<(), &'static str> {
    let (value, operands) = (&graph[id], graph[id].operands());
    let ensure = |holds: bool, problem| if holds { Ok(()) } else { Err(problem) };
    let too_large = "one example's tensor takes over 1 GiB";
    let works_on_images = || {
        let images = [operands[0], id].map(|x| image(&graph[x].shape));
        let [Some(input), Some(output)] = images else { return Err(NOT_AN_IMAGE) };
        ensure(!shared[operands[0].0] && !graph[operands[0]].is_empty(), NOT_AN_IMAGE)?;
        ensure(fits_a_tile(input) && fits_a_tile(output), too_large)
    };
    let is_stored = |x: ValueId, is_packed: bool| {
        let has_layout = matches!(graph[graph.origin(x)].source, Source::Stored { layout, .. }
            if (layout != Layout::Plain) == is_packed);
        has_layout && graph[x].dtype == DType::Float32
    };
    let op = value.op().expect("it is computed");
    if matches!(op, Op::Conv { .. } | Op::BatchNorm { .. } | Op::Pool { .. } | Op::Dropout { .. }) {
        ensure(value.dtype == DType::Float32, "only float32 is trained")?;
    }
    match op {
        Op::Reshape => return Ok(()),
        Op::Conv { .. } => {
            ensure(is_stored(operands[1], true), NOT_FLOATS)?;
            ensure(operands[2..].iter().all(|x| shared[x.0]), "its bias depends on the input")?;
            if !is_dense(graph, id) {
                works_on_images()?;
            }
        }
        Op::BatchNorm { .. } => {
            works_on_images()?;
            let channels = value.shape.get(1).copied().unwrap_or(1);
            for &x in &operands[1..] {
                ensure(is_stored(x, false), NOT_FLOATS)?;
                ensure(graph[x].len() == channels, "it needs one value for each channel")?;
                let is_own = [x, graph.origin(x)].iter().all(|x| users[x.0].len() == 1);
                ensure(is_own, "it shares its weights with another layer")?;
            }
        }
        Op::Gather => {
            ensure(!graph[operands[0]].is_empty(), "it looks up rows of an empty tensor")?
        }
        Op::Pool { .. } => works_on_images()?,
        Op::QuantizedConv { .. } | Op::Nibbles { .. } => return Err(NOT_FLOATS),
        Op::Recurrent(_) | Op::Trees => return Err("recurrent layers and trees are not trained"),
        _ => {}
    }
    ensure(fits_a_tile(flat((value.len() * value.dtype.size()).div_ceil(4))), too_large)
}

pub(super) fn fits_a_tile(image: ImageShape) -> bool {
    image.len(ImageLayout::Blocked) <= MAX_LEN
}

/// Whether `layer` multiplies rows with a stored matrix.
pub(super) fn is_dense(graph: &Graph, layer: ValueId) -> bool {
    match graph[layer].op() {
        Some(Op::Conv { window, groups: 1, .. }) => {
            let is_row = |x: ValueId| graph[x].shape[2..] == [1, 1];
            *window == [Window1d::POINT; 3] && is_row(layer) && is_row(graph[layer].operands()[0])
        }
        op => op == Some(&Op::Linear),
    }
}
