//! The routes that start, resume, feed and signal commands.

use super::answer::Format;
use super::attachment::Attachment;
use super::background::{self, Resume};
use super::stranded::Stranded;
use crate::http::extract::{Body, KeyHeader, Path, Query, ViaGateway, chunks};
use crate::http::{Answer, SharedCore, Who, gateway};
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use brood_api::{Command, Completed, ErrorCode, Run, Signal, Started, TerminalSize};
use brood_core::sandbox::create::{self, Created, Order};
use brood_core::sandbox::{Handle, RunGuard, Status};
use brood_core::state::defaults::run_argv;
use brood_core::state::record::Purpose;
use brood_core::vm::Following;
use brood_core::vm::execution::{Execution, decode_input};
use brood_core::{Core, Error, Result, refuse};
use brood_wire::command::{Input, Spec};
use futures_util::StreamExt;
use serde::Deserialize;
use std::sync::Arc;

/// Create a sandbox, run a command in it, and delete it
#[utoipa::path(post, path = "/v1/run", params(KeyHeader), request_body = Run, responses((status = 200,
    description = "The command's result, whatever its exit status",
    content((Completed = "application/json"), ("application/vnd.brood.stream"))),
    (status = 201, description = "It has started in the background", body = Started)))]
pub async fn run(
    State(core): SharedCore,
    stranded: State<Stranded>,
    caller: Who,
    headers: HeaderMap,
    via: ViaGateway,
    Body(request, arrival): Body<Run>,
) -> Answer<Response> {
    let key = KeyHeader::read(&caller, &headers, &request)?;
    let Run { sandbox, mut command, entrypoint, keep, background } = request;
    let purpose = if keep || background { Purpose::Kept } else { Purpose::Run };
    gateway::check_create(&core, &caller, &headers, &sandbox, key.as_ref())?;
    let order = create::order(&core.sandboxes, &caller, sandbox, purpose, key, arrival).await?;
    command.argv = run_argv(&order.template.spec.config, entrypoint, command.argv);
    // All that can be refused is refused before a VM is spent on it.
    let spec = order.defaults.resolve(&command, true)?;
    if background {
        background::check(&command)?;
        return Box::pin(run_in_background(&core, order, spec)).await;
    }
    let format = Format::choose(&headers, via, &stranded, &command)?;
    let input = decode_input(&command)?;
    let (created, started) = create::create_for(&core.sandboxes, order, Some(&spec)).await?;
    let (sandbox, run, after_reply) = match created {
        Created::New(sandbox, after_reply) => {
            let run = RunGuard::for_new(&sandbox);
            (sandbox, run, Some(after_reply))
        }
        Created::Before(sandbox) => {
            if let Some(command) = first_command(&sandbox).await? {
                let joined = async { format.answer(join(core, &sandbox, command, 0, input).await?).await };
                return Box::pin(joined).await.map_err(|_| key_in_use(&sandbox).into());
            }
            let run = RunGuard::for_orphan(&sandbox);
            (sandbox, run, None)
        }
    };
    let as_created = sandbox.sandbox();
    let worker = sandbox.before_change(sandbox.worker()?, || spec.argv.join(" ")).await?;
    let execution = match started {
        Some(running) => Execution::just_started(worker, running, spec.timeout_ms, input),
        None => Execution::start(worker, spec, input).await?,
    };
    let mut attachment = Attachment::new(core, as_created, execution);
    attachment.run = run;
    attachment.after_reply = after_reply;
    format.answer(attachment).await
}

async fn run_in_background(core: &Core, order: Order, spec: Spec) -> Answer<Response> {
    let (sandbox, started) = match create::create(&core.sandboxes, order).await? {
        Created::New(sandbox, _) => (sandbox, None),
        Created::Before(sandbox) => {
            let started = first_command(&sandbox).await?;
            (sandbox, started)
        }
    };
    let command = match started {
        Some(command) => command,
        None => {
            let worker = sandbox.before_change(sandbox.worker()?, || spec.argv.join(" ")).await?;
            worker.start_in_background(spec).await?
        }
    };
    Ok(background::started(&sandbox, command).into_response())
}

fn key_in_use(sandbox: &Handle) -> Error {
    let state = match sandbox.sandbox().status {
        Status::Ended(ended) => format!("which has ended: {}", ended.reason),
        _ => "whose command has another client or has ended".into(),
    };
    let id = sandbox.id();
    Error::new(
        ErrorCode::KeyInUse,
        format!("the idempotency key has already run in the sandbox {id}, {state}"),
    )
}

/// Finds the command of a run that was sent again, because its daemon died before answering. Returns `None` if that
/// command never started.
async fn first_command(sandbox: &Handle) -> Result<Option<u64>> {
    let worker = sandbox.worker().map_err(|_| key_in_use(sandbox))?;
    // A worker greeted this daemon with a lease only if an earlier one leased it.
    let first = worker.hello().await?.leased_at.ok_or_else(|| key_in_use(sandbox))?;
    Ok((worker.next_command() > first).then_some(first))
}

/// Takes over a command of an earlier daemon, and with it the sandbox if that was made for it.
async fn join(
    core: Arc<Core>,
    sandbox: &Handle,
    command: u64,
    output_offset: u64,
    input: Option<Vec<u8>>,
) -> Result<Attachment> {
    let worker = sandbox.worker()?;
    let (execution, stdin_offset) = Execution::resume(worker.clone(), command, output_offset, input).await?;
    let mut attachment = Attachment::new(core, sandbox.sandbox(), execution);
    attachment.output_offset = output_offset;
    attachment.stdin_offset = stdin_offset;
    if worker.hello().await?.leased_at == Some(command) {
        attachment.run = RunGuard::for_orphan(sandbox);
    }
    Ok(attachment)
}

/// Run a command in a sandbox
#[utoipa::path(post, path = "/v1/sandboxes/{id}/exec", params(("id" = String, Path)), request_body = Command,
    responses((status = 200, description = "The command's result, whatever its exit status",
    content((Completed = "application/json"), ("application/vnd.brood.stream")))))]
pub async fn exec(
    State(core): SharedCore,
    stranded: State<Stranded>,
    Path(id): Path<String>,
    headers: HeaderMap,
    via: ViaGateway,
    Body(command, _): Body<Command>,
) -> Answer<Response> {
    let format = Format::choose(&headers, via, &stranded, &command)?;
    let input = decode_input(&command)?;
    let sandbox = core.sandbox(&id)?;
    let worker = sandbox.awake().await?;
    let spec = sandbox.defaults().await?.resolve(&command, false)?;
    let worker = sandbox.before_change(worker, || command.argv.join(" ")).await?;
    let execution = Execution::start(worker, spec, input).await?;
    format.answer(Attachment::new(core, sandbox.sandbox(), execution)).await
}

/// Follow a background command, or resume one whose request was cut off by a restart of the daemon
#[utoipa::path(get, path = "/v1/sandboxes/{id}/commands/{command}/output",
    params(("id" = String, Path), ("command" = u64, Path), Resume),
    responses((status = 200, description = "As for exec, from the offset on",
    content((Completed = "application/json"), ("application/vnd.brood.stream")))))]
pub async fn resume(
    State(core): SharedCore,
    stranded: State<Stranded>,
    Path((id, command)): Path<(String, u64)>,
    headers: HeaderMap,
    via: ViaGateway,
    Query(Resume { offset, encoding }): Query<Resume>,
) -> Answer<Response> {
    let format = Format::choose(&headers, via, &stranded, &Command { encoding, ..Command::default() })?;
    if let Some(mut attachment) = stranded.take(&id, command).await {
        attachment.rewind(offset).await?;
        return format.answer(attachment).await;
    }
    let sandbox = core.sandbox(&id)?;
    let worker = sandbox.awake().await?;
    let commands = worker.commands().await?;
    let Some(summary) = commands.iter().find(|summary| summary.command == command && summary.background)
    else {
        return format.answer(join(core, &sandbox, command, offset, None).await?).await;
    };
    let (following, output_offset) = Following::begin(worker, summary, offset).await?;
    let mut attachment = Attachment::new(core, sandbox.sandbox(), Execution::follow(following));
    attachment.output_offset = output_offset;
    attachment.stdin_offset = summary.stdin_offset;
    format.answer(attachment).await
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
    core: SharedCore,
    Path((id, command)): Path<(String, u64)>,
    Query(Position { mut offset, close }): Query<Position>,
    body: axum::body::Body,
) -> Answer<StatusCode> {
    let worker = core.sandbox(&id)?.awake().await?;
    let mut body = chunks(body);
    let feed = async {
        while let Some(chunk) = body.next().await.transpose()? {
            worker.write_stdin(command, offset, &chunk).await?;
            offset = offset.map(|at| at.saturating_add(chunk.len() as u64));
        }
        if close == Some(false) { Ok(()) } else { worker.steer(command, Input::CloseStdin).await }
    };
    tokio::select! {
        fed = feed => fed?,
        () = core.host.stopping.begun() => refuse!(Restarting, "resume the command, and go on from its stdin_offset"),
    }
    Ok(StatusCode::NO_CONTENT)
}

/// Signal a command's first process, or with 9 kill all that it started
#[utoipa::path(post, path = "/v1/sandboxes/{id}/commands/{command}/signal",
    params(("id" = String, Path), ("command" = u64, Path)), request_body = Signal,
    responses((status = 204, description = "The signal is on its way")))]
pub async fn signal(
    core: SharedCore,
    Path((id, command)): Path<(String, u64)>,
    Body(Signal { signal }, _): Body<Signal>,
) -> Answer<StatusCode> {
    if !(1..=64).contains(&signal) {
        refuse!(BadRequest, "the signal is {signal}, and must be 1 to 64");
    }
    core.sandbox(&id)?.awake().await?.steer(command, Input::Signal(signal)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Resize a command's terminal
#[utoipa::path(post, path = "/v1/sandboxes/{id}/commands/{command}/resize",
    params(("id" = String, Path), ("command" = u64, Path)), request_body = TerminalSize,
    responses((status = 204, description = "The size is on its way. A command with no terminal ignores it")))]
pub async fn resize(
    core: SharedCore,
    Path((id, command)): Path<(String, u64)>,
    Body(size, _): Body<TerminalSize>,
) -> Answer<StatusCode> {
    core.sandbox(&id)?.awake().await?.steer(command, Input::Resize(size.into())).await?;
    Ok(StatusCode::NO_CONTENT)
}
