//! What happens when the host runs short of disk or memory while guests run. Whoever holds the most pays for it.

mod disk;
mod memory;
mod parties;

pub use disk::guard_disk;
pub use memory::guard_memory;
