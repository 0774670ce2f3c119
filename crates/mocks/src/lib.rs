//! Mock devices and vendors, written from their specifications. No program uses this crate.
//!
//! The evidence has the real formats and real signatures, under roots that are made here. So the
//! product's own back ends, collateral service and verifiers run unchanged.

mod amd;
mod aws;
pub mod devices;
mod intel;
mod pki;
mod web;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use cloister_attest::snp::{Level, Product};
use cloister_attest::{Platform, Policy, Root, Roots};
use cloister_fleet::collateral::{Fetcher, Sources};
use cloister_net::{Listener, Network, listen};
use cloister_platform::Enclave;
use cloister_platform::gramine::Gramine;
use cloister_platform::nitro::Nitro;
use cloister_platform::snp::Snp;
use cloister_platform::tdx::Tdx;
use cloister_protocol::{AttestationContext, Prover};
pub use intel::ADVISORY;

pub const HARDWARE: [Platform; 4] = [Platform::Sgx, Platform::Tdx, Platform::Snp, Platform::Nitro];
/// Of the firmware. The vendors rate any lower one as out of date.
pub const PATCHED: u8 = 5;
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

/// What runs, and where.
#[derive(Clone, Copy)]
pub struct Guest {
    pub code: u8,
    /// SEV-SNP and TDX: what the host binds to the VM at its launch.
    pub config: u8,
    pub debug: bool,
    pub chip: u8,
    pub firmware: u8,
    /// SEV-SNP: a cloud provider's key signs, and the host hands its certificate to the guest.
    pub has_vlek: bool,
}

impl Default for Guest {
    fn default() -> Self {
        Self { code: 1, config: 0, debug: false, chip: 1, firmware: PATCHED, has_vlek: false }
    }
}

/// How the vendors' web services behave.
#[derive(Clone, Copy, Default)]
pub struct Mood {
    pub revokes: bool,
    /// Of what they serve, which lasts for 30 days.
    pub age_in_days: u32,
    /// How many TCB evaluations Intel has made since the first one here.
    pub recoveries: u32,
    /// How far the hosts' clocks are behind.
    pub days_back: u32,
    pub is_down: bool,
    /// A proxy answers everything with a page of its own.
    pub is_garbled: bool,
    pub is_pccs: bool,
    pub requests: usize,
}

pub struct Vendors {
    pub url: String,
    intel: intel::Intel,
    amd: amd::Amd,
    aws: aws::Aws,
    mood: Mutex<Mood>,
}

impl Vendors {
    /// They serve on loopback for as long as the runtime lasts.
    pub async fn start() -> Arc<Self> {
        let listener = loopback().await;
        let url = format!("http://{}", listener.address);
        let (intel, amd, aws) = (intel::Intel::new(&url), amd::Amd::new(), aws::Aws::new());
        let vendors = Arc::new(Self { url, intel, amd, aws, mood: Mutex::default() });
        tokio::spawn(web::serve(vendors.clone(), listener));
        vendors
    }

    pub fn mood(&self) -> MutexGuard<'_, Mood> {
        self.mood.lock().unwrap()
    }

    /// On the hosts' clock.
    pub fn context(self: &Arc<Self>) -> AttestationContext {
        let vendors = self.clone();
        let root =
            |vendor, product, der| Root { vendor, product, fingerprint: Roots::fingerprint(der) };
        let roots = Roots(vec![
            root("Intel", "", &self.intel.root.der),
            root("AMD", "Genoa", &self.amd.root.der),
            root("AWS", "", &self.aws.root.der),
        ]);
        AttestationContext {
            network: Network::Direct,
            roots,
            clock: Arc::new(move || SystemTime::now() - DAY * vendors.mood().days_back),
        }
    }

    pub fn sources(&self) -> Sources {
        Sources {
            intel: self.url.clone(),
            is_early: false,
            amd: self.url.clone(),
            authorities: None,
            cache: None,
            refresh: DAY,
        }
    }

    /// The real back end, on a mock device.
    pub fn enclave(self: &Arc<Self>, platform: Platform, guest: Guest) -> Arc<dyn Enclave> {
        let machine = devices::Machine { vendors: self.clone(), guest };
        match platform {
            Platform::Sgx => {
                Arc::new(Gramine::open(devices::DevAttestation::new(machine)).unwrap())
            }
            Platform::Tdx => {
                Arc::new(Tdx::open(devices::Configfs::new(machine, platform)).unwrap())
            }
            Platform::Snp => Arc::new(
                Snp::open(devices::Configfs::new(machine.clone(), platform), machine).unwrap(),
            ),
            _ => Arc::new(Nitro(machine)),
        }
    }

    /// With a collateral service of its own.
    pub async fn prover(self: &Arc<Self>, platform: Platform, guest: Guest) -> Prover {
        let listener = loopback().await;
        let url = format!("http://{}", listener.address);
        tokio::spawn(Fetcher::new(self.sources()).unwrap().serve(listener));
        Prover::new(self.enclave(platform, guest), self.context(), Some(&url)).unwrap()
    }

    /// Accepts the usual guest, and nothing less.
    pub fn policy(self: &Arc<Self>, platform: Platform) -> Policy {
        let evidence = self.enclave(platform, Guest::default()).evidence(&[0; 64]).unwrap();
        let mut policy = Policy::only(evidence.stated_measurement().unwrap());
        policy.snp.min_tcb.insert(Product::Genoa, level(PATCHED));
        policy
    }
}

pub fn level(firmware: u8) -> Level {
    Level { fmc: None, bootloader: 3, tee: 1, snp: firmware, microcode: 200 }
}

pub async fn loopback() -> Listener {
    listen(&Network::Direct, "127.0.0.1:0").await.unwrap()
}

#[track_caller]
pub fn assert_refused<T>(result: Result<T, impl ToString>, cause: &str) {
    let message = result.err().unwrap_or_else(|| panic!("no refusal for {cause:?}")).to_string();
    assert!(message.contains(cause), "{message:?} lacks {cause:?}");
}

impl Mood {
    fn validity(&self) -> (SystemTime, SystemTime) {
        let issued = SystemTime::now() - DAY * self.age_in_days - Duration::from_secs(60);
        (issued, issued + DAY * 30)
    }
}
