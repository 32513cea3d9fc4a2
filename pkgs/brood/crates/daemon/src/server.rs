//! HTTP on the sockets that systemd passes in, and stopping without dropping a request.
//!
//! A connection that we have not accepted waits in its socket's queue for the next daemon. One that
//! we have accepted gets its answer, even if its request is still on the way.

use anyhow::{Result, ensure};
use axum::Router;
use futures_util::FutureExt;
use hyper::service::{Service, service_fn};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use std::os::fd::FromRawFd;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{SetOnce, mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until};

/// How long requests in progress get to finish in this daemon.
const GRACE: Duration = Duration::from_secs(5);
/// How long after that it still waits for those that nobody could resume, such as creates.
const LAST_CALL: Duration = Duration::from_secs(55);
/// How long a late answer gets to go out.
const FLUSH: Duration = Duration::from_secs(2);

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

pub fn take_listeners() -> Result<Vec<UnixListener>> {
    let take = |fd| {
        // SAFETY: systemd left this descriptor open for us alone.
        let listener = unsafe { std::os::unix::net::UnixListener::from_raw_fd(fd) };
        // The API has no authentication but a socket file's mode.
        ensure!(listener.local_addr().is_ok(), "a socket that was passed in is not a unix socket");
        listener.set_nonblocking(true)?;
        Ok(UnixListener::from_std(listener)?)
    };
    let listeners: Vec<_> = sd_notify::listen_fds()?.map(take).collect::<Result<_>>()?;
    ensure!(!listeners.is_empty(), "no socket was passed in; start brood.socket instead");
    Ok(listeners)
}

/// Returns once `stopping` has begun and the connections have ended.
pub async fn serve(listeners: Vec<UnixListener>, router: Router, stopping: Stopping) {
    let (open, mut all_closed) = mpsc::channel::<()>(1);
    let accept = async |listener: UnixListener| loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                _ = tokio::spawn(converse(stream, router.clone(), stopping.clone(), open.clone()))
            }
            Err(error) => {
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(100)).await;
            }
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

async fn converse(stream: UnixStream, router: Router, stopping: Stopping, _open: mpsc::Sender<()>) {
    let (asked, router) = (SetOnce::new(), TowerToHyperService::new(router));
    let thinking = watch::Sender::new(false);
    let service = service_fn(|request| {
        let _ = asked.set(());
        thinking.send_replace(true);
        router.call(request).inspect(|_| _ = thinking.send_replace(false))
    });
    let mut connection = std::pin::pin!(
        hyper::server::conn::http1::Builder::new().serve_connection(TokioIo::new(stream), service)
    );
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
        () = async { stopping.grace_is_over().await; _ = thinking.subscribe().wait_for(|thinking| !thinking).await; sleep(FLUSH).await } => {}
    }
}
