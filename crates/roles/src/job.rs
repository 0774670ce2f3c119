//! The role of an instance of a job.

use std::io::Write;

use cloister_engine::{Isa, keep_heap_small};
use cloister_jobs::Server;
use cloister_net::{Endpoint, listen};
use cloister_platform::{Settings, process};
use cloister_protocol::job::Policy;
use cloister_protocol::{Prover, ServiceId};

use crate::{Failure, parsed, refuse_any, required};

/// The role's name in flags and messages.
pub const NAME: &str = "job";

/// The validated settings of an instance of a job.
pub struct Role {
    policy: Policy,
    certifier: Option<(Endpoint, ServiceId)>,
}

impl Role {
    /// Validates `settings`, and refuses any that belong to another role.
    pub fn of(settings: &Settings) -> Result<Self, Failure> {
        let mut foreign = [
            settings.server_settings(),
            settings.key_service_settings(),
            settings.training_settings(),
        ]
        .concat();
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

    /// Serves the job's parties until the instance ends or the process is told to stop.
    pub async fn run(self, prover: Prover, settings: &Settings) -> Result<(), Failure> {
        keep_heap_small();
        process::limit_memory(self.policy.terms().backstop().0);
        let network = prover.context.network.clone();
        let server = Server::open(self.policy, prover, Isa::best(), self.certifier).await?;
        let (listener, stopped) = (listen(&network, &settings.listen).await?, process::stopped()?);
        let (address, id) = (&listener.address, server.id());
        tracing::info!("instance {id} is at https://{address}");
        // The function service reads this line to learn where the instance is.
        let _ = writeln!(std::io::stdout(), r#"{{"url":"https://{address}","instance":"{id}"}}"#);
        tokio::select! {
            () = server.serve(listener) => {}
            () = stopped => {}
        }
        Ok(())
    }
}
