//! The ways in which a sandbox stops for other reasons than a pause: it crashes, it ends, or it is removed.

use super::messages::{Action, Activity, Announcement, Chore, Outcome, Step, Ticket};
use super::state::State;
use super::transition::Transition;
use crate::error::Result;
use crate::sandbox::model::{Ended, Pause, Paused, Running, Status};
use crate::vm::Ending;
use brood_api::EndCause;
use std::sync::Arc;
use std::time::Duration;

/// How much of the end of its console an ended sandbox shows.
const CONSOLE_TAIL: usize = 2 << 10;

pub fn on_vm_ended(transition: &mut Transition, running: Running, ending: Ending) -> State {
    match running.last_pause {
        Some(pause) if ending.cause.is_crash() => go_back(transition, pause, ending),
        _ => close(transition, running, ending),
    }
}

pub fn go_back(transition: &mut Transition, pause: Pause, ending: Ending) -> State {
    let Ending { cause, reason, console, .. } = ending;
    let paused = Paused::after_crash(pause, &transition.profile, &reason);
    let sandbox = transition.sandbox(Status::Paused(paused.clone()));
    transition.show(&sandbox, Activity::Closing);
    transition.announce(Announcement::Interrupted { cause, reason });
    // Until this is on disk, the row says that it runs, and the next daemon would do the same.
    transition.act(Action::RecordInterruption(sandbox.clone(), console));
    // A resume gives its worker the same id, so nothing may be left of this one.
    transition.chore(Chore::RetireWorker("it has crashed".into()));
    transition.keep_entry(&sandbox);
    State::Paused(paused)
}

fn close(transition: &mut Transition, running: Running, ending: Ending) -> State {
    let Ending { cause, reason, console, .. } = ending;
    let ended = Ended {
        ended_at: transition.now.timestamp(Duration::ZERO),
        cause,
        reason: reason.clone(),
        expires_at: running.deadline.map(|deadline| deadline.date),
        console_tail: None,
        warning: running.writes_wait.or(running.warning),
    };
    forget_checkpoints(transition);
    transition.announce(Announcement::Ended { cause, reason });
    transition.act(Action::JoinHistory);
    transition.step(Step::Close(console));
    State::Closing(ended)
}

/// Their folders go with the entry.
pub fn forget_checkpoints(transition: &mut Transition) {
    if !transition.profile.checkpoints.is_empty() {
        Arc::make_mut(&mut transition.profile).checkpoints = Default::default();
    }
}

pub fn on_closed(transition: &mut Transition, mut ended: Ended, outcome: Result<Outcome>) -> State {
    let Ok(Outcome::Closed { console, lost_writes }) = outcome else {
        unreachable!("closing a sandbox gave {outcome:?}")
    };
    if let Some(warning) = lost_writes {
        transition.announce(Announcement::Warning(format!("{}: {warning}", transition.id())));
        ended.warning = Some(warning);
    }
    let tail = &console[console.len().saturating_sub(CONSOLE_TAIL)..];
    ended.console_tail = Some(String::from_utf8_lossy(tail).into());
    transition.act(Action::RecordEnd(transition.sandbox(Status::Ended(ended.clone())), console));
    State::Ended(ended)
}

/// Until the row was on disk, the worker's files were all that could tell the next daemon how the sandbox ended.
pub fn on_end_recorded(transition: &mut Transition) {
    transition.chore(Chore::ForgetEntry);
    transition.act(Action::Release);
}

pub fn begin_removal(transition: &mut Transition, status: Status, asker: Ticket) -> State {
    match status {
        Status::Running(running) if transition.profile.writes_to_volumes() => {
            transition.step(Step::WriteOutVolumes);
            State::WritingOut(running, asker)
        }
        status => remove(transition, status, asker, Ok(Outcome::Done)),
    }
}

/// The sandbox goes even if its last writes to its volumes are lost. The asker then gets that as an error.
pub fn remove(
    transition: &mut Transition,
    status: Status,
    asker: Ticket,
    written_out: Result<Outcome>,
) -> State {
    let sandbox = transition.sandbox(status);
    if sandbox.is_alive() {
        let reason = if asker == Ticket::NOBODY { "its retention passed" } else { "it was deleted" };
        transition.announce(Announcement::Ended { cause: EndCause::Deleted, reason: reason.into() });
    }
    transition.show(&sandbox, Activity::Closing);
    transition.act(Action::Release);
    transition.act(Action::DeleteRow);
    // When the history is full, each sandbox that ends removes another. That must not cost a sync to disk.
    if asker != Ticket::NOBODY || sandbox.is_alive() {
        transition.chore(Chore::Flush);
    }
    transition.chore(Chore::ForgetEntry);
    transition.act(Action::Unlist);
    let answer = match written_out {
        Ok(_) => Ok(sandbox),
        Err(error) => Err(error.context(format!("the sandbox {} is removed", transition.id()))),
    };
    transition.act(Action::Answer(asker, answer));
    State::Gone
}
