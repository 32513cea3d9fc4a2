//! Changes that leave a sandbox in its state: a new timeout, network policy or retention, or a fresh entry in `kept/`.

use super::messages::{Action, Activity, Amendment, Chore, Outcome, Step, Ticket};
use super::state::{Amending, Recording, RecordingStage, State};
use super::transition::Transition;
use crate::error::Result;
use crate::sandbox::model::{Paused, Profile, Running, Sandbox, Status};
use crate::state::record::Retention;
use brood_api::Network;
use std::sync::Arc;

pub fn set_timeout(transition: &mut Transition, status: Status, ms: u64, asker: Ticket) -> State {
    let Status::Running(running) = status else { return transition.refuse_unless_running(asker, status) };
    let new_profile = Arc::new(Profile { timeout_ms: Some(ms), ..Profile::clone(&transition.profile) });
    let new_running = Running { deadline: new_profile.deadline_from(transition.now), ..running.clone() };
    tell_worker(transition, Amending { running, new_profile, new_running, asker }, Amendment::Timeout)
}

pub fn set_network(transition: &mut Transition, status: Status, network: Network, asker: Ticket) -> State {
    let new_profile = Arc::new(Profile { network, ..Profile::clone(&transition.profile) });
    change_profile(transition, status, new_profile, Amendment::Network, asker)
}

pub fn set_retention(
    transition: &mut Transition,
    status: Status,
    retention: Option<Retention>,
    asker: Ticket,
) -> State {
    let new_profile = Arc::new(Profile { retention, ..Profile::clone(&transition.profile) });
    change_profile(transition, status, new_profile, Amendment::Label, asker)
}

fn change_profile(
    transition: &mut Transition,
    status: Status,
    new_profile: Arc<Profile>,
    amendment: Amendment,
    asker: Ticket,
) -> State {
    match status {
        Status::Running(running) => {
            let amending = Amending { new_running: running.clone(), running, new_profile, asker };
            tell_worker(transition, amending, amendment)
        }
        // Its worker gets the new profile when it is resumed.
        Status::Paused(paused) => {
            let changed = Sandbox { profile: new_profile, status: Status::Paused(paused.clone()) };
            record_row(transition, paused, changed, asker)
        }
        Status::Ended(_) => transition.refuse_unless_running(asker, status),
    }
}

fn tell_worker(transition: &mut Transition, amending: Amending, amendment: Amendment) -> State {
    let status = Status::Running(amending.new_running.clone());
    transition.step(Step::Amend(Sandbox { profile: amending.new_profile.clone(), status }, amendment));
    State::Amending(amending)
}

pub fn on_amended(transition: &mut Transition, amending: Amending, outcome: Result<Outcome>) -> State {
    let Amending { running, new_profile, new_running, asker } = amending;
    if let Err(error) = outcome {
        return transition.fail(asker, error, Status::Running(running));
    }
    transition.profile = new_profile;
    let sandbox = transition.sandbox(Status::Running(Running { deadline: new_running.deadline, ..running }));
    transition.show(&sandbox, Activity::Changing);
    // The lease file has the change at once, so a database that cannot be written is no reason to fail.
    transition.act(Action::RecordRunning(sandbox.clone()));
    transition.chore(Chore::Flush);
    transition.keep_entry(&sandbox);
    transition.succeed(asker, sandbox.status)
}

/// Stores a change to a paused sandbox. No worker holds that change for it, so it counts only once it is stored.
pub fn record_row(transition: &mut Transition, paused: Paused, changed: Sandbox, asker: Ticket) -> State {
    transition.step(Step::Commit(changed.clone(), None));
    let stage = RecordingStage::WritingRow(changed);
    State::Recording(Recording { status: Status::Paused(paused), asker, stage })
}

pub fn refresh_entry(transition: &mut Transition, status: Status, asker: Ticket) -> State {
    let Some(paused) = transition.sandbox(status.clone()).as_last_paused() else {
        return transition.succeed(asker, status);
    };
    transition.step(Step::KeepEntry(paused));
    State::Recording(Recording { status, asker, stage: RecordingStage::KeepingEntry })
}

pub fn on_recorded(transition: &mut Transition, recording: Recording, outcome: Result<Outcome>) -> State {
    let Recording { status, asker, stage } = recording;
    match (stage, outcome) {
        (RecordingStage::WritingRow(changed), Ok(_)) => {
            transition.show(&changed, Activity::Changing);
            transition.keep_entry(&changed);
            transition.profile = changed.profile;
            transition.succeed(asker, changed.status)
        }
        (RecordingStage::WritingRow(_), Err(error)) => {
            // The database would try the failed row again, so the old one takes its place.
            transition.step(Step::Commit(transition.sandbox(status.clone()), None));
            State::Recording(Recording { status, asker, stage: RecordingStage::RestoringRow(error) })
        }
        (RecordingStage::KeepingEntry, Ok(_)) => transition.succeed(asker, status),
        (RecordingStage::KeepingEntry, Err(error)) | (RecordingStage::RestoringRow(error), _) => {
            transition.fail(asker, error, status)
        }
    }
}
