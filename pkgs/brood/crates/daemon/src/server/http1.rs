//! One connection of HTTP/1, and how it ends when the daemon stops.

use super::idle::IdleLimit;
use crate::http::Undelivered;
use axum::response::Response;
use brood_core::host::stopping::Stopping;
use brood_core::support::{keep_until_exit, lock};
use futures_util::TryFutureExt;
use hyper::body::Body as _;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{SetOnce, watch};
use tokio::time::sleep;

/// How long a late answer gets to go out.
pub const FLUSH: Duration = Duration::from_secs(2);

pub type Request = hyper::Request<hyper::body::Incoming>;

pub async fn converse<F: Future<Output = Result<Response, Infallible>>>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    answer: impl Fn(Request) -> F,
    idle_limit: Option<IdleLimit>,
    stopping: &Stopping,
) {
    let asked = SetOnce::new();
    // This is true from a request's head until its answer begins.
    let thinking = watch::Sender::new(false);
    let undelivered = Mutex::new(None);
    let service = service_fn(|request: Request| {
        let _ = asked.set(());
        thinking.send_replace(true);
        let has_body = !request.body().is_end_stream();
        let thinking = &thinking;
        let undelivered = &undelivered;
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
    builder.header_read_timeout(idle_limit.as_ref().map(|limit| limit.for_stranger));
    if let Some(limit) = idle_limit {
        builder.timer(limit);
    }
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
    let last_call = async {
        stopping.grace_is_over().await;
        let _ = thinking.subscribe().wait_for(|thinking| !thinking).await;
        sleep(FLUSH).await;
    };
    tokio::select! {
        _ = connection => {}
        // The answer did not get out, so its command is left to the next daemon.
        () = last_call => keep_until_exit(lock(&undelivered).take()),
    }
}
