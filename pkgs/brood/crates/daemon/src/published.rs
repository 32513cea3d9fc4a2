//! Published ports: TCP ports of the host, each of whose connections is relayed to a port on a sandbox's loopback.

use crate::daemon::Daemon;
use crate::error::{bad_request, refuse};
use crate::tasks;
use anyhow::{Context, Result};
use brood_api::limits;
use brood_api::{PublishedPort, Sandbox};
use brood_wire::command::MAX_TASKS;
use rustix::io::Errno;
use rustix::net::sockopt;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;
use tokio::io::{AsyncWriteExt, DuplexStream, copy, sink};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Semaphore, SemaphorePermit, SetOnce};
use tokio::time::sleep;

/// For all of one sandbox's ports. It leaves tasks for file requests. More connections wait in the backlog.
const MAX_CONNECTIONS: usize = MAX_TASKS - 64;
const BACKLOG: u32 = 1024;
/// How long a client gets to take the last bytes and hang up, once its server or the sandbox has gone.
const LINGER: Duration = Duration::from_secs(10);

/// These two are for the whole host, and bound the daemon's descriptors.
const MAX_LISTENERS: usize = 4096;
const MAX_RELAYS: usize = 8192;
static LISTENERS: Semaphore = Semaphore::const_new(MAX_LISTENERS);
static RELAYS: Semaphore = Semaphore::const_new(MAX_RELAYS);

/// How a sandbox's warning starts when one of its ports could not be opened again.
const CLOSED: &str = "a published port is closed";

pub fn is_about_ports(warning: &str) -> bool {
    warning.starts_with(CLOSED)
}

pub struct Listener {
    socket: TcpListener,
    /// In the sandbox.
    port: u16,
    _room: SemaphorePermit<'static>,
}

/// A sandbox's listeners. Their tasks hold them only weakly, so that dropping this frees the ports there and then.
pub struct Ports {
    listeners: Vec<Arc<Listener>>,
    target: Arc<Target>,
}

struct Target {
    id: String,
    room: Arc<Semaphore>,
    gone: SetOnce<()>,
}

impl Ports {
    fn has(&self, wanted: SocketAddr) -> bool {
        self.listeners.iter().filter_map(|it| it.socket.local_addr().ok()).any(|own| {
            let either_is_any = own.ip().is_unspecified() || wanted.ip().is_unspecified();
            own == wanted
                || (either_is_any && own.port() == wanted.port() && own.is_ipv4() == wanted.is_ipv4())
        })
    }
}

impl Drop for Ports {
    fn drop(&mut self) {
        let _ = self.target.gone.set(());
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if address.is_ipv6() {
        // So that `::` and `0.0.0.0` can both be published.
        sockopt::set_ipv6_v6only(&socket, true)?;
    }
    // The connections of the port's last holder may still be closing.
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

impl Daemon {
    /// Fills in the address and the port that it got. Connections wait until [`Self::publish`].
    pub fn bind(&self, wanted: &mut PublishedPort) -> Result<Listener> {
        let address = limits::host_side(wanted).map_err(bad_request)?;
        let Ok(_room) = LISTENERS.try_acquire() else {
            refuse!(AtCapacity, "cannot publish {address}: the host has its limit of {MAX_LISTENERS} ports");
        };
        let socket = match listen(address) {
            Ok(socket) => socket,
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::ADDRINUSE) => {
                    let holder = self.sandboxes.find_by_ports(|ports| ports.has(address));
                    let by = holder.map(|id| format!(" by the sandbox {id}")).unwrap_or_default();
                    refuse!(Conflict, "cannot publish {address}: the port is in use{by}")
                }
                Some(Errno::ACCESS) => refuse!(
                    BadRequest,
                    "cannot publish {address}: the daemon is not root; take a port from 1024 up, or lower the host's net.ipv4.ip_unprivileged_port_start"
                ),
                Some(Errno::ADDRNOTAVAIL | Errno::AFNOSUPPORT | Errno::INVAL) => {
                    refuse!(
                        BadRequest,
                        "cannot publish {address}: the host cannot listen on {}",
                        address.ip()
                    )
                }
                _ => return Err(error).with_context(|| format!("cannot publish {address}")),
            },
        };
        (wanted.host_address, wanted.host_port) =
            (Some(address.ip().to_string()), socket.local_addr()?.port());
        Ok(Listener { socket, port: wanted.port, _room })
    }

    /// They are served until the sandbox ends or is deleted.
    pub fn publish(self: &Arc<Self>, id: &str, listeners: Vec<Listener>) {
        let target = Arc::new(Target {
            id: id.into(),
            room: Semaphore::new(MAX_CONNECTIONS).into(),
            gone: SetOnce::new(),
        });
        let listeners: Vec<_> = listeners.into_iter().map(Arc::new).collect();
        for listener in &listeners {
            let serving = serve(self.clone(), target.clone(), Arc::downgrade(listener), listener.port);
            let target = target.clone();
            tokio::spawn(async move {
                tokio::select! {
                    _ = serving => {}
                    _ = target.gone.wait() => {}
                }
            });
        }
        self.sandboxes.keep_ports(id, Ports { listeners, target });
    }

    /// For a sandbox that this daemon did not create.
    pub fn publish_again(self: &Arc<Self>, mut sandbox: Sandbox) {
        if sandbox.ports.is_empty() {
            return;
        }
        let (id, mut listeners, mut failures) = (&sandbox.id, Vec::new(), Vec::new());
        for port in &mut sandbox.ports {
            match self.bind(port) {
                Ok(listener) => listeners.push(listener),
                Err(error) => failures.push(format!("{error:#}")),
            }
        }
        sandbox.warning.take_if(|it| is_about_ports(it));
        if !failures.is_empty() {
            let warning = format!("{CLOSED} until the daemon restarts: {}", failures.join("; "));
            tracing::warn!(id, "{id}: {warning}");
            sandbox.warning = Some(warning);
        }
        self.sandboxes.set_warning(id, sandbox.warning);
        self.publish(id, listeners);
    }
}

async fn serve(daemon: Arc<Daemon>, target: Arc<Target>, listener: Weak<Listener>, port: u16) -> Option<()> {
    loop {
        let accepted = std::future::poll_fn(|context| match listener.upgrade() {
            Some(listener) => listener.socket.poll_accept(context).map(Some),
            None => Poll::Ready(None),
        });
        let client = match accepted.await? {
            Ok((client, _)) => client,
            Err(error) => {
                tracing::warn!(id = target.id, "cannot accept a connection for {}: {error}", target.id);
                sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let room = (target.room.clone().acquire_owned().await.ok()?, RELAYS.acquire().await.ok()?);
        let (daemon, target) = (daemon.clone(), target.clone());
        tokio::spawn(async move {
            // If the sandbox is paused or nothing listens there, the client sees the connection close.
            let relayed = async {
                let (server, _tunnel) = tasks::connect(&daemon, &target.id, port).await.ok()?;
                relay(client, server).await.ok()
            };
            tokio::select! {
                _ = relayed => {}
                () = linger(&target.gone) => {}
            }
            drop(room);
        });
    }
}

async fn linger(after: &SetOnce<()>) {
    after.wait().await;
    sleep(LINGER).await;
}

/// Unlike `copy_bidirectional`, it delivers the answer of a server that closes before it has read everything, and does
/// not wait for ever on a client that never hangs up.
async fn relay(mut client: TcpStream, server: DuplexStream) -> io::Result<()> {
    client.set_nodelay(true)?;
    // A client that vanishes in silence would otherwise keep its place for ever.
    sockopt::set_socket_keepalive(&client, true)?;
    sockopt::set_tcp_keepidle(&client, Duration::from_mins(1))?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), tokio::io::split(server));
    let answered = SetOnce::new();
    let up = async {
        match copy(&mut from_client, &mut to_server).await {
            Ok(_) => to_server.shutdown().await,
            // Closing a socket with unread bytes resets it, and loses what it has yet to send.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                copy(&mut from_client, &mut sink()).await.map(drop)
            }
            Err(error) => Err(error),
        }
    };
    let down = async {
        copy(&mut from_server, &mut to_client).await?;
        let _ = answered.set(());
        to_client.shutdown().await
    };
    tokio::select! {
        outcome = futures_util::future::try_join(up, down) => outcome.map(drop),
        () = linger(&answered) => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use tokio::io::AsyncReadExt;

    /// The client's end and the server's, with a relay between them.
    async fn connected(listener: &TcpListener) -> (TcpStream, DuplexStream) {
        let client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        let (ours, server) = tokio::io::duplex(1024);
        tokio::spawn(relay(listener.accept().await.unwrap().0, ours));
        (client, server)
    }

    async fn all(mut stream: impl AsyncReadExt + Unpin) -> String {
        let mut text = String::new();
        stream.read_to_string(&mut text).await.unwrap();
        text
    }

    #[tokio::test]
    async fn an_answer_follows_a_half_close() {
        let (mut client, mut server) = connected(&listen(([127, 0, 0, 1], 0).into()).unwrap()).await;
        client.write_all(b"question").await.unwrap();
        client.shutdown().await.unwrap();
        assert_eq!(all(&mut server).await, "question");
        server.write_all(b"answer").await.unwrap();
        drop(server);
        assert_eq!(all(client).await, "answer");
    }

    #[tokio::test]
    async fn an_early_answer_reaches_a_client_that_goes_on_sending() {
        let (mut client, mut server) = connected(&listen(([127, 0, 0, 1], 0).into()).unwrap()).await;
        server.write_all(b"too large").await.unwrap();
        drop(server);
        client.write_all(&vec![0; 32 << 20]).await.unwrap();
        assert_eq!(all(client).await, "too large");
    }

    #[tokio::test]
    async fn a_port_is_free_once_its_listener_has_gone_whatever_its_connections_do() {
        let listener = listen(([127, 0, 0, 1], 0).into()).unwrap();
        let (address, _open) = (listener.local_addr().unwrap(), connected(&listener).await);
        assert_eq!(listen(address).unwrap_err().kind(), ErrorKind::AddrInUse);
        drop(listener);
        listen(address).unwrap();
    }
}
