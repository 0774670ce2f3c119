//! The functions, in a folder. `docs/formats.md` describes it.
//!
//! A function's files are written before the record that names them, and removed after it.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use cloister_protocol::OwnerKey;
use cloister_protocol::job::Error;
use cloister_protocol::job::function::api::FunctionInfo;
use cloister_protocol::job::function::{Function, MAX_BUNDLE};
use cloister_protocol::job::policy::{JobPath, MAX_BYTES, Sha256};
use cloister_vault::{Access, AtomicFile, Error as VaultError, read_bytes};
use serde::{Deserialize, Serialize};

const VERSION: u64 = 1;
const MAX_FUNCTIONS: usize = 10_000;

pub(super) struct Registry {
    records: PathBuf,
    files: PathBuf,
    functions: BTreeMap<String, RegisteredFunction>,
    _lock: File,
}

#[derive(Clone)]
pub(super) struct RegisteredFunction {
    pub function: Function,
    publisher: OwnerKey,
}

#[derive(Serialize, Deserialize)]
struct Record {
    version: u64,
    publisher: String,
    text: String,
}

impl RegisteredFunction {
    pub fn listed(&self) -> FunctionInfo {
        FunctionInfo {
            function: self.function.id(),
            roles: self.function.roles(),
            publisher: self.publisher.to_string(),
            text: None,
        }
    }

    fn read(path: &Path) -> Result<Self, VaultError> {
        let bytes = read_bytes(path, 8 * MAX_BYTES, "a function's record")?;
        let parse = || {
            let record: serde_json::Value =
                serde_json::from_slice(&bytes).map_err(|error| error.to_string())?;
            if record["version"].as_u64().is_some_and(|version| version > VERSION) {
                return Err("it is from a newer release".into());
            }
            let Record { publisher, text, .. } =
                serde_json::from_value(record).map_err(|error| error.to_string())?;
            Ok(Self { function: Function::parse_registered(&text)?, publisher: publisher.parse()? })
        };
        parse().map_err(|problem: String| {
            VaultError::unsuitable(
                path,
                format!("cannot be read: {problem}; restore it, or remove it"),
            )
        })
    }
}

impl Registry {
    pub fn open(folder: &Path) -> Result<Self, VaultError> {
        let (records, files, mut functions) =
            (folder.join("functions"), folder.join("files"), BTreeMap::new());
        [&records, &files]
            .into_iter()
            .try_for_each(|path| fs::create_dir_all(path).map_err(VaultError::io("make", path)))?;
        let lock = File::open(folder).map_err(VaultError::io("open", folder))?;
        if matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)) {
            return Err(VaultError::unsuitable(
                folder,
                "is in use by another function service; name another folder",
            ));
        }
        for entry in fs::read_dir(&records).map_err(VaultError::io("read", &records))? {
            let path = entry.map_err(VaultError::io("read", &records))?.path();
            if path.extension().is_some_and(|ending| ending == "json") {
                let published = RegisteredFunction::read(&path)?;
                functions.insert(published.function.terms().name.clone(), published);
            }
        }
        Ok(Self { records, files, functions, _lock: lock })
    }

    pub fn list(&self) -> Vec<FunctionInfo> {
        self.functions.values().map(RegisteredFunction::listed).collect()
    }

    pub fn get(&self, name: &str) -> Result<&RegisteredFunction, Error> {
        self.functions.get(name).ok_or_else(|| {
            Error::Absent(format!(
                "there is no function {name:?}; `cloister functions list` shows them"
            ))
        })
    }

    /// Adds a function, replacing the same publisher's function of that name.
    pub fn add(
        &mut self,
        function: Function,
        files: &BTreeMap<JobPath, Vec<u8>>,
        publisher: OwnerKey,
    ) -> Result<FunctionInfo, Error> {
        let (name, bundled) = (function.terms().name.clone(), function.bundled());
        match self.functions.get(&name) {
            Some(old) => check_publisher(old, publisher)?,
            None if self.functions.len() >= MAX_FUNCTIONS => {
                return Err(Error::TooLarge(format!(
                    "the registry has {MAX_FUNCTIONS} functions; remove one"
                )));
            }
            None => {}
        }
        if files.values().map(Vec::len).sum::<usize>() > MAX_BUNDLE.0 {
            return Err(Error::TooLarge(format!("a function's files have at most {MAX_BUNDLE}")));
        }
        if !files
            .iter()
            .map(|(place, bytes)| (place, Sha256::of(bytes)))
            .eq(bundled.iter().map(|(place, pinned)| (place, *pinned)))
        {
            return Err(Error::Mismatch("the files are not those that the function pins".into()));
        }
        for (bytes, digest) in files.values().zip(bundled.values()) {
            AtomicFile::save(&self.files.join(digest.to_string()), Access::Usual, bytes)
                .map_err(failed)?;
        }
        let record = Record {
            version: VERSION,
            publisher: publisher.to_string(),
            text: function.text().into(),
        };
        AtomicFile::save(
            &self.record(&name),
            Access::Usual,
            format!("{:#}\n", serde_json::json!(record)).as_bytes(),
        )
        .map_err(failed)?;
        self.functions.insert(name.clone(), RegisteredFunction { function, publisher });
        self.sweep();
        Ok(self.functions[&name].listed())
    }

    pub fn remove(&mut self, name: &str, publisher: OwnerKey) -> Result<FunctionInfo, Error> {
        let (published, path) = (self.get(name)?.clone(), self.record(name));
        check_publisher(&published, publisher)?;
        fs::remove_file(&path).map_err(VaultError::io("remove", &path)).map_err(failed)?;
        self.functions.remove(name);
        self.sweep();
        Ok(published.listed())
    }

    /// Reads a function's pinned files. The instance checks their digests.
    pub fn bundle(&self, function: &Function) -> Result<Vec<(JobPath, Bytes)>, Error> {
        let read = |(place, digest): (JobPath, Sha256)| {
            let path = self.files.join(digest.to_string());
            Ok((
                place,
                fs::read(&path).map_err(VaultError::io("read", &path)).map_err(failed)?.into(),
            ))
        };
        function.bundled().into_iter().map(read).collect()
    }

    fn record(&self, name: &str) -> PathBuf {
        self.records.join(format!("{name}.json"))
    }

    /// Removes the files that no function pins.
    fn sweep(&self) {
        let pinned = self
            .functions
            .values()
            .flat_map(|published| published.function.bundled().into_values());
        let used: HashSet<String> = pinned.map(String::from).collect();
        for entry in fs::read_dir(&self.files).into_iter().flatten().flatten() {
            if entry
                .file_name()
                .to_str()
                .is_some_and(|name| name.parse::<Sha256>().is_ok() && !used.contains(name))
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

fn check_publisher(published: &RegisteredFunction, caller: OwnerKey) -> Result<(), Error> {
    let name = &published.function.terms().name;
    if published.publisher == caller {
        Ok(())
    } else {
        Err(Error::Denied(format!("{name} is another publisher's")))
    }
}

fn failed(error: VaultError) -> Error {
    Error::System(format!("the registry has failed: {error}"))
}
