//! Giving a sandbox its driver and its place in the registry.

use super::checkpoint_recovery::find_checkpoints;
use super::driver::Driver;
use super::effects::Effects;
use super::handle::Handle;
use super::machine::{Action, Activity, Found, Machine};
use super::model::{Sandbox, Status};
use super::parts::Sandboxes;
use super::ports::Listener;
use super::steps::Vm;
use crate::clock::Now;
use crate::host::capacity::Promise;
use crate::host::events::Subject;
use crate::state::defaults::Defaults;
use crate::state::saved;
use crate::state::store::{ArtifactKind, Store};
use crate::vm::{Claim, Worker};
use std::sync::Arc;

/// A sandbox whose worker has just been given its lease.
pub struct Newborn {
    pub sandbox: Sandbox,
    pub worker: Worker,
    pub promise: Promise,
    pub defaults: Arc<Defaults>,
    pub listeners: Vec<Listener>,
}

/// What is left of the worker of a sandbox that an earlier daemon ran.
pub enum Inheritance {
    Worker(Worker),
    /// The files of a worker that has ended.
    Remains(Claim),
    Nothing,
}

/// When this returns, the next daemon would adopt the sandbox.
pub fn admit_new(shared: &Arc<Sandboxes>, newborn: Newborn) -> Handle {
    let Newborn { sandbox, worker, promise, defaults, listeners } = newborn;
    let profile = sandbox.profile.clone();
    let vm = Vm::new(worker, promise, Some(defaults));
    let effects = Effects::new(shared.clone(), sandbox.clone(), Activity::Idle, Some(vm));
    let (machine, actions) = Machine::create(sandbox);
    let handle = start(shared, machine, actions, effects, listeners);
    let subject = Subject { id: &profile.id, template: &profile.template, owner: profile.owner.as_deref() };
    shared.host.events.created(subject, profile.source, &profile.timings);
    handle
}

/// Admits a sandbox that is stored already: one that an earlier daemon left, an import, or one from a backup.
pub fn admit_stored(shared: &Arc<Sandboxes>, mut found: Found, inheritance: Inheritance) -> Handle {
    look_into_files(&mut found, &shared.host.store);
    find_checkpoints(&mut found, &shared.host.store);
    let mut listeners = Vec::new();
    // With a last pause, even one that has ended comes back.
    if found.sandbox.is_alive() || found.last_pause.is_some() {
        listeners = shared.ports.bind_again(Arc::make_mut(&mut found.sandbox.profile));
    }
    let (machine, actions) = Machine::adopt(found, Now::read());
    let sandbox = machine.sandbox().expect("an adopted sandbox has not been removed");
    let profile = sandbox.profile.clone();
    let (vm, remains) = match inheritance {
        Inheritance::Worker(worker) => {
            let promise = shared.host.capacity.hold_sandbox(profile.shape, profile.purpose);
            (Some(Vm::new(worker, promise, None)), None)
        }
        Inheritance::Remains(claim) => (None, Some(claim)),
        Inheritance::Nothing => (None, None),
    };
    // The machine's first actions show what it is really doing, before anybody can look.
    let mut effects = Effects::new(shared.clone(), sandbox, Activity::Closing, vm);
    effects.remains = remains;
    start(shared, machine, actions, effects, listeners)
}

/// Fills in what no record says of a pause.
fn look_into_files(found: &mut Found, store: &Store) {
    let current_pause = match &mut found.sandbox.status {
        Status::Paused(paused) => Some(&mut paused.pause),
        Status::Running(_) | Status::Ended(_) => None,
    };
    for pause in current_pause.into_iter().chain(&mut found.last_pause) {
        pause.is_disk_only = saved::is_disk_only(&store.folder(ArtifactKind::Saved).join(&pause.files));
    }
}

fn start(
    shared: &Sandboxes,
    machine: Machine,
    actions: Vec<Action>,
    effects: Effects,
    listeners: Vec<Listener>,
) -> Handle {
    let (mut driver, handle) = Driver::new(machine, actions, effects, shared.launcher.clone());
    if !listeners.is_empty() {
        driver.effects.ports = Some(shared.ports.publish(&handle, listeners));
    }
    shared.registry.insert(handle.clone());
    driver.start();
    handle
}
