//! Certificates and revocation lists, as the vendors hand them out.

use x509_parser::prelude::{ASN1Time, CertificateRevocationList, FromDer, X509Certificate};

use crate::{Checks, Time, floor};

/// More than any vendor's collateral has. It bounds the number of signatures that a stranger can
/// make a verifier check.
const MAX_ITEMS: usize = 16;

/// The distinct certificates and revocation lists in `files`, in DER. A file is either PEM or a
/// single item in DER.
pub(crate) fn items(files: &[impl AsRef<[u8]>]) -> Result<Vec<Vec<u8>>, String> {
    let mut items = Vec::new();
    for file in files.iter().map(AsRef::as_ref) {
        let blocks = pem::parse_many(file).map_err(|error| format!("damaged PEM: {error}"))?;
        let mut found: Vec<_> = blocks.into_iter().map(pem::Pem::into_contents).collect();
        if found.is_empty() {
            found.push(file.to_vec());
        }
        for item in found {
            if items.len() == MAX_ITEMS {
                return Err(format!("over {MAX_ITEMS} certificates"));
            }
            if !items.contains(&item) {
                items.push(item);
            }
        }
    }
    Ok(items)
}

pub(crate) fn certificate(der: &[u8]) -> Option<X509Certificate<'_>> {
    X509Certificate::from_der(der).ok().filter(|(rest, _)| rest.is_empty()).map(|(_, found)| found)
}

pub(crate) fn revocation_list(der: &[u8]) -> Option<CertificateRevocationList<'_>> {
    CertificateRevocationList::from_der(der).ok().map(|(_, found)| found)
}

pub(crate) fn time(time: ASN1Time) -> Time {
    Time(time.timestamp().try_into().unwrap_or(0))
}

pub(crate) fn check_certificate_dates(
    chain: &[X509Certificate],
    now: Time,
    checks: &mut Checks,
) -> Option<()> {
    let from = chain.iter().map(|link| time(link.validity().not_before)).max()?;
    let until = chain.iter().map(|link| time(link.validity().not_after)).min()?;
    check_dates("certificates", (from, until), now, checks)
}

/// Checks that a revocation list is current, and returns when it was issued. A list without an
/// expiry date counts as expired, since it would never have to be replaced.
pub(crate) fn check_list_dates(
    what: &str,
    list: &CertificateRevocationList,
    now: Time,
    checks: &mut Checks,
) -> Option<Time> {
    let from = time(list.last_update());
    let validity = (from, list.next_update().map_or(from, time));
    check_dates(what, validity, now, checks).map(|()| floor::issued(validity))
}

pub(crate) fn check_dates(
    what: &str,
    (from, until): (Time, Time),
    now: Time,
    checks: &mut Checks,
) -> Option<()> {
    let problem = match now < from {
        true => {
            format!("it is earlier than the start date of the {what}; check this machine's clock")
        }
        false => format!("the {what} expired; the host must send fresh evidence and collateral"),
    };
    let values = (format!("valid at {now}"), format!("valid from {from} to {until}"));
    checks.require(&format!("dates of the {what}"), (from..=until).contains(&now), values, problem)
}
