//! A trained model's LoRA adapter, as a folder that Hugging Face's PEFT loads.

mod encoder;

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;

use cloister_graph::{AdaptedMatrix, Adapter, Attachment, BlockFormat, Model};
use cloister_vault::Reader;
use cloister_vault::file::AtomicFolder;
use serde_json::json;

use self::encoder::Modules;
use crate::Error;
use crate::language::{TensorInfo, linear_module, safetensors_header};

/// PEFT's own wrappers come before each name.
const PREFIX: &str = "base_model.model.";

/// The tensors of `adapter_model.safetensors`.
#[derive(Default)]
struct Tensors {
    infos: Vec<TensorInfo>,
    bytes: Vec<u8>,
}

/// Writes the adapter that is sealed with `model` into the new folder `output`.
pub(crate) fn unseal(reader: &Reader, model: &Model, output: &Path) -> Result<(), Error> {
    let refuse = |problem: &str| Error::invalid(reader.path(), problem);
    let (Some(adapter), Some(weights)) = (
        read(reader, model, Attachment::ADAPTER)?,
        read(reader, model, Attachment::ADAPTER_WEIGHTS)?,
    ) else {
        return Err(refuse(
            "it has no adapter, since it was not trained with --lora; leave out --adapter",
        ));
    };
    let adapter = serde_json::from_slice::<Adapter>(&adapter).ok();
    let adapter = adapter.filter(|it| it.version == Adapter::VERSION && it.rank > 0);
    let Adapter { rank, alpha, matrices, trained, .. } = adapter
        .ok_or_else(|| refuse("its adapter cannot be read, and may need a newer Cloister"))?;
    let unfit = |problem: String| {
        refuse(&format!("{problem}. Without --adapter, you get the merged model"))
    };
    let modules = match (&model.language, trained.first()) {
        (None, _) => Some(Modules::of(model, &trained).map_err(unfit)?),
        (Some(_), None) => None,
        (Some(_), Some(name)) => {
            return Err(unfit(format!("{name:?} was trained in full, beside the adapter")));
        }
    };

    let (mut tensors, mut targets, mut rest) = (Tensors::default(), BTreeSet::new(), &weights[..]);
    for AdaptedMatrix { constant, outputs, inputs } in matrices {
        let mut take = |len: usize| rest.split_off(..len.checked_mul(rank)?.checked_mul(4)?);
        let (a, b) =
            take(inputs).zip(take(outputs)).ok_or_else(|| refuse("its adapter is cut short"))?;
        let (module, b) = match &modules {
            Some(modules) => match modules.target(&constant).map_err(unfit)? {
                Some(module) => (module.to_owned(), b.to_vec()),
                None => continue,
            },
            None => of_language_model(model, &constant, (b, outputs)).map_err(unfit)?,
        };
        tensors.push(&format!("{module}.lora_A.weight"), vec![rank, inputs], a);
        tensors.push(&format!("{module}.lora_B.weight"), vec![outputs, rank], &b);
        if !targets.insert(module) {
            return Err(unfit(format!("{constant:?} has the name of another layer")));
        }
    }
    if targets.is_empty() {
        return Err(unfit("only its head was trained".into()));
    }
    for parameter in modules.iter().flat_map(Modules::saved_parameters) {
        parameter.save(reader, &mut tensors)?;
    }
    let config = json!({
        "peft_type": "LORA",
        "task_type": if modules.is_some() { "SEQ_CLS" } else { "CAUSAL_LM" },
        "base_model_name_or_path": null,
        "inference_mode": true,
        "r": rank,
        "lora_alpha": if alpha.fract() == 0.0 { json!(alpha as i64) } else { json!(alpha) },
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": targets,
        "modules_to_save": modules.as_ref().map(|modules| &modules.saved),
    });

    let folder = AtomicFolder::create(output)?;
    let write = |name: &str, parts: &[&[u8]]| {
        let mut file = folder.file(name)?;
        let written = parts.iter().try_for_each(|part| file.write_all(part));
        written.map(|()| file).map_err(cloister_vault::Error::io("write", output))
    };
    let files = vec![
        write("adapter_config.json", &[format!("{config:#}\n").as_bytes()])?,
        write("adapter_model.safetensors", &[&safetensors_header(&tensors.infos), &tensors.bytes])?,
    ];
    Ok(folder.commit(files)?)
}

impl Tensors {
    fn push(&mut self, name: &str, shape: Vec<usize>, bytes: &[u8]) {
        let (name, format) = (format!("{PREFIX}{name}"), BlockFormat::F32);
        self.infos.push(TensorInfo { name, shape, format });
        self.bytes.extend_from_slice(bytes);
    }
}

fn read(reader: &Reader, model: &Model, name: &str) -> Result<Option<Vec<u8>>, Error> {
    let Some((section, file)) = model.attachment(name) else { return Ok(None) };
    let mut bytes = vec![0; file.len as usize];
    reader.read(section, 0, &mut bytes)?;
    Ok(Some(bytes))
}

/// The module of a language model's matrix, and its `B` with the rows in that module's order.
fn of_language_model(
    model: &Model,
    constant: &str,
    (b, outputs): (&[u8], usize),
) -> Result<(String, Vec<u8>), String> {
    let mut users = model.nodes.iter().filter(|node| node.inputs.iter().any(|it| it == constant));
    let (Some(module), Some(product), None) = (linear_module(constant), users.next(), users.next())
    else {
        return Err(format!("{constant:?} is not the matrix of one linear layer"));
    };
    // The converter to GGUF interleaves the halves of each head of a Llama's queries and keys.
    let mut value = &product.outputs;
    for node in &model.nodes {
        let position = node.inputs.iter().position(|name| value.contains(name));
        let heads = match (&node.operator[..], position) {
            ("Add", Some(0)) if *value == product.outputs => {
                value = &node.outputs;
                continue;
            }
            ("cloister:CausalAttention", Some(at @ (0 | 1)))
                if node.int("interleaved") == Some(1) =>
            {
                node.int(["heads", "kv_heads"][at])
            }
            _ => continue,
        };
        let pairs = heads.and_then(|heads| (heads as usize).checked_mul(2));
        let half =
            pairs.filter(|&it| outputs > 0 && outputs.is_multiple_of(it)).map(|it| outputs / it);
        let half =
            half.ok_or_else(|| format!("{constant:?} does not fit its attention's heads"))?;
        let row_bytes = b.len() / outputs;
        let halves = b.chunks(2 * half * row_bytes).flat_map(|head| {
            [0, 1].map(|first| head.chunks(row_bytes).skip(first).step_by(2)).into_iter().flatten()
        });
        return Ok((module, halves.flatten().copied().collect()));
    }
    Ok((module, b.to_vec()))
}
