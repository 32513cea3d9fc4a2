//! The VMs that run users' programs, and the parties that answer for them.

use crate::parts::Core;
use crate::sandbox::{Handle, Sandbox, Status};
use crate::vm::MeasuredVm;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// The time between two looks at the VMs.
pub const INTERVAL: Duration = Duration::from_secs(1);

/// The VMs of a key count together. One that has no key counts alone.
pub type Party = Vec<Arc<MeasuredVm>>;

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum PartyName {
    Key(String),
    Worker(u32),
}

/// Returns the pids of all the VMs' workers.
pub fn pids(core: &Core) -> Vec<u32> {
    let mut pids: Vec<_> = core.launcher.builds.all().iter().map(|vm| vm.pid).collect();
    core.sandboxes.registry.each(|sandbox| {
        if let Status::Running(running) = &sandbox.status {
            pids.push(running.worker_pid);
        }
    });
    pids
}

pub fn parties(core: &Core) -> Vec<Party> {
    let sandboxes = core.sandboxes.registry.handles(Sandbox::is_running);
    let vms = sandboxes.iter().filter_map(vm_of).chain(core.launcher.builds.all());
    let mut parties = BTreeMap::<_, Party>::new();
    for vm in vms.filter(|vm| vm.client.ending().is_none()) {
        let name = vm.owner.clone().map_or(PartyName::Worker(vm.pid), PartyName::Key);
        parties.entry(name).or_default().push(vm);
    }
    parties.into_values().collect()
}

fn vm_of(handle: &Handle) -> Option<Arc<MeasuredVm>> {
    let sandbox = handle.sandbox();
    let profile = &sandbox.profile;
    Some(Arc::new(MeasuredVm {
        id: profile.id.clone(),
        pid: sandbox.running().ok()?.worker_pid,
        client: handle.worker().ok()?,
        owner: profile.owner.clone(),
        shape: profile.shape,
        disk_mib: profile.disk_mib,
        volumes: profile.volumes.iter().map(|mount| mount.volume.clone()).collect(),
        is_build: false,
    }))
}
