//! The host's two clocks.

use std::time::{Duration, SystemTime};

/// One moment on both clocks. Pure code is given this, and reads no clock itself.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    /// Since the host booted. It outlasts the daemon, and no change of the date moves it.
    pub monotonic: Duration,
    pub date: SystemTime,
}

impl Now {
    pub fn read() -> Self {
        Self { monotonic: monotonic_now(), date: SystemTime::now() }
    }

    /// This long after the moment, as the API writes times.
    pub fn timestamp(self, ahead: Duration) -> String {
        format_date(self.date + ahead)
    }
}

pub fn monotonic_now() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::Monotonic).try_into().unwrap_or_default()
}

/// This long from now, as the API writes times.
pub fn timestamp(ahead: Duration) -> String {
    format_date(SystemTime::now() + ahead)
}

pub fn format_date(date: SystemTime) -> String {
    humantime::format_rfc3339_millis(date).to_string()
}

pub fn epoch_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis().try_into().unwrap_or(u64::MAX)
}
