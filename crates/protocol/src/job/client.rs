//! Talking to an instance. Before it is attested it gets a nonce, and does not learn who asks.

use std::time::Duration;

use bytes::Bytes;
use cloister_attest::{Binding, Checks, Floor, Measurement, Role};
use cloister_net::{
    Connection, Endpoint, Fingerprint, HTTP_1, Network, OutgoingRequest, TlsConnection, TlsIdentity,
};
use serde::de::DeserializeOwned;

use crate::job::messages::{
    ATTEST, Attest, Attestation, BEGIN, COMPLETE, Entry, FILES, RUNS, STATUS, STOP, Status,
    UPLOADED, Uploaded, WAIT, route,
};
use crate::job::policy::JobPath;
use crate::job::{Error, Policy};
use crate::{AttestationContext, Owner, decode, encode};

const MAX_EVIDENCE_BYTES: usize = 1 << 20;
const TIME_LIMIT: Duration = Duration::from_secs(60);
/// A file gets a second more for each so many bytes.
const LEAST_RATE: usize = 32 << 10;

/// Proof that an accepted enclave holds this certificate's key, and runs this very policy.
pub struct Instance {
    endpoint: Endpoint,
    network: Network,
    certificate: Vec<u8>,
    /// No file of the job can be longer.
    most_bytes: usize,
    pub measurement: Measurement,
    pub checks: Checks,
}

/// A party's way to one instance. Each connection is refused unless it has that one's certificate.
pub struct Session {
    pub instance: Instance,
    identity: TlsIdentity,
}

impl Instance {
    /// Its collateral must meet `floor`, as well as the policy's own.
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
            body: Some(encode(&Attest { nonce }).to_vec().into()),
        };
        let answer = exchange(&mut connection, &request, MAX_EVIDENCE_BYTES, TIME_LIMIT).await?;
        let Attestation { evidence, policy: found } =
            decode(&answer).map_err(|_| foreign(endpoint))?;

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
            most_bytes: policy.terms().footprint().0 + MAX_EVIDENCE_BYTES,
            measurement: verified.measurement().clone(),
            checks: checks.passed().map_err(Error::Refused)?,
        })
    }

    pub fn id(&self) -> Fingerprint {
        Fingerprint::of(&self.certificate)
    }

    pub fn enter(self, party: &Owner) -> Result<Session, Error> {
        Ok(Session { instance: self, identity: party.tls_identity()? })
    }
}

impl Session {
    pub async fn put(&self, place: &JobPath, bytes: Bytes) -> Result<Entry, Error> {
        self.json(route(FILES, &place.to_string()), Some(bytes)).await
    }

    /// This party's files at or below `folder`.
    pub async fn uploaded(&self, folder: &JobPath) -> Result<Vec<Uploaded>, Error> {
        self.json(route(UPLOADED, &folder.to_string()), None).await
    }

    /// Holds back each run that reads this party's files in `folder`, until that is complete.
    pub async fn begin(&self, folder: &JobPath) -> Result<Status, Error> {
        self.json(route(BEGIN, &folder.to_string()), Some(Bytes::new())).await
    }

    /// Says that this party has put in all that it has at or below `folder`.
    pub async fn complete(&self, folder: &JobPath) -> Result<Status, Error> {
        self.json(route(COMPLETE, &folder.to_string()), Some(Bytes::new())).await
    }

    pub async fn get(&self, file: &JobPath) -> Result<Bytes, Error> {
        self.send(route(FILES, file.path()), None, self.instance.most_bytes).await
    }

    pub async fn list(&self, folder: &JobPath) -> Result<Vec<Entry>, Error> {
        self.json(route(FILES, folder.path()) + "/", None).await
    }

    /// Returns once the run has begun. It goes on whatever becomes of this client.
    pub async fn start(&self, name: &str) -> Result<Status, Error> {
        self.json(route(&format!("{RUNS}/"), name), Some(Bytes::new())).await
    }

    /// Until nothing runs, and something has.
    pub async fn wait(&self) -> Result<Status, Error> {
        loop {
            let status: Status = self.json(WAIT.into(), None).await?;
            if !status.running && status.runs_done > 0 {
                return Ok(status);
            }
        }
    }

    pub async fn status(&self) -> Result<Status, Error> {
        self.json(STATUS.into(), None).await
    }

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
            .map_err(|_| foreign(&self.instance.endpoint))
    }

    /// `bytes` may pass, which sets the time limit.
    async fn send(&self, path: String, body: Option<Bytes>, bytes: usize) -> Result<Bytes, Error> {
        let Instance { network, endpoint, certificate, most_bytes, .. } = &self.instance;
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
            TIME_LIMIT + Duration::from_secs((bytes / LEAST_RATE) as u64),
        );
        exchange(&mut Connection::over(line).await?, &request, *most_bytes, limit).await
    }
}

/// The body of an answer, or the refusal that it is.
pub async fn exchange(
    connection: &mut Connection,
    request: &OutgoingRequest,
    most_bytes: usize,
    limit: Duration,
) -> Result<Bytes, Error> {
    match connection.send(request, most_bytes, limit).await? {
        (head, body) if head.status.is_success() => Ok(body),
        (head, body) => Err(Error::of_response(head.status, &body)
            .unwrap_or_else(|| foreign(connection.endpoint()))),
    }
}

pub fn foreign(endpoint: &Endpoint) -> Error {
    Error::System(format!("{endpoint} is another kind of server; check the URL"))
}
