//! Between a worker and the agent, over one vsock connection that the agent dials.

use crate::command::{CommandId, Event, Input};
use crate::net::Interface;
use serde::{Deserialize, Serialize};

/// The first release loads no guest that has another, so a new task raises [`crate::task::REVISION`] instead.
pub const VERSION: u32 = 2;
/// The host's vsock port.
pub const PORT: u32 = 1;
/// The guest's number for the first spare virtio-mmio slot.
pub const FIRST_SPARE_SLOT: usize = 6;
/// Starts the console line in which a failing agent says why.
pub const LAST_WORDS: &str = "brood-agent: ";
/// The whole of a `Failed` whose `Freeze` did all but wait out a write. The first release's worker would end a guest that
/// said so in a variant of its own.
pub const STILL_COPYING: &str = "a write is still copying into its file, which is not whole yet";

#[derive(Debug, Serialize, Deserialize)]
pub enum ToAgent {
    /// Answered by `Pong` once all earlier messages have taken effect.
    Ping,
    /// Makes a clone unlike its siblings.
    Identify {
        hostname: String,
        seed: [u8; 32],
        interface: Interface,
    },
    /// Comes with a lease or a resume, and then regularly.
    SetClock {
        unix_nanos: u64,
    },
    Command(CommandId, Input),
    /// For the processes and threads of all commands together.
    LimitProcesses(u32),
    /// The spare slots, in order, have just been given these.
    Mount(Vec<Volume>),
    /// Writes out the volumes, and with `disk` the root too, and stops writes to them until `Thaw`. With `disk`, commands
    /// stand still until the `SetClock` after that, so that none runs in a fork before its generator is reseeded.
    Freeze {
        disk: bool,
    },
    Thaw,
    /// Has a child forked that waits to be the next command. It needs [`FORK_AHEAD_REVISION`].
    ForkAhead,
}

/// The first [`crate::task::REVISION`] whose agent knows `ForkAhead`.
pub const FORK_AHEAD_REVISION: u32 = 2;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Volume {
    pub path: String,
    pub read_only: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromAgent {
    /// The first message on a connection. The root file system is ready.
    Hello {
        version: u32,
    },
    Pong,
    Command(CommandId, Event),
    /// Why a `Mount` or a `Freeze` failed, before the `Pong` that follows it.
    Failed(String),
}
