//! Figures, the targets that they are held to, and the table of both.

use crate::host::Counters;
use serde_json::json;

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

    pub fn with(self, counters: Counters) -> Self {
        Self { counters: Some(counters), ..self }
    }

    /// By nearest rank, so that it is a value that was measured.
    pub fn percentile(&self, percent: usize) -> f64 {
        self.samples[(self.samples.len() * percent).div_ceil(100).max(1) - 1]
    }

    pub fn median(&self) -> f64 {
        self.percentile(50)
    }

    fn columns(figure: Option<&Self>) -> String {
        let spread = |percent| {
            figure.filter(|it| percent == 50 || it.samples.len() > 1).map(|it| it.percentile(percent))
        };
        let [p50, p99, max] = [50, 99, 100].map(|percent| spread(percent).map_or(String::new(), short));
        let counters =
            figure.and_then(|it| it.counters).map(|it| [it.exits, it.faults].map(|n| n.to_string()));
        let [exits, faults] = counters.unwrap_or_default();
        format!("{p50:>9}{p99:>9}{max:>9}{exits:>7}{faults:>7}")
    }
}

impl From<f64> for Figure {
    fn from(value: f64) -> Self {
        Self::of(vec![value])
    }
}

/// With three or four digits that matter.
pub fn short(value: f64) -> String {
    let decimals = [1000.0, 100.0, 10.0, 0.1].iter().take_while(|bound| value.abs() < **bound).count();
    format!("{value:.*}", if decimals == 4 { 4 } else { decimals.min(2) })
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
}

impl Row {
    pub fn new(key: impl Into<String>, unit: &'static str, brood: impl Into<Figure>) -> Self {
        Self { key: key.into(), unit, brood: brood.into(), peer: None, most_ratio: None, most: None }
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

    pub fn ratio(&self) -> Option<f64> {
        Some(self.brood.median() / self.peer.as_ref()?.median())
    }

    /// The median is held to the bound, and the 99th percentile to twice that. `None` if it has no bound to judge by.
    fn is_met(&self) -> Option<bool> {
        let relative = self.most_ratio.zip(self.peer.as_ref()).map(|(ratio, peer)| ratio * peer.median());
        let bound = relative.into_iter().chain(self.most).min_by(f64::total_cmp)?;
        Some(self.brood.median() <= bound && self.brood.percentile(99) <= 2.0 * bound)
    }
}

pub struct Report {
    pub rows: Vec<Row>,
}

impl Report {
    pub fn begin() -> Self {
        let clock = std::env::var("BROOD_LAB_CLOCK").unwrap_or_else(|_| "hardware".into());
        println!("On the {clock} clock. Each row has brood, and then what it is compared with.\n");
        let half = format!("{:>9}{:>9}{:>9}{:>7}{:>7}", "p50", "p99", "max", "exits", "faults");
        println!("{:30}{half}  |{half}{:>8}  target", "", "ratio");
        Self { rows: Vec::new() }
    }

    pub fn add(&mut self, row: Row) {
        let ratio = row.ratio().map(|ratio| format!("{ratio:.2}")).unwrap_or_default();
        let bounds =
            [row.most_ratio.map(|it| format!("{it}x")), row.most.map(|it| format!("{it} {}", row.unit))];
        let verdict = row.is_met().map_or("", |is_met| if is_met { ": met" } else { ": MISSED" });
        let target = Vec::from_iter(bounds.into_iter().flatten()).join(" and ");
        let [brood, peer] = [Some(&row.brood), row.peer.as_ref()].map(Figure::columns);
        println!("{:22}{:8}{brood}  |{peer}{ratio:>8}  {target}{verdict}", row.key, row.unit);
        self.rows.push(row);
    }

    pub fn json(&self) -> String {
        let entry = |row: &Row| {
            let figures = json!({"brood": row.brood.median(), "peer": row.peer.as_ref().map(Figure::median), "unit": row.unit});
            (row.key.clone(), figures)
        };
        format!("{:#}", serde_json::Value::Object(self.rows.iter().map(entry).collect()))
    }

    /// Says whether no target was missed.
    pub fn conclude(&self) -> bool {
        let missed: Vec<_> =
            self.rows.iter().filter(|row| row.is_met() == Some(false)).map(|row| &*row.key).collect();
        let judged = self.rows.iter().filter_map(Row::is_met).count();
        println!("\n{} of {judged} targets met. Missed: {missed:?}", judged - missed.len());
        missed.is_empty()
    }
}

#[test]
fn a_target_binds_the_median_and_twice_that_the_tail() {
    let row = |samples: &[f64]| Row::new("", "ms", Figure::of(samples.into())).within(0.5);
    let is_met = |samples| row(samples).beside(Some(4.0)).is_met();
    assert_eq!(
        [&[4.0, 1.0, 2.0], &[1.0, 1.0, 4.1], &[2.1, 2.1, 1.0]].map(|it| is_met(it)),
        [Some(true), Some(false), Some(false)]
    );
    assert_eq!(
        [row(&[2.0]).is_met(), row(&[2.0]).beside(Some(9.0)).at_most(1.0).is_met()],
        [None, Some(false)]
    );
}
