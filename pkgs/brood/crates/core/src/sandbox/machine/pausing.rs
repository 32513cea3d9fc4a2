//! From `Running` to `Paused`: the files are written, then the row, and only then does the worker go.

use super::amending::record_row;
use super::messages::{Action, Activity, Announcement, Chore, Outcome, Pauser, Step, Ticket};
use super::state::{Saving, SavingStage, State};
use super::transition::Transition;
use crate::error::{Error, Result};
use crate::sandbox::model::{Deadline, Pause, Paused, PausedBy, Profile, Running, Sandbox, Status};
use crate::state::record::Purpose;
use brood_api::ErrorCode;
use std::sync::Arc;
use std::time::Duration;

/// A sandbox that could not be paused at its timeout runs on for this long before the next try.
const RETRY: Duration = Duration::from_mins(1);

pub fn begin(transition: &mut Transition, status: Status, by: Pauser, asker: Ticket) -> State {
    match status {
        Status::Running(_) if transition.profile.purpose != Purpose::Kept => {
            let why = "it ends with its command; only a sandbox from `create` or `run --keep` can be paused";
            transition.fail(asker, Error::new(ErrorCode::Conflict, why), status)
        }
        Status::Running(running) => {
            transition.step(Step::Save(transition.sandbox(Status::Running(running.clone())), by));
            State::Saving(Saving { running, by, asker, stage: SavingStage::WritingFiles })
        }
        // Its owner wants it to stay paused when the drain is over.
        Status::Paused(drained @ Paused { by: PausedBy::Drain, .. }) if by != Pauser::Drain => {
            let retention = transition.profile.retention.map(|it| it.counting_from(transition.now.date));
            let profile = Arc::new(Profile { retention, ..Profile::clone(&transition.profile) });
            let paused = Paused { pause: drained.pause.clone(), by: PausedBy::Owner, warning: None };
            record_row(transition, drained, Sandbox { profile, status: Status::Paused(paused) }, asker)
        }
        // Success would promise files with all that its owner last saw.
        Status::Paused(Paused { by: PausedBy::Crash, .. }) | Status::Ended(_) => {
            transition.refuse_unless_running(asker, status)
        }
        Status::Paused(_) => transition.succeed(asker, status),
    }
}

pub fn on_outcome(
    transition: &mut Transition,
    saving: Saving,
    outcome: Result<Outcome>,
    has_vm_ended: bool,
) -> State {
    let Saving { running, by, asker, stage } = saving;
    let error = match (stage, outcome) {
        (SavingStage::WritingFiles, Ok(Outcome::Saved { files, console })) => {
            let paused = Paused {
                pause: Pause {
                    files,
                    paused_at: time_of_pause(transition, &running),
                    is_disk_only: by.keeps_only_disk(&transition.profile),
                },
                by: if by == Pauser::Drain { PausedBy::Drain } else { PausedBy::Owner },
                warning: None,
            };
            transition.step(Step::Commit(transition.sandbox(Status::Paused(paused.clone())), Some(console)));
            return State::Saving(Saving { running, by, asker, stage: SavingStage::WritingRow(paused) });
        }
        (SavingStage::WritingFiles, Ok(other)) => unreachable!("a save gave {other:?}"),
        // The files are current even if the VM has died since, because the guest stood still.
        (SavingStage::WritingRow(paused), Ok(_)) => return finish(transition, paused, asker),
        (SavingStage::WritingFiles, Err(error)) => error,
        (SavingStage::WritingRow(_), Err(error)) => {
            // The database would try the failed row again. It must not succeed once the guest has run on.
            transition.act(Action::RecordRunning(transition.sandbox(Status::Running(running.clone()))));
            transition.chore(Chore::Flush);
            transition.act(Action::AbandonSave);
            error
        }
    };
    if by == Pauser::Timeout && !has_vm_ended {
        return postpone(transition, running, &error);
    }
    transition.fail(asker, error, Status::Running(running))
}

fn time_of_pause(transition: &Transition, running: &Running) -> String {
    if transition.profile.checkpoints.is_empty() {
        return transition.now.timestamp(Duration::ZERO);
    }
    transition.sandbox(Status::Running(running.clone())).time_of_next_save(transition.now)
}

fn finish(transition: &mut Transition, paused: Paused, asker: Ticket) -> State {
    let sandbox = transition.sandbox(Status::Paused(paused));
    transition.show(&sandbox, Activity::Changing);
    let why = format!("the sandbox {} was paused", transition.id());
    transition.act(Action::KillWorker(why.clone()));
    transition.announce(Announcement::Paused);
    let state = transition.succeed(asker, sandbox.status.clone());
    // The answer promises nothing about these two. Closing a VM takes the kernel tens of milliseconds.
    transition.keep_entry(&sandbox);
    transition.chore(Chore::RetireWorker(why));
    state
}

fn postpone(transition: &mut Transition, mut running: Running, error: &Error) -> State {
    let warning = format!("it could not be paused at its timeout: {error}");
    transition.announce(Announcement::Warning(format!("{} runs on, because {warning}", transition.id())));
    running.warning = Some(warning);
    running.deadline = Some(Deadline::after(RETRY, transition.now));
    transition.act(Action::RecordRunning(transition.sandbox(Status::Running(running.clone()))));
    State::Running(running)
}
