//! What a worker enforces and counts once it is leased.

use super::guest::Guest;

use brood_wire::agent::ToAgent;

use brood_vmm::{Traffic, Vm};
use brood_wire::worker::{Lease, Usage};
use rustix::time::{ClockId, clock_gettime};
use std::time::{Duration, Instant};

/// A timeout must also end a guest that never answers.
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
        lease.console_bytes.into_iter().for_each(|bytes| vm.limit_console(bytes as usize));
        lease.processes.into_iter().for_each(|count| guest.queue(&ToAgent::LimitProcesses(count)));
        let deadline = lease.timeout.map(|timeout| Instant::now() + timeout + MAX_HAND_OVER);
        Self {
            deadline,
            pending: lease.timeout,
            cpu: cpu_time(),
            disk: vm.disk_traffic(),
            network: vm.network_traffic(),
        }
    }

    pub fn begin(&mut self) {
        if self.pending.is_some() {
            self.extend(self.pending);
        }
    }

    pub fn extend(&mut self, timeout: Option<Duration>) {
        (self.deadline, self.pending) = (timeout.map(|timeout| Instant::now() + timeout), None);
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn usage(&self, vm: &Vm) -> Usage {
        let (disk, network) = (vm.disk_traffic(), vm.network_traffic());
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
