//! An image's layers, and the tree that they make.

#![no_main]

use brood_image::fuzz;

libfuzzer_sys::fuzz_target!(|data: &[u8]| brood_tape::fuzz(data, &[fuzz::layers]));
