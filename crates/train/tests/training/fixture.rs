//! A tiny network and data set, sealed in a temporary folder.

use std::path::{Path, PathBuf};

use cloister_graph::{Bytes, DType, Data, DataSet, Labels, Model, Target, splitmix64};
use cloister_kernels::Isa;
use cloister_train::{
    Error, HostOptions, SealedInput, Settings, TrainJob, TrainOptions, TrainOutcome, Trainer,
};
use cloister_vault::{Cipher, FileSpec, Key, Kind, MIN_CHUNK_LEN, Reader, Writer};
use serde_json::{Value, json};
use tempfile::TempDir;

pub const AMPLE: Bytes = Bytes(64 << 20);
const SIDE: usize = 8;
const CLASSES: usize = 3;
const EXAMPLES: u64 = 48;

/// Has convolutions, batch normalisation, a residual connection, dropout and a dense layer. All are
/// smooth, so finite differences are accurate.
const NETWORK: &str = "[net]\nchannels=1\nheight=8\nwidth=8
[convolutional]\nbatch_normalize=1\nfilters=20\nsize=3\npad=1\nactivation=tanh
[convolutional]\nfilters=20\nsize=1\nactivation=logistic
[shortcut]\nfrom=-2\nactivation=linear
[convolutional]\nfilters=4\nsize=3\nstride=2\npad=1\nactivation=tanh
[dropout]\nprobability=0.1
[connected]\noutput=3\nactivation=linear
[softmax]";

pub struct Fixture {
    folder: TempDir,
    pub key: Key,
    pub model: Weights,
    pub data: PathBuf,
}

/// A decrypted model that a test can change.
#[derive(Clone)]
pub struct Weights {
    description: Vec<u8>,
    /// Each tensor's name and values, in the order of the file's sections.
    pub tensors: Vec<(String, Vec<f32>)>,
    /// The names of batch normalisation's running means and variances.
    pub running_statistics: Vec<String>,
}

/// Parses `changes` as a request would, on top of a short run with momentum.
pub fn settings(changes: Value) -> Settings {
    let mut all = json!({"steps": 6, "batch": 8, "lr": 0.05, "momentum": 0.9, "seed": 1});
    all.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    serde_json::from_value::<TrainOptions>(all).unwrap().resolve(None, EXAMPLES).unwrap()
}

impl Fixture {
    pub fn new() -> Self {
        let (folder, key) = (tempfile::tempdir().unwrap(), Key::generate());
        let (cfg, data) = (folder.path().join("net.cfg"), folder.path().join("data.sealed"));
        std::fs::write(&cfg, NETWORK).unwrap();
        let (imported, _) = cloister_formats::read_model_to_train(&cfg, None, 7).unwrap();
        let prepared = imported.prepare_to_train(None).unwrap();
        let sealed = prepared.seal_into(Vec::new(), &cfg, (&key, Cipher::default()), drop).unwrap();
        seal_examples(&data, &key, 0);
        Self { model: Weights::open(sealed, &key), folder, key, data }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Validates on the training set.
    pub fn job(&self, model: &Weights, settings: Settings) -> Result<TrainJob, Error> {
        let data = || SealedInput::open(&self.data, self.key.clone()).unwrap();
        TrainJob::new(model.seal(&self.key), vec![data(), data()], settings)
    }

    /// Options for a run that checkpoints every step into the folder `name`.
    pub fn host(&self, name: &str) -> HostOptions {
        HostOptions {
            state: self.path(name),
            output: self.path(&format!("{name}.sealed")),
            memory: AMPLE,
            threads: 1,
            isa: Isa::best(),
            mirror_every: 1,
        }
    }

    pub fn open(&self, settings: Settings, host: HostOptions) -> Result<Trainer, Error> {
        Trainer::open(self.job(&self.model, settings)?, self.key.clone(), host)
    }

    pub fn train(&self, settings: Settings, host: HostOptions) -> TrainOutcome {
        self.open(settings, host).unwrap().run(&self.key, |_, _| Ok::<_, Error>(())).unwrap()
    }

    /// Stops a run after computing `step`, before that step's checkpoint is saved.
    pub fn interrupt(&self, settings: Settings, host: HostOptions, step: u64) {
        let stopped = self.open(settings, host).unwrap().run(&self.key, |progress, _| {
            if progress.step == step { Err(Error::Unfit("interrupted".into())) } else { Ok(()) }
        });
        assert_eq!(stopped.err().unwrap().to_string(), "interrupted");
    }
}

impl Weights {
    pub fn open(sealed: Vec<u8>, key: &Key) -> Self {
        let (reader, description) =
            Reader::of(Box::new(sealed), "model".as_ref(), key, Kind::Model).unwrap();
        let lens: Vec<u64> = reader.section_lens().collect();
        let Model { constants, nodes, .. } = Model::decode(&description, &lens).unwrap();
        let batch_norms = nodes.iter().filter(|node| node.operator == "BatchNormalization");
        let running_statistics = batch_norms.flat_map(|node| node.inputs[3..].to_vec()).collect();
        let tensors = constants.into_iter().filter_map(|constant| {
            let Data::Section { index, .. } = constant.data else { return None };
            let mut values = vec![0.0_f32; lens[index] as usize / 4];
            reader.read(index, 0, bytemuck::cast_slice_mut(&mut values)).unwrap();
            Some((constant.name, values))
        });
        Self { tensors: tensors.collect(), running_statistics, description: description.to_vec() }
    }

    fn seal(&self, key: &Key) -> SealedInput {
        SealedInput {
            blob: Box::new(self.sealed_bytes(key)),
            path: "model".into(),
            key: key.clone(),
        }
    }

    pub fn sealed_bytes(&self, key: &Key) -> Vec<u8> {
        let lens = Vec::from_iter(self.tensors.iter().map(|(_, values)| 4 * values.len() as u64));
        let (path, form) = (PathBuf::from("model"), Kind::Model.into());
        let mut writer =
            Writer::start(Vec::new(), &path, key, form, &self.description, &lens).unwrap();
        for (_, values) in &self.tensors {
            writer.write(bytemuck::cast_slice(values)).unwrap();
        }
        writer.into_sink()
    }
}

/// Seals noisy images in which the class decides which rows are bright.
pub fn seal_examples(path: &Path, key: &Key, seed: u64) {
    let set = DataSet {
        count: EXAMPLES,
        dtype: DType::Float32,
        shape: vec![SIDE, SIDE],
        scale: None,
        target: Target::Class(CLASSES),
        labels: Labels::default(),
        columns: Vec::new(),
        table: None,
        text: None,
    };
    let stride = set.record_bytes().max(MIN_CHUNK_LEN);
    let form = FileSpec { chunk_len: stride, ..Kind::Data.into() };
    let mut writer =
        Writer::create(path, key, form, &set.encode(), &[EXAMPLES * stride as u64]).unwrap();
    for example in 0..EXAMPLES {
        let class = example as usize % CLASSES;
        let pixels = (0..SIDE * SIDE).map(|pixel| {
            let noise = (splitmix64(splitmix64(seed, example), pixel as u64) >> 56) as f32 / 256.0;
            f32::from(pixel / SIDE % CLASSES == class) + noise - 0.5
        });
        let values: Vec<f32> = [class as f32].into_iter().chain(pixels).collect();
        let mut record = bytemuck::cast_slice::<_, u8>(&values).to_vec();
        record.resize(stride, 0);
        writer.write(&record).unwrap();
    }
    writer.finish().unwrap();
}
