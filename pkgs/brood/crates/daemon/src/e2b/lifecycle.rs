//! Timing, pausing, resuming and copying a sandbox.

use super::messages::lifecycle::{Connect, Fork, Refresh, Snapshot, Timeout};
use super::messages::sandboxes::{ForkedSandbox, SandboxDetails};
use super::messages::templates::SnapshotInfo;
use super::names::{short_name, untagged};
use super::sandboxes::{details, timeout_ms};
use super::unknown_fields::UnknownFields;
use crate::api::extract::{Body, Path};
use crate::api::{Answer, Shared, Who};
use crate::error::{bad_request, code_of, coded, refuse};
use axum::Json;
use axum::http::StatusCode;
use brood_api::{ErrorCode, ForkSandbox, ResumeSandbox, SandboxState};
use std::time::Duration;

/// Says whether the sandbox would end before `ms` milliseconds have passed.
fn ends_within(daemon: &Shared, id: &str, ms: u64) -> Answer<bool> {
    brood_api::limits::timeout(ms).map_err(bad_request)?;
    Ok(daemon.sandboxes.record(id)?.time_left().is_some_and(|time| time < Duration::from_millis(ms)))
}

/// Resumes a paused sandbox. It never shortens the life of one that runs.
pub async fn connect(
    daemon: Shared,
    caller: Who,
    Path(id): Path<String>,
    Body(request, _): Body<Connect>,
) -> Answer<(StatusCode, Json<SandboxDetails>)> {
    let before = daemon.sandboxes.get(&id)?;
    let same_shape = [("cpuCount", before.vcpus.into()), ("memoryMB", before.memory_mib.into())];
    request.unknown.check_allowing(&same_shape)?;
    let is_paused = before.state == SandboxState::Paused;
    let wanted_ms = timeout_ms(request.timeout_seconds);
    let takes_new_timeout = ends_within(&daemon, &id, wanted_ms)? || is_paused;
    let resume = ResumeSandbox {
        timeout_ms: takes_new_timeout.then_some(wanted_ms),
        boot: request.memory == Some(false),
    };
    let sandbox = tokio::spawn(daemon.0.clone().resume(id, resume)).await??;
    let status = if is_paused { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(details(&daemon, &caller, &sandbox).await?)))
}

pub async fn set_timeout(
    daemon: Shared,
    Path(id): Path<String>,
    Body(Timeout { seconds }, _): Body<Timeout>,
) -> Answer<StatusCode> {
    match tokio::spawn(daemon.0.set_timeout(id, timeout_ms(Some(seconds)))).await? {
        Err(error) if code_of(&error) == ErrorCode::Paused => refuse!(NotFound, "{error:#}"),
        outcome => outcome?,
    };
    Ok(StatusCode::NO_CONTENT)
}

/// Lengthens the life of a sandbox that runs, and never shortens it.
pub async fn refresh(
    daemon: Shared,
    Path(id): Path<String>,
    Body(Refresh { seconds }, _): Body<Refresh>,
) -> Answer<StatusCode> {
    // Only a sandbox that runs has a worker, so this refuses a paused one.
    daemon.sandboxes.line(&id)?;
    let wanted_ms = timeout_ms(seconds);
    if ends_within(&daemon, &id, wanted_ms)? {
        tokio::spawn(daemon.0.set_timeout(id, wanted_ms)).await??;
    }
    Ok(StatusCode::NO_CONTENT)
}

pub async fn pause(
    daemon: Shared,
    Path(id): Path<String>,
    Body(options, _): Body<UnknownFields>,
) -> Answer<StatusCode> {
    options.check_allowing(&[("memory", true.into()), ("requireHealthyGuest", false.into())])?;
    // The host would resume a sandbox that a drain has paused, so its owner's pause still has an effect.
    if daemon.sandboxes.look(&id, |it| it.state == SandboxState::Paused && !it.drained && !it.interrupted)? {
        refuse!(Conflict, "the sandbox {id} is paused already");
    }
    // The SDKs take any 409 to mean that the sandbox is paused already, so no other failure may have that status.
    tokio::spawn(daemon.0.pause(id)).await?.map_err(|error| match code_of(&error) {
        ErrorCode::Conflict | ErrorCode::Paused => coded(ErrorCode::BadRequest, error),
        ErrorCode::GuestFailed => coded(ErrorCode::NotFound, error),
        _ => error,
    })?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn fork(
    daemon: Shared,
    caller: Who,
    Path(id): Path<String>,
    Body(request, arrival): Body<Fork>,
) -> Answer<(StatusCode, Json<Vec<ForkedSandbox>>)> {
    request.unknown.check()?;
    let fork = ForkSandbox {
        count: request.count,
        timeout_ms: Some(timeout_ms(request.timeout_seconds)),
        ..ForkSandbox::default()
    };
    let children = tokio::spawn(daemon.0.clone().fork(id, fork, arrival)).await??;
    let mut results = Vec::new();
    for child in children {
        results.push(ForkedSandbox { sandbox: details(&daemon, &caller, &child).await? });
    }
    Ok((StatusCode::CREATED, Json(results)))
}

pub async fn snapshot(
    daemon: Shared,
    caller: Who,
    Path(id): Path<String>,
    Body(request, _): Body<Snapshot>,
) -> Answer<(StatusCode, Json<SnapshotInfo>)> {
    request.unknown.check_allowing(&[("memory", true.into())])?;
    let name = request.name.unwrap_or_else(|| format!("snapshot-{}", crate::random_hex::<8>()));
    let template = tokio::spawn(daemon.0.save(caller.0.clone(), id, untagged(&name)?.into())).await??;
    Ok((StatusCode::CREATED, Json(SnapshotInfo::named(short_name(&caller, &template.name)))))
}
