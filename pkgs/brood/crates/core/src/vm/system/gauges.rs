//! The kernel's own readings of the host.

use crate::error::{Context, Result};
use crate::host::gauges::{Gauges, Readings};
use crate::support::kibibytes;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// Both files stay open, so that a reading costs a create only two system calls.
pub struct KernelGauges {
    meminfo: File,
    state_dir: File,
    cpus: usize,
}

impl KernelGauges {
    pub fn open(state_dir: &Path) -> Result<Self> {
        Ok(Self {
            cpus: std::thread::available_parallelism()?.get(),
            meminfo: File::open("/proc/meminfo")?,
            state_dir: File::open(state_dir)
                .with_context(|| format!("cannot open the state folder {}", state_dir.display()))?,
        })
    }
}

impl Gauges for KernelGauges {
    fn read(&self) -> Result<Readings> {
        // Both fields are among the first three lines.
        let mut head = [0; 128];
        self.meminfo.read_exact_at(&mut head, 0)?;
        let meminfo = String::from_utf8_lossy(&head);
        let disk = rustix::fs::fstatvfs(&self.state_dir)?;
        Ok(Readings {
            memory_total_mib: kibibytes(&meminfo, "MemTotal:")? >> 10,
            memory_available_mib: kibibytes(&meminfo, "MemAvailable:")? >> 10,
            disk_free_mib: (disk.f_bavail * disk.f_frsize) >> 20,
        })
    }

    fn has_spare_cpu(&self) -> Result<bool> {
        let load = std::fs::read_to_string("/proc/loadavg")?;
        Ok(runnable_tasks(&load).context("/proc/loadavg is malformed")? <= self.cpus)
    }

    fn boot_id(&self) -> Result<String> {
        Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into())
    }
}

/// The count includes the thread that has read it.
fn runnable_tasks(load: &str) -> Option<usize> {
    let (runnable, _all) = load.split(' ').nth(3)?.split_once('/')?;
    runnable.parse().ok()
}

#[test]
fn the_load_says_how_many_tasks_can_run() {
    assert_eq!(runnable_tasks("5.80 7.60 7.60 3/412 22695\n"), Some(3));
}
