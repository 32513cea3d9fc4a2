//! The sockets that systemd passes in.

use crate::http::Door;
use brood_core::support::watch_readable;
use brood_core::{Result, refuse};
use rustix::net::{AddressFamily, SocketFlags, accept_with, sockopt};
use std::os::fd::{FromRawFd, OwnedFd};
use std::time::Duration;
use tokio::io::{Interest, unix::AsyncFd};
use tokio::time::sleep;

/// What a socket is for, by its `FileDescriptorName=`.
pub(super) enum Role {
    /// Any other name, on a unix socket.
    Api,
    /// `tls`, `fleet`, or any other name on TCP. Requests need a key.
    Remote(Door),
    /// `metrics`
    Metrics,
    /// `pool.TEMPLATE`
    Pool(String),
}

pub struct Listener {
    socket: AsyncFd<OwnedFd>,
    pub(super) role: Role,
}

pub fn take_listeners() -> Result<Vec<Listener>> {
    let mut listeners = Vec::new();
    for (fd, name) in sd_notify::listen_fds_with_names()? {
        // SAFETY: systemd left this descriptor open for us alone.
        let socket = unsafe { OwnedFd::from_raw_fd(fd) };
        listeners.push(Listener::new(socket, &name)?);
    }
    if listeners.is_empty() {
        refuse!(Internal, "no socket was passed in; start brood.socket instead");
    }
    Ok(listeners)
}

impl Listener {
    pub fn new(socket: OwnedFd, name: &str) -> Result<Self> {
        let role = match name.strip_prefix("pool.") {
            Some(template) => Role::Pool(template.into()),
            None if name == "metrics" => Role::Metrics,
            None if sockopt::socket_domain(&socket)? == AddressFamily::UNIX => Role::Api,
            None if name == "tls" => Role::Remote(Door::Tls),
            None if name == "fleet" => Role::Remote(Door::Fleet),
            None => Role::Remote(Door::Plain),
        };
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Self { socket: watch_readable(socket)?, role })
    }

    pub(super) async fn accept(&self) -> OwnedFd {
        let accept =
            |socket: &OwnedFd| Ok(accept_with(socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?);
        loop {
            match self.socket.async_io(Interest::READABLE, accept).await {
                Ok(connection) => return connection,
                Err(error) => tracing::warn!("cannot accept a connection: {error}"),
            }
            sleep(Duration::from_millis(100)).await;
        }
    }
}
