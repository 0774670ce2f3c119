//! `cloister evidence`: verifies a saved quote, report or attestation document, and prints its
//! claims.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

use base64::prelude::{BASE64_STANDARD, Engine};
use cloister_attest::{Appraisal, Evidence, Platform, Roots, Time, Verifier};
use cloister_client::Trust;
use cloister_owner::Error;
use cloister_text::decode_text;
use cloister_vault::read_bytes;
use serde_json::{Value, json};

use crate::console::{self, Console};

const MAX_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// A quote, a report or an attestation document: as bytes, in hex or in base64
    file: PathBuf,
    /// sgx, tdx, snp, nitro, cca, azure, gcp or aws
    #[arg(long)]
    platform: Platform,
    /// For SGX and TDX, one JSON file. For SEV-SNP, AMD's certificates and revocation list. For
    /// Azure and Google Cloud, also the other parts of a TPM quote. For CCA, the platform's key as a
    /// JWK. Repeat the flag for each file
    #[arg(long, value_name = "FILE")]
    collateral: Vec<PathBuf>,
    /// The time to check at, in seconds since 1970 or as 2026-06-01T12:00:00Z [default: now]
    #[arg(long, value_name = "TIME")]
    at: Option<Time>,
    /// Also check the measurement, debugging and the TCB against this trust file
    #[arg(long, value_name = "FILE")]
    trust: Option<PathBuf>,
}

impl Args {
    pub fn run(self, console: Console) -> Result<(), Error> {
        let policy =
            self.trust.as_deref().map(|path| Trust::load_policy(path, None)).transpose()?;
        let evidence = read(self.platform, &self.file, &self.collateral)?;
        console::warn_if_simulated(self.platform == Platform::Simulated);
        let verifier = Verifier {
            roots: &Roots::default(),
            now: self.at.unwrap_or_else(|| SystemTime::now().into()),
        };
        let Appraisal { claims, checks } =
            verifier.appraise(&evidence, policy.as_ref()).map_err(|refusal| {
                let is_old = self.at.is_none() && refusal.cause().name.starts_with("dates of");
                let hint = if is_old { " at present (--at checks at another time)" } else { "" };
                cloister_client::Error::refused(&format!("the evidence is refused{hint}"), &refusal)
            })?;

        let mut json = json!({
            "platform": self.platform,
            "also_trusted": self.platform.also_trusted(),
            "measurement": claims.measurement.registers().next().map(hex::encode),
            "pin": claims.measurement,
            "configured_pin": claims.measurement,
            "report_data": claims.report_data.map(hex::encode),
            "debug": claims.debug,
            "tcb_status": claims.tcb.as_ref().and_then(|tcb| tcb.status()),
        });
        let fields = json.as_object_mut().expect("an object");
        if self.platform.is_cloud() {
            let registers = claims.measurement.registers().map(hex::encode);
            fields["measurement"] = json!(Vec::from_iter(registers).join("."));
        }
        fields.extend(claims.details);
        let line = |(name, value): (&String, &Value)| {
            format!("{name:15} {}\n", value.as_str().map_or(value.to_string(), String::from))
        };
        let lines: String = fields.iter().filter(|(_, value)| !value.is_null()).map(line).collect();
        json["checks"] = json!(checks);
        if policy.is_none() {
            let who = if self.platform == Platform::Cca { "the given key" } else { "the vendor" };
            console::note(format_args!(
                "{who} vouches for these claims; --trust says whether they are acceptable"
            ));
        }
        console.result(&json, || format!("{checks}\n{lines}"))
    }
}

pub(super) fn read(
    platform: Platform,
    file: &Path,
    collateral: &[PathBuf],
) -> Result<Evidence, Error> {
    let collateral = collateral.iter().map(|path| bytes(path, "collateral"));
    Ok(Evidence::from_files(
        platform,
        bytes(file, "evidence")?,
        collateral.collect::<Result<_, _>>()?,
    ))
}

/// Reads a file of raw bytes, hex, base64 or PEM. Raw evidence and DER are never valid text, so the
/// forms cannot be confused.
fn bytes(path: &Path, what: &str) -> Result<Vec<u8>, Error> {
    let bytes = read_bytes(path, MAX_BYTES, what)?;
    let Some(text) = decode_text(&bytes) else { return Ok(bytes.to_vec()) };
    let word: String = text.split_whitespace().collect();
    let decoded =
        hex::decode(word.trim_start_matches("0x")).or_else(|_| BASE64_STANDARD.decode(&word));
    Ok(decoded.unwrap_or_else(|_| text.into_bytes()))
}
