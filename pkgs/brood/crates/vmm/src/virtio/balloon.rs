//! virtio-balloon, for free page reporting alone: the host never asks for pages, and takes back those
//! that the guest says it has freed.
//!
//! A discarded page reads as the snapshot's bytes again, not as zeros, so page poisoning is not offered.

use super::chain::{Chain, Fault};
use super::{Device, Responder};
use crate::snapshot::Section;
use anyhow::Result;
use rustix::mm::{Advice, madvise};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

const F_REPORTING: u64 = 1 << 5;
const PAGE: usize = 4096;

#[derive(Serialize, Deserialize)]
pub struct Balloon;

impl Section for Balloon {
    const VERSION: u32 = 1;
}

impl Responder for Balloon {
    /// After inflate and deflate, which stay unused.
    const QUEUE: usize = 2;

    fn respond(&mut self, request: &mut Chain) -> Result<usize, Fault> {
        for slice in request.writable.slices() {
            let start = slice.ptr_guard_mut().as_ptr();
            let whole_pages = slice.len() / PAGE * PAGE;
            // SAFETY: the range lies in a checked slice of guest memory, which stays mapped, and whose
            // contents may change at any time. The kernel refuses a start that is not a page's.
            let _ = unsafe { madvise(start.cast(), whole_pages, Advice::LinuxDontNeed) };
        }
        Ok(0)
    }
}

impl Device for Balloon {
    const ID: u32 = VIRTIO_ID_BALLOON;
    const QUEUES: usize = 3;
    type Saved = Self;

    fn features(&self) -> u64 {
        F_REPORTING
    }

    /// All zeros: no pages are wanted.
    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn reset(&mut self) {}

    fn save(&self) -> Self {
        Self
    }

    /// It has no state.
    fn restore(&mut self, _: Self) -> Result<()> {
        Ok(())
    }
}
