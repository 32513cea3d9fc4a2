//! What a build has said, in lines, and how it ended.

use super::messages::{FailureReason, Level, LogEntry, Phase};
use brood_api::{BuildEvent, ErrorCode};
use brood_core::{Error, clock};
use std::collections::VecDeque;
use std::time::Duration;
use tokio::time::Instant;

/// A log drops its oldest lines to stay within this size. Each line costs its text and [`LINE_BYTES`].
const MAX_BYTES: usize = 1 << 20;
const LINE_BYTES: usize = 128;
const MAX_LINE: usize = 4096;
const MAX_PAGE: usize = 1000;

#[derive(Default)]
pub struct Log {
    lines: VecDeque<LogEntry>,
    bytes: usize,
    dropped_lines: usize,
    unfinished_line: String,
    /// The number of the last step that began, or 0 before the first.
    step: u32,
    end: Option<Ending>,
}

struct Ending {
    at: Instant,
    phase: Phase,
}

fn entry(level: Level, message: String) -> LogEntry {
    LogEntry { timestamp: clock::timestamp(Duration::ZERO), level, message }
}

impl Log {
    pub fn note(&mut self, event: BuildEvent) {
        match event {
            BuildEvent::Log { text } => {
                for piece in text.split_inclusive('\n') {
                    self.unfinished_line.push_str(piece);
                    if piece.ends_with('\n') || self.unfinished_line.len() > MAX_LINE {
                        self.finish_line();
                    }
                }
            }
            BuildEvent::Status { text } => self.say(Level::Info, text),
            BuildEvent::Step { number, of, line, text, cached } => {
                self.step = line;
                self.say(
                    Level::Info,
                    format!("[{number}/{of}] {text}{}", if cached { " (cached)" } else { "" }),
                );
            }
            BuildEvent::Layer { .. } | BuildEvent::Built { .. } | BuildEvent::Failed { .. } => {}
        }
    }

    fn finish_line(&mut self) {
        if !self.unfinished_line.is_empty() {
            let text = std::mem::take(&mut self.unfinished_line);
            self.say(Level::Info, text.trim_end_matches(['\r', '\n']).into());
        }
    }

    fn say(&mut self, level: Level, message: String) {
        self.finish_line();
        self.bytes += message.len() + LINE_BYTES;
        self.lines.push_back(entry(level, message));
        while self.bytes > MAX_BYTES
            && let Some(oldest) = self.lines.pop_front()
        {
            self.bytes -= oldest.message.len() + LINE_BYTES;
            self.dropped_lines += 1;
        }
    }

    pub fn end(&mut self, failure: Option<Error>) {
        self.finish_line();
        let phase = match failure.map(brood_api::Error::from) {
            None => Phase::Ready,
            Some(error) => {
                let step = match self.step {
                    _ if error.code == ErrorCode::StartupFailed => "finalize".into(),
                    0 => "base".into(),
                    number => number.to_string(),
                };
                self.say(Level::Error, error.message.clone());
                Phase::Error { reason: FailureReason { message: error.message, step } }
            }
        };
        self.end = Some(Ending { at: Instant::now(), phase });
    }

    pub fn ended_at(&self) -> Option<Instant> {
        self.end.as_ref().map(|end| end.at)
    }

    /// Returns the phase of a build that has been started.
    pub fn phase(&self) -> Phase {
        self.end.as_ref().map_or(Phase::Building, |end| end.phase.clone())
    }

    /// A client counts the lines that it gets to find its next offset, so a placeholder stands for each dropped line.
    pub fn page(&self, offset: usize, limit: Option<usize>) -> Vec<LogEntry> {
        let placeholder = entry(Level::Debug, "…".into());
        let dropped = std::iter::repeat_n(&placeholder, self.dropped_lines.saturating_sub(offset));
        let kept = self.lines.iter().skip(offset.saturating_sub(self.dropped_lines));
        let limit = limit.unwrap_or(MAX_PAGE).min(MAX_PAGE);
        dropped.chain(kept).take(limit).cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use brood_core::Error;
    use serde_json::json;

    fn texts(page: Vec<LogEntry>) -> Vec<String> {
        page.into_iter().map(|entry| entry.message).collect()
    }

    #[test]
    fn output_becomes_lines_whose_numbers_never_change() {
        let mut log = Log::default();
        for text in ["a", "b\r\nc\n\nd"] {
            log.note(BuildEvent::Log { text: text.into() });
        }
        log.end(None);
        assert_eq!(texts(log.page(0, None)), ["ab", "c", "", "d"]);
        for number in 4..20_000 {
            log.note(BuildEvent::Log { text: format!("{number}\n") });
        }
        assert!(log.lines.len() < 10_000);
        assert_eq!(texts(log.page(3, Some(2))), ["…", "…"]);
        assert_eq!(texts(log.page(19_998, None)), ["19998", "19999"]);
    }

    #[test]
    fn a_failure_names_its_step() {
        let cases = [
            (0, ErrorCode::PullFailed, "base"),
            (3, ErrorCode::StepFailed, "3"),
            (3, ErrorCode::StartupFailed, "finalize"),
        ];
        for (step, code, name) in cases {
            let mut log = Log { step, ..Log::default() };
            log.end(Some(Error::new(code, "no")));
            assert_eq!(
                json!(log.phase()),
                json!({"status": "error", "reason": {"message": "no", "step": name}})
            );
        }
    }
}
