//! Remembers which instance of a policy a party has given its inputs to.
//!
//! A host can start a policy twice. If a party that tries again gave both its inputs, the job would
//! in effect run twice on them.

use std::path::{Path, PathBuf};

use cloister_protocol::job::policy::Sha256;
use cloister_text::read_text;
use cloister_vault::{Access, AtomicFile, Error as VaultError};

use crate::trust::lock_folder_of;
use crate::{Error, ErrorKind};

const LABEL: &str = "cloister-instance-v1:";

pub(crate) struct InstancePin {
    identity: PathBuf,
    path: PathBuf,
    instance: String,
    /// Whether the party has named this instance, which overrides the remembered one.
    is_named: bool,
}

impl InstancePin {
    pub fn new(
        identity: &Path,
        policy: Sha256,
        instance: String,
        named: Option<&str>,
    ) -> Result<Self, Error> {
        if let Some(named) = named.filter(|named| !named.trim().eq_ignore_ascii_case(&instance)) {
            return Err(Error::new(
                ErrorKind::Attestation,
                format!("this is instance {instance}, not {named}"),
            ));
        }
        let mut folder = identity.as_os_str().to_owned();
        folder.push(".seen");
        let path = Path::new(&folder).join(policy.to_string());
        let pin = Self { identity: identity.into(), path, instance, is_named: named.is_some() };
        pin.is_noted().map(|_| pin)
    }

    /// Records the instance. Call it before sending the first byte of an input.
    pub fn note(&self) -> Result<(), Error> {
        let _lock = lock_folder_of(&self.identity);
        if self.is_noted()? {
            return Ok(());
        }
        let folder = self.path.parent().expect("it was joined");
        let made = std::fs::create_dir_all(folder).map_err(VaultError::io("make", folder));
        match made.and_then(|()| {
            AtomicFile::save(
                &self.path,
                Access::Usual,
                format!("{LABEL}{}\n", self.instance).as_bytes(),
            )
        }) {
            Err(error) if !self.is_named => Err(Error::from(error)
                .context("the instance cannot be noted, so name it with --instance")),
            _ => Ok(()),
        }
    }

    fn is_noted(&self) -> Result<bool, Error> {
        let text = match read_text(&self.path, 4096, "a note of an instance") {
            Err(error) if error.is_not_found() || self.is_named => return Ok(false),
            read => read?,
        };
        match text.trim().strip_prefix(LABEL) {
            Some(noted) if noted == self.instance => Ok(true),
            _ if self.is_named => Ok(false),
            _ => Err(Error::new(
                ErrorKind::Attestation,
                format!(
                    "you have given inputs to another instance of this policy, as {} says. If the job is \
                 meant to run again, add --instance {}",
                    self.path.display(),
                    self.instance
                ),
            )),
        }
    }
}
