//! The queries for a sandbox's log, and its entries.

use brood_core::sandbox::log::Level;
use serde::{Deserialize, Serialize};

#[derive(Deserialize)]
pub struct Filter {
    /// In milliseconds since 1970. The older route calls it `start`.
    #[serde(alias = "start")]
    pub cursor: Option<u64>,
    pub limit: Option<usize>,
    #[serde(default)]
    pub direction: Direction,
    /// The lowest that is wanted.
    pub level: Option<Level>,
    pub search: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Direction {
    #[default]
    Forward,
    Backward,
}

#[derive(Serialize)]
pub struct LogEntry {
    pub timestamp: String,
    pub level: Level,
    pub message: String,
    pub fields: Fields,
}

#[derive(Serialize)]
pub struct Fields {
    pub logger: &'static str,
}

#[derive(Serialize)]
pub struct Logs {
    pub logs: Vec<LogEntry>,
}

/// The older route gives each entry twice.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct OlderLogs {
    pub logs: Vec<Line>,
    pub log_entries: Vec<LogEntry>,
}

#[derive(Serialize)]
pub struct Line {
    pub timestamp: String,
    /// An object in JSON, which E2B's CLI reads.
    pub line: String,
}
