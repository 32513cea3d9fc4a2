//! The Prometheus metrics. Gauges are read from the pools and the host at each scrape, so that they
//! cannot drift from what the API says.

use crate::error::Result;
use crate::support::lock;
use brood_api::{Host, HostState, Pool, Source, Timings};
use prometheus_client::metrics::counter::Counter as Total;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;

pub const MEDIA_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The values are template names and our own words, none of which needs escaping.
type Labels = Vec<(&'static str, String)>;

/// An index into `COUNTERS`.
#[derive(Clone, Copy)]
pub enum Counter {
    Creates,
    CreateFailures,
    Ends,
    Reaps,
    RefillFailures,
}

const CODES: &str =
    "at_capacity bad_image bad_snapshot draining guest_failed internal kvm_unusable not_ready";

/// The name, the help, the label beside `template`, and its values. Each series is there from the
/// start, since `rate` cannot see the first step of one that appears at 1.
const COUNTERS: [[&str; 4]; 5] = [
    ["creates", "Sandboxes created, by rung", "source", "hot parked restore cold"],
    ["create_failures", "Creates that failed or were refused", "code", CODES],
    [
        "sandbox_ends",
        "Sandboxes that ended",
        "cause",
        "exited abandoned deleted timed_out out_of_memory panicked seccomp killed host_restarted failed",
    ],
    [
        "member_reaps",
        "Pool members that went unused",
        "cause",
        "died unresponsive aged outdated surplus idle removed",
    ],
    ["refill_failures", "Pool members that could not be made", "code", CODES],
];

pub struct Metrics {
    /// The counts by template, then by counter and label.
    counts: Mutex<HashMap<String, [HashMap<String, u64>; COUNTERS.len()]>>,
    latency: Family<Labels, Histogram>,
}

impl Default for Metrics {
    fn default() -> Self {
        // From 50 microseconds to 26 seconds.
        let new_histogram: fn() -> Histogram = || Histogram::new(exponential_buckets(50e-6, 2.0, 20));
        let latency = Family::new_with_constructor(new_histogram);
        Self { counts: Mutex::default(), latency }
    }
}

impl Metrics {
    /// Counts only for these templates from now on, so that series go when their template does.
    pub fn set_templates(&self, names: Vec<String>) {
        let counts = &mut *lock(&self.counts);
        *counts =
            names.into_iter().map(|name| (name.clone(), counts.remove(&name).unwrap_or_default())).collect();
    }

    pub fn count(&self, counter: Counter, template: &str, label: &str) {
        if let Some(counts) = lock(&self.counts).get_mut(template) {
            *counts[counter as usize].entry(label.into()).or_default() += 1;
        }
    }

    pub fn time(&self, source: Source, timings: &Timings) {
        for (phase, ms) in [
            ("orchestration", timings.orchestration_ms),
            ("vmm_setup", timings.vmm_setup_ms),
            ("start", timings.start_ms),
            ("guest_ready", timings.guest_ready_ms),
            ("total", timings.total_ms),
        ] {
            let labels = vec![("source", source.to_string()), ("phase", phase.into())];
            self.latency.get_or_create(&labels).observe(ms / 1000.0);
        }
    }

    pub fn render(&self, pools: &[Pool], host: &Host, paused: u64) -> Result<String> {
        let mut registry = Registry::with_prefix("brood");
        let capacity = &host.capacity;
        for (index, [name, help, label, values]) in COUNTERS.into_iter().enumerate() {
            let family = Family::<Labels, Total>::default();
            for (template, counts) in &*lock(&self.counts) {
                let zeros = values.split(' ').map(|value| (value, 0));
                let counted = counts[index].iter().map(|(value, count)| (value.as_str(), *count));
                for (value, count) in zeros.chain(counted) {
                    let labels = vec![("template", template.clone()), (label, value.into())];
                    family.get_or_create(&labels).inc_by(count);
                }
            }
            registry.register(name, help, family);
        }
        registry.register(
            "create_seconds",
            "From a request until its sandbox is ready",
            self.latency.clone(),
        );
        register_pools(&mut registry, pools);
        for (name, help, value) in [
            ("sandboxes", "Sandboxes that run or are being created", capacity.sandboxes),
            ("sandboxes_max", "The most that are admitted", capacity.max_sandboxes),
            (
                "memory_promised_bytes",
                "What sandboxes and members may come to use",
                capacity.memory_promised_mib << 20,
            ),
            ("memory_budget_bytes", "The most that is promised", capacity.memory_budget_mib << 20),
            ("disk_free_bytes", "Room on the state folder's disk", capacity.disk_free_mib << 20),
            ("disk_reserve_bytes", "With less room, creates are refused", capacity.disk_reserve_mib << 20),
            (
                "config_errors",
                "Parts of the configuration that are not in force",
                host.config_errors.len() as u64,
            ),
            ("sandboxes_paused", "Sandboxes that are saved to disk", paused),
            ("draining", "Whether the host is being drained", (host.state == HostState::Draining).into()),
            (
                "warming",
                "Whether it has yet to warm up since it booted",
                (host.state == HostState::Warming).into(),
            ),
            ("weight", "Its share of a gateway's creates", host.weight.into()),
        ] {
            registry.register(name, help, ConstGauge::new(value as f64));
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)?;
        Ok(text)
    }
}

fn register_pools(registry: &mut Registry, pools: &[Pool]) {
    let mut gauge = |name: &str, help: &str| {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        registry.register(name, help, family.clone());
        family
    };
    let ready = gauge("pool_ready", "Members that are ready");
    let wanted = gauge("pool_wanted", "Members that the pool wants now");
    let minimum = gauge("pool_minimum", "The fewest that it wants while it is in use");
    let backoff = gauge("pool_backoff_seconds", "How long until a failing pool tries again");
    let failures = gauge("pool_failures", "Failures since a refill last succeeded");
    for pool in pools {
        let template = ("template", pool.template.clone());
        backoff.get_or_create(&vec![template.clone()]).set(pool.retry_in_ms as f64 / 1000.0);
        failures.get_or_create(&vec![template.clone()]).set(pool.failures.into());
        for (tier, values) in [
            ("hot", [pool.hot, pool.target_hot, pool.min_hot]),
            ("parked", [pool.parked, pool.target_parked, pool.min_parked]),
        ] {
            for (family, value) in [&ready, &wanted, &minimum].into_iter().zip(values) {
                family.get_or_create(&vec![template.clone(), ("tier", tier.into())]).set(value.into());
            }
        }
    }
}
