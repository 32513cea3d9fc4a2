//! The worker's loop, between the daemon on one side and the VM and its agent on the other.

use super::background::Clients;
use super::calls::{BadRequest, refusal};
use super::connection::Connection;
use super::control::Control;
use super::ending::{self, Finished};
use super::guest::Guest;
use super::lease::Terms;
use super::saving::{Patience, Rest};
use anyhow::{Context, Result, bail, ensure};
use brood_vmm::{Link, Vm};
use brood_wire::agent::{FromAgent, ToAgent};
use brood_wire::command::{CHUNK, Input};
use brood_wire::end::EndCause;
use brood_wire::worker::{Call, FromWorker, Hello, Phases, Reply, SEALED, ToWorker, greeting};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use std::collections::VecDeque;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

/// How long a guest whose timeout has passed may stand still while it writes out its volumes.
const LAST_WRITES: Duration = Duration::from_secs(30);

/// A call whose answer waits for the agent's next `Pong`.
pub struct Waiting {
    /// `None` if nobody waits any more.
    pub call: Option<u64>,
    pub phases: Phases,
    pub since: Instant,
}

pub struct Session {
    pub vm: Vm,
    listener: OwnedFd,
    control: Option<Control>,
    pub guest: Guest,
    pub clients: Clients,
    pub hello: Hello,
    pub waiting: VecDeque<Waiting>,
    /// The hostname, while a booting guest has yet to say hello.
    pub booting: Option<String>,
    /// The VM runs only while a call waits for the agent.
    pub parked: bool,
    pub rest: Rest,
    /// Calls that a held guest would lose if it were then paused.
    pub deferred: Vec<(u64, Call)>,
    /// The memory file of the snapshot that it was restored from, until it is leased.
    pub snapshot: Option<File>,
    pub terms: Option<Terms>,
    pub writes_to_volumes: bool,
    /// What the first `KeepFree` said.
    pub first_floor: Option<u64>,
    pub connection: Option<Connection>,
}

impl Session {
    pub fn new(vm: Vm, listener: OwnedFd, setup: Duration) -> Self {
        Self {
            vm,
            listener,
            control: None,
            guest: Guest::default(),
            clients: Clients::default(),
            hello: Hello { setup, ..Hello::default() },
            waiting: VecDeque::new(),
            booting: None,
            parked: false,
            rest: Rest::None,
            deferred: Vec::new(),
            snapshot: None,
            terms: None,
            writes_to_volumes: false,
            first_floor: None,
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
        let timeout = (self.deadline().map(|at| at.saturating_duration_since(Instant::now())).into_iter())
            .chain(self.connection.as_ref().and_then(Connection::time_left))
            .min();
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
            self.drop_daemon()?;
        }
        if connecting && let Ok(socket) = accept_with(&self.listener, SocketFlags::CLOEXEC) {
            self.drop_daemon()?;
            // A daemon of the first release would never lift a higher one. Any other sets its own.
            self.vm.keep_free(self.first_floor.unwrap_or(0));
            self.control.insert(Control::new(socket)).queue(&greeting());
            self.tell(&FromWorker::Hello(self.hello.clone()));
        }
        if let Some(connection) = &mut self.connection {
            connection.advance(from_client, buffer, &mut self.guest)?;
        }
        self.serve_background();
        self.keep_time()?;
        self.give_up_saving_when_late()?;
        self.guest.flush(&self.vm)?;
        self.save_when_due();
        if self.parked && self.waiting.is_empty() && self.vm.is_running() {
            self.vm.pause()?;
        }
        self.control.iter_mut().for_each(Control::flush);
        Ok(())
    }

    fn deadline(&self) -> Option<Instant> {
        match &self.rest {
            Rest::None | Rest::Sealed => self.terms.as_ref()?.deadline(),
            Rest::Saving { patience, .. } | Rest::Closing { patience, .. } => Some(patience.next_look()),
            // The daemon is about to pause it or to let it go on.
            Rest::Held { .. } => None,
        }
    }

    /// Fails once the timeout has passed and the volumes are safe.
    fn keep_time(&mut self) -> Result<()> {
        let is_late = self.deadline().is_some_and(|at| at <= Instant::now());
        let timed_out = |reason: &str| Err(Finished(EndCause::TimedOut, reason.into()).into());
        match &mut self.rest {
            Rest::Saving { .. } | Rest::Held { .. } => Ok(()),
            Rest::None | Rest::Sealed if !is_late => Ok(()),
            Rest::None | Rest::Sealed if self.writes_to_volumes => {
                self.freeze(false);
                self.rest =
                    Rest::Closing { patience: Patience::new(LAST_WRITES, &self.vm), has_failed: false };
                self.ping(None, Duration::ZERO)
            }
            Rest::None | Rest::Sealed => timed_out("its timeout passed"),
            Rest::Closing { has_failed: false, .. } if self.waiting.is_empty() => {
                timed_out("its timeout passed")
            }
            Rest::Closing { patience, has_failed } => match *has_failed || patience.has_run_out(&self.vm) {
                true => timed_out("its timeout passed, and its last writes to its volumes are lost"),
                false => Ok(()),
            },
        }
    }

    fn serve_background(&mut self) {
        let control = &mut self.control;
        let due = self.clients.settle(&self.guest.commands, |call, outcome| {
            let reply = FromWorker::Reply(call, outcome.map_err(refusal));
            control.iter_mut().for_each(|control| control.queue(&reply));
        });
        due.into_iter().for_each(|(id, taken)| self.guest.relay(id, taken));
    }

    pub fn tell(&mut self, message: &FromWorker) {
        self.control.iter_mut().for_each(|control| control.queue(message));
    }

    pub fn reply(&mut self, call: u64, outcome: Result<Reply>) {
        self.tell(&FromWorker::Reply(call, outcome.map_err(refusal)));
    }

    /// Lets the guest run unless it is held, and answers `call` when the agent has caught up.
    pub fn ping(&mut self, call: Option<u64>, vmm_setup: Duration) -> Result<()> {
        if self.booting.is_none() {
            self.guest.queue(&ToAgent::Ping);
        }
        let starting = Instant::now();
        let mut start = Duration::ZERO;
        if !self.vm.is_running() && !matches!(self.rest, Rest::Held { .. }) {
            self.vm.resume()?;
            start = starting.elapsed();
        }
        let phases = Phases { vmm_setup, start, guest_ready: Duration::ZERO };
        self.waiting.push_back(Waiting { call, phases, since: starting + start });
        Ok(())
    }

    pub fn identify(&mut self, hostname: String) -> Result<()> {
        self.guest.identify(hostname, self.hello.interface.context("the worker has no tap")?)
    }

    /// The sandbox and its commands go on, and wait for the next one.
    fn drop_daemon(&mut self) -> Result<()> {
        (self.control, self.clients) = (None, Clients::default());
        self.guest.commands.detach_all(self.connection.as_ref().map(|connection| connection.command));
        self.guest.commands.tasks().into_iter().for_each(|id| self.guest.relay(id, Input::Abandon));
        self.waiting.iter_mut().for_each(|waiting| waiting.call = None);
        self.deferred.clear();
        if let Rest::Saving { .. } = self.rest { self.go_on() } else { Ok(()) }
    }

    fn hear_agent(&mut self) -> Result<()> {
        while let Some(message) = self.guest.pop()? {
            match message {
                FromAgent::Hello { .. } => {
                    let hostname = self.booting.take().context("it said hello twice")?;
                    self.identify(hostname)?;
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
                FromAgent::Failed(why) => {
                    let call =
                        self.waiting.front_mut().context("it failed at what nobody asked")?.call.take();
                    match (call, &mut self.rest) {
                        (Some(call), _) => self.reply(call, Err(BadRequest(why).into())),
                        (None, Rest::Saving { .. }) => self.give_up_saving(&why)?,
                        (None, Rest::Closing { has_failed, .. }) => *has_failed = true,
                        (None, _) => {}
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

    pub fn take_files<const N: usize>(&mut self) -> Result<[File; N]> {
        let files = (0..N).map(|_| self.control()?.take_file()).collect::<Result<Vec<_>>>()?;
        Ok(files.try_into().expect("there are N"))
    }

    fn hear_daemon(&mut self, buffer: &mut [u8]) -> Result<()> {
        self.control()?.fill(buffer)?;
        while let Some(message) = self.control()?.pop()? {
            match message {
                ToWorker::Command(id, input) => self.relay(id, input),
                ToWorker::Call(number, call) => self.serve(number, call),
            }
        }
        Ok(())
    }

    pub fn serve(&mut self, number: u64, call: Call) {
        if let Some(outcome) = self.answer(number, call).transpose() {
            self.reply(number, outcome);
        }
    }
}
