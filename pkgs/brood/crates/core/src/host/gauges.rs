//! What the core reads off the machine that it runs on. Tests put readings of their own behind it.

use crate::error::Result;

#[derive(Clone, Copy, Debug)]
pub struct Readings {
    pub memory_total_mib: u64,
    pub memory_available_mib: u64,
    /// This is of the disk that holds the state folder.
    pub disk_free_mib: u64,
}

pub trait Gauges: Send + Sync {
    /// Every create calls this, so it must be quick.
    fn read(&self) -> Result<Readings>;

    /// Says whether, at this moment, no task is waiting for a CPU.
    fn has_spare_cpu(&self) -> Result<bool>;

    /// Returns a name for the present boot of the host, which no other boot has.
    fn boot_id(&self) -> Result<String>;
}
