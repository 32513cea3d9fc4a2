//! Which addresses are public, and the resolvers that give a connection its addresses.

use brood_api::policy;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::sync::Arc;

const MAX_ADDRESSES: usize = 16;

/// Says whether any key may reach `ip`. The host's own addresses are private, whatever their range.
pub fn is_public(ip: IpAddr) -> bool {
    let ip = ip.to_canonical();
    is_in_public_range(ip) && !is_ours(ip)
}

fn is_in_public_range(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => {
            !policy::PRIVATE.iter().chain(&policy::UNREACHABLE).any(|range| range.contains(&ip))
        }
        IpAddr::V6(ip) => match ip.segments() {
            // NAT64 and 6to4 lead to the IPv4 address that they hold.
            [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => {
                is_public(Ipv4Addr::from(u32::from(high) << 16 | u32::from(low)).into())
            }
            // Teredo hides the IPv4 address that it leads to.
            [0x2001, 0, ..] => false,
            // Global addresses are those in 2000::/3.
            [first, ..] => first & 0xe000 == 0x2000,
        },
    }
}

/// In doubt, as when descriptors run out, an address counts as this host's.
fn is_ours(ip: IpAddr) -> bool {
    !UdpSocket::bind((ip, 0)).is_err_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable)
}

/// Looks names up as the host's other programs do.
pub struct SystemResolver;

impl Resolve for SystemResolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            // reqwest puts the URL's port in place of 0.
            let found = tokio::net::lookup_host((name.as_str().to_owned(), 0)).await?;
            Ok(Box::new(found) as Addrs)
        })
    }
}

#[derive(Debug, thiserror::Error)]
#[error("it has no public address")]
pub struct NoPublicAddress;

/// Gives reqwest the addresses that it may connect to. Since reqwest asks nobody else, a name cannot change
/// its address between the check and the connection.
pub struct CheckedResolver {
    pub inner: Arc<dyn Resolve>,
    pub public_only: bool,
}

impl Resolve for CheckedResolver {
    fn resolve(&self, name: Name) -> Resolving {
        let lookup = self.inner.resolve(name);
        let public_only = self.public_only;
        Box::pin(async move {
            let mut addresses: Vec<SocketAddr> = lookup.await?.take(MAX_ADDRESSES).collect();
            if public_only {
                addresses.retain(|address| is_public(address.ip()));
                if addresses.is_empty() {
                    return Err(NoPublicAddress.into());
                }
            }
            Ok(Box::new(addresses.into_iter()) as Addrs)
        })
    }
}

#[test]
fn an_ipv4_address_is_judged_alike_inside_an_ipv6_one() {
    for text in
        ["203.0.113.7", "::ffff:203.0.113.7", "64:ff9b::203.0.113.7", "2002:cb00:7107::", "2001:db8::7"]
    {
        assert!(is_public(text.parse().unwrap()), "{text}");
    }
    for text in ["10.0.0.7", "::ffff:10.0.0.7", "64:ff9b::10.0.0.7", "2002:a00:7::", "::10.0.0.7"] {
        assert!(!is_public(text.parse().unwrap()), "{text}");
    }
    for text in ["0.0.0.0", "127.0.0.1", "::", "::1", "fd00::7", "fe80::7", "2001::7"] {
        assert!(!is_public(text.parse().unwrap()), "{text}");
    }
}
