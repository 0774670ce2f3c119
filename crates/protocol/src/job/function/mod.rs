//! A function is a policy with gaps. It becomes whole from three parts:
//!
//! | part | from | has |
//! |---|---|---|
//! | the function's | its publisher | programs, rights and limits; parties as roles without keys |
//! | the user's | whoever starts it | a key for each role, a nonce, perhaps a shorter lifetime |
//! | the service's | the host | the enclave's code, and its own key, to put in the pinned files |
//!
//! The service drafts, and the user's client drafts again to check it.

pub mod api;

use std::collections::BTreeMap;
use std::time::Duration;

use cloister_graph::Bytes;
use serde::{Deserialize, Serialize};
use toml_edit::{Array, DocumentMut, Item, Table, value};

use crate::OwnerKey;
use crate::job::BLOCK;
use crate::job::compiler::{self, Cost};
use crate::job::policy::{JobPath, Policy, PolicySpec, Sha256, normalised};

/// The party that the service adds for itself.
pub const SERVICE: &str = "function-service";
/// For the files that come with a function.
pub const MAX_BUNDLE: Bytes = Bytes(256 << 20);

#[derive(Clone)]
pub struct Function {
    text: String,
    terms: PolicySpec,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UsersPart {
    /// Each role's key, in hex.
    pub parties: BTreeMap<String, String>,
    pub nonce: String,
    #[serde(default)]
    pub lifetime_seconds: Option<u64>,
}

pub struct ServicesPart {
    pub enclave: cloister_attest::Policy,
    pub key: OwnerKey,
    pub quota: Bytes,
}

impl ServicesPart {
    /// The quota that files of those lengths take.
    pub fn quota_for(lens: impl Iterator<Item = u64>) -> Bytes {
        Bytes(lens.map(|len| (len as usize).next_multiple_of(BLOCK)).sum())
    }
}

impl Function {
    /// One that can be started.
    pub fn parse(text: &str) -> Result<Self, String> {
        let function = Self::parse_registered(text)?;
        function.terms.check_writers().map(|()| function)
    }

    /// One that a registry has. Its rights to write may overlap: it can then be read and removed, but
    /// not started.
    pub fn parse_registered(text: &str) -> Result<Self, String> {
        let text = normalised(text);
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
                "nobody may put in {input}; add it to a party's `write`, or give it a digest"
            ));
        }
        Ok(function)
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn terms(&self) -> &PolicySpec {
        &self.terms
    }

    /// `NAME@DIGEST`, which pins its programs too.
    pub fn id(&self) -> String {
        format!("{}@{}", self.terms.name, Sha256::of(self.text.as_bytes()))
    }

    /// The parties that its user names.
    pub fn roles(&self) -> Vec<String> {
        self.terms
            .parties
            .iter()
            .filter(|(_, party)| party.key.is_none())
            .map(|(name, _)| name.clone())
            .collect()
    }

    /// The pinned files that no party puts in. The service keeps them, so they are no secret from it.
    pub fn bundled(&self) -> BTreeMap<JobPath, Sha256> {
        let mut pins = self.terms.pins();
        pins.retain(|place, _| !self.terms.parties.values().any(|party| party.write.touch(place)));
        pins
    }

    /// The `compile_memory` that its modules need, if all of them are among these bundled `files`.
    /// The default would have to allow for any modules of the whole bundle's size.
    pub fn compile_memory<'a>(
        &self,
        files: impl Iterator<Item = (&'a JobPath, &'a [u8])>,
    ) -> Option<Bytes> {
        let modules =
            Vec::from_iter(self.terms.programs.keys().map(|name| PolicySpec::module(name)));
        let costs: Vec<Cost> =
            files.filter(|(place, _)| modules.contains(place)).map(|it| Cost::of(it.1)).collect();
        (costs.len() == modules.len()).then(|| compiler::needed(costs.into_iter(), &self.terms))
    }

    /// The whole policy. `compile_memory` holds unless the function has its own.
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

    /// Whether `policy` is this function for that user, whatever the service has chosen for its part.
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
