//! What the adapter's routes share. None of it outlives the daemon.

use super::builds::Builds;
use super::killed_logs::KilledLogs;
use axum::extract::FromRef;
use brood_core::Core;
use brood_core::support::lock;
use std::sync::Arc;

/// A handler takes whichever of these it needs.
#[derive(Clone)]
pub struct RouterState {
    core: Arc<Core>,
    builds: Arc<Builds>,
    killed_logs: Arc<KilledLogs>,
}

impl RouterState {
    pub fn new(core: Arc<Core>) -> Self {
        let builds = Arc::new(Builds::default());
        let to_forget = builds.clone();
        lock(&core.key_forgetters).push(Box::new(move |name| to_forget.forget_key(name)));
        let killed_logs = Arc::new(KilledLogs::default());
        let to_forget = killed_logs.clone();
        lock(&core.key_forgetters).push(Box::new(move |name| to_forget.forget_key(name)));
        Self { core, builds, killed_logs }
    }
}

impl FromRef<RouterState> for Arc<Core> {
    fn from_ref(state: &RouterState) -> Self {
        state.core.clone()
    }
}

impl FromRef<RouterState> for Arc<Builds> {
    fn from_ref(state: &RouterState) -> Self {
        state.builds.clone()
    }
}

impl FromRef<RouterState> for Arc<KilledLogs> {
    fn from_ref(state: &RouterState) -> Self {
        state.killed_logs.clone()
    }
}
