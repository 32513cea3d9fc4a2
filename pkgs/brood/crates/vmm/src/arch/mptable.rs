//! The MultiProcessor Specification 1.4 table, by which Linux finds its vCPUs and the I/O APIC.

use super::io_apic::{self, LOCAL_APIC};

/// The last KiB of base memory, where Linux looks. The table fits there with 32 vCPUs.
pub const ADDRESS: u32 = 0x9_fc00;

const POINTER_BYTES: u32 = 16;
const HEADER_BYTES: usize = 44;
const REVISION: u8 = 4;
const IO_APIC_ID: u8 = 0;

pub fn build(vcpus: u8) -> Vec<u8> {
    let mut entries: Vec<Vec<u8>> = Vec::new();
    for id in 0..vcpus {
        // A processor: APIC id and version, then "enabled" and "bootstrap". CPUID has the rest.
        entries.push([&[0, id, 0x14, if id == 0 { 3 } else { 1 }][..], &[0; 16]].concat());
    }
    entries.push(b"\x01\x00ISA   ".to_vec());
    entries.push([[2, IO_APIC_ID, io_apic::VERSION, 1], io_apic::ADDRESS.to_le_bytes()].concat());
    // Each ISA interrupt, edge-triggered, on the pin of its own number.
    entries.extend((0..io_apic::PINS).map(|pin| vec![3, 0, 0, 0, 0, pin, IO_APIC_ID, pin]));
    // NMI on LINT1 of all vCPUs.
    entries.push(vec![4, 1, 0, 0, 0, 0, 0xff, 1]);

    let word = |value: usize| u16::try_from(value).expect("at most 255 vCPUs").to_le_bytes();
    let body = entries.concat();
    let mut table = [
        &b"PCMP"[..],
        &word(HEADER_BYTES + body.len()),
        &[REVISION, 0],
        b"BROOD   MICROVM     ",
        &[0; 6],
        &word(entries.len()),
        &LOCAL_APIC.to_le_bytes(),
        &[0; 4],
        &body,
    ]
    .concat();
    table[7] = checksum(&table);
    let mut pointer =
        [&b"_MP_"[..], &(ADDRESS + POINTER_BYTES).to_le_bytes(), &[1, REVISION], &[0; 6]].concat();
    pointer[10] = checksum(&pointer);
    [pointer, table].concat()
}

fn checksum(bytes: &[u8]) -> u8 {
    bytes.iter().fold(0u8, |sum, byte| sum.wrapping_sub(*byte))
}

#[test]
fn the_largest_table_fits_below_video_memory() {
    assert!(build(32).len() <= 1024);
}
