//! Who may call, and which model they mean.

use std::sync::Arc;

use axum::http::header::AUTHORIZATION;
use axum::http::{HeaderMap, StatusCode};
use cloister_net::Fingerprint;
use cloister_protocol::Credential;
use cloister_protocol::inference::{ModelMetadata, Refusal};
use serde::Deserialize;

use crate::Shared;
use crate::catalog::{Served, Slot};
use crate::listening::Peer;
use crate::terms::Terms;

/// The server, as one connection sees it.
#[derive(Clone)]
pub(crate) struct Caller {
    pub shared: Arc<Shared>,
    /// One whose key the caller has proved to hold.
    pub certificate: Option<Fingerprint>,
    pub peer: Arc<Peer>,
}

/// The only way to a model, so no route can skip the check of its caller.
pub(crate) struct Admitted(Arc<Terms>);

#[derive(Deserialize)]
pub(crate) struct Target {
    pub name: String,
    /// The newest, if there is none.
    pub version: Option<String>,
}

impl Caller {
    /// It is asked for each request, so a revocation also reaches connections that are open.
    pub fn admit(&self, headers: &HeaderMap) -> Result<Admitted, Refusal> {
        let terms = self.shared.terms();
        terms.check_in_force().map_err(Refusal::unavailable)?;
        let header =
            headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let token = header.filter(|(scheme, token)| {
            scheme.eq_ignore_ascii_case("bearer") && !token.trim().is_empty()
        });
        let token =
            token.map(|(_, token)| Credential::Token(Fingerprint::of(token.trim().as_bytes())));
        let shown = token.into_iter().chain(self.certificate.map(Credential::Certificate));
        if !terms.deployment.admits(shown.clone()) {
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
        Ok(Admitted(terms))
    }
}

impl Admitted {
    pub fn slots(&self) -> &[Arc<Slot>] {
        &self.0.models
    }

    pub fn find(&self, target: &Target) -> Result<&Slot, Refusal> {
        let is_meant = |slot: &&Arc<Slot>| {
            slot.deployed.name == target.name
                && target.version.iter().all(|v| *v == slot.deployed.version.to_string())
        };
        self.slots().iter().find(is_meant).map(Arc::as_ref).ok_or_else(|| {
            let known = self
                .0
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

    pub async fn open(&self, target: &Target) -> Result<Arc<Served>, Refusal> {
        self.find(target)?.opened().await
    }

    pub async fn is_ready(&self, target: &Target) -> Result<bool, Refusal> {
        let slot = self.find(target)?;
        Ok(slot.opened().await.is_ok() && slot.is_ready())
    }

    pub async fn metadata(&self, target: &Target) -> Result<ModelMetadata, Refusal> {
        let served = self.open(target).await?;
        let alike = self.0.deployment.models.iter().rev().filter(|model| model.name == served.name);
        let versions = alike.map(|model| model.version.to_string()).collect();
        Ok(ModelMetadata {
            versions,
            ..ModelMetadata::of(&served.name, served.version, served.model.description())
        })
    }
}
