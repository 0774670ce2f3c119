//! Who writes what: each input has one writer, and programs share storage only if they share files.

use std::collections::{BTreeMap, BTreeSet};

use super::{JobPath, PolicySpec, Program, Step};

/// A file or a folder that one party writes and some run reads.
pub struct Supply {
    pub writer: String,
    pub place: JobPath,
    /// The programs and pipelines that read it, or branch on it.
    pub runs: BTreeSet<String>,
}

impl PolicySpec {
    /// Where the parties' rights to write meet what is read by anything that can run.
    pub fn supplies(&self) -> Vec<Supply> {
        let mut readers = BTreeMap::<JobPath, BTreeSet<&String>>::new();
        for name in BTreeSet::from_iter(self.parties.values().flat_map(|party| &party.run)) {
            let (steps, programs) = (self.steps(name), self.programs_of(name));
            let conditions = Step::all(&steps).into_iter().filter_map(Step::condition);
            let read = programs.iter().flat_map(|(_, program)| program.read.iter());
            for place in read.chain(conditions) {
                readers.entry(place.clone()).or_default().insert(name);
            }
        }
        let mut found = BTreeMap::<_, BTreeSet<String>>::new();
        for (writer, party) in &self.parties {
            for (read, runs) in &readers {
                for place in party.write.overlaps(read) {
                    found.entry((writer, place)).or_default().extend(runs.iter().copied().cloned());
                }
            }
        }
        let supply = |((writer, place), runs): ((&String, &JobPath), _)| Supply {
            writer: writer.clone(),
            place: place.clone(),
            runs,
        };
        found.into_iter().map(supply).collect()
    }

    /// The programs that can run, in groups that each have the `storage` and the `files` of the limits.
    ///
    /// A program can measure what is left, and so learn from those that ran before it. In one run,
    /// those are the steps before it, which it learns from anyway. With more runs it could be any, so
    /// only programs that can write the same files, and so talk anyway, are in one group.
    pub fn storage_groups(&self) -> Vec<Vec<&String>> {
        let shares = |a: &Program, b: &Program| {
            self.limits.runs == 1 || a.write.iter().any(|place| b.write.touch(place))
        };
        let mut groups = Vec::<Vec<&String>>::new();
        for (name, program) in self.runnable() {
            let is_joined = |group: &mut Vec<&String>| {
                group.iter().any(|other| shares(program, &self.programs[*other]))
            };
            let joined = groups.extract_if(.., is_joined).flatten().chain([name]).collect();
            groups.push(joined);
        }
        groups
    }

    /// Refuses rights by which a party could pass its file off as another's input, or as a result.
    pub fn check_writers(&self) -> Result<(), String> {
        let (pins, inputs) = (self.pins(), self.inputs());
        for (name, party) in &self.parties {
            let others = || self.parties.iter().filter(|(other, _)| *other != name);
            for place in party.write.iter() {
                for (other, rival) in others() {
                    // A pinned file is the same whoever brings it.
                    if let Some(both) =
                        rival.write.overlaps(place).find(|it| !pins.contains_key(it))
                    {
                        return Err(format!(
                            "{name} and {other} may both write {both}, so one could supply the \
                             other's input; give each a file or a folder of its own"
                        ));
                    }
                }
                for (program, terms) in &self.programs {
                    for both in terms.write.overlaps(place) {
                        // A party that is alone can deceive only itself.
                        let programs = (self.runnable().into_iter())
                            .filter(|(other, _)| *other != program && self.parties.len() > 1)
                            .map(|(other, terms)| (other, &terms.read));
                        let mut readers =
                            others().map(|(other, rights)| (other, &rights.read)).chain(programs);
                        let reader = readers.find(|(_, read)| {
                            read.overlaps(both).any(|read| !inputs.cover(read.path()))
                        });
                        if let Some((reader, _)) = reader {
                            return Err(format!(
                                "{name} and the program {program} may both write {both}, so {name} \
                                 could forge what {reader} reads there; keep inputs and results in \
                                 separate folders"
                            ));
                        }
                    }
                }
            }
        }
        Ok(())
    }
}
