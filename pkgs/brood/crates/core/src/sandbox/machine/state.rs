//! The states, each with what only it has.

use super::messages::{Pauser, Resumer, Ticket};
use crate::sandbox::model::{Ended, Paused, Profile, Running, Sandbox, Status};
use std::sync::Arc;

#[derive(Debug)]
pub enum State {
    Running(Running),
    Saving(Saving),
    Paused(Paused),
    Resuming(Resuming),
    Amending(Amending),
    Recording(Recording),
    Checkpointing(Checkpointing),
    RollingBack(RollingBack),
    Closing(Ended),
    Ended(Ended),
    /// It is about to be removed for this asker, and its guest writes out its volumes first.
    WritingOut(Running, Ticket),
    Gone,
}

#[derive(Debug)]
pub struct Saving {
    pub running: Running,
    pub by: Pauser,
    pub asker: Ticket,
    pub stage: SavingStage,
}

#[derive(Debug)]
pub enum SavingStage {
    WritingFiles,
    /// The row is to say this.
    WritingRow(Paused),
}

#[derive(Debug)]
pub struct Resuming {
    pub paused: Paused,
    /// It has the new timeout, and replaces the sandbox's profile only if the resume succeeds.
    pub profile: Arc<Profile>,
    pub by: Resumer,
    /// In the rollback of a running sandbox, what clients go on seeing. Its worker is gone.
    pub replaces: Option<Running>,
    pub asker: Ticket,
    pub stage: ResumingStage,
}

#[derive(Debug)]
pub enum ResumingStage {
    KeepingEntry,
    Loading,
    WritingRow(Running),
    Continuing(Running),
    /// The resume has failed with this error, and the row may say that it runs.
    RestoringRow(crate::error::Error),
}

/// The worker is told of a change, which counts only once it has agreed.
#[derive(Debug)]
pub struct Amending {
    pub running: Running,
    pub new_profile: Arc<Profile>,
    pub new_running: Running,
    pub asker: Ticket,
}

/// One of its records is being written, and the asker is to hear how that went.
#[derive(Debug)]
pub struct Recording {
    pub status: Status,
    pub asker: Ticket,
    pub stage: RecordingStage,
}

#[derive(Debug)]
pub enum RecordingStage {
    /// The row is to say this.
    WritingRow(Sandbox),
    /// The change has failed with this error, and the row may still get it.
    RestoringRow(crate::error::Error),
    KeepingEntry,
}

#[derive(Debug)]
pub struct Checkpointing {
    pub status: Status,
    pub asker: Ticket,
    pub stage: CheckpointingStage,
}

#[derive(Debug)]
pub enum CheckpointingStage {
    Taking,
    Removing,
}

/// The sandbox is still as it was.
#[derive(Debug)]
pub struct RollingBack {
    pub status: Status,
    pub checkpoint: String,
    pub asker: Ticket,
    pub stage: RollingBackStage,
}

#[derive(Debug)]
pub enum RollingBackStage {
    Preparing,
    /// The row is to say this.
    WritingRow {
        profile: Arc<Profile>,
        paused: Paused,
    },
    /// The rollback has failed with this error, and the row may still get it.
    RestoringRow(crate::error::Error),
}

impl From<Status> for State {
    fn from(status: Status) -> Self {
        match status {
            Status::Running(running) => Self::Running(running),
            Status::Paused(paused) => Self::Paused(paused),
            Status::Ended(ended) => Self::Ended(ended),
        }
    }
}

impl State {
    /// What clients see. A change shows only once it is done.
    pub fn status(&self) -> Option<Status> {
        Some(match self {
            Self::Running(running)
            | Self::Saving(Saving { running, .. })
            | Self::Amending(Amending { running, .. })
            | Self::Resuming(Resuming { replaces: Some(running), .. })
            | Self::WritingOut(running, _) => Status::Running(running.clone()),
            Self::Paused(paused) | Self::Resuming(Resuming { paused, .. }) => Status::Paused(paused.clone()),
            Self::Closing(ended) | Self::Ended(ended) => Status::Ended(ended.clone()),
            Self::Recording(Recording { status, .. })
            | Self::Checkpointing(Checkpointing { status, .. })
            | Self::RollingBack(RollingBack { status, .. }) => status.clone(),
            Self::Gone => return None,
        })
    }

    /// `None` unless clients see it as running, with a worker that it is to keep.
    pub fn running_mut(&mut self) -> Option<&mut Running> {
        match self {
            Self::Running(running)
            | Self::Saving(Saving { running, .. })
            | Self::Amending(Amending { running, .. })
            | Self::Recording(Recording { status: Status::Running(running), .. })
            | Self::Checkpointing(Checkpointing { status: Status::Running(running), .. })
            | Self::RollingBack(RollingBack { status: Status::Running(running), .. })
            | Self::WritingOut(running, _) => Some(running),
            _ => None,
        }
    }

    /// Whether it waits for no step.
    pub fn is_at_rest(&self) -> bool {
        matches!(self, Self::Running(_) | Self::Paused(_) | Self::Ended(_))
    }

    /// Whether it waits for a step that a guest or its worker could hold up.
    pub fn waits_for_guest(&self) -> bool {
        matches!(
            self,
            Self::Amending(_)
                | Self::Saving(Saving { stage: SavingStage::WritingFiles, .. })
                | Self::Checkpointing(Checkpointing { stage: CheckpointingStage::Taking, .. })
        )
    }
}
