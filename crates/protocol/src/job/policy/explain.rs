//! A policy in plain words.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use cloister_attest::Platform;
use cloister_graph::Bytes;
use humantime::format_duration;
use serde::Serialize;

use super::{JobPaths, Learning, Limits, Party, PolicySpec, Source, Step};
use crate::job::BLOCK;

const TIMING: &str = "a program can signal to the host, and to any party that waits for it, by how \
    long it runs and how much memory it touches; agree only to programs that you trust not to";

#[derive(Serialize)]
pub struct Explanation<'a> {
    pub name: &'a str,
    pub simulated: bool,
    pub memory_bytes: usize,
    pub learns: BTreeMap<String, Learning>,
    pub warnings: Vec<String>,
    #[serde(skip)]
    terms: &'a PolicySpec,
}

impl PolicySpec {
    pub fn explain(&self) -> Explanation<'_> {
        Explanation {
            name: &self.name,
            simulated: self
                .enclave
                .as_ref()
                .is_some_and(|enclave| enclave.uses(Platform::Simulated)),
            memory_bytes: self.footprint().0,
            learns: self.learning(),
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
            warnings.push("its programs can signal to each other by time, and to the later steps of a pipeline by the storage that they leave and by whether they succeed".into());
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
        for (place, file) in &self.files {
            warnings.extend(file.rewritable.then(|| format!("{place} can be written again")));
            warnings.extend(file.optional.then(|| format!("a run does not wait for {place}")));
        }
        for (name, party) in &self.parties {
            self.warn_of(name, party, &mut warnings);
        }
        for (name, program) in &self.programs {
            self.warn_if_empty(name, &program.read, &mut warnings);
        }
        let is_read = |place| {
            let programs = self.programs.values().map(|program| &program.read);
            programs
                .chain(self.parties.values().map(|party| &party.read))
                .any(|read| read.touch(place))
        };
        let unread =
            self.files.iter().filter(|(place, file)| file.sha256.is_some() && !is_read(place));
        warnings
            .extend(unread.map(|(place, _)| format!("{place} is pinned, but nothing reads it")));
        let idle = self.programs.keys().filter(|name| !programs.contains_key(name));
        warnings.extend(idle.map(|name| format!("nobody may run {name}")));
        warnings
    }

    fn warn_of(&self, name: &String, party: &Party, warnings: &mut Vec<String>) {
        for (program, terms) in self.programs.iter().filter(|_| self.parties.len() > 1) {
            let both = party.write.iter().flat_map(|place| terms.write.overlaps(place));
            warnings.extend(both.filter(|place| place.is_folder()).map(|place| {
                format!("what {name} puts in {place} takes the place of what {program} would write there")
            }));
        }
        self.warn_if_empty(name, &party.read, warnings);
    }

    fn warn_if_empty(&self, name: &str, read: &JobPaths, warnings: &mut Vec<String>) {
        for place in read.iter() {
            let is_input = self.parties.values().any(|other| other.write.touch(place));
            if !is_input
                && !self
                    .programs
                    .keys()
                    .any(|program| self.writes_into(program, [place].into_iter()))
            {
                warnings.push(format!("{name} may read {place}, but nothing is written there"));
            }
        }
    }
}

impl Display for Explanation<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let PolicySpec { parties, programs, pipelines, enclave, limits, .. } = self.terms;
        let supplies = self.terms.supplies();
        writeln!(f, "Who can learn what")?;
        for (name, party) in parties {
            writeln!(
                f,
                "  {name} ({})",
                party.key.map_or("named by whoever starts it".into(), |key| format!("key {key}"))
            )?;
            line(f, "puts in", list(party.write.iter()))?;
            let awaited = supplies.iter().filter(|it| it.writer == *name && it.place.is_folder());
            line(f, "says when it has completed", list(awaited.map(|supply| &supply.place)))?;
            line(f, "may run", list(&party.run))?;
            line(
                f,
                "may stop",
                if party.stop { "the job, for everyone".into() } else { String::new() },
            )?;
            line(f, "may read", list(party.read.iter()))?;
            let Learning { reads, through, derived } = &self.learns[name];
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
            line(f, "is given", list(program.args.iter().map(|argument| format!("{argument:?}"))))?;
            line(
                f,
                "has set",
                list(program.env.iter().map(|(name, value)| format!("{name:?} = {value:?}"))),
            )?;
            line(f, "may read", list(program.read.iter()))?;
            line(f, "may write", list(program.write.iter()))?;
            line(f, "may natively", list(program.native.iter().map(|native| native.name())))?;
        }
        for (name, pipeline) in pipelines {
            writeln!(f, "  {name} runs, until one fails: {}", steps(&pipeline.steps))?;
        }
        for (place, file) in &self.terms.files {
            file.sha256
                .map_or(Ok(()), |digest| writeln!(f, "  {place} must have sha256 {digest}"))?;
        }
        let Limits { memory, storage, files, cpu, clock, lifetime, runs, .. } = *limits;
        let (cpu, lifetime) = (format_duration(cpu), format_duration(lifetime));
        let runs = if runs == 1 { "once".into() } else { format!("{runs} times") };
        let clock = clock.map_or("stands still".into(), |step| {
            format!("moves in steps of {}", format_duration(step))
        });
        writeln!(
            f,
            "\nLimits\n  It runs {runs}, for at most {cpu}, and is gone after {lifetime}."
        )?;
        writeln!(
            f,
            "  Programs have {memory} of memory and {storage} in {files} files. Their clock {clock}."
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

fn sources(sources: &BTreeSet<Source>) -> String {
    let sources = Vec::from_iter(sources);
    let of_party = |own: &[&Source]| {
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
