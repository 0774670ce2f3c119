use cloister_attest::Policy;
use cloister_platform::simulated::Simulated;
use cloister_vault::Key;

use super::*;
use crate::{AttestationContext, DeployedModel, Deployment, Owner, Prover, Signer};

fn longest() -> Entry {
    let call = Call {
        id: [1; 16],
        caller: CallerId::Client("c".repeat(63)),
        credential: Some([2; 8].into()),
        deployment: u64::MAX,
        model: Some("m".repeat(MAX_MODEL_NAME_BYTES)),
        version: Some(u64::MAX),
        identity: Some([3; 32].into()),
        outcome: Outcome::Unauthorized,
    };
    Entry { time: u64::MAX, event: Event::Call(call) }
}

/// A segment with the longest entry and the shortest, for an owner and a backup owner.
async fn segment() -> (Vec<u8>, [Entry; 2], [Owner; 2]) {
    let enclave = Arc::new(Simulated::new(None));
    let prover = Prover::new(enclave, AttestationContext::default(), None).unwrap();
    let owners = [(); 2].map(|()| Owner::new(Key::generate()));
    let policy = Policy::only(prover.measurement().clone());
    let mut deployment = Deployment::new(owners[0].service("s").unwrap(), &policy);
    deployment.models.push(DeployedModel { name: "m".into(), version: 1, digest: [0; 32] });
    deployment.set_backup_owner(&owners[0], Some(owners[1].public_key())).unwrap();
    let signer = Arc::new(Signer::generate());
    let attested = signer.attest(&prover, deployment.sign(&owners[0]).unwrap()).await.unwrap();
    let (mut writer, header) =
        LogWriter::begin(None, (signer, attested.into()), &deployment, Time(0));
    let entries = [longest(), Entry { time: 0, event: Event::Stopped }];
    let records = writer.append(entries.iter());
    assert_eq!(records.bytes.len(), 2 * RECORD_BYTES);
    ([header.bytes, records.bytes].concat(), entries, owners)
}

#[tokio::test]
async fn each_owner_and_nobody_else_reads_the_entries() {
    let (bytes, entries, owners) = segment().await;
    let segment = Segment::open(&bytes).unwrap();
    let read = |owner| Vec::from_iter(segment.records(owner).map(|it| it.unwrap().entry));
    for owner in &owners {
        assert_eq!(read(owner), entries.clone().map(Some));
    }
    assert_eq!(read(&Owner::new(Key::generate())), [None, None]);
}

#[tokio::test]
async fn no_byte_can_change() {
    let (bytes, _, [owner, _]) = segment().await;
    let is_sound = |bytes: &[u8]| {
        Segment::open(bytes).is_ok_and(|segment| {
            segment.records(&owner).all(|record| record.is_some_and(|it| it.is_linked))
        })
    };
    assert!(is_sound(&bytes));
    for position in 0..bytes.len() {
        let mut changed = bytes.clone();
        changed[position] ^= 1 << (position % 8);
        assert!(!is_sound(&changed), "{position}");
    }
}
