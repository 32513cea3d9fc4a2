//! virtio 1.2 devices on the MMIO transport.
//!
//! The guest controls every register and every byte of a queue. So each call does a bounded amount
//! of work, and nothing is allocated in proportion to a number that the guest wrote. A request that
//! is merely wrong fails; a queue that makes no sense stops its device until the guest resets it.

pub mod balloon;
pub mod block;
mod chain;
#[cfg(any(test, feature = "fuzz"))]
pub mod driver;
pub mod entropy;
#[cfg(test)]
mod flush_tests;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
pub mod net;
mod registers;
#[cfg(test)]
mod tests;
pub mod vsock;

use crate::lock;
use crate::memory::Memory;
use crate::snapshot::{Section, Sections};
use anyhow::Result;
use chain::{Chain, Fault, Ring};
use registers::Registers;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use virtio_bindings::virtio_mmio::*;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

pub const QUEUE_NOTIFY: u64 = VIRTIO_MMIO_QUEUE_NOTIFY as u64;

/// Interrupts the guest.
pub type Raise = Box<dyn Fn() + Send + Sync>;

pub fn borrow(event: &EventFd) -> BorrowedFd<'_> {
    // SAFETY: the descriptor is open for as long as `event` is borrowed.
    unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) }
}

pub trait Device: Send {
    const ID: u32;
    const QUEUES: usize;
    type Saved: Section;

    /// A slot without a device says so, and the guest can look again later.
    fn is_present(&self) -> bool {
        true
    }

    /// Its own feature bits. The transport adds the common ones.
    fn features(&self) -> u64;
    fn config(&self) -> Vec<u8>;
    fn reset(&mut self);
    fn save(&self) -> Self::Saved;
    fn restore(&mut self, saved: Self::Saved) -> Result<()>;
}

/// A device that answers each request on one queue at once.
pub trait Responder: Device {
    const QUEUE: usize = 0;

    /// Returns how many bytes it wrote into the request.
    fn respond(&mut self, request: &mut Chain) -> Result<usize, Fault>;

    /// Whether the last request has no answer yet, and so stays in the queue.
    fn has_postponed(&self) -> bool {
        false
    }
}

/// A device as the bus sees it.
pub trait Port {
    fn read(&self, offset: u64, data: &mut [u8]);
    fn write(&self, offset: u64, data: &[u8]);
    /// Signalled by KVM when the guest notifies any queue.
    fn kick(&self) -> &EventFd;
    fn set_running(&self, running: bool);
    fn save(&self, name: &str, sections: &mut Sections) -> Result<()>;
    fn restore(&self, name: &str, sections: &Sections) -> Result<()>;
}

pub struct Virtio<D> {
    memory: &'static Memory,
    kick: EventFd,
    raise: Raise,
    /// Outside the lock, so that a guest's interrupt handler never waits for a disk.
    interrupt_status: AtomicU32,
    running: AtomicBool,
    inner: Mutex<(Registers, D)>,
}

impl<D: Device> Virtio<D> {
    pub fn new(device: D, memory: &'static Memory, raise: Raise) -> Result<Self> {
        Ok(Self {
            memory,
            kick: EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?,
            raise,
            interrupt_status: AtomicU32::new(0),
            running: AtomicBool::new(false),
            inner: Mutex::new((Registers::new(D::ID, device.features(), D::QUEUES), device)),
        })
    }

    pub fn is_running(&self) -> bool {
        self.running.load(SeqCst)
    }

    /// Puts another device in the slot, as after a reset.
    pub fn replace(&self, device: D) {
        *lock(&self.inner) = (Registers::new(D::ID, device.features(), D::QUEUES), device);
    }

    pub fn with_device<T>(&self, action: impl FnOnce(&mut D) -> T) -> T {
        action(&mut lock(&self.inner).1)
    }

    /// Runs `work` if the VM is running and the driver is ready, then interrupts the guest if due.
    fn with_rings<T>(&self, work: impl FnOnce(&mut D, &mut [Ring]) -> Result<T, Fault>) -> Option<T> {
        let (registers, device) = &mut *lock(&self.inner);
        if !self.running.load(SeqCst) {
            return None;
        }
        let rings = registers.live_rings()?;
        let outcome = work(device, rings).and_then(|value| {
            let mut due = false;
            for ring in rings {
                due |= ring.interrupt_due(self.memory)?;
            }
            Ok((value, due))
        });
        match outcome {
            Ok((value, due)) => {
                if due {
                    self.interrupt(VIRTIO_MMIO_INT_VRING);
                }
                Some(value)
            }
            Err(Fault) => {
                registers.demand_reset();
                device.reset();
                self.interrupt(VIRTIO_MMIO_INT_CONFIG);
                None
            }
        }
    }

    fn interrupt(&self, cause: u32) {
        self.interrupt_status.fetch_or(cause, SeqCst);
        (self.raise)();
    }
}

impl<D: Responder> Virtio<D> {
    /// Whether a request was answered.
    pub fn serve_one(&self) -> bool {
        let served = self.with_rings(|device, rings| {
            let Some(mut request) = rings[D::QUEUE].pop(self.memory)? else {
                return Ok(false);
            };
            let written = device.respond(&mut request)?;
            if device.has_postponed() {
                rings[D::QUEUE].put_back(1);
                return Ok(false);
            }
            rings[D::QUEUE].complete(self.memory, &request, written)?;
            Ok(true)
        });
        served == Some(true)
    }
}

impl<D: Device> Port for Virtio<D> {
    fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        let Ok(offset) = u32::try_from(offset) else { return };
        if let Some(start) = offset.checked_sub(VIRTIO_MMIO_CONFIG) {
            let config = self.with_device(|device| device.config());
            for (byte, value) in data.iter_mut().zip(config.iter().skip(start as usize)) {
                *byte = *value;
            }
        } else if let Ok(word) = <&mut [u8; 4]>::try_from(data) {
            *word = match offset {
                VIRTIO_MMIO_INTERRUPT_STATUS => self.interrupt_status.load(SeqCst),
                VIRTIO_MMIO_DEVICE_ID if !self.with_device(|device| device.is_present()) => 0,
                _ => lock(&self.inner).0.read(offset),
            }
            .to_le_bytes();
        }
    }

    fn write(&self, offset: u64, data: &[u8]) {
        let (Ok(offset), Ok(value)) = (u32::try_from(offset), data.try_into().map(u32::from_le_bytes)) else {
            return;
        };
        match (offset, value) {
            (VIRTIO_MMIO_INTERRUPT_ACK, _) => _ = self.interrupt_status.fetch_and(!value, SeqCst),
            (VIRTIO_MMIO_STATUS, 0) => {
                let (registers, device) = &mut *lock(&self.inner);
                *registers = Registers::new(D::ID, device.features(), D::QUEUES);
                device.reset();
                self.interrupt_status.store(0, SeqCst);
            }
            _ => {
                lock(&self.inner).0.write(offset, value, self.memory);
                // Drivers queue buffers before they say that they are ready.
                if offset == VIRTIO_MMIO_STATUS {
                    let _ = self.kick.write(1);
                }
            }
        }
    }

    fn kick(&self) -> &EventFd {
        &self.kick
    }

    fn set_running(&self, running: bool) {
        self.running.store(running, SeqCst);
        if running {
            // A notification may have come while it was stopped, or before its snapshot.
            let _ = self.kick.write(1);
        } else {
            // Waits for the request in progress.
            drop(lock(&self.inner));
        }
    }

    fn save(&self, name: &str, sections: &mut Sections) -> Result<()> {
        let (registers, device) = &*lock(&self.inner);
        sections.put(&format!("{name}.mmio"), &registers.save(self.interrupt_status.load(SeqCst)))?;
        sections.put(name, &device.save())
    }

    fn restore(&self, name: &str, sections: &Sections) -> Result<()> {
        let (registers, device) = &mut *lock(&self.inner);
        let pending = registers.restore(sections.get(&format!("{name}.mmio"))?)?;
        device.restore(sections.get(name)?)?;
        // The edge may not have reached the saved irqchip, and a second one does no harm.
        if pending != 0 {
            self.interrupt(pending);
        }
        Ok(())
    }
}
