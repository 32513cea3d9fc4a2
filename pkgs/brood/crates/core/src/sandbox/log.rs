//! The latest things that have happened to a sandbox, for its owner to read. Only this daemon's memory has them.

use super::model::{Sandbox, Status};
use crate::clock::epoch_ms;
use serde::{Deserialize, Serialize};
use std::collections::VecDeque;
use std::time::SystemTime;

const MAX_ENTRIES: usize = 256;
const MAX_MESSAGE_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

/// What an entry is about.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Topic {
    Sandbox,
    Process,
}

#[derive(Clone, Debug)]
pub struct Entry {
    /// In milliseconds since 1970. No two entries have the same, so a reader can go on from just after its last one.
    pub at_ms: u64,
    pub level: Level,
    pub topic: Topic,
    pub message: String,
}

#[derive(Default)]
pub struct Log(VecDeque<Entry>);

impl Log {
    /// A long message is cut short, and the oldest entry may have to go.
    pub fn add(&mut self, level: Level, topic: Topic, message: &str) {
        let at_ms = self.0.back().map_or(0, |last| last.at_ms + 1).max(epoch_ms());
        if self.0.len() == MAX_ENTRIES {
            self.0.pop_front();
        }
        let message = message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].into();
        self.0.push_back(Entry { at_ms, level, topic, message });
    }

    /// Returns the oldest first. The sandbox's creation and its end come from its record, and so outlast the daemon.
    pub(super) fn entries(&self, sandbox: &Sandbox) -> Vec<Entry> {
        let entry = |at_ms, level, message| Entry { at_ms, level, topic: Topic::Sandbox, message };
        let before_all = self.0.front().map_or(u64::MAX, |first| first.at_ms - 1);
        let created_ms = ms_of(&sandbox.profile.created_at).min(before_all);
        let mut entries = vec![entry(created_ms, Level::Info, "the sandbox was created".into())];
        entries.extend(self.0.iter().cloned());
        if let Status::Ended(ended) = &sandbox.status {
            let after_all = self.0.back().map_or(created_ms, |last| last.at_ms) + 1;
            let level = if ended.cause.is_crash() { Level::Error } else { Level::Info };
            let message = format!("the sandbox ended: {}", ended.reason);
            entries.push(entry(ms_of(&ended.ended_at).max(after_all), level, message));
        }
        entries
    }
}

fn ms_of(timestamp: &str) -> u64 {
    let date = humantime::parse_rfc3339(timestamp).unwrap_or(SystemTime::UNIX_EPOCH);
    let since_1970 = date.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    since_1970.as_millis().try_into().unwrap_or_default()
}

#[test]
fn a_flood_keeps_the_latest_entries_short_and_apart_in_time() {
    let mut log = Log::default();
    for number in 0..1000 {
        log.add(Level::Info, Topic::Process, &format!("{number} {}", "é".repeat(500)));
    }
    assert_eq!(log.0.len(), MAX_ENTRIES);
    assert!(log.0.back().unwrap().message.starts_with("999 é"));
    assert!(log.0.iter().all(|entry| entry.message.len() <= MAX_MESSAGE_BYTES));
    assert!(log.0.iter().is_sorted_by(|earlier, later| earlier.at_ms < later.at_ms));
}
