//! The ways in which a sandbox stops running: it ends, goes back to its last pause, or is removed.

use super::history::List;
use super::{Entry, Registry, Sandboxes};
use crate::kept::{Current, sandbox_subject};
use crate::label::{Purpose, Record};
use crate::worker::{Claim, Ending, Line};
use crate::{lock, stamps, volumes};
use anyhow::{Context, Result};
use brood_api::{EndCause, SandboxState};
use futures_util::future::OptionFuture;
use std::sync::Arc;
use std::time::Duration;

const CONSOLE_TAIL: usize = 2 << 10;
const WRITES_LOST: &str = "its last writes to its volumes are lost";

/// Ends the sandbox of a `run` when its command's request does.
pub struct Run {
    sandboxes: Arc<Sandboxes>,
    id: String,
    pub outcome: Option<(EndCause, String)>,
}

impl Run {
    /// Before the client hears that the command has ended.
    pub async fn write_out_volumes(&self) -> Result<()> {
        if !self.sandboxes.with(&self.id, |entry| entry.record.writes_to_volumes())? {
            return Ok(());
        }
        let written =
            async { volumes::write_out(&self.sandboxes.line(&self.id)?, &self.sandboxes.launcher).await };
        written.await.context("the command ended, but its last writes to its volumes are lost")
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let (cause, reason) = self.outcome.take().unwrap_or((EndCause::Abandoned, "its client left".into()));
        self.sandboxes.end(&self.id, Ending::new(cause, reason));
    }
}

fn list_of(record: &Record) -> List {
    List { owner: record.sandbox.owner.clone(), is_kept: record.purpose == Purpose::Kept }
}

impl Sandboxes {
    /// `None` unless the sandbox was made for one command, and is new or has lost its client.
    pub fn claim_run(self: &Arc<Self>, id: &str, is_new: bool) -> Option<Run> {
        let mut registry = lock(&self.registry);
        let entry = registry.entries.get_mut(id).filter(|entry| entry.record.purpose == Purpose::Run)?;
        (is_new || std::mem::take(&mut entry.orphan)).then(|| Run {
            sandboxes: self.clone(),
            id: id.into(),
            outcome: None,
        })
    }

    /// One that an earlier release saw crash still goes back to its last pause.
    pub(super) fn adopt_ended(self: &Arc<Self>, mut record: Record) {
        let id = record.sandbox.id.clone();
        if self.launcher.keeper.current(&sandbox_subject(&id)).is_none() {
            self.track(record, None, None);
            return self.remember(&mut lock(&self.registry), &id);
        }
        let sandbox = &mut record.sandbox;
        let cause = sandbox.end_cause.take().unwrap_or(EndCause::Failed);
        let reason = sandbox.end_reason.take().unwrap_or_default();
        sandbox.state = SandboxState::Running;
        sandbox.ended_at = None;
        sandbox.console_tail = None;
        self.track(record, None, None);
        self.end(&id, Ending::new(cause, reason));
    }

    /// Kills it if need be. The first end counts, and the worker's own comes first.
    pub fn end(self: &Arc<Self>, id: &str, ending: Ending) {
        self.end_holding(id, ending, None);
    }

    pub(super) fn end_holding(self: &Arc<Self>, id: &str, ending: Ending, claim: Option<Claim>) {
        let mut registry = lock(&self.registry);
        let running = |entry: &&mut Entry| entry.record.sandbox.state == SandboxState::Running;
        let Some(entry) = registry.entries.get_mut(id).filter(running) else { return };
        let ending = entry.vm.as_ref().and_then(|(worker, _)| worker.ending().cloned()).unwrap_or(ending);
        entry.defaults = None;
        entry.orphan = false;
        match self.launcher.keeper.current(&sandbox_subject(id)).filter(|_| ending.cause.is_crash()) {
            Some(last_pause) => self.go_back(entry, last_pause, ending, claim),
            None => {
                self.end_for_good(entry, ending, claim);
                self.remember(&mut registry, id);
            }
        }
    }

    fn go_back(
        self: &Arc<Self>,
        entry: &mut Entry,
        last_pause: Current,
        ending: Ending,
        claim: Option<Claim>,
    ) {
        self.launcher.events.interrupted(&entry.record.sandbox, ending.cause, &ending.reason);
        entry.record = entry.record.paused(last_pause.name, last_pause.paused_at).interrupted(&ending.reason);
        entry.pins = self.pins_of(&entry.record);
        let worker = entry.vm.take().map(|(worker, _)| worker);
        let closed = entry.closing.insert(Arc::default()).clone();
        let id = entry.record.sandbox.id.clone();
        // A resume looks again, but one of an earlier release would not.
        if let Err(error) = stamps::spoil_memory_if_stale(&entry.record, &self.launcher.store) {
            tracing::warn!(id, "cannot compare {id} with its volumes: {error:#}");
        }
        // Until this is stored, its row says that it runs, and the next daemon would do the same.
        drop(self.db.put_sandbox(&entry.record, ending.console));
        let sandboxes = self.clone();
        tokio::spawn(async move {
            let id = &id;
            // A resume gives its worker the same id, so nothing may be left of this one.
            OptionFuture::from(worker.map(|worker| worker.retire("it has crashed"))).await;
            drop(claim);
            sandboxes.try_to_keep(id).await;
            let _ = sandboxes.with(id, |entry| entry.closing = None);
            let _ = closed.set(());
        });
    }

    fn end_for_good(self: &Arc<Self>, entry: &mut Entry, ending: Ending, claim: Option<Claim>) {
        let Ending { cause, reason, console, .. } = ending;
        let worker = entry.vm.take().map(|(worker, _)| worker);
        let pins = std::mem::take(&mut entry.pins);
        let writes_to_volumes = entry.record.writes_to_volumes();
        let sandbox = &mut entry.record.sandbox;
        self.launcher.events.ended(sandbox, cause, &reason);
        sandbox.state =
            if cause == EndCause::HostRestarted { SandboxState::Lost } else { SandboxState::Ended };
        sandbox.worker_pid = None;
        sandbox.address = None;
        sandbox.ended_at = Some(crate::timestamp(Duration::ZERO));
        sandbox.end_cause = Some(cause);
        sandbox.end_reason = Some(reason);
        let id = sandbox.id.clone();
        entry.ports = None;

        let closed = entry.closing.insert(Arc::default()).clone();
        let sandboxes = self.clone();
        tokio::spawn(async move {
            if let Some(worker) = worker.as_ref().filter(|_| writes_to_volumes)
                && let Err(error) = sandboxes.write_out_volumes(worker).await
            {
                tracing::warn!(id, "{id}: {error:#}");
                sandboxes.set_warning(&id, Some(format!("{error:#}")));
            }
            let console = match worker.as_ref().filter(|worker| worker.ending().is_none()) {
                Some(worker) => sandboxes.launcher.in_probe_time(worker.console()).await.unwrap_or_default(),
                None => console,
            };
            worker.iter().for_each(|worker| worker.kill("it has ended"));
            let stored = sandboxes.with(&id, |entry| {
                let tail = String::from_utf8_lossy(&console[console.len().saturating_sub(CONSOLE_TAIL)..]);
                entry.record.sandbox.console_tail = Some(tail.into());
                entry.closing = None;
                sandboxes.db.put_sandbox(&entry.record, console)
            });
            let _ = closed.set(());
            // Until then, the worker's files are all that could tell the next daemon.
            OptionFuture::from(stored.ok()).await;
            sandboxes.try_to_keep(&id).await;
            drop((worker, claim, pins));
        });
    }

    /// For a guest that is about to be killed, unless it has ended already.
    async fn write_out_volumes(&self, line: &Line) -> Result<()> {
        if line.ending().is_some() {
            return Ok(());
        }
        let written = volumes::write_out(line, &self.launcher).await;
        // A pause or another removal came first, and wrote them out itself.
        let was_overtaken = line.ending().is_some_and(|ending| ending.cause == EndCause::Deleted);
        if was_overtaken { Ok(()) } else { written.context(WRITES_LOST) }
    }

    /// Adds an ended sandbox to the history, and forgets those that it crowds out.
    fn remember(&self, registry: &mut Registry, id: &str) {
        let list = list_of(&registry.entries[id].record);
        let limit = self.launcher.settings.now().config.history.into();
        for oldest in registry.ended.add(list, id.into(), limit) {
            registry.remove(&oldest);
            self.db.delete_sandbox(oldest);
        }
    }

    pub fn retire_history(&self, is_key_gone: impl Fn(&str) -> bool) {
        lock(&self.registry).ended.retire(is_key_gone);
    }

    /// Works in any state. By the time that it returns, no later daemon can adopt the VM. It removes the sandbox
    /// and still fails if writes to its volumes are lost.
    pub async fn remove(&self, id: &str) -> Result<()> {
        let mut written = Ok(());
        if let Ok(line) = self.line(id)
            && self.with(id, |entry| entry.record.writes_to_volumes())?
        {
            written = self.write_out_volumes(&line).await;
        }
        // One that has just ended may still be writing out its volumes.
        let is_paused = self.inspect(id).await?.state == SandboxState::Paused;
        // A resume has a worker that is not in the registry yet.
        let turn = OptionFuture::from(is_paused.then(|| self.turn(id))).await;
        if turn.is_some() && self.line(id).is_ok() {
            // That resume came first, so it has volumes to write out again.
            drop(turn);
            return Box::pin(self.remove(id)).await;
        }
        let record = self.record(id)?;
        if record.sandbox.state.is_alive() {
            self.launcher.events.ended(&record.sandbox, EndCause::Deleted, "it was deleted");
        } else {
            lock(&self.registry).ended.remove(list_of(&record), id);
        }
        // Its files outlast its row.
        let _pins = lock(&self.registry).remove(id).map(|entry| entry.pins);
        self.db.delete_sandbox(id.into());
        self.db.flush().await;
        self.try_to_keep(id).await;
        written.with_context(|| format!("the sandbox {id} is removed"))
    }
}
