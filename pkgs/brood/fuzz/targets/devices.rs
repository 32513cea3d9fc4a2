//! The virtio devices and the serial port, as a guest reaches them.

#![no_main]

use brood_vmm::fuzz;

libfuzzer_sys::fuzz_target!(|data: &[u8]| brood_tape::fuzz(data, &[fuzz::virtio, fuzz::serial]));
