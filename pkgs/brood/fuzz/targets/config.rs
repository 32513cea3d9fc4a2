//! The configuration file and CPU lists.

#![no_main]

#[path = "../../crates/config/tests/fuzz.rs"]
mod fuzz;

libfuzzer_sys::fuzz_target!(|data: &[u8]| brood_tape::fuzz(data, &[fuzz::file, fuzz::cpu_list]));
