//! A request's hold on a cell.

use super::events::{Event, Events};
use crate::http::Room;
use crate::http::interpreter::{self, Execution};
use axum::body::Body;
use axum::http::{Response, StatusCode};
use brood_api::{Cell, CellEnd, CellError, CellResult, EndCause, ErrorCode};
use brood_core::pools::ladder::AfterReply;
use brood_core::sandbox::{Handle, RunGuard};
use brood_core::vm::{Ending, WorkerClient};
use brood_core::{Core, Error, Result, refuse};
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;
use tokio::time::{Instant, sleep_until};

const MAX_REFUSAL_BYTES: usize = 4096;

pub enum Step {
    Stdout(String),
    Stderr(String),
    /// With the length of its JSON.
    Result(Box<CellResult>, usize),
    /// It is the last.
    End(CellEnd),
}

/// Dropping it interrupts the cell, and ends the sandbox if that was made for it.
pub struct Running {
    core: Arc<Core>,
    sandbox: Handle,
    worker: WorkerClient,
    events: Events,
    deadline: Option<Instant>,
    error: Option<CellError>,
    pub run: Option<RunGuard>,
    pub after_reply: Option<AfterReply>,
}

impl Running {
    pub async fn start(core: Arc<Core>, sandbox: Handle, cell: Cell, room: Room) -> Result<Self> {
        let execution = Execution {
            code: cell.code,
            language: cell.language,
            context_id: cell.context,
            env_vars: Some(cell.env),
            may_create_context: true,
            restart: cell.restart,
        };
        // A resume and an undo step have their own deadlines, and do not count against the cell's.
        let worker = interpreter::prepare(&sandbox, &execution).await?;
        let accepted = async {
            let answer = interpreter::execute(&sandbox, &worker, execution).await?;
            body_of(answer).await
        };
        let body = core.launcher.in_time("reaching the code interpreter", accepted).await?;
        let deadline = cell.timeout_ms.map(|ms| Instant::now() + Duration::from_millis(ms));
        let events = Events::new(body, room);
        Ok(Self { core, sandbox, worker, events, deadline, error: None, run: None, after_reply: None })
    }

    /// Notes that the caller keeps so many more bytes of the steps so far.
    pub fn keep(&mut self, bytes: usize) {
        self.events.kept += bytes;
    }

    pub async fn next(&mut self) -> Result<Step> {
        let mut step = self.next_of_cell().await;
        let Some(run) = &mut self.run else { return step };
        if matches!(step, Ok(Step::End(_)))
            && let Err(error) = run.write_out_volumes(&self.core.launcher).await
        {
            step = Err(error);
        }
        run.outcome = ending_after(&step);
        step
    }

    async fn next_of_cell(&mut self) -> Result<Step> {
        loop {
            let event = tokio::select! {
                biased;
                () = until(self.deadline) => return Ok(self.end(true)),
                () = self.core.host.stopping.grace_is_over() => {
                    refuse!(Restarting, "the daemon is restarting, so the cell was interrupted")
                }
                event = self.events.next() => event,
            };
            match event.map_err(|error| self.explain(error))? {
                Event::Stdout(text) => return Ok(Step::Stdout(text)),
                Event::Stderr(text) => return Ok(Step::Stderr(text)),
                Event::Result(result, length) => return Ok(Step::Result(result, length)),
                Event::Error(error) => self.note(error),
                Event::End => return Ok(self.end(false)),
            }
        }
    }

    /// A cell has one error, and the first is the cause of any others.
    fn note(&mut self, error: CellError) {
        if self.error.is_none() {
            self.keep(error.name.len() + error.value.len() + error.traceback.len());
            self.error = Some(error);
        }
    }

    fn end(&mut self, timed_out: bool) -> Step {
        Step::End(CellEnd { error: self.error.take(), timed_out })
    }

    /// An answer also breaks off when its sandbox is paused, is rolled back or ends, which is then the more useful thing to say.
    fn explain(&self, error: Error) -> Error {
        match interpreter::check_not_rolled_back(&self.worker).and_then(|()| self.sandbox.worker()) {
            Err(cause) if error.code == ErrorCode::PortClosed => cause,
            _ => error,
        }
    }
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => pending().await,
    }
}

/// Fails with the interpreter's own words if it has refused the cell.
async fn body_of(answer: Response<Body>) -> Result<Body> {
    let status = answer.status();
    if status == StatusCode::OK {
        return Ok(answer.into_body());
    }
    if status != StatusCode::BAD_REQUEST {
        return Err(interpreter::broke_off(format_args!("it answered {status}")));
    }
    let words = axum::body::to_bytes(answer.into_body(), MAX_REFUSAL_BYTES).await;
    let words = words.map_err(interpreter::broke_off)?;
    refuse!(BadRequest, "{}", String::from_utf8_lossy(&words))
}

/// Says how a sandbox that was made for the cell ends, if this step was the last.
fn ending_after(step: &Result<Step>) -> Option<Ending> {
    match step {
        Ok(Step::End(end)) if end.timed_out => Some(Ending::new(EndCause::TimedOut, "its cell timed out")),
        Ok(Step::End(_)) => Some(Ending::new(EndCause::Exited, "its cell has run")),
        Ok(_) => None,
        Err(error) => Some(Ending::failed(error)),
    }
}
