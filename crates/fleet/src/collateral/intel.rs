//! Version 4 of the API of Intel's Provisioning Certification Service, which a PCCS has too.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use cloister_attest::Evidence;
use cloister_attest::intel::{Collateral, CollateralQuery};
use hyper::Response;
use percent_encoding::percent_decode;
use serde_json::value::RawValue;
use x509_parser::extensions::{DistributionPointName, GeneralName, ParsedExtension};

use super::{Fetch, Fetcher, Files, Query, der};

pub(super) fn query(evidence: &Evidence) -> Result<Arc<dyn Query>, String> {
    Ok(Arc::new(CollateralQuery::of(&evidence.report)?))
}

impl Query for CollateralQuery {
    fn name(&self) -> String {
        format!("{}-{}-{}", self.tee, self.fmspc, self.authority)
    }

    fn fetch<'a>(&'a self, fetcher: &'a Fetcher) -> Fetch<'a> {
        Box::pin(fetch(fetcher, self))
    }
}

async fn fetch(
    fetcher: &Fetcher,
    CollateralQuery { tee, fmspc, authority }: &CollateralQuery,
) -> Result<Files, String> {
    let base = &fetcher.sources.intel;
    let get = async |tee: &str, path: &str| {
        fetcher.get(base, &format!("/{tee}/certification/v4/{path}")).await
    };
    let update =
        |mark| if fetcher.sources.is_early { format!("{mark}update=early") } else { "".into() };
    let tcb = get(tee, &format!("tcb?fmspc={fmspc}{}", update('&'))).await?;
    let identity = get(tee, &format!("qe/identity{}", update('?'))).await?;
    let list = get("sgx", &format!("pckcrl?ca={authority}&encoding=der")).await?;

    let tcb_info_issuer_chain =
        chain(&tcb, &["TCB-Info-Issuer-Chain", "SGX-TCB-Info-Issuer-Chain"])?;
    // Only a PCCS serves the root's revocation list at this path. Otherwise the root certificate
    // gives its URL.
    let root_list = match fetcher.find(base, "/sgx/certification/v4/rootcacrl").await? {
        Some(found) => found,
        None => {
            fetcher
                .get(
                    &list_url(&tcb_info_issuer_chain).ok_or("the root names no revocation list")?,
                    "",
                )
                .await?
        }
    };
    let (tcb_info, tcb_info_signature) = signed(&tcb, "tcbInfo")?;
    let (qe_identity, qe_identity_signature) = signed(&identity, "enclaveIdentity")?;
    let collateral = Collateral {
        pck_crl_issuer_chain: chain(&list, &["SGX-PCK-CRL-Issuer-Chain"])?,
        root_ca_crl: der("the root's revocation list", root_list.body())?,
        pck_crl: der("the platforms' revocation list", list.body())?,
        tcb_info_issuer_chain,
        tcb_info,
        tcb_info_signature,
        qe_identity_issuer_chain: chain(&identity, &["SGX-Enclave-Identity-Issuer-Chain"])?,
        qe_identity,
        qe_identity_signature,
        pck_certificate_chain: None,
    };
    Ok(vec![serde_json::to_vec(&collateral).expect("JSON can hold it").into()])
}

fn chain(answer: &Response<Bytes>, names: &[&str]) -> Result<String, String> {
    let header = names.iter().find_map(|name| answer.headers().get(*name));
    let header =
        header.ok_or_else(|| format!("an answer has no {} header; check the URL", names[0]))?;
    Ok(percent_decode(header.as_bytes()).decode_utf8_lossy().into())
}

/// The text of `field` exactly as it came, which is what the signature covers, and the signature.
fn signed(answer: &Response<Bytes>, field: &str) -> Result<(String, Vec<u8>), String> {
    let read = || {
        let fields: HashMap<String, &RawValue> = serde_json::from_slice(answer.body()).ok()?;
        let signature = hex::decode(fields.get("signature")?.get().trim_matches('"')).ok()?;
        Some((fields.get(field)?.get().into(), signature))
    };
    read().ok_or_else(|| format!("the {field} arrived damaged"))
}

fn list_url(chain: &str) -> Option<String> {
    let root = pem::parse_many(chain).ok()?.pop()?;
    let (_, root) = x509_parser::parse_x509_certificate(root.contents()).ok()?;
    root.extensions().iter().find_map(|extension| {
        let ParsedExtension::CRLDistributionPoints(points) = extension.parsed_extension() else {
            return None;
        };
        let DistributionPointName::FullName(names) = points.first()?.distribution_point.as_ref()?
        else {
            return None;
        };
        if let GeneralName::URI(url) = names.first()? { Some(url.to_string()) } else { None }
    })
}
