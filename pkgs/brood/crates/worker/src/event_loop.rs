//! The worker's loop, between the daemon on one side and the VM and its agent on the other.

use crate::background::Clients;
use crate::connection::Connection;
use crate::control::Control;
use crate::ending::{self, Finished};
use crate::freeze::{Destination, FreezeState, WriteOutWatch};
use crate::refusal::{BadRequest, refusal};
use crate::session::{PendingPing, Session};
use anyhow::{Context, Result, anyhow, bail, ensure};
use brood_vmm::Link;
use brood_wire::agent::{FromAgent, STILL_COPYING, ToAgent};
use brood_wire::command::CHUNK;
use brood_wire::end::EndCause;
use brood_wire::worker::{FromWorker, Phases, Reply, SEALED, ToWorker, greeting};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{SocketFlags, accept_with};
use std::time::{Duration, Instant};

/// How long a guest whose timeout has passed may stand still while it writes out its volumes.
const LAST_WRITES: Duration = Duration::from_secs(30);

/// What woke the worker.
struct Readiness {
    guest: bool,
    /// A new daemon is connecting.
    listener: bool,
    daemon: bool,
    client: PollFlags,
}

pub fn run(mut session: Session) -> ! {
    let mut buffer = vec![0; CHUNK + 64];
    let error = loop {
        if let Err(error) = session.turn(&mut buffer) {
            break error;
        }
    };
    let console = session.vm.console();
    let (cause, reason) = ending::explain(&error, &console);
    ending::end(cause, &reason, &console, || {
        if let Some(control) = &mut session.control {
            control.hang_up();
        }
        if let Some(connection) = &session.connection {
            connection.hang_up();
        }
    })
}

impl Session {
    /// Waits for something to happen, and deals with it. An error ends the worker.
    fn turn(&mut self, buffer: &mut [u8]) -> Result<()> {
        let ready = self.wait()?;
        if ready.daemon
            && self.watches_snapshot
            && let Some(memory) = self.vm.base_memory()
        {
            // Pages that the guest has not written are still the file's.
            ensure!(memory.metadata()?.modified()? == SEALED, "its snapshot is truncated or overwritten");
        }
        if ready.guest {
            let link = self.guest.fill(&self.vm);
            self.hear_agent().context("the agent broke its protocol")?;
            ensure!(link != Link::Closed, "the agent closed its connection");
        }
        if let Some(reason) = self.vm.stop_reason() {
            bail!("{reason}");
        }
        // Before the daemon is heard, so that a new command starts with the right date.
        if self.until_clock_is_due() == Some(Duration::ZERO) {
            self.guest.set_clock()?;
        }
        if ready.daemon && self.hear_daemon(buffer).is_err() {
            self.drop_daemon()?;
        }
        if ready.listener {
            self.accept_daemon()?;
        }
        if let Some(connection) = &mut self.connection {
            connection.advance(ready.client, buffer, &mut self.guest)?;
        }
        self.serve_background();
        self.enforce_timeout()?;
        self.give_up_saving_when_late()?;
        self.guest.flush(&self.vm)?;
        self.save_when_due();
        self.map_ahead_when_due()?;
        if self.parked && self.pings.is_empty() && self.vm.is_running() {
            self.vm.pause()?;
        }
        if let Some(control) = &mut self.control {
            control.flush();
        }
        self.release_network_when_due();
        Ok(())
    }

    /// A daemon that has our answer, or that is gone, will not give the first command to another worker.
    fn release_network_when_due(&mut self) {
        if self.holds_network
            && self.pings.is_empty()
            && self.control.as_ref().is_none_or(Control::is_flushed)
        {
            self.holds_network = false;
            self.vm.release_network();
        }
    }

    fn wait(&self) -> Result<Readiness> {
        // While the daemon is behind with its reading, what the guest sends stays in the guest.
        let congested = self.control.as_ref().is_some_and(Control::is_congested);
        let from_guest = if congested { PollFlags::empty() } else { PollFlags::IN };

        let mut fds = Vec::with_capacity(5);
        let mut watch = |fd| {
            fds.push(fd);
            fds.len() - 1
        };
        watch(PollFd::from_borrowed_fd(self.vm.stop_event(), PollFlags::IN));
        let guest = watch(PollFd::from_borrowed_fd(self.vm.vsock_event(), from_guest));
        let listener = watch(PollFd::new(&self.listener, PollFlags::IN));
        let daemon = self.control.as_ref().map(|control| watch(control.interest()));
        let client = self.connection.as_ref().map(|connection| watch(connection.interest()));

        let until_deadline = self.deadline().map(|at| at.saturating_duration_since(Instant::now()));
        let until_closing = self.connection.as_ref().and_then(Connection::time_left);
        let until_mapping = self.is_mapping_due().then_some(Duration::ZERO);
        let waits = [until_deadline, until_closing, until_mapping, self.until_clock_is_due()];
        let timeout = waits.into_iter().flatten().min();
        match poll(&mut fds, timeout.map(Timespec::try_from).transpose()?.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => bail!("poll: {error}"),
        }

        let is_ready = |index: usize| !fds[index].revents().is_empty();
        Ok(Readiness {
            guest: is_ready(guest),
            listener: is_ready(listener),
            daemon: daemon.is_some_and(is_ready),
            client: client.map_or(PollFlags::empty(), |index| fds[index].revents()),
        })
    }

    /// Lets a daemon that is connecting replace the present one, and greets it.
    fn accept_daemon(&mut self) -> Result<()> {
        let Ok(socket) = accept_with(&self.listener, SocketFlags::CLOEXEC) else { return Ok(()) };
        self.drop_daemon()?;
        // A daemon of the first release never sends `KeepFree`, so it could not undo a later, higher one.
        // Any other daemon sends its own.
        self.vm.keep_free(self.first_keep_free.unwrap_or(0));
        self.control.insert(Control::new(socket)).queue(&greeting());
        self.tell_daemon(&FromWorker::Hello(self.hello.clone()));
        Ok(())
    }

    /// Fails once the lease's timeout has passed, and the guest has had its chance to write out its volumes.
    fn enforce_timeout(&mut self) -> Result<()> {
        let is_late = self.deadline().is_some_and(|at| at <= Instant::now());
        let timed_out = |reason: &str| Err(Finished(EndCause::TimedOut, reason.into()).into());
        match &mut self.freeze_state {
            FreezeState::Saving { .. } | FreezeState::Held { .. } => Ok(()),
            FreezeState::Thawed | FreezeState::Sealed if !is_late => Ok(()),
            FreezeState::Thawed | FreezeState::Sealed if self.writes_to_volumes => {
                self.freeze_volumes();
                let watch = WriteOutWatch::new(LAST_WRITES, &self.vm);
                self.freeze_state = FreezeState::Closing { watch, has_failed: false };
                self.ping(None, Duration::ZERO)
            }
            FreezeState::Thawed | FreezeState::Sealed => timed_out("its timeout passed"),
            FreezeState::Closing { has_failed: false, .. } if self.pings.is_empty() => {
                timed_out("its timeout passed")
            }
            FreezeState::Closing { watch, has_failed } => {
                if *has_failed || watch.has_stalled(&self.vm) {
                    return timed_out("its timeout passed, and its last writes to its volumes are lost");
                }
                Ok(())
            }
        }
    }

    /// When the loop must next look at the clock.
    fn deadline(&self) -> Option<Instant> {
        match &self.freeze_state {
            FreezeState::Thawed | FreezeState::Sealed => self.terms.as_ref()?.deadline(),
            FreezeState::Saving { watch, .. } | FreezeState::Closing { watch, .. } => {
                Some(watch.next_check())
            }
            // The daemon is about to pause the guest or to let it continue.
            FreezeState::Held { .. } => None,
        }
    }

    /// A pool's member gets the time with its lease, and a frozen guest when it continues.
    fn until_clock_is_due(&self) -> Option<Duration> {
        let is_at_work = self.terms.is_some() && matches!(self.freeze_state, FreezeState::Thawed);
        is_at_work.then(|| self.guest.until_clock_is_stale())
    }

    /// Answers the calls that waited on background commands, and lets those commands write more.
    fn serve_background(&mut self) {
        let control = &mut self.control;
        let due = self.clients.settle(&self.guest.commands, |call, outcome| {
            let reply = FromWorker::Reply(call, outcome.map_err(refusal));
            if let Some(control) = control {
                control.queue(&reply);
            }
        });
        for (id, taken) in due {
            self.guest.relay(id, taken);
        }
    }

    /// Forgets the daemon and its calls. The sandbox and its commands run on, and wait for the next daemon.
    fn drop_daemon(&mut self) -> Result<()> {
        self.control = None;
        self.clients = Clients::default();
        self.guest.commands.detach_all(self.connection.as_ref().map(|connection| connection.command));
        self.guest.abandon_tasks();
        for ping in &mut self.pings {
            ping.call = None;
        }
        self.deferred.clear();
        // The next daemon numbers its calls afresh, and nobody waits for this number.
        self.mapping = self.mapping.map(|_| u64::MAX);
        if let FreezeState::Saving { .. } = self.freeze_state { self.continue_guest() } else { Ok(()) }
    }

    fn hear_agent(&mut self) -> Result<()> {
        while let Some(message) = self.guest.pop()? {
            match message {
                FromAgent::Hello { .. } => {
                    let hostname = self.booting_hostname.take().context("it said hello twice")?;
                    self.identify(hostname)?;
                    self.guest.queue(&ToAgent::Ping);
                }
                FromAgent::Pong => {
                    let PendingPing { call, phases, since } =
                        self.pings.pop_front().context("a pong without a ping")?;
                    if self.pings.is_empty()
                        && let Some(terms) = &mut self.terms
                    {
                        terms.start_timeout();
                    }
                    if let Some(call) = call {
                        let phases = Phases { guest_ready: since.elapsed(), ..phases };
                        self.tell_daemon(&FromWorker::Reply(call, Ok(Reply::Ready(phases))));
                    }
                }
                FromAgent::Failed(why) => {
                    let call = self.pings.front_mut().context("it failed at what nobody asked")?.call.take();
                    match (call, &mut self.freeze_state) {
                        (Some(call), _) => self.reply(call, Err(BadRequest(why).into())),
                        // The memory has the rest of the copy, which goes on after a resume. A shutdown that could
                        // not pause the sandbox would lose all of it.
                        (
                            None,
                            FreezeState::Saving {
                                files: Destination::Machine(_) | Destination::Changes { .. },
                                ..
                            },
                        ) if why == STILL_COPYING => {}
                        (None, FreezeState::Saving { .. }) => self.give_up_saving(&why)?,
                        (None, FreezeState::Closing { has_failed, .. }) => *has_failed = true,
                        (None, _) => {}
                    }
                }
                FromAgent::Command(id, event) => match &mut self.connection {
                    Some(connection) if connection.command == id => connection.hear(event),
                    _ => self.tell_daemon(&FromWorker::Command(id, event)),
                },
            }
        }
        Ok(())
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

    fn give_up_saving_when_late(&mut self) -> Result<()> {
        if let FreezeState::Saving { watch, .. } = &mut self.freeze_state
            && !self.pings.is_empty()
            && watch.has_stalled(&self.vm)
        {
            self.give_up_saving("the guest does not answer, or the host's disk is full")?;
        }
        Ok(())
    }

    /// Fails the `Save`, because the saved disk would lack some of the guest's writes. The guest runs on.
    fn give_up_saving(&mut self, why: &str) -> Result<()> {
        if let FreezeState::Saving { call, .. } = self.freeze_state {
            self.reply(call, Err(anyhow!("its disks could not be written out: {why}")));
        }
        self.continue_guest()
    }
}
