//! Sends one pull's requests, and keeps its connections.
//!
//! Connections and TLS sessions end with their pull. So no key uses one that was opened with another key's rights
//! or has carried its credentials, and a changed table or `ca_file` applies from the next pull.

use crate::access::Access;
use crate::address::CheckedResolver;
use crate::blocking::blocking;
use crate::fault::Fault;
use crate::network::Network;
use crate::reply::Reply;
use crate::route::Route;
use crate::{diagnosis, tls, urls};
use reqwest::{Proxy, redirect, retry};
use rustls::ClientConfig;
use std::collections::VecDeque;
use std::time::Duration;
use tokio::sync::Mutex;
use url::{Origin, Url};

/// A registry could redirect each request to a new origin, and so use up the daemon's descriptors.
const MAX_KEPT_ORIGINS: usize = 8;
const MAX_IDLE_CONNECTIONS_PER_ORIGIN: usize = 3;
/// The wait for an answer includes connecting. It ends this much later than the wait for a connection, so that
/// a host that cannot be reached is reported as that.
const ANSWER_GRACE: Duration = Duration::from_millis(250);

pub struct Client<'a> {
    pub access: Access<'a>,
    network: &'a Network,
    /// The oldest comes first.
    kept: Mutex<VecDeque<KeptConnections>>,
}

/// Each origin has a reqwest client of its own, because its table says whom to trust and which addresses to allow.
struct KeptConnections {
    origin: Origin,
    public_only: bool,
    client: reqwest::Client,
}

impl<'a> Client<'a> {
    pub fn new(access: Access<'a>, network: &'a Network) -> Self {
        Self { access, network, kept: Mutex::default() }
    }

    /// Sends `request` if the pull may reach its URL, and waits for the head of the answer. It follows no redirect.
    /// `mirror` is the mirror that is being asked, if any.
    pub async fn exchange(&self, request: reqwest::Request, mirror: Option<&Url>) -> Result<Reply, Fault> {
        let url = request.url().clone();
        let timeout = self.access.timeout;
        let route = Route::to(&url, mirror, &self.access, self.network).await?;
        let client = self.client_for(&url, &route).await?;
        match tokio::time::timeout(timeout.saturating_add(ANSWER_GRACE), client.execute(request)).await {
            Ok(Ok(response)) => Reply::new(url, response, timeout),
            Ok(Err(error)) if error.is_connect() => {
                Err(diagnosis::not_connected(&url, &route, timeout, &error))
            }
            Ok(Err(error)) => Err(diagnosis::broken(&url, error)),
            Err(_) => Err(diagnosis::silent(&url, timeout)),
        }
    }

    async fn client_for(&self, url: &Url, route: &Route) -> Result<reqwest::Client, Fault> {
        let origin = url.origin();
        let mut kept = self.kept.lock().await;
        if let Some(found) = kept.iter().find(|it| it.origin == origin && it.public_only == route.public_only)
        {
            return Ok(found.client.clone());
        }
        let tls = self.tls_for(url).await?;
        let client = self.build(route, tls).map_err(|error| {
            Fault::Lasting(format!(
                "cannot set up a client for {}: {}",
                urls::authority(url),
                error.without_url()
            ))
        })?;
        if kept.len() == MAX_KEPT_ORIGINS {
            kept.pop_front();
        }
        kept.push_back(KeptConnections { origin, public_only: route.public_only, client: client.clone() });
        Ok(client)
    }

    async fn tls_for(&self, url: &Url) -> Result<ClientConfig, Fault> {
        let table = self.access.table(url).filter(|_| urls::is_secure(url));
        let ca_file = table.and_then(|table| table.ca_file.clone());
        let config = blocking(move || tls::config(ca_file.as_deref())).await;
        config.map_err(|error| {
            Fault::Lasting(format!("cannot use the ca_file of {}: {error}", urls::authority(url)))
        })
    }

    fn build(&self, route: &Route, tls: ClientConfig) -> reqwest::Result<reqwest::Client> {
        let resolver = CheckedResolver {
            inner: self.network.resolver.clone(),
            // A client with a proxy looks up nothing but the proxy's name.
            public_only: route.public_only && route.proxy.is_none(),
        };
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("brood/", env!("CARGO_PKG_VERSION")))
            .tls_backend_preconfigured(tls)
            .dns_resolver(resolver)
            // Each redirect needs a route of its own.
            .redirect(redirect::Policy::none())
            .retry(retry::never())
            .connect_timeout(self.access.timeout)
            // reqwest's default of 30 s would cut a longer `pull_timeout` short.
            .tcp_user_timeout(None)
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS_PER_ORIGIN)
            // Without this, reqwest would read the environment and choose a proxy that the route knows nothing of.
            .no_proxy();
        if let Some(chosen) = &route.proxy {
            let mut proxy = Proxy::all(chosen.uri().to_string())?;
            if let Some(login) = chosen.basic_auth() {
                proxy = proxy.custom_http_auth(login.clone());
            }
            builder = builder.proxy(proxy);
        }
        builder.build()
    }
}
