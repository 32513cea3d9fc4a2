//! The zygote's loop: one request at a time.
//!
//! It exits when its daemon does. The next daemon's connection then starts the zygote that is installed
//! by then, so an update restarts only the daemon, and the two are always of one release.

use crate::cgroups::Cgroups;
use crate::fork::{Forked, Forker};
use crate::jail::{self, Home};
use crate::networks::Networks;
use crate::{child, seccomp};
use anyhow::{Context, Result, anyhow, bail, ensure};
use brood_wire::fds;
use brood_wire::frame::{self, Decoder};
use brood_wire::zygote::{MAX_PACKET, Reply, Request, Spawn, VERSION};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags, openat};
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::net::{SocketFlags, accept_with};
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;

/// Workers share the zygote's address layout. So it re-executes itself at the first quiet moment
/// after this many forks, and at twice as many in any case.
const FORKS_PER_LAYOUT: u32 = 64;
const QUIET: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

struct Zygote {
    listener: OwnedFd,
    client: Option<OwnedFd>,
    cgroups: Cgroups,
    networks: Networks,
    dev: File,
    proc: File,
    null: File,
    cpu_check: Result<()>,
    filter: seccompiler::BpfProgram,
    forker: Forker,
    forks: u32,
    home: Home,
    packet: Vec<u8>,
}

/// Workers inherit the zygote's environment, so it first starts again without one.
pub fn start(cgroup: &str) -> Result<()> {
    let listener = sd_notify::listen_fds()?.next().context("no socket; start brood-zygote.socket instead")?;
    // SAFETY: systemd left this open for us alone.
    execute_anew(cgroup, &[unsafe { OwnedFd::from_raw_fd(listener) }])
}

fn execute_anew(cgroup: &str, sockets: &[OwnedFd]) -> Result<()> {
    sockets.iter().try_for_each(|socket| fcntl_setfd(socket, FdFlags::empty()))?;
    let error = std::process::Command::new("/proc/self/exe")
        .arg0(std::env::args_os().next().unwrap_or_default())
        .args(["resume", cgroup])
        .args(sockets.iter().map(|socket| socket.as_raw_fd().to_string()))
        .env_clear()
        .exec();
    Err(error).context("cannot re-execute")
}

pub fn serve(cgroup: &str, listener: RawFd, client: Option<RawFd>) -> Result<()> {
    // SAFETY: the zygote that we replace left these open for us alone.
    let (listener, client) =
        unsafe { (OwnedFd::from_raw_fd(listener), client.map(|fd| OwnedFd::from_raw_fd(fd))) };
    rustix::thread::set_name(c"brood-zygote")?;
    seccomp::tame_libraries();
    let mut zygote = Zygote {
        listener,
        client,
        cgroups: Cgroups::open(cgroup)?,
        networks: Networks::default(),
        dev: File::open("/dev")?,
        proc: File::open("/proc")?,
        null: File::options().read(true).write(true).open("/dev/null")?,
        cpu_check: brood_vmm::check_cpu(),
        filter: seccomp::compile()?,
        forker: Forker::new()?,
        forks: 0,
        packet: vec![0; MAX_PACKET],
        home: jail::enter_empty_root().context("cannot make the empty root")?,
    };
    loop {
        match zygote.turn()? {
            Turn::Served if zygote.forks < 2 * FORKS_PER_LAYOUT => {}
            Turn::Served | Turn::Quiet => {
                zygote.home.go_back()?;
                return execute_anew(
                    cgroup,
                    &Vec::from_iter([zygote.listener].into_iter().chain(zygote.client)),
                );
            }
            Turn::DaemonLeft => return Ok(()),
        }
    }
}

enum Turn {
    Served,
    /// It is a good time to re-execute.
    Quiet,
    DaemonLeft,
}

impl Zygote {
    fn turn(&mut self) -> Result<Turn> {
        let watched = [self.listener.as_fd(), self.cgroups.changes()].into_iter();
        let watched = watched.chain(self.client.as_ref().map(AsFd::as_fd));
        let mut fds: Vec<_> = watched.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        match poll(&mut fds, (self.forks >= FORKS_PER_LAYOUT).then_some(&QUIET)) {
            Ok(0) => return Ok(Turn::Quiet),
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => bail!("poll: {error}"),
        }
        let [connecting, changed, asked] =
            [0, 1, 2].map(|at| fds.get(at).is_some_and(|fd| !fd.revents().is_empty()));
        if let Some(client) = self.client.take_if(|_| asked) {
            match self.answer(&client) {
                Ok(true) => self.client = Some(client),
                Ok(false) => return Ok(Turn::DaemonLeft),
                Err(error) => {
                    eprintln!("dropping the daemon's connection: {error:#}");
                    return Ok(Turn::DaemonLeft);
                }
            }
        } else if connecting {
            self.client = Some(accept_with(&self.listener, SocketFlags::CLOEXEC)?);
        }
        if changed {
            self.cgroups.sweep()?;
        }
        Ok(Turn::Served)
    }

    /// Returns false if the client has left.
    fn answer(&mut self, client: &OwnedFd) -> Result<bool> {
        let mut handed = Vec::new();
        let mut decoder = Decoder::default();
        let length = fds::receive(client, &mut self.packet, &mut handed)?;
        if length == 0 {
            return Ok(false);
        }
        decoder.push(&self.packet[..length]);
        let (version, request): (u32, Request) = decoder.pop()?.context("a short request")?;
        ensure!(version == VERSION, "the daemon speaks version {version}, and the zygote {VERSION}");
        let reply = |outcome: Result<(Reply, Option<OwnedFd>)>| {
            let (reply, pidfd) = outcome.unwrap_or_else(|error| (Reply::Failed(format!("{error:#}")), None));
            fds::send(client, &frame::encode(&reply), pidfd.as_ref().map(AsFd::as_fd).as_slice()).map(drop)
        };
        let done = |()| (Reply::Done, None);
        match request {
            Request::Spawn(batch) => {
                let mut handed = handed.into_iter();
                for spawn in batch {
                    let (listener, record) =
                        handed.next().zip(handed.next()).context("a spawn takes two descriptors")?;
                    reply(match self.open_kvm() {
                        Ok(kvm) => self.spawn(spawn, kvm, listener, record),
                        Err(error) => Ok((Reply::KvmUnusable(format!("{error:#}")), None)),
                    })?;
                }
            }
            Request::LimitCpu { id, millicores } => reply(self.cgroups.limit_cpu(&id, millicores).map(done))?,
            Request::Kill { id } => reply(self.cgroups.kill(&id).map(done))?,
            Request::List => reply(Ok((Reply::Workers(self.cgroups.list()), None)))?,
        }
        Ok(true)
    }

    fn open_kvm(&self) -> Result<OwnedFd> {
        self.cpu_check.as_ref().map_err(|error| anyhow!("{error}"))?;
        openat(&self.dev, "kvm", OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())
            .map_err(|error| anyhow!("cannot open /dev/kvm: {error}; is kvm_intel or kvm_amd loaded?"))
    }

    fn spawn(
        &mut self,
        spawn: Spawn,
        kvm: OwnedFd,
        listener: OwnedFd,
        record: OwnedFd,
    ) -> Result<(Reply, Option<OwnedFd>)> {
        let Spawn { id, shape, placement, records_pages } = spawn;
        shape.check().map_err(anyhow::Error::msg)?;
        let cgroup = self.cgroups.reserve(&id, shape)?;
        let network = self.networks.of_slot(cgroup.slot, self.proc.as_fd());
        match network.and_then(|network| self.forker.fork(cgroup.folder.as_fd(), network)) {
            Ok(Forked::Child) => {
                let inheritance = child::Inheritance {
                    uid: cgroup.uid,
                    shape,
                    placement,
                    records_pages,
                    kvm,
                    listener,
                    record,
                };
                child::become_worker(inheritance, self.proc.as_fd(), self.null.as_fd(), &self.filter)
            }
            Ok(Forked::Parent { pid, pidfd }) => {
                self.forks += 1;
                Ok((Reply::Spawned { pid }, Some(pidfd)))
            }
            Err(error) => {
                // The worker may exist although we never heard of it.
                self.cgroups.kill(&id)?;
                self.cgroups.remove_if_empty(cgroup.slot);
                Err(error)
            }
        }
    }
}
