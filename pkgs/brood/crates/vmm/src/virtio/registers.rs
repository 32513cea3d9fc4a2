//! The MMIO transport's registers: feature negotiation, queue set-up and device status.

use super::chain::{QUEUE_SIZE, Ring};
use crate::memory::Memory;
use crate::snapshot::Section;
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::*;
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::{Queue, QueueState, QueueT};

const COMMON_FEATURES: u64 =
    1 << VIRTIO_F_VERSION_1 | 1 << VIRTIO_RING_F_EVENT_IDX | 1 << VIRTIO_RING_F_INDIRECT_DESC;
const LIVE: u32 = VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK;
const DEAD: u32 = VIRTIO_CONFIG_S_NEEDS_RESET | VIRTIO_CONFIG_S_FAILED;

#[derive(Clone, Default, Serialize, Deserialize)]
struct Written {
    status: u32,
    device_features_select: u32,
    driver_features_select: u32,
    driver_features: [u32; 2],
    queue_select: u32,
}

pub struct Registers {
    id: u32,
    offered: u64,
    written: Written,
    rings: Vec<Ring>,
}

#[derive(Serialize, Deserialize)]
pub struct Saved {
    written: Written,
    interrupt_status: u32,
    queues: Vec<SavedQueue>,
}

impl Section for Saved {
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
struct SavedQueue(#[serde(with = "QueueFields")] QueueState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "QueueState")]
struct QueueFields {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

impl Registers {
    pub fn new(id: u32, features: u64, queues: usize) -> Self {
        let ring = |_| Ring::new(Queue::new(QUEUE_SIZE).expect("the size is a power of two"));
        Self {
            id,
            offered: features | COMMON_FEATURES,
            written: Written::default(),
            rings: (0..queues).map(ring).collect(),
        }
    }

    pub fn live_rings(&mut self) -> Option<&mut [Ring]> {
        (self.written.status & (LIVE | DEAD) == LIVE).then_some(&mut self.rings)
    }

    pub fn demand_reset(&mut self) {
        self.written.status |= VIRTIO_CONFIG_S_NEEDS_RESET;
    }

    pub fn read(&self, offset: u32) -> u32 {
        let queue = self.rings.get(self.written.queue_select as usize).map(|ring| &ring.queue);
        match offset {
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => self.id,
            VIRTIO_MMIO_DEVICE_FEATURES => match self.written.device_features_select {
                0 => (self.offered & 0xffff_ffff) as u32,
                1 => (self.offered >> 32) as u32,
                _ => 0,
            },
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size().into()),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(Queue::ready).into(),
            VIRTIO_MMIO_STATUS => self.written.status,
            _ => 0,
        }
    }

    pub fn write(&mut self, offset: u32, value: u32, memory: &Memory) {
        let written = &mut self.written;
        match offset {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => written.device_features_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => written.driver_features_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES if written.status & LIVE == 0 => {
                if let Some(half) = written.driver_features.get_mut(written.driver_features_select as usize) {
                    *half = value;
                }
            }
            VIRTIO_MMIO_QUEUE_SEL => written.queue_select = value,
            VIRTIO_MMIO_STATUS => self.add_status(value, memory),
            // Queues are checked once, when the driver is ready, so they cannot change afterwards.
            _ if written.status & VIRTIO_CONFIG_S_DRIVER_OK == 0 => {
                if let Some(ring) = self.rings.get_mut(written.queue_select as usize) {
                    configure(&mut ring.queue, offset, value);
                }
            }
            _ => {}
        }
    }

    fn add_status(&mut self, mut bits: u32, memory: &Memory) {
        let [low, high] = self.written.driver_features.map(u64::from);
        let accepted = high << 32 | low;
        if accepted & !self.offered != 0 || accepted & 1 << VIRTIO_F_VERSION_1 == 0 {
            bits &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        if bits & VIRTIO_CONFIG_S_DRIVER_OK != 0 {
            for Ring { queue, .. } in &mut self.rings {
                queue.set_event_idx(accepted & 1 << VIRTIO_RING_F_EVENT_IDX != 0);
                if !queue.is_valid(memory) {
                    bits |= VIRTIO_CONFIG_S_NEEDS_RESET;
                }
            }
        }
        self.written.status |= bits & 0xff;
    }

    pub fn save(&self, interrupt_status: u32) -> Saved {
        let queues = self.rings.iter().map(|ring| SavedQueue(ring.queue.state())).collect();
        Saved { written: self.written.clone(), interrupt_status, queues }
    }

    /// Returns the saved interrupt status.
    pub fn restore(&mut self, saved: Saved) -> Result<u32> {
        ensure!(saved.queues.len() == self.rings.len(), "it has {} queues", saved.queues.len());
        for (ring, SavedQueue(state)) in self.rings.iter_mut().zip(saved.queues) {
            *ring = Ring::new(Queue::try_from(state)?);
        }
        self.written = saved.written;
        Ok(saved.interrupt_status)
    }
}

fn configure(queue: &mut Queue, offset: u32, value: u32) {
    match offset {
        VIRTIO_MMIO_QUEUE_NUM => queue.set_size(u16::try_from(value).unwrap_or(0)),
        VIRTIO_MMIO_QUEUE_READY => queue.set_ready(value == 1),
        VIRTIO_MMIO_QUEUE_DESC_LOW => queue.set_desc_table_address(Some(value), None),
        VIRTIO_MMIO_QUEUE_DESC_HIGH => queue.set_desc_table_address(None, Some(value)),
        VIRTIO_MMIO_QUEUE_AVAIL_LOW => queue.set_avail_ring_address(Some(value), None),
        VIRTIO_MMIO_QUEUE_AVAIL_HIGH => queue.set_avail_ring_address(None, Some(value)),
        VIRTIO_MMIO_QUEUE_USED_LOW => queue.set_used_ring_address(Some(value), None),
        VIRTIO_MMIO_QUEUE_USED_HIGH => queue.set_used_ring_address(None, Some(value)),
        _ => {}
    }
}
