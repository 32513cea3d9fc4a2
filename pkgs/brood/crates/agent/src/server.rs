//! The agent's one loop: messages from the worker, exits of children, and commands' pipes.

use crate::cgroups::{Cgroup, Cgroups};
use crate::clock;
use crate::command::Command;
use crate::identity::Identity;
use crate::launch::launch;
use crate::network::Network;
use crate::signals::mask_signal;
use crate::tasks::turns;
use crate::volumes::FileSystems;
use crate::waiting::WaitingChild;
use anyhow::{Context, Result};
use brood_wire::agent::{FromAgent, PORT, STILL_COPYING, ToAgent, VERSION};
use brood_wire::command::{CHUNK, CommandId, End, Event, Input, Obstacle, Spec};
use brood_wire::frame::{self, Decoder};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, read};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use rustix::process::{WaitOptions, wait};
use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::time::{Duration, Instant};

/// How long a freeze waits for the writes that are copying their bytes into a file.
const LAST_COPIES: Duration = Duration::from_secs(10);

pub struct Server {
    identity: Identity,
    network: Network,
    file_systems: FileSystems,
    standstill: turns::Standstill,
    cgroups: Cgroups,
    /// Opened once, since root in the sandbox can replace it.
    null: File,
    child_exits: OwnedFd,
    commands: Vec<(CommandId, Command)>,
    waiting: Option<(WaitingChild, Cgroup)>,
    /// Output pipes of background processes. We read and drop, since closing would kill the writer.
    sinks: Vec<OwnedFd>,
    oom_kills: u64,
    /// Commands that were frozen for a save go on at the next `SetClock`.
    is_waking: bool,
    buffer: Vec<u8>,
    outbox: Vec<u8>,
}

impl Server {
    pub fn new(disk: File) -> Result<Self> {
        let signals = mask_signal(libc::SIG_BLOCK, libc::SIGCHLD);
        // SAFETY: the call reads a signal set that outlives it.
        let fd = unsafe { libc::signalfd(-1, &signals, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK) };
        anyhow::ensure!(fd >= 0, "signalfd: {}", io::Error::last_os_error());
        Ok(Self {
            identity: Identity::open(&disk)?,
            network: Network::open(&disk)?,
            file_systems: FileSystems::new(disk),
            standstill: turns::Standstill::default(),
            cgroups: Cgroups::open()?,
            null: File::open("/dev/null")?,
            // SAFETY: the descriptor is new, and nothing else owns it.
            child_exits: unsafe { OwnedFd::from_raw_fd(fd) },
            commands: Vec::new(),
            waiting: None,
            sinks: Vec::new(),
            oom_kills: 0,
            is_waking: false,
            buffer: vec![0; CHUNK],
            outbox: Vec::new(),
        })
    }

    /// brood keeps the connection across a snapshot, but other VMMs reset it, so the agent redials.
    pub fn run(mut self) -> Result<Infallible> {
        loop {
            self.serve(dial().context("cannot reach the worker over vsock")?)?;
            self.commands.iter_mut().for_each(|(_, command)| command.accept(Input::Abandon));
        }
    }

    /// Returns when the connection is lost.
    fn serve(&mut self, mut worker: File) -> Result<()> {
        let mut decoder = Decoder::default();
        self.outbox = frame::encode(&FromAgent::Hello { version: VERSION });
        while worker.write_all(&self.outbox).is_ok() {
            self.outbox.clear();
            let (message_waits, child_exited) = self.sleep(&worker)?;
            if message_waits {
                let Ok(length @ 1..) = read(&worker, &mut self.buffer[..]) else { break };
                decoder.push(&self.buffer[..length]);
                while let Some(message) = decoder.pop()? {
                    self.handle(message)?;
                }
            }
            if child_exited {
                self.reap();
            }
            self.advance();
        }
        Ok(())
    }

    fn sleep(&self, worker: &File) -> Result<(bool, bool)> {
        let mut fds = vec![PollFd::new(worker, PollFlags::IN), PollFd::new(&self.child_exits, PollFlags::IN)];
        fds.extend(self.sinks.iter().map(|sink| PollFd::new(sink, PollFlags::IN)));
        fds.extend(self.commands.iter().flat_map(|(_, command)| command.interests()));
        let deadline = self.commands.iter().filter_map(|(_, command)| command.deadline()).min();
        let timeout = deadline.map(|at| Timespec::try_from(at.saturating_duration_since(Instant::now())));
        match poll(&mut fds, timeout.transpose()?.as_ref()) {
            // The kernel is short of memory until the OOM killer has done its work.
            Ok(_) | Err(Errno::INTR | Errno::NOMEM) => {
                Ok((!fds[0].revents().is_empty(), !fds[1].revents().is_empty()))
            }
            Err(error) => Err(error).context("poll"),
        }
    }

    fn handle(&mut self, message: ToAgent) -> Result<()> {
        match message {
            ToAgent::Ping => frame::encode_into(&mut self.outbox, &FromAgent::Pong),
            ToAgent::Identify { hostname, seed, interface } => {
                // Only a guest that was saved has run its user's commands. A template's clone is spared the work.
                if self.is_waking {
                    self.identity.reopen_files();
                }
                self.identity.assume(&hostname, seed)?;
                // Root in the sandbox may have changed the interface before a pause or a fork.
                if let Err(error) = self.network.assume(interface) {
                    eprintln!("cannot give eth0 the address {}: {error}", interface.address);
                }
            }
            ToAgent::Mount(volumes) => {
                if let Err(error) = self.file_systems.mount(volumes) {
                    frame::encode_into(&mut self.outbox, &FromAgent::Failed(format!("{error:#}")));
                }
            }
            ToAgent::ForkAhead => self.fork_ahead(),
            ToAgent::Freeze { disk } => {
                self.end_waiting_child();
                let copies_ended = self.standstill.begin(LAST_COPIES);
                if disk {
                    self.cgroups.freeze(true);
                }
                // All other files are written out even if one is not whole, since the sandbox may be ending.
                let failure = match (self.file_systems.freeze(disk), copies_ended) {
                    (Err(error), _) => Some(format!("cannot freeze a file system: {error}")),
                    (Ok(()), Err(turns::StillCopying)) => Some(STILL_COPYING.into()),
                    (Ok(()), Ok(())) => None,
                };
                if let Some(why) = failure {
                    frame::encode_into(&mut self.outbox, &FromAgent::Failed(why));
                }
            }
            ToAgent::Thaw => {
                self.file_systems.thaw();
                self.standstill.end();
                self.is_waking = true;
            }
            ToAgent::SetClock { unix_nanos } => {
                clock::follow(unix_nanos)?;
                if std::mem::take(&mut self.is_waking) {
                    self.cgroups.freeze(false);
                }
            }
            ToAgent::LimitProcesses(count) => {
                self.end_waiting_child();
                self.cgroups.limit_processes(count).context("cannot limit processes")?
            }
            ToAgent::Command(id, Input::Start(spec)) => {
                if let Err(error) = self.start(id, &spec) {
                    let end = End::NotStarted(Obstacle::Setup, format!("cannot start a process: {error}"));
                    frame::encode_into(&mut self.outbox, &FromAgent::Command(id, Event::Ended(end)));
                }
            }
            ToAgent::Command(id, input) => {
                if let Some((_, command)) = self.commands.iter_mut().find(|(known, _)| *known == id) {
                    command.accept(input);
                }
            }
        }
        Ok(())
    }

    /// If this fails, the next command has a fork of its own.
    fn fork_ahead(&mut self) {
        self.end_waiting_child();
        let Ok(cgroup) = self.cgroups.take() else { return };
        match WaitingChild::fork(&cgroup, &self.null) {
            Ok(child) => self.waiting = Some((child, cgroup)),
            Err(_) => self.cgroups.release(cgroup),
        }
    }

    fn end_waiting_child(&mut self) {
        if let Some((child, cgroup)) = self.waiting.take() {
            child.end();
            self.cgroups.release(cgroup);
        }
    }

    fn start(&mut self, id: CommandId, spec: &Spec) -> io::Result<()> {
        if let Some((child, cgroup)) = self.waiting.take() {
            if let Some(launched) = child.start(spec) {
                self.commands.push((id, Command::new(launched, cgroup, spec)));
                return Ok(());
            }
            self.cgroups.release(cgroup);
        }
        let cgroup = self.cgroups.take()?;
        match launch(spec, &cgroup, &self.null) {
            Ok(launched) => self.commands.push((id, Command::new(launched, cgroup, spec))),
            Err(error) => {
                self.cgroups.release(cgroup);
                return Err(error);
            }
        }
        Ok(())
    }

    /// Orphans are reaped here too.
    fn reap(&mut self) {
        let _ = read(&self.child_exits, &mut [0; size_of::<libc::signalfd_siginfo>()]);
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if let Some((_, cgroup)) = self.waiting.take_if(|(child, _)| child.pid() == pid) {
                self.cgroups.release(cgroup);
            }
            let owner =
                self.commands.iter_mut().find(|(_, command)| command.pid == pid && command.is_running());
            if let Some((_, command)) = owner {
                command.exited(status, || {
                    let before = self.oom_kills;
                    self.oom_kills = count_oom_kills().unwrap_or(before);
                    self.oom_kills > before
                });
            }
        }
    }

    fn advance(&mut self) {
        self.sinks.retain(|sink| matches!(read(sink, &mut self.buffer[..]), Ok(1..) | Err(Errno::AGAIN)));
        for index in (0..self.commands.len()).rev() {
            let (id, command) = &mut self.commands[index];
            let mut emit = |event| frame::encode_into(&mut self.outbox, &FromAgent::Command(*id, event));
            if let Some(end) = command.advance(&mut self.buffer, &mut emit) {
                emit(Event::Ended(end));
                let (cgroup, open_pipes) = self.commands.swap_remove(index).1.into_remains();
                self.cgroups.release(cgroup);
                self.sinks.extend(open_pipes);
            }
        }
    }
}

fn count_oom_kills() -> Option<u64> {
    let counters = std::fs::read_to_string("/proc/vmstat").ok()?;
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

fn dial() -> Result<File> {
    let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // Linux gives up after 2 s, which a busy host can exceed. The daemon has the deadline that counts.
    const SO_VM_SOCKETS_CONNECT_TIMEOUT: i32 = 6;
    let patience = libc::timeval { tv_sec: 3600, tv_usec: 0 };
    let address = libc::sockaddr_vm {
        svm_family: libc::AF_VSOCK.try_into()?,
        svm_reserved1: 0,
        svm_port: PORT,
        svm_cid: libc::VMADDR_CID_HOST,
        svm_zero: [0; 4],
    };
    let fd = socket.as_raw_fd();
    let option = SO_VM_SOCKETS_CONNECT_TIMEOUT;
    let patience_size = size_of_val(&patience).try_into()?;
    let address_size = size_of_val(&address).try_into()?;
    // SAFETY: each call reads one live local, of the size given.
    let failed = unsafe {
        libc::setsockopt(fd, libc::AF_VSOCK, option, (&raw const patience).cast(), patience_size) < 0
            || libc::connect(fd, (&raw const address).cast(), address_size) < 0
    };
    if failed { Err(io::Error::last_os_error().into()) } else { Ok(socket.into()) }
}
