//! Decides whether a pull may reach a URL, and by which way.
//!
//! A tenant may reach only public addresses, unless the operator has opened the host to all keys. Every URL is
//! checked, whether it is a registry's, a token service's or a redirect's:
//!
//! - An IP address is checked here, because reqwest asks no resolver about one.
//! - A name that is reached directly is checked by [`address::CheckedResolver`], as each connection is made.
//! - A name that is reached through a proxy is looked up here, and all of its addresses must be public. The proxy
//!   looks it up again, and may get another answer. So the URL must also be HTTPS: a private service has no
//!   certificate for the tenant's name, and no request is sent without one.

use crate::access::Access;
use crate::fault::Fault;
use crate::network::Network;
use crate::{address, urls};
use hyper_util::client::proxy::matcher::Intercept;
use std::net::SocketAddr;
use std::time::Duration;
use url::Url;

pub struct Route {
    /// The operator chose the proxy, so its own address may be private.
    pub proxy: Option<Intercept>,
    /// Whether the URL's host must be at a public address.
    pub public_only: bool,
}

impl Route {
    /// `mirror` is the mirror that is being asked, if any. A tenant may reach that one at any address.
    pub async fn to(
        url: &Url,
        mirror: Option<&Url>,
        access: &Access<'_>,
        network: &Network,
    ) -> Result<Self, Fault> {
        let is_the_mirror = mirror.is_some_and(|mirror| urls::same_origin(mirror, url));
        let is_for_all_keys = access.table(url).is_some_and(|table| table.for_all_keys);
        let public_only = access.tenant.is_some() && !is_the_mirror && !is_for_all_keys;
        let proxy = network.proxies.choose(url)?;
        if public_only {
            match urls::ip_address(url) {
                Some(ip) if !address::is_public(ip) => return Err(Fault::private_address(url)),
                None if proxy.is_some() => check_name_for_proxy(url, network, access.timeout).await?,
                _ => {}
            }
        }
        Ok(Self { proxy, public_only })
    }
}

async fn check_name_for_proxy(url: &Url, network: &Network, timeout: Duration) -> Result<(), Fault> {
    if !urls::is_secure(url) {
        return Err(Fault::admins_only(url, "is reached by plain HTTP through a proxy"));
    }
    let addresses = look_up(url, network, timeout).await.unwrap_or_default();
    // The proxy may well know a name that this host does not, and such a name is likely to be a private one.
    if addresses.is_empty() {
        return Err(Fault::admins_only(url, "is a name that the host cannot look up"));
    }
    if !addresses.iter().all(|address| address::is_public(address.ip())) {
        return Err(Fault::private_address(url));
    }
    Ok(())
}

async fn look_up(url: &Url, network: &Network, timeout: Duration) -> Option<Vec<SocketAddr>> {
    let name = url.domain()?.parse().ok()?;
    let answer = tokio::time::timeout(timeout, network.resolver.resolve(name)).await.ok()?;
    Some(answer.ok()?.collect())
}

/// These tests involve public addresses, so they stop at the decision and connect to nothing.
#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::CheckedResolver;
    use crate::network::Proxies;
    use brood_api::Pull;
    use reqwest::dns::{Addrs, Name, Resolve, Resolving};
    use std::collections::BTreeMap;
    use std::sync::Arc;

    const PUBLIC: &str = "203.0.113.7:0";
    const PRIVATE: &str = "127.0.0.1:0";

    struct Answer(&'static [&'static str]);

    impl Resolve for Answer {
        fn resolve(&self, _: Name) -> Resolving {
            let addresses = self.0.iter().map(|address| address.parse().unwrap());
            Box::pin(std::future::ready(Ok(Box::new(addresses) as Addrs)))
        }
    }

    async fn route_for_tenant(url: &str, answer: Answer) -> Result<Route, Fault> {
        let access = Access {
            registries: &BTreeMap::new(),
            timeout: Duration::from_secs(30),
            tenant: Some("ci"),
            pull: Pull::Missing,
            credentials: BTreeMap::new(),
            report: &|_| (),
            make_room: &|_| Ok(()),
        };
        let proxy = "http://localhost:3128";
        let proxies = Proxies { http: proxy.into(), https: proxy.into(), exceptions: String::new() };
        let network = Network { proxies, resolver: Arc::new(answer) };
        Route::to(&url.parse().unwrap(), None, &access, &network).await
    }

    #[tokio::test]
    async fn a_tenant_is_sent_through_the_proxy_to_a_public_host() {
        for url in ["https://registry.test", "https://203.0.113.7", "http://203.0.113.7"] {
            let route = route_for_tenant(url, Answer(&[PUBLIC])).await;
            assert!(matches!(route, Ok(Route { proxy: Some(_), public_only: true })), "{url}");
        }
    }

    #[tokio::test]
    async fn a_tenant_is_refused_wherever_the_proxy_could_reach_a_private_address() {
        for (url, answer) in [
            ("https://registry.test", Answer(&[PUBLIC, PRIVATE])),
            ("https://registry.test", Answer(&[])),
            ("http://registry.test", Answer(&[PUBLIC])),
            ("https://10.0.0.7", Answer(&[PUBLIC])),
            ("https://[::ffff:10.0.0.7]", Answer(&[PUBLIC])),
        ] {
            assert!(matches!(route_for_tenant(url, answer).await, Err(Fault::Forbidden(_))), "{url}");
        }
    }

    #[tokio::test]
    async fn a_direct_connection_is_given_only_the_public_addresses_of_a_name() {
        let resolver = CheckedResolver { inner: Arc::new(Answer(&[PRIVATE, PUBLIC])), public_only: true };
        let addresses = resolver.resolve("registry.test".parse().unwrap()).await.unwrap();
        assert_eq!(addresses.map(|address| address.to_string()).collect::<Vec<_>>(), [PUBLIC]);
    }
}
