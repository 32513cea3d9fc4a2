//! Accepting connections, and stopping without dropping a request.
//!
//! A connection that we have not accepted waits in its socket's queue for the next daemon. One that
//! we have accepted gets its answer, even if its request is still on the way.

use super::daemon::Daemon;
use super::gate::Gate;
use super::http1::{Request, converse};
use super::listeners::{Listener, Role};
use super::remote;
use crate::v1;
use axum::Router;
use brood_core::host::keys::Caller;
use brood_core::host::stopping::{GRACE, Stopping};
use brood_core::sandbox::connections;
use futures_util::future::join_all;
use hyper::service::Service;
use hyper_util::service::TowerToHyperService;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::UnixStream;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

/// How long after the grace it still waits for requests that nobody could resume, such as creates.
const LAST_CALL: Duration = Duration::from_secs(55);
/// How long a daemon that cannot start tells its clients so.
const REFUSAL_TIME: Duration = Duration::from_millis(500);

/// Anybody may be able to reach the metrics, so their connections are few and short.
const MAX_SCRAPES: usize = 64;
const SCRAPE_TIME: Duration = Duration::from_secs(10);

/// The same goes for the API on TCP, until a request shows a key.
const MAX_REMOTE: usize = 8192;

struct Server {
    api: Router,
    metrics: Router,
    /// A daemon that cannot start has none, and closes the connections that would need it.
    gate: Option<Arc<Gate>>,
    stopping: Stopping,
    scrape_room: Arc<Semaphore>,
    remote_room: Arc<Semaphore>,
    connections: TaskTracker,
}

/// Returns once the daemon has begun to stop and the connections have ended.
pub async fn serve(listeners: Vec<Listener>, daemon: Arc<Daemon>) {
    let core = daemon.core.clone();
    let api = v1::router(core.clone());
    let gate = Arc::new(Gate::new(daemon, api.clone()));
    Server::new(api, v1::metrics_router(core.clone()), Some(gate), core.host.stopping.clone())
        .run(listeners)
        .await;
}

/// Tells the clients that are waiting why there is no daemon. They would otherwise wait through every restart.
pub async fn refuse_briefly(listeners: Vec<Listener>, why: String) {
    let refusals = v1::refuse_all(why);
    let stopping = Stopping::default();
    let stop_soon = async {
        tokio::time::sleep(REFUSAL_TIME).await;
        stopping.begin();
    };
    tokio::join!(Server::new(refusals.clone(), refusals, None, stopping.clone()).run(listeners), stop_soon);
}

impl Server {
    fn new(api: Router, metrics: Router, gate: Option<Arc<Gate>>, stopping: Stopping) -> Self {
        Self {
            api,
            metrics,
            gate,
            stopping,
            scrape_room: Semaphore::new(MAX_SCRAPES).into(),
            remote_room: Semaphore::new(MAX_REMOTE).into(),
            connections: TaskTracker::new(),
        }
    }

    async fn run(self, listeners: Vec<Listener>) {
        tokio::select! {
            biased;
            () = self.stopping.begun() => {}
            _ = join_all(listeners.into_iter().map(|listener| self.accept_forever(listener))) => {}
        }
        self.connections.close();
        let _ = timeout(GRACE + LAST_CALL, self.connections.wait()).await;
    }

    async fn accept_forever(&self, listener: Listener) {
        loop {
            let connection = listener.accept().await;
            self.take(connection, &listener.role);
        }
    }

    /// A connection that it has no room for is closed.
    fn take(&self, connection: OwnedFd, role: &Role) {
        let stopping = self.stopping.clone();
        match (role, self.gate.clone()) {
            (Role::Api, _) => {
                _ = self.connections.spawn(converse_locally(connection, self.api.clone(), stopping))
            }
            (Role::Metrics, _) => {
                let Ok(place) = self.scrape_room.clone().try_acquire_owned() else { return };
                let scrape = converse_locally(connection, self.metrics.clone(), stopping);
                self.connections.spawn(async move {
                    let _ = timeout(SCRAPE_TIME, scrape).await;
                    drop(place);
                });
            }
            (&Role::Remote(door), Some(gate)) => {
                let Ok(place) = self.remote_room.clone().try_acquire_owned() else { return };
                self.connections.spawn(async move {
                    remote::serve(connection, door, gate).await;
                    drop(place);
                });
            }
            (Role::Pool(template), Some(gate)) => {
                let template = template.clone();
                self.connections.spawn(async move {
                    if let Err(error) =
                        connections::serve(&gate.daemon.core.sandboxes, &template, connection).await
                    {
                        tracing::warn!(template, "closed a connection to the socket of {template}: {error}");
                    }
                });
            }
            (Role::Remote(_) | Role::Pool(_), None) => {}
        }
    }
}

async fn converse_locally(socket: OwnedFd, router: Router, stopping: Stopping) {
    // It is only read, written and shut down, which works the same over TCP.
    let Ok(stream) = UnixStream::from_std(socket.into()) else { return };
    let router = TowerToHyperService::new(router);
    let answer = |mut request: Request| {
        request.extensions_mut().insert(Caller::Local);
        router.call(request)
    };
    converse(stream, answer, None, &stopping).await;
}
