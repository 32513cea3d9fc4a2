//! What happens when the host runs short of disk or memory while guests run. Whoever holds the most pays for it.

mod disk;
mod memory;
mod share;
mod vms;

pub use share::check_share;
pub use vms::{Builds, Vm};

use std::time::Duration;

/// Between two looks.
const INTERVAL: Duration = Duration::from_secs(1);
