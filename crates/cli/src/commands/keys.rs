use std::env;
use std::path::{Path, PathBuf};

use cloister_client::Trust;
use cloister_keys::{KeyService, Replica, storage};
use cloister_net::{Endpoint, Network};
use cloister_owner::Error;
use cloister_platform::S3Settings;
use cloister_protocol::Error as KeysError;
use serde_json::json;

use crate::console::Console;
use crate::roles::{self, Hosting};

#[derive(clap::Args)]
pub struct Args {
    /// Where its encrypted state is: a folder, or s3://BUCKET/PREFIX with AWS_ACCESS_KEY_ID,
    /// AWS_SECRET_ACCESS_KEY, and AWS_REGION or AWS_ENDPOINT_URL set
    #[arg(long, value_name = "DIR|URL")]
    store: PathBuf,
    /// Another replica, or a balancer in front of them, to get the storage key from
    #[arg(long = "peer", value_name = "URL")]
    peers: Vec<Endpoint>,
    /// Which replicas may join, written like a trust file. It is set when the store is made, and
    /// can only be tightened [default: this very code, on up-to-date machines]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    #[command(flatten)]
    hosting: Hosting,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let load = |path| Trust::load_policy(path, None);
        let (prover, policy) =
            (self.hosting.enclosure.enter()?, self.policy.as_deref().map(load).transpose()?);
        let measurement = prover.measurement().clone();
        roles::block_on(async {
            let (listener, url) = roles::listen("https", &self.hosting.listen).await?;
            let storage = storage::open(&self.store, &Network::Direct, s3_from_env).await?;
            let service = KeyService::open_at(
                Replica { prover, storage, peers: self.peers, policy },
                &listener,
            )
            .await?;
            let identity = service.id();
            let json = json!({"url": url, "measurement": measurement, "identity": identity});
            let announce = || {
                console.result(&json, || format!("key service at {url}, with identity {identity}"))
            };
            roles::until_stopped(service.serve(listener), announce).await
        })
    }
}

/// The variables that AWS's own tools read.
pub fn s3_from_env() -> Result<S3Settings, KeysError> {
    let first = |names: &[&str]| {
        names.iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
    };
    let required = |name| {
        first(&[name])
            .ok_or_else(|| KeysError::Invalid(format!("an S3 store needs {name} to be set")))
    };
    let (access_key_id, secret_access_key) =
        (required("AWS_ACCESS_KEY_ID")?, required("AWS_SECRET_ACCESS_KEY")?);
    let region = first(&["AWS_REGION", "AWS_DEFAULT_REGION"]);
    let endpoint = first(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"]);
    let endpoint =
        endpoint.or(region.as_ref().map(|region| format!("https://s3.{region}.amazonaws.com")));
    let endpoint = endpoint.map_or_else(|| required("AWS_ENDPOINT_URL or AWS_REGION"), Ok)?;
    // A store with a certificate of its own. The public authorities are built in.
    let ca = first(&["AWS_CA_BUNDLE"]).filter(|_| !endpoint.starts_with("http://"));
    let ca = ca
        .map(|path| cloister_text::read_text(Path::new(&path), 4 << 20, "a file of certificates"))
        .transpose()?;
    Ok(S3Settings {
        endpoint,
        region,
        access_key_id,
        secret_access_key,
        session_token: first(&["AWS_SESSION_TOKEN"]),
        ca,
    })
}
