//! Emptying a host, and bringing back what that paused.

use super::pause::Pauser;
use crate::daemon::Daemon;
use crate::error::refuse;
use anyhow::Result;
use brood_api::{Drain, Drained, LeftBehind, ResumeSandbox, Sandbox, SandboxState, Undrained};
use futures_util::future::{self, OptionFuture};
use futures_util::{StreamExt, stream};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};
use tokio::sync::Semaphore;

const MAX_TIMEOUT: Duration = Duration::from_hours(24);
/// How much memory is written at once. It keeps a fast disk busy, and a slow one still finishes each pause in time.
const PAUSING_MIB: u32 = 32 << 10;
/// Each pause counts for at least this much, since it also takes descriptors and a thread.
const SMALLEST_PAUSE_MIB: u32 = 256;
/// A resume is work for the CPU.
const RESUMES_AT_ONCE: usize = 4;
const INTERVAL: Duration = Duration::from_millis(100);

impl Daemon {
    fn ids(&self, wanted: impl Fn(&Sandbox) -> bool) -> Vec<String> {
        self.sandboxes.list(wanted).into_iter().map(|it| it.id).collect()
    }

    fn check_still_draining(&self) -> Result<()> {
        if self.stopping.has_begun() {
            refuse!(Restarting, "the daemon is stopping; the host stays drained, and you can ask again");
        }
        if !self.launcher.capacity.is_draining() {
            refuse!(Conflict, "the drain was cancelled");
        }
        Ok(())
    }

    pub async fn drain(self: Arc<Self>, request: Drain) -> Result<Drained> {
        let (config, capacity) = (&self.launcher.settings.now().config, &self.launcher.capacity);
        let timeout = request.timeout_ms.map_or(config.drain_timeout, Duration::from_millis);
        if timeout > MAX_TIMEOUT {
            refuse!(
                BadRequest,
                "the drain's timeout is {} ms, and must be at most 24 hours",
                timeout.as_millis()
            );
        }
        let deadline = Instant::now() + timeout;
        self.service.set_draining(true).await;
        tracing::info!("draining: what still runs after {timeout:?} is paused");
        while capacity.sandboxes() > 0 && Instant::now() < deadline {
            self.check_still_draining()?;
            tokio::time::sleep(INTERVAL).await;
        }

        let (_turn, mut failures) = (self.service.turn.lock().await, BTreeMap::new());
        let (is_running, mut waited) = (|it: &Sandbox| it.state == SandboxState::Running, Duration::ZERO);
        loop {
            self.check_still_draining()?;
            let untried = self.ids(|it| is_running(it) && !failures.contains_key(&it.id));
            // Those that were admitted before the drain began, and are still being created.
            let are_coming = capacity.sandboxes() > self.ids(is_running).len() as u64;
            if !untried.is_empty() {
                let failed = self.pause_all(untried).await?;
                // Those that were written together may have taken the disk from each other.
                failures.extend(self.pause_all(failed.into_keys().collect()).await?);
            } else if are_coming && waited < config.ready_timeout {
                tokio::time::sleep(INTERVAL).await;
                waited += INTERVAL;
            } else {
                break;
            }
        }
        let left = self.ids(is_running).into_iter().filter_map(|id| failures.remove_entry(&id));
        let left: Vec<_> = left.map(|(id, reason)| LeftBehind { id, reason }).collect();
        for LeftBehind { id, reason } in &left {
            tracing::warn!(id, "the drain leaves {id} running: {reason}");
        }
        Ok(Drained { paused: self.ids(|it| it.drained), left })
    }

    /// Returns why, for each that fails.
    async fn pause_all(&self, ids: Vec<String>) -> Result<BTreeMap<String, String>> {
        let free_mib = self.launcher.capacity.describe()?.disk_free_mib;
        let mib = u32::try_from(free_mib / 2).unwrap_or(u32::MAX).clamp(2 * SMALLEST_PAUSE_MIB, PAUSING_MIB);
        let room = Semaphore::new(mib as usize);
        // A key whose guests are slow to write out must not hold up the others, so it gets half of the room.
        let sandboxes = Vec::from_iter(ids.iter().filter_map(|id| self.sandboxes.get(id).ok()));
        let owners = sandboxes.iter().filter_map(|it| it.owner.as_ref());
        let halves = BTreeMap::from_iter(owners.map(|owner| (owner, Semaphore::new(mib as usize / 2))));
        let pause = async |sandbox: &Sandbox| {
            let share = sandbox.memory_mib.clamp(SMALLEST_PAUSE_MIB, mib / 2);
            let _turn = self.sandboxes.turn(&sandbox.id).await;
            let half = sandbox.owner.as_ref().map(|owner| halves[owner].acquire_many(share));
            let _of_half = OptionFuture::from(half).await;
            let _of_room = room.acquire_many(share).await;
            self.pause_for_drain(sandbox.id.clone()).await
        };
        let mut pauses = Vec::new();
        for sandbox in &sandboxes {
            pauses.push(pause(sandbox));
        }
        Ok(future::join_all(pauses).await.into_iter().flatten().collect())
    }

    /// In its turn. Returns its id and why, if it fails.
    async fn pause_for_drain(&self, id: String) -> Option<(String, String)> {
        self.check_still_draining().ok()?;
        let error = self.pause_in_turn(&id, Pauser::Drain).await.err()?;
        Some((id, format!("{error:#}")))
    }

    pub async fn end_drain(self: Arc<Self>) -> Undrained {
        self.service.set_draining(false).await;
        self.resume_drained().await
    }

    pub async fn resume_drained(self: &Arc<Self>) -> Undrained {
        let (_turn, mut outcome) = (self.service.turn.lock().await, Undrained::default());
        let resumes = stream::iter(self.ids(|it| it.drained)).map(|id| self.clone().resume_after_drain(id));
        for (id, resumed) in resumes.buffered(RESUMES_AT_ONCE).collect::<Vec<_>>().await.into_iter().flatten()
        {
            match resumed {
                Ok(()) => outcome.resumed.push(id),
                Err(error) => {
                    let reason = format!("{error:#}");
                    tracing::warn!(id, "{id} stays paused after the drain: {reason}");
                    self.sandboxes.set_warning(&id, Some(format!("{STILL_PAUSED}{reason}")));
                    outcome.left.push(LeftBehind { id, reason });
                }
            }
        }
        outcome
    }

    /// `None` if it is no longer to be resumed.
    async fn resume_after_drain(self: Arc<Self>, id: String) -> Option<(String, Result<()>)> {
        let _turn = self.sandboxes.turn(&id).await;
        let record = self.sandboxes.record(&id).ok().filter(|it| it.sandbox.drained)?;
        if self.launcher.capacity.is_draining() || self.stopping.has_begun() {
            return None;
        }
        let files = self.saved_files(&record)?;
        Some((id, self.resume_in_turn(record, &files, &ResumeSandbox::default()).await.map(drop)))
    }
}

/// How the warning begins.
pub const STILL_PAUSED: &str = "it could not be resumed after a drain: ";
