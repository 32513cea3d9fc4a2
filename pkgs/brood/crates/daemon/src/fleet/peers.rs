//! Putting a listing's request to the other hosts too, with its client's own key.

use super::tls::Identity;
use crate::http::{OtherHosts, Peers};
use axum::BoxError;
use axum::http::header::{AUTHORIZATION, HOST};
use axum::http::{HeaderMap, Request, request::Parts};
use brood_core::{Context, Core, Error, Result, refuse};
use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use std::sync::Arc;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

/// How large one host's answer may be.
const MAX_BYTES: usize = 64 << 20;
/// Further listings wait their turn, since each holds a connection to every host, and all their answers.
static LISTINGS: Semaphore = Semaphore::const_new(8);

struct Fleet {
    core: Arc<Core>,
    identity: Arc<Identity>,
}

/// Makes the extension that a request for any host gets.
pub fn other_hosts(core: Arc<Core>, identity: Arc<Identity>) -> Arc<dyn OtherHosts> {
    Arc::new(Fleet { core, identity })
}

impl OtherHosts for Fleet {
    fn ask<'a>(&'a self, request: &'a Parts) -> BoxFuture<'a, Peers> {
        Box::pin(self.ask_all(request))
    }
}

impl Fleet {
    async fn ask_all(&self, request: &Parts) -> Peers {
        let settings = self.core.host.settings.now();
        let mut peers = Peers::default();
        let Some(fleet) = &settings.config.fleet else { return peers };
        let _turn = LISTINGS.acquire().await;
        let others: Vec<_> = fleet.hosts.iter().filter(|(name, _)| **name != fleet.name).collect();
        let mut asks = Vec::new();
        for (name, host) in &others {
            asks.push(tokio::time::timeout(fleet.timeout, ask(&self.identity, name, &host.address, request)));
        }
        for ((name, _), answer) in others.into_iter().zip(join_all(asks).await) {
            match answer.context("it took too long").flatten() {
                Ok((items, headers)) => {
                    peers.items.extend(items);
                    peers.has_more |= headers.contains_key("x-next-token");
                }
                Err(error) => {
                    tracing::warn!(host = name, "a listing lacks the sandboxes of {name}: {error}");
                    peers.unanswered.0.push(name.clone());
                }
            }
        }
        peers
    }
}

async fn ask(
    identity: &Identity,
    name: &str,
    address: &str,
    ours: &Parts,
) -> Result<(Vec<Value>, HeaderMap)> {
    let stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    let server_name = name.to_owned().try_into().map_err(with_causes)?;
    let stream = identity.connector.connect(server_name, stream).await?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(with_causes)?;
    let path = ours.uri.path_and_query().map_or("/", |path| path.as_str());
    let mut request = Request::get(path).header(HOST, name);
    for header in [AUTHORIZATION.as_str(), "x-api-key"] {
        if let Some(value) = ours.headers.get(header) {
            request = request.header(header, value);
        }
    }
    let exchange = async move {
        let request = request.body(Empty::<Bytes>::new()).map_err(with_causes)?;
        let (head, body) = sender.send_request(request).await.map_err(with_causes)?.into_parts();
        if !head.status.is_success() {
            refuse!(Internal, "it answered {}", head.status);
        }
        let bytes = Limited::new(body, MAX_BYTES).collect().await.map_err(with_causes)?;
        // An answer that is no list counts as one item.
        let items = match serde_json::from_slice(&bytes.to_bytes())? {
            Value::Array(items) => items,
            other => vec![other],
        };
        Ok((items, head.headers))
    };
    // The connection does nothing unless it is polled, and ends with the exchange.
    let (answer, _) = tokio::join!(exchange, connection);
    answer
}

/// Makes an error of ours that has a library's error and each of its causes in the message.
fn with_causes(error: impl Into<BoxError>) -> Error {
    anyhow::Error::from_boxed(error.into()).into()
}
