//! What changes a sandbox after its creation.
//!
//! Changes to one sandbox take turns. Each should run as a task of its own, so that a client that hangs up cannot leave
//! it half-done. Deleting a sandbox that runs waits for no turn, and makes the change in progress fail.

mod drain;
mod fork;
mod pause;
mod timeouts;

use crate::daemon::Daemon;
use crate::error::bad_request;
use crate::keys::Caller;
use crate::label::Record;
use crate::network;
use crate::store::{Artifact, Kind};
use crate::worker::Line;
use crate::{defaults::Defaults, saved};
use anyhow::Result;
use brood_api::limits;
use brood_api::{Network, Sandbox, SandboxState};
use brood_wire::worker::Call;
use std::sync::Arc;

impl Daemon {
    /// For work in the guest. It waits out a pause in progress, and resumes a sandbox that is to wake on use, or
    /// that a drain has paused.
    pub async fn awake(self: &Arc<Self>, id: &str) -> Result<Line> {
        // First, so that its timeout cannot pause it again between the resume and the request.
        let visit = self.sandboxes.visit(id)?;
        if self.sandboxes.is_changing(id) {
            drop(self.sandboxes.turn(id).await);
        }
        if self.sandboxes.look(id, |it| it.state == SandboxState::Paused && (it.wake || it.drained))? {
            tokio::spawn(self.clone().wake(id.into())).await??;
        }
        Ok(self.sandboxes.line(id)?.during(visit))
    }

    /// Waits for the sandbox's turn, and then until a crash of its VM is dealt with.
    pub async fn turn_to_change(&self, id: &str) -> Result<(tokio::sync::OwnedMutexGuard<()>, Record)> {
        let turn = self.sandboxes.turn(id).await;
        self.sandboxes.inspect(id).await?;
        Ok((turn, self.sandboxes.record(id)?))
    }

    pub fn saved_files(&self, record: &Record) -> Option<Arc<Artifact>> {
        record.saved.as_ref().map(|name| self.launcher.store.hold(Kind::Saved, name))
    }

    /// Of a sandbox that runs or is paused.
    async fn defaults_of(&self, record: &Record) -> Result<Arc<Defaults>> {
        match self.saved_files(record) {
            Some(files) => Ok(saved::read_defaults(&files.path).await?.into()),
            None => self.sandboxes.defaults(&record.sandbox.id).await,
        }
    }

    pub async fn set_timeout(self: Arc<Self>, id: String, ms: u64) -> Result<Sandbox> {
        limits::timeout(ms).map_err(bad_request)?;
        let _turn = self.sandboxes.turn(&id).await;
        self.extend(&id, ms).await
    }

    async fn extend(&self, id: &str, ms: u64) -> Result<Sandbox> {
        let (defaults, mut record) = (self.sandboxes.defaults(id).await?, self.sandboxes.record(id)?);
        record.set_timeout(Some(ms));
        let call = Call::Extend { label: record.label(&defaults), timeout: record.worker_timeout() };
        self.launcher.in_time("reaching the worker", self.sandboxes.line(id)?.call(call, Vec::new())).await?;
        let change = |it: &mut Record| {
            it.timeout_ms = record.timeout_ms;
            it.deadline = record.deadline;
            it.sandbox.expires_at = record.sandbox.expires_at;
        };
        self.sandboxes.update(id, change).await
    }

    /// A paused sandbox gets it when it is resumed.
    pub async fn set_network(
        self: Arc<Self>,
        caller: Caller,
        id: String,
        network: Network,
    ) -> Result<Sandbox> {
        let (_turn, mut record) = self.turn_to_change(&id).await?;
        let defaults = self.defaults_of(&record).await?;
        // An admin may have opened more for this one than its template does.
        network::check(&network, &record.sandbox.network, caller.is_admin())
            .or_else(|_| network::check(&network, &defaults.origin.network, false))?;
        if record.sandbox.state != SandboxState::Paused {
            let line = self.sandboxes.line(&id)?;
            self.launcher.workers.net.set_policy(&id, &network).await?;
            record.sandbox.network = network.clone();
            let (label, network_bytes_per_second) =
                (record.label(&defaults), network::bytes_per_second(&network));
            line.tell(Call::Amend { label, network_bytes_per_second }, Vec::new());
        }
        self.sandboxes.update(&id, |record| record.sandbox.network = network).await
    }
}
