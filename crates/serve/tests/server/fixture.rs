//! A key service and a model server in this process, on loopback and the simulated platform.

use std::fs;
use std::future::pending;
use std::path::PathBuf;
use std::sync::Arc;

use axum::http::{HeaderMap, Request};
use bytes::Bytes;
use cloister_attest::Policy;
use cloister_engine::Isa;
use cloister_graph::{Constant, DType, Data, Dim, Layout, Model, Node, Port};
use cloister_keys::{KeyService, Replica, storage};
use cloister_net::{Endpoint, HTTP_1, HTTP_2, Listener, Network, Stream, TlsConnection};
use cloister_platform::simulated::Simulated;
use cloister_protocol::{
    AttestationContext, AttestedKeyService, Change, DeployedModel, Deployment, ExpectedKeyService,
    Owner, Prover, ServiceId,
};
use cloister_serve::{Capacity, Error, Server, ServerOptions};
use cloister_vault::{Cipher, FolderStore, Key, Kind, Reader, Writer};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// The rows of the model's table.
pub const ROWS: usize = 4096;

/// A private service with one model, `lookup`. For each of the two indices in its input `i`, its
/// output `y` has the row `[2 * i, 2 * i + 1]`. An index past the table fails inside the run.
pub struct Service {
    folder: TempDir,
    keys: Endpoint,
    id: ServiceId,
    token: String,
}

/// Calls a running server, on a new connection each time.
#[derive(Clone)]
pub struct Client {
    server: Endpoint,
    pub token: Option<String>,
}

pub struct RestResponse {
    pub status: u16,
    pub head: String,
    pub body: Vec<u8>,
}

pub struct GrpcResponse {
    pub headers: HeaderMap,
    pub body: Bytes,
    /// The same as the headers if the call was refused before any message.
    pub trailers: HeaderMap,
}

impl Service {
    pub async fn deploy() -> Self {
        let (folder, key) = (TempDir::new().unwrap(), Key::generate());
        let (store, file) = (folder.path().join("store"), folder.path().join("lookup.sealed"));
        seal_lookup(&file, &key);
        let digest = cloister_vault::digest(&file).unwrap();
        let file_key = Reader::open(&file, &key, Kind::Model).unwrap().0.file_key();

        fs::create_dir(&store).unwrap();
        let storage = storage::folder(&store).unwrap();
        let replica = Replica {
            prover: prover(),
            storage,
            peers: Vec::new(),
            policy: None,
            owners: Vec::new(),
        };
        let (listener, keys) = listen().await;
        tokio::spawn(KeyService::open(replica).await.unwrap().serve(listener));

        let (owner, policy) =
            (Owner::new(Key::generate()), Policy::only(prover().measurement().clone()));
        let id = owner.service("test").unwrap();
        let models = vec![DeployedModel { name: "lookup".into(), version: 1, digest: digest.0 }];
        let mut deployment = Deployment { models, ..Deployment::new(id.clone(), &policy) };
        deployment.admit_owner(&owner);
        let expected = ExpectedKeyService { policy: &policy, identity: None };
        let context = AttestationContext::default();
        let mut attested = AttestedKeyService::connect(&keys, expected, &context).await.unwrap();
        let change = Change {
            deployment: &deployment,
            replaces: None,
            keys: &[(digest, file_key)],
            identity: Default::default(),
            forget: false,
        };
        attested.deploy(&owner, change).await.unwrap();
        Self { folder, keys, id, token: deployment.owner_token(&owner).to_string() }
    }

    /// Starts a server, which lives as long as the test's runtime. The client has the owner's token.
    pub async fn serve(&self) -> Result<Client, Error> {
        let capacity = Capacity {
            budget: cloister_graph::Bytes(16 << 20),
            threads: 1,
            queue: 8,
            isa: Isa::best(),
            memory: None,
        };
        let options = ServerOptions {
            prover: prover(),
            keys: self.keys.clone(),
            service: self.id.clone(),
            store: Arc::new(FolderStore(vec![self.file()])),
            audit: None,
            capacity,
        };
        let (listener, server) = listen().await;
        tokio::spawn(Server::open(options).await?.serve(listener, None, pending()));
        Ok(Client { server, token: Some(self.token.clone()) })
    }

    /// Flips one bit of the encrypted weights.
    pub fn damage_file(&self) {
        let mut bytes = fs::read(self.file()).unwrap();
        let middle = bytes.len() / 2;
        bytes[middle] ^= 1;
        fs::write(self.file(), bytes).unwrap();
    }

    fn file(&self) -> PathBuf {
        self.folder.path().join("lookup.sealed")
    }
}

impl Client {
    /// Posts an inference request over HTTP/1.1. It uses no HTTP library, so that the response has
    /// exactly the bytes that went through TLS.
    pub async fn rest(&self, headers: &str, body: &[u8]) -> RestResponse {
        let token = self.token.iter().map(|token| format!("authorization: Bearer {token}\r\n"));
        let head = format!(
            "POST /v2/models/lookup/infer HTTP/1.1\r\nhost: localhost\r\nconnection: close\r\n\
             content-length: {}\r\n{}{headers}\r\n",
            body.len(),
            token.collect::<String>()
        );
        let (mut stream, mut bytes) = (self.connect(HTTP_1).await, Vec::new());
        stream.write_all(&[head.as_bytes(), body].concat()).await.unwrap();
        stream.read_to_end(&mut bytes).await.unwrap();
        let body =
            bytes.split_off(bytes.windows(4).position(|end| end == b"\r\n\r\n").unwrap() + 4);
        let head = String::from_utf8(bytes).unwrap();
        RestResponse { status: head.split(' ').nth(1).unwrap().parse().unwrap(), head, body }
    }

    /// Makes a gRPC call whose request stream is `body`, prefixes included.
    pub async fn grpc(&self, method: &str, body: Vec<u8>) -> GrpcResponse {
        let stream = TokioIo::new(self.connect(HTTP_2).await);
        let (mut sender, connection) =
            http2::handshake(TokioExecutor::new(), stream).await.unwrap();
        tokio::spawn(connection);
        let url = format!("{}/inference.GRPCInferenceService/{method}", self.server);
        let mut request = Request::post(url).header("content-type", "application/grpc");
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let request = request.body(Full::new(Bytes::from(body))).unwrap();
        let (head, body) = sender.send_request(request).await.unwrap().into_parts();
        let body = body.collect().await.unwrap();
        let trailers = body.trailers().unwrap_or(&head.headers).clone();
        GrpcResponse { headers: head.headers, body: body.to_bytes(), trailers }
    }

    async fn connect(&self, protocol: &[u8]) -> Stream {
        TlsConnection::open(&Network::Direct, &self.server, protocol).await.unwrap().stream
    }
}

fn prover() -> Prover {
    Prover::new(Arc::new(Simulated::new(None)), AttestationContext::default(), None).unwrap()
}

async fn listen() -> (Listener, Endpoint) {
    let listener = Network::Direct.listen("127.0.0.1:0").await.unwrap();
    let endpoint = listener.address.parse().unwrap();
    (listener, endpoint)
}

fn seal_lookup(file: &std::path::Path, key: &Key) {
    let port = |name: &str, dtype, shape: &[usize]| Port {
        name: name.into(),
        dtype,
        shape: shape.iter().copied().map(Dim::Fixed).collect(),
    };
    let model = Model {
        opset: 17,
        inputs: vec![port("i", DType::Int64, &[2])],
        outputs: vec![port("y", DType::Float32, &[2, 2])],
        constants: vec![Constant {
            name: "table".into(),
            dtype: DType::Float32,
            shape: vec![ROWS, 2],
            data: Data::Section { index: 0, layout: Layout::Plain },
        }],
        nodes: vec![Node {
            name: "lookup".into(),
            operator: "Gather".into(),
            inputs: vec!["table".into(), "i".into()],
            outputs: vec!["y".into()],
            attributes: Default::default(),
        }],
        ..Model::default()
    };
    let (description, sections) = (model.encode().unwrap(), model.section_lens().unwrap());
    let kind = (Kind::Model, Cipher::default());
    let mut writer = Writer::create(file, key, kind, &description, &sections).unwrap();
    let table = Vec::from_iter((0..2 * ROWS).map(|value| value as f32));
    writer.write(bytemuck::cast_slice(&table)).unwrap();
    writer.finish().unwrap();
}
