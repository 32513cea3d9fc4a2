//! Admission. A sandbox is promised all the memory that it may come to use before it gets a VM, so
//! that a full host refuses at once, and its OOM killer has no work. One that can be paused is also promised the
//! disk for that, so that a shutdown loses none.

use crate::error::{Context, Result};
use crate::host::gauges::Gauges;
use crate::host::settings::LiveSettings;
use crate::refuse;
use crate::state::record::Purpose;
use crate::state::spec::Spec;
use brood_api as api;
use brood_wire::zygote::Shape;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

/// About what a member holds with the usual working set.
const MEMBER_MIB: u64 = 8;
/// The most that a member copies of a working set that its template's own programs have made.
const OWN_WORKING_SET_MIB: u64 = 32;

/// What a guest touches as it boots for a snapshot.
const BOOT_MIB: u64 = 128;

pub struct Capacity {
    settings: LiveSettings,
    gauges: Arc<dyn Gauges>,
    sandboxes: AtomicU64,
    promised_mib: AtomicU64,
    /// The memory of the sandboxes that a shutdown would pause.
    pausable_mib: AtomicU64,
    is_draining: AtomicBool,
}

/// A share of the host, until it is dropped.
pub struct Promise {
    capacity: Arc<Capacity>,
    sandboxes: u64,
    mib: u64,
    pausable_mib: u64,
}

impl Drop for Promise {
    fn drop(&mut self) {
        self.capacity.sandboxes.fetch_sub(self.sandboxes, Relaxed);
        self.capacity.promised_mib.fetch_sub(self.mib, Relaxed);
        self.capacity.pausable_mib.fetch_sub(self.pausable_mib, Relaxed);
    }
}

impl Capacity {
    pub fn new(settings: LiveSettings, gauges: Arc<dyn Gauges>) -> Arc<Self> {
        Arc::new(Self {
            settings,
            gauges,
            sandboxes: AtomicU64::new(0),
            promised_mib: AtomicU64::new(0),
            pausable_mib: AtomicU64::new(0),
            is_draining: AtomicBool::new(false),
        })
    }

    /// Counts the sandboxes that run or are being created.
    pub fn sandboxes(&self) -> u64 {
        self.sandboxes.load(Relaxed)
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(Relaxed)
    }

    pub fn set_draining(&self, is_draining: bool) {
        self.is_draining.store(is_draining, Relaxed);
    }

    /// Refuses new work while the host drains.
    pub fn check_open(&self) -> Result<()> {
        if self.is_draining() {
            refuse!(Draining, "this host is draining, until it reboots or `brood drain --cancel`");
        }
        Ok(())
    }

    pub fn describe(&self) -> Result<api::Capacity> {
        let config = &self.settings.now().config;
        let readings = self.gauges.read()?;
        let memory_reserve_mib = config.memory_reserve_mib.into();
        // A tenth stays free for the snapshots' pages, which guests share through the page cache.
        let budget = (readings.memory_total_mib * 9 / 10).saturating_sub(memory_reserve_mib);
        Ok(api::Capacity {
            sandboxes: self.sandboxes(),
            max_sandboxes: config.max_sandboxes.get() as u64,
            memory_promised_mib: self.promised_mib.load(Relaxed),
            memory_budget_mib: scale(budget, config.memory_overcommit),
            memory_available_mib: readings.memory_available_mib,
            memory_reserve_mib,
            disk_free_mib: readings.disk_free_mib,
            disk_reserve_mib: u64::from(config.disk_reserve_mib) + self.mib_for_pauses(),
        })
    }

    /// Returns the part of the disk's reserve that is kept for pausing sandboxes at a shutdown.
    pub fn mib_for_pauses(&self) -> u64 {
        self.room_to_pause(self.pausable_mib.load(Relaxed))
    }

    /// With overcommit, guests are expected to use only that share of their memory.
    fn room_to_pause(&self, memory_mib: u64) -> u64 {
        scale(memory_mib, 1.0 / self.settings.now().config.memory_overcommit.max(1.0))
    }

    /// Checks that the disk can take a running sandbox's pause, beyond the room that was kept for it.
    pub fn check_disk_for_pause(&self, shape: Shape) -> Result<()> {
        let mib = shape.memory_mib.into();
        self.check_disk_for(mib - self.room_to_pause(mib))
    }

    /// Refuses if the disk is down to its reserve. Call it before writing anything that takes room.
    pub fn check_disk(&self) -> Result<()> {
        check_disk(&self.describe()?)
    }

    /// Checks that up to `mib` can be written in one go, without touching the reserve.
    pub fn check_disk_for(&self, mib: u64) -> Result<()> {
        let now = self.describe()?;
        let afterwards = api::Capacity { disk_free_mib: now.disk_free_mib.saturating_sub(mib), ..now };
        check_disk(&afterwards).with_context(|| format!("after writing up to {mib} MiB"))
    }

    pub fn admit_sandbox(self: &Arc<Self>, shape: Shape, purpose: Purpose) -> Result<Promise> {
        let mut now = self.describe()?;
        now.disk_reserve_mib += self.room_to_pause(pausable_mib(shape, purpose));
        self.check_sandbox_against(&now, shape)?;
        Ok(self.hold_sandbox(shape, purpose))
    }

    /// Admits a sandbox that a drain paused. Its pause has used the disk's reserve, which is no reason to leave it so.
    pub fn admit_drained_sandbox(self: &Arc<Self>, shape: Shape) -> Result<Promise> {
        let now = api::Capacity { disk_reserve_mib: 0, ..self.describe()? };
        self.check_sandbox_against(&now, shape)?;
        Ok(self.hold_sandbox(shape, Purpose::Kept))
    }

    pub fn check_sandbox(&self, shape: Shape) -> Result<()> {
        self.check_sandbox_against(&self.describe()?, shape)
    }

    fn check_sandbox_against(&self, now: &api::Capacity, shape: Shape) -> Result<()> {
        self.check_open()?;
        if now.sandboxes >= now.max_sandboxes {
            refuse!(
                AtCapacity,
                "this host has its limit of {} sandboxes; remove some, or raise max_sandboxes",
                now.max_sandboxes
            );
        }
        self.check(now, shape.host_memory_mib())
    }

    /// Says whether work that can wait would now hold up nobody.
    pub fn has_spare_cpu(&self) -> bool {
        self.gauges.has_spare_cpu().unwrap_or(true)
    }

    pub fn admit_member(self: &Arc<Self>, spec: &Spec) -> Result<Promise> {
        self.check(&self.describe()?, member_mib(Some(spec)))?;
        Ok(self.hold_member(Some(spec)))
    }

    /// Admits a guest that boots for a build. With `untrusted`, the image's own programs may fill one of that shape.
    pub fn admit_snapshot(self: &Arc<Self>, untrusted: Option<Shape>) -> Result<Promise> {
        let mib = untrusted.map_or(BOOT_MIB, |shape| shape.host_memory_mib());
        self.check(&self.describe()?, mib)?;
        Ok(self.hold(0, mib))
    }

    fn check(&self, now: &api::Capacity, mib: u64) -> Result<()> {
        let api::Capacity { memory_promised_mib: promised, memory_budget_mib: budget, .. } = now;
        if promised + mib > *budget {
            refuse!(
                AtCapacity,
                "this host is out of memory: it needs {mib} MiB more, and {promised} of {budget} MiB are promised; remove sandboxes, or raise memory_overcommit"
            );
        }
        // Other programs use memory too, and overcommitted promises can come due.
        let spare = now.memory_available_mib.saturating_sub(now.memory_reserve_mib);
        if mib > scale(spare, self.settings.now().config.memory_overcommit.max(1.0)) {
            refuse!(
                AtCapacity,
                "this host is out of memory: it needs {mib} MiB more, and has {spare} MiB above its memory_reserve_mib"
            );
        }
        check_disk(now)
    }

    /// Counts a sandbox without any check, as one whose VM exists already must be.
    pub fn hold_sandbox(self: &Arc<Self>, shape: Shape, purpose: Purpose) -> Promise {
        let mut promise = self.hold(1, shape.host_memory_mib());
        promise.pausable_mib = pausable_mib(shape, purpose);
        self.pausable_mib.fetch_add(promise.pausable_mib, Relaxed);
        promise
    }

    /// `spec` is `None` for a member whose template has changed since.
    pub fn hold_member(self: &Arc<Self>, spec: Option<&Spec>) -> Promise {
        self.hold(0, member_mib(spec))
    }

    fn hold(self: &Arc<Self>, sandboxes: u64, mib: u64) -> Promise {
        self.sandboxes.fetch_add(sandboxes, Relaxed);
        self.promised_mib.fetch_add(mib, Relaxed);
        Promise { capacity: self.clone(), sandboxes, mib, pausable_mib: 0 }
    }
}

fn pausable_mib(shape: Shape, purpose: Purpose) -> u64 {
    if purpose == Purpose::Kept { shape.memory_mib.into() } else { 0 }
}

fn member_mib(spec: Option<&Spec>) -> u64 {
    let runs_own_programs =
        |spec: &Spec| spec.startup.is_some() || !spec.rehearse.is_empty() || spec.saved.is_some();
    if spec.is_some_and(runs_own_programs) { MEMBER_MIB + OWN_WORKING_SET_MIB } else { MEMBER_MIB }
}

fn check_disk(now: &api::Capacity) -> Result<()> {
    let api::Capacity { disk_free_mib: free, disk_reserve_mib: reserve, .. } = now;
    if free < reserve {
        refuse!(
            AtCapacity,
            "this host's disk is full: it has {free} MiB free, and keeps {reserve} MiB for its disk_reserve_mib and for pausing its sandboxes"
        );
    }
    Ok(())
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "both are small and positive")]
pub fn scale(amount: u64, factor: f64) -> u64 {
    (amount as f64 * factor).round() as u64
}
