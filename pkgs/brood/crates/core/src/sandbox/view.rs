//! What a sandbox's driver shows to everybody else.

use super::machine::Activity;
use super::model::Sandbox;
use crate::error::Result;
use crate::refuse;
use crate::state::defaults::Defaults;
use crate::state::label::Label;
use crate::vm::{Launcher, WorkerClient};
use std::sync::Arc;

pub struct View {
    pub sandbox: Sandbox,
    pub activity: Activity,
    /// It is there while the sandbox runs, but for the middle of a rollback.
    pub guest: Option<Guest>,
}

/// The way into a running sandbox.
#[derive(Clone)]
pub struct Guest {
    pub worker: WorkerClient,
    /// `None` in an adopted sandbox, whose worker's label has them.
    pub defaults: Option<Arc<Defaults>>,
}

impl View {
    /// Fails unless the sandbox runs, and says what it does instead.
    pub fn guest(&self) -> Result<Guest> {
        self.sandbox.running()?;
        let id = self.sandbox.id();
        match self.guest.clone() {
            Some(guest) => Ok(guest),
            None if self.activity == Activity::Changing => {
                refuse!(RolledBack, "the sandbox {id} is being rolled back")
            }
            None => refuse!(GuestFailed, "the sandbox {id} has ended"),
        }
    }

    /// Whether its VM has ended, and the driver has yet to finish what follows from that.
    pub fn is_closing(&self) -> bool {
        let has_dead_worker = self.guest.as_ref().is_some_and(|guest| guest.worker.ending().is_some());
        self.activity == Activity::Closing || has_dead_worker
    }
}

impl Guest {
    /// Returns what its commands inherit.
    pub async fn defaults(&self, launcher: &Launcher) -> Result<Arc<Defaults>> {
        if let Some(defaults) = &self.defaults {
            return Ok(defaults.clone());
        }
        match Label::of(launcher.in_time("reaching the worker", self.worker.hello()).await?) {
            Some(Label::Lease(_, defaults)) => Ok(defaults.into()),
            _ => refuse!(Internal, "the sandbox's worker holds no lease"),
        }
    }
}
