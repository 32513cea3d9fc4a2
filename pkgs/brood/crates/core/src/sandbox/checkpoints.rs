//! The requests that take, list and remove a sandbox's checkpoints, and that go back to one.

use super::handle::Handle;
use super::machine::{NewCheckpoint, Request};
use super::model::{Profile, Sandbox};
use crate::error::{Context, Error, Result};
use crate::refuse;
use crate::state::checkpoints::Checkpoint;
use brood_api::{self as api, limits};

/// Which checkpoint a rollback goes to.
pub enum Target {
    /// An id or a name.
    Named(String),
    /// The newest that is not an undo step.
    Newest,
    NewestUndoStep,
}

/// Returns once the checkpoint would survive a power cut. This can resume the sandbox.
pub async fn take(sandbox: &Handle, name: Option<String>) -> Result<api::Checkpoint> {
    if let Some(name) = &name {
        limits::name("checkpoint", name).map_err(Error::bad_request)?;
    }
    let _in_use = sandbox.awake().await?;
    let new = NewCheckpoint::explicit(name);
    let id = new.id.clone();
    let taken = sandbox.ask(Request::Checkpoint(new)).await;
    let taken = taken.with_context(|| format!("cannot take a checkpoint of {}", sandbox.id()))?;
    Ok(taken.profile.checkpoints.find(&id)?.describe())
}

/// Returns the oldest first.
pub fn list(sandbox: &Handle) -> Vec<api::Checkpoint> {
    sandbox.profile().checkpoints.iter().map(Checkpoint::describe).collect()
}

pub async fn remove(sandbox: &Handle, id_or_name: String) -> Result<()> {
    sandbox.ask(Request::RemoveCheckpoint(id_or_name)).await.map(drop)
}

/// Returns the sandbox afterwards, and the checkpoint that it went back to.
pub async fn roll_back(sandbox: &Handle, target: Target) -> Result<(Sandbox, api::Checkpoint)> {
    // In its turn, no other request can add a newer checkpoint or use up this one.
    let turn = sandbox.take_turn().await?;
    turn.sandbox.check_alive()?;
    let checkpoint = choose(&turn.sandbox.profile, &target)?.describe();
    let outcome = turn.pass_to(Request::RollBack(checkpoint.id.clone())).await;
    Ok((outcome.with_context(|| format!("the rollback of {} failed", sandbox.id()))?, checkpoint))
}

fn choose<'a>(profile: &'a Profile, target: &Target) -> Result<&'a Checkpoint> {
    let Profile { id, checkpoints, .. } = profile;
    match target {
        Target::Named(id_or_name) => checkpoints.find(id_or_name),
        Target::Newest => match checkpoints.explicit().next_back() {
            Some(checkpoint) => Ok(checkpoint),
            None => refuse!(Conflict, "the sandbox {id} has no checkpoint from `brood checkpoint`"),
        },
        Target::NewestUndoStep => match checkpoints.undo_steps().next_back() {
            Some(step) => Ok(step),
            None if profile.is_undoable => refuse!(Conflict, "the sandbox {id} has nothing left to undo"),
            None => refuse!(Conflict, "the sandbox {id} was created without `--undoable`"),
        },
    }
}
