//! Requests that the real client never sends, and stores that misbehave.

use std::fs;
use std::sync::atomic::{AtomicUsize, Ordering};

use async_trait::async_trait;
use cloister_attest::Measurement;
use cloister_net::Network;
use cloister_platform::simulated::Simulated;
use cloister_protocol::messages::{
    Applicant, Deploy, Envelope, HandOver, Join, ModelKeys, Receive, Release, Secret, SignedCommand,
};
use cloister_protocol::{AttestationContext, DeployedModel, Deployment, Owner};
use cloister_vault::Key;
use tempfile::TempDir;

use super::*;
use crate::storage::{self, Condition, Fetched, Tag};

struct World {
    folder: TempDir,
    service: Arc<KeyService>,
    owner: Owner,
    deployment: Deployment,
}

fn other_code() -> Measurement {
    format!("simulated:{:064}", 1).parse().unwrap()
}

fn prover(code: Option<Measurement>) -> Prover {
    Prover::new(Arc::new(Simulated::new(code)), AttestationContext::default(), None).unwrap()
}

async fn open(code: Option<Measurement>, storage: Box<dyn Storage>) -> Arc<KeyService> {
    let replica = Replica {
        prover: prover(code),
        storage,
        peers: Vec::new(),
        policy: None,
        owners: Vec::new(),
    };
    Arc::new(KeyService::open(replica).await.unwrap())
}

impl World {
    async fn new(code: Option<Measurement>) -> Self {
        let (folder, owner) = (TempDir::new().unwrap(), Owner::new(Key::generate()));
        let policy = Policy::only(prover(None).measurement().clone());
        let models = vec![DeployedModel { name: "m".into(), version: 1, digest: [3; 32] }];
        let deployment =
            Deployment { models, ..Deployment::new(owner.service("s").unwrap(), &policy) };
        Self {
            service: open(code, storage::folder(folder.path()).unwrap()).await,
            folder,
            owner,
            deployment,
        }
    }

    async fn connect(&self) -> (Arc<Session>, Nonce) {
        let session = Session::new(self.service.clone());
        (session.clone(), session.challenge(Challenge).await.unwrap())
    }

    fn command(&self) -> Deploy {
        let deployment = self.deployment.sign(&self.owner).unwrap();
        let replaces = Some(self.deployment.version - 1).filter(|version| *version > 0);
        let keys = ModelKeys(vec![([3; 32].into(), Secret(vec![9; 32]))]);
        Deploy {
            deployment,
            replaces,
            keys,
            handed: None,
            rotate: false,
            overlap: false,
            forget: false,
            logs: None,
        }
    }

    async fn submit(&self, command: &Deploy, signer: &Owner) -> Result<Listing, Error> {
        let (session, challenge) = self.connect().await;
        session.deploy(SignedCommand::sign(command, signer, &challenge)).await
    }

    async fn deploy(&self) -> Result<Listing, Error> {
        self.submit(&self.command(), &self.owner).await
    }

    async fn next(&mut self) -> Result<Listing, Error> {
        self.deployment.version += 1;
        self.deploy().await
    }

    async fn describe(&self) -> Result<Option<Listing>, Error> {
        self.connect().await.0.describe(Describe { service: self.deployment.service.clone() }).await
    }
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, cause: &str) {
    let message = result.err().expect("a refusal").to_string();
    assert!(message.contains(cause), "{message}");
}

fn copy<T: serde::Serialize + serde::de::DeserializeOwned>(message: &T) -> T {
    cloister_protocol::messages::decode(&cloister_protocol::messages::encode(message)).unwrap()
}

#[tokio::test]
async fn a_servers_evidence_works_once_and_only_for_its_own_key_and_role() {
    let world = World::new(None).await;
    world.deploy().await.unwrap();
    let release =
        |server| Release { service: world.deployment.service.clone(), server, id: None, log: None };
    let (session, challenge) = world.connect().await;
    let (recipient, recorded) =
        prover(None).apply((Role::ModelServer, Kem::XWing), &[], &challenge).await.unwrap();
    let granted = recipient.open(&session.clone().release(release(copy(&recorded))).await.unwrap());
    assert_eq!(granted.unwrap().keys.find(&[3; 32]).unwrap().0, [9; 32]);
    assert_refused(session.release(release(copy(&recorded))).await, "replayed");
    assert_refused(world.connect().await.0.release(release(recorded)).await, "replayed");

    let (session, challenge) = world.connect().await;
    let (_, relayed) =
        prover(None).apply((Role::ModelServer, Kem::XWing), &[], &challenge).await.unwrap();
    let key = Recipient::generate(Kem::XWing).public.into();
    assert_refused(session.release(release(Applicant { key, ..relayed })).await, "relayed");
}

#[tokio::test]
async fn the_storage_key_goes_only_to_a_replica_of_the_same_code() {
    let world = World::new(None).await;
    let join_policy = world.service.state.snapshot().join_policy.clone();
    let join = async |code, role| {
        let (session, challenge) = world.connect().await;
        let (recipient, applicant) =
            prover(code).apply((role, Kem::XWing), &join_policy.bytes, &challenge).await?;
        recipient.open(&session.join(Join(applicant)).await?)?.0.to_key()
    };
    assert!(join_policy.fits(&join(None, Role::Replica).await.unwrap()));
    assert_refused(join(Some(other_code()), Role::Replica).await, "not listed");
    assert_refused(join(None, Role::ModelServer).await, "role");
    assert_refused(join(None, Role::Successor).await, "role");
}

#[tokio::test]
async fn keys_travel_post_quantum_unless_their_holder_names_no_kem() {
    let world = World::new(None).await;
    let (session, nonce) = world.connect().await;
    let Attestation { evidence, join_policy, kem } =
        session.attest(Attest { nonce }).await.unwrap();
    #[derive(serde::Serialize)]
    struct Earlier {
        evidence: cloister_attest::Evidence,
        charter: serde_bytes::ByteBuf,
    }
    let earlier =
        cloister_protocol::messages::encode(&Earlier { evidence, charter: join_policy.clone() });
    let earlier: Attestation = cloister_protocol::messages::decode(&earlier).unwrap();
    for (kem, key_len) in [(kem, 1216), (earlier.kem, 32)] {
        let (session, challenge) = world.connect().await;
        let (recipient, applicant) =
            prover(None).apply((Role::Replica, kem), &join_policy, &challenge).await.unwrap();
        assert_eq!(applicant.key.len(), key_len);
        recipient.open(&session.join(Join(applicant)).await.unwrap()).unwrap();
    }
}

/// It runs other code, claims the real join policy, and would give any key that is asked for.
#[tokio::test]
async fn a_fake_peer_is_not_even_asked_for_the_key() {
    let (world, asked) = (World::new(None).await, Arc::new(AtomicUsize::new(0)));
    let (join_policy, identity) = (
        world.service.state.snapshot().join_policy.clone(),
        TlsIdentity::self_signed("test").unwrap(),
    );
    let (acceptor, bytes, count) = (
        Acceptor::new(&identity, false, &[cloister_net::HTTP_1]).unwrap(),
        join_policy.bytes.clone(),
        asked.clone(),
    );
    let attest = async move |body: bytes::Bytes| {
        let Attest { nonce } = cloister_protocol::messages::decode(&body).unwrap();
        let binding = Binding {
            role: Role::KeyService,
            key: identity.certificate(),
            statement: &bytes,
            nonce: &nonce,
        };
        let evidence = prover(Some(other_code())).evidence(binding.report_data()).await.unwrap();
        cloister_protocol::messages::encode(&Attestation {
            evidence,
            join_policy: bytes.into(),
            kem: Kem::XWing,
        })
        .to_vec()
    };
    let router = axum::Router::new().route("/v1/attest", axum::routing::post(attest));
    let router = router.fallback(async move || count.fetch_add(1, Ordering::Relaxed).to_string());
    let listener = Network::Direct.listen("127.0.0.1:0").await.unwrap();
    let peers = vec![listener.address.parse().unwrap()];
    tokio::spawn(cloister_net::accept(listener, 4, move |socket| {
        let (acceptor, router) = (acceptor.clone(), router.clone());
        async move { cloister_net::answer(acceptor.open(socket).await.unwrap().0, router).await }
    }));

    let empty = TempDir::new().unwrap();
    let keyring =
        keyring::Keyring::new(prover(None), peers, storage::folder(empty.path()).unwrap().into());
    assert_refused(keyring.obtain(&join_policy).await, "not listed");
    assert_eq!(asked.load(Ordering::Relaxed), 0);
}

#[tokio::test]
async fn only_the_owner_deploys_and_only_afresh() {
    let (mut world, stranger) = (World::new(None).await, Owner::new(Key::generate()));
    assert_refused(world.submit(&world.command(), &stranger).await, "not from an owner");
    let (session, challenge) = world.connect().await;
    let recorded = SignedCommand::sign(&world.command(), &world.owner, &challenge);
    assert_refused(world.connect().await.0.deploy(copy(&recorded)).await, "replayed");
    session.clone().deploy(copy(&recorded)).await.unwrap();
    assert_refused(session.deploy(recorded).await, "replayed");

    world.owner = stranger;
    assert_refused(world.next().await, "not signed by its owner");
}

#[tokio::test]
async fn a_dismissed_backup_owner_cannot_use_their_old_appointment() {
    let (mut world, backup) = (World::new(None).await, Owner::new(Key::generate()));
    world.deployment.set_backup_owner(&world.owner, Some(backup.public_key())).unwrap();
    world.deploy().await.unwrap();
    let appointed = world.deployment.backup.clone();
    let first = std::mem::replace(&mut world.owner, backup);
    world.next().await.unwrap();
    assert_refused(world.deployment.set_backup_owner(&world.owner, None), "only the first owner");

    let backup = std::mem::replace(&mut world.owner, first);
    world.deployment.set_backup_owner(&world.owner, None).unwrap();
    world.next().await.unwrap();
    (world.owner, world.deployment.backup) = (backup, appointed);
    assert_refused(world.next().await, "backup owner from before");
}

#[tokio::test]
async fn versions_rise_and_new_measurements_get_a_new_identity() {
    let mut world = World::new(None).await;
    let first = world.deploy().await.unwrap().authority;
    assert_refused(world.deploy().await, "changed meanwhile");
    assert_refused(
        world.submit(&Deploy { replaces: Some(1), ..world.command() }, &world.owner).await,
        "not above 1",
    );
    assert_eq!(world.next().await.unwrap().authority, first);
    world.deployment.servers.measurements.push(other_code());
    assert_ne!(world.next().await.unwrap().authority, first);
}

#[tokio::test]
async fn an_overlap_keeps_each_code_with_its_own_authority() {
    for is_rolled_back in [false, true] {
        let mut world = World::new(None).await;
        let key_service: Measurement = format!("simulated:{:064}", 9).parse().unwrap();
        world.deployment.servers.measurements.push(key_service.clone());
        let (first, old) = (world.deploy().await.unwrap().authority, world.deployment.clone());
        let overlap = async |world: &World| {
            world.submit(&Deploy { overlap: true, ..world.command() }, &world.owner).await
        };
        world.deployment.version += 1;
        world.deployment.servers.measurements = vec![other_code()];
        assert_refused(overlap(&world).await, "only if measurements are added");
        world.deployment.servers.measurements.extend(old.servers.measurements.clone());
        world.deployment.servers.debug = true;
        assert_refused(overlap(&world).await, "only if measurements are added");
        world.deployment.servers.debug = false;
        let both = overlap(&world).await.unwrap();
        assert!(both.earlier == first && both.authority != first);
        assert_eq!(world.next().await.unwrap().earlier, first);

        let record = world.service.state.read(&old.service).await.unwrap().unwrap().record;
        let issuer = |code| record.authority_for(code).unwrap().certificate();
        assert_eq!(issuer(&old.servers.measurements[0]), &first[..]);
        assert_eq!(issuer(&other_code()), &both.authority[..]);

        world.deployment.version += 1;
        world.deployment.servers.measurements.push(format!("simulated:{:064}", 2).parse().unwrap());
        assert_refused(overlap(&world).await, "overlaps already");
        let (servers, kept) = match is_rolled_back {
            true => (old.servers.clone(), first),
            false => (
                Policy { measurements: vec![key_service, other_code()], ..old.servers },
                both.authority,
            ),
        };
        world.deployment.servers = servers;
        let last = world.deploy().await.unwrap();
        assert!(last.authority == kept && last.earlier.is_empty());
    }
}

#[tokio::test]
async fn keys_go_to_a_successor_only_on_the_owners_word() {
    let (old, new) = (World::new(None).await, World::new(Some(other_code())).await);
    old.deploy().await.unwrap();
    let hand_over = async |signer, policy| -> Result<Envelope<ModelKeys>, Error> {
        let (session, nonce) = old.connect().await;
        let successor = new.connect().await.0.receive(Receive { nonce, kem: Kem::XWing }).await?;
        let approval = HandOver { service: old.deployment.service.clone(), policy, successor };
        session.hand_over(SignedCommand::sign(&approval, signer, &nonce)).await
    };
    assert_refused(hand_over(&new.owner, Policy::only(other_code())).await, "not from an owner");
    assert_refused(hand_over(&old.owner, old.deployment.key_services.clone()).await, "not listed");
    hand_over(&old.owner, Policy::only(other_code())).await.unwrap();
}

#[tokio::test]
async fn a_replica_takes_no_fork_even_if_that_has_more_writes() {
    let mut world = World::new(None).await;
    world.deploy().await.unwrap();
    let head = world.folder.path().join(state::HEAD);
    let before = fs::read(&head).unwrap();
    world.next().await.unwrap();
    fs::write(&head, before).unwrap();
    assert_refused(world.describe().await, "rolled back");

    let witness = std::mem::replace(
        &mut world.service,
        open(None, storage::folder(world.folder.path()).unwrap()).await,
    );
    world.deployment = Deployment {
        service: world.owner.service("other").unwrap(),
        version: 0,
        ..world.deployment
    };
    for _ in 0..3 {
        world.next().await.unwrap();
    }
    world.service = witness;
    assert_refused(world.describe().await, "lacks a change");
}

#[tokio::test]
async fn a_replica_without_its_store_does_not_tell_servers_that_all_is_well() {
    let world = World::new(None).await;
    world.deploy().await.unwrap();
    let watch = async || {
        world
            .connect()
            .await
            .0
            .watch(Watch {
                service: world.deployment.service.clone(),
                version: 1,
                staged: None,
                wait_millis: None,
            })
            .await
    };
    assert_eq!(watch().await.unwrap(), Some(1));
    fs::remove_file(world.folder.path().join(state::HEAD)).unwrap();
    assert_refused(watch().await, "it is gone");
}

/// Two calls in seven fail: one before, and one after it has taken effect.
struct Flaky(Box<dyn Storage>, AtomicUsize);

impl Flaky {
    async fn call<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let (head_lock, failure) =
            (self.1.fetch_add(1, Ordering::Relaxed) % 7, Err(Error::Network("flaky".into())));
        match head_lock {
            0 => failure,
            3 => work.await.and(failure),
            _ => work.await,
        }
    }
}

#[async_trait]
impl Storage for Flaky {
    fn place(&self, name: &str) -> String {
        self.0.place(name)
    }

    async fn get(&self, name: &str, known: Option<&Tag>) -> Result<Fetched, Error> {
        self.call(self.0.get(name, known)).await
    }

    async fn put(
        &self,
        name: &str,
        bytes: &[u8],
        condition: Condition,
    ) -> Result<Option<Tag>, Error> {
        self.call(self.0.put(name, bytes, condition)).await
    }

    async fn delete(&self, name: &str) -> Result<(), Error> {
        self.call(self.0.delete(name)).await
    }

    async fn list(&self) -> Result<Vec<String>, Error> {
        self.call(self.0.list()).await
    }
}

#[tokio::test]
async fn a_write_whose_answer_is_lost_counts_once() {
    for phase in 0..7 {
        let (mut world, folder) = (World::new(None).await, TempDir::new().unwrap());
        world.service =
            open(None, Box::new(Flaky(storage::folder(folder.path()).unwrap(), phase.into())))
                .await;
        world.deployment.version = 0;
        for _ in 0..4 {
            world.next().await.unwrap();
        }
        assert_eq!(
            world.describe().await.unwrap().unwrap().deployment.open().unwrap(),
            world.deployment
        );
        assert_eq!(world.service.state.snapshot().index.generation, 4);
        assert_eq!(
            fs::read_dir(folder.path()).unwrap().count(),
            3 + 4,
            "the head, the sealed key, a record, and the history"
        );
    }
}
