//! A real `brood-net` in namespaces of its own, with taps in place of guests. It takes root, `ip` and `nft`.
//!
//! Its host has no link but `brood0`, so no packet goes anywhere. That host answers each one as a closed port does.

use brood_wire::fds;
use brood_wire::frame::{self, Decoder};
use brood_wire::net::{Network, Reply, Request, VERSION};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    AddressFamily, SocketAddrUnix, SocketFlags, SocketType, bind, connect, listen, socket_with,
};
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use tempfile::TempDir;

/// It holds the namespaces until its input closes.
const SET_UP: &str = "set -e
mount -t tmpfs tmpfs /run
mount -t sysfs sysfs /sys
mkdir -p /run/brood/net
ip link set lo up
echo 0 >/proc/sys/net/ipv4/icmp_ratemask
echo 0 >/proc/sys/net/ipv4/conf/all/rp_filter
nft 'add table ip world; add chain ip world arrivals { type filter hook prerouting priority filter; }'
nft 'add rule ip world arrivals iifname brood0 reject with icmp type port-unreachable'
echo ready
read -r _";
/// As systemd does it. The listening socket arrives as the input.
const SERVE: &str = r#""$0" prepare && LISTEN_PID=$$ LISTEN_FDS=1 exec "$0" serve 3<&0 </dev/null"#;
const PATIENCE: Timespec = Timespec { tv_sec: 120, tv_nsec: 0 };

pub struct Host {
    holder: Child,
    service: Child,
    listener: OwnedFd,
    folder: TempDir,
}

pub struct Guest {
    pub id: String,
    pub address: Ipv4Addr,
    pub tap: OwnedFd,
}

impl Host {
    pub fn start(program: &Path) -> Self {
        let mut holder = Command::new("unshare")
            .args(["--mount", "--net", "sh", "-c", SET_UP])
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let said = rustix::io::read(holder.stdout.as_ref().unwrap(), &mut [0; 16]).unwrap();
        assert!(said > 0, "cannot make the namespaces: {:?}", holder.wait());

        let folder = tempfile::tempdir().unwrap();
        let listener = socket();
        bind(&listener, &address_in(&folder)).unwrap();
        listen(&listener, 16).unwrap();
        let service = serve(&holder, program, &listener);
        Self { holder, service, listener, folder }
    }

    /// Kills the service, and starts that program in its place.
    pub fn restart(&mut self, program: &Path) {
        self.stop();
        self.service = serve(&self.holder, program, &self.listener);
    }

    fn stop(&mut self) {
        // The resolver is its child, and holds a port that the next one needs.
        let children = format!("/proc/{0}/task/{0}/children", self.pid());
        let children = std::fs::read_to_string(children).unwrap_or_default();
        let resolvers = children.split_whitespace().filter_map(|pid| {
            let pid = rustix::process::Pid::from_raw(pid.parse().ok()?)?;
            rustix::process::pidfd_open(pid, rustix::process::PidfdFlags::empty()).ok()
        });
        let resolvers = Vec::from_iter(resolvers);
        self.service.kill().unwrap();
        self.service.wait().unwrap();
        resolvers.iter().for_each(wait_until_readable);
    }

    pub fn pid(&self) -> u32 {
        self.service.id()
    }

    /// Runs a shell command in the guests' namespace, and returns what it printed.
    pub fn in_namespace(&self, script: &str) -> String {
        let mut command = enter(&self.holder);
        let output =
            command.args(["nsenter", "--net=/run/netns/brood", "sh", "-c", script]).output().unwrap();
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn attach(&self, id: &str) -> Guest {
        match self.ask(&Request::Attach { id: id.into() }) {
            (Reply::Attached(interface), Some(tap)) => {
                Guest { id: id.into(), address: interface.address, tap }
            }
            other => panic!("{other:?}"),
        }
    }

    pub fn set_policy(&self, guest: &Guest, network: Network) {
        self.change(&Request::SetPolicy { id: guest.id.clone(), network });
    }

    pub fn change(&self, request: &Request) {
        let (reply, _) = self.ask(request);
        assert!(matches!(reply, Reply::Done), "{request:?}: {reply:?}");
    }

    fn ask(&self, request: &Request) -> (Reply, Option<OwnedFd>) {
        let client = socket();
        connect(&client, &address_in(&self.folder)).unwrap();
        fds::send(&client, &frame::encode(&(VERSION, request)), &[]).unwrap();
        wait_until_readable(&client);
        let mut packet = [0; 4096];
        let mut descriptors = Vec::new();
        let length = fds::receive(&client, &mut packet, &mut descriptors).unwrap();
        let mut decoder = Decoder::default();
        decoder.push(&packet[..length]);
        (decoder.pop().unwrap().expect("brood-net hung up"), descriptors.pop())
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.stop();
        // This closes its input first.
        self.holder.wait().unwrap();
    }
}

pub fn wait_until_readable(fd: &OwnedFd) {
    let ready = poll(&mut [PollFd::new(fd, PollFlags::IN)], Some(&PATIENCE)).unwrap();
    assert_eq!(ready, 1, "nothing came");
}

fn serve(holder: &Child, program: &Path, listener: &OwnedFd) -> Child {
    enter(holder).args(["sh", "-c", SERVE]).arg(program).stdin(listener.try_clone().unwrap()).spawn().unwrap()
}

fn enter(holder: &Child) -> Command {
    let mut command = Command::new("nsenter");
    command.args(["--mount", "--net", "--target", &holder.id().to_string()]);
    command
}

fn socket() -> OwnedFd {
    socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None).unwrap()
}

fn address_in(folder: &TempDir) -> SocketAddrUnix {
    SocketAddrUnix::new(folder.path().join("net.sock")).unwrap()
}
