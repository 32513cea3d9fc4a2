//! What a sandbox has used over time. The latest samples stay as they were taken, and older ones are merged.

use std::collections::VecDeque;

/// At one sample in 5 s, these cover a quarter of an hour.
const MAX_RECENT: usize = 180;
/// Older samples are merged into one for each period of this length.
const PERIOD_SECONDS: u64 = 300;
/// These cover a day.
const MAX_PERIODS: usize = 288;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sample {
    /// In seconds since 1970.
    pub at: u64,
    /// Of all its vCPUs together, from 0 to 100.
    pub cpu_percent: f64,
    pub memory: Memory,
    /// The room that its writable disk takes on the host.
    pub disk_bytes: u64,
}

/// In bytes, as the guest's kernel counts it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Memory {
    pub total: u64,
    pub used: u64,
    pub cached: u64,
}

#[derive(Default)]
pub struct Samples {
    recent: VecDeque<Sample>,
    /// Each has the time of its period's first sample, and the peaks of them all.
    periods: VecDeque<Sample>,
}

impl Sample {
    fn raise_to(&mut self, other: &Self) {
        self.cpu_percent = self.cpu_percent.max(other.cpu_percent);
        self.memory.total = self.memory.total.max(other.memory.total);
        self.memory.used = self.memory.used.max(other.memory.used);
        self.memory.cached = self.memory.cached.max(other.memory.cached);
        self.disk_bytes = self.disk_bytes.max(other.disk_bytes);
    }
}

impl Samples {
    /// It replaces a sample of the same second.
    pub fn add(&mut self, sample: Sample) {
        self.recent.pop_back_if(|last| last.at == sample.at);
        if self.recent.len() == MAX_RECENT
            && let Some(oldest) = self.recent.pop_front()
        {
            self.merge(oldest);
        }
        self.recent.push_back(sample);
    }

    fn merge(&mut self, sample: Sample) {
        if let Some(period) = self.periods.back_mut()
            && period.at / PERIOD_SECONDS == sample.at / PERIOD_SECONDS
        {
            return period.raise_to(&sample);
        }
        if self.periods.len() == MAX_PERIODS {
            self.periods.pop_front();
        }
        self.periods.push_back(sample);
    }

    pub fn latest(&self) -> Option<Sample> {
        self.recent.back().copied()
    }

    /// Both ends are included, and the oldest sample comes first.
    pub fn between(&self, start: u64, end: u64) -> Vec<Sample> {
        let all = self.periods.iter().chain(&self.recent);
        let mut found: Vec<_> = all.filter(|sample| (start..=end).contains(&sample.at)).copied().collect();
        // The host's date may have been set back.
        found.sort_by_key(|sample| sample.at);
        found
    }
}

#[test]
fn a_long_life_keeps_a_day_of_peaks_in_bounded_room() {
    const DAY: u64 = 86_400;
    const SPIKE_AT: u64 = 2 * DAY + 3600 + 35;
    let mut samples = Samples::default();
    for at in (0..=3 * DAY).step_by(5) {
        samples.add(Sample { at, cpu_percent: if at == SPIKE_AT { 90.0 } else { 1.0 }, ..Sample::default() });
    }
    let all = samples.between(0, u64::MAX);
    assert_eq!(all.len(), MAX_RECENT + MAX_PERIODS);
    assert!(all[0].at <= 2 * DAY);
    let peaks: Vec<_> =
        all.iter().filter(|sample| sample.cpu_percent > 1.0).map(|sample| sample.at).collect();
    assert_eq!(peaks, [2 * DAY + 3600]);
    assert_eq!(samples.between(3 * DAY - 10, 3 * DAY).len(), 3);
}
