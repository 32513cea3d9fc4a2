//! Why a guest's file systems are frozen, and how long the worker waits for the guest to write them out.

use brood_vmm::{ChangeFiles, Vm};
use std::fs::File;
use std::time::{Duration, Instant};

/// A guest could otherwise keep writing for ever.
const LONGEST_WRITE_OUT: Duration = Duration::from_mins(10);

pub enum FreezeState {
    /// The guest writes freely.
    Thawed,
    /// The guest's volumes are frozen, because the daemon is about to kill it.
    Sealed,
    /// The guest's volumes are being frozen, because its timeout has passed. The worker ends after that.
    Closing { watch: WriteOutWatch, has_failed: bool },
    /// All of the guest's disks are being frozen. The worker saves it into `files` once the agent has answered.
    Saving { call: u64, files: Destination, watch: WriteOutWatch },
    /// The guest has been saved or loaded, and its vCPUs are stopped too. A loaded guest gets `hostname` when it
    /// continues.
    Held { hostname: Option<String> },
}

/// The empty files that a guest is saved into.
pub enum Destination {
    /// The state, the memory and the disk.
    Machine([File; 3]),
    /// `pinned` lists the inodes of the earlier files that the memory may build on.
    Changes {
        state: File,
        memory: ChangeFiles,
        disk: File,
        pinned: Vec<u64>,
    },
    Disk([File; 1]),
}

/// Watches a guest that is writing out its disks. The guest must make some progress in each `period`.
pub struct WriteOutWatch {
    period: Duration,
    next_check: Instant,
    last_check: Instant,
    left_to_write: u64,
}

impl WriteOutWatch {
    pub fn new(period: Duration, vm: &Vm) -> Self {
        let next_check = Instant::now() + period;
        Self {
            period,
            next_check,
            last_check: next_check + LONGEST_WRITE_OUT,
            left_to_write: vm.left_to_write_out(),
        }
    }

    pub fn next_check(&self) -> Instant {
        self.next_check
    }

    /// Whether the guest made no progress in the last period, or has used up all its time.
    pub fn has_stalled(&mut self, vm: &Vm) -> bool {
        if Instant::now() < self.next_check {
            return false;
        }
        // This waits for a request that the host's disk is still working on.
        vm.disk_traffic();
        // A slow flush is the host's delay, and not the guest's.
        let is_flushing = vm.is_flushing();
        let before = std::mem::replace(&mut self.left_to_write, vm.left_to_write_out());
        self.next_check = Instant::now() + self.period;
        let is_idle = self.left_to_write == before && !is_flushing;
        is_idle || self.next_check > self.last_check
    }
}
