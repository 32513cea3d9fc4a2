//! The machine itself: it queues requests, and hands each event to the transition that it belongs to.

use super::adoption::{self, Found};
use super::messages::{Action, Activity, Event, Outcome, Pauser, Request, Ticket};
use super::retention::RetentionWatch;
use super::state::State;
use super::transition::Transition;
use super::{amending, checkpointing, ending, pausing, resuming, rolling_back};
use crate::clock::Now;
use crate::error::Result;
use crate::sandbox::model::{Profile, Sandbox, Status, unknown};
use crate::vm::Ending;
use brood_api::{EndCause, OnTimeout};
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

/// A sandbox that wakes on use is not paused while it is in use. This is the time between two looks at it.
const BUSY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Machine {
    profile: Arc<Profile>,
    state: State,
    /// The requests that wait for their turn.
    queue: VecDeque<(Ticket, Request)>,
    /// Those who have asked for its removal, which goes before the queue.
    removers: VecDeque<Ticket>,
    /// Who has taken the turn, and has yet to give it back.
    turn_holder: Option<Ticket>,
    /// How its VM ended, from then until the step under way is over.
    vm_ending: Option<Ending>,
    /// While it runs, no tick is wanted before this time.
    next_look: Duration,
    retention: RetentionWatch,
}

impl Machine {
    /// For a sandbox whose worker has just been given its lease.
    pub fn create(sandbox: Sandbox) -> (Self, Vec<Action>) {
        (Self::new(sandbox.clone()), vec![Action::RecordRunning(sandbox)])
    }

    fn new(sandbox: Sandbox) -> Self {
        let paused = match &sandbox.status {
            Status::Paused(paused) => Some(paused),
            _ => None,
        };
        let retention = RetentionWatch::new(paused, &sandbox.profile);
        Self {
            profile: sandbox.profile,
            state: sandbox.status.into(),
            queue: VecDeque::new(),
            removers: VecDeque::new(),
            turn_holder: None,
            vm_ending: None,
            next_look: Duration::ZERO,
            retention,
        }
    }

    /// For a sandbox that is stored already.
    pub fn adopt(found: Found, now: Now) -> (Self, Vec<Action>) {
        let mut machine = Self::new(found.sandbox.clone());
        let mut transition = machine.transition(now);
        machine.state = adoption::adopt(&mut transition, found);
        let actions = machine.conclude(transition);
        (machine, actions)
    }

    /// What clients see, once all actions so far are carried out. `None` if it has been removed.
    pub fn sandbox(&self) -> Option<Sandbox> {
        Some(Sandbox { profile: self.profile.clone(), status: self.state.status()? })
    }

    pub fn is_gone(&self) -> bool {
        matches!(self.state, State::Gone)
    }

    /// When it wants an [`Event::Tick`], on the monotonic clock. A timeout that ends a sandbox is its worker's to enforce.
    pub fn next_tick(&self) -> Option<Duration> {
        match &self.state {
            _ if self.turn_holder.is_some() => None,
            State::Running(running) if self.profile.on_timeout == OnTimeout::Pause => {
                Some(running.deadline.as_ref()?.monotonic.max(self.next_look))
            }
            State::Paused(paused) if paused.kept_until(&self.profile).is_some() => {
                Some(self.retention.next_look())
            }
            _ => None,
        }
    }

    /// Notes the number that its worker would give the next command, so that no rollback has an earlier one given again.
    pub fn note_next_command(&mut self, number: u64) {
        if !self.profile.checkpoints.is_empty() && self.profile.next_command < Some(number) {
            Arc::make_mut(&mut self.profile).next_command = Some(number);
        }
    }

    pub fn handle(&mut self, event: Event, now: Now) -> Vec<Action> {
        let mut transition = self.transition(now);
        match event {
            Event::Asked(asker, Request::Remove) => self.queue_removal(&mut transition, asker),
            Event::Asked(asker, Request::RefreshEntry) => {
                self.queue.push_front((asker, Request::RefreshEntry))
            }
            Event::Asked(asker, request) => self.queue.push_back((asker, request)),
            Event::CrowdedOut => self.queue_removal(&mut transition, Ticket::NOBODY),
            Event::TurnOver { turn, next } => self.take_turn_back(turn, next),
            Event::Finished(outcome) => self.finish_step(&mut transition, outcome),
            Event::VmEnded(ending) => {
                // The first ending counts.
                if self.state.running_mut().is_some() {
                    self.vm_ending.get_or_insert(ending);
                }
            }
            Event::Tick { is_in_use } => self.tick(&mut transition, is_in_use),
            Event::EndRecorded => ending::on_end_recorded(&mut transition),
            Event::WritesWait { worker_pid, why } => {
                if let Some(running) = self.state.running_mut().filter(|it| it.worker_pid == worker_pid) {
                    running.writes_wait = why;
                }
            }
        }
        while self.state.is_at_rest() && self.begin_next(&mut transition) {}
        self.conclude(transition)
    }

    fn transition(&self, now: Now) -> Transition {
        Transition { profile: self.profile.clone(), now, actions: Vec::new() }
    }

    fn queue_removal(&mut self, transition: &mut Transition, asker: Ticket) {
        // A guest that writes to volumes must first get the chance to write them out.
        if self.state.waits_for_guest() && !self.profile.writes_to_volumes() {
            transition.act(Action::Interrupt);
        }
        self.removers.push_back(asker);
    }

    fn take_turn_back(&mut self, turn: Ticket, next: Option<(Ticket, Request)>) {
        if self.turn_holder == Some(turn) {
            self.turn_holder = None;
        } else {
            self.queue.retain(|(asker, _)| *asker != turn);
        }
        if let Some(next) = next {
            self.queue.push_front(next);
        }
    }

    fn tick(&mut self, transition: &mut Transition, is_in_use: bool) {
        let now = transition.now;
        if self.next_tick().is_none_or(|due| now.monotonic < due) {
            return;
        }
        if let State::Paused(paused) = &self.state
            && let Some(kept_until) = paused.kept_until(&self.profile)
        {
            if self.retention.look(transition, kept_until) {
                self.removers.push_back(Ticket::NOBODY);
            }
        } else if is_in_use && self.profile.wakes_on_use {
            self.next_look = now.monotonic + BUSY_INTERVAL;
        } else {
            self.queue.push_back((Ticket::NOBODY, Request::Pause(Pauser::Timeout)));
        }
    }

    fn finish_step(&mut self, transition: &mut Transition, outcome: Result<Outcome>) {
        self.state = match std::mem::replace(&mut self.state, State::Gone) {
            State::Saving(saving) => {
                pausing::on_outcome(transition, saving, outcome, self.vm_ending.is_some())
            }
            State::Resuming(resuming) => resuming::on_outcome(transition, resuming, outcome),
            State::Amending(amending) => amending::on_amended(transition, amending, outcome),
            State::Recording(recording) => amending::on_recorded(transition, recording, outcome),
            State::Checkpointing(checkpointing) => {
                checkpointing::on_outcome(transition, checkpointing, outcome)
            }
            State::RollingBack(rolling_back) => rolling_back::on_outcome(transition, rolling_back, outcome),
            State::Closing(ended) => ending::on_closed(transition, ended, outcome),
            State::WritingOut(running, asker) => {
                ending::remove(transition, Status::Running(running), asker, outcome)
            }
            state => unreachable!("{state:?} waits for no step"),
        };
        // The end of a worker that a pause or a rollback has given up means nothing any more.
        if self.state.running_mut().is_none() {
            self.vm_ending = None;
        }
    }

    /// For a machine at rest. Says whether there was anything to begin.
    fn begin_next(&mut self, transition: &mut Transition) -> bool {
        let has_work = self.vm_ending.is_some() || !self.removers.is_empty() || !self.queue.is_empty();
        let Some(status) = has_work.then(|| self.state.status()).flatten() else { return false };
        // A removal that has killed the VM itself does not also record an end.
        let ending =
            self.vm_ending.take().filter(|it| it.cause != EndCause::Deleted || self.removers.is_empty());
        // The holder of a paused sandbox's turn may be reading its files.
        let may_remove = self.turn_holder.is_none() || !matches!(status, Status::Paused(_));
        let is_turn_free = self.turn_holder.is_none();
        let may_begin =
            |(_, request): &mut (Ticket, Request)| is_turn_free || matches!(request, Request::RefreshEntry);

        self.state = if let (Some(ending), Status::Running(running)) = (ending, &status) {
            ending::on_vm_ended(transition, running.clone(), ending)
        } else if may_remove && let Some(asker) = self.removers.pop_front() {
            ending::begin_removal(transition, status, asker)
        } else if let Some((asker, request)) = self.queue.pop_front_if(may_begin) {
            self.begin_request(transition, status, asker, request)
        } else {
            return false;
        };
        true
    }

    fn begin_request(
        &mut self,
        transition: &mut Transition,
        status: Status,
        asker: Ticket,
        request: Request,
    ) -> State {
        match request {
            Request::Pause(by) => pausing::begin(transition, status, by, asker),
            Request::Resume(by) => resuming::begin(transition, status, by, asker),
            Request::SetTimeout(ms) => amending::set_timeout(transition, status, ms, asker),
            Request::SetNetwork(network) => amending::set_network(transition, status, *network, asker),
            Request::SetRetention(retention) => amending::set_retention(transition, status, retention, asker),
            Request::Checkpoint(new) => checkpointing::begin(transition, status, new, asker),
            Request::RemoveCheckpoint(name) => checkpointing::begin_removal(transition, status, &name, asker),
            Request::RollBack(id) => rolling_back::begin(transition, status, &id, asker),
            Request::RefreshEntry => amending::refresh_entry(transition, status, asker),
            Request::Remove => ending::begin_removal(transition, status, asker),
            Request::TakeTurn => {
                self.turn_holder = Some(asker);
                transition.succeed(asker, status)
            }
        }
    }

    /// Ends each transition by showing where it has led. That comes before a step, which may take long.
    fn conclude(&mut self, transition: Transition) -> Vec<Action> {
        let Transition { profile, mut actions, now } = transition;
        self.profile = profile;
        if let State::Paused(paused) = &self.state {
            self.retention.follow(paused, &self.profile, now.monotonic);
        }
        let Some(sandbox) = self.sandbox() else {
            let queued = self.queue.drain(..).map(|(asker, _)| asker);
            for asker in self.removers.drain(..).chain(queued) {
                actions.push(Action::Answer(asker, Err(unknown(&self.profile.id))));
            }
            return actions;
        };
        let step = actions.pop_if(|last| matches!(last, Action::Step(_)));
        actions.push(Action::Show(sandbox, self.activity()));
        actions.extend(step);
        actions
    }

    fn activity(&self) -> Activity {
        if let State::Closing(_) = self.state {
            Activity::Closing
        } else if self.state.is_at_rest() && self.turn_holder.is_none() {
            Activity::Idle
        } else {
            Activity::Changing
        }
    }
}
