//! Explains a policy in plain words, for `cloister job check`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use cloister_attest::Platform;
use cloister_graph::Bytes;
use humantime::format_duration;
use serde::Serialize;

use super::{Exposure, JobPaths, Limits, Party, PartyInput, PolicySpec, Step};
use crate::job::BLOCK;

const TIMING: &str = "a program can signal to the host, and to any party that waits for it, by how \
    long it runs and how much memory it touches; accept this policy only if you trust its programs \
    not to leak your data that way";

/// What a party should know before agreeing to a policy. `Display` gives the text, and `Serialize`
/// the JSON.
#[derive(Serialize)]
pub struct Explanation<'a> {
    /// The job's name.
    pub name: &'a str,
    /// Whether the policy accepts the simulated platform, which protects nothing.
    pub simulated: bool,
    /// The most memory that an instance may hold.
    pub memory_bytes: usize,
    /// What each party can learn about the others' inputs.
    pub learns: BTreeMap<String, Exposure>,
    /// Risks and likely mistakes, one sentence each.
    pub warnings: Vec<String>,
    #[serde(skip)]
    terms: &'a PolicySpec,
}

impl PolicySpec {
    /// Works out who can learn what, and what to warn about.
    pub fn explain(&self) -> Explanation<'_> {
        Explanation {
            name: &self.name,
            simulated: self
                .enclave
                .as_ref()
                .is_some_and(|enclave| enclave.uses(Platform::Simulated)),
            memory_bytes: self.footprint().0,
            learns: self.exposure(),
            warnings: self.warnings(),
            terms: self,
        }
    }

    fn warnings(&self) -> Vec<String> {
        let (mut warnings, programs) = (Vec::new(), self.runnable());
        if let Some(enclave) = &self.enclave {
            let simulated = "it accepts the simulated platform, which protects nothing: the host can read every input";
            warnings.extend(enclave.uses(Platform::Simulated).then(|| simulated.into()));
            warnings.extend(
                enclave.debug.then(|| {
                    "it accepts debug enclaves, which hide nothing from their host".into()
                }),
            );
        }
        warnings.push(TIMING.into());
        if programs.len() > 1 {
            warnings.push("its programs can signal to each other through their timing, and to the later steps of a pipeline through how much storage they leave free and whether they succeed".into());
        }
        if self.limits.runs > 1 {
            warnings.push(format!(
                "it can run {} times, so a party may probe the others' inputs by changing its own",
                self.limits.runs
            ));
            let shared = self.storage_groups().into_iter().filter(|group| group.len() > 1);
            warnings.extend(shared.map(|group| {
                format!(
                    "{} write in the same places and share their storage, so each can signal to the others from run to run",
                    list(group)
                )
            }));
        }
        for (job_path, file) in &self.files {
            warnings.extend(file.rewritable.then(|| format!("{job_path} can be written again")));
            warnings.extend(file.optional.then(|| format!("a run does not wait for {job_path}")));
        }
        for (name, party) in &self.parties {
            self.warn_of(name, party, &mut warnings);
        }
        for (name, program) in &self.programs {
            self.warn_if_empty(name, &program.read, &mut warnings);
        }
        let is_read = |job_path| {
            let programs = self.programs.values().map(|program| &program.read);
            programs
                .chain(self.parties.values().map(|party| &party.read))
                .any(|read| read.touch(job_path))
        };
        let unread = self
            .files
            .iter()
            .filter(|(job_path, file)| file.sha256.is_some() && !is_read(job_path));
        warnings.extend(
            unread.map(|(job_path, _)| format!("{job_path} is pinned, but nothing reads it")),
        );
        let idle = self.programs.keys().filter(|name| !programs.contains_key(name));
        warnings.extend(idle.map(|name| format!("nobody may run {name}")));
        warnings
    }

    fn warn_of(&self, name: &String, party: &Party, warnings: &mut Vec<String>) {
        for (program, rights) in self.programs.iter().filter(|_| self.parties.len() > 1) {
            let both = party.write.iter().flat_map(|job_path| rights.write.overlaps(job_path));
            warnings.extend(both.filter(|job_path| job_path.is_folder()).map(|job_path| {
                format!("what {name} puts in {job_path} takes the place of what {program} would write there")
            }));
        }
        self.warn_if_empty(name, &party.read, warnings);
    }

    fn warn_if_empty(&self, name: &str, read: &JobPaths, warnings: &mut Vec<String>) {
        for job_path in read.iter() {
            let is_input = self.parties.values().any(|other| other.write.touch(job_path));
            if !is_input
                && !self
                    .programs
                    .keys()
                    .any(|program| self.writes_into(program, [job_path].into_iter()))
            {
                warnings.push(format!("{name} may read {job_path}, but nothing is written there"));
            }
        }
    }
}

impl Display for Explanation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let PolicySpec { parties, programs, pipelines, enclave, limits, .. } = self.terms;
        let supplied_inputs = self.terms.supplied_inputs();
        writeln!(f, "Who can learn what")?;
        for (name, party) in parties {
            writeln!(
                f,
                "  {name} ({})",
                party.key.map_or("named by whoever starts it".into(), |key| format!("key {key}"))
            )?;
            line(f, "uploads", list(party.write.iter()))?;
            let awaited =
                supplied_inputs.iter().filter(|it| it.writer == *name && it.job_path.is_folder());
            line(
                f,
                "must say when it has finished uploading",
                list(awaited.map(|supply| &supply.job_path)),
            )?;
            line(f, "may run", list(&party.run))?;
            line(
                f,
                "may stop",
                if party.stop { "the job, for everyone".into() } else { String::new() },
            )?;
            line(f, "may read", list(party.read.iter()))?;
            let Exposure { reads, through, derived } = &self.learns[name];
            line(f, "LEARNS all of", sources(reads))?;
            if !derived.is_empty() {
                writeln!(
                    f,
                    "    LEARNS whatever {} may write about {}",
                    list(through),
                    sources(derived)
                )?;
            } else if reads.is_empty() {
                writeln!(f, "    learns nothing of the others' inputs")?;
            }
        }
        writeln!(
            f,
            "  the host learns this policy, the sizes of the files, and when each party calls\n\nPrograms"
        )?;
        for (name, program) in programs {
            writeln!(f, "  {name} (sha256 {})", program.sha256)?;
            line(
                f,
                "gets the arguments",
                list(program.args.iter().map(|argument| format!("{argument:?}"))),
            )?;
            line(
                f,
                "gets the environment variables",
                list(program.env.iter().map(|(name, value)| format!("{name:?} = {value:?}"))),
            )?;
            line(f, "may read", list(program.read.iter()))?;
            line(f, "may write", list(program.write.iter()))?;
            line(
                f,
                "may use the native modules",
                list(program.native.iter().map(|native| native.name())),
            )?;
        }
        for (name, pipeline) in pipelines {
            writeln!(f, "  {name} runs, until one fails: {}", steps(&pipeline.steps))?;
        }
        for (job_path, file) in &self.terms.files {
            file.sha256
                .map_or(Ok(()), |digest| writeln!(f, "  {job_path} must have sha256 {digest}"))?;
        }
        let Limits { memory, storage, files, cpu, clock, lifetime, runs, .. } = *limits;
        let (cpu, lifetime) = (format_duration(cpu), format_duration(lifetime));
        let runs = if runs == 1 { "once".into() } else { format!("{runs} times") };
        let clock = clock.map_or("stands still".into(), |step| {
            format!("moves in steps of {}", format_duration(step))
        });
        writeln!(
            f,
            "\nLimits\n  The job runs {runs}, for at most {cpu}. An instance ends after {lifetime}."
        )?;
        writeln!(
            f,
            "  Programs have {memory} of memory, and may store {storage} in up to {files} files. Their clock {clock}."
        )?;
        if let groups @ [_, _, ..] = &self.terms.storage_groups()[..] {
            let groups: Vec<String> = groups.iter().map(list).collect();
            writeln!(f, "  Each of these has that storage to itself: {}.", groups.join("; "))?;
        }
        writeln!(
            f,
            "  A file takes its size, rounded up to {}, of a quota or of the storage.",
            Bytes(BLOCK)
        )?;
        writeln!(
            f,
            "  An instance holds up to {}, of which {} is the `compile_memory` for its modules.",
            self.terms.footprint(),
            self.terms.compile_memory()
        )?;
        enclave.iter().try_for_each(|enclave| {
            writeln!(f, "  It runs only in {}.", list(enclave.accepted()))
        })?;
        writeln!(f, "\nWarnings")?;
        self.warnings.iter().try_for_each(|warning| writeln!(f, "  - {warning}"))
    }
}

fn line(f: &mut fmt::Formatter, start: &str, rest: String) -> fmt::Result {
    if rest.is_empty() { Ok(()) } else { writeln!(f, "    {start} {rest}") }
}

fn list(items: impl IntoIterator<Item: Display>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    match &items[..] {
        [most @ .., last] if !most.is_empty() => format!("{} and {last}", most.join(", ")),
        _ => items.concat(),
    }
}

fn sources(sources: &BTreeSet<PartyInput>) -> String {
    let sources = Vec::from_iter(sources);
    let of_party = |own: &[&PartyInput]| {
        format!("{}'s {}", own[0].party, list(own.iter().map(|source| &source.path)))
    };
    sources.chunk_by(|a, b| a.party == b.party).map(of_party).collect::<Vec<_>>().join("; ")
}

fn steps(all: &[Step]) -> String {
    let text = |step: &Step| match step {
        Step::Program(name) => name.clone(),
        Step::Branch(branch) => {
            format!(
                "(if {} exists, {}; otherwise {})",
                branch.if_exists,
                steps(&branch.then),
                steps(&branch.otherwise)
            )
        }
    };
    if all.is_empty() {
        "nothing".into()
    } else {
        all.iter().map(text).collect::<Vec<_>>().join(", then ")
    }
}
