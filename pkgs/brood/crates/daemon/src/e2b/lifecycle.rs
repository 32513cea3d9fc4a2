//! Timing, pausing, resuming and copying a sandbox.

use super::sandboxes::{connection, timeout_ms};
use super::{Others, templates, untagged};
use crate::api::extract::{Body, Path};
use crate::api::{Answer, Shared, Who};
use crate::error::{bad_request, code_of, coded, refuse};
use axum::Json;
use axum::http::StatusCode;
use brood_api::{ErrorCode, ForkSandbox, ResumeSandbox, SandboxState};
use serde::Deserialize;
use serde_json::{Value, json};
use std::time::Duration;

/// Whether it would end before so many milliseconds have passed.
fn ends_within(daemon: &Shared, id: &str, ms: u64) -> Answer<bool> {
    brood_api::limits::timeout(ms).map_err(bad_request)?;
    Ok(daemon.sandboxes.record(id)?.time_left().is_some_and(|time| time < Duration::from_millis(ms)))
}

#[derive(Deserialize)]
pub struct Connect {
    timeout: Option<u64>,
    memory: Option<bool>,
    #[serde(flatten)]
    others: Others,
}

/// It resumes a paused sandbox, and never shortens the life of one that runs.
pub async fn connect(
    daemon: Shared,
    caller: Who,
    Path(id): Path<String>,
    Body(request, _): Body<Connect>,
) -> Answer<(StatusCode, Json<Value>)> {
    let (before, ms) = (daemon.sandboxes.get(&id)?, timeout_ms(request.timeout));
    request.others.check(&[("cpuCount", json!(before.vcpus)), ("memoryMB", json!(before.memory_mib))])?;
    let is_paused = before.state == SandboxState::Paused;
    let timeout_ms = (ends_within(&daemon, &id, ms)? || is_paused).then_some(ms);
    let resume = ResumeSandbox { timeout_ms, boot: request.memory == Some(false) };
    let sandbox = tokio::spawn(daemon.0.clone().resume(id, resume)).await??;
    let status = if is_paused { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(connection(&daemon, &caller, &sandbox).await?)))
}

#[derive(Deserialize)]
pub struct Timeout {
    timeout: u64,
}

pub async fn set_timeout(
    daemon: Shared,
    Path(id): Path<String>,
    Body(Timeout { timeout }, _): Body<Timeout>,
) -> Answer<StatusCode> {
    match tokio::spawn(daemon.0.set_timeout(id, timeout_ms(Some(timeout)))).await? {
        Err(error) if code_of(&error) == ErrorCode::Paused => refuse!(NotFound, "{error:#}"),
        outcome => outcome?,
    };
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct Refresh {
    duration: Option<u64>,
}

pub async fn refresh(
    daemon: Shared,
    Path(id): Path<String>,
    Body(Refresh { duration }, _): Body<Refresh>,
) -> Answer<StatusCode> {
    daemon.sandboxes.line(&id)?;
    if ends_within(&daemon, &id, timeout_ms(duration))? {
        tokio::spawn(daemon.0.set_timeout(id, timeout_ms(duration))).await??;
    }
    Ok(StatusCode::NO_CONTENT)
}

pub async fn pause(
    daemon: Shared,
    Path(id): Path<String>,
    Body(others, _): Body<Others>,
) -> Answer<StatusCode> {
    others.check(&[("memory", json!(true)), ("requireHealthyGuest", json!(false))])?;
    // The host would resume one that a drain has paused, so its owner's pause is still to do.
    if daemon.sandboxes.look(&id, |it| it.state == SandboxState::Paused && !it.drained && !it.interrupted)? {
        refuse!(Conflict, "the sandbox {id} is paused already");
    }
    // The SDKs take any 409 for the one above.
    tokio::spawn(daemon.0.pause(id)).await?.map_err(|error| match code_of(&error) {
        ErrorCode::Conflict | ErrorCode::Paused => coded(ErrorCode::BadRequest, error),
        ErrorCode::GuestFailed => coded(ErrorCode::NotFound, error),
        _ => error,
    })?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
pub struct Fork {
    timeout: Option<u64>,
    count: Option<u32>,
    #[serde(flatten)]
    others: Others,
}

pub async fn fork(
    daemon: Shared,
    caller: Who,
    Path(id): Path<String>,
    Body(Fork { timeout, count, others }, arrival): Body<Fork>,
) -> Answer<(StatusCode, Json<Vec<Value>>)> {
    others.check(&[])?;
    let request = ForkSandbox { count, timeout_ms: Some(timeout_ms(timeout)), ..ForkSandbox::default() };
    let mut results = Vec::new();
    for child in tokio::spawn(daemon.0.clone().fork(id, request, arrival)).await?? {
        results.push(json!({"sandbox": connection(&daemon, &caller, &child).await?}));
    }
    Ok((StatusCode::CREATED, Json(results)))
}

#[derive(Deserialize)]
pub struct Snapshot {
    name: Option<String>,
    #[serde(flatten)]
    others: Others,
}

pub async fn snapshot(
    daemon: Shared,
    caller: Who,
    Path(id): Path<String>,
    Body(Snapshot { name, others }, _): Body<Snapshot>,
) -> Answer<(StatusCode, Json<Value>)> {
    others.check(&[("memory", json!(true))])?;
    let name = name.unwrap_or_else(|| format!("snapshot-{}", crate::random_hex::<8>()));
    let template = tokio::spawn(daemon.0.save(caller.0.clone(), id, untagged(&name)?.into())).await??;
    Ok((StatusCode::CREATED, Json(templates::as_snapshot(&caller, &template.name))))
}
