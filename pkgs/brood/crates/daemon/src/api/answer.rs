//! A command's answer: one JSON object, or a stream of frames if the client accepts that.
//!
//! The answer owns the command, and for `run` the sandbox too, so both die when the client hangs up.
//! When the daemon stops, it lets go of them instead, and the client resumes with the next daemon.

use super::Answer;
use crate::commands::{Execution, Step, encode_output};
use crate::daemon::Daemon;
use crate::error::{flatten, refuse};
use crate::server::Stopping;
use axum::Json;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Redirect, Response};
use brood_proto::api::{Command, Completed, Encoding, Sandbox, Started};
use brood_proto::command::Stream;
use brood_proto::stream;
use futures_util::StreamExt;
use serde::Serialize;
use std::convert::Infallible;

/// For each of stdout and stderr in a JSON answer.
const MAX_COLLECTED: usize = 4 << 20;

pub enum Format {
    Json(Encoding),
    Frames,
}

impl Format {
    pub fn choose(headers: &HeaderMap, command: &Command) -> Answer<Self> {
        let mut accepted = headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
        match accepted.any(|value| value.contains(stream::MEDIA_TYPE)) {
            true => Ok(Self::Frames),
            false if command.stdin => {
                refuse!(BadRequest, "`stdin` needs `Accept: {}`; or give `input`", stream::MEDIA_TYPE)
            }
            false => Ok(Self::Json(command.encoding)),
        }
    }
}

/// A client's hold on a command.
pub struct Attachment {
    sandbox: Sandbox,
    execution: Execution,
    /// Where in the output this request began.
    pub offset: u64,
    stopping: Stopping,
    /// What is to happen after the reply, when it is dropped.
    _afterwards: Box<dyn Send>,
}

impl Attachment {
    pub fn new(
        daemon: &Daemon,
        sandbox: Sandbox,
        execution: Execution,
        afterwards: impl Send + 'static,
    ) -> Self {
        Self {
            sandbox,
            execution,
            offset: 0,
            stopping: daemon.stopping.clone(),
            _afterwards: Box::new(afterwards),
        }
    }

    pub async fn answer(self, format: Format, stdin_offset: u64) -> Answer<Response> {
        match format {
            Format::Frames => Ok(self.stream(stdin_offset)),
            Format::Json(encoding) => self.collect(encoding).await,
        }
    }

    /// `None` when it is time to leave the command to the next daemon.
    async fn next(&mut self, time_to_leave: impl Future<Output = ()>) -> Option<anyhow::Result<Step>> {
        tokio::select! {
            biased;
            () = time_to_leave => {}
            step = self.execution.next() => return Some(step),
        }
        // The rest of its `input` is in our memory only, so we stay for as long as we can.
        if self.execution.is_feeding() { Some(self.execution.next().await) } else { None }
    }

    async fn collect(mut self, encoding: Encoding) -> Answer<Response> {
        let (mut stdout, mut stderr, mut truncated) = (Vec::new(), Vec::new(), false);
        let stopping = self.stopping.clone();
        while let Some(step) = self.next(stopping.grace_is_over()).await {
            match step? {
                Step::Output(stream, chunk) => {
                    let kept = if stream == Stream::Stdout { &mut stdout } else { &mut stderr };
                    let room = MAX_COLLECTED - kept.len();
                    truncated |= chunk.len() > room;
                    kept.extend(&chunk[..chunk.len().min(room)]);
                }
                Step::Exit(exit) => {
                    let [stdout, stderr] = [stdout, stderr].map(|bytes| encode_output(&bytes, encoding));
                    let sandbox = self.sandbox.clone();
                    return Ok(Json(Completed { sandbox, exit, stdout, stderr, truncated }).into_response());
                }
            }
        }
        let encoding = if let Encoding::Base64 = encoding { "base64" } else { "utf8" };
        let (id, command, offset) = (&self.sandbox.id, self.execution.id(), self.offset);
        let route =
            format!("/v1/sandboxes/{id}/commands/{command}/output?offset={offset}&encoding={encoding}");
        std::mem::forget(self);
        Ok(Redirect::to(&route).into_response())
    }

    /// The next chunk is taken only when the client's socket has room, which is the back-pressure.
    fn stream(self, stdin_offset: u64) -> Response {
        let started = Started { sandbox: self.sandbox.clone(), command: self.execution.id(), stdin_offset };
        let rest = futures_util::stream::unfold(Some(Leaving(Some(self))), async |state| {
            let mut state = state?;
            let attachment = state.0.as_mut()?;
            let stopping = attachment.stopping.clone();
            let last = match attachment.next(stopping.begun()).await? {
                Ok(Step::Output(Stream::Stdout, chunk)) => {
                    return Some((stream::encode(stream::STDOUT, &chunk), Some(state)));
                }
                Ok(Step::Output(Stream::Stderr, chunk)) => {
                    return Some((stream::encode(stream::STDERR, &chunk), Some(state)));
                }
                Ok(Step::Exit(exit)) => json_frame(stream::EXIT, &exit),
                Err(error) => json_frame(stream::ERROR, &flatten(&error)),
            };
            drop(state.0.take());
            Some((last, None))
        });
        let body = futures_util::stream::iter([json_frame(stream::STARTED, &started)]).chain(rest);
        let body = axum::body::Body::from_stream(body.map(Ok::<_, Infallible>));
        ([(header::CONTENT_TYPE, stream::MEDIA_TYPE)], body).into_response()
    }
}

/// Once the daemon is stopping, the end of a stream no longer ends its command.
struct Leaving(Option<Attachment>);

impl Drop for Leaving {
    fn drop(&mut self) {
        std::mem::forget(self.0.take_if(|attachment| attachment.stopping.has_begun()));
    }
}

fn json_frame(kind: u8, value: &impl Serialize) -> Vec<u8> {
    stream::encode(kind, &serde_json::to_vec(value).expect("our bodies are plain data"))
}
