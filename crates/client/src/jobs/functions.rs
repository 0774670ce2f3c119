//! The client of a function service. The host runs that service, so its answers are checked and
//! never trusted.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::prelude::*;
use cloister_attest::Platform;
use cloister_net::{
    Connection, Endpoint, HTTP_1, Network, OutgoingRequest, TlsConnection, TlsIdentity,
};
use cloister_protocol::job::function::api::{
    FUNCTIONS, FunctionInfo, INSTANCES, InstanceInfo, Registration, Start,
};
use cloister_protocol::job::function::{Function, MAX_BUNDLE, SERVICE, UsersPart};
use cloister_protocol::job::policy::{JobPath, Sha256};
use cloister_protocol::job::{Instance, Policy, exchange, wrong_server};
use cloister_protocol::{AttestationContext, OwnerKey, check_name};
use cloister_vault::{Access, AtomicFile};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{JobTrust, load_function, load_identity, load_policy};
use crate::{Error, ErrorKind};

const MAX_ANSWER_BYTES: usize = 16 << 20;
const TIME_LIMIT: Duration = Duration::from_secs(300);

/// A user of one function service.
pub struct Functions {
    url: Endpoint,
    identity: TlsIdentity,
    key: OwnerKey,
}

/// What [`Functions::start`] needs to start an instance.
pub struct StartOptions<'a> {
    /// The function's file, or its ID.
    pub function: &'a str,
    /// Each role with its party's key in hex, or with `me` for the caller's own key.
    pub parties: Vec<(String, String)>,
    /// A lifetime that is shorter than the function's.
    pub lifetime: Option<Duration>,
    /// The trust file that the instance's enclave must satisfy.
    pub trust: &'a Path,
    /// Where to save the instance's policy.
    pub output: &'a Path,
}

impl Functions {
    /// Loads the identity file. It does not connect yet.
    pub fn new(url: Endpoint, identity: &Path) -> Result<Self, Error> {
        let owner = load_identity(identity)?;
        Ok(Self { url, identity: owner.tls_identity()?, key: owner.public_key() })
    }

    /// Registers the function at `path`. A pinned file that is not in `named` is looked for beside
    /// the function, under its own name.
    pub async fn register(
        &self,
        path: &Path,
        named: &[(JobPath, PathBuf)],
    ) -> Result<FunctionInfo, Error> {
        let (function, mut files) = (load_function(path)?, BTreeMap::new());
        let bundled = function.bundled();
        if let Some((place, _)) = named.iter().find(|(place, _)| !bundled.contains_key(place)) {
            return Err(Error::input(format!(
                "{place} does not come with the function: only what is pinned, and is no party's to write, does"
            )));
        }
        for (place, pinned) in bundled {
            let beside =
                || path.with_file_name(place.path().rsplit('/').next().unwrap_or_default());
            let file = named
                .iter()
                .find(|(named, _)| *named == place)
                .map_or_else(beside, |(_, file)| file.clone());
            let bytes = cloister_vault::read_bytes(&file, MAX_BUNDLE.0, "a function's file");
            let bytes = bytes.map_err(|error| {
                Error::from(error).context(format_args!("give it as {place}=FILE"))
            })?;
            if Sha256::of(&bytes) != pinned {
                let message = format!(
                    "{} has sha256 {}, but the function pins {pinned}",
                    file.display(),
                    Sha256::of(&bytes)
                );
                return Err(Error::new(ErrorKind::Integrity, message));
            }
            files.insert(place, BASE64_STANDARD.encode(&*bytes));
        }
        self.call(
            FUNCTIONS.into(),
            Some(json!(Registration { text: function.text().into(), files })),
        )
        .await
    }

    /// Lists the registered functions.
    pub async fn list(&self) -> Result<Vec<FunctionInfo>, Error> {
        self.call(FUNCTIONS.into(), None).await
    }

    /// Fetches a function by its name or its ID. Given an ID, it checks the function's digest.
    pub async fn show(&self, wanted: &str) -> Result<Function, Error> {
        let listed: FunctionInfo =
            self.call(format!("{FUNCTIONS}/{}", name(wanted)?), None).await?;
        let function = Function::parse_registered(&listed.text.unwrap_or_default())
            .map_err(|problem| refuse_answer(&problem))?;
        if wanted.contains('@') && !function.id().eq_ignore_ascii_case(wanted) {
            return Err(Error::new(
                ErrorKind::Integrity,
                format!(
                    "the service has {}, not {wanted}; read that one before you use it",
                    function.id()
                ),
            ));
        }
        Ok(function)
    }

    /// Removes one of the caller's functions from the registry.
    pub async fn remove(&self, function: &str) -> Result<FunctionInfo, Error> {
        self.call(format!("{FUNCTIONS}/{}/remove", name(function)?), Some(Value::Null)).await
    }

    /// Starts an instance, checks its policy, attests it and saves the policy. Returns a
    /// description of the instance, as JSON. An instance that fails a check is stopped.
    pub async fn start(
        &self,
        StartOptions { function, parties, lifetime, trust, output }: StartOptions<'_>,
    ) -> Result<Value, Error> {
        let (trusted, mut file) = (JobTrust::load(trust)?, reserve(output)?);
        let function = match function {
            file if Path::new(file).exists() || file.ends_with(".toml") => {
                load_function(file.as_ref())?
            }
            id if id.contains('@') => self.show(id).await?,
            _ => {
                return Err(Error::input(
                    "the service could put any function under a name; give the function's file, or the NAME@DIGEST that its publisher gave you",
                ));
            }
        };
        let mut user = UsersPart {
            parties: BTreeMap::new(),
            nonce: hex::encode(cloister_vault::random::<16>()),
            lifetime_seconds: lifetime.map(|lifetime| lifetime.as_secs()),
        };
        for (role, key) in parties {
            let key = if key == "me" { Ok(self.key) } else { key.parse() };
            let key = key.map_err(|_| {
                Error::input(format!(
                    "the key of {role} must be `me`, or what `cloister job identity` prints"
                ))
            })?;
            if user.parties.insert(role.clone(), key.to_string()).is_some() {
                return Err(Error::input(format!("{role} is given twice")));
            }
        }
        function.check(&user).map_err(Error::input)?;
        let mut running: InstanceInfo = self
            .call(
                INSTANCES.into(),
                Some(json!(Start { function: function.id(), user: user.clone() })),
            )
            .await?;
        let checked = async {
            let other = "it is not the function's part with yours";
            let policy = Policy::parse(&running.policy.take().unwrap_or_default())
                .map_err(|problem| refuse_answer(&format!("{other}: {problem}")))?;
            if !function.is_drafted_as(&user, &policy) {
                return Err(refuse_answer(other));
            }
            let floor = trusted.check(&policy)?;
            let url = running.url.parse().map_err(|problem: String| refuse_answer(&problem))?;
            let instance =
                Instance::attest(&url, &policy, floor, &AttestationContext::default()).await?;
            file.write_all(policy.text().as_bytes())
                .map_err(cloister_vault::Error::io("write", output))?;
            file.commit()?;
            let mut json = json!(running);
            json["instance"] = json!(instance.id().to_string());
            json["digest"] = json!(policy.digest());
            json["policy"] = json!(output.to_string_lossy());
            json["simulated"] = json!(policy.enclave().uses(Platform::Simulated));
            Ok(json)
        };
        let checked = checked.await;
        if checked.is_err() {
            let _ = self.stop(&running.id).await;
        }
        checked
    }

    /// Lists the instances that the caller has started, or is a party to.
    pub async fn instances(&self) -> Result<Vec<InstanceInfo>, Error> {
        self.call(INSTANCES.into(), None).await
    }

    /// Stops an instance.
    pub async fn stop(&self, id: &str) -> Result<InstanceInfo, Error> {
        self.call(
            format!(
                "{INSTANCES}/{}/stop",
                check_name(id, "running instance").map_err(Error::input)?
            ),
            Some(Value::Null),
        )
        .await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        path: String,
        body: Option<Value>,
    ) -> Result<T, Error> {
        let tls =
            TlsConnection::open_as(&Network::Direct, &self.url, HTTP_1, Some(&self.identity), None)
                .await?;
        let request = OutgoingRequest {
            path,
            headers: vec![("content-type", "application/json".into())],
            body: body.map(|body| body.to_string().into()),
        };
        let answer =
            exchange(&mut Connection::over(tls).await?, &request, MAX_ANSWER_BYTES, TIME_LIMIT)
                .await?;
        Ok(serde_json::from_slice(&answer).map_err(|_| wrong_server(&self.url))?)
    }
}

/// Opens the file for the policy. It refuses to replace anything but an earlier instance's policy.
fn reserve(output: &Path) -> Result<AtomicFile, Error> {
    if output.exists()
        && !load_policy(output).is_ok_and(|policy| policy.terms().parties.contains_key(SERVICE))
    {
        return Err(Error::input(format!(
            "{} is not an earlier instance's policy; name another output with -o",
            output.display()
        )));
    }
    Ok(AtomicFile::create(output, Access::Usual)?)
}

fn name(function: &str) -> Result<&str, Error> {
    check_name(function.split('@').next().unwrap_or_default(), "function").map_err(Error::input)
}

fn refuse_answer(problem: &str) -> Error {
    Error::new(ErrorKind::Attestation, format!("the service's answer is refused: {problem}"))
}
