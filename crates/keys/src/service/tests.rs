//! Requests that the real client never sends.

use cloister_attest::Policy;
use cloister_vault::Key;
use tempfile::TempDir;

use super::*;
use crate::grant::Recipient;
use crate::protocol::Secret;
use crate::{Callers, DeployedModel, Deployment, Owner};

struct World {
    folder: TempDir,
    service: Arc<KeyService>,
    owner: Owner,
    deployment: Deployment,
}

impl World {
    fn new() -> Self {
        let (folder, enclave) =
            (TempDir::new().unwrap(), cloister_platform::open("simulated").unwrap());
        let policy = Policy { simulated: true, measurements: vec![enclave.measurement()] };
        let owner = Owner::new(Key::generate());
        let deployment = Deployment {
            service: owner.service("s").unwrap(),
            version: 1,
            models: vec![DeployedModel { name: "m".into(), version: 1, digest: [3; 32] }],
            servers: policy.clone(),
            key_services: policy,
            names: Vec::new(),
            callers: Callers::Anyone,
        };
        let service = Arc::new(KeyService::open(enclave, folder.path()).unwrap());
        Self { folder, service, owner, deployment }
    }

    fn connect(&self) -> (Session, Nonce) {
        let session = Session::new(self.service.clone());
        let challenge = session.attest(Attest { nonce: [0; 32] }).unwrap().challenge;
        (session, challenge)
    }

    fn request(&self, prover: &Owner, challenge: &Nonce) -> Deploy {
        let deployment = self.deployment.sign(&self.owner).unwrap();
        let mut request = Deploy { deployment, keys: vec![Secret(vec![9; 32])], proof: vec![] };
        request.proof = prover.sign(Deploy::PROOF_LABEL, &request.proven(challenge));
        request
    }

    fn deploy(&self) -> Result<Listing, Error> {
        let (session, challenge) = self.connect();
        session.deploy(self.request(&self.owner, &challenge))
    }

    fn release(&self, role: Role, key: &[u8], nonce: &Nonce) -> Release {
        let evidence = self.service.enclave.evidence(&Binding { role, key, nonce }).unwrap();
        Release { service: self.deployment.service.clone(), key: key.to_vec(), evidence }
    }
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, cause: &str) {
    let message = result.err().expect("a refusal").to_string();
    assert!(message.contains(cause), "{message}");
}

#[test]
fn a_servers_evidence_works_once_and_only_for_its_own_key_and_role() {
    let world = World::new();
    world.deploy().unwrap();
    let (recipient, (session, challenge)) = (Recipient::generate(), world.connect());
    let key = recipient.public.clone();
    let recorded = || world.release(Role::ModelServer, &key, &challenge);

    let grant = recipient.open(&session.release(recorded()).unwrap(), &world.deployment.service);
    assert_eq!(grant.unwrap().keys[0].expose(), &[9; 32]);
    assert_refused(session.release(recorded()), "replayed");
    assert_refused(world.connect().0.release(recorded()), "replayed");

    let (session, challenge) = world.connect();
    let relayed = world.release(Role::ModelServer, &key, &challenge);
    assert_refused(
        session.release(Release { key: Recipient::generate().public, ..relayed }),
        "relayed",
    );
    let (session, challenge) = world.connect();
    assert_refused(session.release(world.release(Role::KeyService, &key, &challenge)), "role");
}

#[test]
fn only_the_owner_deploys_and_only_afresh() {
    let mut world = World::new();
    let (session, challenge) = world.connect();
    let stranger = Owner::new(Key::generate());
    assert_refused(session.deploy(world.request(&stranger, &challenge)), "not the owner's");
    assert_refused(world.connect().0.deploy(world.request(&world.owner, &challenge)), "replayed");

    let (session, challenge) = world.connect();
    let other_keys =
        Deploy { keys: vec![Secret(vec![1; 32])], ..world.request(&world.owner, &challenge) };
    assert_refused(session.deploy(other_keys), "not the owner's");

    world.owner = stranger;
    assert_refused(world.deploy(), "not signed by its owner");
}

#[test]
fn versions_rise_and_new_measurements_get_a_new_identity() {
    let mut world = World::new();
    let first = world.deploy().unwrap().certificate;
    assert_refused(world.deploy(), "version 1 is not above 1");

    world.deployment.version = 2;
    assert_eq!(world.deploy().unwrap().certificate, first);
    world.deployment.version = 3;
    world.deployment.servers.measurements.push(format!("simulated:{:064}", 1).parse().unwrap());
    assert_ne!(world.deploy().unwrap().certificate, first);
}

#[test]
fn a_record_under_another_services_name_does_not_open() {
    let mut world = World::new();
    let records = |world: &World| -> Vec<_> {
        let paths =
            std::fs::read_dir(world.folder.path()).unwrap().map(|entry| entry.unwrap().path());
        paths.filter(|path| !path.ends_with("root.sealed")).collect()
    };
    world.deploy().unwrap();
    let first = records(&world).remove(0);
    world.deployment.service = world.owner.service("other").unwrap();
    world.deploy().unwrap();
    let second = records(&world).into_iter().find(|path| *path != first).unwrap();
    std::fs::copy(first, second).unwrap();
    let service = world.deployment.service.clone();
    assert_refused(world.connect().0.describe(Describe { service }), "wrong key");
}
