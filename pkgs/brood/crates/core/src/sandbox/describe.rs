//! How the API shows a sandbox.

use super::model::{PausedBy, Sandbox, Status};
use crate::clock::format_date;

pub fn describe(sandbox: &Sandbox) -> brood_api::Sandbox {
    let profile = &*sandbox.profile;
    let mut shown = brood_api::Sandbox {
        id: profile.id.clone(),
        template: profile.template.clone(),
        state: sandbox.state(),
        source: profile.source,
        vcpus: profile.shape.vcpus,
        memory_mib: profile.shape.memory_mib,
        disk_mib: profile.disk_mib,
        limits: profile.limits,
        metadata: profile.metadata.clone(),
        created_at: profile.created_at.clone(),
        timings: profile.timings,
        warning: warning(sandbox),
        owner: profile.owner.clone(),
        parent: profile.parent.clone(),
        network: profile.network.clone(),
        private_network: profile.private_network.clone(),
        ports: profile.ports.clone(),
        volumes: profile.volumes.clone(),
        on_timeout: profile.on_timeout,
        pause_disk_only: profile.pause_disk_only,
        disk_only: false,
        retention_seconds: profile.retention.map(|retention| retention.seconds),
        kept_until: None,
        drained: sandbox.paused_by() == Some(PausedBy::Drain),
        interrupted: sandbox.paused_by() == Some(PausedBy::Crash),
        wake: profile.wakes_on_use && sandbox.paused_by() != Some(PausedBy::Crash),
        undoable: profile.is_undoable,
        checkpoints: profile.checkpoints.len().try_into().unwrap_or(u32::MAX),
        worker_pid: None,
        address: None,
        expires_at: None,
        paused_at: None,
        ended_at: None,
        end_cause: None,
        end_reason: None,
        console_tail: None,
    };
    match &sandbox.status {
        Status::Running(running) => {
            shown.worker_pid = Some(running.worker_pid);
            shown.address = running.address.clone();
            shown.expires_at = running.deadline.as_ref().map(|deadline| deadline.date.clone());
        }
        Status::Paused(paused) => {
            shown.paused_at = Some(paused.pause.paused_at.clone());
            shown.disk_only = paused.pause.is_disk_only;
            shown.kept_until = paused.kept_until(profile).map(format_date);
        }
        Status::Ended(ended) => {
            shown.expires_at = ended.expires_at.clone();
            shown.ended_at = Some(ended.ended_at.clone());
            shown.end_cause = Some(ended.cause);
            shown.end_reason = Some(ended.reason.clone());
            shown.console_tail = ended.console_tail.clone();
        }
    }
    shown
}

/// Joins all that its owner should know, the most pressing first.
fn warning(sandbox: &Sandbox) -> Option<String> {
    let closed_ports = &sandbox.profile.closed_ports;
    let candidates: &[&Option<String>] = match &sandbox.status {
        Status::Running(running) => &[&running.writes_wait, closed_ports, &running.warning],
        Status::Paused(paused) => &[&paused.warning, closed_ports],
        Status::Ended(ended) => &[&ended.warning],
    };
    let warnings: Vec<_> = candidates.iter().filter_map(|warning| warning.as_deref()).collect();
    (!warnings.is_empty()).then(|| warnings.join("; "))
}
