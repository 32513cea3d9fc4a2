//! Between the daemon and a worker, on the worker's control socket.
//!
//! The worker greets each connection with `Hello`, and a new connection replaces the old. Every
//! `Call` gets one `Reply` with the same number, not necessarily in order.

use crate::agent::Volume;
use crate::command::{CommandId, End, Event, Input, Spec, Stream};
use crate::net::Interface;
use serde::{Deserialize, Serialize};
use std::num::NonZeroU64;
use std::time::Duration;

pub const VERSION: u32 = 5;
/// The first released version, which every worker still speaks.
const OLDEST_VERSION: u32 = 2;
pub const LEASE_AND_START_VERSION: u32 = 5;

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
    /// Descriptors: snapshot state, snapshot memory, image, disk. Answered like `Boot`. Until it is leased,
    /// the worker ends if it finds the memory no longer [`SEALED`].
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
    /// Once only. It wakes a parked VM, and is answered when the agent has set the guest's clock.
    Lease(Lease),
    /// Replaces the lease's label, and its timeout with one from now.
    Extend {
        label: String,
        timeout: Option<Duration>,
    },
    /// Descriptor: a client's connection, to be this command's stdin and stdout. The worker ends when
    /// either does.
    Serve(CommandId, Box<Spec>),
    Usage,
    Console,
    /// Takes over a command that an earlier daemon started, or after a `Detach`. Its events follow, from `offset` bytes
    /// into its output.
    Attach {
        command: CommandId,
        offset: u64,
    },
    /// Kills the commands of earlier daemons that nobody has taken over.
    AbandonDetached,
    /// Descriptor: the tap. It comes before the guest is loaded.
    Plug(Interface),
    /// Descriptors: one for each. Answered when the guest has mounted them.
    Mount(Vec<Volume>),
    /// Answered when the guest has written out its volumes. It writes no more to them.
    Seal,
    /// Descriptors: state, memory and disk, all empty. It saves a guest at work, with its commands, and holds it until
    /// `Continue`. The guest first writes out its disks, and the call fails if that stands still for `patience`.
    Save {
        patience: Duration,
    },
    /// Descriptors: as for `Restore`, then one for each of the volumes that the guest has mounted. It loads what `Save`
    /// wrote, and holds the guest until `Continue`.
    Load {
        hostname: String,
        volumes: Vec<Volume>,
    },
    /// Undoes a `Seal` or a hold, and is answered like `Probe`.
    Continue,
    /// Replaces the lease's label and its limit on the network.
    Amend {
        label: String,
        network_bytes_per_second: Option<NonZeroU64>,
    },
    /// Starts a command whose output the worker keeps for `Read`.
    Background(CommandId, Box<Spec>),
    Commands,
    /// Of a background command. For a `reader`, the answer waits until there is output or an end, and the command
    /// stalls before it would overwrite what that reader has yet to ask for.
    Read {
        command: CommandId,
        offset: u64,
        reader: Option<u64>,
    },
    /// The reader is gone.
    Leave {
        command: CommandId,
        reader: u64,
    },
    /// Standard input for a background command, answered when there is room for more. If `offset` says where it belongs,
    /// bytes that the command has had are skipped.
    Feed {
        command: CommandId,
        offset: Option<u64>,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    /// For any command that runs, whoever reads it. `Abandon` is for background commands alone, ended or not.
    Steer(CommandId, Input),
    /// How much room its writable disk takes on the host.
    DiskBytes,
    /// Answered when the guest has written out its own disk too, and its commands stand still for good.
    Freeze,
    /// Like `Background`, with a `reader` from its first byte on. Answered when it has a pid or has ended. `Commands`
    /// repeats the `note`. It is forgotten when a reader is the last to leave after its end.
    Follow {
        command: CommandId,
        spec: Box<Spec>,
        reader: u64,
        note: String,
    },
    /// Descriptor: the file of its working set, to write. That lists the pages that the guest has used since it was
    /// restored. Those that it had written by the first of these calls are what every clone needs to start.
    RecordWorkingSet,
    /// No more of the command's events follow, until an `Attach`.
    Detach(CommandId),
    /// The guest's writes wait while the host's disk has fewer bytes free than this.
    KeepFree(u64),
    /// The newest [`crate::task::REVISION`] that both the worker and its guest's agent know.
    AgentRevision,
    /// Descriptor: the disk, empty. It is like `Save`, and writes neither the state nor the memory.
    SaveDisk {
        patience: Duration,
    },
    /// Like `Save`, but it leaves out the pages that are in the files of its memory whose inodes are `pinned`.
    /// Descriptors: state, memory, disk and map, all empty, and then the memory again, read-only. Answered by `Inodes`.
    SaveChanges {
        patience: Duration,
        pinned: Vec<u64>,
    },
    /// Like `Load`, with a base for the memory. Further descriptors, before the volumes': the map, and each diff.
    LoadWithDiffs {
        hostname: String,
        volumes: Vec<Volume>,
        diffs: usize,
    },
    /// Descriptor: what `RecordWorkingSet` wrote in a clone of the same guest. It comes before the guest is loaded.
    UseWorkingSet,
    /// Has the agent fork for its first command, and then maps the rest of the working set while the guest stands
    /// still. A lease cuts it short.
    MapAhead,
    /// A `Lease` and the start of its first command, for a guest with no volumes. The guest has no network until the
    /// answer is in the daemon's socket. So if the worker dies without answering, the command has had no effect.
    LeaseAndStart {
        lease: Lease,
        command: CommandId,
        spec: Box<Spec>,
    },
    /// Stands for a call of a later version. It is never sent, and stays the last variant.
    #[serde(skip)]
    Unknown,
}

impl Call {
    /// The first version of the protocol that has it.
    pub fn version(&self) -> u32 {
        match self {
            Self::KeepFree(_) => 3,
            Self::AgentRevision | Self::SaveDisk { .. } => 4,
            Self::SaveChanges { .. } | Self::LoadWithDiffs { .. } => 5,
            Self::UseWorkingSet | Self::MapAhead => 5,
            Self::LeaseAndStart { .. } => LEASE_AND_START_VERSION,
            _ => OLDEST_VERSION,
        }
    }
}

impl ToWorker {
    /// `None` for a message of a later version that expects no answer.
    pub fn decode(body: &[u8]) -> Option<Self> {
        const CALL: u32 = 0;
        postcard::from_bytes(body).ok().or_else(|| match postcard::from_bytes(body) {
            Ok((CALL, number)) => Some(Self::Call(number, Call::Unknown)),
            _ => None,
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Lease {
    pub label: String,
    /// The worker enforces it, so that it holds while no daemon runs.
    pub timeout: Option<Duration>,
    pub processes: Option<u32>,
    pub disk_bytes_per_second: Option<NonZeroU64>,
    pub disk_requests_per_second: Option<NonZeroU64>,
    pub console_bytes: Option<u32>,
    pub network_bytes_per_second: Option<NonZeroU64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromWorker {
    /// The newest that the worker speaks. See [`greeting`].
    Version(u32),
    Hello(Hello),
    Reply(u64, Result<Reply, Refusal>),
    Command(CommandId, Event),
}

/// A worker's first message: the oldest version that it speaks, and then the newest. A daemon of the oldest version
/// reads only the first, and kills a worker that says anything else there.
pub fn greeting() -> impl Serialize {
    (FromWorker::Version(OLDEST_VERSION), VERSION)
}

impl FromWorker {
    pub fn decode(body: &[u8]) -> postcard::Result<Self> {
        Ok(match postcard::take_from_bytes(body)? {
            (Self::Version(oldest), newest) => Self::Version(postcard::from_bytes(newest).unwrap_or(oldest)),
            (message, _) => message,
        })
    }

    /// For a later worker's message that cannot be decoded: if it is a reply, a refusal in its place.
    pub fn refusal_in_place_of(body: &[u8]) -> Option<Self> {
        const REPLY: u32 = 2;
        let Ok((REPLY, number)) = postcard::from_bytes(body) else { return None };
        Some(Self::Reply(number, Err(Refusal::Other("its worker's answer is from a later release".into()))))
    }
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
    pub interface: Option<Interface>,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Ready(Phases),
    Console(#[serde(with = "serde_bytes")] Vec<u8>),
    Attached(Attached),
    Usage(Usage),
    Commands(Vec<Summary>),
    Output(Buffered),
    Loaded {
        next_command: CommandId,
        vmm_setup: Duration,
    },
    Bytes(u64),
    Pid(Option<u32>),
    Revision(u32),
    /// The files of a save's memory: the base, and then the diffs. The last is the new one. A base alone has no map.
    Inodes(Vec<u64>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Summary {
    pub command: CommandId,
    pub argv: Vec<String>,
    pub background: bool,
    pub tty: bool,
    pub stdin: bool,
    pub stdin_offset: u64,
    /// The range of its output that the worker has.
    pub output: std::ops::Range<u64>,
    pub end: Option<End>,
    pub pid: Option<u32>,
    /// Of one that `Follow` started.
    pub note: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Buffered {
    /// Where the chunks begin.
    pub offset: u64,
    pub chunks: Vec<(Stream, serde_bytes::ByteBuf)>,
    pub end: Option<End>,
}

/// Since the lease began.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub cpu: Duration,
    pub disk_requests: u64,
    pub disk_read: u64,
    pub disk_written: u64,
    pub network_received: u64,
    pub network_sent: u64,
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
    /// There is no such command, or it cannot take this.
    NoCommand(String),
    /// What the client asked for cannot be done.
    BadRequest(String),
    /// The sandbox runs its most commands already.
    Full(String),
}

/// The worker's share of a create.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Phases {
    pub vmm_setup: Duration,
    pub start: Duration,
    pub guest_ready: Duration,
}

/// A snapshot's memory and disk get this modification time, so that any later write to them shows.
pub const SEALED: std::time::SystemTime = std::time::SystemTime::UNIX_EPOCH;

#[cfg(test)]
mod tests {
    use super::*;

    fn body(message: &impl Serialize) -> Vec<u8> {
        postcard::to_stdvec(message).unwrap()
    }

    #[test]
    fn a_greeting_suits_the_oldest_daemon_and_tells_a_newer_one_the_newest_version() {
        assert!(matches!(postcard::from_bytes(&body(&greeting())), Ok(FromWorker::Version(2))));
        assert!(matches!(FromWorker::decode(&body(&greeting())), Ok(FromWorker::Version(VERSION))));
        assert!(matches!(FromWorker::decode(&[0, 2]), Ok(FromWorker::Version(2))));
    }

    #[test]
    fn calls_and_replies_of_a_later_version_keep_their_numbers() {
        let later_call = body(&(0u32, 7u64, 200u32, "its argument"));
        assert!(matches!(ToWorker::decode(&later_call), Some(ToWorker::Call(7, Call::Unknown))));
        assert!(ToWorker::decode(&body(&(9u32, 7u64))).is_none());

        let later_reply = body(&(2u32, 7u64, 0u32, 200u32));
        assert!(FromWorker::decode(&later_reply).is_err());
        assert!(matches!(FromWorker::refusal_in_place_of(&later_reply), Some(FromWorker::Reply(7, Err(_)))));
    }
}
