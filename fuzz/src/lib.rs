//! The fuzz targets. Each takes any bytes, and must neither panic, hang nor allocate much. It
//! returns whether the bytes were accepted, so that a test can tell that its mutations get past the
//! first check.

#![warn(missing_docs)]

mod attestation;
mod generate;
mod language;

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cloister_engine::{Isa, Runner};
use cloister_formats::Weights;
use cloister_graph::{
    Bytes, Constant, DType, Data, Dim, GenerationRequest, Layout, Model, Port, Tensor,
};
use cloister_vault::{Cipher, Key, Kind, Reader, Writer};
use tempfile::TempDir;

pub use self::attestation::evidence;
pub use self::language::{chats, generation, gguf, openai, safetensors, template, tokenizer};

const BUDGET: Bytes = Bytes(256 << 10);

/// Defines a fuzz target under `cargo fuzz`, and otherwise a program that replays the files it is
/// given.
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|data: &[u8]| {
            $crate::$name(data);
        });

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            for path in std::env::args_os().skip(1) {
                println!("{}: {}", path.display(), $crate::$name(&std::fs::read(&path)?));
            }
            Ok(())
        }
    };
}

/// A temporary folder. It is in memory if possible, since sealing waits for the disk.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        Self(TempDir::new_in("/dev/shm").or_else(|_| TempDir::new()).expect("a temporary folder"))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn with(&self, name: &str, data: &[u8]) -> PathBuf {
        fs::write(self.path(name), data).expect("a temporary file");
        self.path(name)
    }
}

fn key() -> Key {
    Key::from_bytes([7; 32])
}

/// Does what `cloister seal`, `run` and `unseal` do with a model file.
fn import(name: &str, data: &[u8], weights: Weights) -> Option<()> {
    let folder = Scratch::new();
    let prepared =
        cloister_formats::read_model(&folder.with(name, data), weights).ok()?.prepare().ok()?;
    prepared.weight_bytes().ok().filter(|&bytes| bytes <= 1 << 20)?;
    let sealed = folder.path("m.sealed");
    prepared.seal(&sealed, (&key(), Cipher::default()), |_| {}).ok()?;
    run(&sealed)
}

fn run(sealed: &Path) -> Option<()> {
    let model = Arc::new(cloister_engine::Model::open(sealed, &key()).ok()?);
    language::answer(model.clone(), GenerationRequest { prompt: vec![1, 0], ..Default::default() });
    let unsealed = cloister_formats::unseal(sealed, &key(), &sealed.with_extension("out"));
    // A forged language model may lack the record of its source.
    let is_in_blocks =
        |it: &Constant| matches!(it.data, Data::Section { layout: Layout::Blocks(_), .. });
    let Model { language, constants, .. } = model.description();
    assert!(unsealed.is_ok() || language.is_some() || constants.iter().any(is_in_blocks));
    let (mut runner, shapes) =
        (Runner::new(BUDGET, Isa::best()), model.description().sample().shapes);
    runner.prepare(&model, &shapes).ok()?;
    let last = if language.is_some() { 1 } else { -1 };
    let input = |(port, shape): (&Port, Vec<usize>)| {
        Tensor::from_values(port.dtype, shape, [1_i64, 0, last, 2].into_iter().cycle())
    };
    let inputs: Result<Vec<Tensor>, _> =
        model.description().inputs.iter().zip(shapes).map(input).collect();
    runner.run(&model, &inputs.ok()?).ok().map(drop)
}

/// Seals `description` as a hostile key holder could, with no check, and runs it.
fn forge(description: &[u8], sections: &[u64]) -> Option<()> {
    let (folder, total) = (Scratch::new(), sections.iter().sum::<u64>());
    let (sealed, kind) = (folder.path("m.sealed"), (Kind::Model, Cipher::default()));
    let mut writer = Writer::create(
        &sealed,
        &key(),
        kind,
        description,
        Some(sections).filter(|_| total <= 1 << 20)?,
    )
    .ok()?;
    writer.write(&vec![0; total as usize]).ok()?;
    writer.finish().ok()?;
    run(&sealed)
}

/// Imports, seals and runs an ONNX file.
pub fn onnx(data: &[u8]) -> bool {
    import("m.onnx", data, Weights::Beside).is_some()
}

/// Imports, seals and runs a TensorFlow Lite file.
pub fn tflite(data: &[u8]) -> bool {
    import("m.tflite", data, Weights::Beside).is_some()
}

/// Imports a Darknet model, with the bytes as both its cfg and its weights.
pub fn darknet(data: &[u8]) -> bool {
    import("m.cfg", data, Weights::At(&Scratch::new().with("m.weights", data)));
    import("m.cfg", data, Weights::Unneeded).is_some()
}

/// Reads a NumPy `.npy` or `.npz` file.
pub fn arrays(data: &[u8]) -> bool {
    matches!(cloister_media::arrays::read(&Scratch::new().with("x", data)), Ok(Some(_)))
}

/// Seals a data set. An IDX or `.npy` file also serves as its own file of targets.
pub fn data(data: &[u8]) -> bool {
    let folder = Scratch::new();
    let path = folder.with("x", data);
    [None, Some(path.clone())].into_iter().any(|targets| {
        let options = cloister_media::data::Options { targets, ..Default::default() };
        cloister_media::data::find(&path, &options).is_ok_and(|found| {
            found.seal(&folder.path("d.sealed"), (&key(), Cipher::default()), || {}).is_ok()
        })
    })
}

/// Parses the bytes as a labels file, as a preprocessing file and as a size like `32MiB`.
pub fn texts(data: &[u8]) -> bool {
    let folder = Scratch::new();
    let (path, size) = (folder.with("x", data), String::from_utf8_lossy(data).parse::<Bytes>());
    cloister_media::labels::read(&path).is_ok()
        | cloister_media::preprocess::read(&path).is_ok()
        | size.is_ok()
}

/// Opens and authenticates a sealed file.
pub fn container(data: &[u8]) -> bool {
    let opened = Reader::open(&Scratch::new().with("x", data), &key(), Kind::Model);
    opened.is_ok_and(|(reader, _)| reader.verify(&mut vec![0; reader.chunk_len()]).is_ok())
}

/// Seals and runs the bytes as a model's description, as a hostile key holder could.
pub fn description(data: &[u8]) -> bool {
    let sections = Model::parse(data).and_then(|model| model.section_lens());
    forge(data, &sections.unwrap_or_default()).is_some()
}

/// Runs a graph of a few nodes, whose operators, operands and attributes the bytes choose.
pub fn operators(data: &[u8]) -> bool {
    generate::model(data).encode().is_ok_and(|encoded| description(&encoded))
}

/// Parses the first line as the JSON of an inference request.
pub fn request(data: &[u8]) -> bool {
    let port = |name: &str, dtype| Port {
        name: name.into(),
        dtype,
        shape: vec![Dim::Named("n".into()), Dim::Fixed(2)],
    };
    let ports = vec![port("x", DType::Float32), port("i", DType::Int8)];
    let model = Model { inputs: ports.clone(), outputs: ports, ..Model::default() };
    cloister_serve::accepts(
        data.split(|&byte| byte == b'\n').next().unwrap_or(data),
        &model,
        BUDGET,
    )
}
