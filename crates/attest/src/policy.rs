//! Which code to trust, and on which machines. Every default is the strict one.

use serde::{Deserialize, Serialize};

use crate::check::list;
use crate::{Checks, Claims, Day, ImageRole, Measurement, Platform, Tcb, intel, snp};

const SIMULATED: &str = "the simulated platform protects nothing and is not accepted; to try things \
                         out, opt in with `simulated = true` in the trust file (`cloister init --simulated`)";
const DEBUG: &str = "a debug enclave hides nothing from its host; run a production one, or accept \
                     it with `debug = true`";

/// Unknown fields are refused: one could be a restriction that would not be enforced.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// Whether to accept a platform that protects nothing.
    pub simulated: bool,
    pub debug: bool,
    pub measurements: Vec<Measurement>,
    /// An enclave's clock is its host's, so this is what keeps it from believing old collateral.
    pub oldest_collateral: Option<Day>,
    pub intel: intel::Rules,
    pub snp: snp::Rules,
}

impl Policy {
    /// Accepts that code and no other. For a simulated measurement, this is opting in.
    pub fn only(measurement: Measurement) -> Self {
        let simulated = measurement.platform == Platform::Simulated;
        Self { simulated, measurements: vec![measurement], ..Self::default() }
    }

    /// The measurements that can be accepted at all.
    pub fn accepted(&self) -> impl Iterator<Item = &Measurement> {
        self.measurements.iter().filter(|m| self.simulated || m.platform != Platform::Simulated)
    }

    pub fn admits(&self, found: &Measurement) -> bool {
        self.accepted().any(|listed| listed.is_same_code(found))
    }

    /// Without the code that is listed for other roles. What is left names no role.
    pub fn for_role(&self, role: ImageRole) -> Self {
        let mut measurements = Vec::new();
        for listed in self.measurements.iter().filter(|m| m.role().is_none_or(|own| own == role)) {
            let code = listed.with_role(None);
            if !measurements.contains(&code) {
                measurements.push(code);
            }
        }
        Self { measurements, ..self.clone() }
    }

    pub fn uses(&self, platform: Platform) -> bool {
        self.accepted().any(|measurement| measurement.platform == platform)
    }

    /// Checks that `self` accepts every enclave that `other` does.
    pub fn covers(&self, other: &Self) -> Checks {
        let mut checks = Checks::default();
        other.accepted().for_each(|measurement| self.judge_code(measurement, &mut checks));
        if other.accepted().all(|measurement| measurement.platform == Platform::Simulated) {
            return checks;
        }
        self.judge_debug(other.debug, &mut checks);
        if let Some(oldest) = self.oldest_collateral {
            let passed = other.oldest_collateral >= Some(oldest);
            let values = (format!("{oldest} or later"), list(other.oldest_collateral));
            checks.require("oldest collateral", passed, values, "it accepts older collateral");
        }
        if other.uses(Platform::Sgx) || other.uses(Platform::Tdx) {
            self.intel.cover(&other.intel, &mut checks);
        }
        if other.uses(Platform::Snp) {
            self.snp.cover(&other.snp, &mut checks);
        }
        checks
    }

    pub fn is_within(&self, other: &Self) -> bool {
        other.covers(self).failure().is_none()
    }

    /// Whether the machine that has `tcb` would be accepted with the firmware that a sealing key
    /// is tied to, as that platform writes its version.
    pub fn admits_firmware(&self, tcb: &Tcb, version: u64) -> bool {
        match tcb {
            Tcb::Snp(tcb) => self.snp.admits_packed(tcb.product, version),
            Tcb::Intel(_) | Tcb::Unstated => true,
        }
    }

    pub(crate) fn judge(&self, claims: &Claims, checks: &mut Checks) {
        self.judge_debug(claims.debug, checks);
        self.judge_code(&claims.measurement, checks);
        match &claims.tcb {
            Tcb::Unstated => {}
            Tcb::Intel(tcb) => self.intel.judge(tcb, checks),
            Tcb::Snp(tcb) => self.snp.judge(tcb, checks),
        }
        if let Some((oldest, issued)) = self.oldest_collateral.zip(claims.issued) {
            let values = (format!("issued on {oldest} or later"), format!("issued {issued}"));
            let problem = "the collateral is too old; the host must refresh it";
            checks.require("age of the collateral", issued >= oldest.start(), values, problem);
        }
    }

    fn judge_debug(&self, debug: bool, checks: &mut Checks) {
        let values =
            (if self.debug { "on or off" } else { "off" }, if debug { "on" } else { "off" });
        checks.require("debugging", self.debug || !debug, values, DEBUG);
    }

    fn judge_code(&self, found: &Measurement, checks: &mut Checks) {
        if found.platform == Platform::Simulated {
            let expected = if self.simulated { "any, even simulated" } else { "a real TEE" };
            checks.require("platform", self.simulated, (expected, found.platform), SIMULATED);
        }
        let listed = self.measurements.iter().any(|listed| listed.is_same_code(found));
        let expected = if listed { found.to_string() } else { list(&self.measurements) };
        let problem = format!("the measurement is not listed{}", self.nearest(found));
        checks.require("measurement", listed, (expected, found), problem);
    }

    /// Where a measurement has several registers, which of them differ from the nearest listed one.
    fn nearest(&self, found: &Measurement) -> String {
        if self.measurements.iter().any(|listed| listed.has_registers_of(found)) {
            return ": the VM is, but not with this launch data, which pins its containers".into();
        }
        let (names, _) = found.platform.registers();
        let differing = |listed: &Measurement| -> Vec<&str> {
            let pairs = names.iter().zip(listed.registers().zip(found.registers()));
            pairs.filter(|(_, (a, b))| a != b).map(|(name, _)| *name).collect()
        };
        let alike = self.measurements.iter().filter(|listed| listed.platform == found.platform);
        let nearest = alike.map(differing).min_by_key(Vec::len).filter(|_| names.len() > 1);
        nearest.map_or(String::new(), |names| format!(": the nearest differs in {}", list(names)))
    }
}
