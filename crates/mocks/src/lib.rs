//! Mock devices and vendors, written from their specifications. No program uses this crate.
//!
//! The evidence has the real formats and real signatures, under roots that are made here. So the
//! product's own drivers, collateral service and verifiers run unchanged.

#![warn(missing_docs)]

mod amd;
mod arm;
mod aws;
pub mod devices;
mod google;
mod intel;
mod microsoft;
mod pki;
mod tpm;
mod web;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use cloister_attest::azure::ID_KEY;
use cloister_attest::snp::{PatchLevel, Product};
use cloister_attest::{Platform, Policy, Root, Roots};
use cloister_fleet::collateral::{Fetcher, Sources};
use cloister_net::{Listener, Network, listen};
use cloister_platform::Enclave;
use cloister_platform::aws::Aws;
use cloister_platform::azure::Azure;
use cloister_platform::cca::Cca;
use cloister_platform::gcp::Gcp;
use cloister_platform::gramine::Gramine;
use cloister_platform::nitro::Nitro;
use cloister_platform::snp::Snp;
use cloister_platform::tdx::Tdx;
use cloister_protocol::{AttestationContext, Prover};
pub use intel::ADVISORY;

/// The platforms that have mocks.
pub const HARDWARE: [Platform; 5] =
    [Platform::Sgx, Platform::Tdx, Platform::Snp, Platform::Nitro, Platform::Cca];
/// The platforms whose mocks are vTPMs.
pub const CLOUDS: [Platform; 3] = [Platform::Azure, Platform::Gcp, Platform::Aws];
/// How long a real host takes to make a TDX quote.
pub const QUOTE_DELAY: Duration = Duration::from_secs(1);
/// The current firmware level. The vendors rate any lower one as out of date.
pub const PATCHED: u8 = 5;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// The code in a mock enclave, and the machine that it runs on.
#[derive(Clone, Copy)]
pub struct Guest {
    /// A number from which the measurement is made.
    pub code: u8,
    /// SEV-SNP, TDX and CCA: what the host binds to the VM at its launch.
    pub config: u8,
    /// Whether it is a debug enclave.
    pub debug: bool,
    /// A number that identifies the CPU.
    pub chip: u8,
    /// The machine's patch level.
    pub firmware: u8,
    /// SEV-SNP: a cloud provider's key signs, and the host hands its certificate to the guest.
    pub has_vlek: bool,
    /// Azure: whether the VM runs on TDX, and not on SEV-SNP.
    pub is_on_tdx: bool,
    /// Azure: who made the paravisor.
    pub paravisor: Paravisor,
    /// TDX: how long the host takes for a quote. It makes one at a time.
    pub quote_delay: Duration,
}

/// What stands behind an Azure VM's vTPM.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Paravisor {
    /// Microsoft's.
    Microsofts,
    /// Someone else's, in a real TEE.
    Forged,
}

impl Default for Guest {
    fn default() -> Self {
        Self {
            code: 1,
            config: 0,
            debug: false,
            chip: 1,
            firmware: PATCHED,
            has_vlek: false,
            is_on_tdx: false,
            paravisor: Paravisor::Microsofts,
            quote_delay: Duration::ZERO,
        }
    }
}

/// How the vendors' web services behave.
#[derive(Clone, Copy, Default)]
pub struct Behavior {
    /// Whether their revocation lists name the mock machines or those machines' issuers.
    pub revokes: bool,
    /// The age of the collateral that they serve, which is valid for 30 days.
    pub age_in_days: u32,
    /// How many TCB evaluations Intel has made since the first one here.
    pub recoveries: u32,
    /// How far the hosts' clocks are behind.
    pub days_back: u32,
    /// Whether every request is answered with 503.
    pub is_down: bool,
    /// A proxy answers everything with a page of its own.
    pub is_garbled: bool,
    /// Whether Intel's service acts as a PCCS, which also serves the root's revocation list.
    pub is_pccs: bool,
    /// How many of the next requests are answered with 429, and the `Retry-After` of those answers.
    pub throttled: (u32, u32),
    /// How many TDX quotes the hosts have made.
    pub quotes: usize,
    /// How many requests they have received.
    pub requests: usize,
}

/// Mocks of Intel, AMD and the clouds: their certificate authorities and web services.
pub struct Vendors {
    /// The URL of the web services.
    pub url: String,
    intel: intel::Intel,
    amd: amd::Amd,
    arm: arm::Arm,
    aws: aws::Aws,
    google: google::Google,
    microsoft: microsoft::Microsoft,
    behavior: Mutex<Behavior>,
}

impl Vendors {
    /// Starts the web services on loopback, for as long as the runtime lasts.
    pub async fn start() -> Arc<Self> {
        let listener = loopback().await;
        let url = format!("http://{}", listener.address);
        let (intel, amd, aws) = (intel::Intel::new(&url), amd::Amd::new(), aws::Aws::new());
        let (google, microsoft) = (google::Google::new(), microsoft::Microsoft::new());
        let vendors = Arc::new(Self {
            url,
            intel,
            amd,
            arm: arm::Arm::new(),
            aws,
            google,
            microsoft,
            behavior: Mutex::default(),
        });
        tokio::spawn(web::serve(vendors.clone(), listener));
        vendors
    }

    /// Locks the services' behaviour, to read or change it.
    pub fn behavior(&self) -> MutexGuard<'_, Behavior> {
        self.behavior.lock().unwrap()
    }

    /// A context that trusts the mock roots, and has the hosts' clock.
    pub fn context(self: &Arc<Self>) -> AttestationContext {
        let vendors = self.clone();
        let root =
            |vendor, product, der| Root { vendor, product, fingerprint: Roots::fingerprint(der) };
        let roots = Roots(vec![
            root("Intel", "", &self.intel.root.der),
            root("AMD", "Genoa", &self.amd.root.der),
            root("AWS", "", &self.aws.root.der),
            root("Google", "", &self.google.root.der),
            root("Microsoft", "", &self.microsoft.root.der),
            Root {
                vendor: "Microsoft",
                product: ID_KEY,
                fingerprint: hex::encode(microsoft::ID_KEY),
            },
        ]);
        AttestationContext {
            network: Network::Direct,
            roots,
            clock: Arc::new(move || SystemTime::now() - DAY * vendors.behavior().days_back),
        }
    }

    /// Settings for a collateral service that asks these mocks.
    pub fn sources(&self) -> Sources {
        Sources {
            intel: self.url.clone(),
            is_early: false,
            amd: self.url.clone(),
            issuers: Some(self.url.clone()),
            authorities: None,
            cache: None,
            refresh: DAY,
        }
    }

    /// The real driver, on a mock device.
    pub fn enclave(self: &Arc<Self>, platform: Platform, guest: Guest) -> Arc<dyn Enclave> {
        let machine = devices::Machine { vendors: self.clone(), guest };
        match platform {
            Platform::Sgx => {
                Arc::new(Gramine::open(devices::DevAttestation::new(machine)).unwrap())
            }
            Platform::Tdx => {
                Arc::new(Tdx::open(devices::Configfs::new(machine, platform)).unwrap())
            }
            Platform::Cca => {
                Arc::new(Cca::open(devices::Configfs::new(machine, platform)).unwrap())
            }
            Platform::Snp => Arc::new(
                Snp::open(devices::Configfs::new(machine.clone(), platform), machine).unwrap(),
            ),
            Platform::Azure => Arc::new(Azure::new(
                tpm::Vtpm::of_azure(machine.clone()),
                microsoft::metadata(machine),
            )),
            Platform::Gcp => {
                Arc::new(Gcp::open(tpm::Vtpm::of_gcp(machine), google::event_log(guest)).unwrap())
            }
            Platform::Aws => Arc::new(Aws::new(tpm::Vtpm::of_aws(machine))),
            _ => Arc::new(Nitro(machine)),
        }
    }

    /// Google's certificate for a vTPM's attestation key, which is an uncompressed P-256 `point`.
    pub fn gcp_certificate(&self, point: &[u8]) -> Vec<u8> {
        self.google.certify(point)
    }

    /// The report of Microsoft's paravisor, for a vTPM whose attestation key has this `modulus`.
    pub fn azure_report(&self, guest: Guest, modulus: &[u8]) -> Vec<u8> {
        microsoft::report(self, guest, modulus)
    }

    /// Microsoft's certificates for the mock vTPM's attestation key, which it gives this `name`.
    pub fn azure_certificates(&self, name: &str) -> [Vec<u8>; 3] {
        self.microsoft.chain(name)
    }

    /// A prover on a mock device, with a collateral service of its own.
    pub async fn prover(self: &Arc<Self>, platform: Platform, guest: Guest) -> Prover {
        let listener = loopback().await;
        let url = format!("http://{}", listener.address);
        tokio::spawn(Fetcher::new(self.sources()).unwrap().serve(listener));
        Prover::new(self.enclave(platform, guest), self.context(), Some(&url)).unwrap()
    }

    /// A policy that accepts the default [`Guest`], and nothing weaker.
    pub fn policy(self: &Arc<Self>, platform: Platform) -> Policy {
        let evidence = self.enclave(platform, Guest::default()).evidence(&[0; 64]).unwrap();
        let mut policy = Policy::only(evidence.stated_measurement().unwrap());
        policy.snp.min_tcb.insert(Product::Genoa, level(PATCHED));
        if platform == Platform::Cca {
            policy.cca.keys.extend(self.arm.keys());
            let refusal = self.context().verifier().appraise(&evidence, Some(&policy)).unwrap_err();
            policy.cca.firmware.insert(refusal.cause().found.clone().try_into().unwrap());
        }
        policy
    }
}

/// The SEV-SNP patch level of a machine with this `firmware`.
pub fn level(firmware: u8) -> PatchLevel {
    PatchLevel { fmc: None, bootloader: 3, tee: 1, snp: firmware, microcode: 200 }
}

/// Listens on a free port of loopback.
pub async fn loopback() -> Listener {
    listen(&Network::Direct, "127.0.0.1:0").await.unwrap()
}

/// Panics unless `result` is an error whose message contains `cause`.
#[track_caller]
pub fn assert_refused<T>(result: Result<T, impl ToString>, cause: &str) {
    let message = result.err().unwrap_or_else(|| panic!("no refusal for {cause:?}")).to_string();
    assert!(message.contains(cause), "{message:?} lacks {cause:?}");
}

impl Behavior {
    fn validity(&self) -> (SystemTime, SystemTime) {
        let issued = SystemTime::now() - DAY * self.age_in_days - Duration::from_secs(60);
        (issued, issued + DAY * 30)
    }
}
