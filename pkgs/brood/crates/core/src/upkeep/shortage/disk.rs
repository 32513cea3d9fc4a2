//! Tells each worker below how much free space its guest's writes must wait.

use super::parties::{INTERVAL, parties, pids};
use crate::error::Result;
use crate::host::disk_share::Disk;
use crate::host::quotas::RunningDisks;
use crate::parts::Core;
use crate::sandbox::Status;
use crate::support::blocking;
use crate::vm::{Ending, MeasuredVm};
use brood_api::{ErrorCode, Volume};
use brood_wire::worker::Call;
use futures_util::future::join_all;
use std::collections::HashMap;
use std::sync::Arc;

/// A party is measured from when it could be this near to its share, which is more than it writes between two looks.
const NEAR_BYTES: u64 = 8 << 30;
/// So much of each running sandbox's own disk counts in no quota, so that a key at its quota can still use what it has.
const UNCOUNTED_BYTES: u64 = 32 << 20;
const OVER_QUOTA: &str = "its key is over its quota of storage";
const OVER_SHARE: &str = "the host's disk is full, and it has had its share";

/// What each worker was last told, by its pid.
type Floors = HashMap<u32, u64>;

struct Verdict {
    floor: u64,
    /// The bytes on its VMs' own disks, if they were measured.
    written: u64,
    is_over_quota: bool,
}

pub async fn guard_disk(core: Arc<Core>) {
    let mut told = Floors::new();
    let mut last_seen = None;
    loop {
        tokio::time::sleep(INTERVAL).await;
        if let Err(error) = look_at_disk(&core, &mut told, &mut last_seen).await {
            tracing::warn!("cannot share out the disk: {error}");
        }
    }
}

async fn look_at_disk(core: &Arc<Core>, told: &mut Floors, last_seen: &mut Option<Disk>) -> Result<()> {
    let pids = pids(core);
    if pids.is_empty() && told.is_empty() {
        return Ok(());
    }
    let disk = Disk::of(&core.host.capacity)?;
    let all_can_write = told.values().all(|floor| *floor <= disk.free);
    let are_the_same = pids.len() == told.len() && pids.iter().all(|pid| told.contains_key(pid));
    if last_seen.replace(disk) == Some(disk) && all_can_write && are_the_same {
        return Ok(());
    }
    let host = core.host.clone();
    let volumes = &blocking(move || host.volumes.list()).await?;
    let told_before = &std::mem::take(told);
    // Each party is told as soon as it is measured, so that a slow worker holds up no other.
    let outcomes = parties(core).into_iter().map(|party| async move {
        let verdict = judge(core, &party, disk, volumes).await;
        let impose = |vm: &Arc<MeasuredVm>| {
            Some((vm.pid, impose(core, vm, &verdict, told_before.get(&vm.pid), disk)?))
        };
        let floors = Vec::from_iter(party.iter().filter_map(impose));
        let at_work = RunningDisks { bytes: verdict.written, is_over_quota: verdict.is_over_quota };
        (floors, party[0].owner.clone().map(|owner| (owner, at_work)))
    });
    let (floors, at_work): (Vec<_>, Vec<_>) = join_all(outcomes).await.into_iter().unzip();
    told.extend(floors.into_iter().flatten());
    core.ledger.note_running_disks(at_work.into_iter().flatten().collect());
    Ok(())
}

async fn judge(core: &Core, party: &[Arc<MeasuredVm>], disk: Disk, volumes: &[Volume]) -> Verdict {
    let owner = party[0].owner.as_deref();
    let stored = match owner {
        Some(owner) => core.ledger.bytes_stored_by(owner, volumes),
        None => {
            let mounted = volumes.iter().filter(|volume| party[0].volumes.contains(&volume.name));
            let in_volumes: u64 = mounted.map(|volume| volume.used_bytes).sum();
            in_volumes + core.sandbox(&party[0].id).map_or(0, |sandbox| sandbox.profile().checkpoints.bytes())
        }
    };
    let quota_left = owner.and_then(|owner| {
        let quota_mib = u64::from(core.host.keys.quotas(owner)?.storage_mib);
        Some(quota_mib.saturating_sub(core.ledger.stored_by(owner, volumes).storage_mib) << 20)
    });
    let most_written: u64 = party.iter().map(|vm| u64::from(vm.disk_mib) << 20).sum();
    let is_near_share = disk.floor(stored + most_written) + NEAR_BYTES > disk.free;
    let is_near_quota = quota_left.is_some_and(|left| most_written > left);
    let usual = u64::from(core.host.settings.now().config.disk_reserve_mib) << 20;
    if !is_near_share && !is_near_quota {
        return Verdict { floor: usual, written: 0, is_over_quota: false };
    }

    let sizes = join_all(party.iter().map(|vm| disk_bytes(core, vm))).await;
    let written = sizes.iter().sum();
    let counted: u64 = sizes.iter().map(|bytes| bytes.saturating_sub(UNCOUNTED_BYTES)).sum();
    Verdict {
        floor: if is_near_share { disk.floor(stored + written) } else { usual },
        written,
        is_over_quota: quota_left.is_some_and(|left| counted > left),
    }
}

/// Measures a VM's disk, and takes it for full if the worker is silent. A guest can keep its worker too busy to answer,
/// and must gain nothing by that.
async fn disk_bytes(core: &Core, vm: &MeasuredVm) -> u64 {
    let patience = core.host.settings.now().config.probe_timeout;
    let answer = tokio::time::timeout(patience, vm.client.disk_bytes()).await;
    // A refusal comes from one that has ended, or has no disk yet.
    answer.map_or(u64::from(vm.disk_mib) << 20, Result::unwrap_or_default)
}

/// Returns the floor that the worker now has. One that the first release started cannot make writes wait.
fn impose(core: &Core, vm: &MeasuredVm, verdict: &Verdict, before: Option<&u64>, disk: Disk) -> Option<u64> {
    let floor = if verdict.is_over_quota { u64::MAX } else { verdict.floor };
    let why = (floor > disk.free).then_some(if verdict.is_over_quota { OVER_QUOTA } else { OVER_SHARE });
    if vm.is_build
        && let Some(why) = why
    {
        let code = if verdict.is_over_quota { ErrorCode::OverQuota } else { ErrorCode::AtCapacity };
        vm.client.end(Ending { code, ..Ending::failed(why) });
    }
    if before != Some(&floor) && !vm.client.tell_if_known(Call::KeepFree(floor)) {
        return None;
    }
    warn_of_waiting(core, vm, why);
    Some(floor)
}

fn warn_of_waiting(core: &Core, vm: &MeasuredVm, why: Option<&str>) {
    let id = &vm.id;
    let Ok(sandbox) = core.sandboxes.registry.get(id) else { return };
    let Status::Running(running) = sandbox.sandbox().status else { return };
    let warning = why.map(|why| format!("its writes wait, because {why}"));
    if warning != running.writes_wait {
        if let Some(warning) = &warning {
            tracing::warn!(id, "{id}: {warning}");
        }
        sandbox.note_writes_wait(vm.pid, warning);
    }
}
