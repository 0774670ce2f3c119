//! What the owner has last granted: who may call, with which models, and until when.

use std::sync::Arc;
use std::time::SystemTime;

use cloister_attest::Time;
use cloister_net::{Acceptor, HTTP_1, HTTP_2};
use cloister_protocol::{Deployment, Grant};

use crate::Error;
use crate::catalog::ModelSlot;

/// The deployment that the server follows, with its certificate and its models.
pub(crate) struct ActiveDeployment {
    pub deployment: Deployment,
    pub acceptor: Acceptor,
    /// When the server's certificate expires.
    pub expiry: Time,
    /// Empty once the service is withdrawn.
    pub models: Vec<Arc<ModelSlot>>,
}

impl ActiveDeployment {
    /// Takes up a grant from the key service. Models that are also in `old` stay open.
    pub fn granted(
        Grant { deployment, keys, identity }: Grant,
        old: Option<&Self>,
    ) -> Result<Self, Error> {
        let slot = |(deployed, key): (&_, _)| {
            let kept =
                old.iter().flat_map(|old| &old.models).find(|slot| slot.deployed == *deployed);
            kept.cloned().unwrap_or_else(|| ModelSlot::new(deployed.clone(), key))
        };
        Ok(Self {
            models: deployment.models.iter().zip(keys).map(slot).collect(),
            acceptor: Acceptor::new(&identity, deployment.takes_certificates(), &[HTTP_2, HTTP_1])
                .map_err(cloister_protocol::Error::from)?,
            expiry: Time(identity.expiry()),
            deployment,
        })
    }

    /// The same deployment without its models, so that every request is refused.
    pub fn withdrawn(&self) -> Self {
        let (deployment, acceptor) = (self.deployment.clone(), self.acceptor.clone());
        Self { deployment, acceptor, expiry: self.expiry, models: Vec::new() }
    }

    /// Says why the server may not serve, if it may not. This uses the host's clock, so it stops
    /// only an honest host. A hostile one is stopped by the client's own check of the certificate.
    pub fn check_in_force(&self) -> Result<(), &'static str> {
        if self.models.is_empty() {
            Err("the owner has deleted the service, or no longer allows this server")
        } else if Time::from(SystemTime::now()) > self.expiry {
            Err("the server's certificate has expired, since it cannot reach the key service")
        } else {
            Ok(())
        }
    }

    pub fn is_ready(&self) -> bool {
        self.check_in_force().is_ok() && self.models.iter().any(|slot| slot.is_ready())
    }
}
