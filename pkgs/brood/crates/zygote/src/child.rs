//! What a freshly forked child does to become a worker: it jails itself, makes its VM, and never returns.

use crate::{jail, placement};
use anyhow::{Context, Result};
use brood_wire::zygote::{Placement, Shape};
use brood_worker::Worker;
use seccompiler::BpfProgram;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

/// All that a child keeps of what the zygote had.
pub struct Inheritance {
    pub uid: u32,
    pub shape: Shape,
    pub placement: Placement,
    pub records_pages: bool,
    pub kvm: OwnedFd,
    /// The control socket, to which the daemon connects.
    pub listener: OwnedFd,
    /// The file in which the worker says why it ended.
    pub record: OwnedFd,
}

pub fn become_worker(inheritance: Inheritance, proc: BorrowedFd, null: BorrowedFd, filter: &BpfProgram) -> ! {
    let Inheritance { uid, shape, placement, records_pages, kvm, listener, record } = inheritance;
    let record_fd = record.as_raw_fd();
    brood_worker::record_end_in(record);
    let prepare = || -> Result<Worker> {
        let page_map = jail::open_page_map(proc).context("cannot open its page map")?;
        let keep = [kvm.as_raw_fd(), page_map.as_raw_fd(), listener.as_raw_fd(), record_fd];
        // SAFETY: `become_worker` never returns or unwinds, so the zygote's values are not touched again.
        unsafe { jail::close_all_but(keep, null) }?;
        rustix::thread::set_name(c"brood-worker")?;
        placement::apply(&placement)?;
        jail::become_unprivileged(uid).context("cannot drop privileges")?;
        // Making the VM takes system calls that the filter forbids, so the filter comes last.
        let worker = Worker::new(kvm, page_map, listener, shape, records_pages)?;
        seccompiler::apply_filter_all_threads(filter).context("cannot install the seccomp filter")?;
        Ok(worker)
    };
    match prepare() {
        Ok(worker) => worker.run(),
        Err(error) => brood_worker::fail(&error),
    }
}
