//! The ownership of one worker. Dropping it kills the worker.

use super::claim::Claim;
use super::client::WorkerClient;
use super::connection;
use super::ending::Ending;
use crate::host::bulk::Flow;
use crate::state::pins::Pins;
use crate::state::record::Record;
use brood_api::{EndCause, ErrorCode};
use brood_wire::net::Interface;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;
use tokio::sync::mpsc;

pub struct Worker {
    pub id: String,
    pub pid: u32,
    /// `None` in one that was adopted, whose greeting has it.
    interface: Option<Interface>,
    client: WorkerClient,
    claim: Arc<Claim>,
}

impl Worker {
    /// `exit` becomes readable once the process is gone.
    pub(super) fn new(
        claim: Claim,
        pid: u32,
        exit: AsyncFd<OwnedFd>,
        stream: UnixStream,
        flow: Flow,
        interface: Option<Interface>,
        pins: Pins,
    ) -> Self {
        let claim = Arc::new(claim);
        let (outbox, queue) = mpsc::unbounded_channel();
        let client = WorkerClient::new(outbox, flow, pins);
        tokio::spawn(connection::run(claim.clone(), stream, exit, queue, client.shared.clone()));
        Self { id: claim.id.clone(), pid, interface, client, claim }
    }

    /// Tells the next daemon of a sandbox that is not in the database, even if its worker is slow to answer or has
    /// ended. The folder is in memory, so this is quick.
    pub fn write_lease_file(&self, record: &Record) {
        if let Err(error) = std::fs::write(&self.claim.lease, record.encode()) {
            tracing::warn!("cannot write {}: {error}", self.claim.lease.display());
        }
    }

    pub fn address(&self) -> Option<String> {
        let interface = self.interface.or_else(|| self.shared.hello.get()?.interface)?;
        Some(interface.address.to_string())
    }

    /// Kills it, and returns once nothing is left that bears its id. Those who wait on it hear that it was paused.
    pub async fn retire(self, why: &str) {
        self.end(Ending { code: ErrorCode::Paused, ..Ending::new(EndCause::Deleted, why) });
        self.exited().await;
    }

    pub fn client(&self) -> WorkerClient {
        self.client.clone()
    }
}

impl std::ops::Deref for Worker {
    type Target = WorkerClient;

    fn deref(&self) -> &WorkerClient {
        &self.client
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.kill("it was deleted");
        self.pins.release();
    }
}
