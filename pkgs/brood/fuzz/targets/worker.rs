//! What a worker makes of its agent's frames and its guest's console, and the end record.

#![no_main]

#[path = "../../crates/zygote/src/worker"]
#[allow(dead_code)]
mod worker {
    mod commands;
    mod ending;
    pub mod fuzz;
}

use worker::fuzz;

libfuzzer_sys::fuzz_target!(|data: &[u8]| brood_tape::fuzz(
    data,
    &[fuzz::agent, fuzz::console, fuzz::end_record]
));
