//! From `Paused` to `Running`: the guest is loaded, then the row is written, and only then does the guest run.
//!
//! The files stay afterwards, for the sandbox to go back to if it crashes.

use super::amending;
use super::messages::{Activity, Announcement, Chore, Outcome, Resumer, Step, Ticket};
use super::state::{Resuming, ResumingStage, State};
use super::transition::Transition;
use crate::error::{Error, Result};
use crate::sandbox::model::{Paused, PausedBy, Profile, Running, Sandbox, Status};
use std::sync::Arc;

pub fn begin(transition: &mut Transition, status: Status, by: Resumer, asker: Ticket) -> State {
    match (status, by) {
        (Status::Paused(paused), _) if applies_to(by, &paused, &transition.profile) => {
            start(transition, paused, by, None, asker)
        }
        (status, Resumer::Owner { timeout_ms: Some(ms), .. }) => {
            amending::set_timeout(transition, status, ms, asker)
        }
        (status, Resumer::Owner { .. }) => transition.refuse_unless_running(asker, status),
        (status, Resumer::Use | Resumer::EndOfDrain | Resumer::Rollback) => transition.succeed(asker, status),
    }
}

/// Only its owner may take a sandbox back to an older state than the one that they last saw.
fn applies_to(by: Resumer, paused: &Paused, profile: &Profile) -> bool {
    match (by, paused.by) {
        (Resumer::Owner { .. } | Resumer::Rollback, _) | (_, PausedBy::Drain) => true,
        (Resumer::Use, PausedBy::Owner) => profile.wakes_on_use && !paused.pause.is_disk_only,
        (Resumer::EndOfDrain, PausedBy::Owner) | (_, PausedBy::Crash) => false,
    }
}

/// A sandbox that `replaces` a running one keeps that one's deadline.
pub fn start(
    transition: &mut Transition,
    paused: Paused,
    by: Resumer,
    replaces: Option<Running>,
    asker: Ticket,
) -> State {
    let mut profile = transition.profile.clone();
    if let Resumer::Owner { timeout_ms: Some(ms), .. } = by {
        Arc::make_mut(&mut profile).timeout_ms = Some(ms);
    }
    // Once it runs, only its entry says which files are its last pause.
    transition.step(Step::KeepEntry(transition.sandbox(Status::Paused(paused.clone()))));
    State::Resuming(Resuming { paused, profile, by, replaces, asker, stage: ResumingStage::KeepingEntry })
}

pub fn on_outcome(transition: &mut Transition, resuming: Resuming, outcome: Result<Outcome>) -> State {
    let Resuming { paused, profile, by, replaces, asker, stage } = resuming;
    let boot = paused.pause.is_disk_only || matches!(by, Resumer::Owner { boot: true, .. });
    let as_paused = transition.sandbox(Status::Paused(paused.clone()));
    let stage = match (stage, outcome) {
        (ResumingStage::KeepingEntry, Ok(_)) => {
            let deadline = replaces.as_ref().and_then(|running| running.deadline.clone());
            transition.step(Step::Load { profile: profile.clone(), paused: paused.clone(), boot, deadline });
            ResumingStage::Loading
        }
        (ResumingStage::Loading, Ok(Outcome::Loaded(running))) => {
            let running = Running { last_pause: Some(paused.pause.clone()), ..running };
            let resumed = Sandbox { profile: profile.clone(), status: Status::Running(running.clone()) };
            transition.step(Step::Commit(resumed, None));
            ResumingStage::WritingRow(running)
        }
        (ResumingStage::Loading, Ok(other)) => unreachable!("a load gave {other:?}"),
        (ResumingStage::WritingRow(running), Ok(_)) if !boot => {
            transition.step(Step::Continue(as_paused));
            ResumingStage::Continuing(running)
        }
        (ResumingStage::WritingRow(running) | ResumingStage::Continuing(running), Ok(_)) => {
            transition.profile = profile;
            return finish(transition, running, replaces.is_none(), asker);
        }
        (ResumingStage::WritingRow(_) | ResumingStage::Continuing(_), Err(error)) => {
            transition.step(Step::Commit(as_paused, None));
            ResumingStage::RestoringRow(error)
        }
        (ResumingStage::KeepingEntry | ResumingStage::Loading, Err(error))
        | (ResumingStage::RestoringRow(error), _) => return give_up(transition, paused, by, asker, error),
    };
    State::Resuming(Resuming { paused, profile, by, replaces, asker, stage })
}

fn finish(transition: &mut Transition, running: Running, was_paused: bool, asker: Ticket) -> State {
    let sandbox = transition.sandbox(Status::Running(running));
    transition.show(&sandbox, Activity::Idle);
    if was_paused {
        transition.announce(Announcement::Resumed);
    }
    let state = transition.succeed(asker, sandbox.status.clone());
    // This comes after the answer, which promises nothing about the entry.
    transition.keep_entry(&sandbox);
    state
}

fn give_up(
    transition: &mut Transition,
    mut paused: Paused,
    by: Resumer,
    asker: Ticket,
    error: Error,
) -> State {
    transition.chore(Chore::RetireWorker("it could not be resumed".into()));
    if by == Resumer::Rollback {
        transition.show(&transition.sandbox(Status::Paused(paused.clone())), Activity::Changing);
        let error = error.context("it is back at the checkpoint, but cannot be resumed from there");
        return transition.fail(asker, error, Status::Paused(paused));
    }
    if by != Resumer::EndOfDrain {
        let error = error.context(format!("cannot resume {}", transition.id()));
        return transition.fail(asker, error, Status::Paused(paused));
    }
    // Its owner has not asked, and so hears of the failure only in this way.
    paused.warning = Some(format!("it could not be resumed after a drain: {error}"));
    let warning = format!("{} stays paused after the drain: {error}", transition.id());
    transition.announce(Announcement::Warning(warning));
    transition.fail(asker, error, Status::Paused(paused))
}
