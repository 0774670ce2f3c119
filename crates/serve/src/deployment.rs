//! What the owner has last granted: who may call, with which models, and until when.

use std::sync::Arc;
use std::time::SystemTime;

use cloister_attest::Time;
use cloister_net::{Acceptor, HTTP_1, HTTP_2};
use cloister_protocol::reports::{LogNumber, Readiness, Report, StagedFiles};
use cloister_protocol::{
    AttestedSigner, DeployedModel, Deployment, Grant, Reporter, SignedDeployment,
};
use cloister_vault::Key;
use tokio::sync::OnceCell;

use crate::catalog::ModelSlot;
use crate::{Error, ServerState};

/// The deployment that the server follows, with its certificate and its models.
pub(crate) struct ActiveDeployment {
    pub deployment: Deployment,
    pub signed: SignedDeployment,
    pub acceptor: Acceptor,
    /// When the server's certificate expires.
    pub expiry: Time,
    /// Empty once the service is withdrawn.
    pub models: Vec<Arc<ModelSlot>>,
    pub signer: OnceCell<Arc<AttestedSigner>>,
    staged: Option<Staged>,
}

/// A change that the owner is about to make. Its models are opened, but no request can reach them.
struct Staged {
    id: u64,
    models: Vec<Arc<ModelSlot>>,
    needs_audit: bool,
    drops_this_code: bool,
}

impl ActiveDeployment {
    /// Takes up a grant from the key service. Models that `old` has opened stay open.
    pub fn granted(
        Grant { deployment, keys, identity, signed, staged }: Grant,
        old: Option<&Self>,
    ) -> Result<Self, Error> {
        let slot = |(deployed, key): (&DeployedModel, Key)| {
            let kept = old.into_iter().flat_map(Self::slots).find(|it| it.deployed == *deployed);
            kept.cloned().unwrap_or_else(|| ModelSlot::new(deployed.clone(), key))
        };
        let stage = |StagedFiles { id, change }| {
            let files = change.iter().flat_map(|change| {
                let key = |model: &DeployedModel| change.keys.find(&model.digest)?.to_key().ok();
                change.models.iter().filter_map(move |model| Some((model, key(model)?)))
            });
            let needs_audit = change.as_ref().is_some_and(|change| change.audit);
            let models = files.map(slot).collect();
            Staged { id, models, needs_audit, drops_this_code: change.is_none() }
        };
        Ok(Self {
            models: deployment.models.iter().zip(keys).map(slot).collect(),
            acceptor: Acceptor::new(&identity, deployment.takes_certificates(), &[HTTP_2, HTTP_1])
                .map_err(cloister_protocol::Error::from)?,
            expiry: Time(identity.expiry()),
            signer: OnceCell::new(),
            staged: staged.map(stage),
            deployment,
            signed,
        })
    }

    /// The same deployment without its models, so that every request is refused.
    pub fn withdrawn(&self) -> Self {
        Self {
            deployment: self.deployment.clone(),
            signed: self.signed.clone(),
            acceptor: self.acceptor.clone(),
            expiry: self.expiry,
            models: Vec::new(),
            signer: self.signer.clone(),
            staged: None,
        }
    }

    /// The deployed models, and then the staged ones.
    pub fn slots(&self) -> impl Iterator<Item = &Arc<ModelSlot>> {
        self.models.iter().chain(self.staged.iter().flat_map(|staged| &staged.models))
    }
}

impl ServerState {
    /// Says why the server may not serve, if it may not. This uses the host's clock, so it stops
    /// only an honest host. A hostile one is stopped by the client's own check of the certificate.
    pub fn check_in_force(&self, active: &ActiveDeployment) -> Result<(), &'static str> {
        if active.models.is_empty() {
            Err("the owner has deleted the service, or no longer allows this server")
        } else if Time::from(SystemTime::now()) > active.expiry {
            Err("the server's certificate has expired, since it cannot reach the key service")
        } else if active.deployment.audit {
            self.audit.check()
        } else {
            Ok(())
        }
    }

    pub fn is_ready(&self) -> bool {
        let active = self.active();
        self.check_in_force(&active).is_ok()
            && active.models.iter().any(|slot| slot.is_ready())
            && !*self.draining.borrow()
    }

    fn readiness(&self, staged: &Staged) -> Readiness {
        let problem =
            |slot: &Arc<ModelSlot>| Some((Some(slot.deployed.name.clone()), slot.problem()?));
        let audit = self.audit.check().err().filter(|_| staged.needs_audit);
        let lacking =
            staged.models.iter().filter_map(problem).chain(audit.map(|it| (None, it.into())));
        match Vec::from_iter(lacking) {
            _ if staged.drops_this_code => Readiness::Dropped,
            lacking if !lacking.is_empty() => Readiness::Lacking(lacking),
            _ if staged.models.iter().all(|slot| slot.loaded().is_some()) => Readiness::Ready,
            _ => Readiness::Opening,
        }
    }
}

impl Reporter for ServerState {
    fn report(&self) -> Report {
        let staged = self.active().staged.as_ref().map(|it| (it.id, self.readiness(it)));
        Report { staged, log: self.audit.position() }
    }

    fn awaits_log_number(&self) -> bool {
        self.active().deployment.audit && self.audit.check().is_ok() && !self.audit.is_numbered()
    }

    fn set_log_number(&self, number: LogNumber) {
        self.audit.set_number(number);
    }
}
