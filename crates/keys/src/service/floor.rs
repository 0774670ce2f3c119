//! Keeping the floor of the policy for joining near the vendor's present collateral.
//!
//! A host can always start a replica on an old copy of the store, under the floor of that time. So a
//! higher floor means something only with a new storage key, which that copy does not have.

use cloister_attest::{Floor, Policy};

use super::keyring::Keyring;
use super::ledger::Ledger;
use crate::Error;
use crate::protocol::FLOOR_STEP_DAYS;

impl Keyring {
    /// The floor that this replica's own evidence allows for `policy`.
    pub async fn floor_for(&self, policy: &Policy) -> Result<Floor, Error> {
        let now = self.prover.surroundings.verifier().now;
        Ok(Floor::from_evidence(&self.check_self(policy).await?, now, policy))
    }
}

impl Ledger {
    /// Services keep their authorities, so that no stock client is cut off.
    pub async fn raise_floor(&self) -> Result<(), Error> {
        let view = self.current().await?;
        let (policy, epoch) = (view.charter.policy(), view.charter.epoch());
        let shown = self.keyring.floor_for(policy).await?;
        if !policy.floor().lags(shown, FLOOR_STEP_DAYS) {
            return Ok(());
        }
        // Other machines may still have collateral from before a new evaluation.
        let settled = Floor { evaluation: shown.evaluation.min(view.index.evaluation), ..shown };
        self.rekey(&view.charter, &policy.raised_to(settled), |index| {
            index.evaluation = shown.evaluation;
            for entry in index.services.values_mut() {
                entry.epoch = if entry.epoch == epoch { epoch + 1 } else { entry.epoch.min(epoch) };
            }
        })
        .await?;
        tracing::info!(
            "the floor for collateral is raised; other replicas will ask for the new key"
        );
        Ok(())
    }
}
