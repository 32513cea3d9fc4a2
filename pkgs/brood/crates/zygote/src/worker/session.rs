//! The worker's loop, between the daemon on one side and the VM and its agent on the other.

use super::control::Control;
use super::ending;
use super::guest::Guest;
use anyhow::{Context, Result, bail, ensure};
use brood_proto::agent::{FromAgent, ToAgent};
use brood_proto::command::{CHUNK, CommandId, End, Event, Input, MAX_COMMANDS, Obstacle};
use brood_proto::worker::{Call, FromWorker, Hello, Phases, Refusal, Reply, ToWorker, VERSION};
use brood_vmm::{Disks, Link, Vm};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

/// A call whose answer waits for the agent's next `Pong`.
struct Waiting {
    /// `None` once the daemon that asked has left.
    call: Option<u64>,
    phases: Phases,
    since: Instant,
}

pub struct Session {
    vm: Vm,
    listener: OwnedFd,
    control: Option<Control>,
    guest: Guest,
    hello: Hello,
    waiting: VecDeque<Waiting>,
    /// The hostname, while a booting guest has yet to say hello.
    booting: Option<String>,
    /// The VM runs only while a call waits for the agent.
    parked: bool,
    /// A hot member may have waited for days, so its first command brings the time along.
    clock_due: bool,
}

impl Session {
    pub fn new(vm: Vm, listener: OwnedFd, setup: Duration) -> Self {
        Self {
            vm,
            listener,
            control: None,
            guest: Guest::default(),
            hello: Hello { setup, ..Hello::default() },
            waiting: VecDeque::new(),
            booting: None,
            parked: false,
            clock_due: false,
        }
    }

    pub fn run(mut self) -> ! {
        let mut buffer = vec![0; CHUNK + 64];
        let error = loop {
            if let Err(error) = self.turn(&mut buffer) {
                break error;
            }
        };
        let console = self.vm.console();
        let reason = ending::explain(&format!("{error:#}"), &console);
        ending::end(&reason, &console, || self.control.iter_mut().for_each(Control::hang_up))
    }

    /// An error ends the worker.
    fn turn(&mut self, buffer: &mut [u8]) -> Result<()> {
        let congested = self.control.as_ref().is_some_and(Control::is_congested);
        let mut fds = vec![
            PollFd::from_borrowed_fd(self.vm.stop_event(), PollFlags::IN),
            PollFd::from_borrowed_fd(
                self.vm.vsock_event(),
                if congested { PollFlags::empty() } else { PollFlags::IN },
            ),
            PollFd::new(&self.listener, PollFlags::IN),
        ];
        fds.extend(self.control.as_ref().map(Control::interest));
        match poll(&mut fds, None) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => bail!("poll: {error}"),
        }
        let [from_guest, connecting, from_daemon] =
            [1, 2, 3].map(|at| fds.get(at).is_some_and(|fd| !fd.revents().is_empty()));

        if from_guest {
            let link = self.guest.fill(&self.vm);
            self.hear_agent().context("the agent broke its protocol")?;
            ensure!(link != Link::Closed, "the agent closed its connection");
        }
        if let Some(reason) = self.vm.stop_reason() {
            bail!("{reason}");
        }
        if from_daemon && self.hear_daemon(buffer).is_err() {
            self.drop_daemon();
        }
        if connecting && let Ok(socket) = accept_with(&self.listener, SocketFlags::CLOEXEC) {
            self.drop_daemon();
            self.control = Some(Control::new(socket));
            self.tell(&FromWorker::Version(VERSION));
            self.tell(&FromWorker::Hello(self.hello.clone()));
        }
        self.guest.flush(&self.vm)?;
        if self.parked && self.waiting.is_empty() && self.vm.is_running() {
            self.vm.pause()?;
        }
        self.control.iter_mut().for_each(Control::flush);
        Ok(())
    }

    fn tell(&mut self, message: &FromWorker) {
        self.control.iter_mut().for_each(|control| control.queue(message));
    }

    /// The sandbox and its commands go on, and wait for the next one.
    fn drop_daemon(&mut self) {
        self.control = None;
        self.guest.commands.detach_all();
        self.waiting.iter_mut().for_each(|waiting| waiting.call = None);
    }

    fn hear_agent(&mut self) -> Result<()> {
        while let Some(message) = self.guest.pop()? {
            match message {
                FromAgent::Hello { .. } => {
                    self.guest.identify(self.booting.take().context("it said hello twice")?)?;
                    self.guest.queue(&ToAgent::Ping);
                }
                FromAgent::Pong => {
                    let Waiting { call, phases, since } =
                        self.waiting.pop_front().context("a pong without a ping")?;
                    if let Some(call) = call {
                        let phases = Phases { guest_ready: since.elapsed(), ..phases };
                        self.tell(&FromWorker::Reply(call, Ok(Reply::Ready(phases))));
                    }
                }
                FromAgent::Command(id, event) => self.tell(&FromWorker::Command(id, event)),
            }
        }
        Ok(())
    }

    fn control(&mut self) -> Result<&mut Control> {
        self.control.as_mut().context("no daemon")
    }

    fn hear_daemon(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.control()?.fill(buffer)?;
        while let Some(message) = self.control()?.pop()? {
            match message {
                ToWorker::Command(id, input) => self.relay(id, input)?,
                ToWorker::Call(number, call) => {
                    let outcome =
                        self.answer(number, call).map_err(|error| match error.downcast::<BadSnapshot>() {
                            Ok(BadSnapshot(why)) => Refusal::BadSnapshot(why),
                            Err(error) => Refusal::Other(format!("{error:#}")),
                        });
                    if let Some(outcome) = outcome.transpose() {
                        self.tell(&FromWorker::Reply(number, outcome));
                    }
                }
            }
        }
        Ok(())
    }

    fn relay(&mut self, id: CommandId, input: Input) -> Result<()> {
        if let Input::Start(_) = input {
            self.hello.next_command = id + 1;
            if self.guest.commands.is_full() {
                let why = format!("the sandbox is running its limit of {MAX_COMMANDS} commands");
                self.tell(&FromWorker::Command(id, Event::Ended(End::NotStarted(Obstacle::Setup, why))));
                return Ok(());
            }
            if std::mem::take(&mut self.clock_due) {
                self.guest.set_clock()?;
            }
        }
        self.guest.relay(id, input);
        Ok(())
    }

    /// `None` if the answer waits for the agent.
    fn answer(&mut self, number: u64, call: Call) -> Result<Option<Reply>> {
        let began = Instant::now();
        let mut vmm_setup = Duration::ZERO;
        match call {
            Call::Boot { hostname } => {
                let (kernel, initramfs, disks) = self.take_machine_files()?;
                self.vm.boot(kernel, initramfs, disks)?;
                self.booting = Some(hostname);
                vmm_setup = began.elapsed();
            }
            Call::Restore { hostname } => {
                let (state, memory, disks) = self.take_machine_files()?;
                self.vm.restore(&state, &memory, disks).map_err(|why| BadSnapshot(format!("{why:#}")))?;
                self.guest.identify(hostname)?;
                vmm_setup = began.elapsed();
            }
            Call::Probe => ensure!(self.booting.is_none(), "the guest is still booting"),
            Call::Lease(label) => {
                ensure!(self.hello.leased_at.is_none(), "the worker is leased already");
                self.hello.leased_at = Some(self.hello.next_command);
                (self.hello.label, self.clock_due) = (Some(label), true);
                if !std::mem::take(&mut self.parked) {
                    return Ok(Some(Reply::Ready(Phases::default())));
                }
                self.guest.set_clock()?;
            }
            Call::Label(label) => {
                self.hello.label = Some(label);
                return Ok(Some(Reply::Done));
            }
            Call::Park => {
                self.parked = true;
                return Ok(Some(Reply::Done));
            }
            Call::Attach { command, offset } => {
                let (attached, missed, unheard) = self.guest.commands.attach(command, offset)?;
                missed.into_iter().for_each(|event| self.tell(&FromWorker::Command(command, event)));
                self.guest.queue(&ToAgent::Command(command, Input::OutputTaken(unheard)));
                return Ok(Some(Reply::Attached(attached)));
            }
            Call::AbandonDetached => {
                self.guest
                    .commands
                    .detached()
                    .into_iter()
                    .for_each(|id| self.guest.relay(id, Input::Abandon));
                return Ok(Some(Reply::Done));
            }
            Call::Snapshot => return self.snapshot().map(|()| Some(Reply::Done)),
            Call::Console => return Ok(Some(Reply::Console(self.vm.console()))),
        }
        if self.booting.is_none() {
            self.guest.queue(&ToAgent::Ping);
        }
        let starting = Instant::now();
        let mut start = Duration::ZERO;
        if !self.vm.is_running() {
            self.vm.resume()?;
            start = starting.elapsed();
        }
        let phases = Phases { vmm_setup, start, guest_ready: Duration::ZERO };
        self.waiting.push_back(Waiting { call: Some(number), phases, since: starting + start });
        Ok(None)
    }

    fn take_machine_files(&mut self) -> Result<(std::fs::File, std::fs::File, Disks)> {
        let control = self.control()?;
        let mut next = || control.take_file();
        Ok((next()?, next()?, Disks { image: next()?, disk: next()? }))
    }

    fn snapshot(&mut self) -> Result<()> {
        let (state, memory) = (self.control()?.take_file()?, self.control()?.take_file()?);
        self.parked = true;
        if self.vm.is_running() {
            self.vm.pause()?;
        }
        ensure!(self.waiting.is_empty() && self.guest.is_idle(), "the agent is busy");
        self.vm.snapshot(&state, &memory)
    }
}

#[derive(Debug)]
struct BadSnapshot(String);

impl std::fmt::Display for BadSnapshot {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BadSnapshot {}
