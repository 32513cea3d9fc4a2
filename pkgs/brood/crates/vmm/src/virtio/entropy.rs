//! virtio-rng, fed by the host's generator.

use super::chain::{Chain, Fault};
use super::{Device, Responder};
use crate::snapshot::Section;
use anyhow::Result;
use rustix::rand::{GetRandomFlags, getrandom};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

/// Per request. Drivers must accept less than they asked for.
const MAX_BYTES: usize = 4096;

#[derive(Serialize, Deserialize)]
pub struct Entropy;

impl Section for Entropy {
    const VERSION: u32 = 1;
}

impl Responder for Entropy {
    fn respond(&mut self, request: &mut Chain) -> Result<usize, Fault> {
        let mut bytes = [0; MAX_BYTES];
        let wanted = request.writable.len().min(MAX_BYTES);
        let filled = getrandom(&mut bytes[..wanted], GetRandomFlags::empty())?;
        request.writable.write(&bytes[..filled])?;
        Ok(filled)
    }
}

impl Device for Entropy {
    const ID: u32 = VIRTIO_ID_RNG;
    const QUEUES: usize = 1;
    type Saved = Self;

    fn features(&self) -> u64 {
        0
    }

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn reset(&mut self) {}

    fn save(&self) -> Self {
        Self
    }

    /// It has no state: each clone draws from the host.
    fn restore(&mut self, _: Self) -> Result<()> {
        Ok(())
    }
}
