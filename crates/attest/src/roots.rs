//! The vendors' root certificates, pinned by their SHA-256 fingerprints. The certificates
//! themselves travel with the evidence.

use ring::digest::{SHA256, digest};

use crate::check::list;
use crate::platforms::vendors;
use crate::tee::Vendor;
use crate::{Checks, Platform};

/// The root certificates that a verifier trusts. The programs use only the default, which has the
/// real vendors' roots: no flag or file changes them.
#[derive(Clone, Debug)]
pub struct Roots(pub Vec<Root>);

/// One pinned root certificate.
#[derive(Clone, Debug)]
pub struct Root {
    /// The vendor whose evidence it may vouch for, such as `AMD`.
    pub vendor: &'static str,
    /// The product that it certifies, such as `Genoa`. Empty if the vendor has one root for all.
    pub product: &'static str,
    /// The SHA-256 of the certificate in DER, in hex.
    pub fingerprint: String,
}

impl Default for Roots {
    fn default() -> Self {
        let roots = vendors(Platform::all()).into_iter().flat_map(|vendor| {
            vendor.roots.iter().map(|&(product, fingerprint)| Root {
                vendor: vendor.name,
                product,
                fingerprint: fingerprint.into(),
            })
        });
        Self(roots.collect())
    }
}

impl Roots {
    /// The fingerprint of a certificate in DER, as a [`Root`] holds it.
    pub fn fingerprint(certificate: &[u8]) -> String {
        hex::encode(digest(&SHA256, certificate))
    }

    /// Checks that `certificate` is one of `vendor`'s roots, and returns that root.
    pub(crate) fn check(
        &self,
        vendor: &Vendor,
        certificate: &[u8],
        checks: &mut Checks,
    ) -> Option<&Root> {
        let found = Self::fingerprint(certificate);
        let pinned = || self.0.iter().filter(|root| root.vendor == vendor.name);
        let root = pinned().find(|root| root.fingerprint == found);
        let expected = match root {
            Some(_) => found.clone(),
            None => list(pinned().map(|root| &root.fingerprint)),
        };
        let problem = format!("the certificates do not lead to {}'s root", vendor.name);
        checks.require("root certificate", root.is_some(), (expected, found), problem);
        root
    }
}
