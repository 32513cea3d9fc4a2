//! Which devices a guest has, where they are, and the thread that serves their queues.

use crate::arch::{self, SERIAL_IRQ, SERIAL_PORT, VIRTIO_BASE, VIRTIO_FIRST_IRQ};
use crate::lock;
use crate::memory::Memory;
use crate::serial::Console;
use crate::snapshot::Sections;
use crate::throttle::{Throttle, Traffic};
use crate::virtio::{self, Port, Virtio, balloon::Balloon, block::Block, entropy::Entropy, vsock::Vsock};
use anyhow::{Context, Result};
use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use rustix::event::{PollFd, PollFlags, poll};
use std::fmt::Write;
use std::sync::Mutex;
use std::time::Instant;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

const SLOT_BYTES: u64 = 0x1000;

pub struct Bus {
    pub console: Mutex<Console>,
    pub image: Virtio<Block>,
    pub disk: Virtio<Block>,
    entropy: Virtio<Entropy>,
    pub vsock: Virtio<Vsock>,
    balloon: Virtio<Balloon>,
    pub throttle: Mutex<Option<Throttle>>,
}

impl Bus {
    pub fn new(vm: &VmFd, memory: &'static Memory, vsock_port: u32) -> Result<Self> {
        let serial_irq = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?;
        vm.register_irqfd(&serial_irq, SERIAL_IRQ)?;
        let bus = Self {
            console: Mutex::new(Console::new(serial_irq)),
            image: Virtio::new(Block::new(true), memory)?,
            disk: Virtio::new(Block::new(false), memory)?,
            entropy: Virtio::new(Entropy, memory)?,
            vsock: Virtio::new(Vsock::new(vsock_port), memory)?,
            balloon: Virtio::new(Balloon, memory)?,
            throttle: Mutex::default(),
        };
        for (address, irq, port) in bus.placed() {
            let notify = IoEventAddress::Mmio(address + virtio::QUEUE_NOTIFY);
            vm.register_ioevent(port.kick(), &notify, NoDatamatch)?;
            vm.register_irqfd(port.irq(), irq)?;
        }
        Ok(bus)
    }

    /// In slot order, which makes the image `vda` and the disk `vdb`.
    fn ports(&self) -> [(&'static str, &dyn Port); 5] {
        [
            ("image", &self.image),
            ("disk", &self.disk),
            ("entropy", &self.entropy),
            ("vsock", &self.vsock),
            ("balloon", &self.balloon),
        ]
    }

    fn placed(&self) -> impl Iterator<Item = (u64, u32, &dyn Port)> {
        (0..).zip(self.ports()).map(|(slot, (_, port))| {
            (VIRTIO_BASE + u64::from(slot) * SLOT_BYTES, VIRTIO_FIRST_IRQ + slot, port)
        })
    }

    pub fn kernel_command_line(&self) -> String {
        // Each byte on the console is a VM exit, so only errors are printed.
        let mut line = format!("console=ttyS0 quiet panic=-1 {}", arch::KERNEL_PARAMETERS);
        // Freed memory is reported in runs of 1 MiB, where the default is 4.
        line += " page_reporting.page_reporting_order=8";
        for (address, irq, _) in self.placed() {
            let _ = write!(line, " virtio_mmio.device={SLOT_BYTES}@{address:#x}:{irq}");
        }
        line
    }

    fn port_at(&self, address: u64) -> Option<(&dyn Port, u64)> {
        let offset = address.checked_sub(VIRTIO_BASE)?;
        let (_, port) = *self.ports().get(usize::try_from(offset / SLOT_BYTES).ok()?)?;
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
        let ports: [&dyn Port; 4] = [&self.image, &self.disk, &self.entropy, &self.balloon];
        loop {
            let mut kicks =
                ports.map(|port| PollFd::from_borrowed_fd(virtio::borrow(port.kick()), PollFlags::IN));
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
            {
                let delay = lock(&self.throttle).as_mut().map(|it| it.delay(self.traffic(), Instant::now()));
                // No device is locked meanwhile, so a pause need not wait.
                delay.into_iter().for_each(std::thread::sleep);
            }
        }
    }

    pub fn traffic(&self) -> Traffic {
        self.image.with_device(|block| block.traffic) + self.disk.with_device(|block| block.traffic)
    }

    /// After `false`, no device touches guest memory or raises an interrupt.
    pub fn set_running(&self, running: bool) {
        for (_, port) in self.ports() {
            port.set_running(running);
        }
    }

    pub fn save(&self, sections: &mut Sections) -> Result<()> {
        sections.put("serial", &lock(&self.console).save())?;
        self.ports().iter().try_for_each(|(name, port)| port.save(name, sections))
    }

    pub fn restore(&self, sections: &Sections) -> Result<()> {
        lock(&self.console).restore(&sections.get("serial")?)?;
        for (name, port) in self.ports() {
            port.restore(name, sections).with_context(|| format!("its {name} device"))?;
        }
        Ok(())
    }
}

fn serial_register(port: u16) -> Option<u8> {
    u8::try_from(port.checked_sub(SERIAL_PORT)?).ok().filter(|register| *register < 8)
}
