//! Which URLs a pull accepts, and what it asks about them.
//!
//! A message never shows a whole URL, because its query may be a signature. It shows the [`authority`].

use std::net::IpAddr;
use url::{Host, Position, Url};

const MAX_HOST_BYTES: usize = 255;

pub fn parse(text: &str) -> Option<Url> {
    Url::parse(text).ok().filter(is_usable)
}

/// Finds where a `Location` header leads from `base`.
pub fn join(base: &Url, location: &str) -> Option<Url> {
    base.join(location).ok().filter(is_usable)
}

fn is_usable(url: &Url) -> bool {
    let is_http = matches!(url.scheme(), "http" | "https");
    let has_host = url.host_str().is_some_and(|host| host.len() <= MAX_HOST_BYTES);
    // reqwest would turn a login in the URL into an `Authorization` header.
    let has_login = !url.username().is_empty() || url.password().is_some();
    is_http && has_host && !has_login
}

/// Gives `HOST[:PORT]`, without the scheme's usual port.
pub fn authority(url: &Url) -> &str {
    &url[Position::BeforeHost..Position::AfterPort]
}

pub fn same_origin(one: &Url, other: &Url) -> bool {
    one.origin() == other.origin()
}

pub fn is_secure(url: &Url) -> bool {
    url.scheme() == "https"
}

/// Gives the host if it is an IP address. The parser has already read spellings such as `0x7f.1` as addresses.
pub fn ip_address(url: &Url) -> Option<IpAddr> {
    match url.host()? {
        Host::Ipv4(ip) => Some(ip.into()),
        Host::Ipv6(ip) => Some(ip.into()),
        Host::Domain(_) => None,
    }
}

pub fn is_loopback(url: &Url) -> bool {
    url.domain() == Some("localhost") || ip_address(url).is_some_and(|ip| ip.to_canonical().is_loopback())
}
