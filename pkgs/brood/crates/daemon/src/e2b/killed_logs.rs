//! The logs of the sandboxes that each key killed last. The core forgets a sandbox with its kill, and E2B's clients
//! still read or follow its log afterwards.

use brood_core::clock::epoch_ms;
use brood_core::host::keys::Caller;
use brood_core::sandbox::Handle;
use brood_core::sandbox::log::{Entry, Level, Topic};
use brood_core::support::lock;
use std::collections::{HashMap, VecDeque};
use std::sync::Mutex;

const MAX_FOR_EACH_KEY: usize = 16;

struct KilledLog {
    id: String,
    entries: Vec<Entry>,
}

/// By the name of the key that a sandbox belonged to.
#[derive(Default)]
pub struct KilledLogs(Mutex<HashMap<Option<String>, VecDeque<KilledLog>>>);

impl KilledLogs {
    /// Copies the log of a sandbox that is about to be killed.
    pub fn keep(&self, sandbox: &Handle) {
        let mut entries = sandbox.log_entries();
        let at_ms = entries.last().map_or(0, |last| last.at_ms + 1).max(epoch_ms());
        entries.push(Entry {
            at_ms,
            level: Level::Info,
            topic: Topic::Sandbox,
            message: "the sandbox was killed".into(),
        });
        let mut by_owner = lock(&self.0);
        let logs = by_owner.entry(sandbox.profile().owner.clone()).or_default();
        logs.truncate(MAX_FOR_EACH_KEY - 1);
        logs.push_front(KilledLog { id: sandbox.id().into(), entries });
    }

    pub fn find(&self, caller: &Caller, id: &str) -> Option<Vec<Entry>> {
        let by_owner = lock(&self.0);
        let visible = by_owner.iter().filter(|(owner, _)| caller.sees(owner.as_deref()));
        let log = visible.flat_map(|(_, logs)| logs).find(|log| log.id == id)?;
        Some(log.entries.clone())
    }

    pub fn forget_key(&self, name: &str) {
        lock(&self.0).remove(&Some(name.into()));
    }
}
