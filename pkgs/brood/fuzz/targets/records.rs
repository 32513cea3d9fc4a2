//! Workers' labels, lease files and the database's rows.

#![no_main]

#[path = "../../crates/daemon/src"]
#[allow(dead_code)]
mod daemon {
    pub mod defaults;
    pub mod error;
    pub mod fuzz;
    pub mod label;
}

use daemon::{defaults, error, fuzz, label};

libfuzzer_sys::fuzz_target!(|data: &[u8]| brood_tape::fuzz(data, &[fuzz::label, fuzz::row]));
