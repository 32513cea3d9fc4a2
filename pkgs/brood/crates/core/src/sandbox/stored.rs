//! From a sandbox to its stored record, and back.

use super::model::{Deadline, Ended, Pause, Paused, PausedBy, Profile, Running, Sandbox, Status};
use crate::clock::Now;
use crate::state::record::{Record, StoredSandbox};
use brood_api::{EndCause, SandboxState};
use std::sync::Arc;

/// The first release stored the warning that begins like this, although it held only until the next daemon started.
const OUTDATED_WARNING: &str = "a published port is closed";

pub fn to_record(sandbox: &Sandbox) -> Record {
    let mut record = stateless_record(&sandbox.profile, sandbox.state());
    let stored = &mut record.sandbox;
    match &sandbox.status {
        Status::Running(running) => {
            stored.worker_pid = Some(running.worker_pid);
            stored.address = running.address.clone();
            stored.expires_at = running.deadline.as_ref().map(|deadline| deadline.date.clone());
            stored.warning = running.warning.clone();
            record.deadline = running.deadline.as_ref().map(|deadline| deadline.monotonic);
        }
        Status::Paused(paused) => {
            stored.paused_at = Some(paused.pause.paused_at.clone());
            stored.drained = paused.by == PausedBy::Drain;
            stored.interrupted = paused.by == PausedBy::Crash;
            stored.warning = paused.warning.clone();
            record.saved = Some(paused.pause.files.clone());
            if stored.interrupted {
                record.wakes_again = std::mem::take(&mut stored.wake);
            }
        }
        Status::Ended(ended) => {
            stored.expires_at = ended.expires_at.clone();
            stored.ended_at = Some(ended.ended_at.clone());
            stored.end_cause = Some(ended.cause);
            stored.end_reason = Some(ended.reason.clone());
            stored.console_tail = ended.console_tail.clone();
            stored.warning = ended.warning.clone();
        }
    }
    record
}

/// A record in which the fields of every state are still empty.
fn stateless_record(profile: &Profile, state: SandboxState) -> Record {
    let sandbox = StoredSandbox {
        id: profile.id.clone(),
        template: profile.template.clone(),
        state,
        source: profile.source,
        vcpus: profile.shape.vcpus,
        memory_mib: profile.shape.memory_mib,
        disk_mib: profile.disk_mib,
        limits: profile.limits,
        metadata: profile.metadata.clone(),
        created_at: profile.created_at.clone(),
        timings: profile.timings,
        owner: profile.owner.clone(),
        parent: profile.parent.clone(),
        network: profile.network.clone(),
        private_network: profile.private_network.clone(),
        ports: profile.ports.clone(),
        volumes: profile.volumes.clone(),
        on_timeout: profile.on_timeout,
        pause_disk_only: profile.pause_disk_only,
        wake: profile.wakes_on_use,
        undoable: profile.is_undoable,
        worker_pid: None,
        address: None,
        expires_at: None,
        warning: None,
        paused_at: None,
        drained: false,
        interrupted: false,
        ended_at: None,
        end_cause: None,
        end_reason: None,
        console_tail: None,
    };
    Record {
        key: profile.idempotency_key.clone(),
        timeout_ms: profile.timeout_ms,
        is_public: profile.is_public,
        ingress: profile.ingress.clone(),
        retention: profile.retention,
        next_command: profile.next_command,
        last_rollback: profile.last_rollback.clone(),
        requires: profile.requires.clone(),
        unknown: profile.unknown.clone(),
        ..Record::new(sandbox, profile.purpose, profile.image_id.clone())
    }
}

/// A record does not name the last pause of a running sandbox. Only its entry in `kept/` does. Nor does it
/// say what the files of a pause hold.
pub fn from_record(record: &Record, now: Now) -> Sandbox {
    let stored = &record.sandbox;
    let warning = stored.warning.clone().filter(|warning| !warning.starts_with(OUTDATED_WARNING));
    let status = match stored.state {
        SandboxState::Running => {
            let pid = stored.worker_pid.unwrap_or_default();
            Status::Running(Running {
                warning,
                ..Running::new(pid, stored.address.clone(), deadline(record, now))
            })
        }
        SandboxState::Paused => {
            let pause = Pause {
                files: record.saved.clone().unwrap_or_default(),
                paused_at: stored.paused_at.clone().unwrap_or_default(),
                is_disk_only: false,
            };
            Status::Paused(Paused { pause, by: paused_by(stored), warning })
        }
        SandboxState::Ended | SandboxState::Lost => Status::Ended(Ended {
            ended_at: stored.ended_at.clone().unwrap_or_default(),
            cause: stored.end_cause.unwrap_or(EndCause::Failed),
            reason: stored.end_reason.clone().unwrap_or_default(),
            expires_at: stored.expires_at.clone(),
            console_tail: stored.console_tail.clone(),
            warning,
        }),
    };
    Sandbox { profile: Arc::new(profile_of(record)), status }
}

pub fn profile_of(record: &Record) -> Profile {
    let stored = &record.sandbox;
    Profile {
        id: stored.id.clone(),
        template: stored.template.clone(),
        owner: stored.owner.clone(),
        parent: stored.parent.clone(),
        purpose: record.purpose,
        idempotency_key: record.key.clone(),
        created_at: stored.created_at.clone(),
        source: stored.source,
        timings: stored.timings,
        metadata: stored.metadata.clone(),
        image_id: record.image_id.clone(),
        shape: record.shape(),
        disk_mib: stored.disk_mib,
        limits: stored.limits,
        volumes: stored.volumes.clone(),
        network: stored.network.clone(),
        private_network: stored.private_network.clone(),
        ports: stored.ports.clone(),
        closed_ports: None,
        is_public: record.is_public,
        ingress: record.ingress.clone(),
        retention: record.retention,
        timeout_ms: record.timeout_ms,
        on_timeout: stored.on_timeout,
        pause_disk_only: stored.pause_disk_only,
        wakes_on_use: stored.wake || record.wakes_again,
        is_undoable: stored.undoable,
        checkpoints: Default::default(),
        last_rollback: record.last_rollback.clone(),
        next_command: record.next_command,
        requires: record.requires.clone(),
        unknown: record.unknown.clone(),
    }
}

fn paused_by(stored: &StoredSandbox) -> PausedBy {
    if stored.interrupted {
        PausedBy::Crash
    } else if stored.drained {
        PausedBy::Drain
    } else {
        PausedBy::Owner
    }
}

/// The first release stored a deadline only as a date.
fn deadline(record: &Record, now: Now) -> Option<Deadline> {
    let date = record.sandbox.expires_at.clone()?;
    let monotonic = record.deadline.or_else(|| {
        let time_left = humantime::parse_rfc3339(&date).ok()?.duration_since(now.date).unwrap_or_default();
        Some(now.monotonic + time_left)
    })?;
    Some(Deadline { monotonic, date })
}
