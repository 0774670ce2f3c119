//! A policy in plain words.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Display};

use cloister_attest::Platform;
use humantime::format_duration;
use serde::Serialize;

use super::{Learning, Limits, Party, Places, Source, Step, Terms};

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
    terms: &'a Terms,
}

impl Terms {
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
            warnings.push("its programs can signal to each other by time, by the storage that they leave, and by whether a step succeeds".into());
        }
        if self.limits.runs > 1 {
            warnings.push(format!(
                "it can run {} times, so a party may probe the others' inputs by changing its own",
                self.limits.runs
            ));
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
        for place in party.write.iter() {
            if place.is_folder() && self.programs.values().any(|program| program.read.touch(place))
            {
                warnings.push(format!("a run can start before {name} has filled {place}; to make it wait, name the files"));
            }
            let rivals = self
                .parties
                .iter()
                .filter(|(other, rival)| *other > name && rival.write.touch(place));
            warnings.extend(rivals.map(|(other, _)| {
                format!("{name} and {other} can both write in {place}, and the first to do so wins")
            }));
        }
        self.warn_if_empty(name, &party.read, warnings);
    }

    fn warn_if_empty(&self, name: &str, read: &Places, warnings: &mut Vec<String>) {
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
        let Terms { parties, programs, pipelines, enclave, limits, .. } = self.terms;
        writeln!(f, "Who can learn what")?;
        for (name, party) in parties {
            writeln!(
                f,
                "  {name} ({})",
                party.key.map_or("named by whoever starts it".into(), |key| format!("key {key}"))
            )?;
            line(f, "puts in", list(party.write.iter()))?;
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
        writeln!(f, "  An instance holds up to {}.", self.terms.footprint())?;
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
