//! vCPU threads, and stopping and starting them.

use crate::bus::Bus;
use crate::{lock, thread};
use anyhow::Result;
use kvm_ioctls::{VcpuExit, VcpuFd};
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, OnceLock};
use std::thread::JoinHandle;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};
use vmm_sys_util::signal::{Killable, SIGRTMIN, register_signal_handler};

struct Shared {
    running: Mutex<bool>,
    released: Condvar,
    stop_reason: OnceLock<String>,
    stopped: EventFd,
}

struct Vcpu {
    /// Its thread holds this for as long as it may enter the guest.
    fd: &'static Mutex<VcpuFd>,
    /// While set, `KVM_RUN` completes any pending I/O and then returns `EINTR`.
    immediate_exit: &'static AtomicU8,
    thread: JoinHandle<()>,
}

pub struct Vcpus {
    shared: &'static Shared,
    vcpus: Vec<Vcpu>,
}

/// The signal's only job is to interrupt `KVM_RUN`.
extern "C" fn on_kick(_: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {}

impl Vcpus {
    /// Gives each vCPU a thread, which waits for `resume`.
    pub fn start(fds: Vec<VcpuFd>, bus: &'static Bus) -> Result<Self> {
        register_signal_handler(SIGRTMIN(), on_kick)?;
        let shared: &'static Shared = Box::leak(Box::new(Shared {
            running: Mutex::new(false),
            released: Condvar::new(),
            stop_reason: OnceLock::new(),
            stopped: EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?,
        }));
        let mut vcpus = Vec::new();
        for (index, mut fd) in fds.into_iter().enumerate() {
            // SAFETY: the byte lies in the vCPU's shared mapping, which the leak below keeps for
            // good. KVM reads it once per entry, and we only ever write it through this atomic.
            let immediate_exit = unsafe { AtomicU8::from_ptr(&raw mut fd.get_kvm_run().immediate_exit) };
            let fd: &'static Mutex<VcpuFd> = Box::leak(Box::new(Mutex::new(fd)));
            let thread = thread::start(format!("vcpu{index}"), move || shared.drive(fd, bus))?;
            vcpus.push(Vcpu { fd, immediate_exit, thread });
        }
        Ok(Self { shared, vcpus })
    }

    pub fn resume(&self) {
        for vcpu in &self.vcpus {
            vcpu.immediate_exit.store(0, Ordering::SeqCst);
        }
        *lock(&self.shared.running) = true;
        self.shared.released.notify_all();
    }

    /// Returns once no vCPU is in the guest or half-way through an instruction.
    pub fn pause(&self) -> Result<()> {
        *lock(&self.shared.running) = false;
        for vcpu in &self.vcpus {
            vcpu.immediate_exit.store(1, Ordering::SeqCst);
            vcpu.thread.kill(SIGRTMIN())?;
        }
        drop(self.fds());
        Ok(())
    }

    /// Only for paused vCPUs.
    pub fn fds(&self) -> Vec<MutexGuard<'_, VcpuFd>> {
        self.vcpus.iter().map(|vcpu| lock(vcpu.fd)).collect()
    }

    pub fn stopped(&self) -> &EventFd {
        &self.shared.stopped
    }

    pub fn stop_reason(&self) -> Option<&str> {
        self.shared.stop_reason.get().map(String::as_str)
    }
}

impl Shared {
    fn drive(&self, fd: &Mutex<VcpuFd>, bus: &Bus) {
        let reason = loop {
            drop(self.released.wait_while(lock(&self.running), |running| !*running));
            if let Err(reason) = run_until_kicked(&mut lock(fd), bus) {
                break reason;
            }
        };
        let _ = self.stop_reason.set(reason);
        let _ = self.stopped.write(1);
        // The thread stays, so that `pause` can signal it and the filter need not allow its exit.
        loop {
            std::thread::park();
        }
    }
}

fn run_until_kicked(fd: &mut VcpuFd, bus: &Bus) -> Result<(), String> {
    loop {
        match fd.run() {
            Ok(VcpuExit::MmioRead(address, data)) => bus.mmio_read(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => bus.mmio_write(address, data),
            Ok(VcpuExit::IoIn(port, data)) => bus.io_read(port, data),
            Ok(VcpuExit::IoOut(port, data)) => bus.io_write(port, data),
            Ok(VcpuExit::Shutdown) => return Err("the guest reset itself".into()),
            Ok(exit) => return Err(format!("KVM cannot go on running the guest: {exit:x?}")),
            Err(error) if error.errno() == libc::EINTR => return Ok(()),
            // A secondary vCPU woke from waiting for its start-up interrupt.
            Err(error) if error.errno() == libc::EAGAIN => {}
            Err(error) if error.errno() == libc::EFAULT => {
                return Err("guest memory is gone: its snapshot is truncated or unreadable".into());
            }
            Err(error) => return Err(format!("KVM_RUN failed: {error}")),
        }
    }
}
