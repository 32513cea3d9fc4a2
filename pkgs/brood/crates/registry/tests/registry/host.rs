//! The host that pulls, with a cache and a network of its own.

use crate::mock::Mock;
use brood_api::{Credential, Error, ErrorCode, Pull};
use brood_config::Registry;
use brood_registry::{Access, Cache, Network, Proxies, Resolved};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

/// The only name that the host cannot look up.
pub const UNKNOWN_NAME: &str = "unknown.test";

/// Finds every name on the loopback, so that no test asks a real DNS server.
struct LoopbackResolver;

impl Resolve for LoopbackResolver {
    fn resolve(&self, name: Name) -> Resolving {
        Box::pin(async move {
            if name.as_str() == UNKNOWN_NAME {
                return Err("no such name".into());
            }
            Ok(Box::new(std::iter::once(SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))) as Addrs)
        })
    }
}

pub struct Host {
    pub folder: tempfile::TempDir,
    pub cache: Cache,
    pub registries: BTreeMap<String, Registry>,
}

impl Host {
    pub fn new() -> Self {
        Self::behind(Proxies::default())
    }

    pub fn behind(proxies: Proxies) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let network = Network { proxies, resolver: Arc::new(LoopbackResolver) };
        let cache = Cache::with_network(folder.path().join("cache"), folder.path().join("scratch"), network);
        Self { folder, cache, registries: BTreeMap::new() }
    }

    pub fn table(&mut self, mock: &Mock) -> &mut Registry {
        self.registries.entry(mock.host.clone()).or_default()
    }

    pub fn trust(&mut self, mock: &Mock) {
        let path = self.folder.path().join(format!("{}.pem", mock.port));
        std::fs::write(&path, &mock.certificate).unwrap();
        self.table(mock).ca_file = Some(path);
    }

    pub fn access(&self, mock: &Mock) -> Access<'_> {
        let credential =
            Credential { username: "me".into(), password: "secret".into(), identity_token: None };
        Access {
            registries: &self.registries,
            timeout: Duration::from_secs(30),
            tenant: None,
            pull: Pull::Missing,
            credentials: [(mock.host.clone(), credential)].into(),
            report: &|_| (),
            make_room: &|_| Ok(()),
        }
    }

    pub async fn resolve<'a>(&'a self, mock: &Mock, access: Access<'a>) -> anyhow::Result<Resolved<'a>> {
        sendable(self.cache.resolve(&format!("{}/a/b", mock.host).parse().unwrap(), access)).await
    }

    pub async fn pull_with<'a>(&'a self, mock: &Mock, access: Access<'a>) -> anyhow::Result<Resolved<'a>> {
        let resolved = self.resolve(mock, access).await?;
        sendable(resolved.fetch()).await?;
        Ok(resolved)
    }

    pub async fn pull(&self, mock: &Mock) -> anyhow::Result<Resolved<'_>> {
        self.pull_with(mock, self.access(mock)).await
    }

    pub async fn pull_as_tenant(&self, mock: &Mock) -> anyhow::Result<Resolved<'_>> {
        self.pull_with(mock, Access { tenant: Some("ci"), ..self.access(mock) }).await
    }
}

fn sendable<T: Send>(future: T) -> T {
    future
}

#[track_caller]
pub fn refused<T>(outcome: anyhow::Result<T>, code: ErrorCode, words: &str) -> String {
    let error: Error = outcome.err().unwrap().downcast().unwrap();
    assert!(error.code == code && error.message.contains(words), "{error:?}");
    error.message
}
