use cloister_client::ErrorKind;
use cloister_engine::{isa_from_env, keep_heap_small};
use cloister_graph::Bytes;
use cloister_jobs::Server;
use cloister_net::Endpoint;
use cloister_owner::Error;
use cloister_platform::process;
use cloister_protocol::ServiceId;
use serde_json::json;

use super::PolicyFile;
use crate::console::Console;
use crate::hosting::ServerArgs;
use crate::runtime;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    policy: PolicyFile,
    #[command(flatten)]
    hosting: ServerArgs,
    /// Refuse a policy whose memory limits add up to more than this
    #[arg(long, value_name = "SIZE")]
    memory: Option<Bytes>,
    /// The key service from which this instance gets a certificate, for stock clients
    #[arg(long, value_name = "URL", requires = "service")]
    keys: Option<Endpoint>,
    /// The ID that `cloister job certify` printed
    #[arg(long, value_name = "ID", requires = "keys")]
    service: Option<ServiceId>,
    /// Exit when standard input closes, so as not to outlive the parent process
    #[arg(long)]
    attached: bool,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        keep_heap_small();
        let (policy, isa) = (self.policy.load()?, isa_from_env().map_err(Error::input)?);
        let (needed, digest, name) =
            (policy.terms().footprint(), policy.digest(), policy.terms().name.clone());
        if let Some(budget) = self.memory.filter(|&budget| budget < needed) {
            let message = format!(
                "the policy's limits add up to {needed}, which does not fit {budget}; raise --memory to {}",
                needed.as_argument()
            );
            return Err(Error::new(ErrorKind::Budget, message));
        }
        let prover = self.hosting.enclosure.enter()?;
        process::limit_memory(policy.terms().backstop().0);
        runtime::block_on(async {
            let server = Server::open(policy, prover, isa, self.keys.zip(self.service)).await?;
            let (listener, url) = runtime::listen("https", &self.hosting.listen).await?;
            let (instance, stopped) = (server.id().to_string(), runtime::stopped()?);
            let json = json!({"url": url, "job": name, "digest": digest, "instance": instance, "memory_bytes": needed.0});
            console.result(&json, || format!("{name} at {url}, as instance {instance}"))?;
            let closed = || {
                tokio::task::spawn_blocking(|| {
                    std::io::copy(&mut std::io::stdin(), &mut std::io::sink())
                })
            };
            tokio::select! {
                () = server.serve(listener) => {}
                () = stopped => {}
                _ = async { closed().await }, if self.attached => {}
            }
            Ok(())
        })
    }
}
