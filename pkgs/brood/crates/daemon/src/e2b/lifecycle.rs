//! Timing, pausing, resuming and copying a sandbox.

use super::messages::lifecycle::{Connect, Fork, Pause, Refresh, SetRetention, Snapshot, Timeout};
use super::messages::sandboxes::{ForkedSandbox, SandboxDetails};
use super::messages::templates::SnapshotInfo;
use super::names::{short_name, without_default_tag};
use super::sandboxes::{details, timeout_ms};
use crate::http::extract::{Body, Path, Required};
use crate::http::{Answer, SharedCore, Who};
use axum::Json;
use axum::http::StatusCode;
use brood_api::{ErrorCode, ForkSandbox, OnTimeout, ResumeSandbox, SandboxState};
use brood_core::clock::Now;
use brood_core::sandbox::{PausedBy, copies, describe};
use brood_core::support::random_hex;
use brood_core::{Error, refuse};
use std::time::Duration;

/// Says whether the sandbox would end before `ms` milliseconds have passed.
fn ends_within(core: &SharedCore, id: &str, ms: u64) -> Answer<bool> {
    brood_api::limits::timeout(ms).map_err(Error::bad_request)?;
    Ok(core
        .sandbox(id)?
        .sandbox()
        .time_left(Now::read())
        .is_some_and(|time| time < Duration::from_millis(ms)))
}

/// Resumes a paused sandbox. It never shortens the life of one that runs.
pub async fn connect(
    core: SharedCore,
    caller: Who,
    Path(id): Path<String>,
    Body(request, _): Body<Connect>,
) -> Answer<(StatusCode, Json<SandboxDetails>)> {
    let before = core.sandbox(&id)?.describe();
    let unchanged = [
        ("cpuCount", before.vcpus.into()),
        ("memoryMB", before.memory_mib.into()),
        ("autoPause", matches!(before.on_timeout, OnTimeout::Pause).into()),
    ];
    request.unknown.check_allowing(&unchanged)?;
    let is_paused = before.state == SandboxState::Paused;
    let wanted_ms = timeout_ms(request.timeout_seconds);
    let takes_new_timeout = ends_within(&core, &id, wanted_ms)? || is_paused;
    let resume = ResumeSandbox {
        timeout_ms: takes_new_timeout.then_some(wanted_ms),
        boot: request.memory == Some(false),
    };
    let sandbox = describe(&core.sandbox(&id)?.resume(resume).await?);
    let status = if is_paused { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(details(&core, &caller, &sandbox).await?)))
}

pub async fn set_timeout(
    core: SharedCore,
    Path(id): Path<String>,
    Body(Timeout { seconds }, _): Body<Timeout>,
) -> Answer<StatusCode> {
    match core.sandbox(&id)?.set_timeout(timeout_ms(Some(seconds))).await {
        Err(error) if error.code == ErrorCode::Paused => refuse!(NotFound, "{error}"),
        outcome => outcome?,
    };
    Ok(StatusCode::NO_CONTENT)
}

/// Lengthens the life of a sandbox that runs, and never shortens it.
pub async fn refresh(
    core: SharedCore,
    Path(id): Path<String>,
    Body(Refresh { seconds }, _): Body<Refresh>,
) -> Answer<StatusCode> {
    // Only a sandbox that runs has a worker, so this refuses a paused one.
    core.sandbox(&id)?.worker()?;
    let wanted_ms = timeout_ms(seconds);
    if ends_within(&core, &id, wanted_ms)? {
        core.sandbox(&id)?.set_timeout(wanted_ms).await?;
    }
    Ok(StatusCode::NO_CONTENT)
}

pub async fn pause(
    core: SharedCore,
    Path(id): Path<String>,
    Body(request, _): Body<Pause>,
) -> Answer<StatusCode> {
    request.unknown.check()?;
    let sandbox = core.sandbox(&id)?;
    // The host would resume a sandbox that a drain has paused, so its owner's pause still has an effect.
    if sandbox.look(|it| it.paused_by() == Some(PausedBy::Owner)) {
        refuse!(Conflict, "the sandbox {id} is paused already");
    }
    // The SDKs take any 409 to mean that the sandbox is paused already, so no other failure may have that status.
    sandbox.pause(request.memory == Some(false)).await.map_err(|error| match error.code {
        ErrorCode::Conflict | ErrorCode::Paused => Error::new(ErrorCode::BadRequest, error),
        ErrorCode::GuestFailed => Error::new(ErrorCode::NotFound, error),
        _ => error,
    })?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn set_retention(
    core: SharedCore,
    Path(id): Path<String>,
    Required(request): Required<SetRetention>,
) -> Answer<StatusCode> {
    request.unknown.check()?;
    core.sandbox(&id)?.set_retention(request.seconds).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn fork(
    core: SharedCore,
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
    let children = copies::fork(&core.sandboxes, core.sandbox(&id)?, fork, arrival).await?;
    let mut results = Vec::new();
    for child in children {
        results.push(ForkedSandbox { sandbox: details(&core, &caller, &describe(&child)).await? });
    }
    Ok((StatusCode::CREATED, Json(results)))
}

pub async fn snapshot(
    core: SharedCore,
    caller: Who,
    Path(id): Path<String>,
    Body(request, _): Body<Snapshot>,
) -> Answer<(StatusCode, Json<SnapshotInfo>)> {
    request.unknown.check()?;
    let disk_only = request.memory == Some(false);
    let name = request.name.unwrap_or_else(|| format!("snapshot-{}", random_hex::<8>()));
    let original = core.sandbox(&id)?;
    let saved = copies::save_as_template(
        &core.sandboxes,
        caller.0.clone(),
        original,
        without_default_tag(&name),
        disk_only,
    )
    .await?;
    Ok((StatusCode::CREATED, Json(SnapshotInfo::named(short_name(&caller, &saved.template.name)))))
}
