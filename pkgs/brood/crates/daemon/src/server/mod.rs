//! Serving the sockets that systemd passes in, and stopping without dropping a request.
//!
//! A connection that we have not accepted waits in its socket's queue for the next daemon. One that
//! we have accepted gets its answer, even if its request is still on the way.

mod remote;

use crate::daemon::Daemon;
use crate::gate::{Door, Gate};
use crate::keys::Caller;
use crate::{api, connections, lock};
use anyhow::{Result, ensure};
use axum::Router;
use axum::response::Response;
use futures_util::{FutureExt, TryFutureExt};
use hyper::body::Body as _;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::net::{AddressFamily, SocketFlags, accept_with, sockopt};
use std::convert::Infallible;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite, Interest, unix::AsyncFd};
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, SetOnce, mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

/// How long requests in progress get to finish in this daemon.
const GRACE: Duration = Duration::from_secs(5);
/// How long after that it still waits for those that nobody could resume, such as creates.
const LAST_CALL: Duration = Duration::from_secs(55);
/// How long a late answer gets to go out.
const FLUSH: Duration = Duration::from_secs(2);

/// Anybody may be able to reach the metrics, so their connections are few and short.
const MAX_SCRAPES: usize = 64;
const SCRAPE_TIME: Duration = Duration::from_secs(10);

/// The same goes for the API on TCP, until a request shows a key.
const MAX_REMOTE: usize = 8192;

#[derive(Clone, Default)]
pub struct Stopping(Arc<SetOnce<Instant>>);

impl Stopping {
    pub fn begin(&self) {
        let _ = self.0.set(Instant::now());
    }

    pub fn has_begun(&self) -> bool {
        self.0.initialized()
    }

    pub async fn begun(&self) {
        self.0.wait().await;
    }

    pub async fn grace_is_over(&self) {
        sleep_until(*self.0.wait().await + GRACE).await;
    }
}

/// An extension of an answer. What it holds is dropped when the connection ends, but left to the next
/// daemon if this one stops before the answer is out.
#[derive(Clone, Default)]
pub struct Undelivered(Arc<Mutex<Option<Box<dyn Send>>>>);

impl Undelivered {
    pub fn hold(&self, what: impl Send + 'static) {
        *lock(&self.0) = Some(Box::new(what));
    }
}

/// What a socket is for, by its `FileDescriptorName=`.
enum Role {
    /// Any other name, on a unix socket.
    Api,
    /// `tls`, `fleet`, or any other name on TCP. Requests need a key.
    Remote(Door),
    /// `metrics`
    Metrics,
    /// `pool.TEMPLATE`
    Pool(String),
}

pub struct Listener(AsyncFd<OwnedFd>, Role);

pub fn take_listeners() -> Result<Vec<Listener>> {
    let take = |(fd, name): (_, String)| {
        // SAFETY: systemd left this descriptor open for us alone.
        let socket = unsafe { OwnedFd::from_raw_fd(fd) };
        let role = match name.strip_prefix("pool.") {
            Some(template) => Role::Pool(template.into()),
            None if name == "metrics" => Role::Metrics,
            None if sockopt::socket_domain(&socket)? == AddressFamily::UNIX => Role::Api,
            None if name == "tls" => Role::Remote(Door::Tls),
            None if name == "fleet" => Role::Remote(Door::Fleet),
            None => Role::Remote(Door::Plain),
        };
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Listener(crate::watch_readable(socket)?, role))
    };
    let listeners: Vec<_> = sd_notify::listen_fds_with_names()?.map(take).collect::<Result<_>>()?;
    ensure!(!listeners.is_empty(), "no socket was passed in; start brood.socket instead");
    Ok(listeners)
}

impl Listener {
    async fn accept(&self) -> OwnedFd {
        let accept =
            |socket: &OwnedFd| Ok(accept_with(socket, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?);
        loop {
            match self.0.async_io(Interest::READABLE, accept).await {
                Ok(connection) => return connection,
                Err(error) => tracing::warn!("cannot accept a connection: {error}"),
            }
            sleep(Duration::from_millis(100)).await;
        }
    }
}

/// Returns once `stopping` has begun and the connections have ended. Without a daemon, it tells clients why.
pub async fn serve(listeners: Vec<Listener>, daemon: Result<Arc<Daemon>, String>, stopping: Stopping) {
    let (open, mut all_closed) = mpsc::channel::<()>(1);
    let [api, metrics] =
        [api::router, api::metrics_router].map(|router| daemon.clone().map_or_else(api::refuse_all, router));
    let gate = daemon.as_ref().ok().map(|daemon| Arc::new(Gate::new(daemon.clone(), api.clone())));
    let [scrapes, remotes] = [MAX_SCRAPES, MAX_REMOTE].map(|limit| Arc::new(Semaphore::new(limit)));
    let accept = async |listener: Listener| loop {
        let (connection, stopping, open) = (listener.accept().await, stopping.clone(), open.clone());
        match (&listener.1, &daemon) {
            (Role::Api, _) => _ = tokio::spawn(converse_locally(connection, api.clone(), stopping, open)),
            (Role::Remote(door), _) => {
                let (Some(gate), Ok(permit)) = (&gate, remotes.clone().try_acquire_owned()) else { continue };
                tokio::spawn(remote::serve(connection, *door, gate.clone()).map(|_| drop((permit, open))));
            }
            (Role::Metrics, _) => {
                let Ok(permit) = scrapes.clone().try_acquire_owned() else { continue };
                let scrape =
                    timeout(SCRAPE_TIME, converse_locally(connection, metrics.clone(), stopping, open));
                tokio::spawn(scrape.map(|_| drop(permit)));
            }
            (Role::Pool(template), Ok(daemon)) => {
                let (daemon, template) = (daemon.clone(), template.clone());
                tokio::spawn(async move {
                    if let Err(error) = connections::serve(&daemon, &template, connection).await {
                        tracing::warn!(
                            template,
                            "closed a connection to the socket of {template}: {error:#}"
                        );
                    }
                    drop(open);
                });
            }
            (Role::Pool(_), Err(_)) => {}
        }
    };
    tokio::select! {
        biased;
        () = stopping.begun() => {}
        _ = futures_util::future::join_all(listeners.into_iter().map(&accept)) => {}
    }
    drop(open);
    let _ = tokio::time::timeout(GRACE + LAST_CALL, all_closed.recv()).await;
}

async fn converse_locally(socket: OwnedFd, router: Router, stopping: Stopping, _open: mpsc::Sender<()>) {
    // It is only read, written and shut down, which works the same over TCP.
    let Ok(stream) = UnixStream::from_std(socket.into()) else { return };
    let router = TowerToHyperService::new(router);
    let answer = |mut request: Request| {
        request.extensions_mut().insert(Caller::Local);
        router.call(request)
    };
    converse(stream, answer, None, &stopping).await;
}

type Request = hyper::Request<hyper::body::Incoming>;

async fn converse<F: Future<Output = Result<Response, Infallible>>>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    answer: impl Fn(Request) -> F,
    head_time: Option<Duration>,
    stopping: &Stopping,
) {
    let (asked, thinking, undelivered) = (SetOnce::new(), watch::Sender::new(false), Mutex::new(None));
    let service = service_fn(|request: Request| {
        let _ = asked.set(());
        thinking.send_replace(true);
        let (has_body, thinking, undelivered) = (!request.body().is_end_stream(), &thinking, &undelivered);
        answer(request).map_ok(move |mut answer| {
            thinking.send_replace(false);
            *lock(undelivered) = answer.extensions().get::<Undelivered>().cloned();
            // hyper closes a connection whose body was left unread, and a client's pool must know that.
            if has_body && answer.status().as_u16() >= 400 {
                answer.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            answer
        })
    });
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(head_time);
    let mut connection =
        std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
    tokio::select! {
        _ = &mut connection => return,
        () = stopping.begun() => {}
    }
    // hyper would close a connection that has yet to send its first request.
    tokio::select! {
        _ = &mut connection => return,
        _ = asked.wait() => {}
        () = stopping.grace_is_over() => {}
    }
    connection.as_mut().graceful_shutdown();
    // A client that has stopped reading can resume later, and must not hold up the next daemon.
    tokio::select! {
        _ = connection => {}
        () = async { stopping.grace_is_over().await; _ = thinking.subscribe().wait_for(|thinking| !thinking).await; sleep(FLUSH).await } => std::mem::forget(lock(&undelivered).take()),
    }
}
