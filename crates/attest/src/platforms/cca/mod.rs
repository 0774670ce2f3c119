//! Arm's Confidential Compute Architecture: a realm's token, bound to its platform's.
//!
//! ```text
//! trust file ──▶ platform key ── signs ──▶ platform token ── has the hash of ──▶ realm key
//!                                          firmware, lifecycle                    │ signs
//!                                                      measurements, challenge ◀──┘
//! ```
//!
//! No certificate leads to a platform's key, so the policy must name it.

mod key;
mod rules;
mod token;

use std::sync::Arc;

use ring::digest::{SHA256, SHA384, SHA512, digest};
use serde_json::json;

pub use self::key::PlatformKey;
pub use self::rules::{Hex, Rules};
use self::token::{Signed, Token};
use crate::claims::details;
use crate::tee::{MeasurementSyntax, Tee, Vendor};
use crate::verifier::{DAMAGED, FORGED};
use crate::{Checks, Claims, Evidence, Measurement, Platform, Policy, Tcb, Verifier};

pub(super) static CCA: Tee = Tee {
    name: "cca",
    title: "Arm CCA",
    vendor: &ARM,
    also_trusted: Some("whoever has told you the platform's key, which no certificate vouches for"),
    measurement: MeasurementSyntax {
        registers: &["RIM", "REM0", "REM1", "REM2", "REM3"],
        register_len: 32,
        launch_data: Some(("personalization value", 64)),
    },
    report_data_len: 64,
    assemble: None,
    stated_measurement: |bytes| Ok(measurement(&Token::parse(bytes)?)),
    collateral_id: None,
    verify,
};

static ARM: Vendor = Vendor {
    name: "Arm",
    roots: &[],
    check_covers: |policy, other, checks| policy.cca.check_covers(&other.cca, checks),
};

/// The high bytes of the platform's lifecycle.
const SECURED: u16 = 0x30;
const DEBUGGING: [u16; 2] = [0x40, 0x50];

const NO_KEY: &str = "no certificate vouches for a CCA platform; name its key under [cca.keys] in \
                      a trust file, or give it as a JWK with --collateral";
const UNUSABLE_KEY: &str = "the collateral has no key for this machine; give a JWK on P-256 or \
                            P-384, or a list of Veraison's trust anchors that has this instance";

/// A platform's token, which counts only under a key that a policy names.
#[derive(Debug)]
struct CcaTcb {
    signed: Signed,
    instance: Hex<33>,
    firmware: Hex<32>,
}

impl Tcb for CcaTcb {
    fn check(&self, policy: &Policy, checks: &mut Checks) {
        if let Some(key) = policy.cca.key_of(self.instance, checks) {
            self.check_signature(key, checks);
            let found =
                if key.is_published() { "a published test key" } else { "the machine's own" };
            checks.require(
                "secrecy of the platform key",
                policy.debug || !key.is_published(),
                (if policy.debug { "any" } else { "the machine's own" }, found),
                "anyone can sign with a test key; for an emulator, accept it with `debug = true`",
            );
        }
        policy.cca.check_firmware(self.firmware, checks);
    }

    /// A realm has no sealing key.
    fn admits_firmware(&self, _: &Policy, _: u64) -> bool {
        false
    }

    fn status(&self) -> Option<&str> {
        None
    }

    fn evaluation(&self) -> u32 {
        0
    }
}

impl CcaTcb {
    fn check_signature(&self, key: &PlatformKey, checks: &mut Checks) {
        let signed = self.signed.verify(key);
        checks.attempt("platform's signature", "made with the platform key", signed, FORGED);
    }
}

fn measurement(Token { realm, .. }: &Token) -> Measurement {
    Measurement::new(Platform::Cca, realm.measurements.concat())
        .launched_with(&realm.personalization)
}

fn verify(evidence: &Evidence, _: Verifier, checks: &mut Checks) -> Option<Claims> {
    let token = checks.attempt("format", "a CCA token", Token::parse(&evidence.report), DAMAGED)?;
    let (measurement, Token { platform, realm }) = (measurement(&token), token);
    let signed = realm.signed.verify(&realm.key);
    checks.attempt("realm's signature", "made with the realm key", signed, FORGED)?;

    let hashes = [("sha-256", &SHA256), ("sha-384", &SHA384), ("sha-512", &SHA512)];
    let hash = hashes.into_iter().find(|(name, _)| *name == realm.key_hash);
    let expected = hash.map(|(_, hash)| hex::encode(digest(hash, &realm.encoded_key)));
    let found = hex::encode(&platform.challenge);
    checks.require(
        "binding of the realm key",
        expected.as_ref() == Some(&found),
        (expected.unwrap_or("a hash of the SHA-2 family".into()), found),
        "the platform does not vouch for the key that signed the realm's token",
    )?;
    let (state, lifecycle) = (platform.lifecycle >> 8, format!("{:#06x}", platform.lifecycle));
    checks.require(
        "lifecycle",
        state == SECURED || DEBUGGING.contains(&state),
        ("secured, or debugging", &lifecycle),
        "the machine is not yet provisioned, or is decommissioned",
    )?;

    let (instance, firmware) = (Hex(platform.instance), Hex(platform.firmware_digest()));
    let software = platform.software.iter().map(|component| {
        let (value, signer) = (hex::encode(&component.value), hex::encode(&component.signer));
        json!({"name": component.name, "version": component.version, "measurement": value, "signer": signer})
    });
    let software = Vec::from_iter(software);
    let tcb = CcaTcb { signed: platform.signed, instance, firmware };

    // Without a policy, the person who checks saved evidence gives the key.
    let mut unless_pinned = Checks::default();
    let given = evidence.collateral.iter().find_map(|it| PlatformKey::from_jwk(it, instance));
    match &given {
        Some(key) => tcb.check_signature(key, &mut unless_pinned),
        None => drop(unless_pinned.require(
            "platform key",
            false,
            (format!("that of instance {instance}"), "none"),
            if evidence.collateral.is_empty() { NO_KEY } else { UNUSABLE_KEY },
        )),
    }
    // A policy skips those checks, and a key that did not sign must not be shown as the platform's.
    let given = given.filter(|_| unless_pinned.failure().is_none());
    Some(Claims {
        measurement,
        report_data: Some(realm.challenge.into()),
        debug: state != SECURED || given.as_ref().is_some_and(PlatformKey::is_published),
        is_firmware_only: false,
        unless_pinned,
        tcb: Some(Arc::new(tcb)),
        issued: None,
        details: details(json!({
            "rem": Vec::from_iter(realm.measurements[1..].iter().map(hex::encode)),
            "personalization": hex::encode(realm.personalization),
            "platform_profile": platform.profile,
            "implementation_id": hex::encode(platform.implementation),
            "instance_id": instance,
            "platform_key": given,
            "lifecycle": lifecycle,
            "config": hex::encode(platform.config),
            "firmware": firmware,
            "software": software,
        })),
    })
}
