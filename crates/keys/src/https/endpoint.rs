use std::fmt;
use std::str::FromStr;

use hyper::Uri;
use rustls::pki_types::ServerName;

/// A host and a port, written `https://host:port` or `host:port`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub(super) host: ServerName<'static>,
    pub(super) port: u16,
}

impl Endpoint {
    pub(super) fn authority(&self) -> String {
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
        let (host, authority) = uri.host().zip(uri.authority()).ok_or_else(invalid)?;
        let port = match authority.as_str().strip_prefix(host).ok_or_else(invalid)? {
            "" => 443,
            _ => uri.port_u16().ok_or_else(invalid)?,
        };
        if !matches!(uri.path(), "" | "/") || uri.query().is_some() {
            return Err(invalid());
        }
        let host = host.trim_matches(['[', ']']).to_owned().try_into().map_err(|_| invalid())?;
        Ok(Self { host, port })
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
