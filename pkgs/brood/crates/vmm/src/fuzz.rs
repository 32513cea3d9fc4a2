//! The checks that property tests and fuzz targets share.

use crate::memfd::file;
use crate::serial::Console;
use crate::snapshot::{Header, Likeness, Sections};
use crate::virtio::fuzz::with_any_device;
use anyhow::Result;
use brood_tape::{JSON_WORDS, Tape};
use std::io::Read;

/// The registers and queues of each virtio device.
pub fn virtio(tape: &mut Tape) -> bool {
    with_any_device(tape, |_, _| true) == Some(true)
}

fn console() -> Console {
    Console::new(|| {})
}

/// The log is the end of what was sent to it, and nothing else. Says whether it holds anything.
pub fn serial(tape: &mut Tape) -> bool {
    play_serial(tape, console())
}

fn play_serial(tape: &mut Tape, mut console: Console) -> bool {
    const LINE_CONTROL: u8 = 3;
    const MODEM_CONTROL: u8 = 4;
    let limit = tape.below(32);
    let mut sent = Vec::new();
    console.keep(limit);
    while !tape.is_empty() {
        let register = tape.pick(&[0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7]);
        let value = tape.byte();
        if tape.one_in(4) {
            console.read(register);
            continue;
        }
        // The divisor latch and loopback both take the byte elsewhere.
        let diverted = console.read(LINE_CONTROL) & 0x80 != 0 || console.read(MODEM_CONTROL) & 0x10 != 0;
        sent.extend((register == 0 && !diverted).then_some(value));
        console.write(register, value);
    }
    let log = console.log().concat();
    assert_eq!(log, sent[sent.len().saturating_sub(limit)..]);
    console.restore(&console.save()).unwrap();
    !log.is_empty()
}

fn header() -> Header {
    Header {
        vmm: "1".into(),
        host_kernel: "6.12".into(),
        cpu_vendor: "v".into(),
        cpu_features: [("1.0.ecx".into(), 1)].into(),
        cpu_model: "f".into(),
        vcpus: 1,
        memory_mib: 64,
    }
}

fn encode(sections: &Sections) -> Vec<u8> {
    let mut file = file(&[]);
    let mut bytes = Vec::new();
    sections.write(&header(), &file).unwrap();
    file.read_to_end(&mut bytes).unwrap();
    bytes
}

/// The state file's outer layers: its format line, header and table of sections.
pub fn state_file(tape: &mut Tape) -> bool {
    let mut sections = Sections::default();
    sections.put("serial", &console().save()).unwrap();
    let whole = encode(&sections);
    let (body, checksum) = whole.split_last_chunk::<4>().unwrap();
    let damaged = tape.damage(body, JSON_WORDS);
    let read = |checksum: &[u8]| {
        Sections::read(&file(&[&damaged, checksum].concat()), &header(), Likeness::Same).ok()
    };

    let fitting = crc32fast::hash(&damaged).to_le_bytes();
    assert!(fitting == *checksum || read(checksum).is_none(), "the checksum let damage through");
    let Some(found) = read(&fitting) else {
        assert_ne!(damaged, body);
        return false;
    };
    assert!(damaged != body || found == sections);
    let again = encode(&found);
    assert!(again.len() <= damaged.len() + 4, "it holds more than its file did");
    assert_eq!(Sections::read(&file(&again), &header(), Likeness::Same).unwrap(), found);
    true
}

/// What `save` gives, with one section damaged, by way of a state file whose checksum fits.
fn damaged(tape: &mut Tape, save: impl FnOnce(&mut Sections) -> Result<()>) -> Sections {
    let mut sections = Sections::default();
    save(&mut sections).unwrap();
    let mut bodies: Vec<_> = sections.bodies().collect();
    let body = bodies.swap_remove(tape.below(bodies.len()));
    *body = tape.damage(&body[..], &[]);
    Sections::read(&file(&encode(&sections)), &header(), Likeness::Same).unwrap()
}

/// A section is refused, or gives a device that is as safe against its guest as a new one.
pub fn sections(tape: &mut Tape) -> bool {
    match tape.below(4) {
        0 => {
            let mut console = console();
            let sections = damaged(tape, |sections| sections.put("serial", &console.save()));
            let restored = sections.get("serial").and_then(|saved| console.restore(&saved));
            restored.map(|()| play_serial(tape, console)).is_ok()
        }
        1 => crate::arch::fuzz::decode(&damaged(tape, crate::arch::fuzz::save)).is_ok(),
        _ => with_any_device(tape, |tape, port| {
            port.restore("it", &damaged(tape, |sections| port.save("it", sections))).is_ok()
        })
        .is_some(),
    }
}

#[cfg(test)]
mod tests {
    use brood_tape::property;

    #[test]
    fn no_guest_crashes_a_device_or_grows_what_it_holds() {
        property(2000, super::virtio);
    }

    #[test]
    fn the_console_holds_the_end_of_what_was_sent() {
        property(500, super::serial);
    }

    #[test]
    fn a_state_file_is_refused_or_read_whole() {
        property(1000, super::state_file);
    }

    #[test]
    fn a_damaged_section_is_refused_or_harmless() {
        property(1000, super::sections);
    }
}
