//! Requests to the code interpreter, which is an HTTP server on a sandbox's loopback.

use axum::body::Body;
use axum::http::header::{CONTENT_TYPE, HOST};
use axum::http::{Method, Request, Response};
use brood_api::{Command, Env, ErrorCode, INTERPRETER_PORT, INTERPRETER_TEMPLATE};
use brood_core::sandbox::Handle;
use brood_core::sandbox::tunnel::{self, Tunnel};
use brood_core::vm::{CommandEvent, WorkerClient};
use brood_core::{Error, Result, refuse};
use brood_wire::command::End;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use tokio::io::DuplexStream;

const START: [&str; 4] = ["python3", "-m", "brood_interpreter", "start"];
const START_TIMEOUT_MS: u64 = 10 * 60 * 1000;

/// A cell as E2B's SDKs send it.
#[derive(Serialize, Deserialize)]
pub struct Execution {
    pub code: String,
    pub language: Option<String>,
    pub context_id: Option<String>,
    pub env_vars: Option<Env>,
    /// The SDKs have neither this nor `restart`.
    #[serde(skip_deserializing)]
    pub may_create_context: bool,
    #[serde(skip_deserializing)]
    pub restart: bool,
}

/// Gets the sandbox ready for a cell, and returns the worker for [`execute`]. This can resume it, or take an undo step.
pub async fn prepare(sandbox: &Handle, execution: &Execution) -> Result<WorkerClient> {
    let worker = sandbox.awake().await?;
    sandbox.before_change(worker, || execution.code.clone()).await
}

/// Starts a cell. The answer has an event on each line, and dropping it interrupts the cell.
pub async fn execute(
    sandbox: &Handle,
    worker: &WorkerClient,
    execution: Execution,
) -> Result<Response<Body>> {
    #[derive(Serialize)]
    struct WithVariables<'a> {
        #[serde(flatten)]
        execution: Execution,
        /// The interpreter was started before the sandbox existed, so it has none of them.
        sandbox_env_vars: &'a Env,
    }
    let defaults = sandbox.defaults().await?;
    let body = serde_json::to_vec(&WithVariables { execution, sandbox_env_vars: defaults.env() })?;
    let connection = connect(sandbox).await?;
    // The connection would then lead to a guest that has no undo step for this cell.
    check_not_rolled_back(worker)?;
    send(connection, Method::POST, "/execute", body.into()).await
}

pub fn check_not_rolled_back(worker: &WorkerClient) -> Result<()> {
    match worker.ending() {
        Some(ending) if ending.code == ErrorCode::RolledBack => Err(Error::new(ending.code, &ending.reason)),
        _ => Ok(()),
    }
}

/// Sends the guest only the method, the path and the body of the client's request, so that it sees no token.
pub async fn call(sandbox: &Handle, method: Method, path: &str, body: Body) -> Result<Response<Body>> {
    send(connect(sandbox).await?, method, path, body).await
}

async fn send(
    (stream, tunnel): (DuplexStream, Tunnel),
    method: Method,
    path: &str,
    body: Body,
) -> Result<Response<Body>> {
    let request = Request::builder()
        .method(method)
        .uri(path)
        .header(HOST, "localhost")
        .header(CONTENT_TYPE, "application/json")
        .body(body)
        .map_err(Error::bad_request)?;
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.map_err(broke_off)?;
    tokio::spawn(connection);
    let answer = sender.send_request(request).await.map_err(broke_off)?;
    // The body owns the tunnel through this closure, so the tunnel ends as soon as nobody reads the answer.
    let hold_tunnel = move |frame| {
        let _held = &tunnel;
        frame
    };
    Ok(answer.map(|body| Body::new(body.map_frame(hold_tunnel))))
}

pub fn broke_off(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::PortClosed, format!("the sandbox's code interpreter broke off: {cause}"))
}

/// The interpreter is usually running from the snapshot. It is not after a boot from the sandbox's disk, or if a cell
/// has killed it.
async fn connect(sandbox: &Handle) -> Result<(DuplexStream, Tunnel)> {
    match tunnel::connect(sandbox, INTERPRETER_PORT).await {
        Err(error) if error.code == ErrorCode::PortClosed => start(sandbox).await?,
        outcome => return outcome,
    }
    tunnel::connect(sandbox, INTERPRETER_PORT).await
}

async fn start(sandbox: &Handle) -> Result<()> {
    let command = Command {
        argv: START.map(String::from).into(),
        user: Some("0".into()),
        workdir: Some("/".into()),
        timeout_ms: Some(START_TIMEOUT_MS),
        ..Command::default()
    };
    let worker = sandbox.awake().await?;
    let defaults = sandbox.defaults().await?;
    let spec = defaults.resolve(&command, false)?;
    let mut running = worker.start(spec).await?;
    loop {
        match running.next().await? {
            CommandEvent::Output(..) => {}
            CommandEvent::Ended(End::Exited(0)) => return Ok(()),
            CommandEvent::Ended(_) => refuse!(
                PortClosed,
                "no code interpreter runs in the sandbox, and `{}` failed; use a template that has one, such as \
                 {INTERPRETER_TEMPLATE}",
                START.join(" ")
            ),
        }
    }
}
