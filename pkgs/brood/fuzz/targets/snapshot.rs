//! A snapshot's state file and its sections.

#![no_main]

use brood_vmm::fuzz;

libfuzzer_sys::fuzz_target!(|data: &[u8]| brood_tape::fuzz(data, &[fuzz::state_file, fuzz::sections]));
