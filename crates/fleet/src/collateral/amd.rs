//! AMD's Key Distribution Service (publication 57230).

use std::sync::Arc;

use cloister_attest::Evidence;
use cloister_attest::snp::{CollateralQuery, PatchLevel, Product};
use cloister_net::Fingerprint;
use serde_bytes::ByteBuf;

use super::{Fetch, Fetcher, Files, Query, der};

pub(super) fn query(evidence: &Evidence) -> Result<Arc<dyn Query>, String> {
    let mut query = CollateralQuery::of(&evidence.report)?;
    narrow(&mut query, &evidence.collateral);
    Ok(Arc::new(query))
}

impl Query for CollateralQuery {
    fn name(&self) -> String {
        let paths =
            self.candidates.iter().map(|(product, chip, level)| key_path(*product, chip, level));
        format!("{}-{}", signer(self), Fingerprint::of(paths.collect::<String>().as_bytes()))
    }

    fn fetch<'a>(&'a self, fetcher: &'a Fetcher) -> Fetch<'a> {
        Box::pin(fetch(fetcher, self))
    }
}

/// Drops the products that the `given` certificates rule out. An old report does not name its
/// product, but a certificate that came with it does.
fn narrow(query: &mut CollateralQuery, given: &[ByteBuf]) {
    let is_named = |(product, ..): &(Product, _, _)| {
        let name = format!("-{product}");
        let mut certificates = given.iter().filter_map(|file| der("", file).ok());
        certificates.any(|der| der.windows(name.len()).any(|window| window == name.as_bytes()))
    };
    if query.candidates.iter().any(is_named) {
        query.candidates.retain(is_named);
    }
}

async fn fetch(fetcher: &Fetcher, query: &CollateralQuery) -> Result<Files, String> {
    let base = &fetcher.sources.amd;
    for (product, chip, level) in &query.candidates {
        let mut files = Vec::new();
        // AMD cannot look up a provider's key or a masked chip. The host gives those certificates
        // to the guest.
        if !query.is_by_provider && chip.bytes().any(|digit| digit != b'0') {
            let Some(key) = fetcher.find(base, &key_path(*product, chip, level)).await? else {
                continue;
            };
            files.push(der("the VCEK", key.body())?);
        }
        let get = async |name| {
            fetcher.get(base, &format!("/{}/v1/{product}/{name}", signer(query))).await
        };
        let chain =
            pem::parse_many(get("cert_chain").await?.body()).ok().filter(|chain| chain.len() == 2);
        files.extend(
            chain
                .ok_or("AMD's certificates arrived damaged")?
                .into_iter()
                .map(pem::Pem::into_contents),
        );
        files.push(der("AMD's revocation list", get("crl").await?.body())?);
        return Ok(files.into_iter().map(ByteBuf::from).collect());
    }
    Err(format!("{base} does not know this chip; check the URL"))
}

fn signer(query: &CollateralQuery) -> &'static str {
    if query.is_by_provider { "vlek" } else { "vcek" }
}

fn key_path(
    product: Product,
    chip: &str,
    PatchLevel { fmc, bootloader, tee, snp, microcode }: &PatchLevel,
) -> String {
    let fmc = fmc.map_or(String::new(), |fmc| format!("fmcSPL={fmc}&"));
    format!(
        "/vcek/v1/{product}/{chip}?{fmc}blSPL={bootloader}&teeSPL={tee}&snpSPL={snp}&ucodeSPL={microcode}"
    )
}
