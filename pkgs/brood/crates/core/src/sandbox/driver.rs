//! The task of one sandbox. It gives its machine each event, and carries out the machine's actions in order.

use super::effects::{Effects, Rest, SlowWork};
use super::handle::{Handle, Message, Question};
use super::machine::{Action, Event, Machine, Request, Ticket};
use super::model::Sandbox;
use crate::clock::{Now, monotonic_now};
use crate::error::Result;
use crate::host::Host;
use crate::state::db::Receipt;
use crate::vm::{Launcher, VisitToken, WorkerClient};
use std::collections::{HashMap, VecDeque};
use std::future::pending;
use std::sync::{Arc, Weak};
use std::time::Duration;
use tokio::sync::{mpsc, oneshot};

pub struct Driver {
    decider: Decider,
    pub effects: Effects,
    inbox: mpsc::UnboundedReceiver<Message>,
    /// It is there from when the row of an ended sandbox is queued, until that is on disk.
    end_record: Option<Receipt>,
    visit: Weak<()>,
    host: Arc<Host>,
}

/// The half of the driver that goes on taking messages while slow work is under way.
struct Decider {
    machine: Machine,
    actions: VecDeque<Action>,
    askers: HashMap<Ticket, oneshot::Sender<Result<Sandbox>>>,
    /// The worker of a sandbox that shows as running, until the machine has heard of its end.
    watched: Option<WorkerClient>,
    was_crowded_out: bool,
}

impl Driver {
    /// `actions` are those that the machine has given so far.
    pub fn new(
        machine: Machine,
        actions: Vec<Action>,
        effects: Effects,
        launcher: Arc<Launcher>,
    ) -> (Self, Handle) {
        let (sender, inbox) = mpsc::unbounded_channel();
        let visit = VisitToken::default();
        let decider = Decider {
            machine,
            actions: actions.into(),
            askers: HashMap::new(),
            watched: effects.shown_worker(),
            was_crowded_out: false,
        };
        let driver = Self {
            decider,
            inbox,
            end_record: None,
            visit: Arc::downgrade(&visit),
            host: launcher.host.clone(),
            effects,
        };
        let handle = Handle::new(sender, driver.effects.views(), visit, launcher, driver.effects.log.clone());
        (driver, handle)
    }

    /// The first quick actions are done before this returns, so a new sandbox is on record before its client hears of it.
    pub fn start(mut self) {
        let work = self.take_quick_actions();
        tokio::spawn(self.run(work));
    }

    async fn run(mut self, mut work: Option<SlowWork>) {
        loop {
            match work {
                // It is boxed so that the many tasks that only wait stay small.
                Some(work) => Box::pin(self.work_on(work)).await,
                None if self.decider.machine.is_gone() => return,
                None => self.wait_for_event().await,
            }
            work = self.take_quick_actions();
        }
    }

    /// Stops at the first action that takes time, and returns that.
    fn take_quick_actions(&mut self) -> Option<SlowWork> {
        if self.decider.was_crowded_out {
            self.effects.note_crowded_out();
        }
        while let Some(action) = self.decider.actions.pop_front() {
            let is_show = matches!(action, Action::Show(..));
            let worker_before = is_show.then(|| self.effects.shown_worker()).flatten();
            match self.effects.begin(action) {
                Rest::Nothing => {}
                Rest::Answer(ticket, answer) => self.decider.answer(ticket, answer),
                Rest::AwaitEndRecord(receipt) => self.end_record = Some(receipt),
                Rest::Slow(work) => return Some(work),
            }
            if is_show {
                self.decider.follow(worker_before, self.effects.shown_worker());
            }
        }
        None
    }

    async fn work_on(&mut self, work: SlowWork) {
        let mut work = std::pin::pin!(self.effects.finish(work));
        let outcome = loop {
            tokio::select! {
                biased;
                outcome = &mut work => break outcome,
                Some(message) = self.inbox.recv() => self.decider.receive(message),
            }
        };
        if let Some(outcome) = outcome {
            self.decider.tell(Event::Finished(outcome));
        }
    }

    async fn wait_for_event(&mut self) {
        // The next daemon pauses a sandbox whose time comes while this one stops.
        let tick = self.decider.machine.next_tick().filter(|_| !self.host.stopping.has_begun());
        tokio::select! {
            biased;
            () = ended(self.decider.watched.as_ref()) => self.decider.report_ending(),
            Some(message) = self.inbox.recv() => self.decider.receive(message),
            () = stored(self.end_record.as_mut()) => {
                self.end_record = None;
                self.decider.tell(Event::EndRecorded);
            }
            () = reached(tick, &self.host) => {
                if !self.host.stopping.has_begun() {
                    // One copy is the handle's own.
                    self.decider.tell(Event::Tick { is_in_use: self.visit.strong_count() > 1 });
                }
            }
        }
    }
}

impl Decider {
    fn receive(&mut self, message: Message) {
        let event = match message {
            Message::Ask(question) => {
                let (ticket, request) = self.note_asker(question);
                Event::Asked(ticket, request)
            }
            Message::TurnOver { turn, next } => {
                self.askers.remove(&turn);
                Event::TurnOver { turn, next: next.map(|question| self.note_asker(question)) }
            }
            Message::End(ending) => Event::VmEnded(ending),
            Message::CrowdedOut => {
                self.was_crowded_out = true;
                Event::CrowdedOut
            }
            Message::WritesWait { worker_pid, why } => Event::WritesWait { worker_pid, why },
        };
        self.tell(event);
    }

    fn note_asker(&mut self, Question { ticket, request, reply }: Question) -> (Ticket, Request) {
        self.askers.insert(ticket, reply);
        (ticket, request)
    }

    fn answer(&mut self, ticket: Ticket, answer: Result<Sandbox>) {
        if let Some(asker) = self.askers.remove(&ticket) {
            let _ = asker.send(answer);
        }
    }

    /// Watches a worker from when it first shows, until it no longer does.
    fn follow(&mut self, before: Option<WorkerClient>, now: Option<WorkerClient>) {
        if before.is_none() || now.is_none() {
            self.watched = now;
        }
    }

    /// The machine hears of a worker's end before any event that may have followed from it.
    fn tell(&mut self, event: Event) {
        self.report_ending();
        self.apply(event);
    }

    /// Also tells the machine how far the worker's commands are numbered, which is lost with the worker.
    fn report_ending(&mut self) {
        if let Some(worker) = &self.watched {
            self.machine.note_next_command(worker.next_command());
        }
        if let Some(ending) = self.watched.as_ref().and_then(WorkerClient::ending).cloned() {
            self.watched = None;
            self.apply(Event::VmEnded(ending));
        }
    }

    fn apply(&mut self, event: Event) {
        for action in self.machine.handle(event, Now::read()) {
            match action {
                Action::Interrupt => self.watched.iter().for_each(|worker| worker.kill("it was deleted")),
                // Each message ends in one of these, so they would pile up behind a slow step.
                Action::Show(..) => {
                    self.actions.pop_back_if(|last| matches!(last, Action::Show(..)));
                    self.actions.push_back(action);
                }
                action => self.actions.push_back(action),
            }
        }
    }
}

async fn ended(worker: Option<&WorkerClient>) {
    match worker {
        Some(worker) => _ = worker.ended().await,
        None => pending().await,
    }
}

async fn stored(receipt: Option<&mut Receipt>) {
    match receipt {
        Some(receipt) => receipt.wait().await,
        None => pending().await,
    }
}

/// Waits until this time on the monotonic clock, and until the quotas that a pause must pass are in force.
async fn reached(time: Option<Duration>, host: &Host) {
    let Some(time) = time else { return pending().await };
    host.has_started.wait().await;
    tokio::time::sleep(time.saturating_sub(monotonic_now())).await;
}
