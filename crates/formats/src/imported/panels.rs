//! Packing weights into the layout that they are sealed in, and unpacking them.

use cloister_graph::{Constant, Layout, PANEL};
use cloister_vault::Reader;

use super::Weight;
use crate::Error;

/// About how much is read or written at once.
const SLAB_BYTES: usize = 2 << 20;

/// Passes the stored form of `weight` to `sink`, piece by piece. `saves_memory` uses smaller
/// buffers at the cost of more reads.
pub(super) fn write(
    weight: &Weight,
    layout: Layout,
    saves_memory: bool,
    sink: &mut dyn FnMut(&[u8]) -> Result<(), Error>,
) -> Result<(), Error> {
    if let Some((reader, section)) = weight.section_in(layout) {
        return reader.stream(section, &mut vec![0; reader.chunk_len()], sink);
    }
    #[cfg(feature = "files")]
    if let Some(matrix) = weight.matrix() {
        return matrix.write(sink);
    }
    let (read, size) = (weight.reader()?, weight.dtype.size());
    let mut slab = Vec::new();
    let Layout::Panels(axis) = layout else {
        for start in (0..weight.byte_len()).step_by(SLAB_BYTES) {
            slab.resize(SLAB_BYTES.min(weight.byte_len() - start), 0);
            read(start, &mut slab)?;
            sink(&slab)?;
        }
        return Ok(());
    };

    let (outputs, depth) = Layout::matrix(axis, &weight.shape).expect("the layout suits the shape");
    // Columns take a read for each row, so a slab of them is made wide enough to be worth it.
    let least = if axis != 1 || saves_memory { PANEL } else { 64 * PANEL };
    let step = (SLAB_BYTES / (depth * size)).next_multiple_of(PANEL).max(least);
    let mut piece = Vec::with_capacity(SLAB_BYTES / 8);
    for first in (0..outputs).step_by(step) {
        let count = step.min(outputs - first);
        slab.resize(count * depth * size, 0);
        if axis != 1 {
            read(first * depth * size, &mut slab)?;
        } else {
            for (k, row) in slab.chunks_mut(count * size).enumerate() {
                read((k * outputs + first) * size, row)?;
            }
        }
        for (panel, k) in (0..count).step_by(PANEL).flat_map(|p| (0..depth).map(move |k| (p, k))) {
            let end = piece.len() + PANEL * size;
            for output in panel..count.min(panel + PANEL) {
                let index = if axis != 1 { output * depth + k } else { k * count + output };
                match size {
                    4 => piece.extend_from_slice(&slab.as_chunks::<4>().0[index]),
                    _ => piece.extend_from_slice(&slab[index * size..][..size]),
                }
            }
            piece.resize(end, 0);
            if end >= SLAB_BYTES / 8 {
                sink(&piece)?;
                piece.clear();
            }
        }
    }
    sink(&piece)
}

/// Decrypts the constant in `section`, and unpacks it into row-major order.
pub(crate) fn read(
    reader: &Reader,
    section: usize,
    (constant, layout): (&Constant, Layout),
) -> Result<Vec<u8>, Error> {
    if let Layout::Blocks(_) = layout {
        let problem = format!("{:?} is in blocks, but is not used as a matrix", constant.name);
        return Err(Error::invalid(reader.path(), problem));
    }
    let len = constant.shape.iter().product::<usize>() * constant.dtype.size();
    let (mut plain, mut start) = (vec![0; len], 0);
    reader.stream(section, &mut vec![0; reader.chunk_len()], |stored| {
        restore((constant, layout), start, stored, &mut plain);
        start += stored.len();
        Ok::<_, Error>(())
    })?;
    Ok(plain)
}

/// The values of a sealed model's constant of `float32`, in row-major order.
#[cfg(feature = "files")]
pub(crate) fn read_floats(reader: &Reader, constant: &Constant) -> Result<Vec<f32>, Error> {
    use cloister_graph::{DType, Data};

    let bytes = match constant.data {
        Data::Inline(ref bytes) => bytes.clone(),
        Data::Section { index, layout } => read(reader, index, (constant, layout))?,
    };
    let len = cloister_graph::checked_len(&constant.shape);
    if constant.dtype != DType::Float32 || len != Ok(bytes.len() / 4) {
        return Err(Error::invalid(reader.path(), format!("{:?} is not float32", constant.name)));
    }
    Ok(bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect())
}

/// Puts `stored`, which starts at byte `start` of a section in `layout`, where it belongs in the
/// plain bytes of `constant`.
fn restore((constant, layout): (&Constant, Layout), start: usize, stored: &[u8], plain: &mut [u8]) {
    let Layout::Panels(axis) = layout else {
        return plain[start..][..stored.len()].copy_from_slice(stored);
    };
    let (outputs, depth) = Layout::matrix(axis, &constant.shape).expect("a checked layout");
    let size = constant.dtype.size();
    for (row, number) in stored.chunks(PANEL * size).zip(start / (PANEL * size)..) {
        let (first, k) = (number / depth * PANEL, number % depth);
        for (element, output) in row.chunks(size).zip(first..outputs) {
            let index = if axis != 1 { output * depth + k } else { k * outputs + output };
            plain[index * size..][..size].copy_from_slice(element);
        }
    }
}
