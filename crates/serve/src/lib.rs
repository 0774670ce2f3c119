//! The model server: the Open Inference Protocol (KServe v2) over HTTPS.
//!
//! One request at a time holds the whole budget. It is read, run and answered as streams, so that
//! its tensors are the only copies; others wait, unread, in their connections.

mod catalog;
mod error;
mod inference;
pub mod protocol;
mod routes;

use std::path::PathBuf;
use std::sync::Arc;

use catalog::Served;
pub use catalog::sealed_files;
use cloister_engine::Runner;
use cloister_keys::https::{self, TlsIdentity};
use cloister_keys::{Callers, Grant};
pub use error::Error;
pub use inference::accepts;
use tokio::net::TcpListener;
use tokio::sync::Mutex;

pub struct Server {
    models: Vec<Arc<Served>>,
    callers: Callers,
    identity: TlsIdentity,
    /// Its queue is fair.
    runner: Arc<Mutex<Runner>>,
}

impl Server {
    /// Finds each granted model among `files`, authenticates it and checks that it fits.
    pub fn open(grant: Grant, files: &[PathBuf], mut runner: Runner) -> Result<Self, Error> {
        let models = catalog::open(&grant, files, &mut runner)?;
        let runner = Arc::new(Mutex::new(runner));
        Ok(Self { models, callers: grant.deployment.callers, identity: grant.identity, runner })
    }

    /// Serves until the future is dropped. Returns only if it cannot start.
    pub async fn serve(self, listener: TcpListener) -> Error {
        let identity = self.identity.clone();
        let router = routes::router(Arc::new(self));
        https::serve(listener, &identity, || router.clone()).await.into()
    }
}
