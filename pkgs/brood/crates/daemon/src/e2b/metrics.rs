//! A sandbox's metrics. They are measured when asked for, so that an idle guest is never woken for them.

use super::envd::Visit;
use super::errors::unsupported;
use super::messages::metrics::{Range, Sample};
use crate::http::extract::{Path, Query};
use crate::http::{Answer, SharedCore};
use axum::Json;
use brood_api::{ErrorCode, SandboxState};
use brood_core::support::kibibytes;
use brood_core::{Error, Result};
use brood_wire::task::Task;
use std::time::{Duration, Instant, SystemTime};

/// The use of the CPU is averaged over this time.
const CPU_WINDOW: Duration = Duration::from_millis(100);
/// A range that ended this long ago still counts as reaching the present, because E2B samples at this interval.
const RECENT_SECONDS: u64 = 5;
const MAX_MEMINFO_BYTES: usize = 64 << 10;

/// The guest's memory in bytes, as its kernel counts it.
struct Memory {
    total: u64,
    available: u64,
    cached: u64,
}

pub async fn measure(
    core: SharedCore,
    Path(id): Path<String>,
    Query(Range { start, end }): Query<Range>,
) -> Answer<Json<Vec<Sample>>> {
    let sandbox = core.sandbox(&id)?.describe();
    let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
    let at = end.unwrap_or(now).min(now);
    if at + RECENT_SECONDS < now {
        return Err(unsupported("the history of metrics; ask for a range that reaches the present").into());
    }
    if sandbox.state == SandboxState::Paused || start.is_some_and(|start| start > at) {
        return Ok(Json(Vec::new()));
    }
    let worker = core.sandbox(&id)?.worker()?;
    let visit = Visit { core: core.0.clone(), id, user: None };
    let measuring = async {
        let cpu_before = worker.usage().await?.cpu;
        let began = Instant::now();
        tokio::time::sleep(CPU_WINDOW).await;
        let cpu_used = worker.usage().await?.cpu.saturating_sub(cpu_before);
        let busy_cpus = cpu_used.div_duration_f64(began.elapsed());
        let memory = read_memory(&visit).await?;
        let disk_used = worker.disk_bytes().await?;
        Ok(Sample {
            timestamp: humantime::format_rfc3339(SystemTime::UNIX_EPOCH + Duration::from_secs(at))
                .to_string(),
            timestamp_unix: at,
            cpu_count: sandbox.vcpus,
            cpu_used_pct: (busy_cpus * 100.0 / f64::from(sandbox.vcpus)).min(100.0),
            mem_total: memory.total,
            mem_used: memory.total.saturating_sub(memory.available),
            mem_cache: memory.cached,
            disk_total: u64::from(sandbox.disk_mib) << 20,
            disk_used,
        })
    };
    let sample = core.launcher.in_time("measuring the guest", measuring).await?;
    Ok(Json(vec![sample]))
}

async fn read_memory(visit: &Visit) -> Result<Memory> {
    let mut reading = visit.start(Task::Read("/proc/meminfo".into())).await?.opened().await?;
    let mut text = Vec::new();
    while text.len() < MAX_MEMINFO_BYTES
        && let Some(chunk) = reading.next().await?
    {
        text.extend(chunk);
    }
    let field = |name| match kibibytes(&String::from_utf8_lossy(&text), name) {
        Ok(count) => Ok(count.saturating_mul(1024)),
        Err(_) => Err(Error::new(ErrorCode::GuestFailed, format!("the guest's /proc/meminfo lacks {name}"))),
    };
    Ok(Memory { total: field("MemTotal:")?, available: field("MemAvailable:")?, cached: field("Cached:")? })
}
