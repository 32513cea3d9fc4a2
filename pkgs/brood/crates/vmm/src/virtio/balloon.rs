//! virtio-balloon, for free page reporting alone: the host never asks for pages, and takes back those
//! that the guest says it has freed.

use super::chain::{Chain, Fault};
use super::{Device, Responder};
use crate::discards::Discards;
use crate::snapshot::Section;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;

const F_REPORTING: u64 = 1 << 5;

#[derive(Default)]
pub struct Balloon {
    /// A save of changes takes them.
    pub discards: Discards,
}

/// It has no state that the guest can see.
#[derive(Serialize, Deserialize)]
pub struct Saved;

impl Section for Saved {
    const VERSION: u32 = 1;
}

impl Responder for Balloon {
    /// After inflate and deflate, which stay unused.
    const QUEUE: usize = 2;

    fn respond(&mut self, request: &mut Chain) -> Result<usize, Fault> {
        for slice in request.writable.slices() {
            self.discards.discard(slice);
        }
        Ok(0)
    }
}

impl Device for Balloon {
    const ID: u32 = VIRTIO_ID_BALLOON;
    const QUEUES: usize = 3;
    type Saved = Saved;

    fn features(&self) -> u64 {
        F_REPORTING
    }

    /// All zeros: no pages are wanted.
    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn reset(&mut self) {}

    fn save(&self) -> Saved {
        Saved
    }

    fn restore(&mut self, _: Saved) -> Result<()> {
        Ok(())
    }
}
