//! Taking and removing checkpoints. The sandbox stays in its state.
//!
//! A new checkpoint becomes the sandbox's last pause, so a crash goes back to it. Its entry in `kept/` follows only
//! after the answer. A daemon that dies in between loses nothing, since the next one looks at the checkpoints too.

use super::messages::{Activity, Announcement, NewCheckpoint, Outcome, Step, Ticket};
use super::state::{Checkpointing, CheckpointingStage, State};
use super::transition::Transition;
use crate::error::Result;
use crate::refuse;
use crate::sandbox::model::{Pause, Profile, Running, Status};
use crate::state::checkpoints::{Checkpoint, Checkpoints, MAX_CHECKPOINTS};
use crate::state::record::Purpose;
use std::sync::Arc;

pub fn begin(transition: &mut Transition, status: Status, new: NewCheckpoint, asker: Ticket) -> State {
    if !matches!(status, Status::Running(_)) {
        return transition.refuse_unless_running(asker, status);
    }
    if let Err(refusal) = check(&transition.profile, &new) {
        return transition.fail(asker, refusal, status);
    }
    let sandbox = transition.sandbox(status.clone());
    let earlier = &sandbox.profile.checkpoints;
    let checkpoints = earlier.with(Checkpoint {
        id: new.id,
        name: new.name,
        before: new.before,
        created_at: sandbox.time_of_next_save(transition.now),
        previous_undo_step: earlier.undo_steps().next_back().map(|step| step.id.clone()),
        ..Checkpoint::default()
    });
    transition.step(Step::TakeCheckpoint { sandbox, checkpoints });
    State::Checkpointing(Checkpointing { status, asker, stage: CheckpointingStage::Taking })
}

fn check(profile: &Profile, new: &NewCheckpoint) -> Result<()> {
    if profile.purpose != Purpose::Kept {
        refuse!(
            Conflict,
            "it ends with its command; only a sandbox from `create` or `run --keep` has checkpoints"
        );
    }
    if let Some(mount) = profile.volumes.iter().find(|mount| !mount.read_only) {
        refuse!(Conflict, "it writes to the volume {}, which a rollback could not take back", mount.volume);
    }
    if let Some(name) = &new.name
        && profile.checkpoints.find(name).is_ok()
    {
        refuse!(Conflict, "it has a checkpoint {name} already");
    }
    if new.before.is_none() && profile.checkpoints.explicit().count() >= MAX_CHECKPOINTS {
        refuse!(
            Conflict,
            "it has its limit of {MAX_CHECKPOINTS} checkpoints; `brood checkpoints rm` removes some"
        );
    }
    Ok(())
}

pub fn begin_removal(transition: &mut Transition, status: Status, id_or_name: &str, asker: Ticket) -> State {
    let sandbox = transition.sandbox(status.clone());
    let all = &sandbox.profile.checkpoints;
    let checkpoint = match all.find(id_or_name) {
        Ok(checkpoint) => checkpoint,
        Err(refusal) => return transition.fail(asker, refusal, status),
    };
    let rest = all.without(checkpoint);
    // A crash still goes back to this state, so the entry must have its files first.
    let is_last_pause =
        sandbox.pause().is_some_and(|pause| pause.files == checkpoint.saved_name(sandbox.id()));
    let entry = sandbox.as_last_paused().filter(|_| is_last_pause);
    transition.step(Step::RemoveCheckpoints { entry, ids: all.missing_from(&rest), rest });
    State::Checkpointing(Checkpointing { status, asker, stage: CheckpointingStage::Removing })
}

pub fn on_outcome(
    transition: &mut Transition,
    checkpointing: Checkpointing,
    outcome: Result<Outcome>,
) -> State {
    let Checkpointing { status, asker, stage } = checkpointing;
    let checkpoints = match outcome {
        Ok(Outcome::Checkpoints(checkpoints)) => checkpoints,
        Ok(other) => unreachable!("a change to its checkpoints gave {other:?}"),
        Err(error) => return transition.fail(asker, error, status),
    };
    match (stage, status) {
        (CheckpointingStage::Taking, Status::Running(running)) => {
            finish(transition, running, checkpoints, asker)
        }
        (_, status) => {
            Arc::make_mut(&mut transition.profile).checkpoints = checkpoints;
            transition.show(&transition.sandbox(status.clone()), Activity::Changing);
            transition.succeed(asker, status)
        }
    }
}

fn finish(transition: &mut Transition, running: Running, checkpoints: Checkpoints, asker: Ticket) -> State {
    let new = checkpoints.last().expect("it has just got one").clone();
    let crowded_out = transition.profile.checkpoints.missing_from(&checkpoints);
    Arc::make_mut(&mut transition.profile).checkpoints = checkpoints;
    let last_pause = Some(Pause::of_checkpoint(&new, transition.id()));
    let sandbox = transition.sandbox(Status::Running(Running { last_pause, ..running }));
    transition.show(&sandbox, Activity::Idle);
    if !new.is_undo_step() {
        transition.announce(Announcement::Checkpointed(new.id));
    }
    let state = transition.succeed(asker, sandbox.status.clone());
    transition.drop_checkpoints(crowded_out);
    transition.keep_entry(&sandbox);
    state
}
