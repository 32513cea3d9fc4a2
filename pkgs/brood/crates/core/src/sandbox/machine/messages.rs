//! What goes into the machine, and what comes out.

use crate::error::Result;
use crate::sandbox::model::{Deadline, Paused, Profile, Running, Sandbox};
use crate::state::checkpoints::Checkpoints;
use crate::state::record::Retention;
use crate::support::random_hex;
use crate::vm::Ending;
use brood_api::{EndCause, Network};
use std::sync::Arc;

/// Names a request, so that its answer finds whoever waits for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Ticket(pub u64);

impl Ticket {
    /// Stands for the requests that the machine makes of itself.
    pub const NOBODY: Self = Self(0);
}

#[derive(Debug)]
pub enum Event {
    /// Each gets exactly one [`Action::Answer`].
    Asked(Ticket, Request),
    /// The holder of the turn gives it back, or an asker that still waits in the queue gives up. `next` goes before all who wait.
    TurnOver { turn: Ticket, next: Option<(Ticket, Request)> },
    /// The step that the machine waits for is over.
    Finished(Result<Outcome>),
    /// The VM of a running sandbox has ended, or is to end now.
    VmEnded(Ending),
    /// The time that [`super::Machine::next_tick`] named has come.
    Tick { is_in_use: bool },
    /// The row of [`Action::RecordEnd`] is on disk.
    EndRecorded,
    /// Newer sandboxes have taken its place in the history.
    CrowdedOut,
    /// The writes of the worker with this pid wait for this reason, or no longer do.
    WritesWait { worker_pid: u32, why: Option<String> },
}

#[derive(Clone, Debug)]
pub enum Request {
    Pause(Pauser),
    Resume(Resumer),
    /// In milliseconds from now.
    SetTimeout(u64),
    SetNetwork(Box<Network>),
    SetRetention(Option<Retention>),
    Checkpoint(NewCheckpoint),
    /// By its id or its name.
    RemoveCheckpoint(String),
    /// To the checkpoint with this id.
    RollBack(String),
    /// Holds up all other requests until [`Event::TurnOver`], so that the asker can read the guest or its files.
    TakeTurn,
    /// Brings its entry in `kept/` up to date, and fails if that does. It needs no turn.
    RefreshEntry,
    Remove,
}

#[derive(Clone, Debug)]
pub struct NewCheckpoint {
    pub id: String,
    pub name: Option<String>,
    /// Only an undo step has it: what the sandbox is about to do.
    pub before: Option<String>,
}

impl NewCheckpoint {
    pub fn explicit(name: Option<String>) -> Self {
        Self { id: random_hex::<6>(), name, before: None }
    }

    pub fn undo_step(before: String) -> Self {
        Self { before: Some(before), ..Self::explicit(None) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pauser {
    Owner {
        disk_only: bool,
    },
    /// The timeout that its owner set.
    Timeout,
    /// No quota stops it, and no reserve.
    Drain,
}

impl Pauser {
    /// Says whether the pause is to leave out the memory.
    pub fn keeps_only_disk(self, profile: &Profile) -> bool {
        match self {
            Self::Owner { disk_only } => disk_only,
            Self::Timeout => profile.pause_disk_only,
            Self::Drain => false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resumer {
    /// With `boot`, it boots from its disk and loses its memory.
    Owner { timeout_ms: Option<u64>, boot: bool },
    /// A request needs the guest. That resumes only a sandbox that wakes on use, or that a drain has paused. It
    /// never boots one, since the servers that the request may be for would be gone.
    Use,
    /// The host takes work again. That resumes only a sandbox that a drain has paused.
    EndOfDrain,
    /// It has just been rolled back, and was not paused by its owner or a drain.
    Rollback,
}

/// The driver carries these out strictly in order, each to its end. Only an `Interrupt` goes ahead.
#[derive(Debug)]
pub enum Action {
    /// Kills the VM at once, so that the step under way fails.
    Interrupt,
    /// From now on, readers see this.
    Show(Sandbox, Activity),
    Answer(Ticket, Result<Sandbox>),
    Announce(Announcement),
    /// Writes the lease file of a running sandbox, and queues its row if it is to have one.
    RecordRunning(Sandbox),
    /// Leaves the sandbox only its disk if a volume has changed, and then queues its row with this console.
    RecordInterruption(Sandbox, Vec<u8>),
    /// Queues the row of an ended sandbox with this console. [`Event::EndRecorded`] follows.
    RecordEnd(Sandbox, Vec<u8>),
    /// Queues the deletion of its row.
    DeleteRow,
    /// Lets a guest go on that an earlier daemon may have been holding still.
    LetRun,
    /// Lets the guest go on that [`Step::Save`] stopped, and drops the files that it wrote.
    AbandonSave,
    /// Drops the files that [`Step::PrepareRollback`] linked.
    AbandonRollback,
    /// Kills the worker for this reason. [`Chore::RetireWorker`] must follow before there can be another.
    KillWorker(String),
    /// Deletes the folders of undo steps that the sandbox no longer lists.
    DeleteCheckpoints(Vec<String>),
    JoinHistory,
    /// Kills the VM if it still runs, closes the ports, and lets go of the worker's files.
    Release,
    /// Takes it off the list of sandboxes, which frees its id.
    Unlist,
    Chore(Chore),
    Step(Step),
}

/// Slow work whose outcome changes nothing. The driver logs a failure.
#[derive(Debug)]
pub enum Chore {
    /// Waits until the rows that were queued are on disk, or have failed.
    Flush,
    /// Kills the worker for this reason, and waits until nothing is left that bears the sandbox's id.
    RetireWorker(String),
    /// Does the same for a rollback, and keeps the worker's share of the host for the next [`Step::Load`].
    ReplaceWorker,
    /// Makes its entry in `kept/` say that it is paused like this. The next resume, backup or daemon tries again.
    KeepEntry(Sandbox),
    /// Its checkpoints go too.
    ForgetEntry,
}

/// Slow work whose outcome comes back as [`Event::Finished`].
#[derive(Debug)]
pub enum Step {
    /// Stops the guest, and writes it to new files that last. Gives [`Outcome::Saved`], with the guest still stopped.
    Save(Sandbox, Pauser),
    /// Starts a worker from the files, and gives it the lease. Gives [`Outcome::Loaded`]. Unless it was booted, the
    /// guest stands still. With no `deadline`, its timeout starts anew.
    Load { profile: Arc<Profile>, paused: Paused, boot: bool, deadline: Option<Deadline> },
    /// Writes the guest to files that last, as the newest of `checkpoints`. The guest goes on as soon as it is saved.
    /// Gives [`Outcome::Checkpoints`].
    TakeCheckpoint { sandbox: Sandbox, checkpoints: Checkpoints },
    /// Keeps the `entry` if there is one, and then deletes checkpoints for good. Gives [`Outcome::Checkpoints`].
    RemoveCheckpoints { entry: Option<Sandbox>, ids: Vec<String>, rest: Checkpoints },
    /// Loads a checkpoint for a trial, and gives its files a new name in `saved/`. Gives [`Outcome::Prepared`].
    PrepareRollback { sandbox: Sandbox, checkpoint: String, rest: Checkpoints },
    /// Lets the guest run that was loaded from these files. If that fails, it may have written to its volumes.
    Continue(Sandbox),
    /// Tells the worker and the network what has changed in this sandbox.
    Amend(Sandbox, Amendment),
    /// Returns once the row is on disk, with this console if one is given. A running sandbox's lease file comes first.
    Commit(Sandbox, Option<Vec<u8>>),
    /// Like [`Chore::KeepEntry`].
    KeepEntry(Sandbox),
    /// Has the guest write out its volumes, and write no more to them.
    WriteOutVolumes,
    /// Has a guest that still runs write out its volumes and hand over its console, and kills it. Gives
    /// [`Outcome::Closed`], with this console if the worker had ended already.
    Close(Vec<u8>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amendment {
    Timeout,
    Network,
    /// Nothing that the worker enforces has changed.
    Label,
}

#[derive(Debug)]
pub enum Outcome {
    Done,
    Saved {
        files: String,
        console: Vec<u8>,
    },
    Loaded(Running),
    /// Those that the step was given to keep, each with its size. So is `rest` below.
    Checkpoints(Checkpoints),
    Prepared {
        files: String,
        rest: Checkpoints,
    },
    Closed {
        console: Vec<u8>,
        lost_writes: Option<String>,
    },
}

/// What readers must know beside the state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    Idle,
    /// A request is under way. Work in the guest waits until it is over.
    Changing,
    /// Its VM has ended, and what follows from that is not yet done. An inspection waits until it is.
    Closing,
}

/// What the event stream, the metrics and the journal hear.
#[derive(Debug, PartialEq)]
pub enum Announcement {
    Paused,
    Resumed,
    /// Both have the checkpoint's id.
    Checkpointed(String),
    RolledBack(String),
    Interrupted {
        cause: EndCause,
        reason: String,
    },
    Ended {
        cause: EndCause,
        reason: String,
    },
    /// Only the journal hears this.
    Warning(String),
}
