//! The structure of a policy file. Unknown keys are refused, since one could be a restriction.

use std::collections::BTreeMap;
use std::time::Duration;

use cloister_graph::Bytes;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use super::{JobPath, JobPaths, Sha256};
use crate::OwnerKey;
use crate::job::Error;
use crate::job::compiler::{self, Cost};

/// The folder with each program's records: its standard output, standard error and exit status.
pub const RECORDS: &str = "/run/";
/// Explains how files count against a quota. Errors about a full quota end with it.
pub const QUOTA_COST: &str =
    "each file takes its size rounded up to 4 KiB, and each file and folder one of the `files`";
/// The memory that is allowed for a file's node and its names, or for a link's target.
const ENTRY_BYTES: usize = 2 << 10;

/// The content of a policy file, or of a function's template.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PolicySpec {
    /// The version of the file's format.
    pub version: u32,
    /// The job's name.
    pub name: String,
    /// Any text. It gives this policy another digest than an otherwise identical one.
    pub nonce: Option<String>,
    /// The enclave code that may run the job. Only a function's template has none.
    pub enclave: Option<cloister_attest::Policy>,
    /// Limits on memory, storage and time.
    #[serde(default)]
    pub limits: Limits,
    /// The parties, by name.
    pub parties: BTreeMap<String, Party>,
    /// The Wasm programs, by name.
    pub programs: BTreeMap<String, Program>,
    /// Sequences of programs, by name.
    #[serde(default)]
    pub pipelines: BTreeMap<String, Pipeline>,
    /// Options for input files and folders.
    #[serde(default)]
    pub files: BTreeMap<JobPath, FileOptions>,
}

/// The `[limits]` table.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The memory for a program's linear memories and tables.
    #[serde(deserialize_with = "size")]
    pub memory: Bytes,
    /// Further memory for the models, tensors and pools of a program's native modules.
    #[serde(deserialize_with = "size")]
    pub native_memory: Bytes,
    /// The memory for compiling the modules and holding their machine code.
    /// [`PolicySpec::compile_memory`] supplies the default.
    #[serde(deserialize_with = "some_size")]
    pub compile_memory: Option<Bytes>,
    /// The storage for all that one of the [`PolicySpec::storage_groups`] writes.
    #[serde(deserialize_with = "size")]
    pub storage: Bytes,
    /// How many files, folders and links each party and each storage group may have.
    pub files: usize,
    /// The time for each run, on the host's clock. Sleeping counts, but compiling does not.
    #[serde(deserialize_with = "time")]
    pub cpu: Duration,
    /// The resolution of the programs' clocks. With `None`, the clocks stand still.
    #[serde(deserialize_with = "step")]
    pub clock: Option<Duration>,
    /// How long the instance lives before it shuts down.
    #[serde(deserialize_with = "time")]
    pub lifetime: Duration,
    /// How many runs may be started, by all parties together.
    pub runs: u32,
}

/// A party's identity and permissions.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Party {
    /// The party's public key. In a function's template, whoever starts it supplies the missing
    /// keys.
    #[serde(deserialize_with = "key")]
    pub key: Option<OwnerKey>,
    /// What the party may download and list.
    pub read: JobPaths,
    /// What the party may upload.
    pub write: JobPaths,
    /// The programs and pipelines that the party may start.
    pub run: Vec<String>,
    /// Whether the party may shut the instance down.
    pub stop: bool,
    /// The storage for the party's uploads. Each party has its own, so that none can crowd another
    /// out.
    #[serde(deserialize_with = "size")]
    pub quota: Bytes,
}

/// A Wasm program and its permissions.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Program {
    /// The digest of the program's module.
    pub sha256: Sha256,
    /// The command-line arguments after the program's name.
    #[serde(default)]
    pub args: Vec<String>,
    /// The environment variables.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// The file that standard input reads. Without one, standard input is empty.
    pub stdin: Option<JobPath>,
    /// What the program may read.
    #[serde(default)]
    pub read: JobPaths,
    /// What the program may create, change and remove.
    #[serde(default)]
    pub write: JobPaths,
    /// The native modules that the program may call.
    #[serde(default)]
    pub native: Vec<Native>,
}

/// A native module: Cloister's own code, which a program can call outside its sandbox.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Native {
    /// Runs a model, through wasi-nn.
    Infer,
    /// Trains a model on sealed data sets.
    Train,
    /// Computes the weighted mean of several models.
    Average,
    /// Decrypts a sealed file.
    Unseal,
}

/// Programs that run one after another, until one fails.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pipeline {
    /// The steps, in order.
    pub steps: Vec<Step>,
}

/// One step of a pipeline.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(
    untagged,
    expecting = "a step is a program's name, or { if_exists = PATH, then = [...], else = [...] }"
)]
pub enum Step {
    /// Runs the program of this name.
    Program(String),
    /// Chooses between two lists of steps.
    Branch(Branch),
}

/// A step that depends on whether a file exists.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Branch {
    /// The path to test.
    pub if_exists: JobPath,
    /// The steps to run if the path exists.
    #[serde(default)]
    pub then: Vec<Step>,
    /// The steps to run if it does not.
    #[serde(default, rename = "else")]
    pub otherwise: Vec<Step>,
}

/// Options for one input file, or for all inputs in a folder.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FileOptions {
    /// The digest that the file must have.
    pub sha256: Option<Sha256>,
    /// Whether the uploader may replace the file.
    pub rewritable: bool,
    /// Whether a run may start without the file.
    pub optional: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            memory: Bytes(64 << 20),
            native_memory: Bytes(128 << 20),
            compile_memory: None,
            storage: Bytes(64 << 20),
            files: 1000,
            cpu: Duration::from_secs(60),
            clock: Some(Duration::from_millis(1)),
            lifetime: Duration::from_secs(3600),
            runs: 1,
        }
    }
}

impl Default for Party {
    fn default() -> Self {
        let (read, write) = Default::default();
        Self { key: None, read, write, run: Vec::new(), stop: false, quota: Bytes(16 << 20) }
    }
}

impl Native {
    /// The module's name in a policy.
    pub fn name(self) -> &'static str {
        match self {
            Self::Infer => "infer",
            Self::Train => "train",
            Self::Average => "average",
            Self::Unseal => "unseal",
        }
    }
}

impl Party {
    /// The storage to reserve for this party: its quota, or nothing if it may not upload.
    pub fn room(&self) -> Bytes {
        if self.write.0.is_empty() { Bytes(0) } else { self.quota }
    }
}

impl Step {
    /// Flattens `steps`, including both sides of every branch.
    pub fn all(steps: &[Self]) -> Vec<&Self> {
        let mut all = Vec::new();
        for step in steps {
            all.push(step);
            if let Self::Branch(Branch { then, otherwise, .. }) = step {
                all.extend([then, otherwise].into_iter().flat_map(|steps| Self::all(steps)));
            }
        }
        all
    }

    /// The path that this step tests, if it is a branch.
    pub fn condition(&self) -> Option<&JobPath> {
        if let Self::Branch(branch) = self { Some(&branch.if_exists) } else { None }
    }

    /// The program that this step runs, unless it is a branch.
    pub fn program(&self) -> Option<&str> {
        if let Self::Program(name) = self { Some(name) } else { None }
    }
}

impl PolicySpec {
    /// The path to which a program's module is uploaded.
    pub fn module(program: &str) -> JobPath {
        format!("/programs/{program}.wasm").parse().expect("its name was checked")
    }

    /// The path of one of a program's records, or of their folder if `record` is empty.
    pub fn record(program: &str, record: &str) -> JobPath {
        format!("{RECORDS}{program}/{record}").parse().expect("its name was checked")
    }

    /// The steps of the pipeline `name`, or a single step if `name` is a program.
    pub fn steps(&self, name: &str) -> Vec<Step> {
        let alone = || vec![Step::Program(name.into())];
        self.pipelines.get(name).map_or_else(alone, |pipeline| pipeline.steps.clone())
    }

    /// The programs that running `name` may start, each once.
    pub fn programs_of(&self, name: &str) -> Vec<(&String, &Program)> {
        let (steps, mut found) = (self.steps(name), Vec::new());
        for name in Step::all(&steps).into_iter().filter_map(Step::program) {
            let program = self.programs.get_key_value(name);
            found.extend(program.filter(|program| !found.contains(program)));
        }
        found
    }

    /// The digest of every module, and of every file that the policy pins.
    pub fn pins(&self) -> BTreeMap<JobPath, Sha256> {
        let modules =
            self.programs.iter().map(|(name, program)| (Self::module(name), program.sha256));
        let files =
            self.files.iter().filter_map(|(job_path, file)| Some((job_path.clone(), file.sha256?)));
        files.chain(modules).collect()
    }

    /// The files that the policy names individually for parties to upload. No program can write
    /// them.
    pub fn inputs(&self) -> JobPaths {
        let written = self.parties.values().flat_map(|party| party.write.iter());
        let mut inputs: Vec<JobPath> =
            written.chain(self.files.keys()).cloned().chain(self.pins().into_keys()).collect();
        inputs.retain(|job_path| !job_path.is_folder());
        inputs.sort();
        inputs.dedup();
        JobPaths(inputs)
    }

    /// The inputs that must be uploaded before `name` can run.
    pub fn required_inputs(&self, name: &str) -> Vec<JobPath> {
        let (programs, mut inputs) = (self.programs_of(name), self.inputs().0);
        inputs.retain(|input| {
            let is_optional = self.holds(input.path(), |file| file.optional);
            programs.iter().any(|(name, program)| {
                *input == Self::module(name) || (program.read.touch(input) && !is_optional)
            })
        });
        inputs
    }

    /// Whether `[files]` sets `flag` for `path`, or for a folder above it.
    pub fn holds(&self, path: &str, flag: fn(&FileOptions) -> bool) -> bool {
        self.files.iter().any(|(job_path, file)| job_path.covers(path) && flag(file))
    }

    /// Every path that the policy names or implies, sorted.
    pub fn named_paths(&self) -> Vec<JobPath> {
        let parties =
            self.parties.values().flat_map(|party| party.read.iter().chain(party.write.iter()));
        let programs = self
            .programs
            .values()
            .flat_map(|program| program.read.iter().chain(program.write.iter()));
        let records = self
            .programs
            .keys()
            .flat_map(|name| ["stdout", "stderr", "exit"].map(|record| Self::record(name, record)));
        let mut all: Vec<JobPath> = parties
            .chain(programs)
            .chain(self.files.keys())
            .cloned()
            .chain(self.inputs().0)
            .chain(records)
            .collect();
        all.sort();
        all.dedup();
        all
    }

    /// The most memory that the limits let an instance hold at once, including the compiler's.
    pub fn footprint(&self) -> Bytes {
        let Limits { storage, files, .. } = self.limits;
        let quotas = self.parties.values().map(|party| party.room().0).filter(|&room| room > 0);
        let rooms = quotas.chain(self.storage_groups().into_iter().map(|_| storage.0));
        let stored: usize = rooms.map(|room| room + room / 512 + files * ENTRY_BYTES).sum();
        Bytes(self.run_memory().0 + self.compile_memory().0 + stored)
    }

    /// The memory that a program and its native modules may take. The compiler uses it between
    /// programs.
    pub fn run_memory(&self) -> Bytes {
        let has_native = self.programs.values().any(|program| !program.native.is_empty());
        Bytes(self.limits.memory.0 + if has_native { self.limits.native_memory.0 } else { 0 })
    }

    /// The `compile_memory` limit. The default is enough for typical modules as large as the quotas
    /// allow.
    pub fn compile_memory(&self) -> Bytes {
        self.limits.compile_memory.unwrap_or_else(|| {
            let modules: Vec<JobPath> =
                self.programs.keys().map(|name| Self::module(name)).collect();
            let most = |party: &Party| {
                let count = modules.iter().filter(|it| party.write.cover(it.path())).count();
                party.quota.0.min(count * compiler::MAX_MODULE.0)
            };
            let total: usize = self.parties.values().map(most).sum();
            compiler::default_limit(Bytes(total.min(modules.len() * compiler::MAX_MODULE.0)))
        })
    }

    /// Refuses the module at `job_path` unless all modules' `costs` fit in `compile_memory`.
    pub fn check_compile_cost(
        &self,
        costs: impl Iterator<Item = Cost>,
        job_path: &JobPath,
    ) -> Result<(), Error> {
        let (needed, limit) = (compiler::needed(costs, self.run_memory()), self.compile_memory());
        if needed > limit {
            return Err(Error::TooLarge(format!(
                "{job_path} cannot be compiled within the policy's `compile_memory` of {limit}; set that to \
                 at least \"{}\" under [limits]",
                needed.as_argument()
            )));
        }
        Ok(())
    }

    /// A last-resort limit on the memory that an instance's process may map. Only a module or a
    /// graph that is crafted to inflate the compiler or a parser reaches it. The engine maps twice
    /// what it uses.
    pub fn backstop(&self) -> Bytes {
        Bytes(2 * self.footprint().0 + (1 << 30))
    }
}

fn size<'de, D: Deserializer<'de>>(from: D) -> Result<Bytes, D::Error> {
    text(from, "a size such as \"64MiB\"")?.parse().map_err(D::Error::custom)
}

fn some_size<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Bytes>, D::Error> {
    size(from).map(Some)
}

fn time<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    duration(&text(from, "a time such as \"60s\"")?).map_err(D::Error::custom)
}

fn step<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    let text = text(from, "a time such as \"1ms\", or \"none\"")?;
    (text != "none").then(|| duration(&text)).transpose().map_err(D::Error::custom)
}

fn key<'de, D: Deserializer<'de>>(from: D) -> Result<Option<OwnerKey>, D::Error> {
    let problem = "a party's key is the 64 hex digits that `cloister job identity` prints";
    text(from, "the key")?.parse().map(Some).map_err(|_| D::Error::custom(problem))
}

fn text<'de, D: Deserializer<'de>>(from: D, wanted: &str) -> Result<String, D::Error> {
    String::deserialize(from).map_err(|_| D::Error::custom(format!("write {wanted}, in quotes")))
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let most = Duration::from_secs(366 * 24 * 3600);
    let read = humantime::parse_duration(text).ok().filter(|time| !time.is_zero() && *time <= most);
    // The library takes `M` for months.
    read.filter(|_| !text.contains('M')).ok_or(
        "write a time above zero and up to a year with its unit, such as 500ms, 30s, 15min or 6h",
    )
}
