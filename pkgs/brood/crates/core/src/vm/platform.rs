//! What the core needs from the other processes and the kernel. Tests put workers of their own behind it.

use crate::error::{Detail, Result};
use crate::host::gauges::Gauges;
use brood_wire::net;
use brood_wire::zygote::Spawn;
use futures_util::future::BoxFuture;
use std::os::fd::OwnedFd;
use std::sync::Arc;

#[derive(Clone, Copy, PartialEq)]
pub enum Urgency {
    /// A client is waiting.
    Request,
    Refill,
    /// The clone that finds a working set. It queues as a refill does.
    Recording,
}

/// The zygote and `brood-net`. A worker is whatever speaks [`brood_wire::worker`] on the socket that it is given.
pub trait Platform: Send + Sync {
    /// Starts a worker. `files` are its listening control socket and its end record. Returns its pid, and a descriptor
    /// that becomes readable once it is gone.
    fn spawn(
        &self,
        spawn: Spawn,
        files: [OwnedFd; 2],
        urgency: Urgency,
    ) -> BoxFuture<'_, Result<(u32, OwnedFd)>>;

    /// Returns such a descriptor for a worker that an earlier daemon started, or `None` if it is gone.
    fn watch(&self, pid: u32) -> Option<OwnedFd>;

    /// Asks for a worker's death, and does not wait for it. One that is gone already is no failure.
    fn kill(&self, id: &str);

    /// Returns each living worker's id and pid. Kills that were asked for earlier have been sent by then.
    fn list(&self) -> BoxFuture<'_, Result<Vec<(String, u32)>>>;

    fn limit_cpu<'a>(&'a self, id: &'a str, millicores: u32) -> BoxFuture<'a, Result<()>>;

    /// Returns the reply, and the tap if one comes with it.
    fn ask_network(&self, request: net::Request) -> BoxFuture<'_, Result<(net::Reply, Option<OwnedFd>)>>;

    /// Returns what measures the host. The core calls this once, as it starts.
    fn open_gauges(&self) -> Result<Arc<dyn Gauges>>;
}

/// Asks the next zygote when one stops half-way, which a restart can make it do.
pub async fn outlasting_restarts<T, F: Future<Output = Result<T>>>(ask: impl Fn() -> F) -> Result<T> {
    for _ in 0..2 {
        match ask().await {
            Err(error) if error.detail == Some(Detail::ZygoteStopped) => {}
            outcome => return outcome,
        }
    }
    ask().await
}
