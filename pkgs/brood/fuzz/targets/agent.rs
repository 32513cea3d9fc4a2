//! The agent's reading of passwd and group.

#![no_main]

#[path = "../../crates/agent/src/fuzz.rs"]
mod fuzz;
#[allow(dead_code)]
#[path = "../../crates/agent/src/user.rs"]
mod user;

libfuzzer_sys::fuzz_target!(|data: &[u8]| brood_tape::fuzz(data, &[fuzz::users]));
