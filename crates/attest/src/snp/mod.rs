//! SEV-SNP: a report, signed by a key that AMD certifies for one chip at one patch level.
//!
//! ```text
//! root (ARK) ──▶ issuer (ASK or ASVK) ──▶ signer (VCEK or VLEK) ──▶ report
//!     └──▶ revocation list, of issuers
//! ```
//!
//! The collateral is those three certificates and the list, in any order, in PEM or DER.

mod report;
mod rules;

use report::Report;
use ring::signature::{ECDSA_P384_SHA384_FIXED, UnparsedPublicKey};
pub use rules::{Level, Product, Rules};
use serde_json::json;
use x509_parser::prelude::{CertificateRevocationList, FromDer, X509Certificate};

use crate::claims::details;
use crate::verifier::{DAMAGED, FORGED};
use crate::{Checks, Claims, Evidence, Measurement, Platform, Time, Verifier, roots, x509};

/// The start of the OIDs of AMD's certificate extensions (publication 57230).
const AMD: &str = "1.3.6.1.4.1.3704.1";

#[derive(Clone, Debug)]
pub struct Tcb {
    pub product: Product,
    pub level: Level,
    pub has_revocation_list: bool,
    pub vmpl: u32,
    pub allows_migration: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Need {
    /// A VLEK comes from the host. AMD serves only its issuer.
    pub is_by_provider: bool,
    /// For each product that the report may be from: the chip's ID in hex, and its level.
    pub candidates: Vec<(Product, String, Level)>,
}

struct Chain<'a> {
    /// The signer, its issuer and the root.
    links: [X509Certificate<'a>; 3],
    lists: Vec<CertificateRevocationList<'a>>,
}

impl Need {
    pub(crate) fn of(report: &[u8]) -> Result<Self, String> {
        let report = Report::parse(report)?;
        let candidate =
            |product| (product, hex::encode(report.chip(product)), report.reported_level(product));
        let candidates = report.products().into_iter().map(candidate).collect();
        Ok(Self { is_by_provider: report.is_by_provider(), candidates })
    }
}

pub(crate) fn stated_measurement(report: &[u8]) -> Result<Measurement, String> {
    Ok(measurement(&Report::parse(report)?))
}

fn measurement(report: &Report) -> Measurement {
    Measurement::new(Platform::Snp, report.measurement().to_vec()).launched_with(report.host_data())
}

pub(crate) fn claims(
    evidence: &Evidence,
    verifier: Verifier,
    checks: &mut Checks,
) -> Option<Claims> {
    let report =
        checks.attempt("format", "a report of snp", Report::parse(&evidence.report), DAMAGED)?;
    let items = x509::items(&evidence.collateral);
    let chain = items.as_deref().map_err(String::clone).and_then(Chain::sort);
    let problem = "a report needs AMD's certificates, which `cloister collateral` fetches";
    let chain =
        checks.attempt("collateral", "a VCEK or VLEK, its issuer and the root", chain, problem)?;
    let [signer, issuer, root] = &chain.links;

    let pinned: Vec<&str> = verifier.roots.amd.iter().map(|(_, pin)| &pin[..]).collect();
    let product = verifier.roots.amd[roots::check("AMD", &pinned, root.as_raw(), checks)?].0;
    let signed = (issuer.verify_signature(Some(root.public_key())))
        .and_then(|()| signer.verify_signature(Some(issuer.public_key())));
    checks.attempt("certificates", "each signed by its issuer", signed, FORGED)?;
    x509::check_certificate_dates(&chain.links, verifier.now, checks)?;
    let issued = chain.check_revocation(verifier.now, checks)?;

    let key =
        UnparsedPublicKey::new(&ECDSA_P384_SHA384_FIXED, &signer.public_key().subject_public_key);
    let signed =
        report.signature().and_then(|signature| key.verify(report.signed(), &signature).ok());
    checks.attempt(
        "signature",
        "made with the certified key",
        signed.ok_or("a wrong one"),
        FORGED,
    )?;
    check_signer(&report, signer, product, checks)?;

    let (reported, vmpl) = (report.reported_level(product), report.vmpl());
    Some(Claims {
        measurement: measurement(&report),
        report_data: Some(report.report_data().to_vec()),
        debug: report.allows_debugging(),
        tcb: crate::Tcb::Snp(Tcb {
            product,
            level: report.lowest_level(product),
            has_revocation_list: issued.is_some(),
            vmpl,
            allows_migration: report.allows_migration(),
        }),
        issued,
        details: details(json!({
            "host_data": hex::encode(report.host_data()),
            "report_version": report.version(),
            "vmpl": vmpl,
            "product": product.to_string(),
            "reported_tcb": reported,
        })),
    })
}

/// A key that leaked from old firmware could sign any claim, so the certificate has the last word.
fn check_signer(
    report: &Report,
    signer: &X509Certificate,
    product: Product,
    checks: &mut Checks,
) -> Option<()> {
    let extension = |suffix: &str| {
        let wanted = format!("{AMD}.{suffix}");
        signer
            .extensions()
            .iter()
            .find(|found| found.oid.to_id_string() == wanted)
            .map(|found| found.value)
    };
    let part =
        |number: u8| u8::from_der(extension(&format!("3.{number}"))?).ok().map(|(_, level)| level);
    let fmc = if product == Product::Turin { Some(part(9)?) } else { None };
    let certified =
        Level { fmc, bootloader: part(1)?, tee: part(2)?, snp: part(3)?, microcode: part(8)? };
    let (reported, problem) =
        (report.reported_level(product), "the certificate is not this report's");
    checks.require("certified TCB", certified == reported, (certified, reported), problem)?;

    let chip = report.chip(product);
    if report.is_by_provider() || chip.iter().all(|&byte| byte == 0) {
        return Some(());
    }
    // Some certificates wrap the ID in an octet string.
    let certified = extension("4")?;
    checks.require(
        "chip",
        certified.ends_with(chip),
        (hex::encode(certified), hex::encode(chip)),
        problem,
    )
}

impl<'a> Chain<'a> {
    fn sort(items: &'a [Vec<u8>]) -> Result<Self, String> {
        let (mut certificates, mut lists) = (Vec::new(), Vec::new());
        for item in items {
            match x509::certificate(item) {
                Some(certificate) => certificates.push(certificate),
                None => lists.push(x509::revocation_list(item).ok_or("a file of another kind")?),
            }
        }
        let above = |link: &X509Certificate| {
            let found = certificates.iter().find(|c| c.is_ca() && c.subject() == link.issuer());
            found.cloned().ok_or_else(|| format!("no certificate of {}", link.issuer()))
        };
        let signer = certificates.iter().find(|found| !found.is_ca()).ok_or("no VCEK or VLEK")?;
        let issuer = above(signer)?;
        let root = above(&issuer)?;
        Ok(Self { links: [signer.clone(), issuer, root], lists })
    }

    /// Gives the time of the newest list, if there is one.
    fn check_revocation(&self, now: Time, checks: &mut Checks) -> Option<Option<Time>> {
        let [_, issuer, root] = &self.links;
        let Some(list) = self.lists.iter().max_by_key(|list| list.last_update()) else {
            checks.unchecked("revocation", ("AMD's revocation list", "none among the collateral"));
            return Some(None);
        };
        let signed = list.verify_signature(root.public_key());
        checks.attempt("signature of the revocation list", "made by the root", signed, FORGED)?;
        let issued = x509::check_list_dates("revocation list", list, now, checks)?;
        let revoked =
            list.iter_revoked_certificates().any(|entry| *entry.serial() == issuer.serial);
        let values = ("not revoked", if revoked { "revoked" } else { "not revoked" });
        checks.require(
            "revocation",
            !revoked,
            values,
            "AMD has revoked the issuer of this chip's key",
        )?;
        Some(Some(issued))
    }
}
