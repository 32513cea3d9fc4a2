//! The Connect protocol with its JSON codec, which is the one that the SDKs use.
//!
//! A call is one JSON body each way. In a stream each message has an envelope: a byte of flags and a big-endian length.
//! The answer's last one says whether the call failed.

use super::Visit;
use super::fault::Fault;
use crate::api::Failure;
use crate::api::extract::chunks;
use crate::e2b::unsupported;
use crate::error::{bad_request, coded, refuse};
use crate::keys::Key;
use anyhow::Result;
use axum::extract::{FromRequest, Request};
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use brood_api::ErrorCode;
use bytes::{Buf, Bytes, BytesMut};
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep, sleep_until};

pub const STREAM_TYPE: &str = "application/connect+json";
const MAX_MESSAGE: usize = 8 << 20;
const SMALL_MESSAGE: usize = 256 << 10;
const ENVELOPE: usize = 5;
const END: u8 = 2;
/// Clients and proxies give up on a stream that is silent for long.
const KEEPALIVE_SECONDS: u64 = 50;

pub struct Messages {
    body: BoxStream<'static, Result<Bytes>>,
    buffer: BytesMut,
    /// Until a large message has taken its share of that key's room.
    key: Option<Arc<Key>>,
    _room: Option<OwnedSemaphorePermit>,
}

/// A request with one message.
pub struct Message<T>(pub T);

impl<S: Send + Sync> FromRequest<S> for Messages {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &S) -> Result<Self, Failure> {
        let text = |name: &str| request.headers().get(name).and_then(|value| value.to_str().ok());
        let is_compressed = |name| text(name).is_some_and(|coding| coding != "identity");
        if !text(CONTENT_TYPE.as_str()).is_some_and(|kind| kind.contains("json"))
            || [CONTENT_ENCODING.as_str(), "connect-content-encoding"].into_iter().any(is_compressed)
        {
            return Err(unsupported("any codec but JSON, or compressed messages").into());
        }
        let key = request.extensions().get().cloned().flatten();
        Ok(Self::new(chunks(request.into_body()), key))
    }
}

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Message<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, state: &S) -> Result<Self, Failure> {
        let kind = request.headers().get(CONTENT_TYPE);
        let is_stream = kind.is_some_and(|kind| kind.as_bytes().starts_with(STREAM_TYPE.as_bytes()));
        let mut messages = Messages::from_request(request, state).await?;
        if messages.fill(ENVELOPE + MAX_MESSAGE + 1).await? {
            refuse!(TooLarge, "the message is over the limit of {MAX_MESSAGE} bytes");
        }
        let message = if is_stream { messages.next().await? } else { Some(parse(&messages.buffer)?) };
        Ok(Self(message.ok_or_else(|| bad_request("the request has no message".into()))?))
    }
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|error| bad_request(format!("the message is invalid: {error}")))
}

impl Messages {
    fn new(body: impl Stream<Item = Result<Bytes>> + Send + 'static, key: Option<Arc<Key>>) -> Self {
        Self { body: body.fuse().boxed(), buffer: BytesMut::new(), key, _room: None }
    }

    /// Says whether so many bytes have arrived.
    async fn fill(&mut self, length: usize) -> Result<bool> {
        while self.buffer.len() < length {
            let Some(chunk) = self.body.next().await else { return Ok(false) };
            self.buffer.extend_from_slice(&chunk?);
            if let Some(key) = self.key.take_if(|_| self.buffer.len() > SMALL_MESSAGE) {
                let room = key.unread_room.clone().try_acquire_many_owned((MAX_MESSAGE >> 10).try_into()?);
                let why = "too many of the key's large messages and answers are on their way";
                self._room = Some(room.map_err(|_| coded(ErrorCode::OverQuota, why))?);
            }
        }
        Ok(true)
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        if !self.fill(1).await? {
            return Ok(None);
        }
        if self.fill(ENVELOPE).await? {
            let (flags, length) = (self.buffer.get_u8(), self.buffer.get_u32() as usize);
            if flags != 0 || length > MAX_MESSAGE {
                refuse!(BadRequest, "a message has flags, or is over the limit of {MAX_MESSAGE} bytes");
            }
            if self.fill(length).await? {
                return parse(&self.buffer.split_to(length)).map(Some);
            }
        }
        refuse!(BadRequest, "the request ends in the middle of a message")
    }
}

fn envelope(flags: u8, message: &Value) -> Vec<u8> {
    let text = message.to_string();
    let length = u32::try_from(text.len()).expect("our messages are short");
    [&[flags], &length.to_be_bytes()[..], text.as_bytes()].concat()
}

pub fn end(fault: Option<Fault>) -> Vec<u8> {
    envelope(END, &fault.map_or(json!({}), |fault| json!({"error": fault.json()})))
}

/// The answer to a stream of requests.
pub fn empty_answer() -> Response {
    ([(CONTENT_TYPE, STREAM_TYPE)], [envelope(0, &json!({})), end(None)].concat()).into_response()
}

fn number(headers: &HeaderMap, name: &str) -> Option<u64> {
    headers.get(name)?.to_str().ok()?.parse().ok().filter(|number| *number > 0)
}

pub fn timeout_ms(headers: &HeaderMap) -> Option<u64> {
    number(headers, "connect-timeout-ms")
}

/// Ends at the first fault, at the request's deadline, or when the daemon has to stop.
pub fn answer(
    visit: &Visit,
    headers: &HeaderMap,
    messages: impl Stream<Item = Result<Value, Fault>> + Send + 'static,
    keepalive: Value,
) -> Response {
    let deadline = timeout_ms(headers).and_then(|ms| Instant::now().checked_add(Duration::from_millis(ms)));
    let silence = number(headers, "keepalive-ping-interval").unwrap_or(u64::MAX).min(KEEPALIVE_SECONDS);
    let state = Some((messages.boxed(), visit.clone(), keepalive));
    let frames = stream::unfold(state, move |state| async move {
        let (mut messages, visit, keepalive) = state?;
        let next = tokio::select! {
            biased;
            () = visit.daemon.stopping.grace_is_over() => {
                let why = "the host's daemon is restarting; a command runs on, and can be connected to again";
                Some(Err(visit.fault(&coded(ErrorCode::Restarting, why))))
            }
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => Some(Err(Fault::timed_out())),
            next = messages.next() => next,
            () = sleep(Duration::from_secs(silence)) => Some(Ok(keepalive.clone())),
        };
        Some(match next.transpose() {
            Ok(Some(message)) => (envelope(0, &message), Some((messages, visit, keepalive))),
            last => (end(last.err()), None),
        })
    });
    ([(CONTENT_TYPE, STREAM_TYPE)], axum::body::Body::from_stream(frames.map(Ok::<_, Infallible>)))
        .into_response()
}

impl Visit {
    pub fn fault(&self, error: &anyhow::Error) -> Fault {
        Fault::of(&self.daemon, Some(&self.id), error)
    }
}

#[tokio::test]
async fn messages_survive_any_chunking_and_a_broken_stream_is_refused() {
    let read = async |bytes: &[u8], size| {
        let pieces: Vec<_> = bytes.chunks(size).map(|piece| Ok(Bytes::copy_from_slice(piece))).collect();
        let mut messages = Messages::new(stream::iter(pieces), None);
        let mut all = Vec::<Value>::new();
        while let Some(message) = messages.next().await? {
            all.push(message);
        }
        anyhow::Ok(all)
    };
    let sent = [json!({"a": "é"}), json!({})];
    let bytes = sent.iter().flat_map(|message| envelope(0, message)).collect::<Vec<_>>();
    for size in 1..=bytes.len() {
        assert_eq!(read(&bytes, size).await.unwrap(), sent);
    }
    for broken in [&bytes[..3], &bytes[..bytes.len() - 1], b"\0\xff\xff\xff\xff", &end(None)] {
        assert!(read(broken, 2).await.is_err(), "{broken:?}");
    }
}
