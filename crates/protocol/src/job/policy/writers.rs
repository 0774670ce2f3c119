//! Who writes what. Each input has one writer, and programs share storage only if they share files.

use std::collections::{BTreeMap, BTreeSet};

use super::{JobPath, PolicySpec, Program, Step};

/// A file or a folder that one party uploads and some run reads.
pub struct SuppliedInput {
    /// The party that uploads it.
    pub writer: String,
    /// The file or folder.
    pub job_path: JobPath,
    /// The programs and pipelines that read it, or branch on it.
    pub runs: BTreeSet<String>,
}

impl PolicySpec {
    /// The intersections of the parties' write permissions with what any run can read.
    pub fn supplied_inputs(&self) -> Vec<SuppliedInput> {
        let mut readers = BTreeMap::<JobPath, BTreeSet<&String>>::new();
        for name in BTreeSet::from_iter(self.parties.values().flat_map(|party| &party.run)) {
            let (steps, programs) = (self.steps(name), self.programs_of(name));
            let conditions = Step::all(&steps).into_iter().filter_map(Step::condition);
            let read = programs.iter().flat_map(|(_, program)| program.read.iter());
            for job_path in read.chain(conditions) {
                readers.entry(job_path.clone()).or_default().insert(name);
            }
        }
        let mut found = BTreeMap::<_, BTreeSet<String>>::new();
        for (writer, party) in &self.parties {
            for (read, runs) in &readers {
                for job_path in party.write.overlaps(read) {
                    found
                        .entry((writer, job_path))
                        .or_default()
                        .extend(runs.iter().copied().cloned());
                }
            }
        }
        let supply = |((writer, job_path), runs): ((&String, &JobPath), _)| SuppliedInput {
            writer: writer.clone(),
            job_path: job_path.clone(),
            runs,
        };
        found.into_iter().map(supply).collect()
    }

    /// Groups the runnable programs. Each group has its own `storage` and `files` limits.
    ///
    /// A program can measure the free storage, and so learn something from the programs that ran
    /// before it. In a job with one run those are the earlier steps, from which it can learn
    /// anyway. With more runs they could be any programs, so a group then has only programs that
    /// can write the same files, and can therefore communicate anyway.
    pub fn storage_groups(&self) -> Vec<Vec<&String>> {
        let shares = |a: &Program, b: &Program| {
            self.limits.runs == 1 || a.write.iter().any(|job_path| b.write.touch(job_path))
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

    /// Refuses permissions with which a party could pass its file off as another's input, or as a
    /// result.
    pub(crate) fn check_writers(&self) -> Result<(), String> {
        let (pins, inputs) = (self.pins(), self.inputs());
        for (name, party) in &self.parties {
            let others = || self.parties.iter().filter(|(other, _)| *other != name);
            for job_path in party.write.iter() {
                for (other, rival) in others() {
                    // A pinned file has the same content whoever uploads it.
                    if let Some(both) =
                        rival.write.overlaps(job_path).find(|it| !pins.contains_key(it))
                    {
                        return Err(format!(
                            "{name} and {other} may both write {both}, so one could supply the \
                             other's input; give each a file or a folder of its own"
                        ));
                    }
                }
                for (program, rights) in &self.programs {
                    for both in rights.write.overlaps(job_path) {
                        // A party that is alone can deceive only itself.
                        let programs = (self.runnable().into_iter())
                            .filter(|(other, _)| *other != program && self.parties.len() > 1)
                            .map(|(other, rights)| (other, &rights.read));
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
