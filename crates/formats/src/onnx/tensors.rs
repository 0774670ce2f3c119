//! The many ways in which ONNX stores a tensor's data.

use std::ops::Range;
use std::path::{Component, Path};
use std::sync::Arc;

use bytemuck::cast_slice;
use cloister_graph::{DType, checked_len};

use super::int4;
use super::messages::{EXTERNAL, Tensor};
use crate::imported::{SourceFile, Weight, WeightData};

/// Converts a tensor. `raw` is the range of its raw data in `model`, if that was left on disk.
pub(super) fn weight(
    tensor: &Tensor,
    raw: Option<Range<u64>>,
    model: &Arc<SourceFile>,
) -> Result<Weight, String> {
    let shape = tensor.dims.iter().map(|&len| usize::try_from(len));
    let shape: Vec<usize> = shape.collect::<Result<_, _>>().map_err(|_| "a length is negative")?;
    if int4::is_int4(tensor) {
        return int4::weight(tensor, shape, |packed| weight(packed, raw, model));
    }
    let dtype = DType::from_onnx(tensor.data_type.into())?;
    let content = if tensor.data_location == EXTERNAL {
        if !model.is_on_disk() {
            return Err("its data is in another file; save the model as one file (in PyTorch, with external_data=False), or seal it".into());
        }
        external(tensor, checked_len(&shape)? * dtype.size(), &model.path)?
    } else if let Some(raw) = raw.filter(|raw| !raw.is_empty()) {
        WeightData::File { source_file: model.clone(), offset: raw.start, len: raw.end - raw.start }
    } else if !tensor.raw_data.is_empty() {
        WeightData::Memory(tensor.raw_data.clone())
    } else {
        // Narrow types are listed in wider words.
        let (words, width): (&[u8], _) = match dtype {
            DType::Float32 => (cast_slice(&tensor.float_data), 4),
            DType::Float64 => (cast_slice(&tensor.double_data), 8),
            DType::Int64 => (cast_slice(&tensor.int64_data), 8),
            DType::Uint32 | DType::Uint64 => (cast_slice(&tensor.uint64_data), 8),
            _ => (cast_slice(&tensor.int32_data), 4),
        };
        WeightData::Memory(
            words.chunks(width).flat_map(|word| &word[..dtype.size()]).copied().collect(),
        )
    };
    Weight::new(dtype, shape, content)
}

fn external(tensor: &Tensor, expected: usize, model: &Path) -> Result<WeightData, String> {
    let entry = |key: &str| tensor.external_data.iter().find(|entry| entry.key == key);
    let number = |key: &str, default: u64| {
        entry(key).map_or(Ok(default), |entry| {
            entry.value.parse().map_err(|_| format!("its {key} {:?} is not a number", entry.value))
        })
    };
    let location = Path::new(&entry("location").ok_or("its data has no location")?.value);
    let outside =
        || format!("its data, {location:?}, is outside the model's folder; move it there");
    if !location.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(outside());
    }
    let named = model.with_file_name(location);
    let real = named.canonicalize().map_err(|error| {
        format!("its data, {location:?}, must be beside the model, but cannot be opened: {error}")
    })?;
    // In Hugging Face's cache, the model and its data are both links into one other folder.
    let folders = [
        model.with_file_name(".").canonicalize(),
        model.canonicalize().map(|m| m.with_file_name("")),
    ];
    if !folders.iter().flatten().any(|folder| real.starts_with(folder)) {
        return Err(outside());
    }
    cloister_vault::read_start(&real).map_err(|error| error.to_string())?;
    let source_file = SourceFile::open_as(&real, &named).map_err(|error| error.to_string())?;
    Ok(WeightData::File {
        source_file,
        offset: number("offset", 0)?,
        len: number("length", expected as u64)?,
    })
}
