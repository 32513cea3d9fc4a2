//! From the configuration and the templates to the pools that there should be.

use crate::templates::{Entry, Template};
use brood_api::SetPool;
use brood_config::Config;
use brood_pool::{Policy, Target};
use brood_wire::zygote::Shape;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

/// A member loses its working set as it waits, and shares its address layout with its siblings.
const DEFAULT_MAX_AGE: Duration = Duration::from_hours(1);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PoolKey {
    Blank(Shape),
    Template {
        name: String,
        /// The hash of its spec, so that no member of an older one serves a rebuilt template.
        spec: String,
    },
}

impl PoolKey {
    pub fn of(template: &Template) -> Self {
        Self::Template { name: template.name.clone(), spec: template.spec_hash.clone() }
    }
}

pub struct WantedPool {
    pub target: Target,
    pub template: Arc<Template>,
    /// When this changes, the pool rolls over. It has the template's id, which covers the kernel and agent, and the
    /// GC root, which on NixOS covers the VMM too.
    pub edition: String,
}

pub fn policy(config: &Config) -> Policy {
    Policy {
        spawn_budget: config.spawn_budget.get(),
        spawns_per_pool: config.spawns_per_pool.get(),
        probe_interval: config.probe_interval,
        probe_timeout: config.probe_timeout,
        shrink_interval: config.shrink_interval,
    }
}

/// Fills in what a pool's settings leave out. A time of zero means no limit.
pub fn target(pool: SetPool) -> Target {
    let max_age = pool.max_age_ms.map_or(DEFAULT_MAX_AGE, Duration::from_millis);
    let idle_timeout = pool.idle_timeout_ms.map_or(Duration::ZERO, Duration::from_millis);
    let unless_zero = |time: Duration| (!time.is_zero()).then_some(time);
    Target {
        hot: pool.hot.unwrap_or_default(),
        parked: pool.parked.unwrap_or_default(),
        max_hot: pool.max_hot.unwrap_or_default(),
        max_parked: pool.max_parked.unwrap_or_default(),
        max_age: unless_zero(max_age),
        idle_timeout: unless_zero(idle_timeout),
    }
}

/// Returns the pool of each template that has one, and a pool of blank workers for each size of VM.
pub fn wanted_pools(config: &Config, entries: &[Entry]) -> BTreeMap<PoolKey, WantedPool> {
    let release = config.gc_root.as_ref().map(|root| root.display().to_string()).unwrap_or_default();
    let mut wanted = BTreeMap::<PoolKey, WantedPool>::new();
    for Entry { template, pool, .. } in entries {
        let own_target = pool.map(target);

        // Blank workers go too, once every template of their size has scaled to zero.
        let blank_key = PoolKey::Blank(template.spec.shape);
        let own_timeout = own_target.and_then(|target| target.idle_timeout);
        let idle_timeout = match wanted.get(&blank_key) {
            Some(others) => own_timeout.zip(others.target.idle_timeout).map(|(own, others)| own.max(others)),
            None => own_timeout,
        };
        let target = Target { hot: config.blank_workers.into(), idle_timeout, ..Target::default() };
        wanted.insert(blank_key, WantedPool { target, template: template.clone(), edition: release.clone() });

        if let Some(target) = own_target {
            let edition = format!("{} {release}", template.id);
            wanted.insert(PoolKey::of(template), WantedPool { target, template: template.clone(), edition });
        }
    }
    wanted
}
