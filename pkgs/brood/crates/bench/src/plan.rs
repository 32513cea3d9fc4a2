//! All that the benchmark can measure, in the order of its report.

use crate::bench::Bench;
use crate::report::Row;
use crate::{bulk, clients, density, latency, lifecycle, load, policy, templates};
use anyhow::{Result, bail};

type Take = fn(&Bench) -> Result<Vec<Row>>;

/// The least that can be measured alone. `--only` picks it by its part or by one of its keys.
pub struct Measurement {
    part: &'static str,
    /// Of its main rows.
    pub keys: &'static [&'static str],
    pub take: Take,
}

const ALL: &[Measurement] = &[
    Measurement { part: "warm", keys: &["hot"], take: latency::hot },
    Measurement { part: "warm", keys: &["rival_pool"], take: latency::rival_pool },
    Measurement { part: "warm", keys: &["floor", "hot_vs_floor"], take: latency::floor },
    Measurement { part: "warm", keys: &["parked"], take: latency::parked },
    Measurement { part: "warm", keys: &["restore"], take: latency::restore },
    Measurement { part: "warm", keys: &["python"], take: latency::python },
    Measurement { part: "warm", keys: &["unrehearsed"], take: latency::unrehearsed },
    Measurement { part: "cold", keys: &["cold"], take: latency::cold },
    Measurement { part: "templates", keys: &["hot_1gib", "restore_1gib"], take: templates::e2b_size },
    Measurement { part: "templates", keys: &["hot_startup", "restore_startup"], take: templates::startup },
    Measurement { part: "clients", keys: &["cli"], take: clients::cli },
    Measurement { part: "clients", keys: &["e2b_sdk", "e2b_sdk_client"], take: clients::e2b_sdk },
    Measurement { part: "run_code", keys: &["run_code"], take: templates::run_code },
    Measurement { part: "lifecycle", keys: &["fork"], take: lifecycle::fork },
    Measurement { part: "lifecycle", keys: &["checkpoint"], take: lifecycle::checkpoint },
    Measurement { part: "lifecycle", keys: &["fork_large"], take: lifecycle::fork_large },
    Measurement { part: "lifecycle", keys: &["pause", "resume"], take: lifecycle::pause },
    Measurement { part: "load", keys: &["steady"], take: load::steady },
    Measurement { part: "load", keys: &["sustained"], take: load::sustained },
    Measurement { part: "bursts", keys: &["burst_hot"], take: load::burst_hot },
    Measurement { part: "bursts", keys: &["burst_empty"], take: load::burst_empty },
    Measurement { part: "memory", keys: &["memory"], take: density::memory },
    Measurement { part: "idle", keys: &["idle_cpu", "idle_cpu_parked"], take: density::idle },
    Measurement { part: "disk", keys: &["disk"], take: bulk::disk },
    Measurement { part: "net", keys: &["net"], take: bulk::net },
    Measurement { part: "growth", keys: &["growth"], take: density::growth },
    Measurement { part: "policy", keys: &["policy"], take: policy::policy },
];

impl Measurement {
    fn answers_to(&self, name: &str) -> bool {
        self.part == name || self.keys.contains(&name)
    }
}

/// With no names, all of them.
pub fn select(names: &[String]) -> Result<Vec<&'static Measurement>> {
    for name in names {
        if !ALL.iter().any(|measurement| measurement.answers_to(name)) {
            bail!("no row or part is named {name:?}. These are the parts, with their rows:{}", list());
        }
    }
    let is_wanted = |measurement: &&Measurement| {
        names.is_empty() || names.iter().any(|name| measurement.answers_to(name))
    };
    Ok(ALL.iter().filter(is_wanted).collect())
}

fn list() -> String {
    let mut text = String::new();
    for part in ALL.chunk_by(|one, next| one.part == next.part) {
        let keys: Vec<_> = part.iter().flat_map(|measurement| measurement.keys).copied().collect();
        text += &format!("\n  {}: {}", part[0].part, keys.join(", "));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keys_for(names: &[&str]) -> Result<Vec<&'static str>> {
        let names: Vec<_> = names.iter().map(ToString::to_string).collect();
        Ok(select(&names)?.iter().flat_map(|measurement| measurement.keys).copied().collect())
    }

    #[test]
    fn rows_and_parts_are_each_measured_once_in_the_order_of_the_report() {
        let keys = keys_for(&["bursts", "fork", "hot", "burst_hot"]).unwrap();
        assert_eq!(keys, ["hot", "fork", "burst_hot", "burst_empty"]);
        assert_eq!(select(&[]).unwrap().len(), ALL.len());
    }

    #[test]
    fn an_unknown_name_is_refused_with_the_known_ones() {
        let complaint = keys_for(&["hot", "frok"]).unwrap_err().to_string();
        assert!(complaint.contains("\"frok\""));
        assert!(complaint.contains("lifecycle: fork, checkpoint"));
    }
}
