//! Workers' labels, lease files and the database's rows.

#![no_main]

// The core's own files, without the database and all else that they do not need.
#[path = "../../crates/core/src/clock.rs"]
#[allow(dead_code)]
mod clock;

#[path = "../../crates/core/src/error.rs"]
#[allow(dead_code)]
mod error;

#[path = "../../crates/core/src/state"]
#[allow(dead_code)]
mod state {
    pub mod defaults;
    pub mod fuzz;
    pub mod ingress;
    pub mod label;
    pub mod record;
}

use state::fuzz;

libfuzzer_sys::fuzz_target!(|data: &[u8]| brood_tape::fuzz(data, &[fuzz::label, fuzz::row]));
