//! Tells each worker below how much free space its guest's writes must wait.

use super::share::Disk;
use super::{INTERVAL, Vm};
use crate::daemon::Daemon;
use crate::error::blocking;
use crate::ledger::AtWork;
use crate::worker::Ending;
use anyhow::Result;
use brood_api::{ErrorCode, Volume};
use brood_wire::worker::Call;
use futures_util::future::join_all;
use std::collections::HashMap;
use std::sync::Arc;

/// A party is measured from when it could be this near to its share, which is more than it writes between two looks.
const NEAR_BYTES: u64 = 8 << 30;
/// Of each running sandbox's own disk, this counts in no quota. So a key at its quota can still use what it has.
const UNCOUNTED_BYTES: u64 = 32 << 20;
/// How the warning begins.
const WAITING: &str = "its writes wait, because ";
const OVER_QUOTA: &str = "its key is over its quota of storage";
const OVER_SHARE: &str = "the host's disk is full, and it has had its share";

/// What each worker was last told, by its pid.
type Floors = HashMap<u32, u64>;

struct Verdict {
    floor: u64,
    /// On its VMs' own disks, if they were measured.
    written: u64,
    is_over_quota: bool,
}

impl Daemon {
    pub async fn guard_disk(self: Arc<Self>) {
        let mut told = Floors::new();
        let mut last_seen = None;
        loop {
            tokio::time::sleep(INTERVAL).await;
            if let Err(error) = self.look_at_disk(&mut told, &mut last_seen).await {
                tracing::warn!("cannot share out the disk: {error:#}");
            }
        }
    }

    async fn look_at_disk(self: &Arc<Self>, told: &mut Floors, last_seen: &mut Option<Disk>) -> Result<()> {
        let pids = self.pids();
        if pids.is_empty() && told.is_empty() {
            return Ok(());
        }
        let disk = Disk::of(&self.launcher.capacity)?;
        let all_can_write = told.values().all(|floor| *floor <= disk.free);
        let are_the_same = pids.len() == told.len() && pids.iter().all(|pid| told.contains_key(pid));
        if last_seen.replace(disk) == Some(disk) && all_can_write && are_the_same {
            return Ok(());
        }
        let daemon = self.clone();
        let volumes = &blocking(move || daemon.volumes.list()).await?;
        let told_before = &std::mem::take(told);
        // Each party is told as soon as it is measured, so that a slow worker holds up no other.
        let outcomes = self.parties().into_iter().map(|party| async move {
            let verdict = self.judge(&party, disk, volumes).await;
            let impose =
                |vm: &Arc<Vm>| Some((vm.pid, self.impose(vm, &verdict, told_before.get(&vm.pid), disk)?));
            let floors = Vec::from_iter(party.iter().filter_map(impose));
            let at_work = AtWork { bytes: verdict.written, is_over_quota: verdict.is_over_quota };
            (floors, party[0].owner.clone().map(|owner| (owner, at_work)))
        });
        let (floors, at_work): (Vec<_>, Vec<_>) = join_all(outcomes).await.into_iter().unzip();
        told.extend(floors.into_iter().flatten());
        self.ledger.note_running_disks(at_work.into_iter().flatten().collect());
        Ok(())
    }

    async fn judge(&self, party: &[Arc<Vm>], disk: Disk, volumes: &[Volume]) -> Verdict {
        let owner = party[0].owner.as_deref();
        let stored = match owner {
            Some(owner) => self.bytes_stored_by(owner, volumes),
            None => {
                volumes.iter().filter(|it| party[0].volumes.contains(&it.name)).map(|it| it.used_bytes).sum()
            }
        };
        let quota_left = owner.and_then(|owner| {
            let quota_mib = u64::from(self.keys.quotas(owner)?.storage_mib);
            Some(quota_mib.saturating_sub(self.stored_by(owner, volumes).storage_mib) << 20)
        });
        let most_written: u64 = party.iter().map(|vm| u64::from(vm.disk_mib) << 20).sum();
        let is_near_share = disk.floor(stored + most_written) + NEAR_BYTES > disk.free;
        let is_near_quota = quota_left.is_some_and(|left| most_written > left);
        let usual = u64::from(self.launcher.settings.now().config.disk_reserve_mib) << 20;
        if !is_near_share && !is_near_quota {
            return Verdict { floor: usual, written: 0, is_over_quota: false };
        }

        let sizes = join_all(party.iter().map(|vm| self.disk_bytes(vm))).await;
        let written = sizes.iter().sum();
        let counted: u64 = sizes.iter().map(|bytes| bytes.saturating_sub(UNCOUNTED_BYTES)).sum();
        Verdict {
            floor: if is_near_share { disk.floor(stored + written) } else { usual },
            written,
            is_over_quota: quota_left.is_some_and(|left| counted > left),
        }
    }

    /// A guest can keep its worker too busy to answer, and must gain nothing by that.
    async fn disk_bytes(&self, vm: &Vm) -> u64 {
        let patience = self.launcher.settings.now().config.probe_timeout;
        let answer = tokio::time::timeout(patience, vm.line.disk_bytes()).await;
        // A refusal comes from one that has ended, or has no disk yet.
        answer.map_or(u64::from(vm.disk_mib) << 20, Result::unwrap_or_default)
    }

    /// Returns the floor that the worker now has. One that the first release started cannot make writes wait.
    fn impose(&self, vm: &Vm, verdict: &Verdict, before: Option<&u64>, disk: Disk) -> Option<u64> {
        let floor = if verdict.is_over_quota { u64::MAX } else { verdict.floor };
        let why = (floor > disk.free).then_some(if verdict.is_over_quota { OVER_QUOTA } else { OVER_SHARE });
        if let Some(why) = why.filter(|_| vm.is_build) {
            let code = if verdict.is_over_quota { ErrorCode::OverQuota } else { ErrorCode::AtCapacity };
            vm.line.end(Ending { code, ..Ending::failed(why) });
        }
        if before != Some(&floor) && !vm.line.tell_if_known(Call::KeepFree(floor)) {
            return None;
        }
        self.warn_of_waiting(vm, why);
        Some(floor)
    }

    fn warn_of_waiting(&self, vm: &Vm, why: Option<&str>) {
        let id = &vm.id;
        let Some(sandbox) = self.sandboxes.get(id).ok().filter(|it| it.worker_pid == Some(vm.pid)) else {
            return;
        };
        let warning = why.map(|why| format!("{WAITING}{why}"));
        let was_waiting = sandbox.warning.as_ref().is_some_and(|it| it.starts_with(WAITING));
        if (was_waiting || warning.is_some()) && warning != sandbox.warning {
            warning.iter().for_each(|warning| tracing::warn!(id, "{id}: {warning}"));
            self.sandboxes.set_warning(id, warning);
        }
    }
}
