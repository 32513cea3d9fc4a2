//! A driver that carries out one action at a time on the simulated world, and whose steps fail at random.

use super::world::{Stored, World};
use crate::clock::Now;
use crate::error::{Error, Result};
use crate::sandbox::machine::{Action, Activity, Chore, Event, Machine, Outcome, Step, Ticket};
use crate::sandbox::model::{Running, Sandbox};
use brood_api::EndCause;
use fastrand::Rng;
use std::collections::VecDeque;

/// A write to the sandbox's row that is not on disk yet. A crash loses it.
enum QueuedRow {
    Put(Box<Stored>),
    Delete,
}

pub struct Daemon {
    pub machine: Machine,
    pub actions: VecDeque<Action>,
    /// `None` once the sandbox is off the list.
    pub shown: Option<(Sandbox, Activity)>,
    /// Those that the scenario has yet to look at.
    pub answers: Vec<(Ticket, Result<Sandbox>)>,
    /// The files of a save or a rollback, until the worker is retired or they are abandoned.
    pub pending_files: Option<String>,
    /// The outcome of a step whose work is done. A crash can still keep it from the machine.
    finished: Option<Result<Outcome>>,
    queued_row: Option<QueuedRow>,
    awaits_end_record: bool,
    /// The pid of the last worker whose end the machine has heard of.
    reported_pid: u32,
}

impl Daemon {
    pub fn new((machine, actions): (Machine, Vec<Action>)) -> Self {
        Self {
            shown: machine.sandbox().map(|sandbox| (sandbox, Activity::Idle)),
            machine,
            actions: actions.into(),
            answers: Vec::new(),
            pending_files: None,
            finished: None,
            queued_row: None,
            awaits_end_record: false,
            reported_pid: 0,
        }
    }

    pub fn has_work(&self) -> bool {
        !self.actions.is_empty() || self.finished.is_some() || self.queued_row.is_some()
    }

    /// Like the real driver, it reports a worker's end before any other event.
    pub fn tell(&mut self, world: &mut World, event: Event, now: Now) {
        self.report_ending(world, now);
        self.apply(world, event, now);
    }

    pub fn report_ending(&mut self, world: &mut World, now: Now) {
        let shown_pid = self.shown.as_ref().and_then(|(sandbox, _)| Some(sandbox.running().ok()?.worker_pid));
        let unreported = world
            .worker
            .as_ref()
            .filter(|worker| shown_pid == Some(worker.pid) && worker.pid != self.reported_pid);
        if let Some((pid, ending)) = unreported.and_then(|worker| Some((worker.pid, worker.ending.clone()?)))
        {
            self.reported_pid = pid;
            self.apply(world, Event::VmEnded(ending), now);
        }
    }

    fn apply(&mut self, world: &mut World, event: Event, now: Now) {
        for action in self.machine.handle(event, now) {
            match action {
                Action::Interrupt => world.end_worker(EndCause::Deleted),
                action => self.actions.push_back(action),
            }
        }
    }

    /// The database's thread gets round to the queued row.
    pub fn flush(&mut self, world: &mut World, now: Now) {
        match self.queued_row.take() {
            Some(QueuedRow::Put(row)) => world.row = Some(*row),
            Some(QueuedRow::Delete) => world.row = None,
            None => {}
        }
        if std::mem::take(&mut self.awaits_end_record) {
            self.tell(world, Event::EndRecorded, now);
        }
    }

    /// Does one thing. With a generator, slow work may fail.
    pub fn advance(&mut self, world: &mut World, now: Now, faults: Option<&mut Rng>) {
        if let Some(outcome) = self.finished.take() {
            return self.tell(world, Event::Finished(outcome), now);
        }
        let Some(action) = self.actions.pop_front() else { return self.flush(world, now) };
        let fails = faults.is_some_and(|rng| rng.u8(..7) == 0);
        match action {
            Action::Interrupt => unreachable!("it is never queued"),
            Action::Show(sandbox, activity) => self.shown = Some((sandbox, activity)),
            Action::Answer(ticket, answer) => self.answers.push((ticket, answer)),
            Action::Announce(_) | Action::JoinHistory => {}
            Action::RecordRunning(sandbox) => {
                world.lease_file = Some(Stored::of(&sandbox));
                self.queue(&sandbox);
            }
            Action::RecordInterruption(sandbox, _) => self.queue(&sandbox),
            Action::RecordEnd(sandbox, _) => {
                self.queue(&sandbox);
                self.awaits_end_record = true;
            }
            Action::DeleteRow => self.queued_row = Some(QueuedRow::Delete),
            Action::LetRun | Action::AbandonSave => {
                self.pending_files = None;
                world.living_worker().into_iter().for_each(|worker| worker.is_held = false);
            }
            Action::AbandonRollback => self.pending_files = None,
            Action::DeleteCheckpoints(ids) => world.delete_checkpoints(&ids),
            Action::Release
            | Action::KillWorker(_)
            | Action::Chore(Chore::RetireWorker(_) | Chore::ReplaceWorker) => {
                self.pending_files = None;
                world.discard_worker();
            }
            Action::Unlist => self.shown = None,
            Action::Chore(Chore::Flush) => self.flush(world, now),
            Action::Chore(Chore::KeepEntry(_)) if fails => {}
            Action::Chore(Chore::KeepEntry(paused)) => world.keep_entry(&paused),
            Action::Chore(Chore::ForgetEntry) => world.forget_entry(),
            Action::Step(step) => {
                let outcome = self.take_step(world, step, now, fails);
                self.finished = Some(outcome.ok_or_else(|| Error::internal("the step failed")));
            }
        }
    }

    fn queue(&mut self, sandbox: &Sandbox) {
        self.queued_row = Some(QueuedRow::Put(Stored::of(sandbox).into()));
    }

    /// `None` if it fails.
    fn take_step(&mut self, world: &mut World, step: Step, now: Now, fails: bool) -> Option<Outcome> {
        match step {
            Step::Close(console) => {
                world.end_worker(EndCause::Deleted);
                return Some(Outcome::Closed { console, lost_writes: None });
            }
            Step::Commit(sandbox, _) => {
                if sandbox.is_running() {
                    world.lease_file = Some(Stored::of(&sandbox));
                }
                // A write that fails stays queued, and may succeed later.
                self.queue(&sandbox);
                if fails {
                    return None;
                }
                self.flush(world, now);
            }
            Step::Load { profile, paused, deadline, .. } => {
                let data = *world.files.get(&paused.pause.files).expect("the files of its pause are gone");
                let pid = world.start_worker(data, true);
                let deadline = deadline.or_else(|| profile.deadline_from(now));
                return (!fails).then(|| Outcome::Loaded(Running::new(pid, None, deadline)));
            }
            _ if fails => return None,
            Step::Save(..) => {
                let worker = world.living_worker()?;
                worker.is_held = true;
                let data = worker.data;
                let files = format!("pause {}", now.monotonic.as_secs());
                assert!(world.files.insert(files.clone(), data).is_none());
                self.pending_files = Some(files.clone());
                return Some(Outcome::Saved { files, console: Vec::new() });
            }
            Step::TakeCheckpoint { checkpoints, .. } => {
                let data = world.living_worker()?.data;
                let new = checkpoints.last().unwrap().clone();
                world.checkpoints.insert(new.id.clone(), (new, data));
                return Some(Outcome::Checkpoints(checkpoints));
            }
            Step::RemoveCheckpoints { entry, ids, rest } => {
                entry.iter().for_each(|paused| world.keep_entry(paused));
                world.delete_checkpoints(&ids);
                return Some(Outcome::Checkpoints(rest));
            }
            Step::PrepareRollback { checkpoint, rest, .. } => {
                let files = format!("rollback {}", now.monotonic.as_secs());
                world.files.insert(files.clone(), world.checkpoints[&checkpoint].1);
                self.pending_files = Some(files.clone());
                return Some(Outcome::Prepared { files, rest });
            }
            Step::Continue(_) => world.living_worker()?.is_held = false,
            Step::Amend(..) => _ = world.living_worker()?,
            Step::KeepEntry(paused) => world.keep_entry(&paused),
            Step::WriteOutVolumes => {}
        }
        Some(Outcome::Done)
    }
}
