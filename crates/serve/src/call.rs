//! One call of a model, from its credential to its record in the audit log.

use std::sync::Arc;

use axum::http::HeaderMap;
use cloister_protocol::DeployedModel;
use cloister_protocol::audit::Outcome;
use cloister_protocol::inference::{Refusal, receipt};

use crate::ServerState;
use crate::buffers::RequestBuffers;
use crate::caller::{Authorized, Caller, ModelRef};
use crate::catalog::LoadedModel;
use crate::monitoring::RequestTracker;
use crate::receipt::ReceiptDraft;

/// A call whose caller was admitted.
pub(crate) struct AdmittedCall {
    shared: Arc<ServerState>,
    authorized: Authorized,
    wants_receipt: bool,
    /// The model that it is for, once that is known.
    model: Option<DeployedModel>,
    is_recorded: bool,
}

/// Proof that an answer may leave: its record is stored, or the service keeps no audit log.
pub(crate) struct Recorded(());

impl RequestTracker {
    /// Checks the credential of a call. From here on, the call ends in one record of the audit log.
    pub fn authorize(
        &mut self,
        caller: &Caller,
        headers: &HeaderMap,
        target: Option<&ModelRef>,
    ) -> Result<Authorized, Refusal> {
        let (shared, authorized) = (caller.shared.clone(), caller.authorize_for(headers, target)?);
        if authorized.active.deployment.audit {
            shared.audit.check_room_for(&authorized.caller).map_err(Refusal::unavailable)?;
        }
        let call = self.call.insert(AdmittedCall {
            shared,
            authorized: authorized.clone(),
            wants_receipt: false,
            model: None,
            is_recorded: false,
        });
        call.wants_receipt = receipt::is_requested(headers)?;
        Ok(authorized)
    }

    /// Notes the deployed model that the call is for.
    pub fn set_model(&mut self, model: &DeployedModel) {
        self.model.clone_from(&model.name);
        self.admitted().model = Some(model.clone());
    }

    /// Begins the receipt, if the caller has asked for one.
    pub async fn receipt(
        &mut self,
        loaded: &LoadedModel,
        buffers: &mut RequestBuffers,
    ) -> Result<Option<ReceiptDraft>, Refusal> {
        let AdmittedCall { shared, authorized, wants_receipt, .. } = self.admitted();
        if !*wants_receipt {
            return Ok(None);
        }
        ReceiptDraft::begin(shared, (authorized, loaded), buffers).await.map(Some)
    }

    /// Stores the record of a call for which the model has run.
    pub async fn record(&mut self, outcome: Outcome) -> Result<Recorded, Refusal> {
        let call = self.admitted();
        call.is_recorded = true;
        if let Some(record) = call.authorized.record(call.model.as_ref(), outcome) {
            call.shared.audit.store(record).await?;
        }
        Ok(Recorded(()))
    }

    fn admitted(&mut self) -> &mut AdmittedCall {
        self.call.as_mut().expect("only an admitted call finds a model")
    }
}

impl AdmittedCall {
    /// Records a call that has ended before its model has run.
    pub fn end(self, outcome: Outcome) {
        let record = self.authorized.record(self.model.as_ref(), outcome);
        if let Some(record) = record.filter(|_| !self.is_recorded) {
            self.shared.audit.note(record);
        }
    }
}
