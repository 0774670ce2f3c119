use std::path::PathBuf;

use cloister_client::Trust;
use cloister_keys::{KeyService, Replica, storage};
use cloister_net::Endpoint;
use cloister_owner::Error;
use cloister_protocol::OwnerKey;
use serde_json::json;

use crate::bucket;
use crate::console::Console;
use crate::hosting::ServerArgs;
use crate::runtime;

#[derive(clap::Args)]
pub struct Args {
    /// Where the encrypted state is stored: a folder, s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or
    /// az://CONTAINER/PREFIX. For S3, set AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, and AWS_REGION or
    /// AWS_ENDPOINT_URL; docs/storage.md has the others
    #[arg(long, value_name = "DIR|URL")]
    store: PathBuf,
    /// Another replica, or a balancer in front of them, to get the storage key from
    #[arg(long = "peer", value_name = "URL")]
    peers: Vec<Endpoint>,
    /// The join policy, written like a trust file: which enclaves may become replicas. It is set
    /// when the store is created, and can only be tightened [default: this program's own
    /// measurement, on up-to-date machines]
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Let only these owners create services and add models. KEY is the `owner` that `cloister init
    /// --json` prints. Give every replica the same list [default: anyone]
    #[arg(long = "owner", value_name = "KEY")]
    owners: Vec<OwnerKey>,
    #[command(flatten)]
    hosting: ServerArgs,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let load = |path| Trust::load_policy(path, None);
        let (prover, policy) =
            (self.hosting.enclosure.enter()?, self.policy.as_deref().map(load).transpose()?);
        let measurement = prover.measurement().clone();
        runtime::block_on(async {
            let (listener, url) = runtime::listen("https", &self.hosting.listen).await?;
            let storage = storage::open(&self.store, bucket::access()).await?;
            let service = KeyService::open_at(
                Replica { prover, storage, peers: self.peers, policy, owners: self.owners },
                &listener,
            )
            .await?;
            let identity = service.id();
            let json = json!({"url": url, "measurement": measurement, "identity": identity});
            let announce = || {
                console.result(&json, || format!("key service at {url}, with identity {identity}"))
            };
            runtime::until_stopped(service.serve(listener), announce).await
        })
    }
}
