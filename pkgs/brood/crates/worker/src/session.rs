//! The state of a worker, and the small steps that its loop and its calls share.

use crate::background::Clients;
use crate::connection::Connection;
use crate::control::Control;
use crate::freeze::FreezeState;
use crate::guest::Guest;
use crate::lease::Terms;
use crate::refusal::refusal;
use anyhow::{Context, Result};
use brood_vmm::Vm;
use brood_wire::agent::{ToAgent, Volume};
use brood_wire::worker::{Call, FromWorker, Hello, Phases, Reply};
use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

/// A `Ping` that the agent has yet to answer.
pub struct PendingPing {
    /// The call that the `Pong` answers, if the daemon waits for one.
    pub call: Option<u64>,
    pub phases: Phases,
    pub since: Instant,
}

pub struct Session {
    pub vm: Vm,
    pub listener: OwnedFd,
    /// The connection to the daemon, while there is one.
    pub control: Option<Control>,
    pub guest: Guest,
    /// Which tasks the agent knows. Only a guest that was loaded can have another release's agent.
    pub agent_revision: u32,
    pub clients: Clients,
    /// What the worker tells each daemon that connects.
    pub hello: Hello,
    pub pings: VecDeque<PendingPing>,
    /// The hostname, while a booting guest has yet to say hello.
    pub booting_hostname: Option<String>,
    /// A parked VM runs only while a call waits for the agent.
    pub parked: bool,
    /// The number of the `MapAhead` that is under way.
    pub mapping: Option<u64>,
    pub freeze_state: FreezeState,
    /// Calls that wait until a held guest continues. If it is paused instead, they fail rather than get lost.
    pub deferred: Vec<(u64, Call)>,
    /// From a restore until the lease, the worker ends if the snapshot's memory changes.
    pub watches_snapshot: bool,
    pub terms: Option<Terms>,
    /// From a `LeaseAndStart` until its answer has gone out.
    pub holds_network: bool,
    pub writes_to_volumes: bool,
    /// What the first `KeepFree` said.
    pub first_keep_free: Option<u64>,
    /// The client of a pool's socket, after a `Serve`.
    pub connection: Option<Connection>,
}

impl Session {
    pub fn new(vm: Vm, listener: OwnedFd, setup: Duration) -> Self {
        Self {
            vm,
            listener,
            control: None,
            guest: Guest::default(),
            agent_revision: brood_wire::task::REVISION,
            clients: Clients::default(),
            hello: Hello { setup, ..Hello::default() },
            pings: VecDeque::new(),
            booting_hostname: None,
            parked: false,
            mapping: None,
            freeze_state: FreezeState::Thawed,
            deferred: Vec::new(),
            watches_snapshot: false,
            terms: None,
            holds_network: false,
            writes_to_volumes: false,
            first_keep_free: None,
            connection: None,
        }
    }

    pub fn tell_daemon(&mut self, message: &FromWorker) {
        if let Some(control) = &mut self.control {
            control.queue(message);
        }
    }

    pub fn reply(&mut self, call: u64, outcome: Result<Reply>) {
        self.tell_daemon(&FromWorker::Reply(call, outcome.map_err(refusal)));
    }

    /// Lets the guest run unless it is held, and answers `call` when the agent has caught up.
    pub fn ping(&mut self, call: Option<u64>, vmm_setup: Duration) -> Result<()> {
        if self.booting_hostname.is_none() {
            self.guest.queue(&ToAgent::Ping);
        }
        let starting = Instant::now();
        let mut start = Duration::ZERO;
        if !self.vm.is_running() && !matches!(self.freeze_state, FreezeState::Held { .. }) {
            self.vm.resume()?;
            start = starting.elapsed();
        }
        let phases = Phases { vmm_setup, start, guest_ready: Duration::ZERO };
        self.pings.push_back(PendingPing { call, phases, since: starting + start });
        Ok(())
    }

    pub fn identify(&mut self, hostname: String) -> Result<()> {
        self.guest.identify(hostname, self.hello.interface.context("the worker has no tap")?)
    }

    pub fn control(&mut self) -> Result<&mut Control> {
        self.control.as_mut().context("no daemon")
    }

    /// Takes the next descriptors that came with the daemon's call.
    pub fn take_files<const N: usize>(&mut self) -> Result<[File; N]> {
        let files = (0..N).map(|_| self.control()?.take_file()).collect::<Result<Vec<_>>>()?;
        Ok(files.try_into().expect("there are N"))
    }

    pub fn add_volumes(&mut self, volumes: &[Volume]) -> Result<()> {
        let files = volumes.iter().map(|_| self.take_files()).collect::<Result<Vec<[File; 1]>>>()?;
        self.writes_to_volumes |= volumes.iter().any(|volume| !volume.read_only);
        volumes.iter().zip(files).try_for_each(|(volume, [file])| self.vm.add_volume(file, volume.read_only))
    }

    /// Asks the guest to write out its volumes, and to write no more to them.
    pub fn freeze_volumes(&mut self) {
        self.vm.begin_writing_out();
        self.guest.queue(&ToAgent::Freeze { disk: false });
    }

    /// Asks the guest to write out its volumes and its own disk, and to stop its commands.
    pub fn freeze_all_disks(&mut self) {
        self.vm.begin_writing_out();
        self.guest.queue(&ToAgent::Freeze { disk: true });
    }
}
