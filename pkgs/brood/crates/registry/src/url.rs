//! The URLs that a pull is sent to.

use hyper::Uri;
use std::net::IpAddr;

/// It has no `Display`, as a query may be a signature.
#[derive(Clone)]
pub struct Url {
    pub secure: bool,
    /// In lower case. An IPv6 address has its brackets.
    host: String,
    pub port: u16,
    /// The path and the query.
    pub target: String,
}

impl Url {
    pub fn parse(text: &str) -> Option<Self> {
        let uri: Uri = text.parse().ok()?;
        let (secure, usual_port) = match uri.scheme_str()? {
            "https" => (true, 443),
            "http" => (false, 80),
            _ => return None,
        };
        let authority = uri.authority().filter(|it| !it.as_str().contains('@'))?;
        let host = Some(authority.host()).filter(|host| (1..=255).contains(&host.len()))?;
        let port = if authority.as_str() == host { usual_port } else { authority.port_u16()? };
        let target = uri.query().map_or_else(|| uri.path().into(), |query| format!("{}?{query}", uri.path()));
        Some(Self { secure, host: host.to_ascii_lowercase(), port, target })
    }

    /// Where a `Location` header leads from here.
    pub fn join(&self, location: &str) -> Option<Self> {
        let scheme = if self.secure { "https" } else { "http" };
        let path = self.target.split('?').next()?;
        let base = if location.split(['/', '?']).next()?.contains(':') {
            return Self::parse(location);
        } else if location.starts_with("//") {
            return Self::parse(&format!("{scheme}:{location}"));
        } else if location.starts_with('/') {
            ""
        } else if location.starts_with('?') {
            path
        } else {
            &path[..=path.rfind('/')?]
        };
        Self::parse(&format!("{scheme}://{}{base}{location}", self.authority()))
    }

    pub fn host(&self) -> &str {
        self.host.trim_matches(['[', ']'])
    }

    /// `HOST[:PORT]`, without the scheme's usual port.
    pub fn authority(&self) -> String {
        if self.port == if self.secure { 443 } else { 80 } { self.host.clone() } else { self.with_port() }
    }

    pub fn with_port(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }

    pub fn same_origin(&self, other: &Self) -> bool {
        (self.secure, &self.host, self.port) == (other.secure, &other.host, other.port)
    }

    pub fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host().parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }
}
