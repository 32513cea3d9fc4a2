//! When a leased guest is told the time again.
//!
//! A guest's clock runs on the host's raw counter, so it misses each step and slew of the host's date. The worker looks
//! for those whenever it is awake, which costs the guest nothing.

use rustix::time::{ClockId, clock_gettime};
use std::time::Duration;

/// A guest's counter drifts a little by itself, and an idle worker has to wake to see a step.
const PERIOD: Duration = Duration::from_secs(30);
/// The host's date may move this far from its counter before the period is over.
const MAX_SHIFT: Duration = Duration::from_millis(50);

/// The host's two clocks at one moment.
#[derive(Clone, Copy, Default)]
pub struct Reading {
    /// The time since 1970.
    pub date: Duration,
    /// The time since the host booted, which nothing corrects.
    counter: Duration,
}

impl Reading {
    pub fn now() -> Self {
        let read = |clock| clock_gettime(clock).try_into().unwrap_or_default();
        Self { date: read(ClockId::Realtime), counter: read(ClockId::MonotonicRaw) }
    }

    /// How long a guest that was given this reading can go on with it.
    pub fn time_left(self, now: Self) -> Duration {
        let elapsed = now.counter.saturating_sub(self.counter);
        let guests_date = self.date + elapsed;
        if guests_date.abs_diff(now.date) > MAX_SHIFT {
            Duration::ZERO
        } else {
            PERIOD.saturating_sub(elapsed)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(date_millis: u64, counter_millis: u64) -> Reading {
        Reading { date: Duration::from_millis(date_millis), counter: Duration::from_millis(counter_millis) }
    }

    #[test]
    fn a_guest_is_left_alone_for_a_period_while_the_date_keeps_to_the_counter() {
        let given = reading(900_000, 5_000);
        assert_eq!(given.time_left(reading(910_005, 15_000)), Duration::from_secs(20));
        assert_eq!(given.time_left(reading(931_000, 36_000)), Duration::ZERO);
    }

    #[test]
    fn a_step_or_a_fast_slew_in_either_direction_is_passed_on_at_once() {
        let given = reading(900_000, 5_000);
        for date in [0, 900_940, 901_060, 4_501_000] {
            assert_eq!(given.time_left(reading(date, 6_000)), Duration::ZERO, "{date}");
        }
    }
}
