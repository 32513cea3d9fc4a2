//! The part of `brood doctor` that only the daemon can do.

use super::readiness;
use crate::error::{Context, Result};
use crate::parts::Core;
use crate::support::blocking;
use crate::templates::build::bare_template;
use crate::templates::launch;
use crate::vm::Urgency;
use brood_api::{Capacity, Check, ErrorCode};
use std::io::Write;
use std::path::Path;

pub async fn run(core: &Core) -> Vec<Check> {
    let guest = match try_a_guest(core).await {
        Ok(()) => Check::passed("kvm", "a guest booted, and its snapshot was restored"),
        Err(error) if error.code == ErrorCode::KvmUnusable => Check::failed(
            "kvm",
            error,
            "enable virtualisation in the firmware, or nesting in the hypervisor, and load kvm_intel or kvm_amd",
        ),
        Err(error) => {
            Check::failed("kvm", error, "see `journalctl -u 'brood*'`, and the settings kernel and agent")
        }
    };
    let problems = readiness::config_errors(core);
    let config = if problems.is_empty() {
        Check::passed("config", "all of it is in force")
    } else {
        Check::failed("config", problems.join("; "), "mend the configuration, then `systemctl reload brood`")
    };
    let mut checks = vec![guest, config];
    let capacity = core.host.capacity.describe();
    let scratch = core.host.store.scratch();
    match blocking(move || Ok([room(&capacity?), reflinks(&scratch)?])).await {
        Ok(disk) => checks.extend(disk),
        Err(error) => {
            checks.push(Check::failed("disk", error, "make room on the state folder's disk, or repair it"))
        }
    }
    checks.extend(unclaimed(core));
    checks
}

fn unclaimed(core: &Core) -> Option<Check> {
    let count = core.host.keeper.unclaimed().len();
    if count == 0 {
        return None;
    }
    let found = format!("the database does not know {count} stored things");
    Some(Check::warning("unclaimed", found, "see `brood unclaimed ls`, and recover or remove each"))
}

async fn try_a_guest(core: &Core) -> Result<()> {
    let launcher = &core.launcher;
    let template = bare_template(&core.host, "(doctor)").await?;
    core.snapshots.ensure(&template).await?;
    let (worker, _) = launcher.blank(template.spec.shape, Urgency::Request).await?;
    launch::restore(launcher, &worker, &template, &template.spec.network).await.map(drop)
}

fn room(Capacity { disk_free_mib: free, disk_reserve_mib: reserve, .. }: &Capacity) -> Check {
    let found = format!("the state folder has {free} MiB free, and a reserve of {reserve}");
    if free < reserve {
        Check::failed("disk", found, "remove templates or sandboxes, or give it a larger disk")
    } else {
        Check::passed("disk", found)
    }
}

fn reflinks(scratch: &Path) -> Result<Check> {
    let mut source = tempfile::tempfile_in(scratch)?;
    let target = tempfile::tempfile_in(scratch)?;
    source.write_all(&[1; 4096]).context("cannot write to the state folder")?;
    Ok(match rustix::fs::ioctl_ficlone(target, source) {
        Ok(()) => Check::passed("reflinks", "a sandbox's disk is cloned without a copy"),
        Err(_) => Check::warning(
            "reflinks",
            "each sandbox's disk is a copy",
            "put the state folder on XFS or Btrfs",
        ),
    })
}
