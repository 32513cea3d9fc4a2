//! The routes that start, resume, feed and signal commands.

use super::answer::{Attachment, Format};
use super::extract::{Body, KeyHeader, Path, Query, ViaGateway, chunks};
use super::{Answer, Shared, Who, background};
use crate::commands::{Execution, decode_input};
use crate::create::Created;
use crate::daemon::Daemon;
use crate::defaults::run_argv;
use crate::error::{coded, refuse};
use crate::label::Purpose;
use crate::worker::Following;

use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use brood_api::{Command, Completed, Encoding, ErrorCode, Run, Sandbox, Signal, Started, TerminalSize};
use brood_wire::command::Input;
use futures_util::StreamExt;
use serde::Deserialize;

/// Create a sandbox, run a command in it, and delete it
#[utoipa::path(post, path = "/v1/run", params(KeyHeader), request_body = Run, responses((status = 200,
    description = "The command's result, whatever its exit status",
    content((Completed = "application/json"), ("application/vnd.brood.stream"))),
    (status = 201, description = "It has started in the background", body = Started)))]
pub async fn run(
    daemon: Shared,
    caller: Who,
    headers: HeaderMap,
    via: ViaGateway,
    Body(request, arrival): Body<Run>,
) -> Answer<Response> {
    let key = KeyHeader::read(&caller, &headers, &request)?;
    let Run { sandbox, mut command, entrypoint, keep, background } = request;
    let purpose = if keep || background { Purpose::Kept } else { Purpose::Run };
    crate::fleet::check_create(&daemon, &caller, &headers, &sandbox, key.as_ref())?;
    let order = daemon.order(&caller, sandbox, purpose, key, arrival).await?;
    command.argv = run_argv(&order.template.spec.config, entrypoint, command.argv);
    // All that can be refused is refused before a VM is spent on it.
    let spec = order.template.defaults.with_env(&order.request.env).resolve(&command, true)?;
    if background {
        background::check(&command)?;
        let (sandbox, started) = match daemon.create(order).await? {
            Created::New(sandbox, _) => (sandbox, None),
            Created::Before(sandbox) => (sandbox.clone(), first_command(&daemon, &sandbox).await?),
        };
        let command = match started {
            Some(command) => command,
            None => daemon.sandboxes.line(&sandbox.id)?.start_in_background(spec).await?,
        };
        return Ok(background::started(sandbox, command).into_response());
    }
    let (format, input) = (Format::choose(&headers, via, &command)?, decode_input(&command)?);
    let (sandbox, afterwards) = match daemon.create(order).await? {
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
    via: ViaGateway,
    Body(command, _): Body<Command>,
) -> Answer<Response> {
    let (format, input, line) =
        (Format::choose(&headers, via, &command)?, decode_input(&command)?, daemon.awake(&id).await?);
    let spec = daemon.sandboxes.defaults(&id).await?.resolve(&command, false)?;
    let execution = Execution::start(line, spec, input).await?;
    Attachment::new(&daemon, daemon.sandboxes.get(&id)?, execution).answer(format, 0).await
}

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

/// Follow a background command, or resume one whose request was cut off by a restart of the daemon
#[utoipa::path(get, path = "/v1/sandboxes/{id}/commands/{command}/output",
    params(("id" = String, Path), ("command" = u64, Path), Resume),
    responses((status = 200, description = "As for exec, from the offset on",
    content((Completed = "application/json"), ("application/vnd.brood.stream")))))]
pub async fn resume(
    daemon: Shared,
    Path((id, command)): Path<(String, u64)>,
    headers: HeaderMap,
    via: ViaGateway,
    Query(Resume { offset, encoding }): Query<Resume>,
) -> Answer<Response> {
    let format = Format::choose(&headers, via, &Command { encoding, ..Command::default() })?;
    if let Some(attachment) = daemon.stranded.take(&id, command).await {
        return attachment.answer_from(offset, format).await;
    }
    let line = daemon.awake(&id).await?;
    let Some(summary) = line.commands().await?.into_iter().find(|it| it.command == command && it.background)
    else {
        return join(&daemon, &id, command, offset, None, format).await;
    };
    let (following, offset) = Following::begin(line, &summary, offset).await?;
    let mut attachment = Attachment::new(&daemon, daemon.sandboxes.get(&id)?, Execution::follow(following));
    attachment.offset = offset;
    attachment.answer(format, summary.stdin_offset).await
}

#[derive(Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct Position {
    /// Where in standard input the body begins. Bytes that the command has had are then skipped.
    offset: Option<u64>,
    /// Whether the end of the body closes standard input, as it does by default.
    close: Option<bool>,
}

/// Stream a command's standard input, which is closed when the body ends
#[utoipa::path(post, path = "/v1/sandboxes/{id}/commands/{command}/stdin",
    params(("id" = String, Path), ("command" = u64, Path), Position),
    request_body(description = "Bytes, without limit", content(("application/octet-stream"))),
    responses((status = 204, description = "All of it was passed on")))]
pub async fn stdin(
    daemon: Shared,
    Path((id, command)): Path<(String, u64)>,
    Query(Position { mut offset, close }): Query<Position>,
    body: axum::body::Body,
) -> Answer<StatusCode> {
    let (line, mut body) = (daemon.awake(&id).await?, chunks(body));
    let feed = async {
        while let Some(chunk) = body.next().await.transpose()? {
            line.write_stdin(command, offset, &chunk).await?;
            offset = offset.map(|at| at.saturating_add(chunk.len() as u64));
        }
        if close == Some(false) { Ok(()) } else { line.steer(command, Input::CloseStdin).await }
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
    daemon.awake(&id).await?.steer(command, Input::Signal(signal)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Resize a command's terminal
#[utoipa::path(post, path = "/v1/sandboxes/{id}/commands/{command}/resize",
    params(("id" = String, Path), ("command" = u64, Path)), request_body = TerminalSize,
    responses((status = 204, description = "The size is on its way. A command with no terminal ignores it")))]
pub async fn resize(
    daemon: Shared,
    Path((id, command)): Path<(String, u64)>,
    Body(size, _): Body<TerminalSize>,
) -> Answer<StatusCode> {
    daemon.awake(&id).await?.steer(command, Input::Resize(size.into())).await?;
    Ok(StatusCode::NO_CONTENT)
}
