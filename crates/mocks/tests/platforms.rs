//! From each device, through the collateral service, to the verifier's verdict.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cloister_attest::cca::Hex;
use cloister_attest::intel::Status;
use cloister_attest::{
    Binding, Evidence, Measurement, Platform, Policy, Refusal, Role, Roots, Time, Verified,
    Verifier,
};
use cloister_fleet::collateral::{Fetcher, Sources};
use cloister_mocks::devices::{Configfs, DevAttestation, Machine};
use cloister_mocks::{ADVISORY, Guest, HARDWARE, PATCHED, QUOTE_DELAY, Vendors, assert_refused};
use cloister_platform::gramine::Gramine;
use cloister_platform::tdx::Tdx;
use cloister_platform::{Enclave, FirmwareVersion};
use futures_util::future::join_all;

const BINDING: Binding =
    Binding { role: Role::ModelServer, key: b"key", statement: b"", nonce: &[1; 32] };
const RATED: [Platform; 3] = [Platform::Sgx, Platform::Tdx, Platform::Snp];

async fn evidence(vendors: &Arc<Vendors>, platform: Platform, guest: Guest) -> Evidence {
    let mut evidence = vendors.enclave(platform, guest).evidence(&BINDING.report_data()).unwrap();
    let files = Fetcher::new(vendors.sources()).unwrap().files(&evidence).await.unwrap();
    evidence.collateral.extend(files);
    evidence
}

async fn verdict(
    vendors: &Arc<Vendors>,
    guest: Guest,
    policy: &Policy,
) -> Result<Verified, Refusal> {
    let evidence = evidence(vendors, policy.measurements[0].platform(), guest).await;
    vendors.context().verifier().verify(&evidence, policy, &BINDING)
}

#[tokio::test]
async fn a_pinned_configuration_refuses_the_same_vm_with_other_containers() {
    let vendors = Vendors::start().await;
    let guest = |config| Guest { config, ..Guest::default() };
    for (platform, len) in [(Platform::Snp, 32), (Platform::Tdx, 48), (Platform::Cca, 64)] {
        let bare = vendors.policy(platform);
        let written = bare.measurements[0].to_string();
        let code = written.strip_suffix(&format!("+{}", "00".repeat(len))).unwrap();
        let pin = format!("{code}+{}", "07".repeat(len));
        let pinned = Policy { measurements: vec![pin.parse().unwrap()], ..bare.clone() };
        let verified = verdict(&vendors, guest(7), &pinned).await.unwrap();
        assert_eq!(verified.measurement().to_string(), pin);
        for (other, policy) in [(0, &pinned), (8, &pinned), (7, &bare)] {
            assert_refused(verdict(&vendors, guest(other), policy).await, "this launch data");
        }
        assert!(!pinned.is_within(&bare) && !bare.is_within(&pinned));
        assert_refused(code.parse::<Measurement>(), "must end in +HEX");
        assert_eq!(Measurement::from_stored(code).unwrap(), bare.measurements[0]);
        for wrong in ["", "07"] {
            assert_refused(format!("{code}+{wrong}").parse::<Measurement>(), "after the +");
        }
    }
}

#[tokio::test]
async fn code_passes_only_in_the_role_that_it_is_listed_for() {
    let vendors = Vendors::start().await;
    let (usual, evidence) = (
        vendors.policy(Platform::Nitro),
        evidence(&vendors, Platform::Nitro, Guest::default()).await,
    );
    for role in ["keys", "serve", "train", "job"] {
        let listed = format!("{role}={}", usual.measurements[0]).parse().unwrap();
        let policy = Policy { measurements: vec![listed], ..usual.clone() };
        let verdict = vendors.context().verifier().verify(&evidence, &policy, &BINDING);
        assert_eq!(verdict.is_ok(), role == "serve");
    }
}

#[tokio::test]
async fn only_the_listed_code_passes_and_only_for_its_binding() {
    let (vendors, usual) = (Vendors::start().await, Guest::default());
    for platform in HARDWARE {
        let policy = vendors.policy(platform);
        assert_eq!(
            verdict(&vendors, usual, &policy).await.unwrap().measurement(),
            &policy.measurements[0]
        );
        let cause = if platform == Platform::Tdx { "differs in RTMR2" } else { "not listed" };
        assert_refused(verdict(&vendors, Guest { code: 2, ..usual }, &policy).await, cause);
        assert_refused(
            verdict(&vendors, Guest { debug: true, ..usual }, &policy).await,
            "debug enclave",
        );

        let (evidence, context) = (evidence(&vendors, platform, usual).await, vendors.context());
        let others = [
            Binding { role: Role::Replica, ..BINDING },
            Binding { key: b"other", ..BINDING },
            Binding { key: b"", statement: b"key", ..BINDING },
            Binding { nonce: &[2; 32], ..BINDING },
        ];
        for other in others {
            assert_refused(
                context.verifier().verify(&evidence, &policy, &other),
                "replayed or relayed",
            );
        }
        let real = Verifier { roots: &Roots::default(), ..context.verifier() };
        let cause = if platform == Platform::Cca { "no certificate" } else { "'s root" };
        assert_refused(real.appraise(&evidence, None), cause);
    }
}

#[tokio::test]
async fn a_realm_passes_only_on_a_named_machine_with_named_firmware() {
    let (vendors, usual) = (Vendors::start().await, Guest::default());
    let policy = vendors.policy(Platform::Cca);
    let old = Guest { firmware: PATCHED - 1, ..usual };
    assert_refused(verdict(&vendors, old, &policy).await, "firmware is not listed");

    let (mut fewer, mut other) = (policy.clone(), policy.clone());
    let own = *policy.cca.keys.keys().nth(usual.chip.into()).unwrap();
    fewer.cca.keys.remove(&own);
    other.cca.keys.insert(own, policy.cca.keys.values().last().unwrap().clone());
    assert_refused(verdict(&vendors, usual, &fewer).await, "machine is not listed");
    assert_refused(verdict(&vendors, usual, &other).await, "platform's signature");
    assert!(fewer.is_within(&policy) && !policy.is_within(&fewer) && !other.is_within(&policy));
    let mut lax = policy.clone();
    lax.cca.firmware.insert(Hex([0; 32]));
    assert!(policy.is_within(&lax) && !lax.is_within(&policy));
}

#[tokio::test]
async fn a_realms_refusals_say_what_is_wrong_with_its_token_or_its_key() {
    let vendors = Vendors::start().await;
    let (context, policy) = (vendors.context(), vendors.policy(Platform::Cca));
    let (verifier, good) =
        (context.verifier(), evidence(&vendors, Platform::Cca, Guest::default()).await);
    let later = [&[0xd9, 0x03, 0x8b], &good.report[3..]].concat();
    for (report, cause) in [(later, "RMM 2.0"), (vec![0x80; 40_000], "32768 is the most")] {
        assert_refused(verifier.appraise(&Evidence::new(Platform::Cca, report), None), cause);
    }
    for file in ["-----BEGIN PUBLIC KEY-----", "[]"] {
        assert_refused(verifier.appraise(&good.clone().with([file]), None), "has no key for");
    }
    let other = format!(r#"{{"x": "{0}", "y": "{0}"}}"#, "A".repeat(43));
    let appraised = verifier.appraise(&good.clone().with([other]), Some(&policy)).unwrap();
    assert!(appraised.claims.details["platform_key"].is_null());

    // Veraison's second test key.
    let published = "0402d21fe718800f0297adf07cf843f2b0be7318d0067b5e663f56ddf6fef63dc5\
                     e072feb9337c184a6af07b8015f6d649e48e249c51075489f7a406aade2680b2";
    let mut lax = policy.clone();
    lax.cca.keys.values_mut().for_each(|key| *key = published.to_string().try_into().unwrap());
    let refusal = verifier.appraise(&good, Some(&lax)).unwrap_err();
    assert!(refusal.checks().to_string().contains("FAIL secrecy of the platform key"));
}

#[tokio::test]
async fn a_clock_may_lag_by_minutes_and_no_more() {
    let vendors = Vendors::start().await;
    let (evidence, roots) =
        (evidence(&vendors, Platform::Nitro, Guest::default()).await, vendors.context().roots);
    let at = |now| Verifier { roots: &roots, now: Time(now) };
    let mut earliest = Time::from(SystemTime::now()).0;
    for step in (0..30).rev().map(|power| 1 << power) {
        earliest -= step * u64::from(at(earliest - step).appraise(&evidence, None).is_ok());
    }
    at(earliest - 300).verify(&evidence, &vendors.policy(Platform::Nitro), &BINDING).unwrap();
    assert_refused(
        at(earliest - 301).verify(&evidence, &vendors.policy(Platform::Nitro), &BINDING),
        "dates of",
    );
}

#[tokio::test]
async fn old_firmware_passes_only_as_a_named_exception() {
    let (vendors, old) =
        (Vendors::start().await, Guest { firmware: PATCHED - 1, ..Guest::default() });
    for platform in [Platform::Sgx, Platform::Tdx] {
        let mut policy = vendors.policy(platform);
        assert_refused(verdict(&vendors, old, &policy).await, "found OutOfDate");
        policy.intel.statuses.insert(Status::OutOfDate);
        assert_refused(verdict(&vendors, old, &policy).await, ADVISORY);
        policy.intel.advisories.insert(ADVISORY.to_owned().try_into().unwrap());
        verdict(&vendors, old, &policy).await.unwrap();
        assert_refused(verdict(&vendors, Guest { firmware: 0, ..old }, &policy).await, "revoked");
        policy.intel.min_evaluation = 18;
        assert_refused(verdict(&vendors, old, &policy).await, "expected 18 or higher; found 17");
    }
    let mut policy = vendors.policy(Platform::Snp);
    assert_refused(verdict(&vendors, old, &policy).await, "too old");
    verdict(&vendors, Guest { has_vlek: true, ..Guest::default() }, &policy).await.unwrap();
    policy.snp.min_tcb.clear();
    assert_refused(verdict(&vendors, Guest::default(), &policy).await, "no minimum is set");
}

#[tokio::test]
async fn revoked_expired_and_aged_collateral_is_refused() {
    let (vendors, guest) = (Vendors::start().await, Guest::default());
    let week_ago = Time::from(SystemTime::now() - Duration::from_secs(7 * 24 * 60 * 60));
    for platform in RATED {
        let oldest_collateral = week_ago.to_string()[..10].parse().ok();
        let policy = Policy { oldest_collateral, ..vendors.policy(platform) };
        for (age, cause) in [(31, "expired"), (9, "too old")] {
            vendors.behavior().age_in_days = age;
            assert_refused(verdict(&vendors, guest, &policy).await, cause);
        }
        vendors.behavior().age_in_days = 5;
        verdict(&vendors, guest, &policy).await.unwrap();
        vendors.behavior().revokes = true;
        assert_refused(verdict(&vendors, guest, &policy).await, "has revoked");
        vendors.behavior().revokes = false;
    }
    // Leaving the list out is no way round a revocation.
    let mut evidence = evidence(&vendors, Platform::Snp, guest).await;
    evidence.collateral.pop();
    let policy = vendors.policy(Platform::Snp);
    assert_refused(
        vendors.context().verifier().appraise(&evidence, Some(&policy)),
        "list is missing",
    );
}

#[tokio::test]
async fn collateral_is_kept_refreshed_and_outlasts_a_vendors_outage() {
    let (vendors, cache) = (Vendors::start().await, tempfile::tempdir().unwrap());
    let fetcher = |refresh| {
        Fetcher::new(Sources { cache: Some(cache.path().into()), refresh, ..vendors.sources() })
            .unwrap()
    };
    for platform in RATED {
        *vendors.behavior() = Default::default();
        let evidence = vendors.enclave(platform, Guest::default()).evidence(&[0; 64]).unwrap();
        vendors.behavior().is_down = true;
        assert_refused(fetcher(Duration::ZERO).files(&evidence).await, "503");

        *vendors.behavior() = cloister_mocks::Behavior { is_pccs: true, ..Default::default() };
        let patient = fetcher(Duration::from_secs(1000));
        let (first, requests) =
            (patient.files(&evidence).await.unwrap(), vendors.behavior().requests);
        assert_eq!(patient.files(&evidence).await.unwrap(), first);
        assert_eq!(vendors.behavior().requests, requests);

        let eager = fetcher(Duration::ZERO);
        let second = eager.files(&evidence).await.unwrap();
        assert_ne!(second, first);
        vendors.behavior().is_garbled = true;
        assert_eq!(eager.files(&evidence).await.unwrap(), second);
        vendors.behavior().is_down = true;
        assert_eq!(fetcher(Duration::ZERO).files(&evidence).await.unwrap(), second);
    }
}

#[tokio::test]
async fn a_sealing_key_is_one_codes_on_one_chip() {
    let (vendors, usual) = (Vendors::start().await, Guest::default());
    let key = |platform, guest, generation: Option<FirmwareVersion>| {
        let enclave = vendors.enclave(platform, guest);
        let sealer = enclave.sealer()?;
        Some(*sealer.key(generation.unwrap_or(sealer.generation().unwrap())).ok()?.expose())
    };
    let (older, newer) =
        (Guest { firmware: PATCHED - 1, ..usual }, Guest { firmware: PATCHED + 1, ..usual });
    for platform in [Platform::Sgx, Platform::Snp] {
        let own = key(platform, usual, None).unwrap();
        assert_eq!(key(platform, usual, None), Some(own));
        for other in [
            Guest { code: 2, ..usual },
            Guest { chip: 2, ..usual },
            Guest { debug: true, ..usual },
            older,
        ] {
            assert_ne!(key(platform, other, None).unwrap(), own);
        }
    }
    let generation = vendors.enclave(Platform::Snp, usual).sealer().unwrap().generation().ok();
    assert_eq!(key(Platform::Snp, newer, generation), key(Platform::Snp, usual, None));
    assert_eq!(key(Platform::Snp, older, generation), None);
    assert_eq!(
        [Platform::Tdx, Platform::Nitro].map(|platform| key(platform, usual, None)),
        [None; 2]
    );
}

#[tokio::test]
async fn the_devices_own_pitfalls() {
    let machine = Machine { vendors: Vendors::start().await, guest: Guest::default() };
    let mut direct = DevAttestation::new(machine.clone());
    direct.kind = "none";
    assert_refused(Gramine::open(direct), "must be \"dcap\"");
    let mut keyless = DevAttestation::new(machine.clone());
    keyless.key_len = 0;
    let gramine = Gramine::open(keyless).unwrap();
    assert_refused(gramine.sealer().unwrap().key(FirmwareVersion::default()), "0 bytes");
    std::thread::scope(|threads| {
        for (own, gramine) in (0..8).map(|number| ([number; 64], &gramine)) {
            threads.spawn(move || {
                (0..10)
                    .for_each(|_| assert_eq!(gramine.evidence(&own).unwrap().report[368..432], own))
            });
        }
    });

    assert_refused(Tdx::open(Configfs::new(machine.clone(), Platform::Snp)), "come from sev_guest");
    let mut raced = Configfs::new(machine, Platform::Tdx);
    raced.is_raced = true;
    assert_refused(Tdx::open(raced.clone()).unwrap().evidence(&[0; 64]), "another process");
    assert!(raced.entries.lock().unwrap().is_empty());
}

#[tokio::test]
async fn one_quote_answers_all_who_wait() {
    let vendors = Vendors::start().await;
    let policy = vendors.policy(Platform::Tdx);
    let prover =
        vendors.prover(Platform::Tdx, Guest { quote_delay: QUOTE_DELAY, ..Guest::default() }).await;
    let nonces = Vec::from_iter((0..300_u16).map(|number| [number.to_le_bytes(); 16].concat()));
    let bindings = Vec::from_iter(
        nonces.iter().map(|it| Binding { nonce: it[..].try_into().unwrap(), ..BINDING }),
    );
    vendors.behavior().quotes = 0;
    // The first caller gives up while its quote is being made.
    let impatient = tokio::time::timeout(Duration::from_millis(1), prover.evidence([9; 64]));
    let patient = join_all(bindings.iter().map(|binding| prover.evidence(binding.report_data())));
    let (gave_up, answers) = tokio::join!(biased; impatient, patient);
    assert!(gave_up.is_err());
    assert_eq!(vendors.behavior().quotes, 3);

    let (context, answers) =
        (vendors.context(), Vec::from_iter(answers.into_iter().map(Result::unwrap)));
    let verify =
        |evidence: &Evidence, binding| context.verifier().verify(evidence, &policy, binding);
    for number in [0, 255, 256, 299] {
        verify(&answers[number], &bindings[number]).unwrap();
    }
    assert_refused(verify(&answers[0], &bindings[299]), "replayed");
    let mut grown = answers[0].clone();
    grown.batch[1] = bindings[299].report_data().to_vec().into();
    assert_refused(verify(&grown, &bindings[299]), "replayed");
}

#[tokio::test]
async fn a_vendor_is_asked_no_more_often_than_it_allows() {
    let vendors = Vendors::start().await;
    let fetcher = Fetcher::new(vendors.sources()).unwrap();
    let fetch = async |chip| {
        let enclave = vendors.enclave(Platform::Snp, Guest { chip, ..Guest::default() });
        fetcher.files(&enclave.evidence(&[0; 64]).unwrap()).await
    };
    vendors.behavior().throttled = (1, 1);
    fetch(1).await.unwrap();
    assert_eq!(vendors.behavior().requests, 4);
    // The second chip shares the first one's chain and revocation list.
    fetch(2).await.unwrap();
    assert_eq!(vendors.behavior().requests, 5);
    vendors.behavior().throttled = (1, 600);
    for chip in [3, 4] {
        assert_refused(fetch(chip).await, "throttling");
    }
    assert_eq!(vendors.behavior().requests, 6);
}

#[tokio::test]
async fn a_nitro_enclave_learns_the_hypervisors_time() {
    let (vendors, before) = (Vendors::start().await, SystemTime::now() - Duration::from_millis(1));
    let time = vendors.enclave(Platform::Nitro, Guest::default()).time().unwrap();
    assert!((before..=SystemTime::now()).contains(&time));
}
