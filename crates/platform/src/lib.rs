//! What an enclave asks of the machine that it runs on: evidence, and a key to seal with.

#[cfg(feature = "simulated")]
mod simulated;

use std::sync::Arc;

use cloister_attest::{Binding, Evidence, Measurement, Platform};
use cloister_vault::Key;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

pub trait Enclave: Send + Sync {
    fn measurement(&self) -> Measurement;

    fn evidence(&self, binding: &Binding) -> Result<Evidence, Error>;

    /// A key that only the same code on the same platform can get again.
    fn sealing_key(&self) -> Result<Key, Error>;
}

/// Opens the platform that `--platform` names. `simulated:HEX` pretends to be other code.
pub fn open(name: &str) -> Result<Arc<dyn Enclave>, Error> {
    let pretended: Option<Measurement> =
        name.contains(':').then(|| name.parse()).transpose().map_err(Error)?;
    match pretended.as_ref().map_or_else(|| name.parse(), |m| Ok(m.platform())).map_err(Error)? {
        #[cfg(feature = "simulated")]
        Platform::Simulated => Ok(Arc::new(simulated::Simulated::new(pretended))),
        #[cfg(not(feature = "simulated"))]
        Platform::Simulated => Err(Error("this program is built without the simulator".into())),
    }
}
