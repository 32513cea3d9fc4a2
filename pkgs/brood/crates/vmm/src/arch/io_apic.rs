//! The I/O APIC, which turns an edge on a device's pin into a message to a vCPU's local APIC.
//!
//! KVM has one too, but making it puts devices on KVM's I/O buses. Since Linux 6.18 that starts a slow grace period of
//! SRCU, which lasts up to two of the kernel's ticks. On Intel, and on AMD with AVIC, the first vCPU then adds a memory
//! slot for the APIC's page, and waits for that period to end. No order of calls avoids this, since the interrupt
//! controllers must exist before the vCPUs. With only the local APICs in KVM, nothing is on those buses by then.
//!
//! That follows from the kernel's source. The tests run on AMD without AVIC, where no vCPU adds a slot.
//!
//! All our devices signal edges, so a pin that the guest sets to a level is still treated as an edge. There is no PIC.

use crate::lock;
use anyhow::{Context, Result};
use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, kvm_ioapic_state, kvm_irqchip,
    kvm_msi, kvm_pic_state,
};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

pub const ADDRESS: u32 = 0xfec0_0000;
pub const PINS: u8 = 24;
/// That of Intel's 82093AA, as KVM's is.
pub const VERSION: u8 = 0x11;
/// It is also where a message to a local APIC goes.
pub const LOCAL_APIC: u32 = 0xfee0_0000;

/// The guest writes a register's number at the first offset, and finds that register at the second.
const SELECTOR: u64 = 0;
const WINDOW: u64 = 0x10;
const SIZE: u64 = 0x100;

const ID_REGISTER: u8 = 0;
const VERSION_REGISTER: u8 = 1;
const ARBITRATION_REGISTER: u8 = 2;
/// From here on, each pin has two registers, for the low and the high half of its route.
const FIRST_ROUTE_REGISTER: u8 = 0x10;

/// The bits of a route's low half. The top byte of the high half is the destination.
const VECTOR_AND_DELIVERY_MODE: u32 = 0x7ff;
const IS_LOGICAL: u32 = 1 << 11;
/// These say that an interrupt is under way, which an edge never is for long enough to be seen.
const READ_ONLY: u32 = 1 << 12 | 1 << 14;
const IS_MASKED: u32 = 1 << 16;

#[derive(Clone, Copy)]
struct Route {
    low: u32,
    high: u32,
}

pub struct IoApic {
    selected: AtomicU8,
    id: AtomicU8,
    /// Each is locked while its message is sent, so none follows a route that the guest has since changed.
    routes: [Mutex<Route>; PINS as usize],
    send: Box<dyn Fn(kvm_msi) + Send + Sync>,
}

impl IoApic {
    pub fn new(send: impl Fn(kvm_msi) + Send + Sync + 'static) -> Self {
        Self {
            selected: AtomicU8::new(0),
            id: AtomicU8::new(0),
            routes: std::array::from_fn(|_| Mutex::new(Route { low: IS_MASKED, high: 0 })),
            send: Box::new(send),
        }
    }

    /// Signals an edge. As in hardware, a masked pin forgets it.
    pub fn raise(&self, pin: u32) {
        let route = lock(&self.routes[pin as usize]);
        if route.low & IS_MASKED != 0 {
            return;
        }
        let destination = route.high >> 24;
        let is_logical = u32::from(route.low & IS_LOGICAL != 0);
        (self.send)(kvm_msi {
            address_lo: LOCAL_APIC | destination << 12 | is_logical << 2,
            data: route.low & VECTOR_AND_DELIVERY_MODE,
            ..Default::default()
        });
    }

    /// Where in the I/O APIC a guest's address is, if it is there.
    pub fn offset_of(address: u64) -> Option<u64> {
        address.checked_sub(ADDRESS.into()).filter(|offset| *offset < SIZE)
    }

    pub fn read(&self, offset: u64, data: &mut [u8]) {
        let value = match offset {
            SELECTOR => self.selected.load(SeqCst).into(),
            WINDOW => self.read_register(self.selected.load(SeqCst)),
            _ => 0,
        };
        data.fill(0);
        for (byte, value) in data.iter_mut().zip(value.to_le_bytes()) {
            *byte = value;
        }
    }

    pub fn write(&self, offset: u64, data: &[u8]) {
        match (offset, data) {
            (SELECTOR, &[register, ..]) => self.selected.store(register, SeqCst),
            (WINDOW, &[a, b, c, d]) => self.write_register(self.selected.load(SeqCst), [a, b, c, d]),
            _ => {}
        }
    }

    fn route_in(&self, register: u8) -> Option<&Mutex<Route>> {
        self.routes.get(usize::from(register.checked_sub(FIRST_ROUTE_REGISTER)? / 2))
    }

    fn read_register(&self, register: u8) -> u32 {
        match (register, self.route_in(register)) {
            (ID_REGISTER | ARBITRATION_REGISTER, _) => u32::from(self.id.load(SeqCst)) << 24,
            (VERSION_REGISTER, _) => u32::from(PINS - 1) << 16 | u32::from(VERSION),
            (_, Some(route)) if register.is_multiple_of(2) => lock(route).low,
            (_, Some(route)) => lock(route).high,
            (_, None) => u32::MAX,
        }
    }

    fn write_register(&self, register: u8, bytes: [u8; 4]) {
        let value = u32::from_le_bytes(bytes);
        match (register, self.route_in(register)) {
            (ID_REGISTER, _) => self.id.store(bytes[3] & 0xf, SeqCst),
            (_, Some(route)) if register.is_multiple_of(2) => lock(route).low = value & !READ_ONLY,
            (_, Some(route)) => lock(route).high = value,
            (_, None) => {}
        }
    }

    /// The first release uses KVM's controllers, so the state has their form. Its PICs are masked, as Linux leaves them.
    pub(super) fn save(&self) -> Vec<kvm_irqchip> {
        let mut state = kvm_ioapic_state {
            base_address: ADDRESS.into(),
            ioregsel: self.selected.load(SeqCst).into(),
            id: self.id.load(SeqCst).into(),
            ..Default::default()
        };
        for (saved, route) in state.redirtbl.iter_mut().zip(&self.routes) {
            let route = lock(route);
            saved.bits = u64::from(route.high) << 32 | u64::from(route.low);
        }
        let mut chips = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC]
            .map(|chip_id| kvm_irqchip { chip_id, ..Default::default() });
        let [master, slave, io_apic] = &mut chips;
        master.chip.pic = kvm_pic_state { imr: 0xff, ..Default::default() };
        slave.chip.pic = kvm_pic_state { imr: 0xff, ..Default::default() };
        io_apic.chip.ioapic = state;
        chips.into()
    }

    pub(super) fn restore(&self, chips: &[kvm_irqchip]) -> Result<()> {
        let chip = chips.iter().find(|chip| chip.chip_id == KVM_IRQCHIP_IOAPIC);
        let chip = chip.context("it has no I/O APIC")?;
        // SAFETY: all bytes of the union are initialised, and this member is made of integers.
        let state = unsafe { chip.chip.ioapic };
        self.selected.store(state.ioregsel.try_into().context("its I/O APIC's selector")?, SeqCst);
        self.id.store(state.id.try_into().context("its I/O APIC's id")?, SeqCst);
        for (route, saved) in self.routes.iter().zip(state.redirtbl) {
            // SAFETY: as above.
            let bits = unsafe { saved.bits };
            let [low, high]: [u32; 2] = zerocopy::transmute!(bits);
            *lock(route) = Route { low: low & !READ_ONLY, high };
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc::{Receiver, channel};
    use zerocopy::IntoBytes;

    /// With the address and the data of each message that it sends.
    fn io_apic() -> (IoApic, Receiver<(u32, u32)>) {
        let (sender, messages) = channel();
        (IoApic::new(move |message| sender.send((message.address_lo, message.data)).unwrap()), messages)
    }

    fn set(chip: &IoApic, register: u32, value: u32) {
        chip.write(SELECTOR, register.as_bytes());
        chip.write(WINDOW, value.as_bytes());
    }

    fn get(chip: &IoApic, register: u32) -> u32 {
        let mut value = 0u32;
        chip.write(SELECTOR, register.as_bytes());
        chip.read(WINDOW, value.as_mut_bytes());
        value
    }

    #[test]
    fn an_edge_follows_its_pins_route_unless_that_is_masked() {
        let (chip, messages) = io_apic();
        chip.raise(5);
        set(&chip, 0x1b, 3 << 24);
        set(&chip, 0x1a, 0x21);
        chip.raise(5);
        chip.raise(6);
        // Logical, to the lowest priority, and set to a level.
        set(&chip, 0x1a, 0x8922);
        chip.raise(5);
        set(&chip, 0x1a, IS_MASKED | 0x21);
        chip.raise(5);
        assert_eq!(Vec::from_iter(messages.try_iter()), [(0xfee0_3000, 0x21), (0xfee0_3004, 0x122)]);
    }

    #[test]
    fn it_reads_the_state_of_kvms_chip_and_writes_the_same() {
        // By KVM's header: the chip's number, padding, the address, the selector, the id, two more words, the routes.
        let mut words = [0u32; 130];
        words[..6].copy_from_slice(&[2, 0, 0xfec0_0000, 0, 0x1a, 1]);
        words[8 + 2 * 5..][..2].copy_from_slice(&[0x21, 3 << 24]);
        let of_kvm: kvm_irqchip = zerocopy::transmute!(words);

        let (chip, messages) = io_apic();
        chip.restore(&[kvm_irqchip::default(), of_kvm]).unwrap();
        chip.raise(5);
        assert_eq!(messages.try_recv(), Ok((0xfee0_3000, 0x21)));
        let saved = chip.save();
        assert_eq!(saved[2].as_bytes(), words.as_bytes());
        // The mask is the third byte of a PIC.
        assert_eq!(saved[0].as_bytes()[..11], [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff]);
        assert_eq!(saved[1].as_bytes()[..11], [1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff]);
        assert!(chip.restore(&saved[..2]).is_err());
    }

    #[test]
    fn any_access_leaves_it_working_and_fit_to_save() {
        let (chip, _messages) = io_apic();
        for register in 0..=u8::MAX {
            for offset in 0..SIZE {
                for width in [0, 1, 2, 4, 8] {
                    chip.write(SELECTOR, &[register]);
                    chip.write(offset, &[0xff; 8][..width]);
                    chip.read(offset, &mut [0; 8][..width]);
                }
            }
        }
        let (restored, _messages) = io_apic();
        restored.restore(&chip.save()).unwrap();
        let registers = [0, 1, 0x10, 0x3f, 0x40].map(|register| get(&restored, register));
        assert_eq!(registers, [0xf << 24, 0x17_0011, !READ_ONLY, u32::MAX, u32::MAX]);
    }
}
