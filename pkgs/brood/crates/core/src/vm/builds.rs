//! The VMs that run users' programs and are no sandboxes: those of Dockerfiles' steps, and of snapshots being made.

use super::client::WorkerClient;
use super::worker::Worker;
use crate::support::lock;
use brood_wire::zygote::Shape;
use std::sync::{Arc, Mutex, Weak};

/// A VM as the guards against a shortage of disk or memory see it.
pub struct MeasuredVm {
    pub id: String,
    pub pid: u32,
    pub client: WorkerClient,
    pub owner: Option<String>,
    pub shape: Shape,
    pub disk_mib: u32,
    pub volumes: Vec<String>,
    /// A build can be run again, so its VM ends where a sandbox would wait.
    pub is_build: bool,
}

#[derive(Default)]
pub struct BuildVms(Mutex<Vec<Weak<MeasuredVm>>>);

impl BuildVms {
    /// Lists the VM until the result is dropped.
    pub fn watch(
        &self,
        worker: &Worker,
        owner: Option<&str>,
        shape: Shape,
        disk_mib: u32,
    ) -> Arc<MeasuredVm> {
        let vm = Arc::new(MeasuredVm {
            id: worker.id.clone(),
            pid: worker.pid,
            client: worker.client(),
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

    pub fn all(&self) -> Vec<Arc<MeasuredVm>> {
        lock(&self.0).iter().filter_map(Weak::upgrade).collect()
    }
}
