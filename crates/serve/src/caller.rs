//! Who may call, and which model they mean.

use std::sync::Arc;

use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use cloister_net::Fingerprint;
use cloister_protocol::audit::{Call, MAX_MODEL_NAME_BYTES, Outcome};
use cloister_protocol::inference::{ModelMetadata, Refusal};
use cloister_protocol::{CallerId, Credential, DeployedModel};
use serde::Deserialize;

use crate::ServerState;
use crate::catalog::{LoadedModel, ModelSlot};
use crate::deployment::ActiveDeployment;
use crate::listening::Peer;

/// The client at the other end of one connection. Each handler gets it as an extension.
#[derive(Clone)]
pub(crate) struct Caller {
    pub shared: Arc<ServerState>,
    /// The client's certificate, if it showed one and proved that it holds the key.
    pub certificate: Option<Fingerprint>,
    pub peer: Arc<Peer>,
}

/// Proof that a request's credential was accepted. It is the only way to a model, so no route can
/// skip the check.
#[derive(Clone)]
pub(crate) struct Authorized {
    pub active: Arc<ActiveDeployment>,
    pub caller: CallerId,
    /// A random ID for the request's receipt and record.
    pub call_id: [u8; 16],
    /// The fingerprints of the token and of the certificate that the caller has shown.
    shown: [Option<Fingerprint>; 2],
}

/// The model that a request names.
#[derive(Deserialize)]
pub(crate) struct ModelRef {
    pub name: String,
    /// `None` means the newest.
    pub version: Option<String>,
}

impl ModelRef {
    /// In gRPC, an empty version stands for none.
    pub fn from_grpc(name: String, version: String) -> Self {
        Self { name, version: Some(version).filter(|version| !version.is_empty()) }
    }
}

impl Caller {
    /// Checks the request's credential. This happens for each request, so a revocation also reaches
    /// connections that are open.
    pub fn authorize(&self, headers: &HeaderMap) -> Result<Authorized, Refusal> {
        self.authorize_for(headers, None)
    }

    /// Like [`Self::authorize`]. If the caller is refused, the audit log names `target`.
    pub fn authorize_for(
        &self,
        headers: &HeaderMap,
        target: Option<&ModelRef>,
    ) -> Result<Authorized, Refusal> {
        let active = self.shared.active();
        self.shared.check_in_force(&active).map_err(Refusal::unavailable)?;
        let header =
            headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let token = header.filter(|(scheme, token)| {
            scheme.eq_ignore_ascii_case("bearer") && !token.trim().is_empty()
        });
        let token = token.map(|(_, token)| Fingerprint::of(token.trim().as_bytes()));
        let shown = token
            .map(Credential::Token)
            .into_iter()
            .chain(self.certificate.map(Credential::Certificate));
        let known = active.deployment.identify(shown.clone());
        let request = Authorized {
            active,
            caller: known.clone().unwrap_or(CallerId::Anonymous),
            call_id: cloister_vault::random(),
            shown: [token, self.certificate],
        };
        if known.is_none() {
            let model = target.and_then(|target| Some(&request.find(target).ok()?.deployed));
            if let Some(record) = request.record(model, Outcome::Unauthorized) {
                self.shared.audit.note(record);
            }
            let message = match shown.count() {
                0 => {
                    "the service is private: call it with the owner's identity or a client's token \
                      beside the trust file, or send the header `Authorization: Bearer TOKEN`; its \
                      owner makes a token with `cloister services invite`"
                }
                _ => {
                    "the service is private, and this credential is revoked or is another \
                      service's; a new invitation may take a moment to arrive, so try again or ask \
                      its owner for one"
                }
            };
            return Err(Refusal::new(StatusCode::UNAUTHORIZED, message));
        }
        Ok(request)
    }
}

impl Authorized {
    /// The fingerprints of the token and of the certificate that the caller has shown.
    pub fn identity(&self) -> [Option<Fingerprint>; 2] {
        self.shown
    }

    /// What the audit log says of this request, if the service keeps one.
    pub fn record(&self, model: Option<&DeployedModel>, outcome: Outcome) -> Option<Call> {
        let ActiveDeployment { deployment, models, .. } = &*self.active;
        deployment.audit.then_some(())?;
        let loaded = models.iter().find(|slot| Some(&slot.deployed) == model);
        let identity = loaded.and_then(|slot| slot.loaded()).and_then(|loaded| {
            hex::FromHex::from_hex(&loaded.model.description().origin.as_ref()?.identity).ok()
        });
        let [token, certificate] = self.shown;
        let is_token_known = |it: &Fingerprint| {
            deployment
                .identify([Credential::Token(*it)])
                .is_some_and(|it| it != CallerId::Anonymous)
        };
        let credential = token.filter(is_token_known).or(certificate).or(token);
        let cut = |name: &str| name[..name.floor_char_boundary(MAX_MODEL_NAME_BYTES)].into();
        Some(Call {
            id: self.call_id,
            caller: self.caller.clone(),
            credential: credential.and_then(|it| it.bytes().first_chunk().copied()).map(Into::into),
            deployment: deployment.version,
            model: model.map(|model| cut(&model.name)),
            version: model.map(|model| model.version),
            identity: identity.map(|bytes: [u8; 32]| bytes.into()),
            outcome,
        })
    }

    pub fn slots(&self) -> &[Arc<ModelSlot>] {
        &self.active.models
    }

    pub fn find(&self, target: &ModelRef) -> Result<&ModelSlot, Refusal> {
        let is_meant = |slot: &&Arc<ModelSlot>| {
            slot.deployed.name == target.name
                && target.version.iter().all(|v| *v == slot.deployed.version.to_string())
        };
        self.slots().iter().find(is_meant).map(Arc::as_ref).ok_or_else(|| {
            let known = self
                .active
                .deployment
                .models
                .iter()
                .map(|m| format!("{:?} (version {})", m.name, m.version));
            let known = known.collect::<Vec<_>>().join(", ");
            Refusal::new(
                StatusCode::NOT_FOUND,
                format!("there is no such model; the service has {known}"),
            )
        })
    }

    pub async fn open(&self, target: &ModelRef) -> Result<Arc<LoadedModel>, Refusal> {
        self.find(target)?.opened().await
    }

    pub async fn is_ready(&self, target: &ModelRef) -> Result<bool, Refusal> {
        let slot = self.find(target)?;
        Ok(slot.opened().await.is_ok() && slot.is_ready())
    }

    pub async fn metadata(&self, target: &ModelRef) -> Result<ModelMetadata, Refusal> {
        let loaded = self.open(target).await?;
        let alike =
            self.active.deployment.models.iter().rev().filter(|model| model.name == loaded.name);
        let versions = alike.map(|model| model.version.to_string()).collect();
        Ok(ModelMetadata {
            versions,
            ..ModelMetadata::of(&loaded.name, loaded.version, loaded.model.description())
        })
    }
}
