//! A worker: one VM, the connection to its agent, and its lease. It outlives the daemon and the
//! zygote, and ends when its guest does or when it is killed.

mod background;
mod calls;
mod commands;
mod connection;
mod control;
mod ending;
#[cfg(test)]
mod fuzz;
mod guest;
mod lease;
mod saving;
mod session;

use crate::jail;
use anyhow::{Context, Result};
use brood_vmm::{Config, Vm};
use brood_wire::end::EndCause;
use brood_wire::zygote::{Placement, Shape};
use seccompiler::BpfProgram;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::time::Instant;

/// All that a worker is handed.
pub struct Birth {
    pub uid: u32,
    pub shape: Shape,
    pub placement: Placement,
    pub logs_writes: bool,
    pub kvm: OwnedFd,
    pub listener: OwnedFd,
    pub record: OwnedFd,
}

/// The whole life of a freshly forked worker.
pub fn live(birth: Birth, null: BorrowedFd, filter: &BpfProgram) -> ! {
    let Birth { uid, shape, placement, logs_writes, kvm, listener, record } = birth;
    let keep = [kvm.as_raw_fd(), listener.as_raw_fd(), record.as_raw_fd()];
    ending::arm(record.into_raw_fd());
    let prepare = || -> Result<_> {
        // SAFETY: `live` never returns or unwinds, so the zygote's values are not touched again.
        unsafe { jail::close_all_but(keep, null) }?;
        rustix::thread::set_name(c"brood-worker")?;
        crate::placement::apply(&placement)?;
        jail::become_unprivileged(uid).context("cannot drop privileges")?;
        let began = Instant::now();
        let config = Config {
            vcpus: shape.vcpus,
            memory_mib: shape.memory_mib,
            vsock_port: brood_wire::agent::PORT,
            mac: brood_wire::net::GUEST_MAC,
            logs_writes,
        };
        let vm = Vm::new(kvm, &config)?;
        let setup = began.elapsed();
        ending::CONSOLE.get_or_init(|| vm.console_reader());
        seccompiler::apply_filter_all_threads(filter).context("cannot install the seccomp filter")?;
        Ok(session::Session::new(vm, listener, setup))
    };
    match prepare() {
        Ok(session) => session.run(),
        Err(error) => ending::end(EndCause::Failed, &format!("{error:#}"), &[], || {}),
    }
}
