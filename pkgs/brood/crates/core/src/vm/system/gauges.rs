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
}

impl KernelGauges {
    pub fn open(state_dir: &Path) -> Result<Self> {
        Ok(Self {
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

    fn boot_id(&self) -> Result<String> {
        Ok(std::fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into())
    }
}
