//! Secret keys and their derivation.

use ring::hkdf;
use ring::rand::{SecureRandom, SystemRandom};
use zeroize::Zeroizing;

/// 256 secret bits. It is wiped when dropped and has no `Debug` output.
#[derive(Clone)]
pub struct Key {
    bytes: Zeroizing<[u8; 32]>,
    /// Set if this is the key of a training run. Files that it seals carry the ID in their header.
    run: Option<RunId>,
}

/// A key that opens exactly one sealed file. Enclaves get these instead of the sealing key.
#[derive(Clone)]
pub struct FileKey(pub(crate) Key);

/// Distinguishes an attested training run from all others under the same key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RunId(pub [u8; 12]);

/// Returns bytes from the operating system's secure random generator.
pub fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("the operating system provides randomness");
    bytes
}

impl Key {
    /// Makes a random key.
    pub fn generate() -> Self {
        Self::from_bytes(random())
    }

    /// Wraps existing key material. The caller must wipe its own copy.
    pub fn from_bytes(bytes: [u8; 32]) -> Self {
        Self { bytes: Zeroizing::new(bytes), run: None }
    }

    /// Decodes 64 hex digits straight into memory that is wiped.
    pub(crate) fn from_hex(digits: &str) -> Option<Self> {
        let mut key = Self::from_bytes([0; 32]);
        hex::decode_to_slice(digits, &mut *key.bytes).ok()?;
        Some(key)
    }

    /// The secret bytes. The name makes each use easy to find.
    pub fn expose(&self) -> &[u8; 32] {
        &self.bytes
    }

    /// Derives a key by HKDF-SHA-256, with `label` as the info. Each purpose has its own label.
    pub fn derive(&self, label: &'static str, salt: &[u8]) -> Self {
        let mut derived = Self::from_bytes([0; 32]);
        hkdf::Salt::new(hkdf::HKDF_SHA256, salt)
            .extract(self.expose())
            .expand(&[label.as_bytes()], hkdf::HKDF_SHA256)
            .and_then(|output| output.fill(&mut *derived.bytes))
            .expect("one hash is a valid length for HKDF");
        derived
    }

    /// Derives the key under which `run` seals its results. The parent key opens them too, but a
    /// run's key opens nothing of another run's.
    pub fn for_run(&self, run: RunId) -> Self {
        match self.run {
            Some(own) if own == run => self.clone(),
            _ => Self::of_run(*self.derive("cloister/sealed/v2/run", &run.0).expose(), run),
        }
    }

    /// Rebuilds a key that [`for_run`](Self::for_run) derived, from its bytes.
    pub fn of_run(bytes: [u8; 32], run: RunId) -> Self {
        Self { run: Some(run), ..Self::from_bytes(bytes) }
    }

    /// The attested training run whose results it seals, if it is such a key.
    pub fn run(&self) -> Option<RunId> {
        self.run
    }
}

impl FileKey {
    /// Returns it in the form that [`Reader::open`](crate::Reader::open) takes in place of the
    /// sealing key.
    pub fn as_key(&self) -> &Key {
        &self.0
    }
}
