//! The bodies of requests and answers.

use super::key::IdempotencyKey;
use anyhow::{Result, ensure};
use brood_api as api;
use bytes::{Bytes, BytesMut};
use futures_util::{Stream, TryStreamExt};
use http_body_util::{BodyExt, Full, StreamBody, combinators::BoxBody};
use hyper::body::{Frame, Incoming};
use serde::Serialize;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use tokio::sync::mpsc;

pub const JSON: &str = "application/json";

pub struct Body {
    pub(super) media_type: &'static str,
    pub(super) content: BoxBody<Bytes, io::Error>,
    /// With the content again, for each time that it is sent.
    pub(super) keyed: Option<(IdempotencyKey, Bytes)>,
}

impl Body {
    pub fn empty() -> Self {
        Self::whole(Bytes::new())
    }

    pub(super) fn whole(bytes: Bytes) -> Self {
        Self {
            keyed: None,
            media_type: JSON,
            content: Full::from(bytes).map_err(|never| match never {}).boxed(),
        }
    }

    pub fn json(value: &impl Serialize) -> Result<Self> {
        encode(value).map(Self::whole)
    }

    pub fn keyed(value: &impl Serialize, key: &IdempotencyKey) -> Result<Self> {
        Ok(Self { keyed: Some((key.clone(), encode(value)?)), ..Self::empty() })
    }

    /// Sent as a stream, so that a refusal is heard even if it comes before the last byte has gone.
    pub fn bytes(bytes: Bytes) -> Self {
        Self::streamed(futures_util::stream::iter([Ok(bytes)]))
    }

    pub fn streamed(chunks: impl Stream<Item = io::Result<Bytes>> + Send + Sync + 'static) -> Self {
        Self {
            keyed: None,
            media_type: "application/octet-stream",
            content: StreamBody::new(chunks.map_ok(Frame::data)).boxed(),
        }
    }
}

fn encode(value: &impl Serialize) -> Result<Bytes> {
    let bytes = serde_json::to_vec(value)?;
    ensure!(bytes.len() <= api::MAX_REQUEST, "the request is over the limit of {} bytes", api::MAX_REQUEST);
    Ok(bytes.into())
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

/// What `source` gives, each piece as soon as it is read.
pub fn read_from(source: impl Read + Send + 'static) -> impl Stream<Item = io::Result<Bytes>> + Unpin {
    produced(move |out| io::copy(&mut BufReader::with_capacity(64 << 10, source), out).map(drop))
}

/// An answer that has a JSON object on each line.
pub struct Lines {
    body: Incoming,
    buffer: BytesMut,
}

impl Lines {
    pub fn new(body: Incoming) -> Self {
        Self { body, buffer: BytesMut::new() }
    }

    /// With its newline.
    pub async fn next(&mut self) -> hyper::Result<Option<BytesMut>> {
        loop {
            if let Some(end) = self.buffer.iter().position(|byte| *byte == b'\n') {
                return Ok(Some(self.buffer.split_to(end + 1)));
            }
            let Some(frame) = self.body.frame().await else { return Ok(None) };
            self.buffer.extend_from_slice(&frame?.into_data().unwrap_or_default());
        }
    }
}
