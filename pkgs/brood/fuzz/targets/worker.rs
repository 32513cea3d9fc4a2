//! What a worker makes of its agent's frames and its guest's console, and the end record.

#![no_main]

use brood_worker::fuzz;

libfuzzer_sys::fuzz_target!(|data: &[u8]| brood_tape::fuzz(
    data,
    &[fuzz::agent, fuzz::console, fuzz::end_record]
));
