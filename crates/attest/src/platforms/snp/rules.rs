//! How up to date an SEV-SNP platform must be. AMD rates none, so a policy has to name the levels.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, de};

use super::SnpTcb;
use crate::Checks;

/// The `[snp]` table of a policy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    /// The lowest accepted patch level of each product. A product that is not listed is refused.
    #[serde(deserialize_with = "complete_levels")]
    pub min_tcb: BTreeMap<Product, PatchLevel>,
    /// Whether to accept evidence that comes without AMD's revocation list.
    pub allow_missing_crl: bool,
}

/// A generation of EPYC, with its own root and its own numbering of levels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Product {
    /// Third-generation EPYC.
    Milan,
    /// Fourth-generation EPYC.
    Genoa,
    /// Fifth-generation EPYC.
    Turin,
}

/// The security patch level of each part of the firmware.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PatchLevel {
    /// The level of the first mutable code (FMC), which only Turin has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fmc: Option<u8>,
    /// The level of the secure processor's boot loader.
    pub bootloader: u8,
    /// The level of the secure processor's operating system.
    pub tee: u8,
    /// The level of the SNP firmware.
    pub snp: u8,
    /// The level of the CPU's microcode.
    pub microcode: u8,
}

impl Rules {
    pub(super) fn check(&self, tcb: &SnpTcb, checks: &mut Checks) {
        self.check_level(tcb.product, tcb.level, checks);
        self.check_revocation_list(tcb.has_revocation_list, checks);
        let problem = "the report was not asked for by the guest's most privileged code";
        checks.require("VMPL", tcb.vmpl == 0, (0, tcb.vmpl), problem);
        let found = if tcb.allows_migration { "allowed" } else { "forbidden" };
        let problem =
            "a migration agent could copy the guest; launch it with a policy that forbids one";
        checks.require("migration agent", !tcb.allows_migration, ("forbidden", found), problem);
    }

    pub(super) fn check_covers(&self, other: &Self, checks: &mut Checks) {
        other
            .min_tcb
            .iter()
            .for_each(|(product, level)| self.check_level(*product, *level, checks));
        self.check_revocation_list(!other.allow_missing_crl, checks);
    }

    pub(super) fn admits_packed(&self, product: Product, level: u64) -> bool {
        let mut checks = Checks::default();
        self.check_level(product, PatchLevel::unpack(level.to_le_bytes(), product), &mut checks);
        checks.failure().is_none()
    }

    fn check_level(&self, product: Product, found: PatchLevel, checks: &mut Checks) {
        let (name, key) = (format!("TCB of {product}"), product.to_string().to_lowercase());
        match self.min_tcb.get(&product) {
            Some(&least) => {
                let problem = "the platform's firmware or microcode is too old; update it";
                let values = (format!("at least {least}"), found);
                checks.require(&name, least.lowest(found) == least, values, problem)
            }
            None => {
                let problem = format!(
                    "no minimum is set; take one from AMD's security bulletins, and write it as \
                     `min_tcb.{key}` under [snp]"
                );
                checks.require(&name, false, ("a minimum in the policy", found), problem)
            }
        };
    }

    fn check_revocation_list(&self, is_present: bool, checks: &mut Checks) {
        let expected = if self.allow_missing_crl { "present or missing" } else { "present" };
        checks.require(
            "revocation list",
            is_present || self.allow_missing_crl,
            (expected, if is_present { "present" } else { "missing" }),
            "AMD's revocation list is missing; have the host fetch it, or write \
             `allow_missing_crl = true` under [snp]",
        );
    }
}

impl Product {
    /// Every product that this release knows.
    pub const ALL: [Self; 3] = [Self::Milan, Self::Genoa, Self::Turin];
}

impl PatchLevel {
    pub(super) fn unpack([a, b, c, d, _, _, g, microcode]: [u8; 8], product: Product) -> Self {
        match product {
            Product::Turin => Self { fmc: Some(a), bootloader: b, tee: c, snp: d, microcode },
            _ => Self { fmc: None, bootloader: a, tee: b, snp: g, microcode },
        }
    }

    /// The minimum of each part, so that a newer part never makes up for an older one.
    pub(super) fn lowest(self, other: Self) -> Self {
        Self {
            fmc: self.fmc.min(other.fmc),
            bootloader: self.bootloader.min(other.bootloader),
            tee: self.tee.min(other.tee),
            snp: self.snp.min(other.snp),
            microcode: self.microcode.min(other.microcode),
        }
    }
}

fn complete_levels<'de, D: Deserializer<'de>>(
    from: D,
) -> Result<BTreeMap<Product, PatchLevel>, D::Error> {
    let levels = BTreeMap::<Product, PatchLevel>::deserialize(from)?;
    match levels.iter().all(|(product, level)| level.fmc.is_some() == (*product == Product::Turin))
    {
        true => Ok(levels),
        false => Err(de::Error::custom("the level of turin needs `fmc`, and no other has it")),
    }
}

/// Writes the name as AMD spells it.
impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// Writes the level as a trust file does.
impl fmt::Display for PatchLevel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { fmc, bootloader, tee, snp, microcode } = self;
        let fmc = fmc.map_or(String::new(), |fmc| format!("fmc = {fmc}, "));
        write!(
            f,
            "{{ {fmc}bootloader = {bootloader}, tee = {tee}, snp = {snp}, microcode = {microcode} }}"
        )
    }
}
