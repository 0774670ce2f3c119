//! Whose inputs can reach whom, if every program does its worst.
//!
//! Files flow between programs in any order, and a right to write counts as one to read, since it
//! shows names and sizes. That a step runs at all tells of the steps and branches before it. So this
//! can say too much, but never too little.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use super::{JobPath, Party, PolicySpec, Program, Step};

/// What one party can learn about the others' inputs.
#[derive(Default, Serialize)]
pub struct Learning {
    pub reads: BTreeSet<Source>,
    /// The programs whose output it gets.
    pub through: BTreeSet<String>,
    /// All that this output can depend on.
    pub derived: BTreeSet<Source>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Source {
    pub party: String,
    pub path: JobPath,
}

impl PolicySpec {
    pub fn learning(&self) -> BTreeMap<String, Learning> {
        let reach = self.reach();
        let learning = |name: &str, party: &Party| {
            let mut learning =
                Learning { reads: self.sources(party.read.iter()), ..Learning::default() };
            let folders = party.write.iter().filter(|place| place.is_folder());
            for (&program, sources) in &reach {
                if self.writes_into(program, party.read.iter())
                    || folders.clone().any(|folder| self.programs[program].write.touch(folder))
                {
                    learning.through.insert(program.clone());
                    learning.derived.extend(sources.iter().cloned());
                }
            }
            learning.reads.retain(|source| source.party != name);
            learning
                .derived
                .retain(|source| source.party != name && !learning.reads.contains(source));
            learning
        };
        self.parties.iter().map(|(name, party)| (name.clone(), learning(name, party))).collect()
    }

    /// The programs that some party can start.
    pub(super) fn runnable(&self) -> BTreeMap<&String, &Program> {
        let runs: BTreeSet<_> = self.parties.values().flat_map(|party| &party.run).collect();
        runs.into_iter().flat_map(|name| self.programs_of(name)).collect()
    }

    /// For each of them, the inputs that its output can depend on.
    fn reach(&self) -> BTreeMap<&String, BTreeSet<Source>> {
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
        let mut reach: BTreeMap<_, _> = programs.keys().map(|&name| (name, own(name))).collect();
        let pairs = programs.keys().flat_map(|&from| programs.keys().map(move |&to| (from, to)));
        let edges: Vec<_> = pairs
            .filter(|(from, to)| {
                from != to && (follows(from, to) || self.writes_into(from, seen(to)))
            })
            .collect();
        loop {
            let Some((from, to)) =
                edges.iter().find(|(from, to)| !reach[from].is_subset(&reach[to]))
            else {
                return reach;
            };
            let passed = reach[from].clone();
            reach.entry(to).or_default().extend(passed);
        }
    }

    /// The inputs in `places`.
    fn sources<'a>(&self, places: impl Iterator<Item = &'a JobPath>) -> BTreeSet<Source> {
        let mut sources = BTreeSet::new();
        for place in places {
            for (name, party) in &self.parties {
                let source = |path: &JobPath| Source { party: name.clone(), path: path.clone() };
                sources.extend(party.write.overlaps(place).map(source));
            }
        }
        sources
    }

    pub(super) fn writes_into<'a>(
        &self,
        program: &str,
        mut places: impl Iterator<Item = &'a JobPath>,
    ) -> bool {
        let (written, records) = (&self.programs[program].write, Self::record(program, ""));
        places.any(|place| written.touch(place) || records.overlap(place).is_some())
    }
}
