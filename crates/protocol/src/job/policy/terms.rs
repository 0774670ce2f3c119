//! What a policy says. Unknown keys are refused: one could be a restriction.

use std::collections::BTreeMap;
use std::time::Duration;

use cloister_graph::Bytes;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize};

use super::{JobPath, JobPaths, Sha256};
use crate::OwnerKey;
use crate::job::compiler;

/// Where each program's standard output, its errors and its exit are.
pub const RECORDS: &str = "/run/";
/// What a refusal for want of room adds.
pub const QUOTA_COST: &str =
    "each file takes its size rounded up to 4 KiB, and each file and folder one of the `files`";
/// For a file's node and its names, or a link's target.
const ENTRY_BYTES: usize = 2 << 10;

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PolicySpec {
    pub version: u32,
    pub name: String,
    /// Any text. It makes this policy differ from an earlier one with the same terms.
    pub nonce: Option<String>,
    /// Only a function's part has none.
    pub enclave: Option<cloister_attest::Policy>,
    #[serde(default)]
    pub limits: Limits,
    pub parties: BTreeMap<String, Party>,
    pub programs: BTreeMap<String, Program>,
    #[serde(default)]
    pub pipelines: BTreeMap<String, Pipeline>,
    #[serde(default)]
    pub files: BTreeMap<JobPath, File>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// A program's linear memories and tables.
    #[serde(deserialize_with = "size")]
    pub memory: Bytes,
    /// Beside that, for the models, tensors and pools of its native modules.
    #[serde(deserialize_with = "size")]
    pub native_memory: Bytes,
    /// For compiling the modules, and for their machine code. [`PolicySpec::compile_memory`] has the default.
    #[serde(deserialize_with = "some_size")]
    pub compile_memory: Option<Bytes>,
    /// For all that one of the [`PolicySpec::storage_groups`] writes.
    #[serde(deserialize_with = "size")]
    pub storage: Bytes,
    /// Files, folders and links: so many for each party, and so many for each storage group.
    pub files: usize,
    /// For each run, on the host's clock. Compiling does not count, and sleeping does.
    #[serde(deserialize_with = "time")]
    pub cpu: Duration,
    /// The step in which the programs' clocks move. Without one they stand still.
    #[serde(deserialize_with = "step")]
    pub clock: Option<Duration>,
    #[serde(deserialize_with = "time")]
    pub lifetime: Duration,
    pub runs: u32,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Party {
    /// In a function's part, those without one are named by whoever starts it.
    #[serde(deserialize_with = "key")]
    pub key: Option<OwnerKey>,
    pub read: JobPaths,
    pub write: JobPaths,
    /// Programs and pipelines.
    pub run: Vec<String>,
    pub stop: bool,
    /// For all that it puts in. Each has its own, so that none can crowd another out.
    #[serde(deserialize_with = "size")]
    pub quota: Bytes,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Program {
    pub sha256: Sha256,
    #[serde(default)]
    pub args: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    pub stdin: Option<JobPath>,
    #[serde(default)]
    pub read: JobPaths,
    #[serde(default)]
    pub write: JobPaths,
    #[serde(default)]
    pub native: Vec<Native>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Native {
    Infer,
    Train,
    Average,
    Unseal,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pipeline {
    pub steps: Vec<Step>,
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(
    untagged,
    expecting = "a step is a program's name, or { if_exists = PATH, then = [...], else = [...] }"
)]
pub enum Step {
    Program(String),
    Branch(Branch),
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Branch {
    pub if_exists: JobPath,
    #[serde(default)]
    pub then: Vec<Step>,
    #[serde(default, rename = "else")]
    pub otherwise: Vec<Step>,
}

/// What holds for an input, or for all those in a folder.
#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    pub sha256: Option<Sha256>,
    pub rewritable: bool,
    /// A run does not wait for it.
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
    pub fn room(&self) -> Bytes {
        if self.write.0.is_empty() { Bytes(0) } else { self.quota }
    }
}

impl Step {
    /// Those of `steps` and of their branches.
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

    pub fn condition(&self) -> Option<&JobPath> {
        if let Self::Branch(branch) = self { Some(&branch.if_exists) } else { None }
    }

    pub fn program(&self) -> Option<&str> {
        if let Self::Program(name) = self { Some(name) } else { None }
    }
}

impl PolicySpec {
    /// Where a program's module is put.
    pub fn module(program: &str) -> JobPath {
        format!("/programs/{program}.wasm").parse().expect("its name was checked")
    }

    /// The folder of a program's records, or with `record`, one of them.
    pub fn record(program: &str, record: &str) -> JobPath {
        format!("{RECORDS}{program}/{record}").parse().expect("its name was checked")
    }

    /// Those of a pipeline, or a program as the only one.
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

    /// Each module, and each file that has a digest.
    pub fn pins(&self) -> BTreeMap<JobPath, Sha256> {
        let modules =
            self.programs.iter().map(|(name, program)| (Self::module(name), program.sha256));
        let files =
            self.files.iter().filter_map(|(place, file)| Some((place.clone(), file.sha256?)));
        files.chain(modules).collect()
    }

    /// The files that are named one by one for parties to put in. No program can write them.
    pub fn inputs(&self) -> JobPaths {
        let written = self.parties.values().flat_map(|party| party.write.iter());
        let mut inputs: Vec<JobPath> =
            written.chain(self.files.keys()).cloned().chain(self.pins().into_keys()).collect();
        inputs.retain(|place| !place.is_folder());
        inputs.sort();
        inputs.dedup();
        JobPaths(inputs)
    }

    /// The inputs that must be there before `name` runs.
    pub fn needs(&self, name: &str) -> Vec<JobPath> {
        let (programs, mut inputs) = (self.programs_of(name), self.inputs().0);
        inputs.retain(|input| {
            let is_optional = self.holds(input.path(), |file| file.optional);
            programs.iter().any(|(name, program)| {
                *input == Self::module(name) || (program.read.touch(input) && !is_optional)
            })
        });
        inputs
    }

    /// Whether `[files]` says so of `path`, or of a folder above it.
    pub fn holds(&self, path: &str, flag: fn(&File) -> bool) -> bool {
        self.files.iter().any(|(place, file)| place.covers(path) && flag(file))
    }

    /// Every place that is named.
    pub fn places(&self) -> Vec<JobPath> {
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

    /// All that the limits let an instance hold at once, the compiler's work included.
    pub fn footprint(&self) -> Bytes {
        let Limits { storage, files, .. } = self.limits;
        let quotas = self.parties.values().map(|party| party.room().0).filter(|&room| room > 0);
        let rooms = quotas.chain(self.storage_groups().into_iter().map(|_| storage.0));
        let stored: usize = rooms.map(|room| room + room / 512 + files * ENTRY_BYTES).sum();
        Bytes(self.run_memory().0 + self.compile_memory().0 + stored)
    }

    /// What a program and its native modules may take. The compiler has it while none runs.
    pub fn run_memory(&self) -> Bytes {
        let has_native = self.programs.values().any(|program| !program.native.is_empty());
        Bytes(self.limits.memory.0 + if has_native { self.limits.native_memory.0 } else { 0 })
    }

    /// The limit of that name. By default it is enough for usual modules as large as the quotas allow.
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

    /// What an instance's process may map. Only a module or a graph that is made to swell the
    /// compiler or a parser gets there. The engine maps twice what it uses.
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
