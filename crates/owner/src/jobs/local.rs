//! Runs a job on this machine, with a folder as the root of its file system.

use std::io::{Read, Write};
use std::path::Path;

use cloister_client::jobs::{ProgramExit, choose_program, destination, files_in, parse_path};
use cloister_engine::isa_from_env;
use cloister_jobs::{BoundsChecks, Job, LocalJob};
use cloister_protocol::job::Policy;
use cloister_protocol::job::messages::Entry;
use cloister_protocol::job::policy::{JobPath, PolicySpec};
use cloister_vault::file::Output;
use cloister_vault::{Access, Error as VaultError, open_regular};
use serde::Serialize;

use crate::Error;

const PIECE_BYTES: usize = 64 << 10;

/// The result of a local run.
#[derive(Serialize)]
pub struct LocalRun {
    /// How each program ended.
    pub programs: Vec<ProgramExit>,
    /// The files that were written into the folder.
    pub files: Vec<Entry>,
}

/// Runs the program or pipeline `name`, or the only one, on behalf of every party.
pub fn run(policy: Policy, folder: &Path, name: Option<&str>) -> Result<LocalRun, Error> {
    if !folder.is_dir() {
        return Err(Error::input(format!(
            "{} is not a folder; name one that has the job's inputs",
            folder.display()
        )));
    }
    let job =
        LocalJob(Job::new(policy, BoundsChecks::Guarded, isa_from_env().map_err(Error::input)?)?);
    let (terms, mut buffer, root) =
        (job.0.policy().terms(), vec![0; PIECE_BYTES], parse_path("/")?);
    let name = choose_program(name, terms.parties.values().flat_map(|party| &party.run))?;
    for (to, path) in inputs(terms, folder)? {
        let Some(upload) = job.put(to) else { continue };
        let (mut upload, mut file) = (upload?, open_regular(&path)?);
        while let len @ 1.. = file.read(&mut buffer).map_err(VaultError::io("read", &path))? {
            upload.write(&buffer[..len])?;
        }
        upload.finish()?;
    }
    let exits = job
        .run(name)
        .map_err(|error| Error::from(error).context(format_args!("in {}", folder.display())))?;

    // Records from an earlier run could be mistaken for this run's.
    for (program, _) in terms.programs_of(name) {
        for record in ["stdout", "stderr", "exit"] {
            let _ =
                std::fs::remove_file(folder.join(&PolicySpec::record(program, record).path()[1..]));
        }
    }
    let mut files = Vec::new();
    for (from, mut result) in job.results()? {
        let path = destination(folder, &root, &from)?;
        let mut file = Output::Any.create(&path, Access::Owner)?;
        while let len @ 1.. = result.read(&mut buffer)? {
            file.write_all(&buffer[..len]).map_err(VaultError::io("write", &path))?;
        }
        file.commit()?;
        files.push(Entry { path: from.into(), bytes: result.len });
    }
    Ok(LocalRun {
        programs: exits.into_iter().map(|(program, exit)| ProgramExit { program, exit }).collect(),
        files,
    })
}

/// Lists the files in `folder` that some party may write. No other file is opened.
fn inputs(terms: &PolicySpec, folder: &Path) -> Result<Vec<(JobPath, std::path::PathBuf)>, Error> {
    let mut files = Vec::new();
    for to in terms.parties.values().flat_map(|party| party.write.iter()) {
        let source = folder.join(to.path().trim_start_matches('/'));
        if source.exists() {
            files.extend(files_in(&source, to)?);
        }
    }
    files.sort();
    files.dedup();
    Ok(files)
}
