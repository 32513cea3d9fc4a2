//! The routes that run cells of code.

mod answer;
mod events;
mod running;

use crate::http::extract::{Body, Path};
use crate::http::{Answer, Room, SharedCore, Who, gateway};
use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::Response;
use brood_api::{Cell, CellOutcome, RunCell, limits};
use brood_core::host::keys::Caller;
use brood_core::sandbox::RunGuard;
use brood_core::sandbox::create::{self, Created};
use brood_core::state::defaults::check_env;
use brood_core::state::record::Purpose;
use brood_core::{Error, Result, refuse};
use running::Running;

/// Create a sandbox, run a cell of code in it, and delete it
#[utoipa::path(post, path = "/v1/code", operation_id = "run_code", request_body = RunCell, responses((status = 200,
    description = "What came of the cell, even if it raised an error",
    content((CellOutcome = "application/json"), ("application/vnd.brood.stream")))))]
pub async fn run(
    State(core): SharedCore,
    caller: Who,
    headers: HeaderMap,
    Body(RunCell { sandbox, cell }, arrival): Body<RunCell>,
) -> Answer<Response> {
    check(&cell)?;
    gateway::check_create(&core, &caller, &headers, &sandbox, None)?;
    let order = create::order(&core.sandboxes, &caller, sandbox, Purpose::Run, None, arrival).await?;
    let Created::New(sandbox, after_reply) = create::create(&core.sandboxes, order).await? else {
        refuse!(Internal, "a create with no idempotency key found an earlier sandbox");
    };
    let guard = RunGuard::for_new(&sandbox);
    let mut running = Running::start(core, sandbox, cell, room_of(&caller)).await?;
    running.run = guard;
    running.after_reply = Some(after_reply);
    answer::for_accepted_type(&headers, running).await
}

/// Run a cell of code in a sandbox, whose interpreter keeps its state from one cell to the next
#[utoipa::path(post, path = "/v1/sandboxes/{id}/code", operation_id = "exec_code", params(("id" = String, Path)),
    request_body = Cell, responses((status = 200, description = "What came of the cell, even if it raised an error",
    content((CellOutcome = "application/json"), ("application/vnd.brood.stream")))))]
pub async fn exec(
    State(core): SharedCore,
    caller: Who,
    Path(id): Path<String>,
    headers: HeaderMap,
    Body(cell, _): Body<Cell>,
) -> Answer<Response> {
    check(&cell)?;
    let sandbox = core.sandbox(&id)?;
    let running = Running::start(core, sandbox, cell, room_of(&caller)).await?;
    answer::for_accepted_type(&headers, running).await
}

fn check(cell: &Cell) -> Result<()> {
    if cell.timeout_ms.is_some_and(|ms| limits::timeout(ms).is_err()) {
        refuse!(BadRequest, "the cell's timeout must be 1 ms to 366 days; leave it out for no timeout");
    }
    if let Some(context) = &cell.context {
        limits::name("context", context).map_err(Error::bad_request)?;
    }
    check_env(&cell.env)
}

fn room_of(caller: &Caller) -> Room {
    match caller {
        Caller::Key(key) => Room::new(Some(key.clone())),
        Caller::Local => Room::new(None),
    }
}
