//! The small VMs that mount a volume for calls on its files, when no running sandbox writes to it.
//!
//! Such a VM is no sandbox, and the ledger does not list it among the volume's users. It gives way to anybody else who
//! wants the volume, and otherwise ends soon after its last call.

use crate::error::Result;
use crate::host::capacity::Promise;
use crate::host::keys::Caller;
use crate::host::quotas::{Amounts, Intent, Ledger, Reservation};
use crate::support::{NamedLocks, lock};
use crate::templates::build::bare_template;
use crate::templates::launch;
use crate::vm::{Equipment, Launcher, MeasuredVm, OpenedVolume, Urgency, Worker, WorkerClient};
use brood_api::Network;
use brood_wire::worker::Call;
use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::sync::{OwnedMutexGuard, SetOnce, watch};
use tokio::time::timeout;

/// A VM waits this long for another call.
const MAX_IDLE: Duration = Duration::from_secs(10);
/// When somebody else wants the volume, calls get this long to finish. No client may hold up a sandbox or a backup.
const GRACE: Duration = Duration::from_secs(5);

pub struct VolumeVms {
    launcher: Arc<Launcher>,
    ledger: Arc<Ledger>,
    turns: NamedLocks,
    by_volume: Mutex<HashMap<String, Arc<VolumeVm>>>,
}

/// While somebody has a volume's turn, nobody else starts a VM for that volume or gives one a call.
pub type VolumeTurn = OwnedMutexGuard<()>;

struct VolumeVm {
    client: WorkerClient,
    read_only: bool,
    /// How many calls are under way.
    calls: watch::Sender<usize>,
    is_wanted_gone: SetOnce<()>,
    /// This is set once it holds neither the volume nor any of its key's quota.
    is_gone: SetOnce<()>,
}

/// What a VM holds until it is gone.
struct Holdings {
    worker: Worker,
    _reservation: Reservation,
    _promise: Promise,
    _watched: Arc<MeasuredVm>,
}

/// One call, which keeps its VM from ending as idle.
pub struct VmCall(Arc<VolumeVm>);

impl VmCall {
    fn begin(vm: Arc<VolumeVm>) -> Self {
        vm.calls.send_modify(|calls| *calls += 1);
        Self(vm)
    }

    pub fn worker(&self) -> WorkerClient {
        self.0.client.clone()
    }
}

impl Drop for VmCall {
    fn drop(&mut self) {
        self.0.calls.send_modify(|calls| *calls -= 1);
    }
}

impl VolumeVms {
    pub fn new(launcher: Arc<Launcher>, ledger: Arc<Ledger>) -> Self {
        Self { launcher, ledger, turns: NamedLocks::default(), by_volume: Mutex::default() }
    }

    pub async fn take_turn(&self, volume: &str) -> VolumeTurn {
        self.turns.lock(volume).await
    }

    /// Takes the volume's turn, and ends its VM unless both only read.
    pub async fn make_way(&self, volume: &str, read_only: bool) -> VolumeTurn {
        let turn = self.take_turn(volume).await;
        if let Some(vm) = self.find(volume).filter(|vm| !(vm.read_only && read_only)) {
            vm.dismiss().await;
        }
        turn
    }

    /// Begins a call in the volume's VM, if it has one that can serve the call. Any other is ended.
    pub async fn join(&self, volume: &str, is_change: bool, _turn: &VolumeTurn) -> Option<VmCall> {
        let vm = self.find(volume)?;
        let is_ending = vm.is_wanted_gone.initialized() || vm.client.ending().is_some();
        if is_ending || (is_change && vm.read_only) {
            vm.dismiss().await;
            return None;
        }
        Some(VmCall::begin(vm))
    }

    /// Boots a VM that counts in the caller's quotas, and begins its first call.
    pub async fn start(
        self: &Arc<Self>,
        caller: &Caller,
        volume: &str,
        opened: OpenedVolume,
        _turn: &VolumeTurn,
    ) -> Result<VmCall> {
        let read_only = opened.mount.read_only;
        let holdings = self.boot(caller, opened).await?;
        let vm = Arc::new(VolumeVm {
            client: holdings.worker.client(),
            read_only,
            calls: watch::Sender::new(0),
            is_wanted_gone: SetOnce::new(),
            is_gone: SetOnce::new(),
        });
        lock(&self.by_volume).insert(volume.into(), vm.clone());
        let call = VmCall::begin(vm.clone());
        tokio::spawn(self.clone().see_out(volume.into(), vm, holdings));
        Ok(call)
    }

    fn find(&self, volume: &str) -> Option<Arc<VolumeVm>> {
        lock(&self.by_volume).get(volume).cloned()
    }

    async fn boot(&self, caller: &Caller, opened: OpenedVolume) -> Result<Holdings> {
        let launcher = &*self.launcher;
        let owner = caller.owner();
        launcher.host.capacity.check_open()?;
        let template = bare_template(&launcher.host, "(volume)").await?;
        let shape = template.spec.shape;
        let amounts = Amounts { sandboxes: 0, ..Amounts::running(1, shape) };
        let _reservation = self.ledger.reserve(Intent::new(owner.as_deref(), amounts))?;
        let _promise = launcher.host.capacity.admit_snapshot(Some(shape))?;
        let (worker, _) = launcher.blank(shape, Urgency::Request).await?;
        let _watched = launcher.builds.watch(&worker, owner.as_deref(), shape, template.spec.disk_mib);
        // Its kernel parses what a tenant wrote, so it is trusted no more than a sandbox.
        let no_network = Network { enabled: false, ..Network::default() };
        launch::boot(launcher, &worker, &template, &no_network).await?;
        launcher.equip(&worker, &Equipment { volumes: &[opened], ..Equipment::default() }).await?;
        Ok(Holdings { worker, _reservation, _promise, _watched })
    }

    /// Waits until the VM is no longer wanted, and ends it.
    async fn see_out(self: Arc<Self>, volume: String, vm: Arc<VolumeVm>, holdings: Holdings) {
        let worker = &holdings.worker;
        tokio::select! {
            () = vm.idle() => {}
            _ = vm.is_wanted_gone.wait() => {}
            _ = worker.ended() => {}
        }
        let _ = vm.is_wanted_gone.set(());
        let _ = timeout(GRACE, vm.calls.subscribe().wait_for(|calls| *calls == 0)).await;
        // All that was acknowledged is on the disk already. This only spares the next user a replay of the journal.
        if !vm.read_only {
            let _ = timeout(GRACE, worker.call(Call::Seal, Vec::new())).await;
        }
        worker.kill("the volume was wanted for something else");
        worker.exited().await;
        drop(holdings);
        lock(&self.by_volume).remove(&volume);
        let _ = vm.is_gone.set(());
    }
}

impl VolumeVm {
    async fn dismiss(&self) {
        let _ = self.is_wanted_gone.set(());
        self.is_gone.wait().await;
    }

    /// Returns once it has had no call for a while.
    async fn idle(&self) {
        let mut calls = self.calls.subscribe();
        loop {
            let _ = calls.wait_for(|calls| *calls == 0).await;
            if timeout(MAX_IDLE, calls.changed()).await.is_err() {
                return;
            }
        }
    }
}
