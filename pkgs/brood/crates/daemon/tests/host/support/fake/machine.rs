//! The fake machine's state, and the faults that a test can cause in it.

use crate::support::waiting::{PATIENCE, until};
use brood_core::host::gauges::Readings;
use brood_core::support::lock;
use brood_wire::net::Network;
use std::collections::BTreeMap;
use std::io::{PipeReader, PipeWriter};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

pub struct Machine {
    state: Mutex<State>,
    changed: Condvar,
}

pub struct State {
    pub(super) workers: BTreeMap<String, Process>,
    /// Each worker's tap, with its policy unless that is the default.
    pub(super) taps: BTreeMap<String, Option<Network>>,
    /// The names of the calls that have been answered, in order, by the worker's id.
    pub(super) calls: BTreeMap<String, Vec<String>>,
    pub(super) spawned: u32,
    pub(super) boots: u32,
    traps: Vec<TrapState>,
    pub readings: Readings,
    /// While this is set, every spawn fails with it.
    pub spawn_failure: Option<brood_core::Error>,
    /// While this is set, kills are lost, as they are when the zygote dies with them.
    pub loses_kills: bool,
    /// The saved memory of a worker that is spawned from now on takes this much room on the disk.
    pub guests_touch_mib: usize,
}

pub(super) struct Process {
    pub pid: u32,
    /// Closing it wakes the worker, which then dies.
    pub lifeline: Option<PipeWriter>,
    /// It becomes readable once the worker is gone.
    pub exit: PipeReader,
    pub is_frozen: bool,
}

struct TrapState {
    /// The name of the call that it waits for.
    call: &'static str,
    /// The id of the worker that got the call.
    caught: Option<String>,
    verdict: Option<Verdict>,
}

/// What a worker does with a call.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Verdict {
    CarryOut,
    Refuse,
    /// The worker acts as if the daemon had died just before it sent the call.
    Lose,
}

impl Machine {
    pub fn new() -> Arc<Self> {
        let state = State {
            workers: BTreeMap::new(),
            taps: BTreeMap::new(),
            calls: BTreeMap::new(),
            spawned: 0,
            boots: 0,
            traps: Vec::new(),
            readings: Readings {
                memory_total_mib: 64 << 10,
                memory_available_mib: 60 << 10,
                disk_free_mib: 1 << 20,
            },
            spawn_failure: None,
            loses_kills: false,
            guests_touch_mib: 0,
        };
        Arc::new(Self { state: Mutex::new(state), changed: Condvar::new() })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Returns the pid of each living worker, by its id.
    pub fn workers(&self) -> BTreeMap<String, u32> {
        self.state().workers.iter().map(|(id, process)| (id.clone(), process.pid)).collect()
    }

    pub fn has_worker(&self, id: &str) -> bool {
        self.state().workers.contains_key(id)
    }

    /// Returns the names of the calls that the workers with this id have answered, in order.
    pub fn calls_to(&self, id: &str) -> Vec<String> {
        self.state().calls.get(id).cloned().unwrap_or_default()
    }

    /// Returns the policy that a worker's tap was given, if it was given one.
    pub fn policy_of(&self, id: &str) -> Option<Network> {
        self.state().taps[id].clone()
    }

    /// Like `SIGKILL`: the worker does nothing more, and leaves no end record.
    pub fn kill(&self, id: &str) {
        if let Some(process) = self.state().workers.get_mut(id) {
            process.lifeline = None;
        }
        self.changed.notify_all();
    }

    /// Like `SIGSTOP`.
    pub fn freeze(&self, id: &str) {
        self.state().workers.get_mut(id).unwrap().is_frozen = true;
    }

    pub fn thaw(&self, id: &str) {
        self.state().workers.get_mut(id).unwrap().is_frozen = false;
        self.changed.notify_all();
    }

    /// Ends every worker. Whatever runs afterwards runs in another boot.
    pub fn power_off(&self) {
        self.workers().keys().for_each(|id| self.kill(id));
        until(|| self.workers().is_empty());
        self.state().boots += 1;
    }

    /// Holds up the next call of this name, at whichever worker gets it.
    pub fn trap(self: &Arc<Self>, call: &'static str) -> Trap {
        let traps = &mut self.state().traps;
        traps.push(TrapState { call, caught: None, verdict: None });
        Trap { machine: self.clone(), index: traps.len() - 1 }
    }

    /// Blocks a worker while it is frozen. Returns false if it has been killed.
    pub(super) fn may_run(&self, id: &str) -> bool {
        let is_stopped = |state: &mut State| state.workers[id].is_frozen && !state.is_killed(id);
        !self.changed.wait_while(self.state(), is_stopped).unwrap().is_killed(id)
    }

    /// Blocks a worker for as long as a trap holds this call.
    pub(super) fn judge(&self, id: &str, call: &str) -> Verdict {
        let mut state = self.state();
        let catches =
            |trap: &mut TrapState| trap.caught.is_none() && trap.verdict.is_none() && trap.call == call;
        let Some(index) = state.traps.iter_mut().position(catches) else { return Verdict::CarryOut };
        state.traps[index].caught = Some(id.into());
        self.changed.notify_all();
        let is_held = |state: &mut State| state.traps[index].verdict.is_none() && !state.is_killed(id);
        let state = self.changed.wait_while(state, is_held).unwrap();
        state.traps[index].verdict.filter(|_| !state.is_killed(id)).unwrap_or(Verdict::Lose)
    }
}

impl State {
    fn is_killed(&self, id: &str) -> bool {
        self.workers[id].lifeline.is_none()
    }
}

/// Catches one call, before the worker has done anything about it. Dropping the trap lets the worker carry it out.
pub struct Trap {
    machine: Arc<Machine>,
    index: usize,
}

impl Trap {
    /// Returns the id of the worker that got the call.
    #[track_caller]
    pub fn wait(&self) -> String {
        let is_empty = |state: &mut State| state.traps[self.index].caught.is_none();
        let (state, _) =
            self.machine.changed.wait_timeout_while(self.machine.state(), PATIENCE, is_empty).unwrap();
        let caught = state.traps[self.index].caught.clone();
        drop(state);
        caught.expect("no worker got the call")
    }

    pub fn release(self) {
        self.decide(Verdict::CarryOut);
    }

    pub fn refuse(self) {
        self.decide(Verdict::Refuse);
    }

    /// The worker never hears the call, nor any more from that daemon.
    pub fn lose(self) {
        self.decide(Verdict::Lose);
    }

    fn decide(&self, verdict: Verdict) {
        self.machine.state().traps[self.index].verdict.get_or_insert(verdict);
        self.machine.changed.notify_all();
    }
}

impl Drop for Trap {
    fn drop(&mut self) {
        self.decide(Verdict::CarryOut);
    }
}
