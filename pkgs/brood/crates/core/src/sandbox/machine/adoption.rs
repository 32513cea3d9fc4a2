//! Where a sandbox's life goes on when a daemon finds it stored.

use super::ending;
use super::messages::Action;
use super::state::State;
use super::transition::Transition;
use crate::sandbox::model::{Pause, Running, Sandbox, Status};
use crate::state::checkpoints::Checkpoints;
use crate::vm::Ending;
use std::sync::Arc;

/// What a daemon finds of one sandbox as it starts.
#[derive(Debug)]
pub struct Found {
    /// As its lease file has it, or else its row.
    pub sandbox: Sandbox,
    /// As its entry in `kept/` has it.
    pub last_pause: Option<Pause>,
    pub worker: FoundWorker,
}

impl Found {
    /// The newest becomes its last pause, unless its entry has a later one.
    pub fn add_checkpoints(&mut self, checkpoints: Checkpoints) {
        let Some(newest) = checkpoints.last() else { return };
        if self.last_pause.as_ref().is_none_or(|pause| pause.paused_at < newest.created_at) {
            self.last_pause = Some(Pause::of_checkpoint(newest, self.sandbox.id()));
        }
        let profile = Arc::make_mut(&mut self.sandbox.profile);
        // The first release drops this field from a record that it writes.
        profile.is_undoable |= checkpoints.undo_steps().next().is_some();
        profile.checkpoints = checkpoints;
    }
}

#[derive(Debug)]
pub enum FoundWorker {
    /// A crash can leave a sandbox with only one of its lease file and its row. A fork writes its rows first, and
    /// a create its file.
    Alive {
        pid: u32,
        has_file_and_row: bool,
    },
    Ended(Ending),
    /// Its record does not say that it runs.
    NotNeeded,
}

pub fn adopt(transition: &mut Transition, found: Found) -> State {
    let Found { sandbox, last_pause, worker } = found;
    match (sandbox.status, worker) {
        (Status::Running(running), FoundWorker::Alive { pid, has_file_and_row }) => {
            let running = Running { worker_pid: pid, last_pause, ..running };
            if !has_file_and_row {
                transition.act(Action::RecordRunning(transition.sandbox(Status::Running(running.clone()))));
            }
            transition.act(Action::LetRun);
            State::Running(running)
        }
        (Status::Running(running), FoundWorker::Ended(ending)) => {
            ending::on_vm_ended(transition, Running { last_pause, ..running }, ending)
        }
        (Status::Running(_), FoundWorker::NotNeeded) => unreachable!("a running sandbox has a worker"),
        (Status::Paused(paused), _) => State::Paused(paused),
        (Status::Ended(ended), _) => match last_pause {
            // The first release saw it crash, and knew of no pause to go back to.
            Some(pause) if ended.cause.is_crash() => {
                ending::go_back(transition, pause, Ending::new(ended.cause, ended.reason))
            }
            _ => {
                ending::forget_checkpoints(transition);
                transition.act(Action::JoinHistory);
                State::Ended(ended)
            }
        },
    }
}
