//! The trust file, which says what key service, services and code a user accepts. It holds no
//! secret.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use cloister_attest::{Day, Floor, ImageRole, Measurement, Platform, Policy, cca, intel, snp};
use cloister_net::Endpoint;
use cloister_protocol::{
    AttestationContext, AttestedKeyService, Deployment, ExpectedKeyService, KeyServiceId, Owner,
    ServiceId,
};
use cloister_vault::{Access, AtomicFile, KeyFile};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml_edit::{Array, Datetime, DocumentMut, Item, TomlError, table, value};

use crate::{Error, ErrorKind};

/// The name of a client's token file, which lies beside its trust file.
pub const TOKEN_FILE: &str = "client.token";
const VERSION: u32 = 1;
const MAX_BYTES: usize = 1 << 20;

const CCA_HINT: &str = "
# Every CCA machine is refused until you name its firmware and its key.
# [cca]
# firmware = [\"…\"]
# keys = { INSTANCE = \"04…\" }
";
const SNP_HINT: &str = "\n\
# SEV-SNP is refused until the least firmware for its product (milan, genoa or turin) is set.\n\
# AMD's security bulletins have the levels.\n\
# [snp.min_tcb]\n\
# genoa = { bootloader = N, tee = N, snp = N, microcode = N }\n";

/// The contents of a trust file.
#[derive(Clone, PartialEq)]
pub struct Trust {
    /// Where the file is. The identity, the token and `trust.seen` are looked for beside it.
    pub path: PathBuf,
    /// The key service's URL.
    pub keys: Endpoint,
    /// The pinned identity of the key service.
    pub key_service: Option<KeyServiceId>,
    /// The trusted code of all roles. To check an enclave, use [`Trust::policy_for`].
    pub policy: Policy,
    /// The only services that a client will send anything to.
    pub services: Vec<ServiceId>,
    /// For each service, the oldest deployment version that is accepted.
    pub versions: BTreeMap<ServiceId, u64>,
}

/// A misspelt key is an error, never a looser policy. That is why [`Policy`] is spelt out here:
/// a flattened field would swallow unknown keys.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TrustFile {
    #[serde(rename = "version")]
    _version: u32,
    keys: Endpoint,
    key_service: Option<KeyServiceId>,
    #[serde(default)]
    simulated: bool,
    #[serde(default)]
    debug: bool,
    measurements: Vec<Measurement>,
    oldest_collateral: Option<Day>,
    #[serde(default)]
    intel: intel::Rules,
    #[serde(default)]
    snp: snp::Rules,
    #[serde(default)]
    cca: cca::Rules,
    #[serde(default)]
    services: Vec<ServiceId>,
    #[serde(default)]
    versions: BTreeMap<ServiceId, u64>,
}

impl Trust {
    /// Creates a trust file in memory, which pins no key service and no service yet.
    pub fn new(path: PathBuf, keys: Endpoint, policy: Policy) -> Self {
        Self {
            path,
            keys,
            key_service: None,
            policy,
            services: Vec::new(),
            versions: BTreeMap::new(),
        }
    }

    /// Reads a trust file. Unknown keys are refused.
    pub fn load(path: &Path) -> Result<Self, Error> {
        Self::of(path, &read(path)?)
    }

    /// Keeps only the service with the name or the ID `only`, if that is given.
    pub fn narrowed(mut self, only: Option<&str>) -> Result<Self, Error> {
        let Some(only) = only else { return Ok(self) };
        self.services.retain(|id| id.name() == only || id.to_string() == only);
        match self.services.is_empty() {
            true => Err(Error::input(format!("{} pins no service {only:?}", self.path.display()))),
            false => Ok(self),
        }
    }

    /// Reads the attestation policy from a trust file, or from a file that has only a policy's
    /// keys. Without a `role`, the policy has the code of all roles.
    pub fn load_policy(path: &Path, role: Option<ImageRole>) -> Result<Policy, Error> {
        Ok(Self::load_policy_with_hint(path, role)?.0)
    }

    /// Like [`Trust::load_policy`], and also returns the hint from [`Trust::missing_roles`].
    pub(crate) fn load_policy_with_hint(
        path: &Path,
        role: Option<ImageRole>,
    ) -> Result<(Policy, Option<String>), Error> {
        let whole = read(path)?;
        if whole.1.contains_key("version") || whole.1.contains_key("keys") {
            let trust = Self::of(path, &whole)?;
            let policy = role.map_or(trust.policy.clone(), |role| trust.policy_for(role));
            return Ok((policy, trust.missing_roles()));
        }
        let policy: Policy = fields(path, &whole.0)?;
        Ok((role.map_or(policy.clone(), |role| policy.for_role(role)), None))
    }

    /// The policy that an enclave of `role` must meet. Real code is trusted only in the role that
    /// it is listed for. A simulated measurement without a role is trusted in all.
    pub fn policy_for(&self, role: ImageRole) -> Policy {
        let mut policy = self.policy.clone();
        policy.measurements.retain(|listed| !lacks_role(listed));
        policy.for_role(role)
    }

    /// A hint for the user, if the file lists a measurement without a role.
    pub fn missing_roles(&self) -> Option<String> {
        let first = self.policy.measurements.iter().find(|listed| lacks_role(listed))?;
        Some(format!(
            "{} gives {first} no role, so it is trusted in none; write keys=, serve=, train= or \
             job= before it",
            self.path.display()
        ))
    }

    /// Adds the hint from [`Trust::missing_roles`] to an error that it may explain.
    pub fn explain(&self, error: Error) -> Error {
        match self.missing_roles() {
            Some(cause) if error.kind != ErrorKind::Network => error.context(cause),
            _ => error,
        }
    }

    fn of(path: &Path, (text, document): &(String, DocumentMut)) -> Result<Self, Error> {
        let version = document.get("version").and_then(Item::as_integer);
        if let Some(other) = version.filter(|&version| version != i64::from(VERSION)) {
            return Err(invalid(
                path,
                format!("this release cannot read version {other}; upgrade Cloister"),
            ));
        }
        let TrustFile {
            _version,
            keys,
            key_service,
            simulated,
            debug,
            measurements,
            oldest_collateral,
            intel,
            snp,
            cca,
            services,
            versions,
        } = fields(path, text)?;
        // A minimum version under a misspelt ID would protect nothing. An entry for a service
        // that was removed from the list is harmless.
        for stray in versions.keys().filter(|id| !services.contains(id)) {
            if let Some(meant) =
                services.iter().find(|id| !versions.contains_key(id) && is_misspelt(stray, id))
            {
                return Err(invalid(
                    path,
                    format!("[versions] has {stray}, where the services have {meant}"),
                ));
            }
        }
        let policy = Policy { simulated, debug, measurements, oldest_collateral, intel, snp, cca };
        Ok(Self { path: path.to_owned(), keys, key_service, policy, services, versions })
    }

    /// Writes a new file that starts with the comment `heading`.
    pub fn save(&self, heading: &str) -> Result<(), Error> {
        Ok(AtomicFile::save(&self.path, Access::Usual, self.text(heading).as_bytes())?)
    }

    fn text(&self, heading: &str) -> String {
        let Policy { simulated, debug, measurements, oldest_collateral, intel, snp, cca } =
            &self.policy;
        let mut text = format!(
            "# {heading}\nversion = {VERSION}\n\n# The key service.\nkeys = \"{}\"\n",
            self.keys
        );
        text.extend(self.key_service.map(|id| format!("key_service = \"{id}\"\n")));
        text += &format!(
            "\n# Whether to accept the simulated platform, which protects nothing.\n\
             simulated = {simulated}\n\n\
             # The code that is trusted, each after its role: keys=, serve=, train= or job=.\n\
             measurements = {}\n\n\
             # The services that may be called.\n\
             services = {}\n",
            list(measurements),
            list(&self.services),
        );
        text.extend(debug.then_some("\ndebug = true\n"));
        text.extend(oldest_collateral.map(|day| format!("\noldest_collateral = {day}\n")));
        text.extend(section("intel", intel));
        text.extend(section("snp", snp));
        text.extend(self.lacks_snp_levels().then_some(SNP_HINT));
        text.extend(section("cca", cca));
        text.extend((self.policy.uses(Platform::Cca) && cca.is_empty()).then_some(CCA_HINT));
        text.extend(section("versions", &self.versions));
        text
    }

    /// Whether it lists code that may run on SEV-SNP, but no firmware level that it would accept there.
    pub fn lacks_snp_levels(&self) -> bool {
        let policy = &self.policy;
        (policy.uses(Platform::Snp) || policy.uses(Platform::Azure))
            && policy.snp.min_tcb.is_empty()
    }

    /// Records a deployment in the file: adds the service and its version, pins the key service,
    /// and raises the floor. Versions and floors never go down.
    pub fn pin(
        &self,
        Deployment { service, version, .. }: &Deployment,
        (key_service, floor): (KeyServiceId, Floor),
    ) -> Result<(), Error> {
        self.edit(|now, document| {
            if !now.services.contains(service) {
                push(document, "services", service);
            }
            if now.versions.get(service) < Some(version) {
                document.entry("versions").or_insert(table())[service.to_string()] =
                    value(*version as i64);
            }
            if now.keys == self.keys && now.key_service != Some(key_service) {
                document["key_service"] = value(key_service.to_string());
            }
            if let Some(day) = floor.day.filter(|day| Some(*day) > now.policy.oldest_collateral) {
                let date: Datetime = day.to_string().parse().expect("a day is a date");
                document["oldest_collateral"] = value(date);
            }
            if floor.evaluation > now.policy.intel.min_evaluation {
                document.entry("intel").or_insert(table())["min_evaluation"] =
                    value(i64::from(floor.evaluation));
            }
        })
    }

    /// Writes this key service's URL and identity to the file, and adds the measurements that the
    /// file lacks.
    pub fn save_key_service(&self) -> Result<(), Error> {
        self.edit(|now, document| {
            document["keys"] = value(self.keys.to_string());
            self.key_service.inspect(|id| document["key_service"] = value(id.to_string()));
            let new =
                self.policy.measurements.iter().filter(|m| !now.policy.measurements.contains(m));
            new.for_each(|measurement| push(document, "measurements", measurement));
        })
    }

    /// Edits the file in place, keeping its comments and layout.
    fn edit(&self, change: impl FnOnce(&Self, &mut DocumentMut)) -> Result<(), Error> {
        let _lock = lock_folder_of(&self.path);
        let mut whole = read(&self.path)?;
        let before = whole.1.to_string();
        change(&Self::of(&self.path, &whole)?, &mut whole.1);
        match whole.1.to_string() {
            after if after == before => Ok(()),
            after => Ok(AtomicFile::save(&self.path, Access::Usual, after.as_bytes())?),
        }
    }

    /// Connects to the key service at `keys`, if this file accepts it.
    pub async fn attest(&self, keys: &Endpoint) -> Result<AttestedKeyService, Error> {
        self.attest_as(keys, self.key_service).await
    }

    /// Like [`Trust::attest`], but expects `identity` instead of the pinned one. `None` accepts
    /// any.
    pub(crate) async fn attest_as(
        &self,
        keys: &Endpoint,
        identity: Option<KeyServiceId>,
    ) -> Result<AttestedKeyService, Error> {
        let expected = ExpectedKeyService { policy: &self.policy_for(ImageRole::Keys), identity };
        let attested =
            AttestedKeyService::connect(keys, expected, &AttestationContext::default()).await;
        attested.map_err(|error| self.explain(error.into()))
    }

    /// Asks the key service to raise its floor, if that is due.
    pub async fn with_current_floor(
        &self,
        keys: AttestedKeyService,
    ) -> Result<AttestedKeyService, Error> {
        let policy = self.policy_for(ImageRole::Keys);
        Ok(keys.with_current_floor(&policy, &AttestationContext::default()).await?)
    }

    /// Attests the file's key service at its first use, when its floor may still be below the file's.
    pub async fn attest_first(&self) -> Result<AttestedKeyService, Error> {
        let lenient = Self { policy: self.policy.with_floor(Floor::default()), ..self.clone() };
        let keys = lenient.with_current_floor(lenient.attest(&self.keys).await?).await?;
        let checks = self.policy_for(ImageRole::Keys).covers(keys.join_policy()).passed();
        checks.map_err(|refusal| Error::refused("the key service is refused", &refusal))?;
        Ok(keys)
    }

    /// The default path of the owner's identity.
    pub fn identity_path(&self) -> PathBuf {
        self.path.with_file_name("owner.identity")
    }

    /// Loads the identity at `named`, or else the one beside the file, if there is one.
    pub fn owner(&self, named: Option<&Path>) -> Result<Option<Owner>, Error> {
        Ok(load_key(KeyFile::Identity, named, &self.identity_path())?.map(Owner::new))
    }
}

fn lacks_role(listed: &Measurement) -> bool {
    listed.role().is_none() && listed.platform() != Platform::Simulated
}

pub(crate) fn load_key(
    kind: KeyFile,
    named: Option<&Path>,
    usual: &Path,
) -> Result<Option<cloister_vault::Key>, Error> {
    match kind.load(named.unwrap_or(usual)) {
        Err(error) if error.is_not_found() && named.is_none() => Ok(None),
        loaded => Ok(Some(loaded?)),
    }
}

/// Keeps commands that run at once from undoing each other's edits, where the system has locks.
pub(crate) fn lock_folder_of(path: &Path) -> Option<File> {
    let path = path.canonicalize().or_else(|_| std::path::absolute(path)).ok()?;
    File::open(path.parent()?).ok().filter(|folder| folder.lock().is_ok())
}

fn read(path: &Path) -> Result<(String, DocumentMut), Error> {
    let text =
        cloister_text::read_text(path, MAX_BYTES, "a trust file").map_err(|error| match error {
            missing if missing.is_not_found() => Error::input(format!(
                "there is no trust file {}; make one with `cloister init`, or get it from the \
             service's owner",
                path.display()
            )),
            other => other.into(),
        })?;
    let document = text
        .parse()
        .map_err(|error: TomlError| syntax_error(path, &text, error.span(), error.message()))?;
    Ok((text, document))
}

/// Two owners' keys differ in nearly all of their digits.
fn is_misspelt(written: &ServiceId, meant: &ServiceId) -> bool {
    let (written, meant) = (written.owner().to_string(), meant.owner().to_string());
    written.bytes().zip(meant.bytes()).filter(|(a, b)| a != b).count() < 8
}

fn fields<T: DeserializeOwned>(path: &Path, text: &str) -> Result<T, Error> {
    toml_edit::de::from_str(text)
        .map_err(|error| syntax_error(path, text, error.span(), error.message()))
}

/// Reports a syntax error without quoting the line, since a file that was named by mistake may hold
/// a key.
fn syntax_error(path: &Path, text: &str, span: Option<Range<usize>>, message: &str) -> Error {
    let number =
        text.get(..span.unwrap_or_default().start).unwrap_or_default().matches('\n').count();
    let key = text.lines().nth(number).and_then(|line| Some(line.split_once('=')?.0.trim()));
    let key = key.filter(|key| {
        key.len() < 32 && key.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
    });
    let message = match key {
        Some(key) if key != "services" && message.contains("not a service ID") => {
            format!("`{key}` is under [versions]; move it above the first line in brackets")
        }
        Some(key) if !message.contains(key) => format!("`{key}`: {message}"),
        _ => message.into(),
    };
    invalid(path, format!("line {}: {message}", number + 1))
}

fn invalid(path: &Path, problem: impl ToString) -> Error {
    Error::input(format!(
        "{} is not a valid trust file: {}",
        path.display(),
        problem.to_string().trim_end()
    ))
}

fn section<T: Default + PartialEq + serde::Serialize>(name: &str, content: &T) -> Option<String> {
    let lines = toml_edit::ser::to_string(content).expect("TOML can hold it");
    (*content != T::default()).then(|| format!("\n[{name}]\n{lines}"))
}

fn list(items: &[impl ToString]) -> Array {
    let mut array = Array::new();
    items.iter().for_each(|item| push_line(&mut array, item));
    array
}

fn push(document: &mut DocumentMut, key: &str, item: &impl ToString) {
    let array = document.entry(key).or_insert(value(Array::new())).as_array_mut();
    push_line(array.expect("the file was just found valid"), item);
}

fn push_line(array: &mut Array, item: &impl ToString) {
    array.push_formatted(toml_edit::Value::from(item.to_string()).decorated("\n    ", ""));
    array.set_trailing_comma(true);
    if array.trailing().as_str().is_none_or(|text| !text.contains('\n')) {
        array.set_trailing("\n");
    }
}
