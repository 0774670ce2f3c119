//! Getting a run's key from the key service.

use cloister_net::Endpoint;
use cloister_protocol::{Lease, Prover, ServiceId};

use crate::{AttestedRun, Error, TrainOrder};

impl AttestedRun {
    /// Attests to the key service at `keys`, and receives the key of the order that is deployed as
    /// `service`.
    pub async fn fetch(prover: Prover, keys: Endpoint, service: ServiceId) -> Result<Self, Error> {
        let (_, grant) = Lease::take(keys, service, prover.into(), None).await?;
        match (&grant.deployment.models[..], &grant.keys[..]) {
            ([order], [key]) if order.name.ends_with(TrainOrder::SUFFIX) => {
                Ok(Self { digest: order.digest, key: key.clone() })
            }
            _ => Err(Error::Unfit(format!(
                "{} serves models; start a run that `cloister runs deploy` has made",
                grant.deployment.service
            ))),
        }
    }
}
