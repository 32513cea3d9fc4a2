//! Between a worker and the agent, over one vsock connection that the agent dials.

use crate::command::{CommandId, Event, Input};
use serde::{Deserialize, Serialize};

pub const VERSION: u32 = 1;
/// The host's vsock port.
pub const PORT: u32 = 1;
/// Starts the console line in which a failing agent says why.
pub const LAST_WORDS: &str = "brood-agent: ";

#[derive(Debug, Serialize, Deserialize)]
pub enum ToAgent {
    /// Answered by `Pong` once all earlier messages have taken effect.
    Ping,
    /// Makes a clone unlike its siblings.
    Identify {
        hostname: String,
        seed: [u8; 32],
    },
    SetClock {
        unix_nanos: u64,
    },
    Command(CommandId, Input),
    /// For the processes and threads of all commands together.
    LimitProcesses(u32),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromAgent {
    /// The first message on a connection. The root file system is ready.
    Hello {
        version: u32,
    },
    Pong,
    Command(CommandId, Event),
}
