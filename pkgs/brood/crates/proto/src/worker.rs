//! Between the daemon and a worker, on the worker's control socket.
//!
//! The worker greets each connection with `Hello`, and a new connection replaces the old. Every
//! `Call` gets one `Reply` with the same number, not necessarily in order.

use crate::command::{CommandId, Event, Input};
use serde::{Deserialize, Serialize};
use std::time::Duration;

pub const VERSION: u32 = 1;

#[derive(Debug, Serialize, Deserialize)]
pub enum ToWorker {
    Call(u64, Call),
    Command(CommandId, Input),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Call {
    /// Descriptors: kernel, initramfs, image, disk. Answered when the guest has its identity.
    Boot {
        hostname: String,
    },
    /// Descriptors: snapshot state, snapshot memory, image, disk. Answered like `Boot`.
    Restore {
        hostname: String,
    },
    /// Descriptors: state and memory, both empty. Leaves the VM parked.
    Snapshot,
    /// Stops the vCPUs until the next `Lease`.
    Park,
    /// A round trip to the agent. A parked VM runs for just that long.
    Probe,
    /// Keeps the daemon's note of what this worker is for, and repeats it in `Hello`.
    Label(String),
    /// `Label`, but once only, and it wakes a parked VM and sets the guest's clock.
    Lease(String),
    Console,
    /// Takes over a command that an earlier daemon started. Its events follow, from `offset` bytes
    /// into its output.
    Attach {
        command: CommandId,
        offset: u64,
    },
    /// Kills the commands of earlier daemons that nobody has taken over.
    AbandonDetached,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromWorker {
    /// Alone in its frame, so that any daemon can read it.
    Version(u32),
    Hello(Hello),
    Reply(u64, Result<Reply, Refusal>),
    Command(CommandId, Event),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Hello {
    pub label: Option<String>,
    /// Once leased, the number of the lease's first command.
    pub leased_at: Option<CommandId>,
    /// The lowest number that no command has had.
    pub next_command: CommandId,
    /// How long making the KVM objects and threads took.
    pub setup: Duration,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Ready(Phases),
    Console(#[serde(with = "serde_bytes")] Vec<u8>),
    Attached(Attached),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Attached {
    /// How many bytes of stdin the worker has had.
    pub stdin_offset: u64,
    pub stdin_in_flight: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Refusal {
    /// The snapshot is damaged, or comes from another CPU, host kernel or VMM.
    BadSnapshot(String),
    Other(String),
}

/// The worker's share of a create.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Phases {
    pub vmm_setup: Duration,
    pub start: Duration,
    pub guest_ready: Duration,
}

/// What a worker leaves in its end record, a file that outlives it: this line, a line that says why
/// it ended, then the console. Plain text, because signal handlers write it too.
pub const END_RECORD_HEADER: &str = "brood-end 1\n";
