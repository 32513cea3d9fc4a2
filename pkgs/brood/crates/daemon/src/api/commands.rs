//! The routes that start, resume, feed and signal commands.

use super::answer::{Attachment, Format};
use super::extract::{Body, KeyHeader, Path, Query, chunks};
use super::{Answer, Shared};
use crate::commands::{Execution, decode_input};
use crate::daemon::Daemon;
use crate::defaults::run_argv;
use crate::error::{coded, refuse};
use crate::label::Purpose;
use crate::sandboxes::Created;

use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use brood_proto::api::{Command, Completed, Encoding, ErrorCode, Run, Sandbox, Signal};
use brood_proto::command::Input;
use futures_util::StreamExt;
use serde::Deserialize;

/// Create a sandbox, run a command in it, and delete it
#[utoipa::path(post, path = "/v1/run", params(KeyHeader), request_body = Run, responses((status = 200,
    description = "The command's result, whatever its exit status",
    content((Completed = "application/json"), ("application/vnd.brood.stream")))))]
pub async fn run(daemon: Shared, headers: HeaderMap, Body(request, arrival): Body<Run>) -> Answer<Response> {
    let key = KeyHeader::read(&headers, &request)?;
    let Run { sandbox, mut command, entrypoint, keep } = request;
    let order =
        daemon.declared.order(sandbox, if keep { Purpose::Kept } else { Purpose::Run }, key, arrival).await?;
    command.argv = run_argv(&order.template.spec.config, entrypoint, command.argv);
    // All that can be refused is refused before a VM is spent on it.
    let spec = order.template.defaults.with_env(&order.request.env).resolve(&command, true)?;
    let (format, input) = (Format::choose(&headers, &command)?, decode_input(&command)?);
    let (sandbox, afterwards) = match daemon.sandboxes.create(order).await? {
        Created::New(sandbox, afterwards) => (sandbox, Some(afterwards)),
        Created::Before(sandbox) => match first_command(&daemon, &sandbox).await? {
            None => (sandbox, None),
            Some(command) => {
                let joined = join(&daemon, &sandbox.id, command, 0, input, format).await;
                return joined.map_err(|_| key_in_use(&sandbox).into());
            }
        },
    };
    let run = daemon.sandboxes.claim_run(&sandbox.id, afterwards.is_some());
    let execution = Execution::start(daemon.sandboxes.line(&sandbox.id)?, spec, input).await?;
    let mut attachment = Attachment::new(&daemon, sandbox, execution);
    (attachment.run, attachment.afterwards) = (run, afterwards);
    attachment.answer(format, 0).await
}

fn key_in_use(Sandbox { id, end_reason, .. }: &Sandbox) -> anyhow::Error {
    let state = end_reason.as_ref().map_or("whose command has another client or has ended".into(), |why| {
        format!("which has ended: {why}")
    });
    coded(ErrorCode::KeyInUse, format!("the idempotency key has already run in the sandbox {id}, {state}"))
}

/// A run can be sent again when its daemon died before answering. `None` if its command never started.
async fn first_command(daemon: &Daemon, sandbox: &Sandbox) -> anyhow::Result<Option<u64>> {
    let line = daemon.sandboxes.line(&sandbox.id).map_err(|_| key_in_use(sandbox))?;
    // A worker greeted this daemon with a lease only if an earlier one leased it.
    let first = line.hello().await?.leased_at.ok_or_else(|| key_in_use(sandbox))?;
    Ok((line.next_command() > first).then_some(first))
}

/// Takes over a command of an earlier daemon, and with it the sandbox if that was made for it.
async fn join(
    daemon: &Daemon,
    id: &str,
    command: u64,
    offset: u64,
    input: Option<Vec<u8>>,
    format: Format,
) -> Answer<Response> {
    let line = daemon.sandboxes.line(id)?;
    let (execution, stdin_offset) = Execution::resume(line.clone(), command, offset, input).await?;
    let mut attachment = Attachment::new(daemon, daemon.sandboxes.get(id)?, execution);
    attachment.offset = offset;
    if line.hello().await?.leased_at == Some(command) {
        attachment.run = daemon.sandboxes.claim_run(id, false);
    }
    attachment.answer(format, stdin_offset).await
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
    Attachment::new(&daemon, daemon.sandboxes.get(&id)?, execution).answer(format, 0).await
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
    join(&daemon, &id, command, offset, None, format).await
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
