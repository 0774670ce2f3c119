//! The trust file: whom an owner or a client believes. It holds no secret.

use std::path::{Path, PathBuf};

use cloister_attest::{Measurement, Policy};
use cloister_keys::https::Endpoint;
use cloister_keys::{Owner, ServiceId};
use cloister_vault::{Access, AtomicFile, KeyFile};
use serde::Deserialize;
use toml_edit::{Array, DocumentMut, value};

use crate::Error;

const VERSION: u32 = 1;
const MAX_BYTES: usize = 1 << 20;

#[derive(Clone, PartialEq)]
pub struct Trust {
    pub path: PathBuf,
    pub keys: Endpoint,
    pub policy: Policy,
    /// The only services that a client will send anything to.
    pub services: Vec<ServiceId>,
}

/// A misspelt key is an error, never a looser policy.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    #[serde(rename = "version")]
    _version: u32,
    keys: String,
    #[serde(default)]
    simulated: bool,
    measurements: Vec<Measurement>,
    #[serde(default)]
    services: Vec<ServiceId>,
}

impl Trust {
    pub fn load(path: &Path) -> Result<Self, Error> {
        let invalid = |problem: &dyn ToString| invalid(path, problem);
        let text = read(path)?;
        let document: DocumentMut = text.parse().map_err(|error| invalid(&error))?;
        let version = document.get("version").and_then(|version| version.as_integer());
        if let Some(other) = version.filter(|&version| version != i64::from(VERSION)) {
            return Err(invalid(&format!(
                "this release cannot read version {other}; upgrade Cloister"
            )));
        }
        let fields: Fields = toml_edit::de::from_str(&text).map_err(|error| invalid(&error))?;
        Ok(Self {
            path: path.to_owned(),
            keys: fields.keys.parse().map_err(|problem| invalid(&problem))?,
            policy: Policy { simulated: fields.simulated, measurements: fields.measurements },
            services: fields.services,
        })
    }

    /// Writes a new file that starts with the comment `heading`.
    pub fn save(&self, heading: &str) -> Result<(), Error> {
        let text = format!(
            "# {heading}\n\
             version = {VERSION}\n\n\
             # The key service.\n\
             keys = \"{}\"\n\n\
             # Whether to accept the simulated platform, which protects nothing.\n\
             simulated = {}\n\n\
             # The code that may run the key service and the servers.\n\
             measurements = {}\n\n\
             # The services that may be called.\n\
             services = {}\n",
            self.keys,
            self.policy.simulated,
            list(&self.policy.measurements),
            list(&self.services),
        );
        Ok(AtomicFile::save(&self.path, Access::Usual, text.as_bytes())?)
    }

    /// Adds `service` to the file, keeping all else in it as it is.
    pub fn pin(&self, service: &ServiceId) -> Result<(), Error> {
        if self.services.contains(service) {
            return Ok(());
        }
        let mut document: DocumentMut =
            read(&self.path)?.parse().map_err(|e| invalid(&self.path, &e))?;
        let services = document.entry("services").or_insert(value(Array::new())).as_array_mut();
        push(services.ok_or_else(|| invalid(&self.path, &"services is not a list"))?, service);
        Ok(AtomicFile::save(&self.path, Access::Usual, document.to_string().as_bytes())?)
    }

    /// Where the owner's identity is, unless they say otherwise.
    pub fn identity_path(&self) -> PathBuf {
        self.path.with_file_name("owner.identity")
    }

    /// The identity at `named`, or else the one beside the file, if there is one.
    pub fn owner(&self, named: Option<&Path>) -> Result<Option<Owner>, Error> {
        match KeyFile::Identity.load(named.unwrap_or(&self.identity_path())) {
            Err(error) if error.is_not_found() && named.is_none() => Ok(None),
            loaded => Ok(Some(Owner::new(loaded?))),
        }
    }
}

fn read(path: &Path) -> Result<String, Error> {
    cloister_vault::read_text(path, MAX_BYTES, "a trust file").map_err(|error| match error {
        missing if missing.is_not_found() => Error::input(format!(
            "there is no trust file {}; make one with `cloister init`, or get it from the \
             service's owner",
            path.display()
        )),
        other => other.into(),
    })
}

fn invalid(path: &Path, problem: &dyn ToString) -> Error {
    Error::input(format!(
        "{} is not a valid trust file: {}",
        path.display(),
        problem.to_string().trim_end()
    ))
}

fn list(items: &[impl ToString]) -> Array {
    let mut array = Array::new();
    items.iter().for_each(|item| push(&mut array, item));
    array
}

fn push(array: &mut Array, item: &impl ToString) {
    array.push_formatted(toml_edit::Value::from(item.to_string()).decorated("\n    ", ""));
    array.set_trailing_comma(true);
    if array.trailing().as_str().is_none_or(|text| !text.contains('\n')) {
        array.set_trailing("\n");
    }
}
