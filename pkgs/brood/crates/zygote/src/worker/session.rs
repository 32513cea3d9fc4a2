//! The worker's loop, between the daemon on one side and the VM and its agent on the other.

use super::connection::Connection;
use super::control::Control;
use super::ending;
use super::guest::Guest;
use super::lease::Terms;
use anyhow::{Context, Result, bail, ensure};
use brood_proto::agent::{FromAgent, ToAgent};
use brood_proto::command::{CHUNK, CommandId, End, Event, Input, MAX_COMMANDS, Obstacle};
use brood_proto::worker::{Call, FromWorker, Hello, Phases, Refusal, Reply, SEALED, ToWorker, VERSION};
use brood_vmm::{Disks, Link, Vm};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use std::collections::VecDeque;
use std::fs::File;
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
    /// The memory file of the snapshot that it was restored from, until it is leased.
    snapshot: Option<File>,
    terms: Option<Terms>,
    connection: Option<Connection>,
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
            snapshot: None,
            terms: None,
            connection: None,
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
        let (cause, reason) = ending::explain(&error, &console);
        ending::end(cause, &reason, &console, || {
            self.control.iter_mut().for_each(Control::hang_up);
            self.connection.iter().for_each(Connection::hang_up);
        })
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
        let optional = [
            self.control.as_ref().map(Control::interest),
            self.connection.as_ref().map(Connection::interest),
        ];
        let [control, client] = optional.map(|interest| {
            fds.push(interest?);
            Some(fds.len() - 1)
        });
        let lease_left = self.terms.as_ref().map(Terms::time_left).transpose()?.flatten();
        let timeout =
            lease_left.into_iter().chain(self.connection.as_ref().and_then(Connection::time_left)).min();
        match poll(&mut fds, timeout.map(Timespec::try_from).transpose()?.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => bail!("poll: {error}"),
        }
        let polled = |at: Option<usize>| at.map_or(PollFlags::empty(), |at| fds[at].revents());
        let [from_guest, connecting, from_daemon] =
            [Some(1), Some(2), control].map(|at| !polled(at).is_empty());
        let from_client = polled(client);

        if from_daemon && let Some(memory) = &self.snapshot {
            // Pages that the guest has not written are still the file's.
            ensure!(memory.metadata()?.modified()? == SEALED, "its snapshot is truncated or overwritten");
        }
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
        if let Some(connection) = &mut self.connection {
            connection.advance(from_client, buffer, &mut self.guest)?;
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
        self.guest.commands.detach_all(self.connection.as_ref().map(|connection| connection.command));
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
                    self.terms.iter_mut().filter(|_| self.waiting.is_empty()).for_each(Terms::begin);
                    if let Some(call) = call {
                        let phases = Phases { guest_ready: since.elapsed(), ..phases };
                        self.tell(&FromWorker::Reply(call, Ok(Reply::Ready(phases))));
                    }
                }
                FromAgent::Command(id, event) => match &mut self.connection {
                    Some(connection) if connection.command == id => connection.hear(event),
                    _ => self.tell(&FromWorker::Command(id, event)),
                },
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
                ToWorker::Command(id, input) => self.relay(id, input),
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

    fn relay(&mut self, id: CommandId, input: Input) {
        if let Input::Start(_) = input {
            self.hello.next_command = id + 1;
            if self.guest.commands.is_full() {
                let why = format!("the sandbox is running its limit of {MAX_COMMANDS} commands");
                self.tell(&FromWorker::Command(id, Event::Ended(End::NotStarted(Obstacle::Setup, why))));
                return;
            }
        }
        self.guest.relay(id, input);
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
                self.snapshot = Some(memory);
                self.guest.identify(hostname)?;
                vmm_setup = began.elapsed();
            }
            Call::Probe => ensure!(self.booting.is_none(), "the guest is still booting"),
            Call::Lease(lease) => {
                ensure!(self.terms.is_none(), "the worker is leased already");
                self.terms = Some(Terms::impose(&lease, &self.vm, &mut self.guest));
                (self.hello.label, self.hello.leased_at) = (Some(lease.label), Some(self.hello.next_command));
                (self.parked, self.snapshot) = (false, None);
                // A member may have waited for days. The answer also shows that its agent still runs.
                self.guest.set_clock()?;
            }
            Call::Extend { label, timeout } => {
                self.terms.as_mut().context("the worker is not leased")?.extend(timeout);
                self.hello.label = Some(label);
                return Ok(Some(Reply::Done));
            }
            Call::Usage => {
                return Ok(Some(Reply::Usage(
                    self.terms.as_ref().context("the worker is not leased")?.usage(&self.vm),
                )));
            }
            Call::Serve(id, spec) => {
                self.connection = Some(Connection::new(self.control()?.take_file()?.into(), id));
                self.relay(id, Input::Start(spec));
                return Ok(Some(Reply::Done));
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

    fn take_machine_files(&mut self) -> Result<(File, File, Disks)> {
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

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct BadSnapshot(String);
