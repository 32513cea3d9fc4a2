//! The daemon's requests to `brood-net`, which owns the taps and the filter.

use super::platform::Platform;
use crate::error::{Context, Result};
use crate::refuse;
use brood_api::{Network, PrivateNetwork};
use brood_wire::net::{Interface, Learned, Reply, Request};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

/// The first keeps the request out of the way of a sandbox's first command. The others are for an update, in which
/// this daemon may start before the `brood-net` that knows the request.
const OWNER_DELAYS: [Duration; 3] =
    [Duration::from_millis(50), Duration::from_secs(5), Duration::from_secs(120)];

#[derive(Clone)]
pub struct NetworkClient(pub(super) Arc<dyn Platform>);

impl NetworkClient {
    /// Gets a tap under the default policy. It goes back by itself when its worker ends.
    pub async fn attach(&self, id: &str) -> Result<(Interface, OwnedFd)> {
        match self.ask(Request::Attach { id: id.into() }).await.context("cannot get a tap")? {
            (Reply::Attached(interface), Some(tap)) => Ok((interface, tap)),
            (other, _) => refuse!(Internal, "brood-net answered {other:?}"),
        }
    }

    pub async fn set_policy(&self, id: &str, network: &Network) -> Result<()> {
        let request = Request::SetPolicy { id: id.into(), network: network.clone().into() };
        self.ask(request).await.map(drop).context("cannot apply the network policy")
    }

    /// Each key has its own names for networks, and so has the unix socket.
    pub async fn join(&self, id: &str, owner: Option<&str>, network: &PrivateNetwork) -> Result<()> {
        let PrivateNetwork { name, aliases } = network;
        let network = format!("{name}@{}", owner.unwrap_or_default());
        let request = Request::Join { id: id.into(), network, aliases: aliases.clone() };
        self.ask(request).await.map(drop).with_context(|| format!("cannot join the private network {name}"))
    }

    /// Counts the worker's connections against that key. Those that it has opened by then count too, so nobody waits
    /// for this.
    pub fn set_owner_soon(&self, id: &str, owner: Option<&str>) {
        if let Some(owner) = owner {
            tokio::spawn(self.clone().set_owner(id.into(), owner.into()));
        }
    }

    async fn set_owner(self, id: String, owner: String) {
        let mut outcome = Ok(());
        for delay in OWNER_DELAYS {
            tokio::time::sleep(delay).await;
            outcome = self.ask(Request::SetOwner { id: id.clone(), owner: owner.clone() }).await.map(drop);
            if outcome.is_ok() {
                break;
            }
        }
        if let Err(error) = outcome {
            tracing::warn!("cannot count the connections of {id} against the key {owner}: {error}");
        }
    }

    /// Returns the addresses that the guest was given for names.
    pub async fn names(&self, id: &str) -> Result<Vec<Learned>> {
        match self.ask(Request::Names { id: id.into() }).await.context("cannot get its resolved names")? {
            (Reply::Names(names), _) => Ok(names),
            (other, _) => refuse!(Internal, "brood-net answered {other:?}"),
        }
    }

    /// Tells the filter which addresses a saved guest was given.
    pub async fn remind(&self, id: &str, names: Vec<Learned>) -> Result<()> {
        let request = Request::Remind { id: id.into(), names };
        self.ask(request).await.map(drop).context("cannot restore its resolved names")
    }

    async fn ask(&self, request: Request) -> Result<(Reply, Option<OwnedFd>)> {
        match self.0.ask_network(request).await? {
            (Reply::Failed(why), _) => refuse!(Internal, "{why}"),
            (Reply::Refused(why), _) => refuse!(Conflict, "{why}"),
            answer => Ok(answer),
        }
    }
}
