//! Pulls images from registries into a cache of blobs.

mod auth;
mod cache;
mod connect;
mod fault;
mod http;
mod manifest;
mod pull;
mod scratch;
mod session;
mod source;
mod url;

use brood_api::{BuildEvent, Credential, Pull};
use std::collections::BTreeMap;
use std::time::Duration;

pub use cache::{Blob, Cache};
pub use pull::Resolved;

/// Who pulls, and how.
pub struct Access<'a> {
    pub registries: &'a BTreeMap<String, brood_config::Registry>,
    /// For connecting, and for each silence.
    pub timeout: Duration,
    /// The name of a key that is not an admin's.
    pub tenant: Option<&'a str>,
    pub pull: Pull,
    /// By `HOST[:PORT]`. A mirror gets only its own entry.
    pub credentials: BTreeMap<String, Credential>,
    pub report: &'a (dyn Fn(BuildEvent) + Sync),
    /// Told how many bytes of layers are about to be downloaded. Its error ends the pull.
    pub make_room: &'a (dyn Fn(u64) -> anyhow::Result<()> + Sync),
}

/// Runs `work` off the runtime's thread.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> std::io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
