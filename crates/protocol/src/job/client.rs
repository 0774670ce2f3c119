//! The client of a job instance. Until the instance is attested, it receives only a nonce and does
//! not learn who is calling.

use std::time::Duration;

use bytes::Bytes;
use cloister_attest::{Binding, Checks, Floor, Measurement, Role};
use cloister_net::{
    Connection, Endpoint, Fingerprint, HTTP_1, Network, OutgoingRequest, TlsConnection, TlsIdentity,
};
use serde::de::DeserializeOwned;

use super::messages::{
    ATTEST, AttestRequest, AttestResponse, BEGIN, COMPLETE, Entry, FILES, RUNS, STATUS, STOP,
    Status, UPLOADED, Uploaded, WAIT, route,
};
use super::policy::JobPath;
use super::{Error, Policy};
use crate::{AttestationContext, Owner, decode, encode};

const MAX_EVIDENCE_BYTES: usize = 1 << 20;
const TIME_LIMIT: Duration = Duration::from_secs(60);
/// The slowest transfer that is allowed for, in bytes per second.
const MIN_BYTES_PER_SECOND: usize = 32 << 10;

/// An attested job instance: proof that an accepted enclave holds the key of this TLS certificate,
/// and enforces exactly the expected policy.
pub struct Instance {
    endpoint: Endpoint,
    network: Network,
    certificate: Vec<u8>,
    /// An upper bound on the size of any file of the job.
    max_bytes: usize,
    /// The code that the instance runs.
    pub measurement: Measurement,
    /// The attestation checks that it passed.
    pub checks: Checks,
}

/// A party's client for one attested instance. Every connection is pinned to that instance's
/// certificate.
pub struct Session {
    /// The instance that this session calls.
    pub instance: Instance,
    identity: TlsIdentity,
}

impl Instance {
    /// Attests the instance at `endpoint` against `policy`. The collateral must meet both `floor`
    /// and the policy's own floor.
    pub async fn attest(
        endpoint: &Endpoint,
        policy: &Policy,
        floor: Floor,
        context: &AttestationContext,
    ) -> Result<Self, Error> {
        let (network, nonce) = (context.network.clone(), cloister_vault::random());
        let mut connection = Connection::open(&network, endpoint).await?;
        let request = OutgoingRequest {
            path: ATTEST.into(),
            headers: Vec::new(),
            body: Some(encode(&AttestRequest { nonce }).to_vec().into()),
        };
        let answer = exchange(&mut connection, &request, MAX_EVIDENCE_BYTES, TIME_LIMIT).await?;
        let AttestResponse { evidence, policy: found } =
            decode(&answer).map_err(|_| wrong_server(endpoint))?;

        let certificate = connection.certificate().to_vec();
        let binding =
            Binding { role: Role::Job, key: &certificate, statement: &found.0, nonce: &nonce };
        let verified = context
            .verifier()
            .verify(&evidence, &policy.enclave().raised_to(floor), &binding)
            .map_err(Error::Refused)?;
        let (mut checks, own) = (verified.checks().clone(), policy.digest());
        let problem = "it runs under another policy than this one, so nothing was sent; compare the files with `cloister job check`";
        checks.require("policy", own == found, (own, found), problem);
        Ok(Self {
            endpoint: endpoint.clone(),
            network,
            certificate,
            max_bytes: policy.terms().footprint().0 + MAX_EVIDENCE_BYTES,
            measurement: verified.measurement().clone(),
            checks: checks.passed().map_err(Error::Refused)?,
        })
    }

    /// The digest of the instance's certificate, which distinguishes it from every other instance.
    pub fn id(&self) -> Fingerprint {
        Fingerprint::of(&self.certificate)
    }

    /// Starts a session that authenticates with the key of `party`. Sends nothing yet.
    pub fn enter(self, party: &Owner) -> Result<Session, Error> {
        Ok(Session { instance: self, identity: party.tls_identity()? })
    }
}

impl Session {
    /// Uploads one file. Uploading the same bytes again succeeds and changes nothing.
    pub async fn put(&self, job_path: &JobPath, bytes: Bytes) -> Result<Entry, Error> {
        self.json(route(FILES, &job_path.to_string()), Some(bytes)).await
    }

    /// Lists the files that this party has uploaded at or below `folder`.
    pub async fn uploaded(&self, folder: &JobPath) -> Result<Vec<Uploaded>, Error> {
        self.json(route(UPLOADED, &folder.to_string()), None).await
    }

    /// Blocks every run that reads this party's files in `folder`, until [`Self::complete`] is
    /// called.
    pub async fn begin(&self, folder: &JobPath) -> Result<Status, Error> {
        self.json(route(BEGIN, &folder.to_string()), Some(Bytes::new())).await
    }

    /// Declares that this party has uploaded all of its files at or below `folder`.
    pub async fn complete(&self, folder: &JobPath) -> Result<Status, Error> {
        self.json(route(COMPLETE, &folder.to_string()), Some(Bytes::new())).await
    }

    /// Downloads one file.
    pub async fn get(&self, file: &JobPath) -> Result<Bytes, Error> {
        self.send(route(FILES, file.path()), None, self.instance.max_bytes).await
    }

    /// Lists the files at or below `folder` that this party may read.
    pub async fn list(&self, folder: &JobPath) -> Result<Vec<Entry>, Error> {
        self.json(route(FILES, folder.path()) + "/", None).await
    }

    /// Starts the program or pipeline `name`, and returns without waiting for it. The run continues
    /// even if this client disconnects.
    pub async fn start(&self, name: &str) -> Result<Status, Error> {
        self.json(route(&format!("{RUNS}/"), name), Some(Bytes::new())).await
    }

    /// Waits until at least one run has finished and none is in progress.
    pub async fn wait(&self) -> Result<Status, Error> {
        loop {
            let status: Status = self.json(WAIT.into(), None).await?;
            if !status.running && status.runs_done > 0 {
                return Ok(status);
            }
        }
    }

    /// Fetches the job's current status.
    pub async fn status(&self) -> Result<Status, Error> {
        self.json(STATUS.into(), None).await
    }

    /// Shuts the instance down, for all parties.
    pub async fn stop(&self) -> Result<Status, Error> {
        self.json(STOP.into(), Some(Bytes::new())).await
    }

    async fn json<T: DeserializeOwned>(
        &self,
        path: String,
        body: Option<Bytes>,
    ) -> Result<T, Error> {
        let len = body.as_ref().map_or(0, Bytes::len);
        serde_json::from_slice(&self.send(path, body, len).await?)
            .map_err(|_| wrong_server(&self.instance.endpoint))
    }

    /// Sends one request. The time limit grows with `bytes`, the expected size of the transfer.
    async fn send(&self, path: String, body: Option<Bytes>, bytes: usize) -> Result<Bytes, Error> {
        let Instance { network, endpoint, certificate, max_bytes, .. } = &self.instance;
        let line = TlsConnection::open_as(
            network,
            endpoint,
            HTTP_1,
            Some(&self.identity),
            Some(certificate),
        )
        .await?;
        let (request, limit) = (
            OutgoingRequest { path, headers: Vec::new(), body },
            TIME_LIMIT + Duration::from_secs((bytes / MIN_BYTES_PER_SECOND) as u64),
        );
        exchange(&mut Connection::over(line).await?, &request, *max_bytes, limit).await
    }
}

/// Sends `request`, and returns the response's body or the [`Error`] that the server reported.
pub async fn exchange(
    connection: &mut Connection,
    request: &OutgoingRequest,
    max_bytes: usize,
    limit: Duration,
) -> Result<Bytes, Error> {
    match connection.send(request, max_bytes, limit).await? {
        (head, body) if head.status.is_success() => Ok(body),
        (head, body) => Err(Error::of_response(head.status, &body)
            .unwrap_or_else(|| wrong_server(connection.endpoint()))),
    }
}

/// The error for a response that did not come from the expected kind of server.
pub fn wrong_server(endpoint: &Endpoint) -> Error {
    Error::System(format!("{endpoint} is another kind of server; check the URL"))
}
