//! Ends a VM when the workers together are out of memory.
//!
//! The kernel would not: for as long as it can drop a page of a snapshot or a program and read it in again, it kills
//! nothing, and every guest crawls.

use super::parties::{INTERVAL, parties, pids};
use crate::error::{Context, Result};
use crate::parts::Core;
use crate::support::kibibytes;
use crate::vm::{Ending, MeasuredVm};
use brood_api::EndCause;
use std::fs::read_to_string;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

/// How long the kernel's measure of stalls takes to forget one.
const STALL_WINDOW: Duration = Duration::from_secs(20);
/// However low the ceiling, programs and the disk's read-ahead need about so much room for files.
const ROOM_FOR_FILES: u64 = 128 << 20;

/// The memory that there is for workers, in bytes.
struct Memory {
    /// The workers' common ceiling.
    ceiling: u64,
    /// What is free or holds files, below that ceiling.
    left_for_workers: u64,
    left_on_host: u64,
}

impl Memory {
    fn read(cgroup: &Path, left_on_host: u64) -> Result<Self> {
        let meminfo = read_to_string("/proc/meminfo")?;
        let ceiling = number_in(cgroup, "memory.max")
            .or_else(|_| kibibytes(&meminfo, "MemTotal:").map(|kib| kib << 10))?;
        let stat = read_to_string(cgroup.join("memory.stat"))?;
        let files: u64 =
            stat.lines().find_map(|line| line.strip_prefix("file ")).context("no file pages")?.parse()?;
        let used = number_in(cgroup, "memory.current")?.saturating_sub(files);
        Ok(Self { ceiling, left_for_workers: ceiling.saturating_sub(used), left_on_host })
    }

    fn is_exhausted(&self) -> bool {
        self.left_for_workers < self.ceiling / 32
    }

    fn is_scarce(&self) -> bool {
        self.left_for_workers.min(self.left_on_host) < ROOM_FOR_FILES.max(self.ceiling / 8)
    }
}

fn number_in(cgroup: &Path, file: &str) -> Result<u64> {
    Ok(read_to_string(cgroup.join(file))?.trim().parse()?)
}

fn cgroup_of(pid: u32) -> Option<PathBuf> {
    let own = read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let own = own.lines().find_map(|line| line.strip_prefix("0::/"))?;
    Some(Path::new("/sys/fs/cgroup").join(own))
}

/// Returns the percentage of the last `seconds` in which one of the cgroup's threads waited for memory. A kernel can
/// lack this measure.
fn time_stalled(cgroup: &Path, seconds: u32) -> Option<f64> {
    let pressure = read_to_string(cgroup.join("memory.pressure")).ok()?;
    let (_, rest) = pressure.split_once(&format!("avg{seconds}="))?;
    rest.split_whitespace().next()?.parse().ok()
}

/// Says whether a worker waits for memory that its own limit would allow it. One that reads or writes fast also waits
/// at that limit, which is no shortage of the host.
fn is_starved(cgroup: &Path) -> bool {
    let used = number_in(cgroup, "memory.current").unwrap_or(0);
    let is_at_own_limit = number_in(cgroup, "memory.max").is_ok_and(|limit| used > limit - limit / 8);
    // A crawling worker also waits for a CPU and for read-ahead, so its stalls may never reach half of its time.
    let stalls_now = time_stalled(cgroup, 10).is_some_and(|percentage| percentage >= 25.0);
    let has_stalled_long = time_stalled(cgroup, 60).is_some_and(|percentage| percentage >= 10.0);
    !is_at_own_limit && stalls_now && has_stalled_long
}

/// What a VM or a party uses of memory. Weights are compared by their first field before their second.
#[derive(Default, PartialEq, Eq, PartialOrd, Ord)]
struct Weight {
    over_promise_kib: u64,
    used_kib: u64,
}

fn weight(vm: &MeasuredVm) -> Weight {
    let status = read_to_string(format!("/proc/{}/status", vm.pid)).unwrap_or_default();
    let used_kib = kibibytes(&status, "RssAnon:").unwrap_or(0);
    Weight { over_promise_kib: used_kib.saturating_sub(vm.shape.host_memory_mib() << 10), used_kib }
}

fn weight_of_party(party: &[Arc<MeasuredVm>]) -> Weight {
    let mut sum = Weight::default();
    for vm in party {
        let weight = weight(vm);
        sum.over_promise_kib += weight.over_promise_kib;
        sum.used_kib += weight.used_kib;
    }
    sum
}

pub async fn guard_memory(core: Arc<Core>) {
    let core = &*core;
    loop {
        tokio::time::sleep(INTERVAL).await;
        while let Some(memory) = memory(core)
            && is_short_of(core, &memory)
        {
            end_largest_vm(core).await;
            tokio::time::sleep(if memory.is_exhausted() { INTERVAL / 10 } else { STALL_WINDOW }).await;
        }
    }
}

fn is_short_of(core: &Core, memory: &Memory) -> bool {
    let any_is_starved = || pids(core).into_iter().filter_map(cgroup_of).any(|cgroup| is_starved(&cgroup));
    memory.is_exhausted() || (memory.is_scarce() && any_is_starved())
}

/// Measures the workers' memory. Returns `None` if no VM runs.
fn memory(core: &Core) -> Option<Memory> {
    let of_a_worker = pids(core).into_iter().find_map(cgroup_of)?;
    let common = of_a_worker.parent()?;
    let on_host = core.host.capacity.describe().map(|capacity| capacity.memory_available_mib << 20);
    let memory = on_host.and_then(|on_host| Memory::read(common, on_host));
    memory.inspect_err(|error| tracing::warn!("cannot measure the workers' memory: {error}")).ok()
}

/// Ends the largest VM of the party that weighs the most.
async fn end_largest_vm(core: &Core) {
    let Some(party) = parties(core).into_iter().max_by_key(|party| weight_of_party(party)) else { return };
    if let Some(vm) = party.into_iter().max_by_key(|vm| weight(vm)) {
        vm.client.end(Ending::new(EndCause::OutOfMemory, "the host ran out of memory, and it used the most"));
        let _ = tokio::time::timeout(STALL_WINDOW, vm.client.exited()).await;
    }
}

#[test]
fn memory_is_scarce_before_it_is_exhausted() {
    let judge = |ceiling_mib: u64, for_workers_mib: u64, on_host_mib: u64| {
        let memory = Memory {
            ceiling: ceiling_mib << 20,
            left_for_workers: for_workers_mib << 20,
            left_on_host: on_host_mib << 20,
        };
        (memory.is_scarce(), memory.is_exhausted())
    };
    assert_eq!(judge(3200, 3000, 3000), (false, false));
    assert_eq!(judge(3200, 300, 3000), (true, false));
    assert_eq!(judge(3200, 3000, 300), (true, false));
    assert_eq!(judge(3200, 99, 3000), (true, true));
    assert_eq!(judge(120, 30, 3000), (true, false));
}

#[test]
fn a_worker_starves_only_if_it_waits_for_long_below_its_own_limit() {
    let starved = |used: &str, stalls: &str| {
        let cgroup = tempfile::tempdir().unwrap();
        let pressure = format!("some {stalls}\nfull avg10=0.00 avg60=0.00\n");
        for (file, text) in
            [("memory.max", "800\n"), ("memory.current", used), ("memory.pressure", &pressure)]
        {
            std::fs::write(cgroup.path().join(file), text).unwrap();
        }
        is_starved(cgroup.path())
    };
    assert!(starved("300", "avg10=40.00 avg60=20.00"));
    assert!(!starved("300", "avg10=10.00 avg60=20.00"));
    assert!(!starved("300", "avg10=40.00 avg60=5.00"));
    assert!(!starved("790", "avg10=40.00 avg60=20.00"));
}
