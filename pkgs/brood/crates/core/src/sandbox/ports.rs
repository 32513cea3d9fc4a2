//! Published ports: TCP ports of the host, each of whose connections is relayed to a port on a sandbox's loopback.

use super::handle::Handle;
use super::model::Profile;
use super::relay::{linger, listen, relay};
use super::tunnel;
use crate::error::{Context, Error, Result};
use crate::refuse;
use crate::support::lock;
use brood_api::{PublishedPort, limits};
use brood_wire::command::MAX_TASKS;
use rustix::io::Errno;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::task::Poll;
use std::time::Duration;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SetOnce};

/// For all of one sandbox's ports. It leaves tasks for file requests. More connections wait in the backlog.
const MAX_CONNECTIONS: usize = MAX_TASKS - 64;
/// These two are for the whole host, and bound the daemon's descriptors.
const MAX_LISTENERS: usize = 4096;
const MAX_RELAYS: usize = 8192;

/// The published ports of the whole host.
pub struct PortTable {
    listener_room: Arc<Semaphore>,
    relay_room: Arc<Semaphore>,
    /// Each with its sandbox's id, so that a refusal can say who has a port.
    published: Mutex<Vec<(String, Weak<Listener>)>>,
}

pub struct Listener {
    socket: TcpListener,
    /// The port in the sandbox.
    port: u16,
    _room: OwnedSemaphorePermit,
}

/// A sandbox's listeners. Their tasks hold them only weakly, so that dropping this frees the ports there and then.
pub struct OpenPorts {
    _listeners: Vec<Arc<Listener>>,
    target: Arc<Target>,
}

struct Target {
    sandbox: Handle,
    own_room: Arc<Semaphore>,
    host_room: Arc<Semaphore>,
    closed: SetOnce<()>,
}

impl Drop for OpenPorts {
    fn drop(&mut self) {
        let _ = self.target.closed.set(());
    }
}

impl Listener {
    fn overlaps(&self, wanted: SocketAddr) -> bool {
        let Ok(own) = self.socket.local_addr() else { return false };
        let is_either_any = own.ip().is_unspecified() || wanted.ip().is_unspecified();
        own == wanted || (is_either_any && own.port() == wanted.port() && own.is_ipv4() == wanted.is_ipv4())
    }
}

impl Default for PortTable {
    fn default() -> Self {
        Self {
            listener_room: Semaphore::new(MAX_LISTENERS).into(),
            relay_room: Semaphore::new(MAX_RELAYS).into(),
            published: Mutex::default(),
        }
    }
}

impl PortTable {
    /// Fills in the address and the port that it got. Connections wait until [`Self::publish`].
    pub fn bind(&self, wanted: &mut PublishedPort) -> Result<Listener> {
        let address = limits::host_side(wanted).map_err(Error::bad_request)?;
        let listener =
            self.listen_at(address, wanted.port).with_context(|| format!("cannot publish {address}"))?;
        wanted.host_address = Some(address.ip().to_string());
        wanted.host_port = listener.socket.local_addr()?.port();
        Ok(listener)
    }

    fn listen_at(&self, address: SocketAddr, port: u16) -> Result<Listener> {
        let Ok(_room) = self.listener_room.clone().try_acquire_owned() else {
            refuse!(AtCapacity, "the host has its limit of {MAX_LISTENERS} ports");
        };
        let error = match listen(address) {
            Ok(socket) => return Ok(Listener { socket, port, _room }),
            Err(error) => error,
        };
        match Errno::from_io_error(&error) {
            Some(Errno::ADDRINUSE) => {
                let by =
                    self.holder_of(address).map(|id| format!(" by the sandbox {id}")).unwrap_or_default();
                refuse!(Conflict, "the port is in use{by}")
            }
            Some(Errno::ACCESS) => refuse!(
                BadRequest,
                "the daemon is not root; take a port from 1024 up, or lower the host's net.ipv4.ip_unprivileged_port_start"
            ),
            Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT | Errno::INVAL) => {
                refuse!(BadRequest, "the host cannot listen on {}", address.ip())
            }
            _ => Err(error.into()),
        }
    }

    fn holder_of(&self, address: SocketAddr) -> Option<String> {
        let holds = |listener: &Weak<Listener>| listener.upgrade().is_some_and(|open| open.overlaps(address));
        lock(&self.published).iter().find(|(_, listener)| holds(listener)).map(|(id, _)| id.clone())
    }

    /// Binds the ports of a sandbox that this daemon did not create. The profile notes those that stay closed.
    pub fn bind_again(&self, profile: &mut Profile) -> Vec<Listener> {
        let mut listeners = Vec::new();
        let mut failures = Vec::new();
        for port in &profile.ports {
            match self.bind(&mut port.clone()) {
                Ok(listener) => listeners.push(listener),
                Err(error) => failures.push(error.to_string()),
            }
        }
        if !failures.is_empty() {
            let warning =
                format!("a published port is closed until the daemon restarts: {}", failures.join("; "));
            tracing::warn!(id = profile.id, "{}: {warning}", profile.id);
            profile.closed_ports = Some(warning);
        }
        listeners
    }

    /// Serves the listeners until the result is dropped.
    pub fn publish(&self, sandbox: &Handle, listeners: Vec<Listener>) -> OpenPorts {
        let target = Arc::new(Target {
            sandbox: sandbox.clone(),
            own_room: Semaphore::new(MAX_CONNECTIONS).into(),
            host_room: self.relay_room.clone(),
            closed: SetOnce::new(),
        });
        let listeners: Vec<_> = listeners.into_iter().map(Arc::new).collect();
        let mut published = lock(&self.published);
        published.retain(|(_, listener)| listener.strong_count() > 0);
        for listener in &listeners {
            published.push((sandbox.id().into(), Arc::downgrade(listener)));
            let serving = serve(target.clone(), Arc::downgrade(listener), listener.port);
            let target = target.clone();
            tokio::spawn(async move {
                tokio::select! {
                    _ = serving => {}
                    _ = target.closed.wait() => {}
                }
            });
        }
        OpenPorts { _listeners: listeners, target }
    }
}

async fn serve(target: Arc<Target>, listener: Weak<Listener>, port: u16) -> Option<()> {
    let id = target.sandbox.id();
    // A connection can wake the sandbox, which must not happen while others are still being adopted.
    target.sandbox.launcher().host.has_started.wait().await;
    loop {
        let accepted = std::future::poll_fn(|context| match listener.upgrade() {
            Some(listener) => listener.socket.poll_accept(context).map(Some),
            None => Poll::Ready(None),
        });
        let client = match accepted.await? {
            Ok((client, _)) => client,
            Err(error) => {
                tracing::warn!(id, "cannot accept a connection for {id}: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let own_place = target.own_room.clone().acquire_owned().await.ok()?;
        let host_place = target.host_room.clone().acquire_owned().await.ok()?;
        let target = target.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = connect_and_relay(client, &target.sandbox, port) => {}
                () = linger(&target.closed) => {}
            }
            drop(own_place);
            drop(host_place);
        });
    }
}

/// If the sandbox is paused or nothing listens there, the client sees the connection close.
async fn connect_and_relay(client: TcpStream, sandbox: &Handle, port: u16) -> Result<()> {
    let (server, tunnel) = tunnel::connect(sandbox, port).await?;
    Ok(tunnel.carry(relay(client, server)).await?)
}
