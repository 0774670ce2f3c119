//! The safetensors format: the length of a header (8 bytes), the header as JSON, and the tensors.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use cloister_graph::BlockFormat;
use serde::Deserialize;
use serde_json::{Map, json};

use super::config::shortened;
use super::tensor::{StoredTensor, TensorInfo, Tensors, about, in_order};
use super::{Config, Refusal};
use crate::Error;
use crate::imported::SourceFile;

pub(super) const SINGLE: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";
const MAX_HEADER_BYTES: u64 = 16 << 20;
const MAX_SHARDS: usize = 512;
const MAX_TENSORS: usize = 100_000;
const DTYPES: [(&str, BlockFormat); 3] =
    [("F32", BlockFormat::F32), ("F16", BlockFormat::F16), ("BF16", BlockFormat::BF16)];

/// The files of a folder's weights, by name, and the tensors in them.
#[derive(Default)]
pub(super) struct Shards {
    pub files: BTreeMap<String, Arc<SourceFile>>,
    pub tensors: Tensors,
}

/// The entry `__metadata__` has none of these fields.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

/// Reads the headers of `model.safetensors`, or else of the shards that the index names.
pub(super) fn read(folder: &Path) -> Result<Shards, Refusal> {
    let mut names = vec![SINGLE.to_owned()];
    if !crate::folder::has(folder, SINGLE)
        && let Some(index) = Config::read(folder, INDEX)?
    {
        let places = index.nested("weight_map")?.ok_or_else(|| index.missing("weight_map"))?;
        let place = |tensor: &String| {
            let kind = "the name of a file in the same folder";
            let name =
                places.typed(tensor, kind, |it| it.as_str().filter(|it| is_file_name(it)))?;
            name.map(str::to_owned).ok_or_else(|| places.missing(tensor))
        };
        names = places.entries.keys().map(place).collect::<Result<_, _>>()?;
        names.sort_unstable();
        names.dedup();
    }
    if names.len() > MAX_SHARDS {
        return Err(format!("it has over {MAX_SHARDS} shards; save it in larger ones").into());
    }
    let mut shards = Shards::default();
    for name in names {
        let path = folder.join(&name);
        cloister_vault::read_start(&path)?;
        let file = SourceFile::open(&path)?;
        add_tensors(&file, &mut shards.tensors).map_err(|refusal| refusal.at(&path))?;
        shards.files.insert(name, file);
    }
    Ok(shards)
}

/// The start of a file in which `tensors` follow in their order.
pub(crate) fn header(tensors: &[TensorInfo]) -> Vec<u8> {
    let (mut entries, mut end) = (Map::new(), 0);
    entries.insert("__metadata__".into(), json!({"format": "pt"}));
    for tensor @ TensorInfo { name, shape, format } in tensors {
        let len = tensor.byte_len();
        let dtype = DTYPES.iter().find(|(_, own)| own == format).map(|(dtype, _)| dtype);
        let entry = json!({"dtype": dtype, "shape": shape, "data_offsets": [end, end + len]});
        entries.insert(name.clone(), entry);
        end += len;
    }
    let mut json = json!(entries).to_string().into_bytes();
    json.resize(json.len().next_multiple_of(8), b' ');
    [&(json.len() as u64).to_le_bytes()[..], &json].concat()
}

/// Whether `name` names a file within a folder, and nothing outside it.
pub(super) fn is_file_name(name: &str) -> bool {
    Path::new(name).file_name().is_some_and(|own| own == name)
}

pub(super) fn add_tensors(file: &Arc<SourceFile>, tensors: &mut Tensors) -> Result<(), Refusal> {
    let damaged = |why: &str| {
        let problem = format!("it is not a whole safetensors file ({why}); download it again");
        Error::invalid(&file.path, problem)
    };
    let start = file.read(0, file.len.min(8) as usize)?;
    let len = start.first_chunk().map(|&bytes| u64::from_le_bytes(bytes));
    let len =
        len.filter(|&len| len <= file.len - 8).ok_or_else(|| damaged("it ends in its header"))?;
    if len > MAX_HEADER_BYTES {
        return Err(format!("its header is over {} MiB", MAX_HEADER_BYTES >> 20).into());
    }
    let mut entries: BTreeMap<String, Entry> = serde_json::from_slice(&file.read(8, len as usize)?)
        .map_err(|error| damaged(&shortened(&error.to_string())))?;
    entries.remove("__metadata__");
    if tensors.len() + entries.len() > MAX_TENSORS {
        return Err(format!("the model has over {MAX_TENSORS} tensors").into());
    }
    for (name, Entry { dtype, shape, data_offsets: [start, end] }) in entries {
        let Some(&(_, format)) = DTYPES.iter().find(|(own, _)| *own == dtype) else {
            let dtype = shortened(&dtype);
            let problem = format!("its type is {dtype:?}; save the model in F32, F16 or BF16");
            return Err(about(&name, problem).into());
        };
        let tensor = StoredTensor::new(file, start.saturating_add(8 + len), shape, format)
            .map_err(|problem| about(&name, problem))?;
        if end.checked_sub(start) != Some(tensor.len) {
            return Err(
                about(&name, "its offsets do not fit its shape; the file is damaged").into()
            );
        }
        if tensors.insert(name.clone(), tensor).is_some() {
            return Err(about(&name, "another shard has it too; save the model again").into());
        }
    }
    in_order(tensors, file)?;
    Ok(())
}
