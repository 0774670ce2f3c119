//! The address of one of Cloister's servers.

use std::fmt;
use std::str::FromStr;

use hyper::Uri;
use rustls::pki_types::ServerName;
use serde::{Deserialize, Serialize};

/// A host and a port, written `https://host:port` or `host:port`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Endpoint {
    pub(crate) host: ServerName<'static>,
    pub(crate) port: u16,
}

impl Endpoint {
    /// The address to give a caller that reached this machine at `authority`. If this endpoint's
    /// host is a wildcard such as `0.0.0.0`, the caller's host replaces it.
    pub fn seen_from(&self, authority: &str) -> Self {
        let is_everywhere =
            self.host.to_str().parse().is_ok_and(|ip: std::net::IpAddr| ip.is_unspecified());
        let other = authority.parse::<Self>().ok().filter(|_| is_everywhere);
        Self { host: other.as_ref().unwrap_or(self).host.clone(), port: self.port }
    }

    /// The endpoint as `host:port`, with brackets around an IPv6 address.
    pub fn authority(&self) -> String {
        match self.host.to_str() {
            host if host.contains(':') => format!("[{host}]:{}", self.port),
            host => format!("{host}:{}", self.port),
        }
    }
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || format!("{text:?} is not a URL like https://host:port");
        let uri: Uri = text.trim().parse().map_err(|_| invalid())?;
        if uri.scheme_str().is_some_and(|scheme| scheme != "https") {
            return Err(format!("{text:?} must start with https://; Cloister speaks only TLS"));
        }
        let (host, port) = crate::address(&uri).ok_or_else(invalid)?;
        if !matches!(uri.path(), "" | "/") || uri.query().is_some() {
            return Err(invalid());
        }
        let host = host.to_owned().try_into().map_err(|_| invalid())?;
        Ok(Self { host, port })
    }
}

impl TryFrom<String> for Endpoint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Endpoint> for String {
    fn from(endpoint: Endpoint) -> Self {
        endpoint.to_string()
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "https://{}", self.authority())
    }
}

#[cfg(test)]
mod tests {
    use super::Endpoint;

    #[test]
    fn urls_are_read_or_refused() {
        let read = |text: &str| text.parse::<Endpoint>().map(|endpoint| endpoint.to_string());
        assert_eq!(read("localhost:70").unwrap(), "https://localhost:70");
        assert_eq!(read("https://[::1]:70/").unwrap(), "https://[::1]:70");
        assert_eq!(read("https://keys.example").unwrap(), "https://keys.example:443");
        for text in ["", "http://a:1", "https://a:99999", "https://a:1/v2", "https://u@a:1", "a b"]
        {
            assert!(read(text).is_err(), "{text}");
        }
    }
}
