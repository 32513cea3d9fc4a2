//! The limit on how fast a guest uses its disks or its network.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

/// How much unused time a guest can save up.
const BURST: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub requests: u64,
    /// In bytes.
    pub read: u64,
    pub written: u64,
}

impl std::ops::Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            requests: self.requests + other.requests,
            read: self.read + other.read,
            written: self.written + other.written,
        }
    }
}

pub struct Throttle {
    /// Bytes and requests a second.
    rates: [Option<NonZeroU64>; 2],
    counted: [u64; 2],
    /// When all that was counted will have been paid for.
    paid_at: [Instant; 2],
}

fn amounts(traffic: Traffic) -> [u64; 2] {
    [traffic.read + traffic.written, traffic.requests]
}

impl Throttle {
    pub fn new(rates: [Option<NonZeroU64>; 2], so_far: Traffic, now: Instant) -> Self {
        Self { rates, counted: amounts(so_far), paid_at: [now; 2] }
    }

    /// The traffic since the last call costs nothing.
    pub fn forgive(&mut self, so_far: Traffic) {
        self.counted = amounts(so_far);
    }

    /// How long to wait before the next request, given all traffic until now.
    pub fn delay(&mut self, so_far: Traffic, now: Instant) -> Duration {
        let before = std::mem::replace(&mut self.counted, amounts(so_far));
        let mut delay = Duration::ZERO;
        for (at, rate) in self.rates.iter().enumerate() {
            let Some(rate) = rate else { continue };
            let price = Duration::from_secs_f64((self.counted[at] - before[at]) as f64 / rate.get() as f64);
            self.paid_at[at] = self.paid_at[at].max(now) + price;
            delay = delay.max(self.paid_at[at].saturating_duration_since(now + BURST));
        }
        delay
    }
}

#[test]
fn the_tighter_rate_holds_and_idle_time_buys_one_burst() {
    for (size, expected_ms) in [(1000, 900), (50_000, 4900)] {
        let began = Instant::now() + Duration::from_secs(60);
        let mut traffic = Traffic::default();
        let mut throttle = Throttle::new([1_000_000, 100].map(NonZeroU64::new), traffic, Instant::now());
        let mut now = began;
        for _ in 0..100 {
            traffic = traffic + Traffic { requests: 1, read: size / 2, written: size / 2 };
            now += throttle.delay(traffic, now);
        }
        assert_eq!((now - began).as_millis(), expected_ms);
    }
}
