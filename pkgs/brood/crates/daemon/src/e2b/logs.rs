//! Reading a sandbox's log.

use super::killed_logs::KilledLogs;
use super::messages::logs::{Direction, Fields, Filter, Line, LogEntry, Logs, OlderLogs};
use super::sandboxes;
use crate::http::extract::{Path, Query};
use crate::http::{Answer, SharedCore, Who};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use brood_core::clock::format_date;
use brood_core::host::keys::Caller;
use brood_core::sandbox::log::{Entry, Topic};
use brood_core::{Core, Result};
use serde_json::json;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

pub async fn entries(
    core: SharedCore,
    killed: State<Arc<KilledLogs>>,
    caller: Who,
    Path(id): Path<String>,
    Query(filter): Query<Filter>,
) -> Answer<Json<Logs>> {
    let whole_log = find(&core, &killed, &caller, &id)?;
    Ok(Json(Logs { logs: select(whole_log, &filter) }))
}

/// Answers the older route.
pub async fn lines(
    core: SharedCore,
    killed: State<Arc<KilledLogs>>,
    caller: Who,
    id: Path<String>,
    filter: Query<Filter>,
) -> Answer<Json<OlderLogs>> {
    let Json(selected) = entries(core, killed, caller, id, filter).await?;
    let lines = selected.logs.iter().map(as_line).collect();
    Ok(Json(OlderLogs { logs: lines, log_entries: selected.logs }))
}

fn as_line(entry: &LogEntry) -> Line {
    let line = json!({ "level": entry.level, "logger": entry.fields.logger, "message": entry.message });
    Line { timestamp: entry.timestamp.clone(), line: line.to_string() }
}

/// Kills a sandbox, whose log can be read for a while longer.
pub async fn keep_and_kill(
    core: SharedCore,
    killed: State<Arc<KilledLogs>>,
    Path(id): Path<String>,
) -> Answer<StatusCode> {
    killed.keep(&core.sandbox(&id)?);
    sandboxes::kill(core, Path(id)).await
}

/// Unlike the protocol's other routes, these answer for a sandbox that has ended.
fn find(core: &Core, killed: &KilledLogs, caller: &Caller, id: &str) -> Result<Vec<Entry>> {
    match core.sandboxes.registry.get_for(caller, id) {
        Ok(sandbox) => Ok(sandbox.log_entries()),
        Err(unknown) => killed.find(caller, id).ok_or(unknown),
    }
}

fn select(mut entries: Vec<Entry>, filter: &Filter) -> Vec<LogEntry> {
    entries.retain(|entry| passes(filter, entry));
    if filter.direction == Direction::Backward {
        entries.reverse();
    }
    entries.into_iter().take(filter.limit.unwrap_or(usize::MAX)).map(describe).collect()
}

fn passes(filter: &Filter, entry: &Entry) -> bool {
    let is_reached = |cursor| match filter.direction {
        Direction::Forward => entry.at_ms >= cursor,
        Direction::Backward => entry.at_ms <= cursor,
    };
    filter.cursor.is_none_or(is_reached)
        && filter.level.is_none_or(|lowest| entry.level >= lowest)
        && filter.search.as_ref().is_none_or(|text| entry.message.contains(text))
}

fn describe(Entry { at_ms, level, topic, message }: Entry) -> LogEntry {
    let logger = match topic {
        Topic::Sandbox => "sandbox",
        Topic::Process => "process",
    };
    let timestamp = format_date(SystemTime::UNIX_EPOCH + Duration::from_millis(at_ms));
    LogEntry { timestamp, level, message, fields: Fields { logger } }
}
