//! Reaching the files of a volume. The host never parses a tenant's disk, so a guest does the work.
//!
//! | the volume has | a read goes through | a change goes through |
//! |---|---|---|
//! | no sandbox | a VM of its own, which only reads unless the journal needs a replay | a VM of its own |
//! | a writer that runs | that sandbox | that sandbox |
//! | a writer that is paused | a VM of its own, which only reads | that sandbox, if it wakes on use |
//! | readers | a VM of its own, which only reads | nothing |

use super::handle::Handle;
use super::parts::Sandboxes;
use super::volume_vms::{VmCall, VolumeTurn};
use super::volumes::needs_replay;
use crate::error::{Context, Result};
use crate::host::keys::Caller;
use crate::refuse;
use crate::state::defaults::{Defaults, Origin};
use crate::vm::tasks::{GuestTask, checked};
use crate::vm::{OpenedVolume, WorkerClient};
use brood_api::ErrorCode;
use brood_wire::agent;
use brood_wire::task::Task;
use brood_wire::volume::{VolumeAction, VolumeTask};
use std::time::{Duration, Instant};

/// Where a volume's own VM has it.
const MOUNT_PATH: &str = "/volume";
const LOOK_INTERVAL: Duration = Duration::from_millis(20);

/// The right to one volume's files.
#[derive(Clone)]
pub struct Grant {
    /// A VM that is started for the volume counts in this caller's quotas.
    pub caller: Caller,
    /// The host's name for the volume.
    pub volume: String,
    /// The grant does not pass to a later volume of that name.
    pub identity: String,
}

/// A guest that has the volume mounted. Keep it for as long as its tasks run.
pub struct VolumeGuest {
    worker: WorkerClient,
    index: usize,
    mount_path: String,
    _call: Option<VmCall>,
}

impl VolumeGuest {
    pub async fn start(&self, path: &str, action: VolumeAction) -> Result<GuestTask> {
        let task = VolumeTask {
            index: self.index.try_into()?,
            mount_path: self.mount_path.clone(),
            path: checked(path.into())?,
            action,
        };
        // These are the defaults of no image: root, in `/`.
        let spec = Defaults::of_template(Origin::default()).task(Task::Volume(task), None)?;
        GuestTask::start(self.worker.clone(), spec).await
    }
}

/// Finds or starts a guest that can read the volume, or also change it.
pub async fn reach(shared: &Sandboxes, grant: &Grant, is_change: bool) -> Result<VolumeGuest> {
    let deadline = Instant::now() + shared.host.settings.now().config.ready_timeout;
    loop {
        if let Some(guest) = try_to_reach(shared, grant, is_change).await? {
            return Ok(guest);
        }
        if Instant::now() > deadline {
            refuse!(
                Conflict,
                "a sandbox is taking the volume {} or letting go of it; try again",
                grant.volume
            );
        }
        tokio::time::sleep(LOOK_INTERVAL).await;
    }
}

/// Returns `None` while the volume is changing hands.
async fn try_to_reach(shared: &Sandboxes, grant: &Grant, is_change: bool) -> Result<Option<VolumeGuest>> {
    let volume = &grant.volume;
    let turn = shared.volumes.vms.take_turn(volume).await;
    if shared.host.volumes.identity(volume).ok().as_ref() != Some(&grant.identity) {
        refuse!(Unauthorized, "the volume {volume} has been removed");
    }
    let users = shared.ledger.users_of(volume);
    // A user that is not in the registry is still being created.
    let holders: Result<Vec<_>> = users.iter().map(|user| shared.registry.get(&user.name)).collect();
    let Ok(holders) = holders else { return Ok(None) };
    let Some(holder) = holders.first() else {
        return in_own_vm(shared, grant, is_change, None, &turn).await;
    };
    let has_writer = !users[0].only_reads;
    if has_writer && (is_change || holder.look(|sandbox| sandbox.is_running())) {
        // A sandbox that wakes needs the turn itself.
        drop(turn);
        return in_sandbox(holder, volume, is_change).await;
    }
    if is_change {
        refuse!(Conflict, "the volume {volume} has one writer or many readers, and {} reads it", holder.id());
    }
    in_own_vm(shared, grant, is_change, Some(holder), &turn).await
}

async fn in_sandbox(writer: &Handle, volume: &str, is_change: bool) -> Result<Option<VolumeGuest>> {
    let worker = match writer.awake().await {
        Err(_) if !writer.look(|sandbox| sandbox.is_alive()) => return Ok(None),
        Err(error) if error.code == ErrorCode::Paused && !is_change => return Ok(None),
        awake => {
            awake.with_context(|| format!("the volume {volume} has one writer, which is {}", writer.id()))?
        }
    };
    let mounts = &writer.profile().volumes;
    let index = mounts.iter().position(|mount| mount.volume == volume).context("a holder has the volume")?;
    Ok(Some(VolumeGuest { worker, index, mount_path: mounts[index].path.clone(), _call: None }))
}

/// A VM that only reads leaves the disk as it is. So saved memory still fits it, be that a paused `holder`'s, an
/// unclaimed sandbox's or a backup's.
async fn in_own_vm(
    shared: &Sandboxes,
    Grant { caller, volume, .. }: &Grant,
    is_change: bool,
    holder: Option<&Handle>,
    turn: &VolumeTurn,
) -> Result<Option<VolumeGuest>> {
    let vms = &shared.volumes.vms;
    let call = match vms.join(volume, is_change, turn).await {
        Some(call) => call,
        None => {
            let Some(opened) = open(shared, volume, is_change, holder)? else { return Ok(None) };
            let started = vms.start(caller, volume, opened, turn).await;
            started.with_context(|| format!("cannot start a VM for the volume {volume}"))?
        }
    };
    Ok(Some(VolumeGuest {
        worker: call.worker(),
        index: 0,
        mount_path: MOUNT_PATH.into(),
        _call: Some(call),
    }))
}

/// Returns `None` if a worker's lock is in the way.
fn open(
    shared: &Sandboxes,
    volume: &str,
    is_change: bool,
    holder: Option<&Handle>,
) -> Result<Option<OpenedVolume>> {
    let lock = |read_only| -> Result<_> {
        let mount = agent::Volume { path: MOUNT_PATH.into(), read_only };
        Ok(shared.volumes.try_lock(volume, read_only)?.map(|file| OpenedVolume { mount, file }))
    };
    if is_change {
        return lock(false);
    }
    let Some(opened) = lock(true)? else { return Ok(None) };
    if !needs_replay(&opened.file)? {
        return Ok(Some(opened));
    }
    if let Some(holder) = holder {
        refuse!(
            Conflict,
            "{} was cut off while it had the volume {volume}; resume it, or remove it",
            holder.id()
        );
    }
    drop(opened);
    lock(false)
}
