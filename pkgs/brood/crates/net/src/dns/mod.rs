//! The resolver. Its sockets for guests are in their namespace, and it lives in the host's, so that it reaches
//! a name server on the host's loopback.

mod listen;
mod message;
mod parent;
mod question;
mod upstream;

pub use question::{MAX_ADDRESSES, Question, Verdict};

use anyhow::{Context, Result, anyhow};
use brood_wire::fds;
use rustix::process::{Gid, Uid};
use rustix::thread::{set_name, set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

/// Just below the workers' range, and shared with nothing.
const UID: u32 = 1_899_999_999;

pub fn resolve() -> Result<()> {
    set_name(c"brood-resolver")?;
    drop_root().context("the resolver cannot give up root")?;
    let link = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let mut sockets = Vec::new();
    fds::receive(&link, &mut [0], &mut sockets).context("only `brood-net serve` can start the resolver")?;
    let [udp, tcp]: [OwnedFd; 2] =
        sockets.try_into().map_err(|_| anyhow!("the resolver takes two sockets"))?;
    for socket in [link.as_fd(), udp.as_fd(), tcp.as_fd()] {
        rustix::io::ioctl_fionbio(socket, true)?;
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let (parent, conversation) = parent::Parent::new(link.try_into()?);
        let udp = std::net::UdpSocket::from(udp);
        let tcp = std::net::TcpListener::from(tcp);
        tokio::select! {
            outcome = conversation => outcome,
            outcome = listen::serve(parent, udp.try_into()?, tcp.try_into()?) => outcome,
        }
    })
}

/// The capabilities go with the uid. There is only one thread yet.
fn drop_root() -> rustix::io::Result<()> {
    let uid = Uid::from_raw(UID);
    let gid = Gid::from_raw(UID);
    set_thread_groups(&[])?;
    set_thread_res_gid(gid, gid, gid)?;
    set_thread_res_uid(uid, uid, uid)
}
