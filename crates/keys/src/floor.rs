//! Keeps the join policy's floor close to the vendor's current collateral.
//!
//! A host can always start a replica on an old copy of the store, under the floor of that time. So a
//! higher floor means something only with a new storage key, which that copy does not have.

use cloister_attest::{Floor, Policy, Time};
use cloister_protocol::Error;

use crate::keyring::Keyring;
use crate::shared_state::SharedState;

impl Keyring {
    /// The floor that this replica's own evidence allows for `policy`.
    pub async fn floor_for(&self, policy: &Policy) -> Result<Floor, Error> {
        if !policy.needs_floor() {
            return Ok(Floor::default());
        }
        let now = self.now();
        Ok(self.check_self(policy).await?.floor(now))
    }

    pub fn now(&self) -> Time {
        self.prover.context.verifier().now
    }
}

impl SharedState {
    /// Raises the floor, under a new storage key. Services keep their authorities, so that no stock
    /// client is cut off.
    pub async fn raise_floor(&self) -> Result<(), Error> {
        let snapshot = self.current().await?;
        let (policy, epoch) = (snapshot.join_policy.policy(), snapshot.join_policy.epoch());
        let shown = self.keyring.floor_for(policy).await?;
        let Some(day) = shown.day.filter(|day| Some(*day) > policy.floor().day) else {
            return Ok(());
        };
        // A new evaluation counts once all collateral from before it is below the floor anyway.
        let (settled, waiting) = match snapshot.index.evaluation {
            Some((number, seen)) if seen <= day.start() => (number.min(shown.evaluation), None),
            waiting => (0, waiting),
        };
        let raised = policy.raised_to(Floor { evaluation: settled, ..shown });
        let is_new = shown.evaluation > raised.floor().evaluation;
        let waiting = waiting.or(is_new.then(|| (shown.evaluation, self.keyring.now())));
        self.rekey(&snapshot.join_policy, &raised, |index| {
            index.evaluation = waiting;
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
