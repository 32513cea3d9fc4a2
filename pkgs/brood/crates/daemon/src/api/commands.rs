//! Running commands. The answer is one JSON object, or a stream of frames if the client accepts it.
//!
//! The answer owns the command, and for `run` the sandbox too. So when the client hangs up, both die.

use super::extract::{Body, Path, chunks};
use super::{Answer, Shared};
use crate::commands::{Execution, Step, decode_input, encode_output};
use crate::defaults::run_argv;
use crate::error::{flatten, refuse};
use crate::sandboxes::Created;
use axum::Json;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use brood_proto::api::{Command, Completed, Encoding, Run, Sandbox, Signal, Started};
use brood_proto::command::{Input, Stream};
use brood_proto::stream;
use futures_util::StreamExt;
use serde::Serialize;
use std::convert::Infallible;

/// For each of stdout and stderr in a JSON answer.
const MAX_COLLECTED: usize = 4 << 20;

enum Format {
    Json(Encoding),
    Frames,
}

impl Format {
    fn choose(headers: &HeaderMap, command: &Command) -> Answer<Self> {
        let accepted = headers.get_all(header::ACCEPT).iter().filter_map(|value| value.to_str().ok());
        match accepted.into_iter().any(|value| value.contains(stream::MEDIA_TYPE)) {
            true => Ok(Self::Frames),
            false if command.stdin => {
                refuse!(BadRequest, "`stdin` needs `Accept: {}`; or give `input`", stream::MEDIA_TYPE)
            }
            false => Ok(Self::Json(command.encoding)),
        }
    }

    async fn answer(
        self,
        sandbox: Sandbox,
        execution: Execution,
        created: Option<Created>,
    ) -> Answer<Response> {
        match self {
            Self::Frames => Ok(frames(sandbox, execution, created)),
            Self::Json(encoding) => Ok(Json(collect(sandbox, execution, encoding).await?).into_response()),
        }
    }
}

/// Create a sandbox, run a command in it, and delete it
#[utoipa::path(post, path = "/v1/run", request_body = Run, responses((status = 200,
    description = "The command's result, whatever its exit status",
    content((Completed = "application/json"), ("application/vnd.brood.stream")))))]
pub async fn run(daemon: Shared, headers: HeaderMap, Body(request, arrival): Body<Run>) -> Answer<Response> {
    let Run { sandbox, mut command, entrypoint, keep } = request;
    let template = daemon.templates.get(&sandbox.template)?.template;
    command.argv = run_argv(&template.spec.config, entrypoint, command.argv);
    // All that can be refused is refused before a VM is spent on it.
    let spec = template.defaults.with_env(&sandbox.env).resolve(&command, true)?;
    let (format, input) = (Format::choose(&headers, &command)?, decode_input(&command)?);
    let created = daemon.sandboxes.create(template, &sandbox, keep, arrival).await?;
    let execution = Execution::start(created.line.clone(), spec, input).await?;
    format.answer(created.record.clone(), execution, Some(created)).await
}

/// Run a command in a sandbox
#[utoipa::path(post, path = "/v1/sandboxes/{id}/exec", params(("id" = String, Path)), request_body = Command,
    responses((status = 200, description = "The command's result, whatever its exit status",
    content((Completed = "application/json"), ("application/vnd.brood.stream")))))]
pub async fn exec(
    daemon: Shared,
    Path(id): Path<String>,
    headers: HeaderMap,
    Body(command, _): Body<Command>,
) -> Answer<Response> {
    let spec = daemon.sandboxes.defaults(&id).await?.resolve(&command, false)?;
    let (format, input) = (Format::choose(&headers, &command)?, decode_input(&command)?);
    let execution = Execution::start(daemon.sandboxes.line(&id)?, spec, input).await?;
    format.answer(daemon.sandboxes.get(&id)?, execution, None).await
}

/// Stream a command's standard input, which is closed when the body ends
#[utoipa::path(post, path = "/v1/sandboxes/{id}/commands/{command}/stdin",
    params(("id" = String, Path), ("command" = u64, Path)),
    request_body(description = "Bytes, without limit", content(("application/octet-stream"))),
    responses((status = 204, description = "All of it was passed on")))]
pub async fn stdin(
    daemon: Shared,
    Path((id, command)): Path<(String, u64)>,
    body: axum::body::Body,
) -> Answer<StatusCode> {
    let (line, mut body) = (daemon.sandboxes.line(&id)?, chunks(body));
    while let Some(chunk) = body.next().await {
        line.write_stdin(command, &chunk?).await?;
    }
    line.input(command, Input::CloseStdin)?;
    Ok(StatusCode::NO_CONTENT)
}

/// Signal a command's first process, or with 9 kill all that it started
#[utoipa::path(post, path = "/v1/sandboxes/{id}/commands/{command}/signal",
    params(("id" = String, Path), ("command" = u64, Path)), request_body = Signal,
    responses((status = 204, description = "The signal is on its way")))]
pub async fn signal(
    daemon: Shared,
    Path((id, command)): Path<(String, u64)>,
    Body(Signal { signal }, _): Body<Signal>,
) -> Answer<StatusCode> {
    if !(1..=64).contains(&signal) {
        refuse!(BadRequest, "the signal is {signal}, and must be 1 to 64");
    }
    daemon.sandboxes.line(&id)?.input(command, Input::Signal(signal))?;
    Ok(StatusCode::NO_CONTENT)
}

async fn collect(
    sandbox: Sandbox,
    mut execution: Execution,
    encoding: Encoding,
) -> anyhow::Result<Completed> {
    let (mut stdout, mut stderr, mut truncated) = (Vec::new(), Vec::new(), false);
    loop {
        match execution.next().await? {
            Step::Output(stream, chunk) => {
                let kept = if stream == Stream::Stdout { &mut stdout } else { &mut stderr };
                let room = MAX_COLLECTED - kept.len();
                truncated |= chunk.len() > room;
                kept.extend(&chunk[..chunk.len().min(room)]);
            }
            Step::Exit(exit) => {
                let [stdout, stderr] = [stdout, stderr].map(|bytes| encode_output(&bytes, encoding));
                return Ok(Completed { sandbox, exit, stdout, stderr, truncated });
            }
        }
    }
}

fn json_frame(kind: u8, value: &impl Serialize) -> Vec<u8> {
    stream::encode(kind, &serde_json::to_vec(value).expect("our bodies are plain data"))
}

/// The next chunk is taken only when the client's socket has room, which is the back-pressure.
fn frames(sandbox: Sandbox, execution: Execution, created: Option<Created>) -> Response {
    let first = json_frame(stream::STARTED, &Started { sandbox, command: execution.id() });
    let rest = futures_util::stream::unfold(Some((execution, created)), async |state| {
        let (mut execution, created) = state?;
        Some(match execution.next().await {
            Ok(Step::Output(Stream::Stdout, chunk)) => {
                (stream::encode(stream::STDOUT, &chunk), Some((execution, created)))
            }
            Ok(Step::Output(Stream::Stderr, chunk)) => {
                (stream::encode(stream::STDERR, &chunk), Some((execution, created)))
            }
            Ok(Step::Exit(exit)) => (json_frame(stream::EXIT, &exit), None),
            Err(error) => (json_frame(stream::ERROR, &flatten(&error)), None),
        })
    });
    let body = futures_util::stream::iter([first]).chain(rest).map(Ok::<_, Infallible>);
    ([(header::CONTENT_TYPE, stream::MEDIA_TYPE)], axum::body::Body::from_stream(body)).into_response()
}
