//! HTTP on the daemon's unix socket, with a connection for each request.

use anyhow::{Context, Result};
use brood_proto::api;
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use http_body_util::{BodyExt, Full, StreamBody, combinators::BoxBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{ACCEPT, CONTENT_TYPE, HOST, HeaderValue};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde::{Serialize, de::DeserializeOwned};
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use tokio::net::UnixStream;
use tokio::sync::mpsc;

const JSON: &str = "application/json";

pub struct Body {
    media_type: &'static str,
    content: BoxBody<Bytes, io::Error>,
    key: Option<HeaderValue>,
}

#[derive(Clone)]
pub struct Client {
    socket: PathBuf,
}

/// A name as one segment of a path, whatever is in it.
pub fn segment(name: &str) -> String {
    percent_encoding::utf8_percent_encode(name, percent_encoding::NON_ALPHANUMERIC).to_string()
}

/// How many daemons in a row may die on one request.
pub const MAX_HANG_UPS: u32 = 5;

/// Whether the daemon died before it had answered. The socket then queues a request for the next one.
pub fn hung_up(error: &anyhow::Error) -> bool {
    error.is::<hyper::Error>()
}

/// Makes a create safe to send again. Without one from the user, it is random.
pub fn idempotency_key(given: Option<String>) -> Result<HeaderValue> {
    let mut random = [0; 16];
    rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
    let key = given.unwrap_or_else(|| format!("{:032x}", u128::from_le_bytes(random)));
    key.parse().context("the idempotency key has a control character")
}

pub fn code_of(error: &anyhow::Error) -> Option<api::ErrorCode> {
    error.downcast_ref::<api::Error>().map(|error| error.code)
}

impl Body {
    pub fn empty() -> Self {
        Self::whole(Vec::new())
    }

    fn whole(bytes: Vec<u8>) -> Self {
        Self {
            key: None,
            media_type: JSON,
            content: Full::from(bytes).map_err(|never| match never {}).boxed(),
        }
    }

    pub fn json(value: &impl Serialize) -> Result<Self> {
        let bytes = serde_json::to_vec(value)?;
        anyhow::ensure!(
            bytes.len() <= api::MAX_REQUEST,
            "the request is over the limit of {} bytes",
            api::MAX_REQUEST
        );
        Ok(Self::whole(bytes))
    }

    pub fn with_key(self, key: Option<HeaderValue>) -> Self {
        Self { key, ..self }
    }

    pub fn streamed(chunks: impl Stream<Item = io::Result<Bytes>> + Send + Sync + 'static) -> Self {
        Self {
            key: None,
            media_type: "application/octet-stream",
            content: StreamBody::new(chunks.map_ok(Frame::data)).boxed(),
        }
    }
}

/// What `produce` writes, on a thread that blocks while nobody is ready for more.
pub fn produced(
    produce: impl FnOnce(&mut dyn Write) -> io::Result<()> + Send + 'static,
) -> impl Stream<Item = io::Result<Bytes>> + Unpin {
    let (sender, mut chunks) = mpsc::channel(2);
    std::thread::spawn(move || {
        if let Err(error) = produce(&mut Chunks(&sender)) {
            let _ = sender.blocking_send(Err(error));
        }
    });
    futures_util::stream::poll_fn(move |context| chunks.poll_recv(context))
}

struct Chunks<'a>(&'a mpsc::Sender<io::Result<Bytes>>);

impl Write for Chunks<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .blocking_send(Ok(Bytes::copy_from_slice(bytes)))
            .map(|()| bytes.len())
            .map_err(|_| ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Client {
    pub fn new(socket: PathBuf) -> Self {
        Self { socket }
    }

    /// A refusal comes back as an [`api::Error`].
    pub async fn send(&self, method: Method, path: &str, accept: &str, body: Body) -> Result<Incoming> {
        let stream = UnixStream::connect(&self.socket).await.map_err(|error| {
            let advice = match error.kind() {
                ErrorKind::PermissionDenied => {
                    "you must be root or in the socket's group, which by default is brood"
                }
                _ => "is brood.socket started?",
            };
            anyhow::anyhow!("cannot reach the daemon at {}: {error}; {advice}", self.socket.display())
        })?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let request =
            Request::builder().method(method).uri(path).header(HOST, "brood").header(ACCEPT, accept);
        let request =
            body.key.into_iter().fold(request, |request, key| request.header(api::IDEMPOTENCY_KEY, key));
        let request = request.header(CONTENT_TYPE, body.media_type).body(body.content)?;
        let response = sender.send_request(request).await.map_err(|error| {
            let context = if error.is_user() {
                "cannot send the request"
            } else {
                "the daemon hung up; see `journalctl -u brood`"
            };
            anyhow::Error::new(error).context(context)
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        Err(parse::<api::Error>(response.into_body())
            .await
            .with_context(|| format!("the daemon answered {status}"))?
            .into())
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

async fn parse<T: DeserializeOwned>(body: Incoming) -> Result<T> {
    serde_json::from_slice(&body.collect().await?.to_bytes()).context("cannot read the daemon's answer")
}
