//! Which devices a guest has, where they are, and the thread that serves their queues.

use crate::arch::{self, SERIAL_IRQ, SERIAL_PORT, VIRTIO_BASE, VIRTIO_FIRST_IRQ};
use crate::lock;
use crate::memory::Memory;
use crate::serial::Console;
use crate::snapshot::Sections;
use crate::throttle::{Throttle, Traffic};
use crate::virtio::{
    self, Port, Virtio, balloon::Balloon, block::Block, entropy::Entropy, net::Net, vsock::Vsock,
};
use crate::vm::Config;
use anyhow::{Context, Result};
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use rustix::event::{PollFd, PollFlags, poll};
use std::fmt::Write;
use std::fs::File;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Instant;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

const SLOT_BYTES: u64 = 0x1000;
/// In slot order, which makes the image `vda` and the disk `vdb`.
const DEVICES: [&str; 6] = ["image", "disk", "entropy", "vsock", "balloon", "net"];
/// They follow, empty until they are given volumes. A guest cannot gain slots after its snapshot.
const SPARE_SLOTS: usize = 8;

pub struct Bus {
    pub console: Mutex<Console>,
    pub image: Virtio<Block>,
    pub disk: Virtio<Block>,
    entropy: Virtio<Entropy>,
    pub vsock: Virtio<Vsock>,
    balloon: Virtio<Balloon>,
    pub net: Virtio<Net>,
    spares: Vec<Virtio<Block>>,
    volumes: AtomicUsize,
    pub throttle: Mutex<Option<Throttle>>,
}

impl Bus {
    pub fn new(vm: &VmFd, memory: &'static Memory, config: &Config) -> Result<Self> {
        let serial_irq = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?;
        vm.register_irqfd(&serial_irq, SERIAL_IRQ)?;
        let bus = Self {
            console: Mutex::new(Console::new(serial_irq)),
            image: Virtio::new(Block::new(true), memory)?,
            disk: Virtio::new(Block::new(false), memory)?,
            entropy: Virtio::new(Entropy, memory)?,
            vsock: Virtio::new(Vsock::new(config.vsock_port), memory)?,
            balloon: Virtio::new(Balloon, memory)?,
            net: Virtio::new(Net::new(config.mac), memory)?,
            spares: (0..SPARE_SLOTS)
                .map(|_| Virtio::new(Block::volume(true), memory))
                .collect::<Result<_>>()?,
            volumes: AtomicUsize::new(0),
            throttle: Mutex::default(),
        };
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
        let ((address, irq), port) = (place(slot), self.port(slot).context("the guest has no free slot")?);
        vm.register_ioevent(port.kick(), &IoEventAddress::Mmio(address + virtio::QUEUE_NOTIFY), NoDatamatch)?;
        Ok(vm.register_irqfd(port.irq(), irq)?)
    }

    pub fn add_volume(&self, vm: &VmFd, file: File, read_only: bool) -> Result<()> {
        let (index, mut block) = (self.volumes().len(), Block::volume(read_only));
        block.attach(file)?;
        self.wire(vm, DEVICES.len() + index)?;
        self.spares[index].replace(block);
        self.spares[index].set_running(self.disk.is_running());
        self.volumes.fetch_add(1, SeqCst);
        // The I/O thread has one more device to watch.
        Ok(self.disk.kick().write(1)?)
    }

    pub fn flush_volumes(&self) -> std::io::Result<()> {
        self.volumes().iter().try_for_each(|volume| volume.with_device(|block| block.flush()))
    }

    pub fn kernel_command_line(&self) -> String {
        // Each byte on the console is a VM exit, so only errors are printed.
        let mut line = format!("console=ttyS0 quiet panic=-1 {}", arch::KERNEL_PARAMETERS);
        // Freed memory is reported in runs of 1 MiB, where the default is 4.
        line += " page_reporting.page_reporting_order=8";
        for (address, irq) in (0..DEVICES.len() + SPARE_SLOTS).map(place) {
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
        match self.port_at(address) {
            Some((port, offset)) => port.read(offset, data),
            None => data.fill(0xff),
        }
    }

    pub fn mmio_write(&self, address: u64, data: &[u8]) {
        if let Some((port, offset)) = self.port_at(address) {
            port.write(offset, data);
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

    /// The I/O thread. It takes one request from each device in turn, so none starves another.
    pub fn serve_queues(&self) -> ! {
        loop {
            let fixed: [&dyn Port; 4] = [&self.image, &self.disk, &self.entropy, &self.balloon];
            let ports: Vec<_> =
                fixed.into_iter().chain(self.volumes().iter().map(|it| it as &dyn Port)).collect();
            let kicks =
                ports.iter().map(|port| PollFd::from_borrowed_fd(virtio::borrow(port.kick()), PollFlags::IN));
            let mut kicks: Vec<_> = kicks.collect();
            // After an interruption, no event is set and the loop comes round again.
            let _ = poll(&mut kicks, None);
            for (port, kick) in ports.iter().zip(&kicks) {
                if !kick.revents().is_empty() {
                    let _ = port.kick().read();
                }
            }
            while self.image.serve_one()
                | self.disk.serve_one()
                | self.entropy.serve_one()
                | self.balloon.serve_one()
                | self.volumes().iter().fold(false, |served, volume| served | volume.serve_one())
            {
                let delay = lock(&self.throttle).as_mut().map(|it| it.delay(self.traffic(), Instant::now()));
                // No device is locked meanwhile, so a pause need not wait.
                delay.into_iter().for_each(std::thread::sleep);
            }
        }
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

fn serial_register(port: u16) -> Option<u8> {
    u8::try_from(port.checked_sub(SERIAL_PORT)?).ok().filter(|register| *register < 8)
}
