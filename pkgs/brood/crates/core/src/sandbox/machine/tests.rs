//! Single stories whose exact order of actions matters. The simulation covers the combinations.

use super::samples::{at, running};
use super::*;
use crate::error::{Error, Result};
use crate::sandbox::describe::describe;
use crate::sandbox::model::{Pause, PausedBy, Profile, Running, Sandbox};
use crate::sandbox::stored::{from_record, to_record};
use crate::state::record::Retention;
use crate::state::record::{Purpose, Record};
use crate::state::released::assert_has_all_of;
use crate::vm::Ending;
use brood_api::{EndCause, ErrorCode, Mount, OnTimeout, SandboxState};
use std::time::Duration;

const ANN: Ticket = Ticket(1);
const BOB: Ticket = Ticket(2);
const OWNER: Pauser = Pauser::Owner { disk_only: false };
const RESUME: Request = Request::Resume(Resumer::Owner { timeout_ms: None, boot: false });

struct Story {
    machine: Machine,
    seconds: u64,
    answers: Vec<(Ticket, Result<Sandbox>)>,
}

impl Story {
    fn new(adjust: impl FnOnce(&mut Profile)) -> Self {
        Self { machine: Machine::create(running(adjust)).0, seconds: 0, answers: Vec::new() }
    }

    /// Returns the names of the actions, leaving out what is only shown or announced.
    fn tell(&mut self, event: Event) -> Vec<String> {
        let mut names = Vec::new();
        for action in self.machine.handle(event, at(self.seconds)) {
            let debug = match &action {
                Action::Show(..) | Action::Announce(_) => continue,
                Action::Step(step) => format!("{step:?}"),
                Action::Chore(chore) => format!("{chore:?}"),
                other => format!("{other:?}"),
            };
            names.push(debug.chars().take_while(char::is_ascii_alphabetic).collect());
            if let Action::Answer(ticket, answer) = action {
                self.answers.push((ticket, answer));
            }
        }
        names
    }

    fn ask(&mut self, asker: Ticket, request: Request) -> Vec<String> {
        self.tell(Event::Asked(asker, request))
    }

    fn finish(&mut self, outcome: Outcome) -> Vec<String> {
        self.tell(Event::Finished(Ok(outcome)))
    }

    fn fail(&mut self) -> Vec<String> {
        self.tell(Event::Finished(Err(Error::internal("no room"))))
    }

    fn pause(&mut self, by: Pauser) {
        self.ask(ANN, Request::Pause(by));
        self.finish(saved());
        self.finish(Outcome::Done);
    }

    fn resume(&mut self) {
        self.ask(ANN, RESUME);
        self.finish(Outcome::Done);
        self.finish(loaded());
        self.finish(Outcome::Done);
        self.finish(Outcome::Done);
    }

    fn shown(&self) -> brood_api::Sandbox {
        describe(&self.machine.sandbox().unwrap())
    }

    fn last_error(&self) -> &Error {
        self.answers.last().unwrap().1.as_ref().unwrap_err()
    }
}

fn saved() -> Outcome {
    Outcome::Saved { files: "files".into(), console: Vec::new() }
}

fn loaded() -> Outcome {
    Outcome::Loaded(Running::new(2, None, None))
}

fn crash() -> Event {
    Event::VmEnded(Ending::new(EndCause::Killed, "it was shot"))
}

fn with_volume(profile: &mut Profile) {
    profile.volumes.push(Mount { volume: "data".into(), path: "/data".into(), read_only: false });
}

#[test]
fn a_pause_writes_the_files_then_the_row_and_only_then_kills_the_worker() {
    let mut story = Story::new(|_| {});
    assert_eq!(story.ask(ANN, Request::Pause(OWNER)), ["Save"]);
    assert_eq!(story.finish(saved()), ["Commit"]);
    assert_eq!(story.shown().state, SandboxState::Running);
    assert_eq!(story.finish(Outcome::Done), ["KillWorker", "Answer", "KeepEntry", "RetireWorker"]);
    assert_eq!(story.shown().state, SandboxState::Paused);
}

#[test]
fn a_guest_runs_on_only_after_the_row_of_its_failed_pause_is_replaced() {
    let mut story = Story::new(|_| {});
    story.ask(ANN, Request::Pause(OWNER));
    story.finish(saved());
    assert_eq!(story.fail(), ["RecordRunning", "Flush", "AbandonSave", "Answer"]);
    assert_eq!(story.shown().state, SandboxState::Running);
}

#[test]
fn a_vm_that_dies_after_its_files_are_written_loses_nothing() {
    let mut story = Story::new(|_| {});
    story.ask(ANN, Request::Pause(OWNER));
    story.finish(saved());
    story.tell(crash());
    story.finish(Outcome::Done);
    assert_eq!(story.machine.sandbox().unwrap().paused_by(), Some(PausedBy::Owner));
}

#[test]
fn a_resumed_guest_runs_only_once_its_row_says_so() {
    let mut story = Story::new(|_| {});
    story.pause(OWNER);
    assert_eq!(story.ask(ANN, RESUME), ["KeepEntry"]);
    assert_eq!(story.finish(Outcome::Done), ["Load"]);
    assert_eq!(story.finish(loaded()), ["Commit"]);
    assert_eq!(story.finish(Outcome::Done), ["Continue"]);
    assert_eq!(story.finish(Outcome::Done), ["Answer", "KeepEntry"]);
    assert_eq!(story.shown().worker_pid, Some(2));
}

#[test]
fn a_booted_guest_needs_no_telling_to_go_on() {
    let mut story = Story::new(|_| {});
    story.pause(OWNER);
    story.ask(ANN, Request::Resume(Resumer::Owner { timeout_ms: None, boot: true }));
    story.finish(Outcome::Done);
    story.finish(loaded());
    assert_eq!(story.finish(Outcome::Done), ["Answer", "KeepEntry"]);
}

#[test]
fn a_resume_that_fails_keeps_the_old_timeout() {
    let mut story = Story::new(|profile| profile.timeout_ms = Some(5));
    story.pause(OWNER);
    story.ask(ANN, Request::Resume(Resumer::Owner { timeout_ms: Some(9), boot: false }));
    story.finish(Outcome::Done);
    assert_eq!(story.fail(), ["RetireWorker", "Answer"]);
    assert_eq!(story.machine.sandbox().unwrap().profile.timeout_ms, Some(5));
}

#[test]
fn after_a_crash_only_its_owner_takes_it_back_to_its_last_pause() {
    let mut story = Story::new(|profile| profile.wakes_on_use = true);
    story.pause(OWNER);
    story.resume();
    assert_eq!(story.tell(crash()), ["RecordInterruption", "RetireWorker", "KeepEntry"]);
    assert!(story.shown().interrupted && !story.shown().wake);
    assert_eq!(story.ask(ANN, Request::Resume(Resumer::Use)), ["Answer"]);
    story.ask(ANN, Request::Pause(OWNER));
    assert_eq!(story.last_error().code, ErrorCode::Paused);

    story.resume();
    assert!(story.shown().wake);
    assert_eq!(story.shown().warning, None);
}

#[test]
fn a_removal_cuts_a_pause_short_and_fails_those_who_wait() {
    let mut story = Story::new(|_| {});
    story.ask(ANN, Request::Pause(OWNER));
    story.ask(Ticket(3), Request::SetTimeout(5));
    assert_eq!(story.ask(BOB, Request::Remove), ["Interrupt"]);
    story.tell(Event::VmEnded(Ending::new(EndCause::Deleted, "it was deleted")));
    let actions = story.fail();
    assert_eq!(
        actions,
        ["Answer", "Release", "DeleteRow", "Flush", "ForgetEntry", "Unlist", "Answer", "Answer"]
    );
    assert_eq!(story.last_error().code, ErrorCode::NotFound);
    assert!(story.machine.is_gone());
}

#[test]
fn a_removal_lets_a_guest_write_out_its_volumes_and_says_if_that_fails() {
    let mut story = Story::new(with_volume);
    story.ask(ANN, Request::Pause(OWNER));
    assert!(story.ask(BOB, Request::Remove).is_empty());
    assert_eq!(story.fail(), ["Answer", "WriteOutVolumes"]);
    story.fail();
    assert!(story.last_error().to_string().ends_with("is removed: no room"));
    assert!(story.machine.is_gone());
}

#[test]
fn a_paused_sandbox_is_not_removed_under_the_holder_of_its_turn() {
    let mut story = Story::new(|_| {});
    story.pause(OWNER);
    story.ask(ANN, Request::TakeTurn);
    assert!(story.ask(BOB, Request::Remove).is_empty());
    story.tell(Event::TurnOver { turn: ANN, next: None });
    assert!(story.machine.is_gone());
}

#[test]
fn a_backup_can_refresh_the_entry_during_a_turn() {
    let mut story = Story::new(|_| {});
    story.pause(OWNER);
    story.ask(ANN, Request::TakeTurn);
    assert!(story.ask(BOB, RESUME).is_empty());
    assert_eq!(story.ask(Ticket(3), Request::RefreshEntry), ["KeepEntry"]);
    assert_eq!(story.finish(Outcome::Done), ["Answer"]);
}

#[test]
fn a_client_that_leaves_during_a_pause_does_not_wake_the_sandbox() {
    let mut story = Story::new(|profile| profile.wakes_on_use = true);
    story.ask(ANN, Request::Pause(OWNER));
    story.ask(BOB, Request::Resume(Resumer::Use));
    story.tell(Event::TurnOver { turn: BOB, next: None });
    story.finish(saved());
    assert_eq!(story.finish(Outcome::Done), ["KillWorker", "Answer", "KeepEntry", "RetireWorker"]);
}

#[test]
fn one_who_gives_up_waiting_for_the_turn_never_gets_it() {
    let mut story = Story::new(|_| {});
    story.ask(ANN, Request::TakeTurn);
    story.ask(BOB, Request::TakeTurn);
    story.tell(Event::TurnOver { turn: BOB, next: None });
    assert!(story.tell(Event::TurnOver { turn: ANN, next: None }).is_empty());
    assert_eq!(story.ask(ANN, Request::Pause(OWNER)), ["Save"]);
}

#[test]
fn a_timeout_pauses_it_once_it_is_no_longer_in_use_and_tries_again_a_minute_after_a_failure() {
    let mut story = Story::new(|profile| {
        profile.timeout_ms = Some(10_000);
        profile.on_timeout = OnTimeout::Pause;
        profile.wakes_on_use = true;
    });
    assert!(story.tell(Event::Tick { is_in_use: false }).is_empty());
    story.seconds = 10;
    assert!(story.tell(Event::Tick { is_in_use: true }).is_empty());
    assert_eq!(story.machine.next_tick(), Some(Duration::from_secs(11)));
    story.seconds = 11;
    assert_eq!(story.tell(Event::Tick { is_in_use: false }), ["Save"]);
    assert_eq!(story.fail(), ["RecordRunning"]);
    assert_eq!(story.machine.next_tick(), Some(Duration::from_secs(71)));
    assert_eq!(story.shown().warning.unwrap(), "it could not be paused at its timeout: no room");
}

#[test]
fn an_owner_can_keep_a_drained_sandbox_paused() {
    let mut story = Story::new(|_| {});
    story.pause(Pauser::Drain);
    assert!(story.shown().drained);
    assert_eq!(story.ask(ANN, Request::Pause(OWNER)), ["Commit"]);
    story.finish(Outcome::Done);
    assert_eq!(story.ask(BOB, Request::Resume(Resumer::EndOfDrain)), ["Answer"]);
}

#[test]
fn a_run_cannot_be_paused_and_keeps_its_workers_files_until_its_end_is_on_disk() {
    let mut story = Story::new(|profile| profile.purpose = Purpose::Run);
    story.ask(ANN, Request::Pause(Pauser::Drain));
    assert_eq!(story.last_error().code, ErrorCode::Conflict);
    assert_eq!(story.tell(Event::VmEnded(Ending::new(EndCause::Exited, "done"))), ["JoinHistory", "Close"]);
    assert_eq!(story.finish(Outcome::Closed { console: b"bye".into(), lost_writes: None }), ["RecordEnd"]);
    assert_eq!(story.shown().console_tail.unwrap(), "bye");
    assert_eq!(story.tell(Event::EndRecorded), ["ForgetEntry", "Release"]);
    assert!(!story.tell(Event::CrowdedOut).contains(&"Flush".to_owned()));
}

#[test]
fn a_crash_that_the_first_release_recorded_as_an_end_still_leads_back_to_the_last_pause() {
    let mut story = Story::new(|_| {});
    story.tell(crash());
    story.finish(Outcome::Closed { console: Vec::new(), lost_writes: None });
    let last_pause = Some(Pause { files: "files".into(), paused_at: "noon".into(), is_disk_only: false });
    let found =
        Found { sandbox: story.machine.sandbox().unwrap(), last_pause, worker: FoundWorker::NotNeeded };
    story.machine = Machine::adopt(found, at(0)).0;
    assert_eq!(story.shown().warning.unwrap(), "it is back at its pause of noon, because it was shot");
}

#[test]
fn each_record_of_the_first_release_comes_through_the_model_whole() {
    let rows = include_str!("../../../released/state.sql").split('\'');
    let mut records: Vec<_> = rows.filter(|text| text.starts_with(r#"{"sandbox""#)).collect();
    records.push(include_str!("../../../released/lease.json"));
    assert_eq!(records.len(), 5);
    for released in records {
        let sandbox = from_record(&Record::decode(released.as_bytes()).unwrap(), at(0));
        assert_has_all_of(&to_record(&sandbox).encode(), released.as_bytes());
    }
}

const HOUR: u64 = 3600;
const TICK: Event = Event::Tick { is_in_use: false };

fn with_retention(profile: &mut Profile) {
    profile.retention = Some(Retention { seconds: 2 * HOUR, not_before: 0 });
}

#[test]
fn a_retention_counts_from_the_last_pause_or_change_and_then_removes_it() {
    let mut story = Story::new(with_retention);
    assert_eq!(story.machine.next_tick(), None);
    story.pause(OWNER);
    story.seconds = HOUR;
    story.resume();
    story.pause(OWNER);
    story.seconds = 3 * HOUR - 1;
    assert!(story.tell(TICK).is_empty());
    assert_eq!(story.machine.next_tick(), Some(Duration::from_secs(3 * HOUR)));

    story.ask(ANN, Request::SetRetention(Some(Retention { seconds: HOUR, not_before: story.seconds })));
    story.finish(Outcome::Done);
    story.seconds = 3 * HOUR;
    assert!(story.tell(TICK).is_empty());
    story.seconds = 4 * HOUR - 1;
    assert_eq!(story.tell(TICK), ["Release", "DeleteRow", "Flush", "ForgetEntry", "Unlist", "Answer"]);
}

#[test]
fn a_retention_spares_a_sandbox_that_is_drained_interrupted_or_being_read() {
    let mut drained = Story::new(with_retention);
    drained.pause(Pauser::Drain);
    let mut interrupted = Story::new(with_retention);
    interrupted.pause(OWNER);
    interrupted.resume();
    interrupted.tell(crash());
    let mut being_read = Story::new(with_retention);
    being_read.pause(OWNER);
    being_read.ask(BOB, Request::TakeTurn);
    for mut story in [drained, interrupted, being_read] {
        story.seconds = 1000 * HOUR;
        assert!(story.tell(TICK).is_empty());
        assert_eq!(story.shown().state, SandboxState::Paused);
    }
}

#[test]
fn a_retention_counts_from_the_owners_pause_of_a_drained_sandbox() {
    let mut story = Story::new(with_retention);
    story.pause(Pauser::Drain);
    story.seconds = 10 * HOUR;
    story.ask(ANN, Request::Pause(OWNER));
    story.finish(Outcome::Done);
    assert_eq!(story.shown().kept_until.unwrap(), at(12 * HOUR).timestamp(Duration::ZERO));
    assert!(story.tell(TICK).is_empty());
}

#[test]
fn a_retention_that_cannot_be_stored_is_not_in_force() {
    let mut story = Story::new(|_| {});
    story.pause(OWNER);
    story.ask(ANN, Request::SetRetention(Some(Retention { seconds: HOUR, not_before: 0 })));
    assert_eq!(story.fail(), ["Commit"]);
    story.finish(Outcome::Done);
    assert_eq!(story.last_error().code, ErrorCode::Internal);
    assert_eq!(story.shown().retention_seconds, None);
}

#[test]
fn one_reading_of_the_date_never_ends_a_retention() {
    // Each look gives the hours since the boot, and the date in hours. Returns whether it warned.
    let look = |machine: &mut Machine, hours: u64, date: u64| {
        let now = crate::clock::Now { date: at(date * HOUR).date, ..at(hours * HOUR) };
        let actions = machine.handle(TICK, now);
        actions.iter().any(|action| matches!(action, Action::Announce(Announcement::Warning(_))))
    };
    let mut story = Story::new(with_retention);
    story.pause(OWNER);
    let sandbox = story.machine.sandbox().unwrap();
    look(&mut story.machine, 1, 1000);
    assert!(!story.machine.is_gone());
    look(&mut story.machine, 2, 1001);
    assert!(story.machine.is_gone());

    let found = Found { sandbox, last_pause: None, worker: FoundWorker::NotNeeded };
    let mut adopted = Machine::adopt(found, at(0)).0;
    assert!(look(&mut adopted, 1, 1000));
    assert!(!look(&mut adopted, 2, 1));
    assert!(look(&mut adopted, 3, 2));
    assert!(!adopted.is_gone());
    look(&mut adopted, 4, 3);
    assert!(adopted.is_gone());
}

fn take_checkpoint(story: &mut Story, new: NewCheckpoint) -> Vec<String> {
    let actions = story.machine.handle(Event::Asked(ANN, Request::Checkpoint(new)), at(story.seconds));
    let Some(Action::Step(Step::TakeCheckpoint { checkpoints, .. })) = actions.into_iter().next_back() else {
        panic!("it takes no checkpoint")
    };
    story.finish(Outcome::Checkpoints(checkpoints))
}

#[test]
fn a_checkpoint_is_answered_before_its_entry_and_is_newer_than_a_pause_whatever_the_date() {
    let mut story = Story::new(|_| {});
    story.seconds = 100;
    story.pause(OWNER);
    story.resume();
    story.seconds = 50;
    assert_eq!(take_checkpoint(&mut story, NewCheckpoint::explicit(None)), ["Answer", "KeepEntry"]);
    story.tell(crash());
    let expected = "it is back at its checkpoint of 1970-01-01T00:01:40.001Z, because it was shot";
    assert_eq!(story.shown().warning.unwrap(), expected);
}

#[test]
fn a_rollback_gives_up_the_worker_only_once_the_row_is_written_and_shows_as_running_throughout() {
    let mut story = Story::new(|_| {});
    let step = NewCheckpoint::undo_step("true".into());
    take_checkpoint(&mut story, step.clone());
    assert_eq!(story.ask(ANN, Request::RollBack(step.id)), ["PrepareRollback"]);
    assert_eq!(
        story.finish(Outcome::Prepared { files: "files".into(), rest: Default::default() }),
        ["Commit"]
    );
    story.tell(crash());
    assert_eq!(story.finish(Outcome::Done), ["ReplaceWorker", "DeleteCheckpoints", "KeepEntry"]);
    for outcome in [Outcome::Done, loaded(), Outcome::Done] {
        story.finish(outcome);
        assert_eq!(story.shown().worker_pid, Some(1));
    }
    assert_eq!(story.finish(Outcome::Done), ["Answer", "KeepEntry"]);
    assert_eq!(story.shown().worker_pid, Some(2));
}
