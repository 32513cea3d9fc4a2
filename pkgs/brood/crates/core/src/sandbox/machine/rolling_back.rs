//! Going back to a checkpoint: its files become those of a pause, and a sandbox that ran is then resumed from that.
//!
//! The present state is given up only once the files have been loaded for a trial, and the row names them. So after any
//! failure, the sandbox is either as it was, or paused at the checkpoint. In that case it is interrupted, unless it was
//! paused before, since its owner may not know which of the two has happened.

use super::messages::{Action, Activity, Announcement, Chore, Outcome, Resumer, Step, Ticket};
use super::resuming;
use super::state::{RollingBack, RollingBackStage, State};
use super::transition::Transition;
use crate::error::Result;
use crate::sandbox::model::{Pause, Paused, PausedBy, Profile, Running, Sandbox, Status};
use crate::state::checkpoints::Checkpoints;
use crate::state::record::Rollback;
use std::sync::Arc;

pub fn begin(transition: &mut Transition, status: Status, id: &str, asker: Ticket) -> State {
    let sandbox = transition.sandbox(status.clone());
    let all = &sandbox.profile.checkpoints;
    let rest = match sandbox.check_alive().and_then(|()| all.find(id)) {
        Ok(checkpoint) => all.after_rollback_to(checkpoint),
        Err(refusal) => return transition.fail(asker, refusal, status),
    };
    transition.step(Step::PrepareRollback { sandbox, checkpoint: id.into(), rest });
    State::RollingBack(RollingBack {
        status,
        checkpoint: id.into(),
        asker,
        stage: RollingBackStage::Preparing,
    })
}

pub fn on_outcome(transition: &mut Transition, rolling_back: RollingBack, outcome: Result<Outcome>) -> State {
    let RollingBack { status, checkpoint, asker, stage } = rolling_back;
    match (stage, outcome) {
        (RollingBackStage::Preparing, Ok(Outcome::Prepared { files, rest })) => {
            let paused = paused_with(transition, &status, &checkpoint, &files);
            let profile = profile_with(&transition.profile, files, rest);
            let row = Sandbox { profile: profile.clone(), status: Status::Paused(paused.clone()) };
            transition.step(Step::Commit(row, None));
            let stage = RollingBackStage::WritingRow { profile, paused };
            State::RollingBack(RollingBack { status, checkpoint, asker, stage })
        }
        (RollingBackStage::Preparing, Ok(other)) => unreachable!("preparing a rollback gave {other:?}"),
        (RollingBackStage::Preparing, Err(error)) => transition.fail(asker, error, status),
        (RollingBackStage::WritingRow { profile, paused }, Ok(_)) => {
            let spent = transition.profile.checkpoints.missing_from(&profile.checkpoints);
            transition.profile = profile;
            transition.announce(Announcement::RolledBack(checkpoint));
            go_on(transition, status, paused, spent, asker)
        }
        (RollingBackStage::WritingRow { .. }, Err(error)) => {
            // The database would try the failed row again, so the old one takes its place.
            transition.step(Step::Commit(transition.sandbox(status.clone()), None));
            let stage = RollingBackStage::RestoringRow(error);
            State::RollingBack(RollingBack { status, checkpoint, asker, stage })
        }
        (RollingBackStage::RestoringRow(error), restored) => {
            // Otherwise the row on disk may name the files after all.
            if restored.is_ok() {
                transition.act(Action::AbandonRollback);
            }
            transition.fail(asker, error, status)
        }
    }
}

fn paused_with(transition: &Transition, status: &Status, checkpoint: &str, files: &str) -> Paused {
    let paused_at = transition.sandbox(status.clone()).time_of_next_save(transition.now);
    let pause = Pause { files: files.into(), paused_at, is_disk_only: false };
    match status {
        Status::Paused(Paused { by, .. }) if *by != PausedBy::Crash => {
            Paused { pause, by: *by, warning: None }
        }
        _ => {
            let warning = format!("it was rolled back to its checkpoint {checkpoint}, and has not run since");
            Paused { pause, by: PausedBy::Crash, warning: Some(warning) }
        }
    }
}

fn profile_with(profile: &Profile, files: String, rest: Checkpoints) -> Arc<Profile> {
    let spent_undo_steps = profile.checkpoints.missing_from(&rest);
    let last_rollback = Some(Rollback { files, spent_undo_steps });
    Arc::new(Profile { checkpoints: rest, last_rollback, ..profile.clone() })
}

/// The row says `paused` by now.
fn go_on(
    transition: &mut Transition,
    before: Status,
    paused: Paused,
    spent: Vec<String>,
    asker: Ticket,
) -> State {
    if let Status::Running(running) = before {
        // It shows as running throughout, and so keeps its place on the host and in its key's quotas.
        let running = Running { last_pause: Some(paused.pause.clone()), ..running };
        transition.show(&transition.sandbox(Status::Running(running.clone())), Activity::Changing);
        transition.chore(Chore::ReplaceWorker);
        transition.drop_checkpoints(spent);
        return resuming::start(transition, paused, Resumer::Rollback, Some(running), asker);
    }
    let sandbox = transition.sandbox(Status::Paused(paused.clone()));
    transition.show(&sandbox, Activity::Changing);
    transition.drop_checkpoints(spent);
    if paused.by == PausedBy::Crash {
        return resuming::start(transition, paused, Resumer::Rollback, None, asker);
    }
    transition.keep_entry(&sandbox);
    transition.succeed(asker, sandbox.status)
}
