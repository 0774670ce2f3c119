//! Information-flow analysis: whose inputs can reach whom, if every program is malicious.
//!
//! The analysis is conservative: it can report flows that never happen, but misses none. Files may
//! flow between programs in any order. Write permission counts as read permission, since it reveals
//! names and sizes. The fact that a step runs reveals something about the steps and branches before
//! it.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{JobPath, Party, PolicySpec, Program, Step};

/// What one party can learn about the others' inputs.
#[derive(Default, Serialize)]
pub struct Exposure {
    /// The inputs that the party can read directly.
    pub reads: BTreeSet<PartyInput>,
    /// The programs whose output the party can see.
    pub through: BTreeSet<String>,
    /// The further inputs on which that output can depend.
    pub derived: BTreeSet<PartyInput>,
}

/// An input, and the party that uploads it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct PartyInput {
    /// The party's name.
    pub party: String,
    /// The input's file or folder.
    pub path: JobPath,
}

impl PolicySpec {
    /// What each party can learn, by the party's name.
    pub fn exposure(&self) -> BTreeMap<String, Exposure> {
        let dependencies = self.dependencies();
        let exposure = |name: &str, party: &Party| {
            let mut exposure =
                Exposure { reads: self.sources(party.read.iter()), ..Exposure::default() };
            let folders = party.write.iter().filter(|job_path| job_path.is_folder());
            for (&program, sources) in &dependencies {
                if self.writes_into(program, party.read.iter())
                    || folders.clone().any(|folder| self.programs[program].write.touch(folder))
                {
                    exposure.through.insert(program.clone());
                    exposure.derived.extend(sources.iter().cloned());
                }
            }
            exposure.reads.retain(|source| source.party != name);
            exposure
                .derived
                .retain(|source| source.party != name && !exposure.reads.contains(source));
            exposure
        };
        self.parties.iter().map(|(name, party)| (name.clone(), exposure(name, party))).collect()
    }

    /// The programs that some party can start.
    pub(super) fn runnable(&self) -> BTreeMap<&String, &Program> {
        let runs: BTreeSet<_> = self.parties.values().flat_map(|party| &party.run).collect();
        runs.into_iter().flat_map(|name| self.programs_of(name)).collect()
    }

    /// For each runnable program, the inputs on which its output can depend.
    fn dependencies(&self) -> BTreeMap<&String, BTreeSet<PartyInput>> {
        let programs = self.runnable();
        let mut before = BTreeMap::<&str, (BTreeSet<&str>, BTreeSet<&JobPath>)>::new();
        for pipeline in self.pipelines.values() {
            let (mut earlier, mut conditions) = (BTreeSet::new(), BTreeSet::new());
            for step in Step::all(&pipeline.steps) {
                conditions.extend(step.condition());
                if let Some(name) = step.program() {
                    let known = before.entry(name).or_default();
                    known.0.extend(&earlier);
                    known.1.extend(&conditions);
                    earlier.insert(name);
                }
            }
        }
        let seen = |name: &String| {
            let (program, asked) = (&self.programs[name], before.get(&name[..]));
            let asked = asked.into_iter().flat_map(|(_, conditions)| conditions.iter().copied());
            program.read.iter().chain(program.write.iter()).chain(asked)
        };
        let follows = |from: &str, to: &str| before.get(to).is_some_and(|it| it.0.contains(from));
        let own =
            |name: &String| &self.sources(seen(name)) | &self.sources([Self::module(name)].iter());
        let mut dependencies: BTreeMap<_, _> =
            programs.keys().map(|&name| (name, own(name))).collect();
        let pairs = programs.keys().flat_map(|&from| programs.keys().map(move |&to| (from, to)));
        let edges: Vec<_> = pairs
            .filter(|(from, to)| {
                from != to && (follows(from, to) || self.writes_into(from, seen(to)))
            })
            .collect();
        loop {
            let Some((from, to)) =
                edges.iter().find(|(from, to)| !dependencies[from].is_subset(&dependencies[to]))
            else {
                return dependencies;
            };
            let passed = dependencies[from].clone();
            dependencies.entry(to).or_default().extend(passed);
        }
    }

    /// The inputs that overlap `paths`.
    fn sources<'a>(&self, paths: impl Iterator<Item = &'a JobPath>) -> BTreeSet<PartyInput> {
        let mut sources = BTreeSet::new();
        for job_path in paths {
            for (name, party) in &self.parties {
                let source =
                    |path: &JobPath| PartyInput { party: name.clone(), path: path.clone() };
                sources.extend(party.write.overlaps(job_path).map(source));
            }
        }
        sources
    }

    /// Whether `program` can write to any of `paths`, counting its records in `/run/`.
    pub(super) fn writes_into<'a>(
        &self,
        program: &str,
        mut paths: impl Iterator<Item = &'a JobPath>,
    ) -> bool {
        let (written, records) = (&self.programs[program].write, Self::record(program, ""));
        paths.any(|job_path| written.touch(job_path) || records.overlap(job_path).is_some())
    }
}
