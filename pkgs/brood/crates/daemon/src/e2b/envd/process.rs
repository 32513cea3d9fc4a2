//! The calls of `process.Process`. Each process is a background command, which its client knows by its pid in the guest.

use super::connect::{self, Message, Messages};
use super::fault::Fault;
use super::messages::connect::Empty;
use super::messages::process::{
    Config, Data, Exit, InputEvent, ListedProcess, Output, ProcessEvent, ProcessList, ProcessMessage, Pty,
    Resize, Selected, Selector, SendInput, Signal, SignalName, Start,
};
use super::process_log;
use super::visit::{Visit, from_home};
use crate::http::Answer;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::{Extension, Json};
use base64::prelude::{BASE64_STANDARD, Engine};
use brood_api::{Command, Env, TerminalSize};
use brood_core::vm::tasks::not_started;
use brood_core::vm::{CommandEvent, Following, WorkerClient};
use brood_core::{Error, Result, refuse};
use brood_wire::command::{End, Input, Spec, Stream};
use brood_wire::worker::Summary;
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

/// The notes of all commands have to fit one message from the worker.
const MAX_NOTE_BYTES: usize = 8 << 10;
const SIGKILL: u8 = 9;
const SIGTERM: u8 = 15;

/// What a listing shows of a command beside its arguments. The worker keeps it, so that it outlives the daemon.
#[derive(Default, Serialize, Deserialize)]
struct Note {
    envs: Env,
    cwd: Option<String>,
    tag: Option<String>,
}

impl Note {
    fn of(command: &Summary) -> Self {
        command.note.as_ref().and_then(|note| serde_json::from_str(note).ok()).unwrap_or_default()
    }

    /// A note that is too long loses its variables, so that they never keep a command from starting.
    fn encode(mut self) -> Result<String> {
        let mut text = serde_json::to_string(&self)?;
        if text.len() > MAX_NOTE_BYTES {
            self.envs.clear();
            text = serde_json::to_string(&self)?;
        }
        if text.len() > MAX_NOTE_BYTES {
            refuse!(BadRequest, "the tag and the folder are over {MAX_NOTE_BYTES} bytes");
        }
        Ok(text)
    }
}

fn terminal_size(Pty { size }: Pty) -> TerminalSize {
    TerminalSize { rows: size.rows, columns: size.cols }
}

/// Finds the latest command that matches, because a guest reuses pids. This can resume the sandbox.
async fn find(visit: &Visit, selector: &Selector) -> Result<(WorkerClient, Summary)> {
    let worker = visit.core.sandbox(&visit.id)?.awake().await?;
    let found = worker.commands().await?.into_iter().rfind(|command| match selector {
        Selector::Pid(pid) => command.pid == Some(*pid),
        Selector::Tag(tag) => Note::of(command).tag.as_ref() == Some(tag),
    });
    match (found, selector) {
        (Some(command), _) => Ok((worker, command)),
        (None, Selector::Pid(pid)) => refuse!(NotFound, "no command has the pid {pid}"),
        (None, Selector::Tag(tag)) => refuse!(NotFound, "no command has the tag {tag:?}"),
    }
}

async fn steer(visit: &Visit, selector: &Selector, input: Input) -> Answer<Json<Empty>> {
    let (worker, found) = find(visit, selector).await?;
    worker.steer(found.command, input).await?;
    Ok(Json(Empty {}))
}

/// As with envd, the request's timeout is also the command's, even if its client has left by then.
pub async fn start(
    visit: Extension<Visit>,
    headers: HeaderMap,
    Message(request): Message<Start>,
) -> Answer<Response> {
    let Config { cmd, args, envs, cwd } = request.process;
    let is_terminal = request.pty.is_some();
    let command = Command {
        argv: [vec![cmd], args].concat(),
        env: envs,
        user: visit.user.clone(),
        timeout_ms: connect::timeout_ms(&headers),
        stdin: is_terminal || request.stdin.unwrap_or(true),
        tty: request.pty.map(terminal_size),
        ..Command::default()
    };
    let worker = visit.core.sandbox(&visit.id)?.awake().await?;
    let defaults = visit.core.sandbox(&visit.id)?.defaults().await?;
    let mut spec = Spec { login: true, ..defaults.resolve(&command, false)? };
    let template = visit.core.sandbox(&visit.id)?.profile().template.split('@').next().map(String::from);
    let e2b_variables = [
        ("E2B_SANDBOX".into(), "true".into()),
        ("E2B_SANDBOX_ID".into(), visit.id.clone()),
        ("E2B_TEMPLATE_ID".into(), template.unwrap_or_default()),
    ];
    spec.env.splice(..0, e2b_variables);
    let folder = cwd.as_deref().filter(|cwd| !cwd.is_empty()).map(from_home).transpose()?;
    // A command starts in its user's home when neither the request nor the template names a folder.
    if folder.is_some() || defaults.origin.config.working_dir.is_empty() {
        spec.workdir = folder.unwrap_or_default();
        spec.create_workdir = false;
    }
    let note = Note { envs: command.env, cwd, tag: request.tag }.encode()?;
    let worker = visit.core.sandbox(&visit.id)?.before_change(worker, || command.argv.join(" ")).await?;
    let (following, pid) = Following::start(worker, spec, note).await?;
    process_log::note_start(&visit, &process_log::program_of(&command.argv), pid);
    Ok(follow(&visit, &headers, following, pid, is_terminal))
}

/// Streams a command's output from now on.
pub async fn connect(
    visit: Extension<Visit>,
    headers: HeaderMap,
    Message(request): Message<Selected>,
) -> Answer<Response> {
    let (worker, found) = find(&visit, &request.process).await?;
    let (following, _) = Following::begin(worker, &found, found.output.end).await?;
    Ok(follow(&visit, &headers, following, found.pid, found.tty))
}

/// Answers with a command's pid, then its output, then its end.
fn follow(
    visit: &Visit,
    headers: &HeaderMap,
    following: Following,
    pid: Option<u32>,
    is_terminal: bool,
) -> Response {
    let started = pid.map(|pid| Ok(ProcessEvent::Start { pid }));
    let rest = stream::unfold(Some((following, visit.clone())), move |state| async move {
        let (mut following, visit) = state?;
        Some(match following.next().await {
            Ok(CommandEvent::Output(stream, chunk)) => {
                let base64 = BASE64_STANDARD.encode(chunk);
                let output = match stream {
                    _ if is_terminal => Output::Pty(base64),
                    Stream::Stdout => Output::Stdout(base64),
                    Stream::Stderr => Output::Stderr(base64),
                };
                (Ok(ProcessEvent::Data(output)), Some((following, visit)))
            }
            Ok(CommandEvent::Ended(end)) => {
                if let Some(pid) = pid {
                    process_log::note_end(&visit, pid, &end);
                }
                (describe_end(&visit, end).map(ProcessEvent::End), None)
            }
            Err(error) => (Err(visit.fault(&error)), None),
        })
    });
    let messages = stream::iter(started).chain(rest).map_ok(|event| ProcessMessage { event });
    connect::answer(visit, headers, messages, || ProcessMessage { event: ProcessEvent::Keepalive {} })
}

fn describe_end(visit: &Visit, end: End) -> Result<Exit, Fault> {
    match end {
        End::Exited(code) => Ok(Exit::with_code(code)),
        End::Signalled(SIGKILL) => Ok(Exit::by_signal("killed")),
        End::Signalled(SIGTERM) => Ok(Exit::by_signal("terminated")),
        End::Signalled(number) => Ok(Exit::by_signal(number)),
        End::OutOfMemory => Ok(Exit::by_signal("killed, for lack of memory")),
        End::TimedOut => Err(Fault::timed_out()),
        End::NotStarted(_, why) => Err(visit.fault(&not_started(why))),
    }
}

pub async fn list(visit: Extension<Visit>, _: Message<IgnoredAny>) -> Answer<Json<ProcessList>> {
    let worker = visit.core.sandbox(&visit.id)?.awake().await?;
    let commands = worker.commands().await?;
    let running = commands.iter().filter(|command| command.end.is_none());
    Ok(Json(ProcessList { processes: running.filter_map(describe).collect() }))
}

/// Returns `None` for a command that a client could not name, because it has no pid or no program.
fn describe(command: &Summary) -> Option<ListedProcess> {
    let pid = command.pid?;
    let (program, args) = command.argv.split_first()?;
    let Note { envs, cwd, tag } = Note::of(command);
    Some(ListedProcess { pid, tag, config: Config { cmd: program.clone(), args: args.to_vec(), envs, cwd } })
}

pub async fn resize(visit: Extension<Visit>, Message(request): Message<Resize>) -> Answer<Json<Empty>> {
    steer(&visit, &request.process, Input::Resize(terminal_size(request.pty).into())).await
}

pub async fn signal(visit: Extension<Visit>, Message(request): Message<Signal>) -> Answer<Json<Empty>> {
    let number = match request.signal {
        SignalName::Kill => SIGKILL,
        SignalName::Terminate => SIGTERM,
        SignalName::Other => refuse!(BadRequest, "the signal is neither SIGNAL_SIGKILL nor SIGNAL_SIGTERM"),
    };
    steer(&visit, &request.process, Input::Signal(number.into())).await
}

pub async fn close_stdin(
    visit: Extension<Visit>,
    Message(request): Message<Selected>,
) -> Answer<Json<Empty>> {
    steer(&visit, &request.process, Input::CloseStdin).await
}

async fn feed(worker: &WorkerClient, command: &Summary, input: Data) -> Result<()> {
    if !command.stdin {
        refuse!(BadRequest, "the command was started without standard input; set `stdin`");
    }
    let bytes = BASE64_STANDARD
        .decode(input.base64)
        .map_err(|error| Error::bad_request(format!("the input: {error}")))?;
    worker.write_stdin(command.command, None, &bytes).await
}

pub async fn send_input(
    visit: Extension<Visit>,
    Message(request): Message<SendInput>,
) -> Answer<Json<Empty>> {
    let (worker, command) = find(&visit, &request.process).await?;
    feed(&worker, &command, request.input).await?;
    Ok(Json(Empty {}))
}

pub async fn stream_input(visit: Extension<Visit>, mut messages: Messages) -> Answer<Response> {
    let mut selected = None;
    while let Some(event) = messages.next().await? {
        match event {
            InputEvent::Start(start) => selected = Some(find(&visit, &start.process).await?),
            InputEvent::Data { input } => {
                let Some((worker, command)) = &selected else {
                    refuse!(BadRequest, "the input comes before its process is named");
                };
                feed(worker, command, input).await?;
            }
            InputEvent::Keepalive {} => {}
        }
    }
    Ok(connect::empty_answer())
}
