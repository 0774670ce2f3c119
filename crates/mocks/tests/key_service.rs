//! Replicas, an owner and a server, on each real back end.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use cloister_attest::intel::Status;
use cloister_attest::snp::Product;
use cloister_attest::{Floor, Platform, Policy};
use cloister_keys::{KeyService, Replica, storage};
use cloister_mocks::{
    ADVISORY, CLOUDS, Guest, HARDWARE, PATCHED, Vendors, assert_refused, level, loopback,
};
use cloister_net::Endpoint;
use cloister_protocol::{
    AttestedKeyService, Change, DeployedModel, Deployment, Error, ExpectedKeyService, KeyServiceId,
    Lease, Owner, ServiceId,
};
use cloister_vault::{Digest, FileKey, Key, Kind, Reader};
use tempfile::TempDir;
use tokio::task::JoinHandle;

/// Of the one model.
static KEY: LazyLock<FileKey> = LazyLock::new(|| {
    let (key, path) = (Key::generate(), "m".as_ref());
    let file = cloister_vault::seal(path, &key, Kind::Model, &[]).unwrap();
    Reader::of(Box::new(file), path, &key, Kind::Model).unwrap().0.file_key()
});

struct World {
    vendors: Arc<Vendors>,
    platform: Platform,
    store: TempDir,
    policy: Policy,
}

struct Running {
    url: Endpoint,
    id: KeyServiceId,
    task: JoinHandle<Infallible>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl World {
    async fn new(platform: Platform) -> Self {
        let vendors = Vendors::start().await;
        Self { policy: vendors.policy(platform), vendors, platform, store: TempDir::new().unwrap() }
    }

    async fn replica(&self, guest: Guest, peers: &[&Running]) -> Result<Running, Error> {
        let service = KeyService::open(Replica {
            owners: Vec::new(),
            prover: self.vendors.prover(self.platform, guest).await,
            storage: storage::folder(self.store.path())?,
            peers: peers.iter().map(|peer| peer.url.clone()).collect(),
            policy: Some(self.policy.clone()),
        });
        let (service, listener) = (service.await?, loopback().await);
        Ok(Running {
            url: listener.address.parse().unwrap(),
            id: service.id(),
            task: tokio::spawn(service.serve(listener)),
        })
    }

    async fn attest(
        &self,
        replica: &Running,
        policy: &Policy,
    ) -> Result<AttestedKeyService, Error> {
        AttestedKeyService::connect(
            &replica.url,
            ExpectedKeyService { policy, identity: Some(replica.id) },
            &self.vendors.context(),
        )
        .await
    }

    async fn rules_for_joining(&self, replica: &Running, policy: &Policy) -> Policy {
        self.attest(replica, policy).await.unwrap().join_policy().with_floor(Floor::default())
    }

    /// Moves the vendors' collateral and the hosts' clocks.
    fn go_back(&self, days: u32) {
        let mut behavior = self.vendors.behavior();
        (behavior.age_in_days, behavior.days_back) = (days, days);
    }

    /// As an owner's command does before it deploys.
    async fn raise_floor(&self, replica: &Running) -> Result<AttestedKeyService, Error> {
        let keys = self.attest(replica, &self.policy).await?;
        keys.with_current_floor(&self.policy, &self.vendors.context()).await
    }

    async fn deploy(&self, replica: &Running) -> ServiceId {
        let owner = Owner::new(Key::generate());
        let models = vec![DeployedModel { name: "m".into(), version: 1, digest: [3; 32] }];
        let deployment =
            &Deployment { models, ..Deployment::new(owner.service("s").unwrap(), &self.policy) };
        let change = Change {
            forget: false,
            deployment,
            replaces: None,
            keys: &[(Digest([3; 32]), KEY.clone())],
            identity: cloister_protocol::IdentityChange::Usual,
        };
        self.attest(replica, &self.policy)
            .await
            .unwrap()
            .deploy(&owner, change)
            .await
            .unwrap()
            .deployment
            .service
    }

    async fn key(
        &self,
        replica: &Running,
        service: &ServiceId,
        guest: Guest,
    ) -> Result<[u8; 32], Error> {
        let prover = self.vendors.prover(self.platform, guest).await;
        Ok(*Lease::take(replica.url.clone(), service.clone(), prover.into(), None).await?.1.keys[0]
            .expose())
    }
}

fn key() -> [u8; 32] {
    *KEY.as_key().expose()
}

fn on_chip(chip: u8) -> Guest {
    Guest { chip, ..Guest::default() }
}

#[tokio::test]
async fn a_replica_joins_by_attestation_and_seals_where_it_can() {
    for platform in HARDWARE.into_iter().chain(CLOUDS) {
        let world = World::new(platform).await;
        let first = world.replica(on_chip(1), &[]).await.unwrap();
        let service = world.deploy(&first).await;
        assert_refused(world.replica(on_chip(2), &[]).await, "no peer gave it");
        let second = world.replica(on_chip(2), &[&first]).await.unwrap();
        assert_eq!(
            (second.id, world.key(&second, &service, on_chip(3)).await.unwrap()),
            (first.id, key())
        );

        for (guest, causes) in [
            (Guest { code: 2, ..on_chip(3) }, ["another measurement", "not listed"]),
            (
                Guest { debug: true, ..on_chip(3) },
                [
                    if platform == Platform::Nitro { "another measurement" } else { "debug" },
                    "debug",
                ],
            ),
        ] {
            // An EC2 instance has no debug mode.
            if platform == Platform::Aws && guest.debug {
                continue;
            }
            assert_refused(world.replica(guest, &[&first]).await, causes[0]);
            assert_refused(world.key(&first, &service, guest).await, causes[1]);
        }

        drop((first, second));
        let again = world.replica(on_chip(2), &[]).await;
        match platform {
            Platform::Sgx | Platform::Snp => {
                assert_eq!(world.key(&again.unwrap(), &service, on_chip(3)).await.unwrap(), key())
            }
            _ => assert_refused(again, "deploy again"),
        }
    }
}

#[tokio::test]
async fn the_policy_for_joining_is_attested_and_only_tightens() {
    for platform in [Platform::Sgx, Platform::Tdx, Platform::Snp] {
        let (mut world, old) =
            (World::new(platform).await, Guest { firmware: PATCHED - 1, ..on_chip(2) });
        let strict = world.policy.clone();
        world.policy.intel.statuses.insert(Status::OutOfDate);
        world.policy.intel.advisories.insert(ADVISORY.to_owned().try_into().unwrap());
        world.policy.snp.min_tcb.insert(Product::Genoa, level(old.firmware));
        let loose = world.policy.clone();
        let first = world.replica(on_chip(1), &[]).await.unwrap();
        let (weak, service) =
            (world.replica(old, &[&first]).await.unwrap(), world.deploy(&first).await);
        // The one that answers is up to date, but the key is on a machine that is not.
        assert_refused(world.attest(&first, &strict).await, "replicas that may join");

        world.policy = strict.clone();
        let tightener = world.replica(on_chip(3), &[&first]).await.unwrap();
        assert_eq!(tightener.id, first.id);
        assert_eq!(world.rules_for_joining(&tightener, &strict).await, strict);
        assert_eq!(world.key(&tightener, &service, on_chip(4)).await.unwrap(), key());
        assert_refused(world.key(&weak, &service, on_chip(4)).await, "refuses this replica");

        world.policy = loose;
        assert_refused(world.replica(old, &[&tightener]).await, "refuses this replica");
        let late = world.replica(on_chip(5), &[&tightener]).await.unwrap();
        assert_eq!(world.rules_for_joining(&late, &strict).await, strict);
    }
}

#[tokio::test]
async fn a_sealed_key_outlives_an_update_of_the_firmware() {
    let (world, updated) =
        (World::new(Platform::Snp).await, Guest { firmware: PATCHED + 1, ..on_chip(1) });
    let id = world.replica(on_chip(1), &[]).await.unwrap().id;
    assert_eq!(world.replica(updated, &[]).await.unwrap().id, id);
    // It is sealed anew, so going back to the older firmware does not open it.
    assert_refused(world.replica(on_chip(1), &[]).await, "not sealed for this replica");
}

#[tokio::test]
async fn a_clock_that_is_turned_back_gets_no_key_onto_a_revoked_machine() {
    for platform in [Platform::Sgx, Platform::Tdx, Platform::Snp] {
        let world = World::new(platform).await;
        let first = world.replica(on_chip(1), &[]).await.unwrap();
        let service = world.deploy(&first).await;
        // The oldest collateral that an honest host can have.
        world.vendors.behavior().age_in_days = 29;
        assert_eq!(world.key(&first, &service, on_chip(2)).await.unwrap(), key());

        world.go_back(70);
        let mut prover = world.vendors.prover(platform, on_chip(2)).await;
        prover.context.clock = Arc::new(SystemTime::now);
        assert_refused(
            Lease::take(first.url.clone(), service, prover.into(), None).await,
            "too old",
        );
        assert_refused(world.replica(on_chip(2), &[&first]).await, "too old");
    }
}

#[tokio::test]
async fn an_owner_has_the_floor_raised_under_a_new_storage_key() {
    for platform in [Platform::Sgx, Platform::Snp] {
        let world = World::new(platform).await;
        world.go_back(120);
        let first = world.replica(on_chip(1), &[]).await.unwrap();
        let service = world.deploy(&first).await;
        let mut keys = world.raise_floor(&first).await.unwrap();
        let (authority, mut floor) =
            (keys.describe(&service).await.unwrap().unwrap().authority, keys.join_policy().floor());
        drop(first);

        world.vendors.behavior().recoveries = 1;
        // The new evaluation counts only once every honest host has it.
        for (days_ago, rises, evaluation) in [(120, false, 17), (70, true, 17), (0, true, 18)] {
            world.go_back(days_ago);
            let replica = world.replica(on_chip(1), &[]).await.unwrap();
            let mut keys = world.raise_floor(&replica).await.unwrap();
            let before = std::mem::replace(&mut floor, keys.join_policy().floor());
            assert_eq!(floor.day > before.day, rises);
            assert_eq!(floor.evaluation, if platform == Platform::Sgx { evaluation } else { 0 });
            assert_eq!(keys.describe(&service).await.unwrap().unwrap().authority, authority);
            assert_eq!(world.key(&replica, &service, on_chip(2)).await.unwrap(), key());
        }
        world.go_back(70);
        assert_refused(world.replica(on_chip(1), &[]).await, "too old");
    }
}

#[tokio::test]
async fn a_key_service_that_keeps_an_old_floor_gets_no_key() {
    let world = World::new(Platform::Sgx).await;
    world.go_back(120);
    drop(world.replica(on_chip(1), &[]).await.unwrap());
    world.go_back(0);
    let replica = world.replica(on_chip(1), &[]).await.unwrap();
    let keys = world.attest(&replica, &world.policy).await.unwrap();
    let mut owners = world.vendors.context();
    owners.clock = Arc::new(SystemTime::now);
    world.vendors.behavior().days_back = 120;
    assert_refused(
        keys.with_current_floor(&world.policy, &owners).await,
        "did not raise its floor",
    );
}
