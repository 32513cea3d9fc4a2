//! `process.Process`. Each is a background command, which its client knows by its pid in the guest.

use super::connect::{self, Message, Messages};
use super::fault::Fault;
use super::{Visit, from_home};
use crate::api::Answer;
use crate::error::{bad_request, coded, refuse};
use crate::worker::{Following, Line, Progress};
use anyhow::Result;
use axum::http::HeaderMap;
use axum::response::Response;
use axum::{Extension, Json};
use base64::prelude::{BASE64_STANDARD, Engine};
use brood_api::{Command, Env, ErrorCode, TerminalSize};
use brood_wire::command::{End, Input, Spec, Stream};
use brood_wire::worker::Summary;
use futures_util::{StreamExt, stream};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// The notes of all commands have to fit one message from the worker.
const MAX_NOTE_BYTES: usize = 8 << 10;

#[derive(Deserialize)]
pub struct Start {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: Env,
    cwd: Option<String>,
}

#[derive(Deserialize)]
struct Pty {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    cols: u16,
    rows: u16,
}

impl From<Pty> for TerminalSize {
    fn from(Pty { size }: Pty) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}

/// What the worker keeps for a listing, beside the arguments.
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

    /// A long one loses its variables.
    fn encode(self) -> Result<String> {
        let texts =
            [serde_json::to_string(&self)?, serde_json::to_string(&Self { envs: Env::new(), ..self })?];
        let fitting = texts.into_iter().find(|text| text.len() <= MAX_NOTE_BYTES);
        fitting.ok_or_else(|| bad_request(format!("the tag and the folder are over {MAX_NOTE_BYTES} bytes")))
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Selector {
    Pid(u32),
    Tag(String),
}

#[derive(Deserialize)]
pub struct Selected {
    process: Selector,
}

impl Visit {
    /// The latest, since a guest reuses pids.
    async fn find(&self, selector: &Selector) -> Result<(Line, Summary)> {
        let line = self.daemon.awake(&self.id).await?;
        let found = line.commands().await?.into_iter().rfind(|command| match selector {
            Selector::Pid(pid) => command.pid == Some(*pid),
            Selector::Tag(tag) => Note::of(command).tag.as_ref() == Some(tag),
        });
        match (found, selector) {
            (Some(command), _) => Ok((line, command)),
            (None, Selector::Pid(pid)) => refuse!(NotFound, "no command has the pid {pid}"),
            (None, Selector::Tag(tag)) => refuse!(NotFound, "no command has the tag {tag:?}"),
        }
    }

    async fn steer(&self, selector: &Selector, input: Input) -> Answer<Json<Value>> {
        let (line, found) = self.find(selector).await?;
        line.steer(found.command, input).await?;
        Ok(Json(json!({})))
    }
}

/// As with envd, the request's timeout is also the command's, even if its client has left by then.
pub async fn start(
    visit: Extension<Visit>,
    headers: HeaderMap,
    Message(request): Message<Start>,
) -> Answer<Response> {
    let Start { process: Config { cmd, args, envs, cwd }, pty, tag, stdin } = request;
    let (tty, folder) = (pty.map(Into::into), cwd.as_deref().filter(|cwd| !cwd.is_empty()).map(from_home));
    let command = Command {
        argv: [vec![cmd], args].concat(),
        env: envs,
        user: visit.user.clone(),
        timeout_ms: connect::timeout_ms(&headers),
        stdin: tty.is_some() || stdin.unwrap_or(true),
        tty,
        ..Command::default()
    };
    let line = visit.daemon.awake(&visit.id).await?;
    let defaults = visit.daemon.sandboxes.defaults(&visit.id).await?;
    let mut spec = Spec { login: true, ..defaults.resolve(&command, false)? };
    let template =
        visit.daemon.sandboxes.look(&visit.id, |it| it.template.split('@').next().map(String::from))?;
    let own = [
        ("E2B_SANDBOX", "true".into()),
        ("E2B_SANDBOX_ID", visit.id.clone()),
        ("E2B_TEMPLATE_ID", template.unwrap_or_default()),
    ];
    spec.env.splice(..0, own.map(|(name, value)| (name.into(), value)));
    if folder.is_some() || defaults.origin.config.working_dir.is_empty() {
        (spec.workdir, spec.create_workdir) = (folder.transpose()?.unwrap_or_default(), false);
    }
    let (following, pid) =
        Following::start(line, spec, Note { envs: command.env, cwd, tag }.encode()?).await?;
    Ok(follow(&visit, &headers, following, pid, tty.is_some()))
}

/// Its output from now on.
pub async fn connect(
    visit: Extension<Visit>,
    headers: HeaderMap,
    Message(Selected { process }): Message<Selected>,
) -> Answer<Response> {
    let (line, found) = visit.find(&process).await?;
    let (following, _) = Following::begin(line, &found, found.output.end).await?;
    Ok(follow(&visit, &headers, following, found.pid, found.tty))
}

fn follow(
    visit: &Visit,
    headers: &HeaderMap,
    following: Following,
    pid: Option<u32>,
    is_terminal: bool,
) -> Response {
    let rest = stream::unfold(Some((following, visit.clone())), move |state| async move {
        let (mut following, visit) = state?;
        Some(match following.next().await {
            Ok(Progress::Output(stream, chunk)) => {
                let name = match stream {
                    _ if is_terminal => "pty",
                    Stream::Stdout => "stdout",
                    Stream::Stderr => "stderr",
                };
                (Ok(json!({"data": {name: BASE64_STANDARD.encode(chunk)}})), Some((following, visit)))
            }
            Ok(Progress::Ended(end)) => (ending(&visit, end), None),
            Err(error) => (Err(visit.fault(&error)), None),
        })
    });
    let events = stream::iter(pid.map(|pid| Ok(json!({"start": {"pid": pid}})))).chain(rest);
    let messages = events.map(|event| event.map(|event| json!({"event": event})));
    connect::answer(visit, headers, messages, json!({"event": {"keepalive": {}}}))
}

fn ending(visit: &Visit, end: End) -> Result<Value, Fault> {
    let (code, status) = match end {
        End::Exited(code) => (i32::from(code), format!("exit status {code}")),
        End::Signalled(9) => (-1, "signal: killed".into()),
        End::Signalled(15) => (-1, "signal: terminated".into()),
        End::Signalled(signal) => (-1, format!("signal: {signal}")),
        End::OutOfMemory => (-1, "signal: killed, for lack of memory".into()),
        End::TimedOut => return Err(Fault::timed_out()),
        End::NotStarted(_, why) => return Err(visit.fault(&coded(ErrorCode::BadRequest, why))),
    };
    let mut end = json!({"exitCode": code, "exited": code >= 0, "status": status});
    if code != 0 {
        end["error"] = status.into();
    }
    Ok(json!({"end": end}))
}

pub async fn list(visit: Extension<Visit>, _: Message<IgnoredAny>) -> Answer<Json<Value>> {
    let commands = visit.daemon.awake(&visit.id).await?.commands().await?;
    let describe = |command: &Summary| {
        let (Note { envs, cwd, tag }, (cmd, args)) = (Note::of(command), command.argv.split_first()?);
        Some(
            json!({"pid": command.pid?, "tag": tag, "config": {"cmd": cmd, "args": args, "envs": envs, "cwd": cwd}}),
        )
    };
    let running: Vec<_> = commands.iter().filter(|it| it.end.is_none()).filter_map(describe).collect();
    Ok(Json(json!({"processes": running})))
}

#[derive(Deserialize)]
pub struct Resize {
    process: Selector,
    pty: Pty,
}

pub async fn resize(visit: Extension<Visit>, Message(request): Message<Resize>) -> Answer<Json<Value>> {
    visit.steer(&request.process, Input::Resize(TerminalSize::from(request.pty).into())).await
}

#[derive(Deserialize)]
pub struct Signal {
    process: Selector,
    signal: String,
}

pub async fn signal(visit: Extension<Visit>, Message(request): Message<Signal>) -> Answer<Json<Value>> {
    let number = match &*request.signal {
        "SIGNAL_SIGKILL" => 9,
        "SIGNAL_SIGTERM" => 15,
        _ => refuse!(BadRequest, "the signal is neither SIGNAL_SIGKILL nor SIGNAL_SIGTERM"),
    };
    visit.steer(&request.process, Input::Signal(number)).await
}

pub async fn close_stdin(
    visit: Extension<Visit>,
    Message(request): Message<Selected>,
) -> Answer<Json<Value>> {
    visit.steer(&request.process, Input::CloseStdin).await
}

#[derive(Deserialize)]
pub struct Data {
    #[serde(alias = "pty")]
    stdin: String,
}

async fn feed(line: &Line, command: &Summary, Data { stdin }: Data) -> Result<()> {
    if !command.stdin {
        refuse!(BadRequest, "the command was started without standard input; set `stdin`");
    }
    let bytes = BASE64_STANDARD.decode(stdin).map_err(|error| bad_request(format!("the input: {error}")))?;
    line.write_stdin(command.command, None, &bytes).await
}

#[derive(Deserialize)]
pub struct SendInput {
    process: Selector,
    input: Data,
}

pub async fn send_input(
    visit: Extension<Visit>,
    Message(request): Message<SendInput>,
) -> Answer<Json<Value>> {
    let (line, command) = visit.find(&request.process).await?;
    feed(&line, &command, request.input).await?;
    Ok(Json(json!({})))
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum InputEvent {
    Start(Selected),
    Data { input: Data },
    Keepalive {},
}

pub async fn stream_input(visit: Extension<Visit>, mut messages: Messages) -> Answer<Response> {
    let mut selected = None;
    while let Some(event) = messages.next().await? {
        match (event, &selected) {
            (InputEvent::Start(start), _) => selected = Some(visit.find(&start.process).await?),
            (InputEvent::Data { input }, Some((line, command))) => feed(line, command, input).await?,
            (InputEvent::Data { .. }, None) => {
                refuse!(BadRequest, "the input comes before its process is named")
            }
            (InputEvent::Keepalive {}, _) => {}
        }
    }
    Ok(connect::empty_answer())
}
