//! Runs one microVM on KVM. It knows nothing of templates or tenants, and takes descriptors, never
//! paths.
//!
//! ```text
//! Vm::new ─▶ blank ── boot or restore ──▶ paused ◀── pause / resume ──▶ running
//!                                           └── snapshot
//! ```
//!
//! Each vCPU has a thread, one more serves the network, one the other devices, and one flushes volumes. The owner's
//! thread serves vsock, so that bytes reach the guest without a hand-over between threads.

mod arch;
mod bus;
mod config;
mod discards;
mod error;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod locking;
#[cfg(any(test, feature = "fuzz"))]
mod memfd;
mod memory;
mod private_pages;
mod room;
mod saves;
mod serial;
mod snapshot;
mod thread;
mod throttle;
mod vcpu;
mod virtio;
mod vm;
mod working_set;

pub use arch::check_cpu;
pub use config::Config;
pub use error::KvmUnusable;
pub use saves::ChangeFiles;
pub use snapshot::Likeness;
pub use throttle::Traffic;
pub use virtio::vsock::Link;
pub use vm::{ConsoleReader, Disks, Vm};

use locking::lock;

/// Lists the `ioctl` requests that a [`Vm`] makes after [`Vm::new`], for a seccomp filter.
pub fn ioctls() -> impl Iterator<Item = u32> {
    arch::IOCTLS.iter().copied().chain([private_pages::IOCTL])
}
