//! Emptying a host, and bringing back what that paused.

use crate::error::Result;
use crate::parts::Core;
use crate::refuse;
use crate::sandbox::{Handle, PausedBy, Sandbox};
use crate::support::to_completion;
use brood_api::{Drain, Drained, LeftBehind, Undrained};
use futures_util::future::{OptionFuture, join_all};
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

/// Why each sandbox could not be paused, by its id.
type Failures = BTreeMap<String, String>;

/// Refuses new work, waits for sandboxes to end, and pauses the rest.
pub async fn drain(core: &Arc<Core>, request: Drain) -> Result<Drained> {
    let usual_timeout = core.host.settings.now().config.drain_timeout;
    let timeout = request.timeout_ms.map_or(usual_timeout, Duration::from_millis);
    if timeout > MAX_TIMEOUT {
        refuse!(
            BadRequest,
            "the drain's timeout is {} ms, and must be at most 24 hours",
            timeout.as_millis()
        );
    }
    let core = core.clone();
    to_completion(async move {
        wait_for_ends(&core, timeout).await?;
        pause_the_rest(&core).await
    })
    .await
}

/// Takes work again, and resumes what a drain has paused.
pub async fn end_drain(core: &Arc<Core>) -> Result<Undrained> {
    let core = core.clone();
    to_completion(async move {
        core.service.set_draining(false).await;
        Ok(resume_drained(&core).await)
    })
    .await
}

fn check_still_draining(core: &Core) -> Result<()> {
    if core.host.stopping.has_begun() {
        refuse!(Restarting, "the daemon is stopping; the host stays drained, and you can ask again");
    }
    if !core.host.capacity.is_draining() {
        refuse!(Conflict, "the drain was cancelled");
    }
    Ok(())
}

fn is_drained(sandbox: &Sandbox) -> bool {
    sandbox.paused_by() == Some(PausedBy::Drain)
}

async fn wait_for_ends(core: &Core, timeout: Duration) -> Result<()> {
    let deadline = Instant::now() + timeout;
    core.service.set_draining(true).await;
    tracing::info!("draining: what still runs after {timeout:?} is paused");
    while core.host.capacity.sandboxes() > 0 && Instant::now() < deadline {
        check_still_draining(core)?;
        tokio::time::sleep(INTERVAL).await;
    }
    Ok(())
}

async fn pause_the_rest(core: &Core) -> Result<Drained> {
    let registry = &core.sandboxes.registry;
    let _only_one = core.service.drain_lock.lock().await;
    let mut failures = Failures::new();
    let mut patience = core.host.settings.now().config.ready_timeout;
    loop {
        check_still_draining(core)?;
        let mut running = registry.handles(Sandbox::is_running);
        // They were admitted before the drain began, and are still being created.
        let are_more_coming = core.host.capacity.sandboxes() > running.len() as u64;
        running.retain(|sandbox| !failures.contains_key(sandbox.id()));
        if !running.is_empty() {
            let failed = pause_all(core, &running).await?;
            // Those that were written together may have taken the disk from each other, so each gets a second try.
            running.retain(|sandbox| failed.contains_key(sandbox.id()));
            failures.extend(pause_all(core, &running).await?);
        } else if are_more_coming && !patience.is_zero() {
            tokio::time::sleep(INTERVAL).await;
            patience = patience.saturating_sub(INTERVAL);
        } else {
            break;
        }
    }
    let mut left = Vec::new();
    for sandbox in registry.list(Sandbox::is_running) {
        if let Some((id, reason)) = failures.remove_entry(sandbox.id()) {
            tracing::warn!(id, "the drain leaves {id} running: {reason}");
            left.push(LeftBehind { id, reason });
        }
    }
    let paused = registry.list(is_drained).iter().map(|sandbox| sandbox.id().into()).collect();
    Ok(Drained { paused, left })
}

/// How much memory may be on its way to the disk at once.
struct Room {
    mib: u32,
    of_host: Semaphore,
    /// A key whose guests are slow to write out must not hold up the others, so it gets half of the room.
    of_key: BTreeMap<String, Semaphore>,
}

async fn pause_all(core: &Core, sandboxes: &[Handle]) -> Result<Failures> {
    let free_mib = core.host.capacity.describe()?.disk_free_mib;
    let mib = u32::try_from(free_mib / 2).unwrap_or(u32::MAX).clamp(2 * SMALLEST_PAUSE_MIB, PAUSING_MIB);
    let owners = sandboxes.iter().filter_map(|sandbox| sandbox.profile().owner.clone());
    let of_key = owners.map(|owner| (owner, Semaphore::new(mib as usize / 2))).collect();
    let room = Room { mib, of_host: Semaphore::new(mib as usize), of_key };
    let pauses: Vec<_> = sandboxes.iter().map(|sandbox| pause(core, sandbox, &room)).collect();
    let mut failures = Failures::new();
    for (sandbox, outcome) in sandboxes.iter().zip(join_all(pauses).await) {
        if let Err(error) = outcome {
            failures.insert(sandbox.id().into(), error.to_string());
        }
    }
    Ok(failures)
}

async fn pause(core: &Core, sandbox: &Handle, room: &Room) -> Result<()> {
    // The turn comes first, so that a sandbox that is busy takes no room while it waits.
    let turn = sandbox.take_turn().await?;
    let share = turn.sandbox.profile.shape.memory_mib.clamp(SMALLEST_PAUSE_MIB, room.mib / 2);
    let of_key = turn.sandbox.owner().map(|owner| room.of_key[owner].acquire_many(share));
    let _of_key = OptionFuture::from(of_key).await;
    let _of_host = room.of_host.acquire_many(share).await;
    check_still_draining(core)?;
    turn.pause_for_drain().await.map(drop)
}

pub(super) async fn resume_drained(core: &Core) -> Undrained {
    let _only_one = core.service.drain_lock.lock().await;
    let drained = core.sandboxes.registry.handles(is_drained);
    let resumes: Vec<_> = drained.iter().map(|sandbox| resume(core, sandbox)).collect();
    let outcomes: Vec<_> = stream::iter(resumes).buffered(RESUMES_AT_ONCE).collect().await;
    let mut undrained = Undrained::default();
    for (sandbox, outcome) in drained.iter().zip(outcomes) {
        let id = sandbox.id().to_owned();
        match outcome {
            Some(Ok(_)) => undrained.resumed.push(id),
            Some(Err(error)) => undrained.left.push(LeftBehind { id, reason: error.to_string() }),
            None => {}
        }
    }
    undrained
}

/// `None` if it is no longer to be resumed.
async fn resume(core: &Core, sandbox: &Handle) -> Option<Result<Sandbox>> {
    let turn = sandbox.take_turn().await.ok()?;
    if core.host.capacity.is_draining() || core.host.stopping.has_begun() {
        return None;
    }
    turn.resume_after_drain().await
}
