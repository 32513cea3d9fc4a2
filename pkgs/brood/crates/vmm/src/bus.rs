//! Which devices a guest has, where they are, and the threads that serve their queues.

use crate::arch::{self, IoApic, SERIAL_IRQ, SERIAL_PORT, VIRTIO_BASE, VIRTIO_FIRST_IRQ};
use crate::config::Config;
use crate::lock;
use crate::memory::Memory;
use crate::room::Room;
use crate::serial::Console;
use crate::snapshot::Sections;
use crate::throttle::{Throttle, Traffic};
use crate::virtio::{
    self, Port, Raise, Responder, Virtio, balloon::Balloon, block::Block, entropy::Entropy, net::Net,
    vsock::Vsock,
};
use anyhow::{Context, Result};
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use std::fmt::Write;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread::Thread;
use std::time::Instant;

const SLOT_BYTES: u64 = 0x1000;
/// In slot order, which makes the image `vda` and the disk `vdb`.
const DEVICES: [&str; 6] = ["image", "disk", "entropy", "vsock", "balloon", "net"];
const IMAGE: usize = 0;
const DISK: usize = 1;
const ENTROPY: usize = 2;
const VSOCK: usize = 3;
const BALLOON: usize = 4;
const NET: usize = 5;
/// Spare ones follow, empty until they are given volumes. A guest cannot gain slots after its snapshot.
const SLOTS: usize = DEVICES.len() + 8;
const REQUESTS_PER_TURN: usize = 4;
const AT_ONCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };
/// How often a write that waits for room is tried again.
const RETRY: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

pub struct Bus {
    pub io_apic: &'static IoApic,
    pub console: Mutex<Console>,
    pub image: Virtio<Block>,
    pub disk: Virtio<Block>,
    entropy: Virtio<Entropy>,
    pub vsock: Virtio<Vsock>,
    pub balloon: Virtio<Balloon>,
    pub net: Virtio<Net>,
    spares: Vec<Virtio<Block>>,
    volumes: AtomicUsize,
    /// Watches the devices of the I/O thread, each under its slot's bit.
    kicks: OwnedFd,
    pub throttle: Mutex<Option<Throttle>>,
    pub room: Arc<Room>,
}

impl Bus {
    pub fn new(vm: &'static VmFd, memory: &'static Memory, config: &Config) -> Result<Self> {
        // It fails only if the guest has routed the interrupt to no vCPU.
        let io_apic = IoApic::new(|message| _ = vm.signal_msi(message));
        let io_apic: &'static IoApic = Box::leak(Box::new(io_apic));
        let room = Arc::<Room>::default();
        let bus = Self {
            io_apic,
            console: Mutex::new(Console::new(|| io_apic.raise(SERIAL_IRQ))),
            image: Virtio::new(Block::new(true, room.clone()), memory, line(io_apic, IMAGE))?,
            disk: Virtio::new(Block::new(false, room.clone()), memory, line(io_apic, DISK))?,
            entropy: Virtio::new(Entropy, memory, line(io_apic, ENTROPY))?,
            vsock: Virtio::new(Vsock::new(config.vsock_port), memory, line(io_apic, VSOCK))?,
            balloon: Virtio::new(Balloon::default(), memory, line(io_apic, BALLOON))?,
            net: Virtio::new(Net::new(config.mac), memory, line(io_apic, NET))?,
            spares: (DEVICES.len()..SLOTS)
                .map(|slot| Virtio::new(Block::volume(true, room.clone()), memory, line(io_apic, slot)))
                .collect::<Result<_>>()?,
            volumes: AtomicUsize::new(0),
            kicks: epoll::create(CreateFlags::CLOEXEC)?,
            throttle: Mutex::default(),
            room,
        };
        for slot in (0..SLOTS).filter(|slot| ![VSOCK, NET].contains(slot)) {
            // Each kick is an edge, so nobody has to read the counter.
            let kick = virtio::borrow(bus.port(slot).context("a slot has no device")?.kick());
            epoll::add(&bus.kicks, kick, EventData::new_u64(1 << slot), EventFlags::IN | EventFlags::ET)?;
        }
        (0..DEVICES.len()).try_for_each(|slot| bus.wire(vm, slot))?;
        Ok(bus)
    }

    fn port(&self, slot: usize) -> Option<&dyn Port> {
        let fixed: [&dyn Port; DEVICES.len()] =
            [&self.image, &self.disk, &self.entropy, &self.vsock, &self.balloon, &self.net];
        fixed.get(slot).copied().or_else(|| Some(self.spares.get(slot - fixed.len())?))
    }

    fn volumes(&self) -> &[Virtio<Block>] {
        &self.spares[..self.volumes.load(SeqCst)]
    }

    /// The slots that have a device, with their names in a snapshot.
    fn ports(&self) -> impl Iterator<Item = (String, &dyn Port)> {
        let volumes = (0..self.volumes().len()).map(|index| format!("volume{index}"));
        DEVICES.map(String::from).into_iter().chain(volumes).zip((0..).map_while(|slot| self.port(slot)))
    }

    fn wire(&self, vm: &VmFd, slot: usize) -> Result<()> {
        let port = self.port(slot).context("the guest has no free slot")?;
        let address = IoEventAddress::Mmio(place(slot).0 + virtio::QUEUE_NOTIFY);
        Ok(vm.register_ioevent(port.kick(), &address, NoDatamatch)?)
    }

    pub fn add_volume(&self, vm: &VmFd, file: File, read_only: bool) -> Result<()> {
        let index = self.volumes().len();
        let mut block = Block::volume(read_only, self.room.clone());
        block.attach(file)?;
        self.wire(vm, DEVICES.len() + index)?;
        self.spares[index].replace(block);
        self.spares[index].set_running(self.disk.is_running());
        self.volumes.fetch_add(1, SeqCst);
        Ok(())
    }

    pub fn flush_volumes(&self) -> std::io::Result<()> {
        self.volumes().iter().try_for_each(|volume| volume.with_device(|block| block.flush()))
    }

    pub fn is_flushing(&self) -> bool {
        self.volumes().iter().any(|volume| volume.with_device(|block| block.is_flushing()))
    }

    pub fn kernel_command_line(&self) -> String {
        // Each byte on the console is a VM exit, so only errors are printed.
        let mut line = format!("console=ttyS0 quiet panic=-1 {}", arch::KERNEL_PARAMETERS);
        // Freed memory is reported in runs of 2 MiB, where the default is 4. Less would split the host's huge pages.
        line += " page_reporting.page_reporting_order=9";
        // Pressure is counted for the whole guest only. Each command has a cgroup, and would pay for that one's count.
        line += " cgroup_disable=pressure";
        // Freezing a file system for a save waits for three grace periods, which otherwise take some ticks of 10 ms each.
        line += " rcupdate.rcu_expedited=1";
        for (address, irq) in (0..SLOTS).map(place) {
            let _ = write!(line, " virtio_mmio.device={SLOT_BYTES}@{address:#x}:{irq}");
        }
        line
    }

    fn port_at(&self, address: u64) -> Option<(&dyn Port, u64)> {
        let offset = address.checked_sub(VIRTIO_BASE)?;
        let port = self.port(usize::try_from(offset / SLOT_BYTES).ok()?)?;
        Some((port, offset % SLOT_BYTES))
    }

    pub fn mmio_read(&self, address: u64, data: &mut [u8]) {
        if let Some((port, offset)) = self.port_at(address) {
            port.read(offset, data);
        } else if let Some(offset) = IoApic::offset_of(address) {
            self.io_apic.read(offset, data);
        } else {
            data.fill(0xff);
        }
    }

    pub fn mmio_write(&self, address: u64, data: &[u8]) {
        if let Some((port, offset)) = self.port_at(address) {
            port.write(offset, data);
        } else if let Some(offset) = IoApic::offset_of(address) {
            self.io_apic.write(offset, data);
        }
    }

    pub fn io_read(&self, port: u16, data: &mut [u8]) {
        match (serial_register(port), data) {
            (Some(register), [byte]) => *byte = lock(&self.console).read(register),
            (_, data) => data.fill(0xff),
        }
    }

    pub fn io_write(&self, port: u16, data: &[u8]) {
        if let (Some(register), &[byte]) = (serial_register(port), data) {
            lock(&self.console).write(register, byte);
        }
    }

    /// The flush thread, at which the volumes take turns. Threads must exist before the worker knows of any volume, so
    /// one for each would cost every VM eight.
    pub fn serve_flushes(&self) -> ! {
        loop {
            std::thread::park();
            for volume in &self.spares {
                volume.serve_flush(File::sync_data);
            }
        }
    }

    /// The I/O thread. It takes a few requests from each device in turn, so none starves another.
    pub fn serve_queues(&self, flush_thread: &Thread) -> ! {
        let mut events = Vec::with_capacity(SLOTS);
        // Each has a bit for each slot.
        let mut due = 0u64;
        let mut waiting = 0u64;
        loop {
            let timeout = match (due, waiting) {
                (0, 0) => None,
                (0, _) => Some(&RETRY),
                _ => Some(&AT_ONCE),
            };
            // After an interruption, there is no event and the loop comes round again.
            let _ = epoll::wait(&self.kicks, spare_capacity(&mut events), timeout);
            events.drain(..).for_each(|event| due |= event.data.u64());
            due |= std::mem::take(&mut waiting);
            for slot in 0..SLOTS {
                if due & 1 << slot != 0 && !(0..REQUESTS_PER_TURN).all(|_| self.serve_one(slot)) {
                    due &= !(1 << slot);
                    if self.is_disk_that(slot, Block::is_flushing) {
                        flush_thread.unpark();
                    } else if self.is_disk_that(slot, Block::has_postponed) {
                        waiting |= 1 << slot;
                    }
                }
            }
            if self.room.failure().is_some() {
                // It wakes the VM's owner, who then finds the reason to stop.
                let _ = self.vsock.kick().write(1);
            }
        }
    }

    /// Whether the slot holds a disk that may be written, and that passes the test.
    fn is_disk_that(&self, slot: usize, test: fn(&Block) -> bool) -> bool {
        let disk = match slot {
            DISK => Some(&self.disk),
            _ => slot.checked_sub(DEVICES.len()).map(|index| &self.spares[index]),
        };
        disk.is_some_and(|disk| disk.with_device(|block| test(block)))
    }

    /// Whether a request was answered.
    fn serve_one(&self, slot: usize) -> bool {
        let served = match slot {
            IMAGE => self.image.serve_one(),
            DISK => self.disk.serve_one(),
            ENTROPY => self.entropy.serve_one(),
            BALLOON => self.balloon.serve_one(),
            _ => self.spares[slot - DEVICES.len()].serve_one(),
        };
        if served {
            // No device is locked meanwhile, so a pause need not wait.
            self.throttle_delay().into_iter().for_each(std::thread::sleep);
        }
        served
    }

    fn throttle_delay(&self) -> Option<std::time::Duration> {
        let mut throttle = lock(&self.throttle);
        let throttle = throttle.as_mut()?;
        if self.room.allowance() > 0 {
            throttle.forgive(self.traffic());
        }
        Some(throttle.delay(self.traffic(), Instant::now()))
    }

    pub fn traffic(&self) -> Traffic {
        let disks = [&self.image, &self.disk].into_iter().chain(self.volumes());
        disks.fold(Traffic::default(), |sum, disk| sum + disk.with_device(|block| block.traffic))
    }

    /// After `false`, no device touches guest memory or raises an interrupt.
    pub fn set_running(&self, running: bool) {
        let slots = 0..DEVICES.len() + self.volumes().len();
        slots.filter_map(|slot| self.port(slot)).for_each(|port| port.set_running(running));
    }

    pub fn save(&self, sections: &mut Sections) -> Result<()> {
        sections.put("serial", &lock(&self.console).save())?;
        self.ports().try_for_each(|(name, port)| port.save(&name, sections))
    }

    pub fn restore(&self, sections: &Sections) -> Result<()> {
        lock(&self.console).restore(&sections.get("serial")?)?;
        for (name, port) in self.ports() {
            port.restore(&name, sections).with_context(|| format!("its {name} device"))?;
        }
        Ok(())
    }
}

/// A slot's address and interrupt.
fn place(slot: usize) -> (u64, u32) {
    let slot = u32::try_from(slot).expect("there are few slots");
    (VIRTIO_BASE + u64::from(slot) * SLOT_BYTES, VIRTIO_FIRST_IRQ + slot)
}

fn line(io_apic: &'static IoApic, slot: usize) -> Raise {
    let (_, irq) = place(slot);
    Box::new(move || io_apic.raise(irq))
}

fn serial_register(port: u16) -> Option<u8> {
    u8::try_from(port.checked_sub(SERIAL_PORT)?).ok().filter(|register| *register < 8)
}
