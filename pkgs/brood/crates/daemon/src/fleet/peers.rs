//! Putting a listing's request to the other hosts too, with its client's own key.

use super::{Identity, is_for_any_host};
use crate::api::Failure;
use crate::daemon::Daemon;
use anyhow::{Context, Result, anyhow, ensure};
use axum::extract::FromRequestParts;
use axum::http::header::{AUTHORIZATION, HOST};
use axum::http::{HeaderMap, Request, request::Parts};
use axum::response::{IntoResponseParts, ResponseParts};
use brood_api::UNANSWERED_HEADER;
use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use std::sync::Arc;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

/// Of one host's answer.
const MAX_BYTES: usize = 64 << 20;
/// The header names this many, and counts the rest.
const MAX_NAMED: usize = 100;
/// Further listings wait their turn, since each holds a connection to every host, and all their answers.
static LISTINGS: Semaphore = Semaphore::const_new(8);

/// What the others answered. They are asked only if the request is for any host.
#[derive(Default)]
pub struct Peers {
    /// As they are, since a host of a later release may have fields that we do not know.
    pub items: Vec<Value>,
    /// Whether any has another page.
    pub has_more: bool,
    pub unanswered: Unanswered,
}

/// The names of hosts, for an answer's header.
#[derive(Default)]
pub struct Unanswered(Vec<String>);

impl FromRequestParts<Arc<Daemon>> for Peers {
    type Rejection = Failure;

    async fn from_request_parts(request: &mut Parts, daemon: &Arc<Daemon>) -> Result<Self, Failure> {
        let (settings, request, mut peers) = (daemon.launcher.settings.now(), &*request, Self::default());
        let (Some(fleet), Some(identity), true) =
            (&settings.config.fleet, &settings.identity, is_for_any_host(&request.headers))
        else {
            return Ok(peers);
        };
        let _turn = LISTINGS.acquire().await?;
        let others = || fleet.hosts.iter().filter(|(name, _)| **name != fleet.name);
        let asks = others().map(|(name, host)| {
            tokio::time::timeout(fleet.timeout, ask(identity, name, &host.address, request))
        });
        for ((name, _), answer) in others().zip(join_all(asks.collect::<Vec<_>>()).await) {
            match answer.context("it took too long").flatten() {
                Ok((items, headers)) => {
                    peers.items.extend(items);
                    peers.has_more |= headers.contains_key("x-next-token");
                }
                Err(error) => {
                    tracing::warn!(host = name, "a listing lacks the sandboxes of {name}: {error:#}");
                    peers.unanswered.0.push(name.clone());
                }
            }
        }
        Ok(peers)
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
    let stream = identity.connector.connect(name.to_owned().try_into()?, stream).await?;
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    let mut request =
        Request::get(ours.uri.path_and_query().map_or("/", |it| it.as_str())).header(HOST, name);
    for header in [AUTHORIZATION.as_str(), "x-api-key"] {
        request = ours.headers.get(header).into_iter().fold(request, |it, value| it.header(header, value));
    }
    let exchange = async move {
        let (head, body) = sender.send_request(request.body(Empty::<Bytes>::new())?).await?.into_parts();
        ensure!(head.status.is_success(), "it answered {}", head.status);
        let bytes = Limited::new(body, MAX_BYTES).collect().await.map_err(|error| anyhow!(error))?;
        Ok((serde_json::from_slice(&bytes.to_bytes())?, head.headers))
    };
    tokio::join!(exchange, connection).0
}

impl IntoResponseParts for Unanswered {
    type Error = Failure;

    fn into_response_parts(mut self, mut answer: ResponseParts) -> Result<ResponseParts, Failure> {
        if self.0.len() > MAX_NAMED {
            let more = self.0.drain(MAX_NAMED..).len();
            self.0.push(format!("{more} more"));
        }
        if !self.0.is_empty() {
            answer.headers_mut().insert(UNANSWERED_HEADER, self.0.join(", ").parse()?);
        }
        Ok(answer)
    }
}
