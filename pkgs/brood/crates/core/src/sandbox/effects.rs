//! All that one sandbox owns, and what each of its machine's actions does to that.

use super::log::{Level, Log, Topic};
use super::machine::{Action, Activity, Announcement, Chore, Outcome, Step, Ticket};
use super::model::{Profile, Sandbox, Status};
use super::parts::Sandboxes;
use super::ports::OpenPorts;
use super::steps::{self, RollbackHolds, Vm};
use super::stored::to_record;
use super::view::View;
use crate::error::Result;
use crate::host::events::Subject;
use crate::host::quotas::Reservation;
use crate::state::checkpoints;
use crate::state::db::Receipt;
use crate::state::kept::sandbox_subject;
use crate::state::record::Purpose;
use crate::state::stamps;
use crate::state::store::{Artifact, ArtifactKind};
use crate::support::lock;
use crate::vm::{Claim, Ending, WorkerClient};
use brood_api::{EndCause, ErrorCode};
use brood_wire::worker::Call;
use std::sync::{Arc, Mutex};
use tokio::sync::watch;

pub struct Effects {
    shared: Arc<Sandboxes>,
    view: watch::Sender<View>,
    vm: Option<Vm>,
    /// A worker that has been killed, and may not be gone yet.
    dying: Option<WorkerClient>,
    rollback: RollbackHolds,
    /// The files of a worker that had ended before this daemon started.
    pub remains: Option<Claim>,
    pub ports: Option<OpenPorts>,
    /// Its root disk and the files of its last pause, which the store keeps for as long as they are held.
    files: Vec<Arc<Artifact>>,
    is_in_history: bool,
    pub log: Arc<Mutex<Log>>,
}

/// What is left to the driver of an action, once its quick part is done.
pub enum Rest {
    Nothing,
    Answer(Ticket, Result<Sandbox>),
    /// It is to tell the machine when this row is on disk.
    AwaitEndRecord(Receipt),
    Slow(SlowWork),
}

pub enum SlowWork {
    Chore(Chore),
    Step(Step),
}

impl Effects {
    pub fn new(shared: Arc<Sandboxes>, sandbox: Sandbox, activity: Activity, vm: Option<Vm>) -> Self {
        let files = files_of(&shared, &sandbox);
        let guest = vm.as_ref().map(Vm::guest);
        if let Some(vm) = &vm {
            vm.worker.skip_commands_to(sandbox.profile.next_command.unwrap_or_default());
            shared.launcher.workers.network.set_owner_soon(sandbox.id(), sandbox.owner());
        }
        let view = watch::Sender::new(View { sandbox, activity, guest });
        Self {
            shared,
            view,
            vm,
            dying: None,
            rollback: RollbackHolds::default(),
            remains: None,
            ports: None,
            files,
            is_in_history: false,
            log: Arc::default(),
        }
    }

    pub fn views(&self) -> watch::Receiver<View> {
        self.view.subscribe()
    }

    /// Returns the worker of a sandbox that shows as running.
    pub fn shown_worker(&self) -> Option<WorkerClient> {
        self.view.borrow().guest.as_ref().map(|guest| guest.worker.clone())
    }

    /// Notes that the history has dropped it, so that its removal need not search for it there.
    pub fn note_crowded_out(&mut self) {
        self.is_in_history = false;
    }

    fn profile(&self) -> Arc<Profile> {
        self.view.borrow().sandbox.profile.clone()
    }

    pub fn begin(&mut self, action: Action) -> Rest {
        let host = &self.shared.host;
        match action {
            Action::Answer(asker, answer) => return Rest::Answer(asker, answer),
            Action::Chore(chore) => return Rest::Slow(SlowWork::Chore(chore)),
            Action::Step(step) => return Rest::Slow(SlowWork::Step(step)),
            Action::RecordEnd(sandbox, console) => {
                return Rest::AwaitEndRecord(host.db.put_sandbox(&to_record(&sandbox), Some(console)));
            }
            Action::Interrupt => {
                unreachable!("the driver carries an interrupt out as soon as it is asked for")
            }
            Action::Show(sandbox, activity) => self.show(sandbox, activity),
            Action::Announce(announcement) => self.announce(announcement),
            Action::RecordRunning(sandbox) => self.record_running(&sandbox),
            Action::RecordInterruption(sandbox, console) => self.record_interruption(&sandbox, console),
            Action::DeleteRow => host.db.delete_sandbox(self.profile().id.clone()),
            Action::LetRun => self.vm.iter().for_each(|vm| vm.worker.tell(Call::Continue, Vec::new())),
            Action::AbandonSave => self.vm.iter_mut().for_each(|vm| vm.save = None),
            Action::AbandonRollback => self.rollback = RollbackHolds::default(),
            Action::KillWorker(why) => self.kill_worker(ErrorCode::Paused, &why),
            Action::DeleteCheckpoints(ids) => {
                let id = &self.profile().id;
                if let Err(error) = checkpoints::files::delete(&host.store, id, &ids) {
                    tracing::warn!(id, "cannot remove undo steps of {id}: {error}");
                }
            }
            Action::JoinHistory => {
                self.shared.registry.join_history(&self.profile(), host.settings.now().config.history.into());
                self.is_in_history = true;
            }
            Action::Release => {
                self.vm = None;
                self.remains = None;
                self.ports = None;
                // A removed sandbox's files outlast its row.
                if !self.view.borrow().sandbox.is_alive() {
                    self.files.clear();
                }
            }
            Action::Unlist => {
                if self.is_in_history {
                    self.shared.registry.leave_history(&self.profile());
                }
                self.shared.registry.remove(&self.profile());
            }
        }
        Rest::Nothing
    }

    /// Returns the outcome of a step. A chore has none.
    pub async fn finish(&mut self, work: SlowWork) -> Option<Result<Outcome>> {
        let profile = self.profile();
        let host = &self.shared.host;
        match work {
            SlowWork::Step(step) => {
                return Some(
                    steps::take(&self.shared, &profile, &mut self.vm, &mut self.rollback, step).await,
                );
            }
            SlowWork::Chore(Chore::Flush) => host.db.flush().await,
            SlowWork::Chore(Chore::ForgetEntry) => {
                host.keeper.forget(&sandbox_subject(&profile.id)).await;
                // The checkpoints are also those of a later pause that the database does not know.
                if profile.purpose == Purpose::Kept && !host.keeper.has_unclaimed_of(&profile.id) {
                    checkpoints::files::delete_all(&host.store, &profile.id);
                }
            }
            SlowWork::Chore(Chore::KeepEntry(paused)) => {
                if let Err(error) = steps::keep_entry(&self.shared, &paused).await {
                    tracing::warn!(id = profile.id, "{error}");
                }
            }
            SlowWork::Chore(Chore::RetireWorker(why)) => {
                self.rollback = RollbackHolds::default();
                self.kill_worker(ErrorCode::Paused, &why);
                self.await_exit().await;
            }
            SlowWork::Chore(Chore::ReplaceWorker) => {
                self.rollback.promise = self.vm.as_mut().and_then(|vm| vm.promise.take());
                let why = format!("the sandbox {} was rolled back to a checkpoint", profile.id);
                self.kill_worker(ErrorCode::RolledBack, &why);
                self.await_exit().await;
            }
        }
        None
    }

    /// Those who wait on the worker get an error with this code.
    fn kill_worker(&mut self, code: ErrorCode, why: &str) {
        // The rest of the VM goes afterwards, so that a guest that is held does not run on meanwhile.
        if let Some(vm) = self.vm.take() {
            vm.worker.end(Ending { code, ..Ending::new(EndCause::Deleted, why) });
            self.dying = Some(vm.worker.client());
        }
    }

    /// Returns once nothing is left of a killed worker that bears the sandbox's id.
    async fn await_exit(&mut self) {
        if let Some(worker) = self.dying.take() {
            worker.exited().await;
        }
        self.remains = None;
    }

    /// What counts the sandbox for capacity and quotas changes in the same instant as its state.
    fn show(&mut self, sandbox: Sandbox, activity: Activity) {
        // A rollback's new worker shows only once its guest runs.
        let is_shown =
            |vm: &&Vm| matches!(&sandbox.status, Status::Running(it) if it.worker_pid == vm.worker.pid);
        let guest = self.vm.as_ref().filter(is_shown).map(Vm::guest);
        let View { sandbox: before, guest: guest_before, .. } =
            self.view.send_replace(View { sandbox, activity, guest });
        let view = self.view.borrow();
        let now = &view.sandbox;
        match (&mut self.vm, guest_before.is_some(), view.guest.is_some()) {
            (Some(vm), true, false) => vm.promise = None,
            (Some(vm), false, true) => {
                vm.reservation = Reservation::default();
                self.shared.launcher.workers.network.set_owner_soon(now.id(), now.owner());
            }
            _ => {}
        }
        if !now.is_alive() {
            self.ports = None;
        } else if now.pause() != before.pause() {
            self.files = files_of(&self.shared, now);
            self.rollback.files = None;
        }
    }

    fn announce(&self, announcement: Announcement) {
        let profile = self.profile();
        let subject =
            Subject { id: &profile.id, template: &profile.template, owner: profile.owner.as_deref() };
        let events = &self.shared.host.events;
        let log = |level, message: &str| lock(&self.log).add(level, Topic::Sandbox, message);
        match announcement {
            Announcement::Paused => {
                log(Level::Info, "the sandbox was paused");
                events.changed(subject, "paused");
            }
            Announcement::Resumed => {
                log(Level::Info, "the sandbox was resumed");
                events.changed(subject, "resumed");
            }
            Announcement::Checkpointed(checkpoint) => events.checkpointed(subject, &checkpoint),
            Announcement::RolledBack(checkpoint) => {
                log(Level::Info, &format!("the sandbox was rolled back to its checkpoint {checkpoint}"));
                events.rolled_back(subject, &checkpoint);
            }
            Announcement::Interrupted { cause, reason } => {
                log(Level::Error, &format!("the sandbox is back at its last pause or checkpoint: {reason}"));
                events.interrupted(subject, cause, &reason);
            }
            Announcement::Ended { cause, reason } => events.ended(subject, cause, &reason),
            Announcement::Warning(warning) => {
                log(Level::Warn, &warning);
                tracing::warn!(id = profile.id, "{warning}");
            }
        }
    }

    /// Records a running sandbox, so that the next daemon adopts it.
    fn record_running(&self, sandbox: &Sandbox) {
        let record = to_record(sandbox);
        if let Some(vm) = &self.vm {
            vm.worker.write_lease_file(&record);
        }
        // The others get a row only when they end.
        if record.purpose == Purpose::Kept {
            self.shared.host.db.put_sandbox(&record, None);
        }
    }

    fn record_interruption(&self, sandbox: &Sandbox, console: Vec<u8>) {
        let host = &self.shared.host;
        let record = to_record(sandbox);
        // A resume looks again, but one of an earlier release would not.
        if let Err(error) = stamps::spoil_memory_if_stale(&record, &host.store) {
            tracing::warn!(id = sandbox.id(), "cannot compare {} with its volumes: {error}", sandbox.id());
        }
        host.db.put_sandbox(&record, Some(console));
    }
}

fn files_of(shared: &Sandboxes, sandbox: &Sandbox) -> Vec<Arc<Artifact>> {
    if !sandbox.is_alive() {
        return Vec::new();
    }
    let store = &shared.host.store;
    let saved = sandbox.pause().map(|pause| store.hold(ArtifactKind::Saved, &pause.files));
    [store.image(&sandbox.profile.image_id)].into_iter().chain(saved).collect()
}
