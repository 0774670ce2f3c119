//! A function is a policy template. An instance's complete policy is made from three parts:
//!
//! | part | from | has |
//! |---|---|---|
//! | the function's | its publisher | programs, rights and limits; parties as roles without keys |
//! | the user's | whoever starts it | a key for each role, a nonce, perhaps a shorter lifetime |
//! | the service's | the host | the enclave's code, and its own key, to upload the pinned files |
//!
//! The service combines the parts, and the user's client combines them again to check the result.

pub mod api;

use std::collections::BTreeMap;
use std::time::Duration;

use cloister_graph::Bytes;
use serde::{Deserialize, Serialize};
use toml_edit::{Array, DocumentMut, Item, Table, value};

use crate::OwnerKey;
use crate::job::BLOCK;
use crate::job::compiler::{self, Cost};
use crate::job::policy::{JobPath, Policy, PolicySpec, Sha256, normalize_line_endings};

/// The name of the party that the service adds to the policy for itself.
pub const SERVICE: &str = "function-service";
/// The largest total size of the files that are bundled with a function.
pub const MAX_BUNDLE: Bytes = Bytes(256 << 20);

/// A parsed and validated policy template.
#[derive(Clone)]
pub struct Function {
    text: String,
    terms: PolicySpec,
}

/// The part of a policy that comes from whoever starts the function.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UsersPart {
    /// Each role's public key, in hex.
    pub parties: BTreeMap<String, String>,
    /// Makes this instance's policy differ from every other.
    pub nonce: String,
    /// A lifetime that is no longer than the function's own.
    #[serde(default)]
    pub lifetime_seconds: Option<u64>,
}

/// The part of a policy that comes from the function service.
pub struct ServicesPart {
    /// The enclave code that may run the instance.
    pub enclave: cloister_attest::Policy,
    /// The key with which the service uploads the bundled files.
    pub key: OwnerKey,
    /// The storage quota for those files.
    pub quota: Bytes,
}

impl ServicesPart {
    /// The quota that files of these lengths need.
    pub fn quota_for(lens: impl Iterator<Item = u64>) -> Bytes {
        Bytes(lens.map(|len| (len as usize).next_multiple_of(BLOCK)).sum())
    }
}

impl Function {
    /// Parses a function, and checks that it can be started.
    pub fn parse(text: &str) -> Result<Self, String> {
        let function = Self::parse_registered(text)?;
        function.terms.check_writers().map(|()| function)
    }

    /// Parses a function that is already in a registry. Its write permissions may overlap: it can
    /// then be read and removed, but not started.
    pub fn parse_registered(text: &str) -> Result<Self, String> {
        let text = normalize_line_endings(text);
        let function = Self { terms: PolicySpec::parse(&text)?, text };
        let PolicySpec { enclave, nonce, parties, .. } = &function.terms;
        if enclave.is_some() || nonce.is_some() || parties.contains_key(SERVICE) {
            return Err(format!(
                "[enclave], `nonce` and the party {SERVICE} are added when it is started; leave them out"
            ));
        }
        let (inputs, bundled) = (function.terms.inputs(), function.bundled());
        let is_unsupplied = |input: &&JobPath| {
            !bundled.contains_key(input) && !parties.values().any(|party| party.write.touch(input))
        };
        if let Some(input) = inputs.iter().find(is_unsupplied) {
            return Err(format!(
                "nobody may upload {input}; add it to a party's `write`, or give it a digest"
            ));
        }
        Ok(function)
    }

    /// The function's TOML, with normalised line endings.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The function's parsed policy.
    pub fn terms(&self) -> &PolicySpec {
        &self.terms
    }

    /// The function's ID, `NAME@DIGEST`. The digest covers its programs' digests too.
    pub fn id(&self) -> String {
        format!("{}@{}", self.terms.name, Sha256::of(self.text.as_bytes()))
    }

    /// The parties without a key, for which the user supplies one.
    pub fn roles(&self) -> Vec<String> {
        self.terms
            .parties
            .iter()
            .filter(|(_, party)| party.key.is_none())
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// The pinned files that no party uploads. The service stores them, so they are not secret from
    /// it.
    pub fn bundled(&self) -> BTreeMap<JobPath, Sha256> {
        let mut pins = self.terms.pins();
        pins.retain(|job_path, _| {
            !self.terms.parties.values().any(|party| party.write.touch(job_path))
        });
        pins
    }

    /// The `compile_memory` that the function's modules need, if all of them are among the bundled
    /// `files`. This is tighter than the default, which must allow for any modules as large as the
    /// whole bundle.
    pub fn compile_memory<'a>(
        &self,
        files: impl Iterator<Item = (&'a JobPath, &'a [u8])>,
    ) -> Option<Bytes> {
        let modules =
            Vec::from_iter(self.terms.programs.keys().map(|name| PolicySpec::module(name)));
        let costs: Vec<Cost> = files
            .filter(|(job_path, _)| modules.contains(job_path))
            .map(|it| Cost::of(it.1))
            .collect();
        (costs.len() == modules.len())
            .then(|| compiler::needed(costs.into_iter(), self.terms.run_memory()))
    }

    /// Combines the three parts into a complete policy. `compile_memory` applies unless the
    /// function sets its own.
    pub fn draft(
        &self,
        user: &UsersPart,
        service: &ServicesPart,
        compile_memory: Option<Bytes>,
    ) -> Result<Policy, String> {
        self.check(user)?;
        let mut document: DocumentMut = self.text.parse().expect("it was parsed before");
        document["nonce"] = value(&user.nonce);
        for (role, key) in &user.parties {
            document["parties"][role]["key"] = value(key);
        }
        if let Some(seconds) = user.lifetime_seconds {
            let lifetime = humantime::format_duration(Duration::from_secs(seconds)).to_string();
            document.entry("limits").or_insert(Table::new().into())["lifetime"] = value(lifetime);
        }
        if let Some(most) = compile_memory.filter(|_| self.terms.limits.compile_memory.is_none()) {
            document.entry("limits").or_insert(Table::new().into())["compile_memory"] =
                value(most.as_argument());
        }
        let mut own = Table::new();
        own["key"] = value(service.key.to_string());
        own["write"] = value(Array::from_iter(self.bundled().into_keys().map(String::from)));
        own["quota"] = value(service.quota.as_argument());
        let parties = document["parties"].as_table_like_mut().expect("it has parties");
        parties.insert(SERVICE, own.into());
        let enclave =
            toml_edit::ser::to_document(&service.enclave).map_err(|error| error.to_string())?;
        document["enclave"] = Item::Table(enclave.as_table().clone());
        document["enclave"].as_table_mut().expect("it was just set").set_position(Some(isize::MAX));
        Policy::parse(&document.to_string())
    }

    /// Whether `policy` is this function with this user's part, whatever the service chose for its
    /// own.
    pub fn is_drafted_as(&self, user: &UsersPart, policy: &Policy) -> bool {
        let Some((Some(key), quota)) =
            policy.terms().parties.get(SERVICE).map(|party| (party.key, party.quota))
        else {
            return false;
        };
        let service = ServicesPart { enclave: policy.enclave().clone(), key, quota };
        let expected = self.draft(user, &service, policy.terms().limits.compile_memory);
        expected.is_ok_and(|expected| expected.terms() == policy.terms())
    }

    /// Checks that `user` has a key for exactly the function's roles, and a lifetime that it
    /// allows.
    pub fn check(&self, user: &UsersPart) -> Result<(), String> {
        let (roles, lifetime) = (self.roles(), self.terms.limits.lifetime);
        if !roles.iter().eq(user.parties.keys()) {
            Err(format!("give a key for each of its roles, and for no other: {}", roles.join(", ")))
        } else if user
            .lifetime_seconds
            .is_some_and(|seconds| !(1..=lifetime.as_secs()).contains(&seconds))
        {
            Err(format!("its lifetime is from 1s to {}", humantime::format_duration(lifetime)))
        } else {
            Ok(())
        }
    }
}
