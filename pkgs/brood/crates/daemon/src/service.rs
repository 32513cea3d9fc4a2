//! Whether a host takes new work: it warms up after a boot, is then ready, and can be drained.
//!
//! The database has the boots in which it was last warm and last drained. So both outlast a daemon, and neither a reboot.

use crate::capacity::Capacity;
use crate::daemon::Daemon;
use crate::db::{Db, Mark};
use anyhow::Result;
use brood_api::{Host, HostState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// HAProxy's limit.
const MAX_WEIGHT: u32 = 256;

pub struct Service {
    db: Db,
    capacity: Arc<Capacity>,
    boot: String,
    is_warm: AtomicBool,
    /// Held while sandboxes are paused for a drain, or resumed after one.
    pub turn: tokio::sync::Mutex<()>,
}

impl Service {
    pub async fn load(db: Db, capacity: Arc<Capacity>) -> Result<Self> {
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().to_owned();
        capacity.set_draining(db.mark(Mark::Drained).await?.as_ref() == Some(&boot));
        let is_warm = (db.mark(Mark::Warm).await?.as_ref() == Some(&boot)).into();
        Ok(Self { db, capacity, boot, is_warm, turn: Default::default() })
    }

    pub fn is_warm(&self) -> bool {
        self.is_warm.load(Relaxed)
    }

    pub async fn set_draining(&self, is_draining: bool) {
        self.capacity.set_draining(is_draining);
        self.remember(Mark::Drained, is_draining).await;
    }

    /// A full disk is no reason to refuse a drain.
    async fn remember(&self, mark: Mark, is_set: bool) {
        if let Err(error) = self.db.set_mark(mark, is_set.then(|| self.boot.clone())).await {
            tracing::warn!("the next daemon may not know the host's state: {error:#}");
        }
    }
}

impl Daemon {
    /// Sandboxes that a drain paused come first, so that new ones cannot take their memory.
    pub async fn enter_service(self: Arc<Self>) {
        self.resume_drained().await;
        while !self.service.is_warm() {
            if self.why_cold().is_none() {
                self.service.is_warm.store(true, Relaxed);
                self.service.remember(Mark::Warm, true).await;
            }
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    }

    /// The first declared template that is not ready for creates.
    fn why_cold(&self) -> Option<String> {
        let is_applying = self.declared.is_applying();
        let why = |name: &String| {
            let Some(entry) = self.templates.get(name).ok().filter(|it| it.template.snapshot.exists()) else {
                let failure = self.declared.failure(name);
                return Some(format!("the template {name}: {}", failure.as_deref().unwrap_or("being built")));
            };
            let pool = self.pools.describe(&entry.template, entry.pool?);
            let is_short = pool.hot + pool.parked < pool.min_hot + pool.min_parked;
            (is_short && pool.idle_timeout_ms.is_none())
                .then(|| format!("the pool of {name}: {}", pool.why_not_full.as_deref().unwrap_or("filling")))
        };
        let first = self.launcher.settings.now().config.templates.keys().find_map(why);
        first.or_else(|| is_applying.then(|| "declared templates are being built".into()))
    }

    /// Its share of a gateway's creates, or why it takes none.
    pub fn weight(&self) -> Result<u32, String> {
        let (capacity, mut templates) = (&self.launcher.capacity, self.templates.all());
        templates.retain(|entry| entry.declared);
        let smallest =
            templates.iter().map(|it| it.template.spec.shape).min_by_key(|it| it.host_memory_mib());
        let shape = smallest.unwrap_or_else(|| crate::build::shape_of(&Default::default()));
        capacity.check_sandbox(shape).map_err(|error| format!("{error:#}"))?;
        if !self.service.is_warm() {
            return Err(self.why_cold().unwrap_or_else(|| "it is resuming sandboxes".into()));
        }
        let pools = templates.iter().filter_map(|it| Some(self.pools.describe(&it.template, it.pool?)));
        // With empty pools it can still restore.
        Ok((1 + pools.map(|pool| pool.hot + pool.parked).sum::<u32>()).min(MAX_WEIGHT))
    }

    /// Why parts of the configuration are not in force.
    pub fn config_errors(&self) -> Vec<String> {
        [self.declared.problems(), self.keys.problems()].concat()
    }

    pub fn describe(&self) -> Result<Host> {
        let (capacity, weight) = (&self.launcher.capacity, self.weight());
        Ok(Host {
            id: self.host_id.clone(),
            name: self.launcher.settings.now().config.fleet.as_ref().map(|fleet| fleet.name.clone()),
            version: env!("CARGO_PKG_VERSION").into(),
            state: match (capacity.is_draining(), self.service.is_warm()) {
                (true, _) => HostState::Draining,
                (false, true) => HostState::Ready,
                (false, false) => HostState::Warming,
            },
            weight: weight.clone().unwrap_or(0),
            why_not_ready: weight.err(),
            applying: self.declared.is_applying(),
            blank_workers: self.pools.blank_workers(),
            config_errors: self.config_errors(),
            capacity: capacity.describe()?,
        })
    }
}
