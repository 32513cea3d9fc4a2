//! The VMs that run users' programs, and the parties that answer for them.

use crate::daemon::Daemon;
use crate::lock;
use crate::worker::{Line, Worker};
use brood_api::{Sandbox, SandboxState};
use brood_wire::zygote::Shape;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

pub struct Vm {
    pub id: String,
    pub pid: u32,
    pub line: Line,
    pub owner: Option<String>,
    pub shape: Shape,
    pub disk_mib: u32,
    pub volumes: Vec<String>,
    /// A build can be run again, so its VM ends where a sandbox would wait.
    pub is_build: bool,
}

/// The VMs of Dockerfiles' steps and of snapshots that are being made.
#[derive(Default)]
pub struct Builds(Mutex<Vec<Weak<Vm>>>);

impl Builds {
    /// Until the result is dropped.
    pub fn watch(&self, worker: &Worker, owner: Option<&str>, shape: Shape, disk_mib: u32) -> Arc<Vm> {
        let vm = Arc::new(Vm {
            id: worker.id.clone(),
            pid: worker.pid,
            line: worker.line(),
            owner: owner.map(Into::into),
            shape,
            disk_mib,
            volumes: Vec::new(),
            is_build: true,
        });
        let mut vms = lock(&self.0);
        vms.retain(|other| other.strong_count() > 0);
        vms.push(Arc::downgrade(&vm));
        vm
    }

    fn all(&self) -> Vec<Arc<Vm>> {
        lock(&self.0).iter().filter_map(Weak::upgrade).collect()
    }
}

impl Daemon {
    /// Those of all the VMs' workers.
    pub(super) fn pids(&self) -> Vec<u32> {
        let mut pids = Vec::from_iter(self.launcher.builds.all().iter().map(|vm| vm.pid));
        self.sandboxes.each(|it| pids.extend(it.worker_pid));
        pids
    }

    /// The VMs of a key count together. One that has no key counts alone.
    pub(super) fn parties(&self) -> Vec<Vec<Arc<Vm>>> {
        let sandboxes = self.sandboxes.list(|it| it.state == SandboxState::Running);
        let vms = sandboxes.into_iter().filter_map(|it| self.vm_of(it)).chain(self.launcher.builds.all());
        let mut parties = BTreeMap::<_, Vec<_>>::new();
        for vm in vms.filter(|vm| vm.line.ending().is_none()) {
            parties.entry(vm.owner.clone().ok_or(vm.pid)).or_default().push(vm);
        }
        parties.into_values().collect()
    }

    fn vm_of(&self, sandbox: Sandbox) -> Option<Arc<Vm>> {
        Some(Arc::new(Vm {
            pid: sandbox.worker_pid?,
            line: self.sandboxes.line(&sandbox.id).ok()?,
            shape: Shape { vcpus: sandbox.vcpus, memory_mib: sandbox.memory_mib },
            disk_mib: sandbox.disk_mib,
            volumes: sandbox.volumes.into_iter().map(|mount| mount.volume).collect(),
            owner: sandbox.owner,
            id: sandbox.id,
            is_build: false,
        }))
    }
}
