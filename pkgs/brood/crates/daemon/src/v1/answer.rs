//! A command's answer: one JSON object, or a stream of frames if the client accepts that.
//!
//! The answer owns the command, and for `run` the sandbox too, so both die when the client hangs up.
//! When the daemon stops, it lets go of them instead, and the client resumes with the next daemon.
//! A stream through a gateway leaves them [`Stranded`].

use super::attachment::Attachment;
use super::stranded::Stranded;
use crate::http::extract::ViaGateway;
use crate::http::{Answer, Undelivered};
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::{Extension, Json};
use brood_api::{Command, Completed, Encoding, Started, stream};
use brood_core::refuse;
use brood_core::vm::CommandEvent;
use brood_core::vm::execution::{encode_output, exit};
use brood_wire::command::{RESUMABLE, Stream, cost};
use futures_util::StreamExt;
use serde::Serialize;
use std::convert::Infallible;
use std::future::pending;

/// How much of each of stdout and stderr a JSON answer holds.
pub const MAX_COLLECTED: usize = 4 << 20;

/// An answer with less output than this is out of our hands as soon as it is written.
const SOCKET_BUFFER: usize = 32 << 10;

pub enum Format {
    Json(Encoding),
    /// A stream through a gateway has a place to leave its command, if the gateway breaks it off.
    Frames(Option<Stranded>),
}

impl Format {
    pub fn choose(
        headers: &HeaderMap,
        ViaGateway(is_via_gateway): ViaGateway,
        stranded: &Stranded,
        command: &Command,
    ) -> Answer<Self> {
        if accepts_frames(headers) {
            return Ok(Self::Frames(is_via_gateway.then(|| stranded.clone())));
        }
        if command.stdin {
            refuse!(BadRequest, "`stdin` needs `Accept: {}`; or give `input`", stream::MEDIA_TYPE);
        }
        Ok(Self::Json(command.encoding))
    }

    pub async fn answer(self, attachment: Attachment) -> Answer<Response> {
        match self {
            Self::Frames(stranded) => Ok(stream_frames(attachment, stranded)),
            Self::Json(encoding) => collect(attachment, encoding).await,
        }
    }
}

pub fn accepts_frames(headers: &HeaderMap) -> bool {
    let mut accepted = headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
    accepted.any(|value| value.contains(stream::MEDIA_TYPE))
}

async fn collect(mut attachment: Attachment, encoding: Encoding) -> Answer<Response> {
    let stopping = attachment.core.host.stopping.clone();
    let mut stdout = Vec::new();
    let mut stderr = Vec::new();
    let mut truncated = false;
    let mut spent = 0u32;
    let end = loop {
        // Output that the worker no longer has is in our memory only, so we then stay for as long as we can.
        let time_to_leave =
            async { if spent <= RESUMABLE { stopping.grace_is_over().await } else { pending().await } };
        let Some(event) = attachment.next(time_to_leave).await else {
            return Ok(redirect_to_next_daemon(attachment, encoding));
        };
        match event? {
            CommandEvent::Output(stream, chunk) => {
                spent = spent.saturating_add(cost(&chunk));
                let kept = if stream == Stream::Stdout { &mut stdout } else { &mut stderr };
                let room = MAX_COLLECTED - kept.len();
                truncated |= chunk.len() > room;
                kept.extend(&chunk[..chunk.len().min(room)]);
            }
            CommandEvent::Ended(end) => break end,
        }
    };
    let stdout = encode_output(&stdout, encoding);
    let stderr = encode_output(&stderr, encoding);
    let is_long = stdout.len() + stderr.len() > SOCKET_BUFFER;
    let result = Json(Completed {
        sandbox: attachment.describe_sandbox(),
        exit: exit(end),
        stdout,
        stderr,
        truncated,
    });
    if !is_long {
        return Ok(result.into_response());
    }
    let undelivered = Undelivered::default();
    undelivered.hold(attachment);
    Ok(([(header::CONNECTION, "close")], Extension(undelivered), result).into_response())
}

fn redirect_to_next_daemon(attachment: Attachment, encoding: Encoding) -> Response {
    let encoding = if let Encoding::Base64 = encoding { "base64" } else { "utf8" };
    let (id, command) = attachment.name();
    let offset = attachment.output_offset;
    attachment.leave_to_next_daemon();
    let route = format!("/v1/sandboxes/{id}/commands/{command}/output?offset={offset}&encoding={encoding}");
    Redirect::to(&route).into_response()
}

/// Answers with a stream. The next chunk is taken only when the client's socket has room, which is the back-pressure.
fn stream_frames(attachment: Attachment, stranded: Option<Stranded>) -> Response {
    let started = Started {
        sandbox: attachment.describe_sandbox(),
        command: attachment.name().1,
        stdin_offset: attachment.stdin_offset,
        output_offset: attachment.output_offset,
    };
    let undelivered = Undelivered::default();
    let frames = Frames { attachment: Some(attachment), undelivered: undelivered.clone(), stranded };
    let rest = futures_util::stream::unfold(frames, async |mut frames| Some((frames.next().await?, frames)));
    let body = futures_util::stream::iter([json_frame(stream::STARTED, &started)]).chain(rest);
    let body = axum::body::Body::from_stream(body.map(Ok::<_, Infallible>));
    let headers = [(header::CONTENT_TYPE, stream::MEDIA_TYPE), (header::CONNECTION, "close")];
    (headers, Extension(undelivered), body).into_response()
}

struct Frames {
    /// It is here until the last frame.
    attachment: Option<Attachment>,
    undelivered: Undelivered,
    stranded: Option<Stranded>,
}

impl Frames {
    async fn next(&mut self) -> Option<Vec<u8>> {
        let attachment = self.attachment.as_mut()?;
        let stopping = attachment.core.host.stopping.clone();
        let last = match attachment.next(stopping.begun()).await? {
            Ok(CommandEvent::Output(Stream::Stdout, chunk)) => {
                return Some(stream::encode(stream::STDOUT, &chunk));
            }
            Ok(CommandEvent::Output(Stream::Stderr, chunk)) => {
                return Some(stream::encode(stream::STDERR, &chunk));
            }
            Ok(CommandEvent::Ended(end)) => json_frame(stream::EXIT, &exit(end)),
            Err(error) => json_frame(stream::ERROR, &brood_api::Error::from(error)),
        };
        // A slow client has yet to get the end of the output, and may need to resume.
        self.undelivered.hold(self.attachment.take());
        Some(last)
    }
}

/// A stream that is broken off ends its command, unless the daemon is stopping or a gateway may be to blame.
impl Drop for Frames {
    fn drop(&mut self) {
        let Some(mut attachment) = self.attachment.take() else { return };
        if attachment.core.host.stopping.has_begun() {
            attachment.leave_to_next_daemon();
        } else if let Some(stranded) = self.stranded.take().filter(|_| attachment.owns_command()) {
            attachment.after_reply = None;
            stranded.keep(attachment);
        }
    }
}

pub fn json_frame(kind: u8, value: &impl Serialize) -> Vec<u8> {
    stream::encode(kind, &serde_json::to_vec(value).expect("our bodies are plain data"))
}
