//! Commands that outlive their clients.

use crate::http::extract::{Body, Path, Query};
use crate::http::{Answer, SharedCore};
use axum::Json;
use axum::http::StatusCode;
use brood_api::{Command, CommandInfo, CommandLog, Encoding, Started};
use brood_core::refuse;
use brood_core::sandbox::Handle;
use brood_core::vm::execution::{encode_output, exit};
use brood_wire::command::{Input, Stream};
use brood_wire::worker::{Buffered, Summary};
use serde::Deserialize;

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Resume {
    /// How many bytes of output, of both streams together, the client has had.
    #[serde(default)]
    pub offset: u64,
    #[serde(default)]
    pub encoding: Encoding,
}

pub fn check(command: &Command) -> Answer<()> {
    if command.input.is_some() {
        refuse!(BadRequest, "a background command takes no `input`; set `stdin`, and use the stdin route");
    }
    Ok(())
}

pub fn started(sandbox: &Handle, command: u64) -> (StatusCode, Json<Started>) {
    let started = Started { sandbox: sandbox.describe(), command, stdin_offset: 0, output_offset: 0 };
    (StatusCode::CREATED, Json(started))
}

/// Start a command in the background
#[utoipa::path(post, path = "/v1/sandboxes/{id}/commands", operation_id = "start_command", params(("id" = String, Path)),
    request_body = Command,
    responses((status = 201, description = "It is on its way. A failure to start shows as its exit", body = Started)))]
pub async fn start(
    core: SharedCore,
    Path(id): Path<String>,
    Body(command, _): Body<Command>,
) -> Answer<(StatusCode, Json<Started>)> {
    check(&command)?;
    let sandbox = core.sandbox(&id)?;
    let worker = sandbox.awake().await?;
    let spec = sandbox.defaults().await?.resolve(&command, false)?;
    let worker = sandbox.before_change(worker, || command.argv.join(" ")).await?;
    Ok(started(&sandbox, worker.start_in_background(spec).await?))
}

/// List a sandbox's commands
#[utoipa::path(get, path = "/v1/sandboxes/{id}/commands", operation_id = "list_commands", params(("id" = String, Path)),
    responses((status = 200, description = "Oldest first", body = [CommandInfo])))]
pub async fn list(core: SharedCore, Path(id): Path<String>) -> Answer<Json<Vec<CommandInfo>>> {
    let describe = |Summary { command, argv, background, pid, tty, stdin, output, end, .. }| CommandInfo {
        command,
        argv,
        background,
        pid,
        tty,
        stdin,
        output_bytes: output.end,
        exit: end.map(exit),
    };
    let worker = core.sandbox(&id)?.awake().await?;
    Ok(Json(worker.commands().await?.into_iter().map(describe).collect()))
}

/// Read what a background command has written so far
#[utoipa::path(get, path = "/v1/sandboxes/{id}/commands/{command}/log", operation_id = "get_command_log",
    params(("id" = String, Path), ("command" = u64, Path), Resume),
    responses((status = 200, description = "Up to its last 1.25 MiB", body = CommandLog)))]
pub async fn log(
    core: SharedCore,
    Path((id, command)): Path<(String, u64)>,
    Query(Resume { offset, encoding }): Query<Resume>,
) -> Answer<Json<CommandLog>> {
    let worker = core.sandbox(&id)?.awake().await?;
    let Buffered { offset, chunks, end } = worker.read(command, offset, None).await?;
    let text_of = |wanted: Stream| {
        let ours = chunks.iter().filter(|(stream, _)| *stream == wanted);
        encode_output(&ours.map(|(_, chunk)| &chunk[..]).collect::<Vec<_>>().concat(), encoding)
    };
    let stdout = text_of(Stream::Stdout);
    let stderr = text_of(Stream::Stderr);
    let next_offset = offset + chunks.iter().map(|(_, chunk)| chunk.len() as u64).sum::<u64>();
    Ok(Json(CommandLog { stdout, stderr, offset, next_offset, exit: end.map(exit) }))
}

/// Forget a background command, and kill it with all that it started if it runs
#[utoipa::path(delete, path = "/v1/sandboxes/{id}/commands/{command}", operation_id = "delete_command",
    params(("id" = String, Path), ("command" = u64, Path)), responses((status = 204, description = "It is forgotten")))]
pub async fn remove(core: SharedCore, Path((id, command)): Path<(String, u64)>) -> Answer<StatusCode> {
    core.sandbox(&id)?.awake().await?.steer(command, Input::Abandon).await?;
    Ok(StatusCode::NO_CONTENT)
}
