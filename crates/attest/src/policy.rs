//! Which code to trust, and on which machines. Every default is the strict one.

use serde::{Deserialize, Serialize};

use crate::check::list;
use crate::platforms::vendors;
use crate::{Checks, Day, Floor, ImageRole, Measurement, Platform, cca, intel, snp};

const SIMULATED: &str = "the simulated platform protects nothing and is not accepted; to try things \
                         out, opt in with `simulated = true` in the trust file (`cloister init --simulated`)";
const DEBUG: &str = "a debug enclave, or a VM that is not confidential, hides nothing from its \
                     host; run a production one, or accept it with `debug = true`";

/// What an enclave and its machine must be like to be trusted. Unknown fields are refused, since
/// one could be a restriction that this release would not enforce.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// Whether to accept a platform that protects nothing.
    pub simulated: bool,
    /// Whether to accept debug enclaves, whose memory the host can read.
    pub debug: bool,
    /// The code that is trusted.
    pub measurements: Vec<Measurement>,
    /// Collateral issued before this day is refused. An enclave's clock is its host's, so only this
    /// keeps it from believing old collateral.
    pub oldest_collateral: Option<Day>,
    /// The rules for SGX and TDX machines.
    pub intel: intel::Rules,
    /// The rules for SEV-SNP machines.
    pub snp: snp::Rules,
    /// The rules for CCA machines.
    #[serde(skip_serializing_if = "cca::Rules::is_empty")]
    pub cca: cca::Rules,
}

impl Policy {
    /// Makes a policy that accepts this code and no other. A simulated measurement opts in to the
    /// simulator.
    pub fn only(measurement: Measurement) -> Self {
        let simulated = measurement.platform == Platform::Simulated;
        Self { simulated, measurements: vec![measurement], ..Self::default() }
    }

    /// The listed measurements, without simulated ones unless the policy opts in to them.
    pub fn accepted(&self) -> impl Iterator<Item = &Measurement> {
        self.measurements.iter().filter(|m| self.simulated || m.platform != Platform::Simulated)
    }

    /// Whether `found` is among the accepted measurements, in any role.
    pub fn admits(&self, found: &Measurement) -> bool {
        self.accepted().any(|listed| listed.is_same_code(found))
    }

    /// Copies the policy without the code that is listed for other roles. The remaining
    /// measurements name no role.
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

    /// Whether any accepted measurement is of `platform`.
    pub fn uses(&self, platform: Platform) -> bool {
        self.accepted().any(|measurement| measurement.platform == platform)
    }

    /// Checks that `self` accepts every enclave that `other` does.
    pub fn covers(&self, other: &Self) -> Checks {
        let mut checks = Checks::default();
        other.accepted().for_each(|measurement| self.check_measurement(measurement, &mut checks));
        if other.accepted().all(|measurement| measurement.platform == Platform::Simulated) {
            return checks;
        }
        self.check_debug(other.debug, &mut checks);
        if let Some(oldest) = self.oldest_collateral {
            let passed = other.oldest_collateral >= Some(oldest);
            let values = (format!("{oldest} or later"), list(other.oldest_collateral));
            checks.require("oldest collateral", passed, values, "it accepts older collateral");
        }
        for vendor in vendors(Platform::all().filter(|platform| other.uses(*platform))) {
            (vendor.check_covers)(self, other, &mut checks);
        }
        checks
    }

    /// Whether `other` accepts every enclave that `self` does.
    pub fn is_within(&self, other: &Self) -> bool {
        other.covers(self).failure().is_none()
    }

    /// Whether it accepts a platform whose vendor revokes machines.
    pub fn needs_floor(&self) -> bool {
        self.accepted().any(|measurement| measurement.platform().has_collateral())
    }

    /// Its `oldest_collateral` and Intel's `min_evaluation`.
    pub fn floor(&self) -> Floor {
        Floor { day: self.oldest_collateral, evaluation: self.intel.min_evaluation }
    }

    /// Copies the policy, with `floor` in place of its own.
    pub fn with_floor(&self, floor: Floor) -> Self {
        let mut policy = self.clone();
        (policy.oldest_collateral, policy.intel.min_evaluation) = (floor.day, floor.evaluation);
        policy
    }

    /// Copies the policy, and raises its floor to at least `floor`.
    pub fn raised_to(&self, floor: Floor) -> Self {
        self.with_floor(self.floor().max(floor))
    }

    pub(crate) fn check_debug(&self, debug: bool, checks: &mut Checks) {
        let values =
            (if self.debug { "on or off" } else { "off" }, if debug { "on" } else { "off" });
        checks.require("debugging", self.debug || !debug, values, DEBUG);
    }

    pub(crate) fn check_measurement(&self, found: &Measurement, checks: &mut Checks) {
        if found.platform == Platform::Simulated {
            let expected = if self.simulated { "any, even simulated" } else { "a real TEE" };
            checks.require("platform", self.simulated, (expected, found.platform), SIMULATED);
        }
        let listed = self.measurements.iter().any(|listed| listed.is_same_code(found));
        let expected = if listed { found.to_string() } else { list(&self.measurements) };
        let problem = format!("the measurement is not listed{}", self.nearest(found));
        checks.require("measurement", listed, (expected, found), problem);
    }

    /// A hint for a refusal: how `found` differs from the most similar listed measurement.
    fn nearest(&self, found: &Measurement) -> String {
        if self.measurements.iter().any(|listed| listed.has_registers_of(found)) {
            let pinned = if found.platform.is_cloud() { "paravisor" } else { "containers" };
            return format!(
                ": the VM is listed, but not with this launch data, which pins its {pinned}"
            );
        }
        let names = found.platform.tee().measurement.registers;
        let differing = |listed: &Measurement| -> Vec<&str> {
            let pairs = names.iter().zip(listed.registers().zip(found.registers()));
            pairs.filter(|(_, (a, b))| a != b).map(|(name, _)| *name).collect()
        };
        let alike = self.measurements.iter().filter(|listed| listed.platform == found.platform);
        let nearest = alike.map(differing).min_by_key(Vec::len).filter(|_| names.len() > 1);
        nearest.map_or(String::new(), |names| format!(": the nearest differs in {}", list(names)))
    }
}
