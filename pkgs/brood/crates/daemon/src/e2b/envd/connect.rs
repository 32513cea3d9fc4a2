//! The Connect protocol with its JSON codec, which is the one that the SDKs use.
//!
//! A call is one JSON body each way. In a stream each message has an envelope: a byte of flags and a big-endian length.
//! The last message of an answer says whether the call failed.

use super::fault::Fault;
use super::messages::connect::{Empty, EndOfStream};
use super::visit::Visit;
use crate::e2b::errors::unsupported;
use crate::http::Failure;
use crate::http::extract::chunks;
use axum::extract::{FromRequest, Request};
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use brood_api::ErrorCode;
use brood_core::host::keys::ActiveKey;
use brood_core::{Error, Result, refuse};
use bytes::{Buf, Bytes, BytesMut};
use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep, sleep_until};

pub const STREAM_TYPE: &str = "application/connect+json";
const MAX_MESSAGE: usize = 8 << 20;
/// A request that grows beyond this size counts against its API key's bound on buffered bytes.
const SMALL_MESSAGE: usize = 256 << 10;
const ENVELOPE_BYTES: usize = 5;
const END_FLAG: u8 = 2;
/// Clients and proxies give up on a stream that is silent for long.
const KEEPALIVE_SECONDS: u64 = 50;

/// A request with a stream of messages.
pub struct Messages {
    body: BoxStream<'static, Result<Bytes>>,
    buffer: BytesMut,
    /// The first large message takes the key from here, and reserves room for the whole request.
    api_key: Option<Arc<ActiveKey>>,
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
        let api_key = request.extensions().get().cloned().flatten();
        Ok(Self::new(chunks(request.into_body()), api_key))
    }
}

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for Message<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, state: &S) -> Result<Self, Failure> {
        let has_envelope = is_stream(request.headers());
        let mut messages = Messages::from_request(request, state).await?;
        if messages.fill(ENVELOPE_BYTES + MAX_MESSAGE + 1).await? {
            refuse!(TooLarge, "the message is over the limit of {MAX_MESSAGE} bytes");
        }
        let message = if has_envelope { messages.next().await? } else { Some(parse(&messages.buffer)?) };
        Ok(Self(message.ok_or_else(|| Error::bad_request("the request has no message"))?))
    }
}

pub fn is_stream(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(STREAM_TYPE.as_bytes()))
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|error| Error::bad_request(format!("the message is invalid: {error}")))
}

impl Messages {
    fn new(
        body: impl Stream<Item = Result<Bytes>> + Send + 'static,
        api_key: Option<Arc<ActiveKey>>,
    ) -> Self {
        Self { body: body.fuse().boxed(), buffer: BytesMut::new(), api_key, _room: None }
    }

    /// Reads until the buffer has `length` bytes. Returns `false` if the body ends before that.
    async fn fill(&mut self, length: usize) -> Result<bool> {
        while self.buffer.len() < length {
            let Some(chunk) = self.body.next().await else { return Ok(false) };
            self.buffer.extend_from_slice(&chunk?);
            if let Some(api_key) = self.api_key.take_if(|_| self.buffer.len() > SMALL_MESSAGE) {
                let room =
                    api_key.unread_room.clone().try_acquire_many_owned((MAX_MESSAGE >> 10).try_into()?);
                let why = "too many of the key's large messages and answers are on their way";
                self._room = Some(room.map_err(|_| Error::new(ErrorCode::OverQuota, why))?);
            }
        }
        Ok(true)
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        if !self.fill(1).await? {
            return Ok(None);
        }
        if self.fill(ENVELOPE_BYTES).await? {
            let flags = self.buffer.get_u8();
            let length = self.buffer.get_u32() as usize;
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

fn envelope(flags: u8, message: &impl Serialize) -> Vec<u8> {
    let json = serde_json::to_vec(message).expect("our messages have only text and numbers");
    let length = u32::try_from(json.len()).expect("our messages are short");
    [&[flags], &length.to_be_bytes()[..], &json].concat()
}

/// Returns the last message of a stream, in its envelope.
pub fn end(fault: Option<Fault>) -> Vec<u8> {
    envelope(END_FLAG, &EndOfStream { error: fault.map(|fault| fault.error) })
}

/// Returns the answer to a stream of requests that has succeeded.
pub fn empty_answer() -> Response {
    ([(CONTENT_TYPE, STREAM_TYPE)], [envelope(0, &Empty {}), end(None)].concat()).into_response()
}

fn positive_number(headers: &HeaderMap, name: &str) -> Option<u64> {
    headers.get(name)?.to_str().ok()?.parse().ok().filter(|number| *number > 0)
}

pub fn timeout_ms(headers: &HeaderMap) -> Option<u64> {
    positive_number(headers, "connect-timeout-ms")
}

/// A streamed answer that has not ended yet.
struct Outgoing<M> {
    visit: Visit,
    messages: BoxStream<'static, Result<M, Fault>>,
    deadline: Option<Instant>,
    max_silence: Duration,
    keepalive: fn() -> M,
}

impl<M> Outgoing<M> {
    async fn next(&mut self) -> Option<Result<M, Fault>> {
        let deadline = sleep_until(self.deadline.unwrap_or_else(Instant::now));
        tokio::select! {
            biased;
            () = self.visit.core.host.stopping.grace_is_over() => {
                let why = "the host's daemon is restarting; a command runs on, and can be connected to again";
                Some(Err(self.visit.fault(&Error::new(ErrorCode::Restarting, why))))
            }
            () = deadline, if self.deadline.is_some() => Some(Err(Fault::timed_out())),
            next = self.messages.next() => next,
            () = sleep(self.max_silence) => Some(Ok((self.keepalive)())),
        }
    }
}

/// Streams the messages. The answer ends at the first fault, at the request's deadline, or when the daemon has to stop.
pub fn answer<M: Serialize + Send + 'static>(
    visit: &Visit,
    headers: &HeaderMap,
    messages: impl Stream<Item = Result<M, Fault>> + Send + 'static,
    keepalive: fn() -> M,
) -> Response {
    let wanted_seconds = positive_number(headers, "keepalive-ping-interval").unwrap_or(KEEPALIVE_SECONDS);
    let outgoing = Outgoing {
        visit: visit.clone(),
        messages: messages.boxed(),
        deadline: timeout_ms(headers).and_then(|ms| Instant::now().checked_add(Duration::from_millis(ms))),
        max_silence: Duration::from_secs(wanted_seconds.min(KEEPALIVE_SECONDS)),
        keepalive,
    };
    let frames = stream::unfold(Some(outgoing), |outgoing| async move {
        let mut outgoing = outgoing?;
        Some(match outgoing.next().await {
            Some(Ok(message)) => (envelope(0, &message), Some(outgoing)),
            Some(Err(fault)) => (end(Some(fault)), None),
            None => (end(None), None),
        })
    });
    let body = axum::body::Body::from_stream(frames.map(Ok::<_, Infallible>));
    ([(CONTENT_TYPE, STREAM_TYPE)], body).into_response()
}

#[test]
fn a_streams_last_message_has_an_error_only_after_a_fault() {
    assert_eq!(end(None), b"\x02\0\0\0\x02{}");
    let expected = br#"{"error":{"code":"deadline_exceeded","message":"its timeout passed"}}"#;
    assert_eq!(end(Some(Fault::timed_out()))[ENVELOPE_BYTES..], *expected);
}

#[tokio::test]
async fn messages_survive_any_chunking_and_a_broken_stream_is_refused() {
    use serde_json::{Value, json};

    let read = async |bytes: &[u8], size| {
        let pieces: Vec<_> = bytes.chunks(size).map(|piece| Ok(Bytes::copy_from_slice(piece))).collect();
        let mut messages = Messages::new(stream::iter(pieces), None);
        let mut all = Vec::<Value>::new();
        while let Some(message) = messages.next().await? {
            all.push(message);
        }
        Ok::<_, Error>(all)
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
