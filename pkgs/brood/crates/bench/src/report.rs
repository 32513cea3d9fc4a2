//! Figures, the targets that they are held to, and the table of both.

use crate::host::{self, Counters};
use anyhow::Result;
use serde_json::{Value, json};

/// With fewer samples, the 99th percentile is the highest one.
const SAMPLES_FOR_A_P99: usize = 100;

/// Samples of one quantity, in order.
#[derive(Clone)]
pub struct Figure {
    samples: Vec<f64>,
    counters: Option<Counters>,
}

impl Figure {
    pub fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        Self { samples, counters: None }
    }

    pub fn sample(count: usize, mut once: impl FnMut() -> Result<f64>) -> Result<Self> {
        Ok(Self::of((0..count).map(|_| once()).collect::<Result<_>>()?))
    }

    /// `once` also gives what the VM did in that time. The last sample's counters are kept.
    pub fn sample_with_counters(
        count: usize,
        mut once: impl FnMut() -> Result<(f64, Counters)>,
    ) -> Result<Self> {
        let mut last = Counters::default();
        let figure = Self::sample(count, || {
            let (sample, counters) = once()?;
            last = counters;
            Ok(sample)
        })?;
        Ok(figure.with(last))
    }

    pub fn with(self, counters: Counters) -> Self {
        Self { counters: Some(counters), ..self }
    }

    /// By nearest rank, so that it is a value that was measured.
    fn percentile(&self, percent: usize) -> f64 {
        self.samples[(self.samples.len() * percent).div_ceil(100).max(1) - 1]
    }

    pub fn median(&self) -> f64 {
        self.percentile(50)
    }

    fn has_too_few_for_a_p99(&self) -> bool {
        (2..SAMPLES_FOR_A_P99).contains(&self.samples.len())
    }

    /// In the order of [`HEADINGS`].
    fn cells(&self) -> [String; 6] {
        let tail =
            |percent| if self.samples.len() > 1 { short(self.percentile(percent)) } else { String::new() };
        let exits = self.counters.map(|it| it.exits.to_string()).unwrap_or_default();
        let faults = self.counters.map(|it| it.faults.to_string()).unwrap_or_default();
        [self.samples.len().to_string(), short(self.median()), tail(99), tail(100), exits, faults]
    }
}

impl From<f64> for Figure {
    fn from(value: f64) -> Self {
        Self::of(vec![value])
    }
}

/// With three or four digits that matter.
pub fn short(value: f64) -> String {
    let decimals = match value.abs() {
        1000.0.. => 0,
        100.0.. => 1,
        0.1.. => 2,
        _ => 4,
    };
    format!("{value:.decimals$}")
}

#[derive(Clone)]
pub struct Row {
    pub key: String,
    pub unit: &'static str,
    pub brood: Figure,
    /// What it is compared with.
    pub peer: Option<Figure>,
    most_ratio: Option<f64>,
    most: Option<f64>,
    least: Option<f64>,
}

impl Row {
    pub fn new(key: impl Into<String>, unit: &'static str, brood: impl Into<Figure>) -> Self {
        Self {
            key: key.into(),
            unit,
            brood: brood.into(),
            peer: None,
            most_ratio: None,
            most: None,
            least: None,
        }
    }

    pub fn beside(self, peer: Option<impl Into<Figure>>) -> Self {
        Self { peer: peer.map(Into::into), ..self }
    }

    pub fn within(self, ratio: f64) -> Self {
        Self { most_ratio: Some(ratio), ..self }
    }

    pub fn at_most(self, most: f64) -> Self {
        Self { most: Some(most), ..self }
    }

    /// For a rate, which has no other target.
    pub fn at_least(self, least: f64) -> Self {
        Self { least: Some(least), ..self }
    }

    pub fn ratio(&self) -> Option<f64> {
        Some(self.brood.median() / self.peer.as_ref()?.median())
    }

    /// The median is held to the bound, and the 99th percentile to twice that. `None` if it has no bound to judge by.
    fn is_met(&self) -> Option<bool> {
        if let Some(least) = self.least {
            return Some(self.brood.median() >= least);
        }
        let relative = self.most_ratio.zip(self.peer.as_ref()).map(|(ratio, peer)| ratio * peer.median());
        let bound = relative.into_iter().chain(self.most).min_by(f64::total_cmp)?;
        Some(self.brood.median() <= bound && self.brood.percentile(99) <= 2.0 * bound)
    }

    /// In words.
    fn target(&self) -> Option<String> {
        let mut bounds = Vec::new();
        bounds.extend(self.most_ratio.map(|ratio| format!("{ratio}x")));
        bounds.extend(self.most.map(|most| format!("{most} {}", self.unit)));
        bounds.extend(self.least.map(|least| format!("at least {least}")));
        (!bounds.is_empty()).then(|| bounds.join(" and "))
    }

    fn json(&self) -> Value {
        json!({
            "brood": self.brood.median(),
            "peer": self.peer.as_ref().map(Figure::median),
            "unit": self.unit,
            "p99": self.brood.percentile(99),
            "samples": self.brood.samples.len(),
            "ratio": self.ratio(),
            "target": self.target(),
            "met": self.is_met(),
        })
    }
}

const HEADINGS: [&str; 6] = ["n", "p50", "p99", "max", "exits", "faults"];

/// One side's columns of the table.
fn columns([count, p50, p99, max, exits, faults]: [String; 6]) -> String {
    format!("{count:>5}{p50:>9}{p99:>9}{max:>9}{exits:>7}{faults:>7}")
}

pub struct Report {
    pub rows: Vec<Row>,
}

impl Report {
    pub fn begin(has_peer: bool) -> Result<Self> {
        let clock = std::env::var("BROOD_LAB_CLOCK").unwrap_or_else(|_| "hardware".into());
        println!("On the {clock} clock, apart from `policy`, which is native.");
        if has_peer {
            println!("Firecracker is unjailed, while brood's workers have their jail and seccomp filter.");
        }
        if host::has_mitigations_off()? {
            println!("The host's kernel has its CPU mitigations off.");
        }
        println!("Each row has brood, and then what it is compared with.\n");
        let headings = columns(HEADINGS.map(String::from));
        println!("{:26}{headings}  |{headings}{:>8}  target", "", "ratio");
        Ok(Self { rows: Vec::new() })
    }

    pub fn add(&mut self, row: Row) {
        let brood = columns(row.brood.cells());
        let peer = columns(row.peer.as_ref().map(Figure::cells).unwrap_or_default());
        let ratio = row.ratio().map(|ratio| format!("{ratio:.3}")).unwrap_or_default();
        let target = row.target().unwrap_or_default();
        let verdict = match row.is_met() {
            Some(true) => ": met",
            Some(false) => ": MISSED",
            None => "",
        };
        println!("{:21}{:5}{brood}  |{peer}{ratio:>8}  {target}{verdict}", row.key, row.unit);
        self.rows.push(row);
    }

    pub fn json(&self) -> Value {
        Value::Object(self.rows.iter().map(|row| (row.key.clone(), row.json())).collect())
    }

    /// Says whether no target was missed.
    pub fn conclude(&self) -> bool {
        println!();
        let mut figures = self.rows.iter().flat_map(|row| [&row.brood].into_iter().chain(&row.peer));
        if figures.any(Figure::has_too_few_for_a_p99) {
            println!("Where n is under {SAMPLES_FOR_A_P99}, the p99 is the maximum.");
        }
        let missed: Vec<_> =
            self.rows.iter().filter(|row| row.is_met() == Some(false)).map(|row| &*row.key).collect();
        let judged = self.rows.iter().filter_map(Row::is_met).count();
        println!("{} of {judged} targets met. Missed: {missed:?}", judged - missed.len());
        missed.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(samples: &[f64]) -> Row {
        Row::new("key", "ms", Figure::of(samples.into()))
    }

    #[test]
    fn a_target_binds_the_median_and_twice_that_the_tail() {
        let is_met = |samples| row(samples).beside(Some(4.0)).within(0.5).is_met();
        assert_eq!(is_met(&[4.0, 1.0, 2.0]), Some(true));
        assert_eq!(is_met(&[1.0, 1.0, 4.1]), Some(false));
        assert_eq!(is_met(&[2.1, 2.1, 1.0]), Some(false));
    }

    #[test]
    fn a_ratio_needs_a_peer_and_the_tighter_of_two_bounds_counts() {
        assert_eq!(row(&[2.0]).within(0.5).is_met(), None);
        assert_eq!(row(&[2.0]).beside(Some(9.0)).within(0.5).at_most(1.0).is_met(), Some(false));
    }

    #[test]
    fn a_rate_must_reach_its_target() {
        assert_eq!(row(&[80.0]).at_least(80.0).is_met(), Some(true));
        assert_eq!(row(&[79.9]).at_least(80.0).is_met(), Some(false));
    }

    #[test]
    fn the_p99_is_the_maximum_exactly_when_the_report_says_so() {
        for count in [2, 99, 100, 250] {
            let figure = Figure::of((1..=count).map(f64::from).collect());
            assert_eq!(figure.has_too_few_for_a_p99(), figure.percentile(99) == f64::from(count));
        }
    }

    #[test]
    fn json_has_each_row_with_its_target() {
        let row = row(&[1.0, 2.0, 9.0]).beside(Some(8.0)).within(0.5).at_most(25.0);
        let expected = json!({"key": {
            "brood": 2.0, "peer": 8.0, "unit": "ms", "p99": 9.0, "samples": 3,
            "ratio": 0.25, "target": "0.5x and 25 ms", "met": false,
        }});
        assert_eq!(Report { rows: vec![row] }.json(), expected);
    }
}
