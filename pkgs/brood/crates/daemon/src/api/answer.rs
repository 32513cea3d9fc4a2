//! A command's answer: one JSON object, or a stream of frames if the client accepts that.
//!
//! The answer owns the command, and for `run` the sandbox too, so both die when the client hangs up.
//! When the daemon stops, it lets go of them instead, and the client resumes with the next daemon.
//! A stream through a gateway leaves them [`Stranded`].

use super::extract::ViaGateway;
use super::{Answer, Stranded};
use crate::commands::{Execution, Step, encode_output, exit};
use crate::daemon::Daemon;
use crate::error::{flatten, refuse};
use crate::ladder::Afterwards;
use crate::sandboxes::Run;
use crate::server::{Stopping, Undelivered};
use anyhow::Context;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Redirect, Response};
use axum::{Extension, Json};
use brood_api::stream;
use brood_api::{Command, Completed, Encoding, EndCause, Sandbox, Started};
use brood_wire::command::{RESUMABLE, Stream, cost};
use futures_util::StreamExt;
use serde::Serialize;
use std::convert::Infallible;
use std::future::pending;

/// For each of stdout and stderr in a JSON answer.
const MAX_COLLECTED: usize = 4 << 20;

/// An answer with less output than this is out of our hands as soon as it is written.
const SOCKET_BUFFER: usize = 32 << 10;

pub enum Format {
    Json(Encoding),
    Frames { via_gateway: bool },
}

impl Format {
    pub fn choose(
        headers: &HeaderMap,
        ViaGateway(via_gateway): ViaGateway,
        command: &Command,
    ) -> Answer<Self> {
        let mut accepted = headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
        match accepted.any(|value| value.contains(stream::MEDIA_TYPE)) {
            true => Ok(Self::Frames { via_gateway }),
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
    pub stopping: Stopping,
    stranded: Stranded,
    pub run: Option<Run>,
    pub afterwards: Option<Afterwards>,
}

impl Attachment {
    pub fn new(daemon: &Daemon, sandbox: Sandbox, execution: Execution) -> Self {
        let (stopping, stranded) = (daemon.stopping.clone(), daemon.stranded.clone());
        Self { sandbox, execution, offset: 0, stopping, stranded, run: None, afterwards: None }
    }

    pub fn key(&self) -> (String, u64) {
        (self.sandbox.id.clone(), self.execution.id())
    }

    pub async fn detach(&self) -> anyhow::Result<()> {
        self.execution.owned().context("it is not ours")?.detach().await
    }

    /// For the client of one that was stranded.
    pub async fn answer_from(mut self, offset: u64, format: Format) -> Answer<Response> {
        let stdin_offset = self.execution.rewind(offset).await?;
        self.offset = offset;
        self.answer(format, stdin_offset).await
    }

    pub async fn answer(self, format: Format, stdin_offset: u64) -> Answer<Response> {
        match format {
            Format::Frames { via_gateway } => Ok(self.stream(stdin_offset, via_gateway)),
            Format::Json(encoding) => self.collect(encoding).await,
        }
    }

    /// `None` when it is time to leave the command to the next daemon.
    async fn next(&mut self, time_to_leave: impl Future<Output = ()>) -> Option<anyhow::Result<Step>> {
        let step = tokio::select! {
            biased;
            () = time_to_leave => None,
            step = self.execution.next() => Some(step),
        };
        let step = match step {
            // The rest of its `input` is in our memory only, so we stay for as long as we can.
            None if self.execution.is_feeding() => self.execution.next().await,
            step => step?,
        };
        let step = match (&self.run, step) {
            (Some(run), Ok(ended @ Step::Ended(_))) => run.write_out_volumes().await.map(|()| ended),
            (_, step) => step,
        };
        if let Some(run) = &mut self.run {
            run.outcome = match &step {
                Ok(Step::Output(..)) => None,
                Ok(Step::Ended(end)) => {
                    let (cause, reason) = end.of_sandbox();
                    Some((cause.into(), reason))
                }
                Err(error) => Some((EndCause::Failed, format!("{error:#}"))),
            };
        }
        Some(step)
    }

    async fn collect(mut self, encoding: Encoding) -> Answer<Response> {
        let (mut stdout, mut stderr, mut truncated) = (Vec::new(), Vec::new(), false);
        let stopping = &self.stopping.clone();
        let mut spent = 0u32;
        // Output that the worker no longer has is in our memory only, so we then stay for as long as we can.
        while let Some(step) =
            self.next(async move {
                if spent <= RESUMABLE { stopping.grace_is_over().await } else { pending().await }
            })
            .await
        {
            match step? {
                Step::Output(stream, chunk) => {
                    spent = spent.saturating_add(cost(&chunk));
                    let kept = if stream == Stream::Stdout { &mut stdout } else { &mut stderr };
                    let room = MAX_COLLECTED - kept.len();
                    truncated |= chunk.len() > room;
                    kept.extend(&chunk[..chunk.len().min(room)]);
                }
                Step::Ended(end) => {
                    let exit = exit(end);
                    let [stdout, stderr] = [stdout, stderr].map(|bytes| encode_output(&bytes, encoding));
                    let sandbox = self.sandbox.clone();
                    let is_long = stdout.len() + stderr.len() > SOCKET_BUFFER;
                    let result = Json(Completed { sandbox, exit, stdout, stderr, truncated });
                    if !is_long {
                        return Ok(result.into_response());
                    }
                    let undelivered = Undelivered::default();
                    undelivered.hold(self);
                    return Ok(
                        ([(header::CONNECTION, "close")], Extension(undelivered), result).into_response()
                    );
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
    fn stream(self, stdin_offset: u64, via_gateway: bool) -> Response {
        let started = Started {
            sandbox: self.sandbox.clone(),
            command: self.execution.id(),
            stdin_offset,
            output_offset: self.offset,
        };
        let undelivered = Undelivered::default();
        let leaving = Leaving { attachment: Some(self), undelivered: undelivered.clone(), via_gateway };
        let rest = futures_util::stream::unfold(Some(leaving), async |state| {
            let mut state = state?;
            let attachment = state.attachment.as_mut()?;
            let stopping = attachment.stopping.clone();
            let last = match attachment.next(stopping.begun()).await? {
                Ok(Step::Output(Stream::Stdout, chunk)) => {
                    return Some((stream::encode(stream::STDOUT, &chunk), Some(state)));
                }
                Ok(Step::Output(Stream::Stderr, chunk)) => {
                    return Some((stream::encode(stream::STDERR, &chunk), Some(state)));
                }
                Ok(Step::Ended(end)) => json_frame(stream::EXIT, &exit(end)),
                Err(error) => json_frame(stream::ERROR, &flatten(&error)),
            };
            // A slow client has yet to get the end of the output, and may need to resume.
            state.undelivered.hold(state.attachment.take());
            Some((last, None))
        });
        let body = futures_util::stream::iter([json_frame(stream::STARTED, &started)]).chain(rest);
        let body = axum::body::Body::from_stream(body.map(Ok::<_, Infallible>));
        (
            [(header::CONTENT_TYPE, stream::MEDIA_TYPE), (header::CONNECTION, "close")],
            Extension(undelivered),
            body,
        )
            .into_response()
    }
}

/// Once the daemon is stopping, the end of a stream no longer ends its command.
struct Leaving {
    attachment: Option<Attachment>,
    undelivered: Undelivered,
    via_gateway: bool,
}

impl Drop for Leaving {
    fn drop(&mut self) {
        let Some(mut attachment) = self.attachment.take() else { return };
        if attachment.stopping.has_begun() {
            std::mem::forget(attachment);
        } else if self.via_gateway && attachment.execution.owned().is_some() {
            attachment.afterwards = None;
            attachment.stranded.clone().keep(attachment);
        }
    }
}

fn json_frame(kind: u8, value: &impl Serialize) -> Vec<u8> {
    stream::encode(kind, &serde_json::to_vec(value).expect("our bodies are plain data"))
}
