//! Lines that tell the reader of a log that a silent build is still at work.

use super::notice;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

/// A build that ends sooner prints no reminder.
const SHORTEST_SILENCE: Duration = Duration::from_secs(5);
const LONGEST_SILENCE: Duration = Duration::from_mins(1);
const TICK: Duration = Duration::from_millis(500);

/// Prints on standard error from a thread of its own, until it is dropped.
pub struct Reminders(Arc<Mutex<State>>);

struct State {
    activity: String,
    began: Instant,
    last_output: Instant,
    /// A reminder would break up the build's own line.
    mid_line: bool,
    has_ended: bool,
}

impl Reminders {
    pub fn start() -> Self {
        let state = Arc::new(Mutex::new(State::new(Instant::now())));
        let shared = state.clone();
        // A build goes on without reminders if there is no thread to be had.
        let _ = thread::Builder::new().spawn(move || remind(&shared));
        Self(state)
    }

    pub fn set_activity(&self, activity: &str) {
        lock(&self.0).activity = activity.into();
    }

    /// Call it before that output is written.
    pub fn note_output(&self, text: &str) {
        let mut state = lock(&self.0);
        state.last_output = Instant::now();
        state.mid_line = !text.ends_with('\n');
    }
}

impl Drop for Reminders {
    fn drop(&mut self) {
        lock(&self.0).has_ended = true;
    }
}

fn remind(state: &Mutex<State>) {
    loop {
        thread::sleep(TICK);
        // The lock is held while printing, so that no reminder comes after the build's end.
        let mut state = lock(state);
        if state.has_ended {
            return;
        }
        if let Some(reminder) = state.take_due(Instant::now()) {
            notice(&reminder);
        }
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    fn new(now: Instant) -> Self {
        let activity = "preparing the template".into();
        Self { activity, began: now, last_output: now, mid_line: false, has_ended: false }
    }

    /// Reminders grow rarer as the build goes on, so that a long one does not flood its log.
    fn take_due(&mut self, now: Instant) -> Option<String> {
        let elapsed = now - self.began;
        let allowed_silence = (elapsed / 4).clamp(SHORTEST_SILENCE, LONGEST_SILENCE);
        if self.mid_line || now - self.last_output < allowed_silence {
            return None;
        }
        self.last_output = now;
        Some(format!("{} ({} s so far)", self.activity, elapsed.as_secs()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn due_at(state: &mut State, second: u64) -> Option<String> {
        state.take_due(state.began + Duration::from_secs(second))
    }

    #[test]
    fn a_silent_build_is_reported_after_5_seconds_and_then_at_least_each_minute() {
        let mut state = State::new(Instant::now());
        let seconds: Vec<_> = (0..3600).filter(|second| due_at(&mut state, *second).is_some()).collect();
        assert_eq!(seconds[..5], [5, 10, 15, 20, 27]);
        assert_eq!(seconds.windows(2).map(|pair| pair[1] - pair[0]).max(), Some(60));
    }

    #[test]
    fn a_reminder_waits_for_silence_and_for_the_end_of_a_line() {
        let mut state = State::new(Instant::now());
        state.activity = "making the snapshot".into();
        state.last_output += Duration::from_secs(4);
        assert_eq!(due_at(&mut state, 8), None);
        assert_eq!(due_at(&mut state, 9).unwrap(), "making the snapshot (9 s so far)");
        state.mid_line = true;
        assert_eq!(due_at(&mut state, 100), None);
    }
}
