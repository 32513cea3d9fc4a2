//! HTTP to the daemon, with a connection for each request.

mod body;
mod cells;
mod duplex;
mod key;
mod remote;
mod transport;

pub use body::{Body, Lines, produced, read_from};
pub use cells::CellOutput;
pub use key::{idempotency_key, random_hex};
pub use remote::Unreachable;

use crate::arguments::ConnectionOptions;
use crate::show;
use anyhow::{Context, Result, anyhow, bail, ensure};
use body::JSON;
use brood_api::{self as api, ErrorCode};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::header::{ACCEPT, CONNECTION, CONTENT_TYPE, UPGRADE};
use hyper::upgrade::Upgraded;
use hyper::{Method, Request, Response, StatusCode, http::request};
use hyper_util::rt::TokioIo;
use serde::{Serialize, de::DeserializeOwned};
use std::error::Error;
use std::sync::Arc;
use transport::{Endpoint, Listening};

#[derive(Clone)]
pub struct Client {
    endpoint: Arc<Endpoint>,
}

/// A name as one segment of a path, whatever is in it.
pub fn segment(name: &str) -> String {
    percent_encoding::utf8_percent_encode(name, percent_encoding::NON_ALPHANUMERIC).to_string()
}

pub fn sandbox_route(id: &str) -> String {
    format!("/v1/sandboxes/{}", segment(id))
}

/// How many daemons in a row may die on one request.
pub const MAX_HANG_UPS: u32 = 5;

/// How many keys a create tries on a gateway, while each leads to a host that refuses it.
const MAX_KEYS: u32 = 32;

/// Whether the daemon died before it had answered. The socket then queues a request for the next one.
pub fn hung_up(error: &anyhow::Error) -> bool {
    error.is::<hyper::Error>() || code_of(error) == Some(ErrorCode::HostHungUp)
}

pub fn code_of(error: &anyhow::Error) -> Option<ErrorCode> {
    error.downcast_ref::<api::Error>().map(|error| error.code)
}

impl Client {
    pub fn new(options: &ConnectionOptions) -> Result<Self> {
        let endpoint = match &options.host {
            Some(url) => Endpoint::Remote(remote::Remote::new(url, options)?),
            None if options.on.is_some() => {
                bail!("--on names a host behind a gateway, which --host must give")
            }
            None => Endpoint::Local(options.socket.clone()),
        };
        Ok(Self { endpoint: endpoint.into() })
    }

    pub fn is_remote(&self) -> bool {
        matches!(*self.endpoint, Endpoint::Remote(_))
    }

    /// A refusal comes back as an [`api::Error`].
    pub async fn send(&self, method: Method, path: &str, accept: &str, body: Body) -> Result<Incoming> {
        let request = || self.endpoint.request(path).method(&method).header(ACCEPT, accept);
        let Some((key, bytes)) = &body.keyed else {
            return Ok(accepted(self.answer(request(), body).await?).await?.into_body());
        };
        let mut keys = 1;
        loop {
            let request = request().header(api::IDEMPOTENCY_KEY, key.value());
            let answer =
                self.answer(request, Body::whole(bytes.clone())).await.inspect_err(|_| key.bind())?;
            if !answer.headers().contains_key(api::REFUSAL_HEADER) {
                key.bind();
            }
            if keys == MAX_KEYS || !key.renew()? {
                return Ok(accepted(answer).await?.into_body());
            }
            keys += 1;
        }
    }

    /// The connection's own bytes, once the daemon has agreed to `protocol`.
    pub async fn upgrade(&self, path: &str, protocol: &str) -> Result<TokioIo<Upgraded>> {
        let request = self.endpoint.request(path).header(CONNECTION, "upgrade").header(UPGRADE, protocol);
        let response = accepted(self.answer(request, Body::empty()).await?).await?;
        let status = response.status();
        ensure!(
            status == StatusCode::SWITCHING_PROTOCOLS,
            "the daemon answered {status}; a proxy before it must pass upgrades on"
        );
        Ok(TokioIo::new(hyper::upgrade::on(response).await?))
    }

    async fn answer(&self, request: request::Builder, body: Body) -> Result<Response<Incoming>> {
        let request: Request<_> = request.header(CONTENT_TYPE, body.media_type).body(body.content)?;
        let mut stream = self.endpoint.connect().await?;
        if request.body().size_hint().exact().is_none() {
            stream = Box::new(Listening(stream));
        }
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection.with_upgrades());
        sender.send_request(request).await.map_err(|error| self.explain(error))
    }

    fn explain(&self, error: hyper::Error) -> anyhow::Error {
        if error.is_user() {
            return anyhow!("cannot send the request: {}", error.source().unwrap_or(&error));
        }
        if error.is_parse() {
            return anyhow!(
                "the answer is not HTTP ({error}); check the address, and whether it needs https://"
            );
        }
        anyhow::Error::new(error).context(self.hang_up())
    }

    /// What to say when an answer breaks off.
    pub fn hang_up(&self) -> &'static str {
        match self.is_remote() {
            true => {
                "the daemon hung up; see whether it needs https://, and `journalctl -u brood` on its host"
            }
            false => "the daemon hung up; see `journalctl -u brood`",
        }
    }

    /// For a request whose answer says nothing.
    pub async fn tell(&self, method: Method, path: &str, body: Body) -> Result<()> {
        self.send(method, path, "*/*", body).await.map(drop)
    }

    /// `force` takes what is missing as deleted.
    pub async fn delete(&self, path: &str, force: bool) -> Result<()> {
        let mut tries = 0;
        loop {
            match self.tell(Method::DELETE, path, Body::empty()).await {
                Err(error) if hung_up(&error) && tries < MAX_HANG_UPS => tries += 1,
                // A daemon that hung up may have done it first.
                Err(error) if (force || tries > 0) && code_of(&error) == Some(ErrorCode::NotFound) => {
                    return Ok(());
                }
                outcome => return outcome,
            }
        }
    }

    pub async fn bytes(&self, method: Method, path: &str) -> Result<Bytes> {
        Ok(self.send(method, path, "*/*", Body::empty()).await?.collect().await?.to_bytes())
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        self.insist(Method::GET, path, || Ok(Body::empty())).await
    }

    /// For a request that does no harm when it is carried out twice.
    pub async fn insist<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: impl Fn() -> Result<Body>,
    ) -> Result<T> {
        for _ in 0..MAX_HANG_UPS {
            match self.exchange(method.clone(), path, body()?).await {
                Err(error) if hung_up(&error) => {}
                answer => return answer,
            }
        }
        self.exchange(method, path, body()?).await
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        request: &impl Serialize,
    ) -> Result<T> {
        self.exchange(method, path, Body::json(request)?).await
    }

    pub async fn exchange<T: DeserializeOwned>(&self, method: Method, path: &str, body: Body) -> Result<T> {
        parse(self.send(method, path, JSON, body).await?).await
    }
}

async fn accepted(response: Response<Incoming>) -> Result<Response<Incoming>> {
    if let Some(hosts) = response.headers().get(api::UNANSWERED_HEADER).and_then(|it| it.to_str().ok()) {
        show::notice(&format!("the list is incomplete: no answer from {hosts}"));
    }
    let status = response.status();
    if status.is_success() || status == StatusCode::SWITCHING_PROTOCOLS {
        return Ok(response);
    }
    let mut refusal: api::Error =
        parse(response.into_body()).await.with_context(|| format!("the daemon answered {status}"))?;
    if refusal.code == ErrorCode::Unauthorized {
        refusal.message += "; give a valid key in BROOD_API_KEY or --api-key-file";
    }
    Err(refusal.into())
}

async fn parse<T: DeserializeOwned>(body: Incoming) -> Result<T> {
    brood_api::lenient::from_slice(&body.collect().await?.to_bytes())
        .context("cannot read the daemon's answer")
}
