//! Making the receipt of one call.

use std::sync::Arc;
use std::time::SystemTime;

use cloister_graph::View;
use cloister_protocol::inference::receipt::{Claims, TensorDigest, TensorHasher};
use cloister_protocol::inference::{Datatype, Refusal};
use cloister_protocol::messages::encoded_len;
use cloister_protocol::{AttestedSigner, Error, Signer};

use crate::ServerState;
use crate::buffers::RequestBuffers;
use crate::caller::Authorized;
use crate::catalog::LoadedModel;
use crate::deployment::ActiveDeployment;

/// Other connections get a turn after this many bytes of a tensor are hashed.
const HASH_STEP: usize = 1 << 20;
/// How many times a receipt's size it takes to sign, encode and send one.
const COPIES: usize = 4;
/// What a receipt has for each tensor beside its name, and once for the call.
const TENSOR_BYTES: usize = 160;
const CALL_BYTES: usize = 1024;

/// A receipt that lacks only digests and the signature.
pub(crate) struct ReceiptDraft {
    pub claims: Claims,
    signer: Arc<Signer>,
}

impl ServerState {
    /// The evidence for the signing key. It is made when it is first needed under a grant.
    pub(crate) async fn attested_signer(
        &self,
        active: &ActiveDeployment,
    ) -> Result<Arc<AttestedSigner>, Error> {
        let attest = || async {
            self.signer.attest(&self.prover, active.signed.clone()).await.map(Arc::new)
        };
        active.signer.get_or_try_init(attest).await.cloned()
    }
}

impl ReceiptDraft {
    /// Also reserves the receipt's memory in `buffers`.
    pub async fn begin(
        shared: &ServerState,
        (authorized, loaded): (&Authorized, &LoadedModel),
        buffers: &mut RequestBuffers,
    ) -> Result<Self, Refusal> {
        let signer = shared.attested_signer(&authorized.active).await.map_err(|error| {
            tracing::error!("cannot sign receipts: {error}");
            Refusal::unavailable(format!("the server cannot sign receipts: {error}"))
        })?;
        let (deployment, model) = (&authorized.active.deployment, loaded.model.description());
        let ports = model.inputs.iter().chain(&model.outputs).chain(&model.outputs);
        let tensors: usize = ports.map(|port| port.name.len() + TENSOR_BYTES).sum();
        let len = encoded_len(&(&signer, &loaded.recipe, &model.origin)) + tensors + CALL_BYTES;
        buffers.reserve(COPIES * len)?;
        let claims = Claims {
            id: authorized.call_id,
            time: SystemTime::now().into(),
            service: deployment.service.clone(),
            deployment: deployment.version,
            measurement: shared.prover.measurement().clone(),
            model: loaded.name.clone(),
            model_version: loaded.version,
            origin: model.origin.clone(),
            caller: authorized.caller.clone(),
            salt: cloister_vault::random(),
            inputs: Vec::new(),
            outputs: Vec::new(),
            recipe: loaded.recipe.clone(),
            signer,
        };
        Ok(Self { claims, signer: shared.signer.clone() })
    }

    pub async fn digest(&self, name: &str, view: View<'_>) -> TensorDigest {
        let mut hasher = self.hasher(name, Datatype(view.dtype).into(), view.shape);
        for piece in view.bytes.chunks(HASH_STEP) {
            hasher.update(piece);
            if piece.len() == HASH_STEP {
                tokio::task::yield_now().await;
            }
        }
        hasher.finish()
    }

    pub fn hasher(&self, name: &str, datatype: &str, shape: &[usize]) -> TensorHasher {
        TensorHasher::new(&self.claims.salt, name, datatype, shape)
    }

    /// See [`Claims::sign`].
    pub fn sign(self, hides_lengths: bool) -> Vec<u8> {
        self.claims.sign(&self.signer, hides_lengths)
    }
}
