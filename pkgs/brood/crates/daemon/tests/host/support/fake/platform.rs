//! One daemon's view of the fake machine.

use super::machine::{Machine, Process};
use super::worker;
use brood_core::Result;
use brood_core::host::gauges::{Gauges, Readings};
use brood_core::vm::{Platform, Urgency};
use brood_wire::net::{Interface, Reply, Request};
use brood_wire::zygote::Spawn;
use futures_util::future::{BoxFuture, ready};
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

/// Linux has no pid this high, so the daemon never measures a real process in place of a fake worker.
const FIRST_PID: u32 = 1 << 23;

pub struct FakePlatform {
    machine: Arc<Machine>,
    is_cut_off: AtomicBool,
}

impl FakePlatform {
    pub fn new(machine: Arc<Machine>) -> Arc<Self> {
        Arc::new(Self { machine, is_cut_off: false.into() })
    }

    /// From now on the daemon's kills reach nobody, as if its process had exited.
    pub fn cut_off(&self) {
        self.is_cut_off.store(true, SeqCst);
    }

    fn start_worker(&self, spawn: Spawn, [listener, end_record]: [OwnedFd; 2]) -> Result<(u32, OwnedFd)> {
        let mut state = self.machine.state();
        if let Some(failure) = &state.spawn_failure {
            return Err(failure.clone());
        }
        assert!(!state.workers.contains_key(&spawn.id), "two workers have the id {}", spawn.id);
        state.spawned += 1;
        let pid = FIRST_PID + state.spawned;
        let (killed, lifeline) = std::io::pipe()?;
        let (exit, alive) = std::io::pipe()?;
        let process = Process { pid, lifeline: Some(lifeline), exit: exit.try_clone()?, is_frozen: false };
        state.workers.insert(spawn.id.clone(), process);
        state.taps.insert(spawn.id.clone(), None);

        let machine = self.machine.clone();
        std::thread::spawn(move || {
            worker::run(&machine, &spawn, listener.into(), end_record.into(), killed);
            let mut state = machine.state();
            state.workers.remove(&spawn.id);
            state.taps.remove(&spawn.id);
            drop(alive);
        });
        Ok((pid, exit.into()))
    }

    fn answer(&self, request: Request) -> Result<(Reply, Option<OwnedFd>)> {
        let mut state = self.machine.state();
        let reply = match request {
            Request::Attach { .. } => {
                let address = Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 1).to_bits() + state.spawned);
                let tap = std::fs::File::open("/dev/null")?;
                return Ok((Reply::Attached(Interface { address, mtu: 1500 }), Some(tap.into())));
            }
            Request::SetPolicy { id, network } => match state.taps.get_mut(&id) {
                Some(policy) => {
                    *policy = Some(network);
                    Reply::Done
                }
                None => Reply::Failed(format!("{id} has no tap")),
            },
            Request::Names { .. } => Reply::Names(Vec::new()),
            Request::Remind { .. } | Request::Join { .. } | Request::SetOwner { .. } => Reply::Done,
        };
        Ok((reply, None))
    }
}

impl Platform for FakePlatform {
    fn spawn(&self, spawn: Spawn, files: [OwnedFd; 2], _: Urgency) -> BoxFuture<'_, Result<(u32, OwnedFd)>> {
        Box::pin(ready(self.start_worker(spawn, files)))
    }

    fn watch(&self, pid: u32) -> Option<OwnedFd> {
        let state = self.machine.state();
        let process = state.workers.values().find(|process| process.pid == pid)?;
        Some(process.exit.try_clone().unwrap().into())
    }

    fn kill(&self, id: &str) {
        let is_lost = self.is_cut_off.load(SeqCst) || self.machine.state().loses_kills;
        if !is_lost {
            self.machine.kill(id);
        }
    }

    fn list(&self) -> BoxFuture<'_, Result<Vec<(String, u32)>>> {
        Box::pin(ready(Ok(self.machine.workers().into_iter().collect())))
    }

    fn limit_cpu<'a>(&'a self, _: &'a str, _: u32) -> BoxFuture<'a, Result<()>> {
        Box::pin(ready(Ok(())))
    }

    fn ask_network(&self, request: Request) -> BoxFuture<'_, Result<(Reply, Option<OwnedFd>)>> {
        Box::pin(ready(self.answer(request)))
    }

    fn open_gauges(&self) -> Result<Arc<dyn Gauges>> {
        Ok(self.machine.clone())
    }
}

impl Gauges for Machine {
    fn read(&self) -> Result<Readings> {
        Ok(self.state().readings)
    }

    fn has_spare_cpu(&self) -> Result<bool> {
        Ok(true)
    }

    fn boot_id(&self) -> Result<String> {
        Ok(self.state().boots.to_string())
    }
}
