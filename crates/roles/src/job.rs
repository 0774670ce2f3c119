//! The role of an instance of a job.

use std::io::Write;

use cloister_engine::{Isa, keep_heap_small};
use cloister_jobs::Server;
use cloister_net::{Endpoint, listen};
use cloister_platform::{Settings, process};
use cloister_protocol::job::Policy;
use cloister_protocol::{Prover, ServiceId};

use crate::{Failure, parsed, refuse_any, required};

pub const NAME: &str = "job";

pub struct Role {
    policy: Policy,
    certifier: Option<(Endpoint, ServiceId)>,
}

impl Role {
    pub fn of(settings: &Settings) -> Result<Self, Failure> {
        let mut foreign =
            [settings.of_a_server(), settings.of_a_key_service(), settings.of_a_run()].concat();
        foreign.retain(|name| !["keys", "service"].contains(name));
        refuse_any(NAME, &foreign)?;
        let policy = Policy::parse(required("job", &settings.job)?)
            .map_err(|problem| format!("the setting `job` is not a valid policy: {problem}"))?;
        let mut certifier = None;
        if settings.keys.is_some() || settings.service.is_some() {
            let keys = parsed("keys", required("keys", &settings.keys)?)?;
            certifier = Some((keys, parsed("service", required("service", &settings.service)?)?));
        }
        Ok(Self { policy, certifier })
    }

    pub async fn run(self, prover: Prover, settings: &Settings) -> Result<(), Failure> {
        keep_heap_small();
        process::limit_memory(self.policy.terms().backstop().0);
        let network = prover.context.network.clone();
        let server = Server::open(self.policy, prover, Isa::best(), self.certifier).await?;
        let (listener, stopped) = (listen(&network, &settings.listen).await?, process::stopped()?);
        let (address, id) = (&listener.address, server.id());
        tracing::info!("instance {id} is at https://{address}");
        // For the function service.
        let _ = writeln!(std::io::stdout(), r#"{{"url":"https://{address}","instance":"{id}"}}"#);
        tokio::select! {
            () = server.serve(listener) => {}
            () = stopped => {}
        }
        Ok(())
    }
}
