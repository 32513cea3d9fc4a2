//! A sandbox's metrics. They are measured when asked for, so that an idle guest is never woken for them.

use super::envd::Visit;
use super::unsupported;
use crate::api::extract::{Path, Query};
use crate::api::{Answer, Shared};
use crate::capacity::kibibytes;
use crate::error::coded;
use anyhow::Result;
use axum::Json;
use brood_api::{ErrorCode, SandboxState};
use brood_wire::task::Task;
use serde::Deserialize;
use serde_json::{Value, json};
use std::time::{Duration, Instant, SystemTime};

/// Over which the use of the CPU is taken.
const WINDOW: Duration = Duration::from_millis(100);
/// A range that ended so many seconds ago still counts as reaching the present. E2B samples at this interval.
const RECENT: u64 = 5;
const MAX_MEMINFO: usize = 64 << 10;

#[derive(Deserialize)]
pub struct Range {
    start: Option<u64>,
    end: Option<u64>,
}

pub async fn measure(
    daemon: Shared,
    Path(id): Path<String>,
    Query(Range { start, end }): Query<Range>,
) -> Answer<Json<Vec<Value>>> {
    let (sandbox, now) = (daemon.sandboxes.get(&id)?, SystemTime::UNIX_EPOCH.elapsed()?.as_secs());
    let at = end.unwrap_or(now).min(now);
    if at + RECENT < now {
        return Err(unsupported("the history of metrics; ask for a range that reaches the present").into());
    }
    if sandbox.state == SandboxState::Paused || start.is_some_and(|start| start > at) {
        return Ok(Json(Vec::new()));
    }
    let (line, visit) = (daemon.sandboxes.line(&id)?, Visit { daemon: daemon.0.clone(), id, user: None });
    let sample = async {
        let (before, began) = (line.usage().await?.cpu, Instant::now());
        tokio::time::sleep(WINDOW).await;
        let busy = line.usage().await?.cpu.saturating_sub(before).div_duration_f64(began.elapsed());
        Ok((busy, memory(&visit).await?, line.disk_bytes().await?))
    };
    let (busy, [total, available, cached], disk) =
        daemon.launcher.in_time("measuring the guest", sample).await?;
    Ok(Json(vec![json!({
        "timestamp": humantime::format_rfc3339(SystemTime::UNIX_EPOCH + Duration::from_secs(at)).to_string(),
        "timestampUnix": at,
        "cpuCount": sandbox.vcpus,
        "cpuUsedPct": (busy * 100.0 / f64::from(sandbox.vcpus)).min(100.0),
        "memTotal": total,
        "memUsed": total.saturating_sub(available),
        "memCache": cached,
        "diskTotal": u64::from(sandbox.disk_mib) << 20,
        "diskUsed": disk,
    })]))
}

/// In bytes, as the guest's kernel counts them.
async fn memory(visit: &Visit) -> Result<[u64; 3]> {
    let (mut job, mut text) =
        (visit.start(Task::Read("/proc/meminfo".into())).await?.opened().await?, Vec::new());
    while text.len() < MAX_MEMINFO
        && let Some(chunk) = job.next().await?
    {
        text.extend(chunk);
    }
    let field = |name| match kibibytes(&String::from_utf8_lossy(&text), name) {
        Ok(count) => Ok(count.saturating_mul(1024)),
        Err(_) => Err(coded(ErrorCode::GuestFailed, format!("the guest's /proc/meminfo lacks {name}"))),
    };
    Ok([field("MemTotal:")?, field("MemAvailable:")?, field("Cached:")?])
}
