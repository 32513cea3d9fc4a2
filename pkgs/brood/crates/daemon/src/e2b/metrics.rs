//! What sandboxes use, now and in the past.

use super::messages::metrics::{Latest, Range, Sample, Selection};
use crate::http::extract::{Path, Query};
use crate::http::{Answer, Peers, SharedCore, Who};
use axum::Json;
use axum::response::{IntoResponse, Response};
use brood_api::ErrorCode;
use brood_core::clock::epoch_ms;
use brood_core::refuse;
use brood_core::sandbox::{Handle, Profile, Sandbox, measuring, samples};
use futures_util::future::join_all;
use serde_json::json;
use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

const MAX_SELECTED: usize = 100;

/// A range that reaches the present ends with a sample that is taken now, if the sandbox runs.
pub async fn history(
    core: SharedCore,
    Path(id): Path<String>,
    Query(Range { start, end }): Query<Range>,
) -> Answer<Json<Vec<Sample>>> {
    let sandbox = core.sandbox(&id)?;
    let now = epoch_ms() / 1000;
    let start = start.unwrap_or(0);
    let end = end.unwrap_or(u64::MAX);
    let mut found = sandbox.samples().between(start, end);
    // A client's present is rounded down, so it can be the second before ours.
    let reaches_present = start <= now.min(end) && end.saturating_add(1) >= now;
    if reaches_present {
        match measuring::sample_now(&sandbox).await {
            Ok(mut fresh) => {
                fresh.at = fresh.at.min(end);
                found.retain(|sample| sample.at < fresh.at);
                found.push(fresh);
            }
            Err(error) if error.code == ErrorCode::Paused => {}
            Err(error) => return Err(error.into()),
        }
    }
    let profile = sandbox.profile();
    Ok(Json(found.iter().map(|sample| describe(&profile, sample)).collect()))
}

/// Leaves out each sandbox that is not the caller's, does not run, or does not answer.
pub async fn latest(
    core: SharedCore,
    caller: Who,
    Query(Selection { sandbox_ids }): Query<Selection>,
    peers: Peers,
) -> Answer<Response> {
    let ids: BTreeSet<_> = sandbox_ids.split(',').collect();
    if ids.len() > MAX_SELECTED {
        refuse!(BadRequest, "the request names more than {MAX_SELECTED} sandboxes");
    }
    let ours = ids.into_iter().filter_map(|id| core.sandboxes.registry.get_for(&caller, id).ok());
    let running = ours.filter(|sandbox| sandbox.look(Sandbox::is_running));
    let mut all = Latest::default();
    let our_samples = join_all(running.map(latest_of)).await;
    all.sandboxes.extend(our_samples.into_iter().flatten());
    for answer in peers.items {
        all.sandboxes.extend(serde_json::from_value::<Latest>(answer)?.sandboxes);
    }
    Ok((peers.unanswered, Json(all)).into_response())
}

async fn latest_of(sandbox: Handle) -> Option<(String, serde_json::Value)> {
    let oldest_wanted = (epoch_ms() / 1000).saturating_sub(measuring::INTERVAL.as_secs());
    let stored = sandbox.samples().latest().filter(|sample| sample.at >= oldest_wanted);
    let sample = match stored {
        Some(sample) => sample,
        None => {
            let in_time = tokio::time::timeout(measuring::INTERVAL, measuring::sample_now(&sandbox)).await;
            let Ok(Ok(fresh)) = in_time else { return None };
            fresh
        }
    };
    Some((sandbox.id().into(), json!(describe(&sandbox.profile(), &sample))))
}

fn describe(profile: &Profile, sample: &samples::Sample) -> Sample {
    Sample {
        timestamp: humantime::format_rfc3339(SystemTime::UNIX_EPOCH + Duration::from_secs(sample.at))
            .to_string(),
        timestamp_unix: sample.at,
        cpu_count: profile.shape.vcpus,
        cpu_used_pct: sample.cpu_percent,
        mem_total: sample.memory.total,
        mem_used: sample.memory.used,
        mem_cache: sample.memory.cached,
        disk_total: u64::from(profile.disk_mib) << 20,
        disk_used: sample.disk_bytes,
    }
}
