//! What a worker enforces and counts once it is leased.

use crate::guest::Guest;
use brood_vmm::{Traffic, Vm};
use brood_wire::agent::ToAgent;
use brood_wire::worker::{Lease, Usage};
use rustix::time::{ClockId, clock_gettime};
use std::time::{Duration, Instant};

/// The timeout starts when the guest answers. A guest that never answers gets this much on top of its timeout.
const MAX_HAND_OVER: Duration = Duration::from_mins(10);

pub struct Terms {
    deadline: Option<Instant>,
    /// The timeout, until the guest has answered and it begins to run.
    pending: Option<Duration>,
    /// What the VM had used before, which is not the tenant's doing.
    cpu: Duration,
    disk: Traffic,
    network: Traffic,
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

impl Terms {
    pub fn impose(lease: &Lease, vm: &Vm, guest: &mut Guest) -> Self {
        vm.limit_disks(lease.disk_bytes_per_second, lease.disk_requests_per_second);
        vm.limit_network(lease.network_bytes_per_second);
        if let Some(bytes) = lease.console_bytes {
            vm.limit_console(bytes as usize);
        }
        if let Some(count) = lease.processes {
            guest.queue(&ToAgent::LimitProcesses(count));
        }
        let deadline = lease.timeout.map(|timeout| Instant::now() + timeout + MAX_HAND_OVER);
        Self {
            deadline,
            pending: lease.timeout,
            cpu: cpu_time(),
            disk: vm.disk_traffic(),
            network: vm.network_traffic(),
        }
    }

    /// Starts the timeout, unless it runs already.
    pub fn start_timeout(&mut self) {
        if self.pending.is_some() {
            self.extend(self.pending);
        }
    }

    pub fn extend(&mut self, timeout: Option<Duration>) {
        self.deadline = timeout.map(|timeout| Instant::now() + timeout);
        self.pending = None;
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn usage(&self, vm: &Vm) -> Usage {
        let disk = vm.disk_traffic();
        let network = vm.network_traffic();
        Usage {
            cpu: cpu_time().saturating_sub(self.cpu),
            disk_requests: disk.requests - self.disk.requests,
            disk_read: disk.read - self.disk.read,
            disk_written: disk.written - self.disk.written,
            network_received: network.read - self.network.read,
            network_sent: network.written - self.network.written,
        }
    }
}
