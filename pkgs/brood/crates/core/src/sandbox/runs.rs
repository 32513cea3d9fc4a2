//! Sandboxes that were made for one command, and end with that command's request.

use super::handle::Handle;
use crate::error::{Context, Result};
use crate::state::record::Purpose;
use crate::vm::{Ending, Launcher, saving};
use brood_api::EndCause;

/// Dropping it ends the sandbox.
pub struct RunGuard {
    sandbox: Handle,
    /// How the command ended. With none, its client has left.
    pub outcome: Option<Ending>,
}

impl RunGuard {
    /// For the request that has just created the sandbox. `None` unless that was made for one command.
    pub fn for_new(sandbox: &Handle) -> Option<Self> {
        let is_run = sandbox.look(|sandbox| sandbox.profile.purpose == Purpose::Run);
        is_run.then(|| Self { sandbox: sandbox.clone(), outcome: None })
    }

    /// For a client that comes back. `None` unless the sandbox is an earlier daemon's run, which nobody has taken over.
    pub fn for_orphan(sandbox: &Handle) -> Option<Self> {
        if sandbox.adopt_orphan() { Self::for_new(sandbox) } else { None }
    }

    /// This comes before the client hears that the command has ended.
    pub async fn write_out_volumes(&self, launcher: &Launcher) -> Result<()> {
        if !self.sandbox.look(|sandbox| sandbox.profile.writes_to_volumes()) {
            return Ok(());
        }
        let written = async { saving::write_out_volumes(launcher, &self.sandbox.worker()?).await };
        Box::pin(written).await.context("the command ended, but its last writes to its volumes are lost")
    }
}

impl Drop for RunGuard {
    fn drop(&mut self) {
        let abandoned = || Ending::new(EndCause::Abandoned, "its client left");
        self.sandbox.end(self.outcome.take().unwrap_or_else(abandoned));
    }
}
