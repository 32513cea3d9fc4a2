//! One connection on TCP: its TLS, its version of HTTP, and its end when a key that it has used is revoked.

use super::gate::Gate;
use super::http1::{FLUSH, Request, converse};
use super::idle::{IdleLimit, STRANGERS_TIME};
use super::movable::{FlushTo, Movable};
use crate::fleet::WEIGHT_PROTOCOL;
use crate::http::{Door, Visitor};
use axum::body::Body;
use axum::response::Response;
use brood_core::host::stopping::Stopping;
use brood_core::upkeep::readiness;
use futures_util::{FutureExt, TryFutureExt};
use http_body_util::BodyExt;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustix::net::sockopt;
use rustls::server::Acceptor;
use std::convert::Infallible;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::server::TlsStream;
use tokio_rustls::{LazyConfigAcceptor, TlsAcceptor};

/// The E2B SDKs put the commands of all their sandboxes on one connection.
const MAX_STREAMS: u32 = 1024;
/// How many answers a client with no key may leave unread.
const MAX_REFUSALS: usize = 64;
/// What one request's body may hold of our memory, and what all of a connection's may.
const STREAM_WINDOW: u32 = 512 << 10;
const CONNECTION_WINDOW: u32 = 8 << 20;

pub async fn serve(socket: OwnedFd, door: Door, gate: Arc<Gate>) -> Option<()> {
    // A client that vanishes in silence would otherwise keep its command for ever.
    sockopt::set_socket_keepalive(&socket, true).ok()?;
    sockopt::set_tcp_keepidle(&socket, Duration::from_mins(1)).ok()?;
    let stream = TcpStream::from_std(socket.into()).ok()?;
    stream.set_nodelay(true).ok()?;
    let visitor = Arc::new(Visitor::new(door));
    let idle_limit = IdleLimit::of(visitor.clone());
    let core = &gate.daemon.core;
    let stopping = &core.host.stopping;
    let flow = core.host.bulk.new_flow();
    let answer = |request: Request| gate.clone().admit(request.map(Body::new), visitor.clone()).map(Ok);
    let conversation = async {
        let (acceptor, name, needs) = match door {
            Door::Plain => {
                let stream = Movable::new(stream, flow, FlushTo::Socket);
                converse(stream, answer, Some(idle_limit), stopping).await;
                return Some(());
            }
            Door::Tls => (gate.daemon.certificates().api.clone(), "tls", "tls_certificate and tls_key"),
            Door::Fleet => {
                let acceptor =
                    gate.daemon.certificates().fleet.as_ref().map(|identity| identity.acceptor.clone());
                (acceptor, "fleet", "[fleet]")
            }
        };
        let Some(acceptor) = acceptor else {
            tracing::warn!("closed a connection to the socket named {name}: the configuration lacks {needs}");
            return None;
        };
        // Its signature costs more than most requests do, and anybody can ask for one.
        let handshake = core.host.bulk.run(shake_hands(acceptor, stream));
        let stream = timeout(STRANGERS_TIME, handshake).await.ok()?.ok()?;
        match stream.get_ref().1.alpn_protocol() {
            Some(b"h2") => {
                let stream = Movable::new(stream, flow, FlushTo::Pipe);
                multiplex(stream, answer, &idle_limit, stopping).await;
            }
            Some(WEIGHT_PROTOCOL) => {
                let weight = readiness::weight(core).unwrap_or(0);
                let _ = timeout(FLUSH, tell_weight(stream, weight)).await;
            }
            _ => {
                let stream = Movable::new(stream, flow, FlushTo::Socket);
                converse(stream, answer, Some(idle_limit), stopping).await;
            }
        }
        Some(())
    };
    tokio::select! {
        outcome = conversation => outcome,
        // The wait lets out the answer to a key that revokes itself.
        () = visitor.revoked().then(|()| sleep(FLUSH)) => None,
    }
}

/// A client that names HTTP/1.1 first gets it, where rustls would go by our order alone. Older E2B SDKs are such clients.
/// On HTTP/2 they do not notice that an idle connection was closed, so each restart would fail their next call.
async fn shake_hands(acceptor: TlsAcceptor, stream: TcpStream) -> std::io::Result<TlsStream<TcpStream>> {
    let handshake = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
    let first_choice = handshake.client_hello().alpn().and_then(|mut offered| offered.next());
    let mut config = acceptor.config().clone();
    if first_choice == Some(b"http/1.1") {
        Arc::make_mut(&mut config).alpn_protocols.retain(|protocol| protocol != b"h2");
    }
    handshake.into_stream(config).await
}

/// Answers a gateway's agent check. Gateways give each host a weight of 100, of which `weight` is a percentage.
async fn tell_weight(mut stream: impl AsyncRead + AsyncWrite + Unpin, weight: u32) -> std::io::Result<u64> {
    stream.write_all(format!("{weight}%\n").as_bytes()).await?;
    stream.shutdown().await?;
    // Closing with the question unread would reset the connection.
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
}

/// Adds one to a count of requests, until it is dropped.
struct Counted(watch::Sender<usize>);

impl Counted {
    fn among(requests: &watch::Sender<usize>) -> Self {
        requests.send_modify(|count| *count += 1);
        Self(requests.clone())
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

/// Serves a connection of HTTP/2. Like one of HTTP/1, it ends when it has been idle for too long.
async fn multiplex<F: Future<Output = Result<Response, Infallible>> + Send + 'static>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    answer: impl Fn(Request) -> F,
    idle_limit: &IdleLimit,
    stopping: &Stopping,
) {
    let visitor = &idle_limit.visitor;
    // A request is open until its answer's body is dropped, and thinking until that answer begins.
    let open = watch::Sender::new(0);
    let thinking = watch::Sender::new(0);
    let service = service_fn(|request: Request| {
        let open = Counted::among(&open);
        let thinking = Counted::among(&thinking);
        answer(request).map_ok(move |answer| {
            drop(thinking);
            // This wakes `piled_up`, which watches only the open requests.
            open.0.send_modify(|_| {});
            answer.map(|body| {
                body.map_err(move |error| {
                    let _held = &open;
                    error
                })
            })
        })
    });
    let idle = async |limit: &IdleLimit| {
        let mut count = open.subscribe();
        loop {
            _ = count.wait_for(|count| *count == 0).await.is_ok();
            if timeout(limit.current(), count.changed()).await.is_err() {
                break;
            }
        }
    };
    let piled_up = async || {
        let is_pile =
            |count: &usize| !visitor.has_key() && count.saturating_sub(*thinking.borrow()) > MAX_REFUSALS;
        _ = open.subscribe().wait_for(is_pile).await.is_ok();
    };
    let mut builder = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).max_concurrent_streams(MAX_STREAMS).max_header_list_size(64 << 10);
    builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        _ = &mut connection => return,
        () = piled_up() => return,
        () = stopping.begun() => {}
        () = idle(idle_limit) => {}
    }
    // Requests that are on their way are still answered. The client sends later ones on a new connection.
    connection.as_mut().graceful_shutdown();
    let last_call = async {
        stopping.grace_is_over().await;
        _ = thinking.subscribe().wait_for(|count| *count == 0).await.is_ok();
        sleep(FLUSH).await;
    };
    // A client that has been told to leave gets no more time than a stranger.
    let leaving_limit = IdleLimit { for_trusted: idle_limit.for_stranger, ..idle_limit.clone() };
    tokio::select! {
        _ = connection => {}
        () = piled_up() => {}
        () = last_call => {}
        () = idle(&leaving_limit) => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use hyper::client::conn::{http1, http2};
    use tokio::task::JoinHandle;

    const SHORT: Duration = Duration::from_millis(200);

    /// Makes one request, and leaves the connection idle. The task ends when the server has closed it.
    async fn idle_connection(is_http2: bool, shows_key: bool) -> JoinHandle<()> {
        let (client, server) = tokio::io::duplex(1 << 16);
        let visitor = Arc::new(Visitor::new(Door::Tls));
        let limit =
            IdleLimit { visitor: visitor.clone(), for_stranger: SHORT, for_trusted: Duration::from_hours(1) };
        let answer = move |_| {
            if shows_key {
                visitor.trust();
            }
            std::future::ready(Ok(Response::new(Body::empty())))
        };
        let served = tokio::spawn(async move {
            match is_http2 {
                true => multiplex(server, answer, &limit, &Stopping::default()).await,
                false => converse(server, answer, Some(limit), &Stopping::default()).await,
            }
        });
        let request = hyper::Request::get("https://api.brood.test/").body(Body::empty()).unwrap();
        // Each sender is kept, since a client closes the connection once it has none.
        if is_http2 {
            let (mut sender, connection) =
                http2::handshake(TokioExecutor::new(), TokioIo::new(client)).await.unwrap();
            let kept = sender.clone();
            tokio::spawn(connection.map(|_| drop(kept)));
            sender.send_request(request).await.unwrap();
        } else {
            let (mut sender, connection) = http1::handshake(TokioIo::new(client)).await.unwrap();
            let connection = tokio::spawn(connection);
            sender.send_request(request).await.unwrap();
            tokio::spawn(connection.map(|_| drop(sender)));
        }
        served
    }

    #[tokio::test]
    async fn only_a_connection_that_has_shown_a_key_may_idle_for_long() {
        for is_http2 in [false, true] {
            let trusted = idle_connection(is_http2, true).await;
            // Two in a row, so that the trusted one has idled for twice their limit.
            for _ in 0..2 {
                let stranger = idle_connection(is_http2, false).await;
                timeout(Duration::from_mins(1), stranger).await.expect("the stranger stays").unwrap();
            }
            assert!(!trusted.is_finished());
        }
    }
}
