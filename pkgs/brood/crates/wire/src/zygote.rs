//! Between the daemon and the zygote, on a sequenced-packet socket with one frame to a packet.
//!
//! A request is `(VERSION, Request)`. Each gets one `Reply`, in order, but `Spawn` gets one for each worker
//! as it is forked.

use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 2;
/// The most workers on one host, and so the size of their range of uids.
pub const MAX_WORKERS: u32 = 4096;
/// The most workers in one request.
pub const MAX_BATCH: usize = 16;
/// Fits `Reply::Workers` at `MAX_WORKERS`.
pub const MAX_PACKET: usize = 192 << 10;

/// The size of a VM, which is all that a blank worker knows about its future.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Shape {
    pub vcpus: u8,
    pub memory_mib: u32,
}

impl Shape {
    pub fn check(self) -> Result<(), String> {
        crate::limits::vcpus(self.vcpus).and(crate::limits::memory(self.memory_mib))
    }

    /// The most that its worker needs of the host: the guest's memory, two sets of page tables for it,
    /// and the VMM with its buffers.
    pub fn host_memory_mib(self) -> u64 {
        u64::from(self.memory_mib) * 129 / 128 + u64::from(self.vcpus) + 24
    }
}

/// Where a worker's threads run and its memory lies.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    /// Empty for any.
    pub cpus: Vec<u16>,
    pub node: Option<u16>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Spawn {
    pub id: String,
    pub shape: Shape,
    pub placement: Placement,
    /// Whether it can record a working set.
    pub records_pages: bool,
}

/// Whether `id` can name a worker, and so its cgroup and files.
pub fn is_worker_id(id: &str) -> bool {
    (1..=32).contains(&id.len()) && id.bytes().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit())
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Descriptors, for each: the listening control socket, and the end record.
    Spawn(Vec<Spawn>),
    /// In thousandths of a CPU, for all its threads together.
    LimitCpu {
        id: String,
        millicores: u32,
    },
    /// Succeeds also when the worker is gone already.
    Kill {
        id: String,
    },
    List,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// Descriptor: the worker's pidfd.
    Spawned {
        pid: u32,
    },
    Done,
    /// Each living worker's id and pid.
    Workers(Vec<(String, u32)>),
    KvmUnusable(String),
    Failed(String),
}
