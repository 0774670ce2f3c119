//! Replicas, an owner and a server, on each real back end.

use std::convert::Infallible;
use std::sync::Arc;

use cloister_attest::intel::Status;
use cloister_attest::snp::Product;
use cloister_attest::{Platform, Policy};
use cloister_keys::https::Endpoint;
use cloister_keys::{
    Attested, Change, DeployedModel, Deployment, Error, Expectation, KeyService, KeyServiceId,
    Lease, Owner, Replica, ServiceId, storage,
};
use cloister_mocks::{
    ADVISORY, Guest, HARDWARE, PATCHED, Vendors, assert_refused, level, loopback,
};
use cloister_vault::{Digest, Key};
use tempfile::TempDir;
use tokio::task::JoinHandle;

const KEY: [u8; 32] = [9; 32];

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

    async fn attest(&self, replica: &Running, policy: &Policy) -> Result<Attested, Error> {
        Attested::connect(
            &replica.url,
            Expectation { policy, identity: Some(replica.id) },
            &self.vendors.surroundings(),
        )
        .await
    }

    async fn deploy(&self, replica: &Running) -> ServiceId {
        let owner = Owner::new(Key::generate());
        let models = vec![DeployedModel { name: "m".into(), version: 1, digest: [3; 32] }];
        let deployment =
            &Deployment { models, ..Deployment::new(owner.service("s").unwrap(), &self.policy) };
        let change = Change {
            deployment,
            replaces: None,
            keys: &[(Digest([3; 32]), Key::from_bytes(KEY))],
            identity: cloister_keys::Identity::Usual,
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
        Ok(*Lease::take(replica.url.clone(), service.clone(), prover).await?.1.keys[0].expose())
    }
}

fn on_chip(chip: u8) -> Guest {
    Guest { chip, ..Guest::default() }
}

#[tokio::test]
async fn a_replica_joins_by_attestation_and_seals_where_it_can() {
    for platform in HARDWARE {
        let world = World::new(platform).await;
        let first = world.replica(on_chip(1), &[]).await.unwrap();
        let service = world.deploy(&first).await;
        assert_refused(world.replica(on_chip(2), &[]).await, "no peer gave it");
        let second = world.replica(on_chip(2), &[&first]).await.unwrap();
        assert_eq!(
            (second.id, world.key(&second, &service, on_chip(3)).await.unwrap()),
            (first.id, KEY)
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
            assert_refused(world.replica(guest, &[&first]).await, causes[0]);
            assert_refused(world.key(&first, &service, guest).await, causes[1]);
        }

        drop((first, second));
        let again = world.replica(on_chip(2), &[]).await;
        match platform {
            Platform::Sgx | Platform::Snp => {
                assert_eq!(world.key(&again.unwrap(), &service, on_chip(3)).await.unwrap(), KEY)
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
        assert_eq!(world.attest(&tightener, &strict).await.unwrap().join_policy(), &strict);
        assert_eq!(world.key(&tightener, &service, on_chip(4)).await.unwrap(), KEY);
        assert_refused(world.key(&weak, &service, on_chip(4)).await, "refuses this replica");

        world.policy = loose;
        assert_refused(world.replica(old, &[&tightener]).await, "refuses this replica");
        let late = world.replica(on_chip(5), &[&tightener]).await.unwrap();
        assert_eq!(world.attest(&late, &strict).await.unwrap().join_policy(), &strict);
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
