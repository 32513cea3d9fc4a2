//! Image archives and manifests, references, and the check of a root disk.

#![no_main]

use brood_image::fuzz;

libfuzzer_sys::fuzz_target!(|data: &[u8]| brood_tape::fuzz(
    data,
    &[fuzz::archive, fuzz::reference, fuzz::superblock]
));
