//! The vendors' root certificates, pinned by their SHA-256 fingerprints. The certificates
//! themselves travel with the evidence.

use ring::digest::{SHA256, digest};

use crate::Checks;
use crate::check::list;
use crate::snp::Product;

const INTEL: &str = "44a0196b2b99f889b8e149e95b807a350e7424964399e885a7cbb8ccfab674d3";
const AWS: &str = "641a0321a3e244efe456463195d606317ed7cdcc3c1756e09893f3c68f79bb5b";
const AMD: [(Product, &str); 3] = [
    (Product::Milan, "69d063b45344d26a2e94e1f4210de49ef555308287d4c174445c95639a540bcd"),
    (Product::Genoa, "4c6598d19c18719c5dfd4a7d335f674e5bfe1d8f800cea2cf270c10d103db2f1"),
    (Product::Turin, "1f084161a44bb6d93778a904877d4819cafa5d05ef4193b2ded9dd9c73dd3f6a"),
];

/// Fingerprints in hex. The programs use only the default: no flag or file changes them.
#[derive(Clone, Debug)]
pub struct Roots {
    pub intel: String,
    pub aws: String,
    pub amd: Vec<(Product, String)>,
}

impl Default for Roots {
    fn default() -> Self {
        let amd = AMD.map(|(product, root)| (product, root.into())).into();
        Self { intel: INTEL.into(), aws: AWS.into(), amd }
    }
}

impl Roots {
    pub fn fingerprint(certificate: &[u8]) -> String {
        hex::encode(digest(&SHA256, certificate))
    }
}

/// Gives the position of `root` among `pinned`.
pub(crate) fn check(
    vendor: &str,
    pinned: &[&str],
    root: &[u8],
    checks: &mut Checks,
) -> Option<usize> {
    let found = Roots::fingerprint(root);
    let position = pinned.iter().position(|pin| *pin == found);
    let expected = position.map_or_else(|| list(pinned), |_| found.clone());
    let problem = format!("the certificates do not lead to {vendor}'s root");
    checks.require("root certificate", position.is_some(), (expected, found), problem);
    position
}
