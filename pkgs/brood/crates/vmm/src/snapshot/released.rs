//! The state file that the first release wrote, with one section of each type. Paused sandboxes have it, so every
//! build reads it. That release reads no other, so a build that can be rolled back to it also writes it.

use super::{Header, Likeness, Sections};
use crate::arch::sample;
use crate::serial::Console;
use crate::virtio::driver::{Driver, disk, network, send_packet};
use crate::virtio::{Port, balloon::Balloon, entropy::Entropy, vsock::Vsock};
use serde_bytes::ByteBuf;
use std::io::Read;

/// Never made again.
const STATE: &[u8] = include_bytes!("released.state");

fn header() -> Header {
    Header {
        vmm: "0.1.0".into(),
        host_kernel: "6.12.0".into(),
        cpu_vendor: "AuthenticAMD".into(),
        cpu_features: [("7.0.ebx".into(), 15)].into(),
        cpu_model: "d.f".into(),
        vcpus: 1,
        memory_mib: 64,
    }
}

fn console() -> Console {
    Console::new(|| {})
}

fn devices(vsock: Driver<Vsock>) -> [(&'static str, Box<dyn Port>); 5] {
    [
        ("disk", Box::new(disk(false).0.device)),
        ("entropy", Box::new(Driver::new(Entropy).device)),
        ("balloon", Box::new(Driver::new(Balloon::default()).device)),
        ("net", Box::new(network().0.device)),
        ("vsock", Box::new(vsock.device)),
    ]
}

fn encode(sections: &Sections) -> Vec<u8> {
    let mut file = tempfile::tempfile().unwrap();
    sections.write(&header(), &file).unwrap();
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes).unwrap();
    bytes
}

/// The release kept this in a template's state. This build skips it.
#[derive(serde::Serialize, serde::Deserialize)]
struct WorkingSet(Vec<(u64, u16)>);

impl super::Section for WorkingSet {
    const VERSION: u32 = 1;
}

#[test]
fn it_is_still_written_byte_for_byte() {
    const CONNECT: u16 = 1;
    const DATA: u16 = 5;
    let vsock = Driver::new(Vsock::new(1));
    send_packet(&vsock, CONNECT, 50, b"", 1000);
    send_packet(&vsock, DATA, 50, b"from the guest", 1000);
    vsock.device.send(b"for the guest");
    let mut console = console();
    console.write(7, 0x5a);

    let mut sections = Sections::default();
    sample::save(&mut sections).unwrap();
    sections.put("notes", &ByteBuf::from("the owner's")).unwrap();
    sections.put("serial", &console.save()).unwrap();
    sections.put("working-set", &WorkingSet(vec![(0x1000, 2), (0x4000, 1)])).unwrap();
    for (name, port) in devices(vsock) {
        port.save(name, &mut sections).unwrap();
    }
    assert!(encode(&sections) == STATE, "the release could not resume what this build pauses");
}

#[test]
fn it_is_still_read_with_nothing_lost() {
    let released = Sections::read(&crate::memfd::file(STATE), &header(), Likeness::Same).unwrap();
    let mut console = console();
    console.restore(&released.get("serial").unwrap()).unwrap();

    let mut again = Sections::default();
    sample::copy(&released, &mut again).unwrap();
    again.put("notes", &released.get::<ByteBuf>("notes").unwrap()).unwrap();
    again.put("serial", &console.save()).unwrap();
    again.put("working-set", &released.get::<WorkingSet>("working-set").unwrap()).unwrap();
    for (name, port) in devices(Driver::new(Vsock::new(1))) {
        port.restore(name, &released).unwrap();
        port.save(name, &mut again).unwrap();
    }
    assert!(again == released);
}
