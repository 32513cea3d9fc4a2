//! The routes that start, resume, feed and signal commands.

use super::answer::{Attachment, Format};
use super::extract::{Body, Path, Query, chunks};
use super::{Answer, Shared};
use crate::commands::{Execution, decode_input};
use crate::defaults::run_argv;
use crate::error::refuse;

use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use brood_proto::api::{Command, Completed, Encoding, Run, Signal};
use brood_proto::command::Input;
use futures_util::StreamExt;
use serde::Deserialize;

/// Create a sandbox, run a command in it, and delete it
#[utoipa::path(post, path = "/v1/run", request_body = Run, responses((status = 200,
    description = "The command's result, whatever its exit status",
    content((Completed = "application/json"), ("application/vnd.brood.stream")))))]
pub async fn run(daemon: Shared, headers: HeaderMap, Body(request, arrival): Body<Run>) -> Answer<Response> {
    let Run { mut sandbox, mut command, entrypoint, keep } = request;
    let template = daemon.declared.template_for(&mut sandbox).await?;
    command.argv = run_argv(&template.spec.config, entrypoint, command.argv);
    // All that can be refused is refused before a VM is spent on it.
    let spec = template.defaults.with_env(&sandbox.env).resolve(&command, true)?;
    let (format, input) = (Format::choose(&headers, &command)?, decode_input(&command)?);
    let created = daemon.sandboxes.create(template, &sandbox, keep, arrival).await?;
    let execution = Execution::start(created.line.clone(), spec, input).await?;
    Attachment::new(&daemon, created.record.clone(), execution, created).answer(format, 0).await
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
    Attachment::new(&daemon, daemon.sandboxes.get(&id)?, execution, ()).answer(format, 0).await
}

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Resume {
    /// How many bytes of output, of both streams together, the client has had.
    #[serde(default)]
    offset: u64,
    #[serde(default)]
    encoding: Encoding,
}

/// Resume a command whose request was cut off by a restart of the daemon
#[utoipa::path(get, path = "/v1/sandboxes/{id}/commands/{command}/output",
    params(("id" = String, Path), ("command" = u64, Path), Resume),
    responses((status = 200, description = "As for exec, from the offset on",
    content((Completed = "application/json"), ("application/vnd.brood.stream")))))]
pub async fn resume(
    daemon: Shared,
    Path((id, command)): Path<(String, u64)>,
    headers: HeaderMap,
    Query(Resume { offset, encoding }): Query<Resume>,
) -> Answer<Response> {
    let format = Format::choose(&headers, &Command { encoding, ..Command::default() })?;
    let (execution, stdin_offset) = Execution::resume(&daemon.sandboxes.line(&id)?, command, offset).await?;
    let run = daemon.sandboxes.resume_run(&id, command).await?;
    let mut attachment = Attachment::new(&daemon, daemon.sandboxes.get(&id)?, execution, run);
    attachment.offset = offset;
    attachment.answer(format, stdin_offset).await
}

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Position {
    /// Where in standard input the body begins. Bytes that the command has had are then skipped.
    offset: Option<u64>,
}

/// Stream a command's standard input, which is closed when the body ends
#[utoipa::path(post, path = "/v1/sandboxes/{id}/commands/{command}/stdin",
    params(("id" = String, Path), ("command" = u64, Path), Position),
    request_body(description = "Bytes, without limit", content(("application/octet-stream"))),
    responses((status = 204, description = "All of it was passed on")))]
pub async fn stdin(
    daemon: Shared,
    Path((id, command)): Path<(String, u64)>,
    Query(Position { mut offset }): Query<Position>,
    body: axum::body::Body,
) -> Answer<StatusCode> {
    let (line, mut body) = (daemon.sandboxes.line(&id)?, chunks(body));
    let feed = async {
        while let Some(chunk) = body.next().await.transpose()? {
            line.write_stdin(command, offset, &chunk).await?;
            offset = offset.map(|at| at + chunk.len() as u64);
        }
        line.input(command, Input::CloseStdin)
    };
    tokio::select! {
        fed = feed => fed?,
        () = daemon.stopping.begun() => refuse!(Restarting, "resume the command, and go on from its stdin_offset"),
    }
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
