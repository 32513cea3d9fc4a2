//! What each change of state has at hand, and the list of actions that it adds to.

use super::messages::{Action, Activity, Announcement, Chore, Step, Ticket};
use super::state::State;
use crate::clock::Now;
use crate::error::Error;
use crate::sandbox::model::{Profile, Sandbox, Status};
use std::sync::Arc;

pub struct Transition {
    pub profile: Arc<Profile>,
    pub now: Now,
    pub actions: Vec<Action>,
}

impl Transition {
    pub fn id(&self) -> &str {
        &self.profile.id
    }

    pub fn sandbox(&self, status: Status) -> Sandbox {
        Sandbox { profile: self.profile.clone(), status }
    }

    pub fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub fn chore(&mut self, chore: Chore) {
        self.act(Action::Chore(chore));
    }

    /// It must be the last action of the transition, whose new state waits for it.
    pub fn step(&mut self, step: Step) {
        self.act(Action::Step(step));
    }

    pub fn show(&mut self, sandbox: &Sandbox, activity: Activity) {
        self.act(Action::Show(sandbox.clone(), activity));
    }

    pub fn announce(&mut self, announcement: Announcement) {
        self.act(Action::Announce(announcement));
    }

    /// Makes its entry in `kept/` follow, if it has a last pause.
    pub fn keep_entry(&mut self, sandbox: &Sandbox) {
        if let Some(paused) = sandbox.as_last_paused() {
            self.chore(Chore::KeepEntry(paused));
        }
    }

    pub fn drop_checkpoints(&mut self, ids: Vec<String>) {
        if !ids.is_empty() {
            self.act(Action::DeleteCheckpoints(ids));
        }
    }

    /// Answers with success, and comes to rest in this state.
    pub fn succeed(&mut self, asker: Ticket, status: Status) -> State {
        let sandbox = self.sandbox(status.clone());
        self.act(Action::Answer(asker, Ok(sandbox)));
        status.into()
    }

    /// Answers with the error, and comes to rest in this state.
    pub fn fail(&mut self, asker: Ticket, error: Error, status: Status) -> State {
        self.act(Action::Answer(asker, Err(error)));
        status.into()
    }

    /// Answers a request that needs the guest of a sandbox that does not run.
    pub fn refuse_unless_running(&mut self, asker: Ticket, status: Status) -> State {
        match self.sandbox(status.clone()).running() {
            Ok(_) => self.succeed(asker, status),
            Err(refusal) => self.fail(asker, refusal, status),
        }
    }
}
