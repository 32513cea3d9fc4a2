//! What a build has said, in lines, and how it ended.

use crate::error::flatten;
use brood_api::{BuildEvent, ErrorCode};
use serde::Serialize;
use serde_json::{Value, json};
use std::collections::VecDeque;
use std::time::Duration;
use tokio::time::Instant;

/// Past it the oldest lines go. Each costs its text and [`LINE_BYTES`].
const MAX_BYTES: usize = 1 << 20;
const LINE_BYTES: usize = 128;
const MAX_LINE: usize = 4096;
const MAX_PAGE: usize = 1000;

#[derive(Serialize)]
struct Line {
    timestamp: String,
    level: &'static str,
    message: String,
}

#[derive(Default)]
pub struct Log {
    lines: VecDeque<Line>,
    bytes: usize,
    dropped: usize,
    unfinished: String,
    /// The last that began.
    step: u32,
    /// With the reason, if it failed.
    end: Option<(Instant, Option<Value>)>,
}

impl Log {
    pub fn note(&mut self, event: BuildEvent) {
        match event {
            BuildEvent::Log { text } => {
                for piece in text.split_inclusive('\n') {
                    self.unfinished.push_str(piece);
                    if piece.ends_with('\n') || self.unfinished.len() > MAX_LINE {
                        self.finish_line();
                    }
                }
            }
            BuildEvent::Status { text } => self.say("info", text),
            BuildEvent::Step { number, of, line, text, cached } => {
                self.step = line;
                self.say("info", format!("[{number}/{of}] {text}{}", if cached { " (cached)" } else { "" }));
            }
            BuildEvent::Layer { .. } | BuildEvent::Built { .. } | BuildEvent::Failed { .. } => {}
        }
    }

    fn finish_line(&mut self) {
        if !self.unfinished.is_empty() {
            let text = std::mem::take(&mut self.unfinished);
            self.say("info", text.trim_end_matches(['\r', '\n']).into());
        }
    }

    fn say(&mut self, level: &'static str, message: String) {
        self.finish_line();
        self.bytes += message.len() + LINE_BYTES;
        self.lines.push_back(Line { timestamp: crate::timestamp(Duration::ZERO), level, message });
        while self.bytes > MAX_BYTES
            && let Some(oldest) = self.lines.pop_front()
        {
            (self.bytes, self.dropped) = (self.bytes - oldest.message.len() - LINE_BYTES, self.dropped + 1);
        }
    }

    pub fn end(&mut self, failure: Option<anyhow::Error>) {
        self.finish_line();
        let reason = failure.as_ref().map(flatten).map(|error| {
            // By it, the SDKs point at the line of the user's program.
            let step = match (error.code, self.step) {
                (ErrorCode::StartupFailed, _) => "finalize".into(),
                (_, 0) => "base".into(),
                (_, step) => step.to_string(),
            };
            self.say("error", error.message.clone());
            json!({"message": error.message, "step": step})
        });
        self.end = Some((Instant::now(), reason));
    }

    pub fn ended_at(&self) -> Option<Instant> {
        self.end.as_ref().map(|(at, _)| *at)
    }

    pub fn has_ended(&self) -> bool {
        self.end.is_some()
    }

    /// A client counts the lines that it gets to find its next offset, so one stands in for each that is gone.
    pub fn describe(&self, offset: usize, limit: Option<usize>) -> Value {
        let gone =
            Line { timestamp: crate::timestamp(Duration::ZERO), level: "debug", message: "…".into() };
        let lines = std::iter::repeat_n(&gone, self.dropped.saturating_sub(offset));
        let lines = lines.chain(self.lines.iter().skip(offset.saturating_sub(self.dropped)));
        let page: Vec<_> = lines.take(limit.unwrap_or(MAX_PAGE).min(MAX_PAGE)).collect();
        let texts: Vec<_> = page.iter().map(|line| &line.message).collect();
        let mut answer = json!({"status": "building", "logs": texts, "logEntries": page});
        match &self.end {
            Some((_, Some(reason))) => {
                (answer["status"], answer["reason"]) = (json!("error"), reason.clone())
            }
            Some((_, None)) => answer["status"] = json!("ready"),
            None => {}
        }
        answer
    }
}

#[test]
fn output_becomes_lines_whose_numbers_never_change() {
    let mut log = Log::default();
    ["a", "b\r\nc\n\nd"].into_iter().for_each(|text| log.note(BuildEvent::Log { text: text.into() }));
    log.end(None);
    assert_eq!(log.describe(0, None)["logs"], json!(["ab", "c", "", "d"]));
    (4..20_000).for_each(|number| log.note(BuildEvent::Log { text: format!("{number}\n") }));
    assert!(log.lines.len() < 10_000);
    assert_eq!(log.describe(3, Some(2))["logs"], json!(["…", "…"]));
    assert_eq!(log.describe(19_998, None)["logs"], json!(["19998", "19999"]));
}
